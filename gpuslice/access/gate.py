"""The checks in front of every route that names a pod, a namespace or a quota."""

import asyncio
import ipaddress
from http import HTTPStatus
from typing import NoReturn

from aiohttp import web

from gpuslice.access import passes
from gpuslice.access.key import AccessKey
from gpuslice.access.rate_limit import RateLimit
from gpuslice.access.token_reviews import AUDIENCE, TokenReviews
from gpuslice.kube.client import Api

_LONGEST_DELAY_SECONDS = 5
_NEEDS_A_PASS = "this needs a pass, which the gpuslice command gets for you; try gpuslice ui"
_REFUSALS: dict[HTTPStatus, tuple[type[web.HTTPError], str]] = {
    HTTPStatus.UNAUTHORIZED: (
        web.HTTPUnauthorized,
        f"the metrics need a bearer token for the audience {AUDIENCE}",
    ),
    HTTPStatus.FORBIDDEN: (
        web.HTTPForbidden,
        "the metrics need the ClusterRole gpuslice-metrics-reader",
    ),
    HTTPStatus.TOO_MANY_REQUESTS: (web.HTTPTooManyRequests, "too many unknown tokens have come"),
    HTTPStatus.SERVICE_UNAVAILABLE: (web.HTTPServiceUnavailable, "the token cannot be checked"),
}


class Gate:
    def __init__(self, api: Api, *, is_open: bool) -> None:
        self.key = AccessKey(api)
        self._reviews = TokenReviews(api)
        self._refusals = RateLimit(per_second=100, burst=200)
        self._is_open = is_open

    async def check_metrics(self, request: web.Request) -> None:
        if self._is_open:
            return
        scheme, _, token = request.headers.get("Authorization", "").strip().partition(" ")
        token, status = token.strip(), HTTPStatus.UNAUTHORIZED
        if passes.is_pass(token):
            if await self.key.scope_of(token) == passes.METRICS:
                return
        elif scheme.lower() == "bearer" and token and token.isascii():
            # The port has no TLS, so nobody is invited to send it a token for the API server.
            is_local = bool(request.remote and ipaddress.ip_address(request.remote).is_loopback)
            status = await self._reviews.status_of(
                token, request.remote or "", any_audience=is_local
            )
        if status is not HTTPStatus.OK:
            await self._refuse(request, *_REFUSALS[status])

    async def check_usage(self, request: web.Request) -> None:
        if not self._is_open and await self._scope_of(request) != passes.USAGE:
            await self._refuse(request, web.HTTPUnauthorized, _NEEDS_A_PASS)

    async def namespace_of(self, request: web.Request) -> str:
        """Returns the one namespace that the caller may see, or nothing for the whole fleet."""
        scope = await self._scope_of(request)
        if scope not in (None, passes.METRICS, passes.USAGE):
            return "" if scope == passes.FLEET else str(scope)
        if not self._is_open:
            await self._refuse(request, web.HTTPUnauthorized, _NEEDS_A_PASS)
        return ""

    async def _scope_of(self, request: web.Request) -> str | None:
        return await self.key.scope_of(request.headers.get(passes.HEADER, ""))

    async def _refuse(
        self, request: web.Request, refusal: type[web.HTTPError], why: str
    ) -> NoReturn:
        # A stranger who keeps asking then takes little of the time that placement needs.
        wait = self._refusals.take(request.remote or "", patience=_LONGEST_DELAY_SECONDS)
        await asyncio.sleep(_LONGEST_DELAY_SECONDS if wait is None else wait)
        raise refusal(text=f"{why}\n")
