"""kube-scheduler's extender protocol."""

import logging
import time
from typing import Annotated

import msgspec
from aiohttp import web

from extender.leader.tasks import LeaderTasks
from extender.metrics.registry import Metrics
from extender.web.json_routes import BadRequest, route
from extender.web.nodenames import node_names
from gpuslice.gpus.request import RequestError
from gpuslice.kube.client import ApiError
from gpuslice.objects import pod as k8s
from gpuslice.requests import reasons
from gpuslice.scheduling.placer import CannotPlace, Placer

log = logging.getLogger(__name__)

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


class _Victim(msgspec.Struct):
    uid: str = msgspec.field(name="UID")


class _Victims(msgspec.Struct):
    pods: list[_Victim] | None = msgspec.field(name="Pods", default=None)
    violations: int = msgspec.field(name="NumPDBViolations", default=0)


class Preemption(msgspec.Struct, rename="pascal"):
    pod: k8s.Pod
    node_name_to_meta_victims: dict[str, _Victims] | None = None


class Verbs:
    def __init__(self, placer: Placer, leader_tasks: LeaderTasks) -> None:
        self._placer = placer
        self._leader_tasks = leader_tasks

    def routes(self, metrics: Metrics) -> list[web.RouteDef]:
        return [
            route("filter", Candidates, self._filter, metrics),
            route("prioritize", Candidates, self._prioritize, metrics),
            route("bind", BindArguments, self._bind, metrics),
            route("preempt", Preemption, self._preempt, metrics),
        ]

    async def _filter(self, call: Candidates) -> tuple[str, object]:
        # Errors go in the reply: the scheduler drops the body of any status but 200.
        if call.node_names is None:
            return "error", {"Error": "no NodeNames: set nodeCacheCapable: true for this extender"}
        if why := await self._leader_tasks.why_not_placing(call.pod.metadata):
            return "error", {"Error": why}
        await self._leader_tasks.requeuer.dispatch()
        nodes, barred = call.node_names, {}
        if call.pod.ticket and (lacking := self._placer.ledger.nodes_without_tickets):
            barred = dict.fromkeys(lacking.intersection(nodes), reasons.NO_TICKETS)
            nodes = [node for node in nodes if node not in lacking]
        verdict = await self._leader_tasks.nominator.filter(call.pod, nodes)
        refusals = verdict.refusals | barred if barred else verdict.refusals
        # Never FailedNodes: the scheduler would try to preempt there, fail, and spin.
        reply = {"NodeNames": verdict.nodes, "FailedAndUnresolvableNodes": refusals}
        return "ok" if verdict.nodes else "no_fit", reply

    async def _prioritize(self, call: Candidates) -> tuple[str, object]:
        if call.node_names is None:
            raise BadRequest(400, "no NodeNames: set nodeCacheCapable: true for this extender")
        if await self._leader_tasks.why_not_placing(call.pod.metadata):
            return "error", []
        scores = self._placer.prioritize(call.pod, call.node_names, time.monotonic())
        return "ok", [{"Host": node, "Score": score} for node, score in scores.items()]

    async def _bind(self, call: BindArguments) -> tuple[str, object]:
        pod = k8s.Metadata(name=call.pod_name, namespace=call.pod_namespace, uid=call.pod_uid)
        if why := await self._leader_tasks.why_not_placing(pod):
            return "error", {"Error": why}
        try:
            await self._leader_tasks.gangs.wait_for_the_others(pod, call.node)
            await self._leader_tasks.binder.bind(pod, call.node)
        except (CannotPlace, ApiError) as error:
            log.warning("cannot bind %s/%s to %s: %s", pod.namespace, pod.name, call.node, error)
            return "no_fit" if isinstance(error, CannotPlace) else "error", {"Error": str(error)}
        log.debug("bound %s/%s to %s", pod.namespace, pod.name, call.node)
        return "ok", {}

    async def _preempt(self, call: Preemption) -> tuple[str, object]:
        offered = call.node_name_to_meta_victims or {}
        nodes = await self._nodes_worth_clearing(call.pod, offered)
        reply = {"NodeNameToMetaVictims": {node: offered[node] for node in nodes}}
        return "ok" if nodes else "no_fit", reply

    async def _nodes_worth_clearing(self, pod: k8s.Pod, offered: dict[str, _Victims]) -> list[str]:
        if await self._leader_tasks.why_not_placing(pod.metadata):
            return []
        victims = {node: [each.uid for each in offered[node].pods or ()] for node in offered}
        try:
            if self._placer.gangs.waiting_gang_of(pod.metadata.uid):
                # The scheduler would evict for this member alone.
                return []
            request = self._placer.request_of(pod)
            return (
                await self._leader_tasks.cycles.check_scheduler_victims(pod, request, victims)
                if request
                else [*offered]
            )
        except (RequestError, ApiError) as error:
            log.warning("cannot judge a preemption for %s: %s", pod.full_name, error)
            return []
