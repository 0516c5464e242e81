"""An aiohttp application on a loopback port, in a thread, so that plain blocking tests can use it."""

import asyncio
import concurrent.futures
import socket
import ssl
import threading

from aiohttp import web


class ServerThread:
    def __init__(self, app: web.Application, tls: ssl.SSLContext | None, port: int = 0) -> None:
        """Start serving. Raises `OSError` if the port is taken."""
        self._listener = socket.create_server(("127.0.0.1", port))
        self.port: int = self._listener.getsockname()[1]
        started: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(app, tls, started)), daemon=True)
        self._thread.start()
        started.result(timeout=30)

    def stop(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join(timeout=10)

    async def _serve(
        self, app: web.Application, tls: ssl.SSLContext | None, started: concurrent.futures.Future[None]
    ) -> None:
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
        await runner.setup()
        await web.SockSite(runner, self._listener, ssl_context=tls, backlog=1024).start()
        started.set_result(None)
        await self._stopping.wait()
        await runner.cleanup()
