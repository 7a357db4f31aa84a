"""Feeds the cluster's pods, GPUNodes and quotas into the ledger."""

import asyncio
import contextlib
import heapq
import itertools
import logging
import time
from collections.abc import Iterator, Mapping
from typing import NoReturn

from extender.watches.agents import AgentHandler
from gpuslice.allocations.assignment import Assignment, inventory_of
from gpuslice.allocations.records import hami_fault_of
from gpuslice.gpus.inventory import GPUNode
from gpuslice.gpus.request import RequestError
from gpuslice.gpus.selftest import LastTest, stored_in
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.faults import Faults, report_fault
from gpuslice.kube.mirror import Mirror
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.objects.resources import footprint_of
from gpuslice.requests import reasons
from gpuslice.runtime.program import running
from gpuslice.scheduling.nominations import Nominations
from gpuslice.scheduling.placement.packed.demand import REMEMBERED
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.cluster_state import ClusterState
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.teams.entitlements import entitlement_in
from gpuslice.teams.quota import ResourceQuota, fault_of

log = logging.getLogger(__name__)

_TREE_SECONDS = 2


class PodHandler:
    def __init__(self, placer: Placer, namespace: str = "") -> None:
        """The namespace is the one that has the agents' pods."""
        self.agents = AgentHandler(placer.ledger, namespace)
        self._placer = placer
        self.synced = asyncio.Event()
        self.unbound: dict[str, Pod] = {}
        self.nominations = Nominations(placer)
        # Set at each change of a pod, for whoever clears it.
        self.has_changed = asyncio.Event()
        self._arrivals = itertools.count()
        self._sample: list[tuple[str, Pod]] = []

    def changed(self, pod: Pod) -> None:
        uid = pod.metadata.uid
        self.agents.changed(pod)
        self.has_changed.set()
        before = self._placer.ledger.assignment(uid)
        try:
            self._placer.observe(pod)
        except Exception:
            self._close_node_if_uncounted(pod)
            raise
        self.nominations.observe(pod)
        if pod.spec.node_name and (fault := hami_fault_of(pod)):
            report_fault(pod.metadata, fault)
        assignment = self._placer.ledger.assignment(uid)
        if assignment and assignment.fault and assignment != before:
            cause = (
                f"node {assignment.node}: {assignment.fault}. Delete that pod to reopen the node"
            )
            report_fault(pod.metadata, cause)
        if assignment and not before:
            if not self.synced.is_set():
                # Uids are random, so the highest are a fair sample.
                keep = heapq.heappush if len(self._sample) < REMEMBERED else heapq.heappushpop
                keep(self._sample, (f"{uid} {next(self._arrivals)}", pod))
            elif assignment.loads:
                # Another replica has placed it.
                self._learn_from(pod)
        if pod.spec.node_name or pod.finished:
            self.unbound.pop(uid, None)
        else:
            self.unbound[uid] = pod

    def deleted(self, pod: Pod) -> None:
        self.unbound.pop(pod.metadata.uid, None)
        self.nominations.remove(pod)
        self._placer.remove(pod.metadata, time.monotonic())
        self.agents.deleted(pod)

    def listed(self, uids: set[str]) -> None:
        for uid in self.unbound.keys() - uids:
            self.deleted(self.unbound[uid])
        self._placer.keep_only(uids)
        self.agents.listed(uids)
        self.synced.set()

    def contested(self) -> list[Metadata]:
        """The pods for which an earlier leader may have a Binding under way."""
        members = self._placer.gangs.of_pod
        return [
            pod.metadata
            for uid, pod in self.unbound.items()
            if uid in members or self._asks_for_gpu(pod)
        ]

    def record_listed_demand(self) -> None:
        """Lets the policy learn the mix of requests from the pods that the first list found."""
        for _, pod in self._sample:
            try:
                self._learn_from(pod)
            except Exception:
                # This runs outside the watch, and at every start.
                log.exception("cannot learn from pod %s", pod.full_name)
        self._sample = []

    def _close_node_if_uncounted(self, pod: Pod) -> None:
        """It reopens once the pod's fallback is counted. No tenant can write an allocation."""
        about, node, ledger = pod.metadata, pod.spec.node_name, self._placer.ledger
        if node and names.ALLOCATION in about.annotations:
            known = ledger.assignment(about.uid)
            if not known or known.node != node or not (known.loads or known.is_spare):
                fault = reasons.unreadable_allocation(about.uid, "see its Events")
                ledger.allocate(about.uid, Assignment(node, {}, fault))

    def _learn_from(self, pod: Pod) -> None:
        placer = self._placer
        with contextlib.suppress(RequestError):
            request = placer.request_of(pod)
            if request or pod.spec.node_name in placer.ledger.states():
                placer.packed.history.see(pod.metadata.uid, request, footprint_of(pod))

    def _asks_for_gpu(self, pod: Pod) -> bool:
        try:
            return self._placer.request_of(pod) is not None
        except RequestError:
            return False


