"""Keeps each node's RAM holders equal to what the ledger has allocated of its unified memory."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from typing import NoReturn

from extender.autoscaling.planning.ram_holders import adjustment_for, holder_for, node_of, ram_of
from gpuslice.autoscaling.pools import PAUSE_IMAGE, Pools
from gpuslice.gpus.unified_memory import TOO_LITTLE_RAM
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError, ignoring
from gpuslice.kube.events import Events
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects import names
from gpuslice.objects.decoding import decode
from gpuslice.objects.pod import Metadata, Object, Owner, Pod
from gpuslice.runtime.program import for_each, running, wait_at_most
from gpuslice.runtime.yamlfile import FollowedFile
from gpuslice.scheduling.placer import CannotPlace
from gpuslice.scheduling.state.ledger import Ledger

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
# A pending holder is first in the scheduler's queue once its back-off of a second is over. Only
# then can the RAM that it is to take over be freed.
_BACKOFF_SECONDS = 2
_PATIENCE_SECONDS = 6
# Before a holder that was refused, or that failed on its node, is made again.
_RETRY_SECONDS = 10
_AT_ONCE = 8


class RamKeeper:
    def __init__(
        self,
        api: Api,
        ledger: Ledger,
        namespace: str,
        events: Events,
        pools: FollowedFile[Pools] | None,
    ) -> None:
        self._api, self._ledger, self._events, self._pools = api, ledger, events, pools
        self._namespace, self._path = namespace, paths.namespaced(namespace, "pods")
        # By node and then by uid.
        self._holders: dict[str, dict[str, Pod]] = defaultdict(dict)
        self._created_at: dict[str, float] = {}
        self._not_before: dict[str, float] = {}
        # By node, why the API server refuses its holders.
        self._refusals: dict[str, str] = {}
        self._listed, self._due = asyncio.Event(), asyncio.Event()
        self._looked = asyncio.Condition()

    async def hold(self, key: str, pod: Metadata) -> None:
        """Returns once the RAM for that entry of the ledger is held. Raises CannotPlace."""
        assignment = self._ledger.assignment(key)
        if not assignment or (node := assignment.node) not in self._ledger.unified_nodes:
            return
        self._due.set()
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS), self._looked:
                await self._looked.wait_for(
                    lambda: self._is_held(key, node) or node in self._refusals
                )
        except TimeoutError:
            raise CannotPlace(TOO_LITTLE_RAM) from None
        if not self._is_held(key, node):
            message = f"Other pods can be given the RAM of its share: {self._refusals[node]}"
            self._events.record("Pod", pod, "GPURAMNotHeld", message[:1000], warning=True)

    async def run(self) -> NoReturn:
        self._holders.clear()
        self._listed.clear()
        async with running(list_and_watch(self._api, self._path, Pod, self)):
            await self._listed.wait()
            while True:
                self._due.clear()
                await for_each({*self._ledger.unified_nodes, *self._holders}, self._keep, _AT_ONCE)
                async with self._looked:
                    self._looked.notify_all()
                await wait_at_most(_LOOK_SECONDS, self._due)

    def changed(self, pod: Pod) -> None:
        if pod.metadata.labels.get(names.PLACEHOLDER) == names.RAM_HOLDER:
            self._holders[node_of(pod)][pod.metadata.uid] = pod
            self._due.set()

    def deleted(self, pod: Pod) -> None:
        self._holders.get(node_of(pod), {}).pop(pod.metadata.uid, None)

    def listed(self, uids: set[str]) -> None:
        for holders in self._holders.values():
            for uid in holders.keys() - uids:
                del holders[uid]
        self._listed.set()

    def _is_held(self, key: str, node: str) -> bool:
        """Room that is only reserved for others need not be held yet."""
        held, assignments = self._ledger.held_ram(node), self._ledger.assignments_on(node)
        firm = sum(
            mib for uid, mib in held.items() if uid == key or not assignments[uid].is_reserved
        )
        bound = [pod for pod in self._live_on(node) if pod.spec.node_name]
        return key not in held or ram_of(bound) >= firm

    def _live_on(self, node: str) -> list[Pod]:
        holders = self._holders.get(node, {}).values()
        return [pod for pod in holders if not (pod.finished or pod.metadata.deletion_timestamp)]

    async def _keep(self, node: str) -> None:
        wanted, now = sum(self._ledger.held_ram(node).values()), time.monotonic()
        if not (wanted or self._holders.get(node)):
            for by_node in (self._holders, self._created_at, self._not_before, self._refusals):
                by_node.pop(node, None)
            return
        try:
            for holder in [pod for pod in self._holders[node].values() if pod.finished]:
                self._not_before[node] = now + _RETRY_SECONDS
                await self._delete(holder)
            kept, lacking, surplus = adjustment_for(wanted, self._live_on(node))
            is_settled = all(holder.spec.node_name for holder in kept) or (
                now > self._created_at.get(node, -math.inf) + _BACKOFF_SECONDS
            )
            if lacking and now >= self._not_before.get(node, 0):
                await self._create(node, lacking)
            elif not lacking and is_settled:
                for holder in surplus:
                    await self._delete(holder)
        except ApiError as error:
            log.warning("cannot hold the RAM of the shares on %s: %s", node, error)
            self._not_before[node] = now + (_RETRY_SECONDS if error.refused else _BACKOFF_SECONDS)
            if error.status in (403, 422):
                self._refusals[node] = str(error)

    async def _create(self, node: str, ram_mib: int) -> None:
        # When it is deleted, so are they. That covers an uninstall, with no extender left.
        name = names.MOVES_CONFIG_MAP
        about = (await self._api.get(paths.config_map(self._namespace, name), Object)).metadata
        manifest = holder_for(
            node, ram_mib, self._pools.content.image if self._pools else PAUSE_IMAGE
        )
        owner = Owner("ConfigMap", name, about.uid, "v1", controller=True)
        manifest["metadata"]["ownerReferences"] = [owner]
        holder = decode(await self._api.call("POST", self._path, manifest), Pod)
        # The watch may have shown a later version already.
        self._holders[node].setdefault(holder.metadata.uid, holder)
        self._created_at[node] = time.monotonic()
        self._refusals.pop(node, None)

    async def _delete(self, holder: Pod) -> None:
        with ignoring(404):
            path = paths.named(self._path, holder.metadata.name)
            await self._api.call("DELETE", path, {"gracePeriodSeconds": 0})
        self.deleted(holder)
