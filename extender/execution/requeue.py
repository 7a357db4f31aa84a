"""Hands out room that has come free, and makes the scheduler retry the pods that got it.

The scheduler retries when a pod goes, but often before this process has seen that, and it knows
nothing of holds, quotas or GPUNodes. Without a nudge the pod would wait five minutes.
"""

import asyncio
import contextlib
import logging
import random
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from typing import NoReturn

import msgspec

from extender.execution.pacing import in_slices
from extender.metrics.registry import Metrics
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.runtime.program import for_each, running
from gpuslice.scheduling.actions import attempts
from gpuslice.scheduling.actions import place as dispatch
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.holds import Hold

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.1
# Long enough for the scheduler's own retry to take the room, which saves the write.
_PAUSE_SECONDS = 0.2
_AT_ONCE = 16
# A pod that the watch has not shown for this long was probably deleted before its last filter.
_UNSEEN_SECONDS = 2
_MOST_UNSEEN = 64
_UNASKED_SECONDS, _UNASKED_AGAIN_SECONDS = 1, 10
# A refusal may be a policy's, or that of an API server that has not read its roles yet.
_REFUSED_SECONDS = 5
# Of this process's time, what long searches may take.
_SEARCH_PART = 0.25


def new_version(token: str = "") -> dict[str, object]:
    """Metadata for a patch that must change the object, whatever else it does."""
    return {"annotations": {names.WOKEN: token or uuid.uuid4().hex[:12]}}


async def touch(api: Api, pod: Metadata, token: str = "") -> Pod:
    """Gives the pod a new version, which requeues it. Through status, for the smaller right."""
    change = {"metadata": new_version(token) | {"uid": pod.uid}}
    reply = await api.patch(paths.pod(pod.namespace, pod.name) + "/status", change)
    return msgspec.json.decode(reply, type=Pod)


class Requeuer:
    def __init__(
        self,
        api: Api,
        placer: Placer,
        metrics: Metrics,
        unbound: Mapping[str, Pod],
        bind_directly: Callable[[str], Awaitable[bool]],
    ) -> None:
        """`bind_directly` takes the uid of a pod with a grant, and tells whether it is bound."""
        self._api = api
        self._placer = placer
        self._metrics = metrics
        self._unbound = unbound
        self._bind_directly = bind_directly
        self._dispatching = asyncio.Lock()
        # By uid, the grants that have been seen, and the pods to requeue with the time for it.
        self._grants: dict[str, Hold] = {}
        self._due: dict[str, tuple[Metadata, float]] = {}

    async def run(self) -> NoReturn:
        self._due.clear()
        async with running(
            self._search_further(), self._forget_the_unseen(), self._find_the_unasked()
        ):
            while True:
                await asyncio.sleep(_LOOK_SECONDS)
                self._expire(time.monotonic())
                await self.dispatch()
                await self._announce_grants()
                await self._requeue_the_due()

    async def dispatch(self) -> None:
        """When this returns, no pending pod can use what is free."""
        if self._dispatching.locked() or dispatch.is_due(self._placer):
            async with self._dispatching:
                async for _ in in_slices(dispatch.dispatch(self._placer, time.monotonic())):
                    pass

    def _expire(self, now: float) -> None:
        placer = self._placer
        self._metrics.holds_expired.inc(placer.expire_holds(now))
        for uid in [uid for uid, until in placer.records.denied_until.items() if until <= now]:
            placer.records.end_denial(uid)
        for node in [node for node, until in placer.directly_bound_nodes.items() if until <= now]:
            del placer.directly_bound_nodes[node]

    async def _announce_grants(self) -> None:
        async def announce(uid: str) -> None:
            pod = self._grants[uid].owner
            gang = self._placer.gangs.waiting_gang_of(uid)
            if gang and not gang.pending[uid].asked_at and not gang.bound:
                # It is new, and still in the scheduler's own queue.
                return
            if uid not in grants or (not gang and await self._bind_directly(uid)):
                return
            if uid in grants:
                self._due[uid] = pod, time.monotonic() + _PAUSE_SECONDS
            elif uid in self._unbound:
                await self.requeue_pod(pod)

        grants = self._placer.grants
        before, self._grants = self._grants, dict(grants)
        if new := [uid for uid, grant in self._grants.items() if before.get(uid) is not grant]:
            await for_each(new, announce, _AT_ONCE)

    async def _requeue_the_due(self) -> None:
        now, placer, pods = time.monotonic(), self._placer, []
        for uid in [uid for uid, (_, at) in self._due.items() if at <= now]:
            pod, _ = self._due.pop(uid)
            is_lost = uid in self._unbound and uid not in placer.records.by_uid
            if is_lost or uid in placer.grants or uid in placer.clearings:
                pods.append(pod)
        if pods:
            await for_each(pods, self.requeue_pod, _AT_ONCE)

    async def requeue_pod(self, pod: Metadata) -> None:
        try:
            await touch(self._api, pod)
        except ApiError as error:
            if error.status in (404, 409, 422):
                await self._forget_if_gone(pod)
            else:
                log.warning("cannot requeue %s/%s: %s", pod.namespace, pod.name, error)
                pause = _REFUSED_SECONDS if error.refused and error.status != 429 else 0
                self._due[pod.uid] = pod, time.monotonic() + pause
        else:
            self._metrics.wakeups.inc()

    async def _search_further(self) -> NoReturn:
        placer = self._placer
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            async for _ in in_slices(
                iter(lambda: bool(placer.queue.unfinished), False), _SEARCH_PART
            ):
                await self.dispatch()
                if placer.queue.unfinished:
                    dispatch.search_further(placer, time.monotonic())

    async def _forget_the_unseen(self) -> NoReturn:
        """The watch tells nothing of a pod that came and went while it was broken."""
        records, before = self._placer.records.by_uid, set[str]()
        while True:
            await asyncio.sleep(_UNSEEN_SECONDS)
            unseen = {uid for uid in records if uid not in self._unbound}
            pods = [records[uid].pod for uid in unseen & before]
            if pods := random.sample(pods, min(len(pods), _MOST_UNSEEN)):
                await for_each(pods, self._forget_if_gone, _AT_ONCE)
            before = unseen

    async def _find_the_unasked(self) -> NoReturn:
        """The scheduler asks nothing about a pod for which it finds no node."""
        placer, not_before = self._placer, dict[str, float]()
        while True:
            await asyncio.sleep(_UNASKED_SECONDS)
            now, uids = time.monotonic(), self._unbound.keys() - placer.records.by_uid.keys()
            placer.misjudged &= self._unbound.keys()
            not_before = {uid: at for uid, at in not_before.items() if uid in uids and at > now}
            async for uid in in_slices(sorted(uids - not_before.keys()), _SEARCH_PART):
                pod = self._unbound.get(uid)
                if pod and pod.is_unschedulable and not placer.records.stage_of(uid):
                    not_before[uid] = now + _UNASKED_AGAIN_SECONDS
                    attempts.note_no_offer(placer, pod, time.monotonic())

    async def _forget_if_gone(self, pod: Metadata) -> None:
        with contextlib.suppress(ApiError):
            current = await self._api.find(paths.pod(pod.namespace, pod.name), Pod)
            if not current or current.metadata.uid != pod.uid or current.finished:
                self._placer.forget(pod.uid)
