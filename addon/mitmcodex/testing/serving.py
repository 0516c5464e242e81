"""An aiohttp application on a loopback port, in a thread, so that plain blocking tests can use it."""

import asyncio
import concurrent.futures
import ssl
import threading

from aiohttp import web


class ServerThread:
    def __init__(self, app: web.Application, tls: ssl.SSLContext | None) -> None:
        started: concurrent.futures.Future[int] = concurrent.futures.Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(app, tls, started)), daemon=True)
        self._thread.start()
        self.port = started.result(timeout=30)

    def stop(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join(timeout=10)

    async def _serve(
        self, app: web.Application, tls: ssl.SSLContext | None, started: concurrent.futures.Future[int]
    ) -> None:
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls, backlog=1024).start()
        started.set_result(runner.addresses[0][1])
        await self._stopping.wait()
        await runner.cleanup()
