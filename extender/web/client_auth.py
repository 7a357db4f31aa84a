"""Who may call the verbs: any process on the same loopback, or one client certificate."""

import ipaddress
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import typer
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from extender.web.own_user import own_user_checks
from gpuslice.runtime.serving import Address


class ClientAuth(NamedTuple):
    tls: ssl.SSLContext | None = None
    checks: tuple[Middleware, ...] = ()


def client_auth_for(
    address: Address, files: Sequence[Path | None], name: str, is_for_own_user: bool
) -> ClientAuth:
    certificate, key, authority = files
    if not (certificate or key or authority) and _is_loopback(address.host):
        return ClientAuth(None, own_user_checks() if is_for_own_user else ())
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
