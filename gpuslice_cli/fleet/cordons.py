"""Closes and opens GPUs, in the Node's annotations, and waits for them to be empty."""

import asyncio
import time
from collections.abc import Callable, Sequence

from gpuslice.allocations.claims import ResourceClaim
from gpuslice.allocations.holdings import holdings
from gpuslice.gpus.inventory import GPUNode, Inventory, UnreadableInventory
from gpuslice.hami import options as hami_options
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError, ignoring
from gpuslice.kube.eviction import Outcome, evict
from gpuslice.kube.watch import list_all
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata, Object
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.words import counted
from gpuslice.requests.maintenance import ALL, is_meant, listed_in
from gpuslice.runtime.errors import Failure
from gpuslice_cli.terminal import say

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 5


async def inventory_at(api: Api, node: str) -> Inventory:
    if not (found := await api.find(paths.named(paths.GPU_NODES, node), GPUNode)):
        raise Failure(f"there is no GPU node {node!r}; kubectl get gpunodes lists them")
    try:
        return found.inventory()
    except UnreadableInventory as cause:
        raise Failure(f"cannot read the GPUNode {node}: {cause}") from None


async def gpus_named(api: Api, node: str, typed: Sequence[str] | None) -> list[str]:
    """Returns them as the annotation has them."""
    gpus, named = (await inventory_at(api, node)).gpus, []
    # A MIG placement stands for its GPU, since the others would take its slices.
    whole = list(dict.fromkeys(gpu.parent or gpu.id for gpu in gpus))
    for text in (
        word.casefold() for each in typed or () for word in each.replace(",", " ").split()
    ):
        exact = [name for name in whole if name.casefold() == text]
        exact += [gpu.parent for gpu in gpus if gpu.parent and gpu.id.casefold() == text]
        ids = exact or [name for name in whole if name.casefold().startswith(text)]
        # As nvidia-smi and lspci print them.
        address = text[-12:] if text.count(":") == 2 else f"0000:{text}"
        if any(gpu.pci_address == address for gpu in gpus):
            named.append(address)
        elif len(ids) == 1:
            named += ids
        else:
            choices = ", ".join(ids or whole)
            raise Failure(f"{text!r} names {len(ids)} GPUs of {node}; write one of {choices}")
    if typed and not named:
        raise Failure("a GPU's name is empty; leave it out to mean all GPUs")
    return named or [ALL]


async def cordon_gpus(api: Api, node: str, named: list[str], token: str = "") -> str:
    """Gives the drain's token, which is that of one under way, if there is one."""

    def with_them(annotations: dict[str, str]) -> dict[str, str | None]:
        closed = dict.fromkeys(listed_in(annotations, names.CORDON) + named)
        asked = {names.DRAIN: annotations.get(names.DRAIN) or token} if token else {}
        return {names.CORDON: ALL if ALL in closed else ",".join(closed), **asked}

    changes = await _annotate(api, node, with_them)
    return changes.get(names.DRAIN) or ""


async def uncordon_gpus(api: Api, node: str, named: list[str]) -> None:
    present = (await inventory_at(api, node)).gpus
    opened = [gpu for gpu in present if any(is_meant(gpu, name) for name in named)]

    def without_them(annotations: dict[str, str]) -> dict[str, str | None]:
        changes: dict[str, str | None] = {names.DRAIN: None}
        for key in (names.CORDON, hami_options.CORDON):
            closed: list[str] = []
            for name in listed_in(annotations, key) if named != [ALL] else ():
                meant = [gpu for gpu in present if is_meant(gpu, name)]
                others = [gpu.parent or gpu.id for gpu in meant if gpu not in opened]
                closed += [name] if len(others) == len(meant) and name not in named else others
            changes[key] = ",".join(dict.fromkeys(closed)) or None
        return changes

    await _annotate(api, node, without_them)


async def _annotate(
    api: Api, node: str, changes_to: Callable[[dict[str, str]], dict[str, str | None]]
) -> dict[str, str | None]:
    path = paths.named(paths.NODES, node)
    while True:
        about = (await api.get(path, Object)).metadata
        changes = changes_to(about.annotations)
        patch = {"metadata": {"annotations": changes, "resourceVersion": about.resource_version}}
        with ignoring(409):
            await api.patch(path, patch)
            return changes


class Drain:
    """Waits for GPUs to be empty, and says what is left."""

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
        """Returns what is left to wait for."""
        inventory = await inventory_at(self._api, self._node)
        gpus = [c for c in inventory.gpus if any(is_meant(c, name) for name in self._named)]
        # Evicting before that would only bring the pods back.
        if not all(gpu.cordoned for gpu in gpus):
            return "waiting for the agent to close the GPUs"
        if pods := await self._pods_left(inventory, {gpu.id for gpu in gpus}):
            for pod in pods if self._evicts else ():
                await self._evict(pod)
            shown = ", ".join(f"{pod.namespace}/{pod.name}" for pod in pods[:5])
            if len(pods) > 5:
                shown += ", …"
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
            for each in holdings(pods, filter(None, claims), {self._node: inventory.gpus})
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