class GpuNodeHandler(Mirror[GPUNode]):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger
        self.selftests: dict[str, LastTest] = {}

    def put(self, gpu_node: GPUNode) -> None:
        name, inventory = gpu_node.metadata.name, inventory_of(gpu_node)
        if isinstance(inventory, str):
            report_fault(gpu_node.metadata, inventory)
        self._ledger.set_inventory(name, inventory)
        self.selftests[name] = LastTest.of(stored_in(gpu_node))

    def remove(self, about: Metadata) -> None:
        self.selftests.pop(about.name, None)
        self._ledger.set_inventory(about.name, None)


class QuotaHandler(Mirror[ResourceQuota]):
    def __init__(self, state: ClusterState, aliases: Mapping[str, str] = {}) -> None:
        super().__init__()
        self._teams, self._namespaces = state.ledger.teams, state.facts.namespaces
        self._aliases = aliases
        # By namespace, and then by uid.
        self._quotas: dict[str, dict[str, ResourceQuota]] = {}

    def counts_claims(self, namespace: str) -> bool:
        return any(quota.counts_claims for quota in self._quotas.get(namespace, {}).values())

    def put(self, quota: ResourceQuota) -> None:
        about, own = quota.metadata, self._quotas.setdefault(quota.metadata.namespace, {})
        own[about.uid] = quota
        self._teams.set_quotas(about.namespace, list(own.values()), self._aliases)
        if fault := fault_of(quota):
            report_fault(about, fault)
        for slip in entitlement_in(own.values()).slips:
            if slip.quota == about.name:
                report_fault(about, f"the namespace {slip}")

    def remove(self, about: Metadata) -> None:
        others = self._quotas.pop(about.namespace, {})
        others.pop(about.uid, None)
        if others:
            self._quotas[about.namespace] = others
        self._teams.set_quotas(about.namespace, list(others.values()), self._aliases)

    async def run(self, api: Api) -> NoReturn:
        faults = Faults()
        faults.kind = "ResourceQuota"
        async with running(list_and_watch(api, paths.QUOTAS, ResourceQuota, self)):
            before: set[tuple[str, str]] = set()
            while True:
                await asyncio.sleep(_TREE_SECONDS)
                # A department may be created just after its team, so a fault must be seen twice.
                found = set(self._faults_in_the_tree())
                for namespace, fault in found & before:
                    for quota in self._quotas[namespace].values():
                        if names.PARENT in quota.metadata.annotations:
                            faults.report(quota.metadata, f"the namespace {fault}")
                before = found

    def _faults_in_the_tree(self) -> Iterator[tuple[str, str]]:
        tree = self._teams.tree
        for namespace in tree.entitlements if self._namespaces else ():
            yield from ((namespace, fault) for fault in tree.faults_of(namespace, self._namespaces))
