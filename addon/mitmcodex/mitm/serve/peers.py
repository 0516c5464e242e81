"""Tell whether a client on this machine belongs to another user."""

import contextlib
import os
import socket
import struct
import sys

if sys.platform != "linux":
    import psutil

type Address = tuple[str, int]

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY = 0xFFFFFFFF
_UID_AND_INODE = struct.Struct("=80xII")


def is_another_user(client: Address, server: Address) -> bool:
    """Whether the system says that a loopback connection comes from another user. False if it cannot tell.

    root does not count: it can read the account store anyway, and it carries a container's forwarded ports.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return _uid_of(client, server) not in (0, os.geteuid())
    else:
        with contextlib.suppress(OSError, psutil.Error):
            for connection in psutil.net_connections("tcp"):  # macOS allows this to root alone
                if connection.pid and (connection.laddr, connection.raddr) == (client, server):
                    return psutil.Process(connection.pid).username() not in ("root", psutil.Process().username())
    return False


if sys.platform == "linux":

    def _uid_of(client: Address, server: Address) -> int | None:
        """Ask the kernel who owns one socket, as sock_diag(7) describes. None for a socket that has been closed.

        psutil would read every process's files, which another user's do not allow.
        """
        family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
        hosts = (socket.inet_pton(family, host) for host, _ in (client, server))
        socket_id = struct.pack("!HH16s16sIII", client[1], server[1], *hosts, 0, _ANY, _ANY)
        request = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ANY) + socket_id
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.settimeout(1)
            kernel.send(struct.pack("=IHH8x", 16 + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + request)
            reply = kernel.recv(4096)
        if struct.unpack_from("=4xH", reply) != (_SOCK_DIAG_BY_FAMILY,):
            raise OSError("the kernel knows no such socket")
        uid, inode = _UID_AND_INODE.unpack_from(reply)
        return int(uid) if inode else None
