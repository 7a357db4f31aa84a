"""Makes the scheduler retry a waiting pod when there is room for it.

The scheduler retries when a pod goes, but often before this process has seen that, and it knows
nothing of holds, quotas or GPUNodes. Without a nudge the pod would wait five minutes.
"""

import asyncio
import logging
import time
import uuid
from collections.abc import Container
from typing import NoReturn

import msgspec

from extender.core.placer import Placer, Waiter
from extender.metrics import Metrics
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.model import names
from gpuslice.model.pod import Metadata, Pod
from gpuslice.program import for_each

log = logging.getLogger(__name__)

# Long enough for the scheduler's own retry to take the room, which saves the write.
_PAUSE_SECONDS = 0.2
_BATCH = 16
# A waiter that the watch has not shown for this long was probably deleted before its last filter.
_UNSEEN_SECONDS = 10
# A refusal may be a policy's, or that of an API server that has not read its roles yet.
_REFUSED_SECONDS = 5


async def touch(api: Api, pod: Metadata, token: str = "") -> Pod:
    """Gives the pod a new version, which requeues it. Through status, for the smaller right."""
    annotations = {names.WOKEN: token or uuid.uuid4().hex[:12]}
    change = {"metadata": {"uid": pod.uid, "annotations": annotations}}
    reply = await api.patch(paths.pod(pod.namespace, pod.name) + "/status", change)
    return msgspec.json.decode(reply, type=Pod)


class Waker:
    def __init__(self, api: Api, placer: Placer, metrics: Metrics, unbound: Container[str]) -> None:
        self._api = api
        self._placer = placer
        self._metrics = metrics
        self._unbound = unbound
        self._retry_at: dict[str, float] = {}

    async def run(self) -> NoReturn:
        ledger = self._placer.ledger
        while True:
            self._metrics.holds_expired.inc(self._placer.expire_holds(time.monotonic()))
            nodes, namespaces = ledger.take_roomier_nodes(), ledger.take_eased_namespaces()
            await asyncio.sleep(_PAUSE_SECONDS)
            if nodes or namespaces:
                await self._wake_for(nodes, namespaces)
            await self._wake_the_doubtful()

    async def wake(self, waiter: Waiter) -> None:
        pod = waiter.pod.metadata
        if self._placer.waiting.get(pod.uid) is not waiter:
            return
        try:
            await touch(self._api, pod)
        except ApiError as error:
            if error.status not in (404, 409, 422):
                log.warning("cannot wake %s/%s: %s", pod.namespace, pod.name, error)
                pause = _REFUSED_SECONDS if error.refused and error.status != 429 else 0
                self._retry_at[pod.uid] = time.monotonic() + pause
                return
        else:
            self._metrics.wakeups.inc()
        # If the pod still does not fit, filter puts it back.
        if self._placer.waiting.get(pod.uid) is waiter:
            del self._placer.waiting[pod.uid]

    async def _wake_for(self, nodes: list[str], namespaces: set[str]) -> None:
        """In batches, looking again after each: one free card must not wake a thousand pods."""
        placer = self._placer
        queue = sorted(placer.waiting.values(), key=lambda waiter: -waiter.pod.spec.priority)
        everywhere = list(placer.ledger.states()) if namespaces and queue else []
        fits: dict[object, bool] = {}
        batch: list[Waiter] = []
        for waiter in queue:
            uid, account = waiter.pod.metadata.uid, waiter.account
            has_quota = placer.ledger.quotas.apply_to(account.namespace)
            is_eased = account.namespace in namespaces
            likeness = (
                uid if uid in placer.reservations else waiter.request,
                account if has_quota or is_eased else None,
            )
            if likeness not in fits:
                # Pods may differ in their thousands, and the scheduler's calls come first.
                await asyncio.sleep(0)
                if uid not in placer.waiting:
                    continue
                fits[likeness] = placer.has_room_for(waiter, everywhere if is_eased else nodes)
            if fits[likeness]:
                batch.append(waiter)
            if len(batch) == _BATCH:
                await asyncio.gather(*map(self.wake, batch))
                batch.clear()
                fits = {likeness: False for likeness, did_fit in fits.items() if not did_fit}
        await asyncio.gather(*map(self.wake, batch))

    async def _wake_the_doubtful(self) -> None:
        now = time.monotonic()
        long_ago = now - _UNSEEN_SECONDS
        failed = {uid for uid, at in self._retry_at.items() if at <= now}
        for uid in failed:
            del self._retry_at[uid]
        doubtful = [
            waiter
            for uid, waiter in self._placer.waiting.items()
            if uid in failed or (waiter.since < long_ago and uid not in self._unbound)
        ]
        if doubtful:
            await for_each(doubtful, self.wake, _BATCH)
