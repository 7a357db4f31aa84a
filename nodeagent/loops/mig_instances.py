"""Has a MIG instance created for each placement that a pod of this node is allocated."""

import asyncio
import contextlib
from collections.abc import Sequence

from gpuslice.gpus.mig import is_placement
from nodeagent.core.startcheck import Refusal, has_started
from nodeagent.devices.protocol import WantedInstance, WantedInstances
from nodeagent.loops.discovery import Discovery
from nodeagent.loops.pod_cache import PodCache

# The kubelet waits 30 s for PreStartContainer.
_CREATION_SECONDS = 20


class MigInstances:
    def __init__(self, discovery: Discovery, pod_cache: PodCache) -> None:
        self._discovery, self._pod_cache = discovery, pod_cache
        self._updated = asyncio.Event()
        discovery.on_update.append(self._updated.set)

    def follow_pods(self) -> None:
        """Call it only once the pods have been listed, or their instances would be destroyed."""
        cache = self._pod_cache
        wanted = [
            (pod, share.gpu)
            for pod in cache.with_shares()
            for share in cache.shares_of(pod)
            if is_placement(share.gpu) and not share.is_inherited
        ]
        # After a reboot, a forged pod must not get the slices of one that had started.
        wanted.sort(key=lambda each: not has_started(each[0], each[0].container_ids))
        instances = (WantedInstance(gpu, pod.metadata.uid) for pod, gpu in wanted)
        self._discovery.set_instances(WantedInstances(tuple(dict.fromkeys(instances))))

    async def await_instances(self, pod_uid: str, gpus: Sequence[str]) -> None:
        """Waits until they can be used, or it is known why not. check() then tells which."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CREATION_SECONDS):
                while any(self._is_coming(pod_uid, gpu) for gpu in gpus):
                    self._updated.clear()
                    await self._updated.wait()

    def check(self, pod_uid: str, gpu: str) -> None:
        """Raises Refusal if the GPU is a placement that has no instance for this pod."""
        placement = self._discovery.devices[gpu].placement
        if placement and placement.pod != pod_uid:
            raise Refusal(f"MIG instance {gpu}: {placement.failure or 'it is not created yet'}")

    def _is_coming(self, pod_uid: str, gpu: str) -> bool:
        device = self._discovery.devices.get(gpu)
        if not device or not device.placement or device.problem:
            return False
        if device.placement.pod != pod_uid:
            return not device.placement.failure
        return self._discovery.accesses.of(device) is None
