"""Gives the agent's idle timeout the readings of simulated pods."""

import asyncio
import time
from typing import NoReturn

from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from gpuslice.allocations.records import record_of
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.events import Events
from gpuslice.kube.named_watches import NamedWatches
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.objects.units import truth_in
from gpuslice.runtime.program import running
from nodeagent.core.idle_clock import Activity
from nodeagent.core.report import Idleness
from nodeagent.loops.idle.evictor import IdleEvictor
from nodeagent.loops.idle.timers import IdleTimers
from nodeagent.loops.reconciler import Reconciler
from nodeagent.metrics import IdleCounters

# On a pod: it uses no compute. Every other pod always uses some.
IDLE = "simulation.gpuslice.io/idle"
_ROUND_SECONDS = 0.5
_STALE_SECONDS = 5


def is_idle(pod: Metadata) -> bool:
    return IDLE in pod.annotations and bool(truth_in(pod.annotations[IDLE]))


class Idling:
    """It is told of pods by the simulated kubelets' watch."""

    def __init__(self, api: Api, events: Events, publisher: Reconciler) -> None:
        self._publisher, self._inventories = publisher, publisher.wanted
        self._offering: set[str] = set()
        self._timers = IdleTimers(NamedWatches(paths.NAMESPACES), _STALE_SECONDS)
        self._evictor = IdleEvictor(api, events, self._timers, IdleCounters(CollectorRegistry()))
        self._pods: dict[str, Pod] = {}

    async def run(self) -> NoReturn:
        async with running(self._evictor.run()):
            while True:
                await asyncio.sleep(_ROUND_SECONDS)
                self._observe()

    def changed(self, pod: Pod) -> None:
        if is_idle(pod.metadata) and not pod.finished and (pod.uses_claims or record_of(pod)):
            self._pods[pod.metadata.uid] = pod
        else:
            self.deleted(pod)

    def deleted(self, pod: Pod) -> None:
        if self._pods.pop(pod.metadata.uid, None):
            self._observe()

    def idleness_of(self, pod: Metadata) -> Idleness:
        idleness = self._timers.idleness_of(pod)
        return idleness if is_idle(pod) else idleness._replace(seconds=0)

    def _observe(self) -> None:
        now = time.monotonic()
        activities = (
            Activity(pod, False, now, has_started=pod.status.phase == "Running")
            for pod in self._pods.values()
            if pod.spec.node_name in self._inventories
        )
        self._timers.observe(activities, self._pods)
        offered: dict[str, list[str]] = {node: [] for node in self._offering}
        for uid in self._timers.offered():
            offered.setdefault(self._pods[uid].spec.node_name, []).append(uid)
        self._offering = {node for node, uids in offered.items() if uids}
        for node in offered.keys() & self._inventories.keys():
            self._publisher.publish(node, replace(self._inventories[node], idle=(*offered[node],)))
