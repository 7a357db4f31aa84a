"""Asks the API server whether a token may read /metrics, as controller-runtime's filter does."""

import asyncio
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, NamedTuple

import msgspec

from gpuslice.access import passes
from gpuslice.access.rate_limit import RateLimit
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects.pod import Fields

# The API server refuses a token for this audience, so whoever overhears one gains little.
AUDIENCE = "gpuslice"
_TOKEN_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
_REFUSED_SECONDS = 30
_REVIEW_SECONDS = 5
_MOST_KEPT = 1024


class _User(Fields):
    username: str = ""
    uid: str = ""
    groups: list[str] = []
    extra: dict[str, list[str]] = {}


class _Status(Fields):
    authenticated: bool = False
    audiences: list[str] = []
    user: _User = msgspec.field(default_factory=_User)
    allowed: bool = False


class _Review(Fields):
    status: _Status = msgspec.field(default_factory=_Status)


class _Verdict(NamedTuple):
    status: asyncio.Future[HTTPStatus]
    asked_at: float

    @property
    def is_allowed(self) -> bool:
        return self.status.done() and self.status.result() is HTTPStatus.OK


class TokenReviews:
    def __init__(self, api: Api, clock: Callable[[], float] = time.monotonic) -> None:
        self._api, self._clock = api, clock
        self._verdicts: dict[tuple[str, bool], _Verdict] = {}
        self._of_each = RateLimit(per_second=0.125, burst=8, clock=clock)
        self._of_all = RateLimit(per_second=1, burst=32, clock=clock)

    async def status_of(self, token: str, address: str, *, any_audience: bool) -> HTTPStatus:
        now, key = self._clock(), (passes.holder_of(token), any_audience)
        verdict = self._verdicts.get(key)
        was_allowed = bool(verdict and verdict.is_allowed)
        kept_for = passes.SECONDS if was_allowed else _REFUSED_SECONDS
        if not verdict or now - verdict.asked_at > kept_for:
            # Strangers cannot use up the turn of a token that has been good.
            if not was_allowed and not self._may_ask(address):
                return HTTPStatus.TOO_MANY_REQUESTS
            status = asyncio.ensure_future(self._review(token, any_audience))
            self._verdicts.pop(key, None)
            verdict = self._verdicts[key] = _Verdict(status, now)
            if len(self._verdicts) > _MOST_KEPT:
                del self._verdicts[min(self._verdicts, key=lambda k: self._verdicts[k].is_allowed)]
        # Other calls with the same token may be waiting too.
        return await asyncio.shield(verdict.status)

    def _may_ask(self, address: str) -> bool:
        return self._of_each.take(address) is not None and self._of_all.take() is not None

    async def _review(self, token: str, any_audience: bool) -> HTTPStatus:
        try:
            async with asyncio.timeout(_REVIEW_SECONDS):
                if not (user := await self._user_of(token, any_audience)):
                    return HTTPStatus.UNAUTHORIZED
                who = {"user": user.username, "uid": user.uid, "groups": user.groups}
                what = {"nonResourceAttributes": {"verb": "get", "path": passes.METRICS}}
                access = await self._ask(_ACCESS_REVIEWS, who | {"extra": user.extra} | what)
        except (ApiError, TimeoutError):
            return HTTPStatus.SERVICE_UNAVAILABLE
        return HTTPStatus.OK if access.allowed else HTTPStatus.FORBIDDEN

    async def _user_of(self, token: str, any_audience: bool) -> _User | None:
        review = await self._ask(_TOKEN_REVIEWS, {"token": token, "audiences": [AUDIENCE]})
        if review.authenticated and AUDIENCE in review.audiences:
            return review.user
        if not any_audience:
            return None
        review = await self._ask(_TOKEN_REVIEWS, {"token": token})
        return review.user if review.authenticated else None

    async def _ask(self, path: str, spec: dict[str, Any]) -> _Status:
        reply = await self._api.call("POST", path, {"spec": spec})
        return msgspec.json.decode(reply, type=_Review).status
