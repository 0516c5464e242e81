"""A slow uplink, run as a process of its own: `python -m benchmark.throttle PORT TO_PORT BITS_A_SECOND`.

Bytes towards the backend wait as long as the link would take to carry them. Nothing else is delayed.
"""

import contextlib
import socket
import sys
import threading
import time

_PIECE = 16 * 1024


def _carry(source: socket.socket, sink: socket.socket, seconds_a_byte: float) -> None:
    """With threads, since an event loop cannot sleep for less than a millisecond."""
    free_at = 0.0
    with contextlib.suppress(OSError):
        while data := source.recv(1024 * _PIECE):
            free_at = max(free_at, time.monotonic())
            for start in range(0, len(data), _PIECE):
                piece = data[start : start + _PIECE]
                free_at += len(piece) * seconds_a_byte
                if (wait := free_at - time.monotonic()) > 0:
                    time.sleep(wait)
                sink.sendall(piece)
        sink.shutdown(socket.SHUT_WR)


def main(port: int, to_port: int, bits_a_second: int) -> None:
    with socket.create_server(("127.0.0.1", port)) as listener:
        while True:
            near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", to_port))
            for source, sink, cost in ((near, far, 8 / bits_a_second), (far, near, 0)):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=_carry, args=(source, sink, cost), daemon=True).start()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
