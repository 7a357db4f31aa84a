"""Listening, and the probes and metrics that both services answer."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

import prometheus_client
import typer
from aiohttp import web
from prometheus_client.registry import Collector

from gpuslice.runtime.errors import Failure

_SHUTDOWN_SECONDS = 10


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def parse_address(option: str, text: str) -> Address:
    """An empty host means every address."""
    host, colon, port = text.strip().rpartition(":")
    if not colon or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        message = f"{text!r} is not HOST:PORT, for example 127.0.0.1:8888"
        raise typer.BadParameter(message, param_hint=option)
    return Address(host.strip("[]"), int(port))


@contextlib.asynccontextmanager
async def serve(
    app: web.Application, address: Address, tls: ssl.SSLContext | None = None
) -> AsyncIterator[Address]:
    """Listens during the block, then lets the calls in progress finish. Port 0 is any free one."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
    await runner.setup()
    try:
        site = web.TCPSite(
            runner, address.host or None, address.port, ssl_context=tls, backlog=1024
        )
        try:
            await site.start()
        except OSError as error:
            raise Failure(f"cannot listen on {address}: {error.strerror}") from None
        yield Address(address.host, runner.addresses[0][1])
    finally:
        await runner.cleanup()


def status_routes(
    why_not_ready: Callable[[], str],
    registry: Collector,
    check_caller: Callable[[web.Request], Awaitable[None]],
    before_scrape: Callable[[], None] = lambda: None,
) -> list[web.RouteDef]:
    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(_: web.Request) -> web.Response:
        reason = why_not_ready()
        return web.Response(status=503 if reason else 200, text=f"{reason or 'ok'}\n")

    async def metrics(request: web.Request) -> web.Response:
        await check_caller(request)
        before_scrape()
        # A large fleet takes seconds to print, which would stall every other call.
        body = await asyncio.to_thread(prometheus_client.generate_latest, registry)
        return web.Response(
            body=body, headers={"Content-Type": prometheus_client.CONTENT_TYPE_PLAIN_0_0_4}
        )

    return [web.get("/healthz", alive), web.get("/readyz", ready), web.get("/metrics", metrics)]
