"""JSON in, JSON out, for every POST route."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Middleware

from extender.metrics.registry import Metrics
from gpuslice.access.rate_limit import RateLimit

T = TypeVar("T")

# A pod can pass 4 MiB as JSON, and an admission call carries two.
MAX_BODY_BYTES = 16 << 20
# Twice this is within the timeout of each webhook that reads.
_PATIENCE_SECONDS = 2


class BadRequest(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class ReviewReads:
    """Bounds the reads of the API server that one address can cause with admission reviews.

    The API server does not prove who it is to a webhook, so any pod can send such a review.
    """

    def __init__(self) -> None:
        self._of_topic = RateLimit(per_second=100, burst=500)
        self._of_address = RateLimit(per_second=300, burst=1500)

    async def wait_for(self, address: str, topic: str, count: int) -> None:
        """A topic, such as a namespace, can use up only a part of what the API server may cause."""
        for limit, caller in (
            (self._of_topic, f"{address} {topic:.63}"),
            (self._of_address, address),
        ):
            if (wait := limit.take(caller, count, patience=_PATIENCE_SECONDS)) is None:
                await asyncio.sleep(_PATIENCE_SECONDS)
                raise BadRequest(429, "too many such reviews have come from your address")
            await asyncio.sleep(wait)


def application(routes: list[web.RouteDef], *checks: Middleware) -> web.Application:
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=checks)
    app.add_routes(routes)
    return app


def route(
    verb: str,
    kind: type[T],
    answer: Callable[[T], Awaitable[tuple[str, object]]],
    metrics: Metrics,
    admit: Callable[[str, T], Awaitable[None]] | None = None,
) -> web.RouteDef:
    """answer gives the outcome to count and the reply. admit first gets the caller's address."""
    decoder = msgspec.json.Decoder(kind)
    seconds = metrics.seconds.labels(verb)

    async def handle(request: web.Request) -> web.Response:
        started = time.perf_counter()
        status = 200
        try:
            call = await _read(request, decoder)
            if admit:
                await admit(request.remote or "", call)
            result, reply = await answer(call)
        except BadRequest as bad:
            status, result, reply = bad.status, "bad_request", {"Error": f"{verb}: {bad}"}
        body = msgspec.json.encode(reply)
        metrics.calls.labels(verb, result).inc()
        seconds.observe(time.perf_counter() - started)
        return web.Response(status=status, body=body, content_type="application/json")

    return web.post(f"/{verb}", handle)


async def _read(request: web.Request, decoder: msgspec.json.Decoder[T]) -> T:
    too_large = BadRequest(413, f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    try:
        return decoder.decode(await request.read())
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (msgspec.DecodeError, UnicodeError, RecursionError, web.RequestPayloadError) as error:
        raise BadRequest(400, f"cannot read the body: {error}") from None
