"""kube-scheduler's extender protocol."""

import asyncio
import logging
import time
from typing import Annotated

import msgspec
from aiohttp import web

from extender.cluster.binder import Binder
from extender.core.placer import CannotPlace, Placer
from extender.metrics import Metrics
from extender.web.calls import BadCall, route
from extender.web.nodenames import node_names
from gpuslice.kube.client import ApiError
from gpuslice.model import pod as k8s
from gpuslice.program import wait_at_most

log = logging.getLogger(__name__)

NOT_READY = "gpuslice is still reading the cluster's pods and GPUNodes"
# An error costs the pod seconds of back-off, so a call waits a little for the start to finish.
_PATIENCE_SECONDS = 3

Name = Annotated[str, msgspec.Meta(pattern=r"^[a-zA-Z0-9][^/]*$", max_length=253)]


class Candidates(msgspec.Struct, rename="pascal", dict=True):
    pod: k8s.Pod
    written: msgspec.Raw = msgspec.field(name="NodeNames", default=msgspec.Raw(b"null"))

    def __post_init__(self) -> None:
        if not self.pod.metadata.uid:
            raise ValueError("the pod has no metadata.uid")
        try:
            self.node_names = node_names(self.written)
        except msgspec.ValidationError as error:
            raise ValueError(f"NodeNames: {error}") from None


class BindArguments(msgspec.Struct, rename="pascal"):
    pod_name: Name
    pod_namespace: Name
    pod_uid: Name = msgspec.field(name="PodUID")
    node: Name


class Verbs:
    def __init__(self, placer: Placer, binder: Binder, ready: asyncio.Event) -> None:
        self._placer = placer
        self._binder = binder
        self._ready = ready

    def routes(self, metrics: Metrics) -> list[web.RouteDef]:
        return [
            route("filter", Candidates, self._filter, metrics),
            route("prioritize", Candidates, self._prioritize, metrics),
            route("bind", BindArguments, self._bind, metrics),
        ]

    async def _filter(self, call: Candidates) -> tuple[str, object]:
        # Errors go in the reply: the scheduler drops the body of any status but 200.
        if call.node_names is None:
            return "error", {"Error": "no NodeNames: set nodeCacheCapable: true for this extender"}
        if not await self._is_ready():
            return "error", {"Error": NOT_READY}
        verdict = self._placer.filter(call.pod, call.node_names, time.monotonic())
        # Never FailedNodes: the scheduler would try to preempt there, fail, and spin.
        reply = {"NodeNames": verdict.nodes, "FailedAndUnresolvableNodes": verdict.refusals}
        return "ok" if verdict.nodes else "no_fit", reply

    async def _prioritize(self, call: Candidates) -> tuple[str, object]:
        if call.node_names is None:
            raise BadCall(400, "no NodeNames: set nodeCacheCapable: true for this extender")
        if not await self._is_ready():
            return "error", []
        scores = self._placer.prioritize(call.pod, call.node_names, time.monotonic())
        return "ok", [{"Host": node, "Score": score} for node, score in scores.items()]

    async def _bind(self, call: BindArguments) -> tuple[str, object]:
        if not await self._is_ready():
            return "error", {"Error": NOT_READY}
        pod = k8s.Metadata(name=call.pod_name, namespace=call.pod_namespace, uid=call.pod_uid)
        try:
            await self._binder.bind(pod, call.node)
        except (CannotPlace, ApiError) as error:
            log.warning("cannot bind %s/%s to %s: %s", pod.namespace, pod.name, call.node, error)
            return "no_fit" if isinstance(error, CannotPlace) else "error", {"Error": str(error)}
        log.debug("bound %s/%s to %s", pod.namespace, pod.name, call.node)
        return "ok", {}

    async def _is_ready(self) -> bool:
        if not self._ready.is_set():
            await wait_at_most(_PATIENCE_SECONDS, self._ready)
        return self._ready.is_set()
