"""Lets the shares of simulated pods shrink, as an agent would."""

import asyncio
from collections.abc import Sequence
from typing import NoReturn

from msgspec.structs import replace

from gpuslice.allocations.resizing import acknowledgement, unfinished_resize
from gpuslice.gpus.inventory import Gpu
from gpuslice.objects.pod import Pod
from nodeagent.core.shrinking import shrinks_of
from nodeagent.loops.reconciler import Reconciler
from nodeagent.simulation.usage import held_by


class Shrinks:
    """It is told of pods by the simulated kubelets' watch."""

    def __init__(self, publisher: Reconciler) -> None:
        self._publisher = publisher
        # By node and uid, those with an unfinished resize.
        self._pods: dict[str, dict[str, Pod]] = {}

    async def run(self) -> NoReturn:
        """A node's GPUs can change too."""
        while True:
            await asyncio.sleep(1)
            for node in list(self._pods):
                self._publish(node)

    def changed(self, pod: Pod) -> None:
        if unfinished_resize(pod.metadata):
            self._pods.setdefault(pod.spec.node_name, {})[pod.metadata.uid] = pod
            self._publish(pod.spec.node_name)
        else:
            self.deleted(pod)

    def deleted(self, pod: Pod) -> None:
        if self._pods.get(pod.spec.node_name, {}).pop(pod.metadata.uid, None):
            self._publish(pod.spec.node_name)

    def listed(self, uids: set[str]) -> None:
        for pod in [pod for own in self._pods.values() for pod in own.values()]:
            if pod.metadata.uid not in uids:
                self.deleted(pod)

    def _publish(self, node: str) -> None:
        if inventory := self._publisher.wanted.get(node):
            pods = (pod for pod in self._pods[node].values() if _has_shrunk(pod, inventory.cards))
            shrunk = tuple(sorted(acknowledgement(pod.metadata) for pod in pods))
            self._publisher.publish(node, replace(inventory, shrunk=shrunk))
        if not self._pods[node]:
            del self._pods[node]


def _has_shrunk(pod: Pod, gpus: Sequence[Gpu]) -> bool:
    """Made-up use follows the limit, so only a stated amount can be in the way."""
    shrinks, used = shrinks_of(pod, gpus).values(), held_by(pod.metadata) or 0
    return bool(shrinks) and all(each.allows(used) for each in shrinks)
