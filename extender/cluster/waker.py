"""Makes the scheduler retry a waiting pod when there is room for it.

The scheduler retries when a pod goes, but often before this process has seen that, and it knows
nothing of holds or GPUNodes. Without a nudge the pod would wait five minutes.
"""

import asyncio
import logging
import time
import uuid
from typing import NoReturn

import msgspec

from extender.core.placer import Placer, Waiter
from extender.metrics import Metrics
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.model import names
from gpuslice.model.pod import Metadata, Pod
from gpuslice.model.request import Request

log = logging.getLogger(__name__)

# Long enough for the scheduler's own retry to take the room, which saves the write.
_PAUSE_SECONDS = 0.2
_BATCH = 16


async def touch(api: Api, pod: Metadata) -> Pod:
    """Gives the pod a new version, which requeues it. Through status, for the smaller right."""
    change = {"metadata": {"uid": pod.uid, "annotations": {names.WOKEN: uuid.uuid4().hex[:12]}}}
    reply = await api.patch(paths.pod(pod.namespace, pod.name) + "/status", change)
    return msgspec.json.decode(reply, type=Pod)


class Waker:
    def __init__(self, api: Api, placer: Placer, metrics: Metrics) -> None:
        self._api = api
        self._placer = placer
        self._metrics = metrics
        self._failed_on: set[str] = set()

    async def run(self) -> NoReturn:
        while True:
            self._metrics.holds_expired.inc(self._placer.expire_holds(time.monotonic()))
            nodes = list(self._failed_on.union(self._placer.ledger.take_roomier_nodes()))
            self._failed_on.clear()
            await asyncio.sleep(_PAUSE_SECONDS)
            if nodes and self._placer.waiting:
                await self._wake_for(nodes)

    async def _wake_for(self, nodes: list[str]) -> None:
        """In batches, looking again after each: one free card must not wake a thousand pods."""
        queue = sorted(self._placer.waiting.values(), key=lambda waiter: -waiter.priority)
        fits: dict[Request, bool] = {}
        batch: list[Waiter] = []
        for waiter in queue:
            if waiter.request not in fits:
                # Pods may differ in their thousands, and the scheduler's calls come first.
                await asyncio.sleep(0)
                fits[waiter.request] = bool(self._placer.survey(waiter.request, nodes).best(1))
            if fits[waiter.request]:
                batch.append(waiter)
            if len(batch) == _BATCH or (batch and waiter is queue[-1]):
                await asyncio.gather(*(self._wake(each, nodes) for each in batch))
                batch.clear()
                fits = {request: False for request, did_fit in fits.items() if not did_fit}

    async def _wake(self, waiter: Waiter, nodes: list[str]) -> None:
        uid = waiter.pod.uid
        if self._placer.waiting.get(uid) is not waiter:
            return
        try:
            await touch(self._api, waiter.pod)
        except ApiError as error:
            if error.status not in (404, 409, 422):
                log.warning("cannot wake %s/%s: %s", waiter.pod.namespace, waiter.pod.name, error)
                if not error.refused or error.status == 429:
                    self._failed_on.update(nodes)
                return
        else:
            self._metrics.wakeups.inc()
        # If the pod still does not fit, filter puts it back.
        if self._placer.waiting.get(uid) is waiter:
            del self._placer.waiting[uid]
