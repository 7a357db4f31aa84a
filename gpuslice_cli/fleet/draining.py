"""Waits for GPUs to be empty, and says what is left."""

import asyncio
import time
from collections.abc import Sequence

from gpuslice.allocations.claims import ResourceClaim
from gpuslice.allocations.holdings import holdings
from gpuslice.gpus.inventory import Inventory
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.eviction import Outcome, evict
from gpuslice.kube.watch import list_all
from gpuslice.objects.pod import Metadata
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.words import counted
from gpuslice.requests.maintenance import is_meant
from gpuslice_cli.fleet.cordons import inventory_at
from gpuslice_cli.terminal import say

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 5


class Drain:
    def __init__(self, api: Api, node: str, named: Sequence[str], token: str, evicts: bool) -> None:
        self._api, self._node, self._named, self._token = api, node, named, token
        self._evicts = evicts
        self._refused_at: dict[str, float] = {}
        self.state = "starting"

    async def finish(self) -> None:
        while state := await self._step():
            if state != self.state:
                say(state)
            self.state = state
            await asyncio.sleep(_POLL_SECONDS)

    async def _step(self) -> str:
        """What is left to wait for."""
        inventory = await inventory_at(self._api, self._node)
        gpus = [c for c in inventory.cards if any(is_meant(c, name) for name in self._named)]
        # Evicting before that would only bring the pods back.
        if not all(gpu.cordoned for gpu in gpus):
            return "waiting for the agent to close the GPUs"
        if pods := await self._pods_left(inventory, {gpu.id for gpu in gpus}):
            for pod in pods if self._evicts else ():
                await self._evict(pod)
            shown = ", ".join(f"{pod.namespace}/{pod.name}" for pod in pods[:5])
            shown += ", …" * (len(pods) > 5)
            return f"waiting for {counted(len(pods), 'pod')}: {shown}"
        if self._token and inventory.drained != self._token:
            return "waiting for the agent to let go of the driver"
        return ""

    async def _pods_left(self, inventory: Inventory, gpus: set[str]) -> list[Metadata]:
        query = {"fieldSelector": f"spec.nodeName={self._node},{paths.UNFINISHED}"}
        pods = await list_all(self._api, paths.PODS, PodDetails, query)
        claimed = {(p.metadata.namespace, name) for p in pods for name in p.claim_names.values()}
        claims = [await self._api.find(paths.claim(*each), ResourceClaim) for each in claimed]
        holders = {
            (each.namespace, each.pod)
            for each in holdings(pods, filter(None, claims), {self._node: inventory.cards})
            if each.gpu in gpus or self._token
        }
        return [p.metadata for p in pods if (p.metadata.namespace, p.metadata.name) in holders]

    async def _evict(self, pod: Metadata) -> None:
        refused_at = self._refused_at.get(pod.uid)
        if pod.deletion_timestamp or (
            refused_at and time.monotonic() < refused_at + _RETRY_SECONDS
        ):
            return
        eviction = await evict(self._api, pod)
        if eviction.status in (401, 403):
            raise ApiError(eviction.status, eviction.cause)
        if eviction.outcome is Outcome.EVICTED:
            say(f"evicted {pod.namespace}/{pod.name}")
        elif not eviction.is_done:
            if not refused_at:
                say(f"cannot evict {pod.namespace}/{pod.name} yet: {eviction.cause}")
            self._refused_at[pod.uid] = time.monotonic()
