"""Feeds the cluster's pods and GPUNodes into the ledger."""

import asyncio
import contextlib
import heapq
import logging

from extender.core.ledger import Ledger, inventory_of
from extender.core.packed.demand import REMEMBERED
from extender.core.placer import Placer
from gpuslice.model.footprint import footprint_of
from gpuslice.model.inventory import GPUNode
from gpuslice.model.pod import Metadata, Pod
from gpuslice.model.request import RequestError

log = logging.getLogger(__name__)


class PodMirror:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self.synced = asyncio.Event()
        # The GPU pods that the first list found unbound.
        self.inherited: dict[str, Metadata] = {}
        self._sample: list[tuple[str, Pod]] = []

    def changed(self, pod: Pod) -> None:
        uid = pod.metadata.uid
        before = self._placer.ledger.booking(uid)
        self._placer.observe(pod)
        booking = self._placer.ledger.booking(uid)
        if booking and booking.fault and booking != before:
            log.error(
                "node %s: %s. Delete that pod to reopen the node", booking.node, booking.fault
            )
        if booking and booking != before and not self.synced.is_set():
            # Uids are random, so the highest are a fair sample.
            keep = heapq.heappush if len(self._sample) < REMEMBERED else heapq.heappushpop
            keep(self._sample, (f"{uid} {pod.metadata.resource_version}", pod))
        if pod.spec.node_name:
            self.inherited.pop(uid, None)
        elif not self.synced.is_set() and self._asks_for_gpu(pod):
            self.inherited[uid] = pod.metadata

    def deleted(self, pod: Pod) -> None:
        self.inherited.pop(pod.metadata.uid, None)
        self._placer.forget(pod.metadata.uid)

    def listed(self, uids: set[str]) -> None:
        self._placer.keep_only(uids)
        self.synced.set()

    def teach(self) -> None:
        """Lets the policy learn the mix of requests from the pods that the first list found."""
        placer, states = self._placer, self._placer.ledger.states()
        for _, pod in self._sample:
            with contextlib.suppress(RequestError):
                request = placer.request_of(pod)
                if request or pod.spec.node_name in states:
                    placer.packed.history.see(pod.metadata.uid, request, footprint_of(pod))
        self._sample = []

    def _asks_for_gpu(self, pod: Pod) -> bool:
        try:
            return self._placer.request_of(pod) is not None
        except RequestError:
            return False


class NodeMirror:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._uids: dict[str, str] = {}
        self.synced = asyncio.Event()

    def changed(self, gpu_node: GPUNode) -> None:
        name = gpu_node.metadata.name
        inventory = inventory_of(gpu_node)
        if isinstance(inventory, str):
            log.error("node %s: %s", name, inventory)
        self._uids[name] = gpu_node.metadata.uid
        self._ledger.set_inventory(name, inventory)

    def deleted(self, gpu_node: GPUNode) -> None:
        self._remove(gpu_node.metadata.name)

    def listed(self, uids: set[str]) -> None:
        for name in [name for name, uid in self._uids.items() if uid not in uids]:
            self._remove(name)
        self.synced.set()

    def _remove(self, name: str) -> None:
        self._uids.pop(name, None)
        self._ledger.set_inventory(name, None)
