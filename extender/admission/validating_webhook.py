"""Refusals that no admission policy can make.

An Eviction does not name the pod's node. And Kubernetes 1.29 has no policies at all, so there
the chart sends what they would judge to /guard and /guard-queued.
"""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from aiohttp import web

from extender.admission.webhook import review_of
from extender.metrics.registry import Metrics
from extender.web.json_routes import ReviewReads, route
from gpuslice.hami.records import RECORDS
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects import names
from gpuslice.objects.pod import Fields, Object, Pod

_EXTRA = "authentication.kubernetes.io/"

Refusal = tuple[int, str] | None


class _User(Fields):
    extra: dict[str, list[str]] = {}

    def claim(self, name: str) -> str:
        return "".join(self.extra.get(_EXTRA + name, ()))


class _Options(Fields):
    preconditions: dict[str, str] = {}


class _Written(Object):
    kind: str = ""
    delete_options: _Options = msgspec.field(default_factory=_Options)


class _Request(Fields, kw_only=True):
    uid: str
    name: str = ""
    namespace: str = ""
    user_info: _User
    object: _Written
    old_object: _Written | None = None


class _Review(Fields):
    request: _Request


class ValidatingWebhook:
    def __init__(self, api: Api, namespace: str) -> None:
        self._api = api
        self._namespace = namespace

    def routes(self, metrics: Metrics, reads: ReviewReads) -> list[web.RouteDef]:
        async def pace_eviction(address: str, _: _Review) -> None:
            await reads.wait_for(address, "/evict", 1)

        async def pace_write(address: str, call: _Review) -> None:
            if call.request.object.kind == "GPUNode":
                await reads.wait_for(address, "/guard", 1)

        return [
            _route("evict", self._eviction, metrics, pace_eviction),
            _route("guard", self._write, metrics, pace_write),
            _route("guard-queued", _escapes_charge, metrics),
        ]

    async def _eviction(self, request: _Request) -> Refusal:
        pod = await self._api.find(paths.pod(request.namespace, request.name), Pod)
        # One answer for both, or anyone could try out which pods exist and where they run.
        if not pod or request.object.delete_options.preconditions.get("uid") != pod.metadata.uid:
            return 404, "the eviction must name the uid of a pod that has this name now"
        if not await self._is_on(request.user_info, pod.spec.node_name):
            return 403, "a gpuslice agent may evict only the pods of its own node"
        return None

    async def _write(self, request: _Request) -> Refusal:
        new, old = request.object.metadata, (request.old_object or _Written()).metadata
        if request.object.kind == "GPUNode":
            if not await self._is_on(request.user_info, new.name):
                return 403, "a gpuslice agent may write only the GPUNode of the node that it is on"
        elif new.annotations.get(names.ALLOCATION) != old.annotations.get(names.ALLOCATION):
            return 403, (
                f"{names.ALLOCATION} is written by the scheduler and cannot be set, changed or "
                f"removed. For another share, change {names.GPUMEM}"
            )
        elif any(new.annotations.get(key) != old.annotations.get(key) for key in RECORDS.values()):
            return 403, (
                "HAMi's record of a pod's GPUs is written by its scheduler, and cannot be set, "
                "changed or removed on a pod that has a node"
            )
        return None

    async def _is_on(self, agent: _User, node: str) -> bool:
        if named := agent.claim("node-name"):
            return named == node
        # Before 1.30 a token names only its pod.
        if not (name := agent.claim("pod-name")):
            return False
        pod = await self._api.find(paths.pod(self._namespace, name), Pod) or Pod()
        return bool(node) and (pod.metadata.uid, pod.spec.node_name) == (
            agent.claim("pod-uid"),
            node,
        )


async def _escapes_charge(request: _Request) -> Refusal:
    """The match condition is the policy's own, so whatever arrives is refused."""
    if request.old_object:
        return 403, (
            "Kueue charges a pod only once, so neither its GPU request nor Kueue's labels can "
            "change. For another share, create the pod anew"
        )
    return 403, (
        "Kueue cannot charge a share that the webhook has not seen. "
        "Remove the label hami.io/webhook"
    )


def _route(
    verb: str,
    judge: Callable[[_Request], Awaitable[Refusal]],
    metrics: Metrics,
    pace: Callable[[str, _Review], Awaitable[None]] | None = None,
) -> web.RouteDef:
    async def review(call: _Review) -> tuple[str, object]:
        response: dict[str, Any] = {"uid": call.request.uid, "allowed": True}
        try:
            refusal = await judge(call.request)
        except ApiError as error:
            refusal = 503, str(error)
        if refusal:
            response |= {"allowed": False, "status": {"code": refusal[0], "message": refusal[1]}}
        return review_of(response)

    return route(verb, _Review, review, metrics, pace)
