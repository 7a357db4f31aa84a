"""The API server's admission protocol."""

from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from aiohttp import web

from extender.metrics.registry import Metrics
from extender.web.json_routes import route
from gpuslice.kube.client import ApiError
from gpuslice.objects.pod import Fields

R = TypeVar("R", bound="Reviewed")
# The outcome to count, and the fields of the response.
Verdict = tuple[str, dict[str, Any]]
_KIND = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}


class Reviewed(Fields):
    uid: str


class Review(Fields, Generic[R]):
    request: R


def allowed(**fields: object) -> Verdict:
    return "ok", {"allowed": True, **fields}


def refused(code: int, message: str, outcome: str = "refused") -> Verdict:
    return outcome, {"allowed": False, "status": {"code": code, "message": message}}


def review_route(
    verb: str,
    kind: type[Review[R]],
    judge: Callable[[R], Awaitable[Verdict]],
    metrics: Metrics,
    pace: Callable[[str, Review[R]], Awaitable[None]] | None = None,
) -> web.RouteDef:
    async def answer(call: Review[R]) -> tuple[str, object]:
        try:
            outcome, response = await judge(call.request)
        except ApiError as error:
            outcome, response = refused(503, str(error))
        return outcome, _KIND | {"response": {"uid": call.request.uid, **response}}

    return route(verb, kind, answer, metrics, pace)
