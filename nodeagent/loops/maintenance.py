"""Steps aside for a drain, or for a vendor's operator."""

import asyncio
from typing import NoReturn

from msgspec.structs import replace

from gpuslice.gpus.inventory import Gpu
from gpuslice.kube.eviction import Outcome, evict
from gpuslice.objects import names
from gpuslice.requests.maintenance import with_cordons
from nodeagent.core.settings import NodeSettings
from nodeagent.core.upgrades import Step, steps_due
from nodeagent.loops.context import AgentContext
from nodeagent.loops.discovery import Discovery


class Maintenance:
    def __init__(self, agent: AgentContext, settings: NodeSettings, discovery: Discovery) -> None:
        self._agent, self._settings, self._discovery = agent, settings, discovery
        self._node, self._pod_cache = agent.configuration, agent.pod_cache
        self._steps: dict[str, Step] = {}
        self._drain = ""

    def follow(self) -> None:
        self._steps = steps_due(self._node.labels, self._node.taints)
        asked = self._node.annotations.get(names.DRAIN, "")
        # Once it has let go, a pod that lands late must not make it take the driver again.
        if not asked or self._drain or not self._pod_cache.with_gpus():
            self._drain = asked
        causes = {
            vendor: "the vendor's operator is changing the driver"
            for vendor, step in self._steps.items()
            if step >= Step.LET_GO
        }
        if self._drain:
            causes = dict.fromkeys(names.VENDORS, "the node is drained")
        self._discovery.release_driver(causes)

    @property
    def drained(self) -> str:
        return self._drain if self._discovery.has_released_driver else ""

    def cordoned(self, gpus: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
        return tuple(
            replace(gpu, cordoned=True) if gpu.vendor in self._steps else gpu
            for gpu in with_cordons(gpus, self._node.annotations)
        )

    async def keep_evicting(self) -> NoReturn:
        api, events, refused = self._agent.api, self._agent.events, set[str]()
        while True:
            await asyncio.sleep(self._agent.round_seconds)
            vendors = {vendor for vendor, step in self._steps.items() if step is Step.EVICT}
            if not vendors or self._settings.driver_upgrade != "evict":
                refused.clear()
                continue
            spared = {
                k for k, each in self._discovery.devices.items() if each.vendor not in vendors
            }
            for pod in self._pod_cache.with_gpus():
                about = pod.metadata
                gpus = {share.gpu for share in self._pod_cache.shares_of(pod)}
                # With no shares, its record cannot be read, and it might be on any GPU.
                if about.deletion_timestamp or (gpus or self._discovery.devices.keys()) <= spared:
                    continue
                eviction = await evict(api, about)
                if eviction.outcome is Outcome.EVICTED:
                    events.record("Pod", about, "GPUEvicted", "The GPU driver is being upgraded")
                elif not eviction.is_done and about.uid not in refused:
                    refused.add(about.uid)
                    message = f"The pod holds up an upgrade of the GPU driver: {eviction.cause}"
                    events.record("Pod", about, "GPUEvictionRefused", message)
