"""Asks the kernel who holds the other end of a TCP connection within this node."""

import os
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _INET_DIAG_CGROUP_ID = 4, 20, 1, 21
_ESTABLISHED = 1
_HEADER = struct.Struct("=IHH8x")  # length, type, flags
_REQUEST = struct.Struct("=BBxxI")  # family, protocol, states
_SOCKET_ID = struct.Struct("!HH16s16s4x8s")  # ports, addresses, cookie
_REPLY = struct.Struct("=xB62xI4x")  # state, uid
_ATTRIBUTE = struct.Struct("=HH")  # length, type
_ANY_COOKIE = b"\xff" * 8


def is_host_service(connection: socket.socket, host_root: Path) -> bool:
    """Return whether the peer is root's and in the cgroup of one of the node's services, as no pod is."""
    with suppress(OSError):
        uid, cgroup_id = peer_of(connection)
        root = host_root / "sys/fs/cgroup"
        # Talos has no systemd, and calls the cgroup podruntime/kubelet.
        services = (each for pattern in ("*/*.service", "*/kubelet") for each in root.glob(pattern))
        return uid == 0 and any(each.stat().st_ino == cgroup_id for each in services)
    return False


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """Return the uid and the cgroup id of the peer's socket. Raises OSError if it is on another machine."""
    if sys.platform != "linux":
        raise OSError("only Linux can name a connection's peer")
    family, theirs, ours = connection.family, connection.getpeername(), connection.getsockname()
    addresses = (socket.inet_pton(family, end[0]) for end in (theirs, ours))
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << _ESTABLISHED)
    request += _SOCKET_ID.pack(theirs[1], ours[1], *addresses, _ANY_COOKIE)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + request)
        reply = kernel.recv(8192)
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        code = -struct.unpack_from("=i", reply, _HEADER.size)[0]
        raise OSError(code, os.strerror(code))
    # If no socket has this very connection, the kernel describes a listener on that port instead.
    state, uid = _REPLY.unpack_from(reply, _HEADER.size)
    offset = _HEADER.size + _REPLY.size
    while state == _ESTABLISHED and offset < len(reply):
        length, kind = _ATTRIBUTE.unpack_from(reply, offset)
        if kind == _INET_DIAG_CGROUP_ID:
            return uid, struct.unpack_from("=Q", reply, offset + _ATTRIBUTE.size)[0]
        offset += (length + 3) & ~3
    raise OSError("the kernel names no cgroup for the peer")
