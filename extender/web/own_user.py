"""Keeps the machine's other users off a loopback port."""

import logging
import os
import socket
import struct

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

log = logging.getLogger(__name__)

# From linux/netlink.h, sock_diag.h and inet_diag.h.
_NETLINK_SOCK_DIAG, _REQUEST, _BY_FAMILY, _ESTABLISHED = 4, 1, 20, 1
_HEADER = struct.Struct("=IHHII")
# Of an inet_diag_msg, the state and the uid.
_ANSWER = struct.Struct("=xB62xI")
_ANY_COOKIE = b"\xff" * 8

End = tuple[str, int]


def own_user_checks() -> tuple[Middleware, ...]:
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        if _user_at(client.getsockname(), client.getpeername()) == os.geteuid():
            return (_check_user,)
    log.warning("this kernel does not say who calls, so every user of the machine may")
    return ()


@web.middleware
async def _check_user(request: web.Request, handler: Handler) -> web.StreamResponse:
    caller, own = map(request.get_extra_info, ("peername", "sockname"))
    if not caller or _user_at(caller, own) not in (0, os.geteuid()):
        raise web.HTTPForbidden(text="only the user who runs the extender may call this\n")
    return await handler(request)


def _user_at(caller: End, callee: End) -> int | None:
    """Asks the kernel who owns the calling end of an IPv4 connection. None if it does not say."""
    try:
        hosts = socket.inet_aton(caller[0]), socket.inet_aton(callee[0])
        query = struct.pack("=BBxxI", socket.AF_INET, socket.IPPROTO_TCP, 1 << _ESTABLISHED)
        query += struct.pack("!HH16s16s4x", caller[1], callee[1], *hosts) + _ANY_COOKIE
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_HEADER.pack(_HEADER.size + len(query), _BY_FAMILY, _REQUEST, 0, 0) + query)
            reply = kernel.recv(4096)
    except OSError:
        return None
    if _HEADER.unpack_from(reply)[1] != _BY_FAMILY:
        return None
    state, uid = _ANSWER.unpack_from(reply, _HEADER.size)
    # An end that has been closed seems to be root's.
    return int(uid) if state == _ESTABLISHED else None
