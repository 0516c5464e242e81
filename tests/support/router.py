"""What lies between the proxy and a fake backend: a way that can go down or forget, and may be a proxy itself."""

import asyncio
import base64
import contextlib
import ctypes
import socket
import struct
import threading
import time

import attrs
from yarl import URL

PASSWORD = "s3cr@t/pass"
_SO_ATTACH_FILTER = 26


@attrs.define(eq=False)
class Tunnel:
    near: asyncio.StreamWriter
    forgotten: str | None = None


class Router:
    """Everything goes to the backend, whatever is asked for. `kind` is plain, or a proxy's scheme."""

    def __init__(self, backend, kind="plain"):
        """An https proxy has the backend's certificate."""
        self.backend, self.kind = backend, kind
        self.tunnels, self.asked_for, self.opened = set(), [], 0
        self.answers_at = 0.0
        """What the backend sends waits until then, on the monotonic clock."""
        self._server = None
        self._reserved = self._bind(0)  # it refuses connections, and nobody else can take the port
        self.port = self._reserved.getsockname()[1]

    def __enter__(self):
        ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run(ready)), daemon=True)
        self._thread.start()
        ready.wait()
        self.up()
        return self

    def __exit__(self, *_):
        self.down()
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()
        self._reserved.close()

    @property
    def options(self):
        if self.kind == "plain":
            return {name: str(URL(url).with_port(self.port)) for name, url in self.backend.options.items()}
        proxy = URL.build(scheme=self.kind, user="me", password=PASSWORD, host="127.0.0.1", port=self.port)
        return {**self.backend.options, "codex_upstream_proxy": str(proxy)}

    def up(self):
        tls = self.backend.tls if self.kind == "https" else None
        self._server = self._call(asyncio.start_server(self._serve, sock=self._bind(self.port), ssl=tls))

    def down(self):
        """Refuse connections, and close those that are open."""

        async def close():
            self._server.close()
            for tunnel in self.tunnels:
                tunnel.near.transport.abort()
            await self._server.wait_closed()

        self._call(close())

    def forget(self, how):
        """What is next sent on a connection that is now open gets a "reset", or "silence"."""
        for tunnel in list(self.tunnels):
            tunnel.forgotten = how

    def drop_packets(self):
        """Connections that are now open acknowledge nothing more. It takes a socket filter, which is Linux's."""
        drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
        for tunnel in list(self.tunnels):
            program = struct.pack("HP", 1, ctypes.addressof(drop_all))
            tunnel.near.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)

    def _bind(self, port):
        bound = socket.socket()
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        bound.bind(("127.0.0.1", port))
        return bound

    def _call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(10)

    async def _run(self, ready):
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        ready.set()
        await self._stopping.wait()

    async def _serve(self, reader, writer):
        self.tunnels.add(tunnel := Tunnel(writer))
        self.opened += 1
        greet = {"http": self._greet_http, "https": self._greet_http, "socks5": self._greet_socks}.get(self.kind)
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            first = await greet(reader, writer) if greet else b""
            if first is not None:
                far_reader, far = await asyncio.open_connection("127.0.0.1", URL(self.backend.url).port)
                far.write(first)
                await asyncio.gather(self._pump(tunnel, reader, far), self._pump(tunnel, far_reader, writer))
        self.tunnels.discard(tunnel)

    async def _pump(self, tunnel, source, sink):
        with contextlib.closing(sink), contextlib.suppress(OSError):
            while data := await source.read(65536):
                if sink is tunnel.near:
                    await asyncio.sleep(self.answers_at - time.monotonic())
                if tunnel.forgotten == "reset":
                    linger = struct.pack("ii", 1, 0)
                    tunnel.near.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                    tunnel.near.transport.abort()
                elif not tunnel.forgotten:
                    sink.write(data)

    async def _greet_http(self, reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if b"Basic " + base64.b64encode(f"me:{PASSWORD}".encode()) not in head:
            writer.write(b"HTTP/1.1 407 Who\r\ncontent-length: 0\r\n\r\n")
            return None
        self.asked_for.append(head.split()[1].decode())
        if not head.startswith(b"CONNECT"):
            return head
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        return b""

    async def _greet_socks(self, reader, writer):
        async def counted():
            return await reader.readexactly((await reader.readexactly(1))[0])

        await reader.readexactly(1), await counted()
        writer.write(b"\x05\x02")
        if (await reader.readexactly(1), await counted(), await counted()) != (b"\x01", b"me", PASSWORD.encode()):
            writer.write(b"\x01\x01")
            return None
        writer.write(b"\x01\x00")
        is_name = (await reader.readexactly(4))[3] == 3
        self.asked_for.append((await counted()).decode() if is_name else socket.inet_ntoa(await reader.readexactly(4)))
        await reader.readexactly(2)
        writer.write(b"\x05\x00\x00\x01" + bytes(6))
        return b""
