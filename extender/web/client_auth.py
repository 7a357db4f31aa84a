"""Who may call the verbs: any process on the same loopback, or one client certificate."""

import ipaddress
import logging
import os
import socket
import ssl
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import typer
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from gpuslice.runtime.serving import Address

log = logging.getLogger(__name__)

# From linux/netlink.h, sock_diag.h and inet_diag.h.
_NETLINK_SOCK_DIAG, _REQUEST, _BY_FAMILY, _ESTABLISHED = 4, 1, 20, 1
_HEADER = struct.Struct("=IHHII")
# Of an inet_diag_msg, the state and the uid.
_ANSWER = struct.Struct("=xB62xI")
_ANY_COOKIE = b"\xff" * 8

End = tuple[str, int]


class ClientAuth(NamedTuple):
    tls: ssl.SSLContext | None = None
    checks: tuple[Middleware, ...] = ()


def client_auth_for(
    address: Address, files: Sequence[Path | None], name: str, is_for_own_user: bool
) -> ClientAuth:
    certificate, key, authority = files
    if not (certificate or key or authority) and _is_loopback(address.host):
        return ClientAuth(None, _own_user_checks() if is_for_own_user else ())
    if not (certificate and key and authority):
        raise typer.BadParameter(
            "give all of --tls-cert, --tls-key and --client-ca, or none and a loopback address",
            param_hint=f"--listen {address}",
        )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.verify_mode = ssl.CERT_REQUIRED
    try:
        tls.load_cert_chain(certificate, key, password="")
        tls.load_verify_locations(authority)
    except OSError as error:
        message = f"cannot use {certificate}, {key} and {authority}: {error}"
        raise typer.BadParameter(message) from None

    # The cluster's own authority has signed every kubelet too.
    @web.middleware
    async def check_name(request: web.Request, handler: Handler) -> web.StreamResponse:
        subject = (request.get_extra_info("peercert") or {}).get("subject", ())
        if not any(("commonName", name) in part for part in subject):
            raise web.HTTPForbidden(text=f"only {name} may call this (option --client-name)\n")
        return await handler(request)

    return ClientAuth(tls, (check_name,))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _own_user_checks() -> tuple[Middleware, ...]:
    """Keeps the machine's other users off a loopback port."""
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
