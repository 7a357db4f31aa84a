"""Keeps an agent to its own node's pods. A policy cannot: an Eviction does not name the node."""

from typing import Any

import msgspec
from aiohttp import web

from extender.metrics import Metrics
from extender.web.calls import route
from extender.web.webhook import review_of
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.model.pod import Fields, Pod

_NODE_NAME = "authentication.kubernetes.io/node-name"


class _User(Fields):
    extra: dict[str, list[str]] = {}


class _Options(Fields):
    preconditions: dict[str, str] = {}


class _Eviction(Fields):
    delete_options: _Options = msgspec.field(default_factory=_Options)


class _Request(Fields):
    uid: str
    name: str
    namespace: str
    user_info: _User
    object: _Eviction


class _Review(Fields):
    request: _Request


def evictions_route(api: Api, metrics: Metrics) -> web.RouteDef:
    async def judge(request: _Request) -> tuple[int, str] | None:
        try:
            pod = await api.get(paths.pod(request.namespace, request.name), Pod)
        except ApiError as error:
            return 404 if error.status == 404 else 503, str(error)
        if request.user_info.extra.get(_NODE_NAME) != [pod.spec.node_name]:
            return 403, "a gpuslice agent may evict only the pods of its own node"
        if request.object.delete_options.preconditions.get("uid") != pod.metadata.uid:
            return 409, "the eviction must name the uid of the pod that has this name now"
        return None

    async def review(call: _Review) -> tuple[str, object]:
        response: dict[str, Any] = {"uid": call.request.uid, "allowed": True}
        if refusal := await judge(call.request):
            response |= {"allowed": False, "status": {"code": refusal[0], "message": refusal[1]}}
        return review_of(response)

    return route("evict", _Review, review, metrics)
