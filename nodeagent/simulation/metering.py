"""Gives the made-up use of simulated pods to the watchdog, the expected use and the shrinks."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field
from typing import NoReturn

from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from gpuslice.allocations.resizing import acknowledgement, unfinished_resize
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.request import RequestError
from gpuslice.kube.client import Api
from gpuslice.kube.events import Events
from gpuslice.objects.pod import Pod
from gpuslice.requests.syntax import wants_limiter
from nodeagent.core.expected_use import ExpectedUse, can_take_spare_pods
from nodeagent.core.settings import NodeSettings
from nodeagent.core.shares import Share, shares_running
from nodeagent.core.shrinking import shrinks_of
from nodeagent.core.usage import Usage
from nodeagent.loops.enforcer import Enforcer, Scene
from nodeagent.loops.reconciler import Reconciler
from nodeagent.metrics import Counters
from nodeagent.simulation.usage import held_by, usage_of

_ROUND_SECONDS = 0.25
_STALE_SECONDS = 8
_NODES_A_STEP = 20


@dataclass
class _Node:
    expected: ExpectedUse
    enforcer: Enforcer
    pods: dict[str, Pod] = field(default_factory=dict)
    # By uid. A pod's containers start a round after it has come, as no real one is quicker.
    shares: dict[str, list[Share]] = field(default_factory=dict)
    seen: set[str] = field(default_factory=set)


class Metering:
    """It is told of pods by the simulated kubelets' watch.

    Made-up use counts with its peak, so most of thousands of nodes need a look only now and then.
    """

    def __init__(
        self, api: Api, events: Events, publisher: Reconciler, window_seconds: float
    ) -> None:
        self._api, self._publisher, self._window = api, publisher, window_seconds
        self._events, self._counters = events, Counters(CollectorRegistry())
        self._nodes: dict[str, _Node] = {}
        self._due: dict[str, float] = {}

    def with_no_pods(self, gpus: tuple[Gpu, ...]) -> dict[str, dict[str, int]]:
        return {gpu.id: {} for gpu in gpus if self._window and can_take_spare_pods(gpu)}

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            now = time.monotonic()
            for count, name in enumerate([n for n, at in self._due.items() if at <= now], 1):
                await self._look_at(name)
                if not count % _NODES_A_STEP:
                    await asyncio.sleep(0)

    def changed(self, pod: Pod) -> None:
        if pod.finished:
            self.deleted(pod)
            return
        if not (node := self._nodes.get(name := pod.spec.node_name)):
            parts = self._api, self._events, self._counters, NodeSettings(), _STALE_SECONDS
            node = self._nodes[name] = _Node(ExpectedUse(self._window), Enforcer(*parts))
        node.pods[pod.metadata.uid], self._due[name] = pod, 0
        node.shares.pop(pod.metadata.uid, None)

    def deleted(self, pod: Pod) -> None:
        if (node := self._nodes.get(pod.spec.node_name)) and node.pods.pop(pod.metadata.uid, None):
            node.shares.pop(pod.metadata.uid, None)
            node.seen.discard(pod.metadata.uid)
            self._due[pod.spec.node_name] = 0

    async def _look_at(self, name: str) -> None:
        node, now, inventory = self._nodes[name], time.monotonic(), self._publisher.wanted.get(name)
        resizing = [pod for pod in node.pods.values() if unfinished_resize(pod.metadata)]
        # A shrink also depends on the node's GPUs, which can change.
        self._due[name] = now + (1 if resizing else max(node.expected.pause, 1))
        if not node.pods:
            del self._due[name], self._nodes[name]
        if not inventory:
            return
        shares = []
        for uid, pod in node.pods.items():
            if uid not in node.shares:
                runs = uid in node.seen and pod.status.phase == "Running"
                ids = {each: f"{uid}/{each}" for each in pod.lasting()} if runs else {}
                node.shares[uid] = shares_running(pod, ids, inventory.gpus)
            shares += node.shares[uid]
        for uid in node.pods.keys() - node.seen:
            node.seen.add(uid)
            del node.shares[uid]
            self._due[name] = 0
        scenes = [_scene(gpu, [s for s in shares if s.gpu == gpu.id]) for gpu in inventory.gpus]
        expected = node.expected.update(((each.usage, each.shares) for each in scenes), now)
        shrunk = sorted(
            acknowledgement(pod.metadata) for pod in resizing if _has_shrunk(pod, inventory.gpus)
        )
        self._publisher.publish(
            name, replace(inventory, expected_mib=expected, shrunk=tuple(shrunk))
        )
        # Nobody is evicted for use that was only made up.
        watched = [s for s in scenes if any(e.is_spare or held_by(e.pod) for e in s.shares)]
        if watched:
            self._due[name] = 0
        await node.enforcer.act(watched)


def _scene(gpu: Gpu, shares: list[Share]) -> Scene:
    usage = usage_of(gpu, [share for share in shares if share.container_id], at_peak=True)
    counted = {share.container_id: 0 for share, _, _ in usage.uses if _has_limiter(share, usage)}
    return Scene(gpu, usage._replace(counted=counted), shares)


def _has_shrunk(pod: Pod, gpus: tuple[Gpu, ...]) -> bool:
    """Made-up use follows the limit, so only a stated amount can be in the way."""
    shrinks, used = shrinks_of(pod, gpus).values(), held_by(pod.metadata) or 0
    return bool(shrinks) and all(each.allows(used) for each in shrinks)


def _has_limiter(share: Share, usage: Usage) -> bool:
    with contextlib.suppress(RequestError):
        return wants_limiter(share.pod.annotations) and usage.is_enforced(share)
    return False
