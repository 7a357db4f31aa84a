"""Binds the next pod of a long queue without waiting for the scheduler to get round to it.

Whenever any pod comes or goes, kube-scheduler retries every pod that an extender has refused, one
after another. With thousands of them, freed room would stand idle for many seconds. So if the
scheduler has offered the node to the pod, and nothing that it weighs has changed for the worse
since, the extender writes the Binding at once. In any doubt the pod is left to the scheduler.
"""

import logging
import time

import msgspec

from extender.execution.binder import Binder
from extender.metrics.registry import Metrics
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.events import Events
from gpuslice.objects import names
from gpuslice.objects.node import Node
from gpuslice.objects.node_rules import PodWithRules
from gpuslice.objects.pod import Pod
from gpuslice.scheduling.placer import CannotPlace, Placer
from gpuslice.scheduling.state.node_facts import SKEW_SECONDS

log = logging.getLogger(__name__)

# The ledger counts these itself.
_RESOURCES = {"cpu", "memory", names.SLOT, names.STEERED}


class DirectBinder:
    def __init__(
        self, api: Api, placer: Placer, binder: Binder, events: Events, metrics: Metrics
    ) -> None:
        self._api = api
        self._placer = placer
        self._binder = binder
        self._events = events
        self._metrics = metrics

    async def bind(self, uid: str) -> bool:
        """Tries to bind a pod that has a grant, and tells whether it is bound."""
        placer = self._placer
        node = self._node_for(uid) if placer.rules.binds_directly and placer.queue.is_long else ""
        if not node:
            return False
        about = placer.waiting[uid].pod.metadata
        try:
            written = await self._api.call("GET", paths.pod(about.namespace, about.name))
            pod = msgspec.json.decode(written, type=Pod)
            if not _is_plain(msgspec.json.decode(written, type=PodWithRules)):
                return False
            # The watch may lag, and a drain cordons a node just before it frees room there.
            current = await self._api.get(paths.named(paths.NODES, node), Node)
            placer.facts.put_node(current, time.monotonic())
            if self._node_for(uid) != node or not placer.take_grant(pod, time.monotonic()):
                return False
            await self._bind(pod, node)
        except (ApiError, CannotPlace, msgspec.DecodeError) as error:
            log.warning("cannot bind %s/%s: %s", about.namespace, about.name, error)
            return False
        self._metrics.direct_binds.inc()
        message = f"Successfully assigned {pod.full_name} to {node}, as the next in the GPU queue"
        self._events.record("Pod", about, "Scheduled", message, warning=False)
        return True

    async def _bind(self, pod: Pod, node: str) -> None:
        unannounced = self._placer.directly_bound_nodes
        unannounced[node] = time.monotonic() + self._api.timeout
        try:
            await self._binder.bind(pod.metadata, node)
        finally:
            unannounced[node] = time.monotonic() + SKEW_SECONDS

    def _node_for(self, uid: str) -> str:
        """Returns the node of the pod's grant, if the scheduler's offer of it still holds."""
        placer = self._placer
        if uid not in placer.grants or not (assignment := placer.ledger.assignment(uid)):
            return ""
        pending_pod, node = placer.waiting[uid], assignment.node
        arriving = sum(each in placer.records.by_uid for each in placer.ledger.assignments_on(node))
        holds = (
            placer.rules.is_our_profile(pending_pod.pod)
            and all(placer.ledger.states()[node].allocatable)
            and placer.facts.still_suits(pending_pod.pod, node, pending_pod.since, arriving)
        )
        return node if holds else ""


def _is_plain(pod: PodWithRules) -> bool:
    """Tells whether the scheduler weighs only a node's labels, taints, CPU and RAM for it."""
    spec = pod.spec
    return (
        not (pod.has_other_rules or spec.topology_spread_constraints or spec.resources)
        and spec.affinity.keys() <= {"nodeAffinity"}
        and all(each.resources.requests.keys() <= _RESOURCES for each in pod.all_containers)
    )
