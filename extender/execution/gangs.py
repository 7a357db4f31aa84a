"""Makes the binds of a gang's members wait for one another, and reads what else sets its size."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import NoReturn

from extender.execution.binder import send_binding
from extender.execution.requeue import Requeuer
from extender.execution.tickets import issue_ticket
from gpuslice.gpus.request import RequestError
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.mirror import Mirror
from gpuslice.kube.watch import list_all, list_and_watch
from gpuslice.objects.pod import Metadata, Object, Pod
from gpuslice.requests.gangs import GangName, PodGroup, run_of
from gpuslice.runtime.program import for_each, running
from gpuslice.scheduling.actions import attempts
from gpuslice.scheduling.placer import CannotPlace, FilterResult, Placer
from gpuslice.scheduling.state.gangs import Attempt, Gang, Gangs

GANG_FAILED = "not all members of the pod's gang could be placed, so none is bound"
_LOOK_SECONDS = 0.05
_SLOW_LOOK_SECONDS = 1
_AT_ONCE = 16


class GangScheduler:
    def __init__(self, api: Api, placer: Placer, requeuer: Requeuer) -> None:
        self._api = api
        self._placer = placer
        self._gangs = placer.gangs
        self._requeuer = requeuer
        # Each is set when its attempt begins to bind, or ends.
        self._decided: dict[tuple[Gang, Attempt], asyncio.Event] = {}
        # By gang, its members when its Job's finished pods were last counted.
        self._counted: dict[Gang, tuple[int, frozenset[str]]] = {}

    async def run(self) -> NoReturn:
        async with running(self._watch_pod_groups(), self._look_after_the_incomplete()):
            while True:
                await asyncio.sleep(_LOOK_SECONDS if self._gangs.by_name else 4 * _LOOK_SECONDS)
                self.expire(time.monotonic())
                members, self._gangs.to_requeue = self._gangs.to_requeue, {}
                if pods := [each.pod.metadata for each in members.values()]:
                    await for_each(pods, self._requeuer.requeue_pod, _AT_ONCE)

    def expire(self, now: float) -> None:
        attempts.expire(self._placer, now)
        self._announce()

    async def filter(self, pod: Pod, nodes: Sequence[str]) -> FilterResult:
        """For any pod."""
        try:
            if attempts.note_offer(self._placer, pod, nodes, time.monotonic()):
                await self._requeuer.dispatch()
        except RequestError as cause:
            return attempts.unclear(cause, nodes)
        return attempts.answer(self._placer, pod, nodes, time.monotonic())

    async def wait_for_the_others(self, pod: Metadata, node: str) -> None:
        """Returns when the pod may be bound. Raises CannotPlace or ApiError."""
        placer, uid = self._placer, pod.uid
        if not (gang := self._gangs.waiting_gang_of(uid)) or uid in placer.writes:
            return
        if not (attempt := attempts.hold_on(placer, gang, uid, node, time.monotonic())):
            raise CannotPlace(GANG_FAILED)
        if not attempt.is_binding:
            hold = placer.choices[uid]
            try:
                await issue_ticket(self._api, gang.pending[uid].pod)
                await send_binding(self._api, pod, node, hold.allocation, is_dry_run=True)
            except ApiError:
                if gang.attempt is attempt:
                    attempts.refuse_member(placer, gang, uid, time.monotonic())
                raise
        if gang.attempt is attempt:
            attempts.arrive(placer, gang, uid, time.monotonic())
        decided = self._decided.setdefault((gang, attempt), asyncio.Event())
        self._announce()
        # This replica may have stopped leading, and then nothing else ends the wait.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(attempts.LONGEST_WAIT_SECONDS + 1):
                await decided.wait()
        if not attempt.is_binding or uid not in attempt.uids:
            raise CannotPlace(GANG_FAILED)

    def _announce(self) -> None:
        for gang, attempt in list(self._decided):
            if attempt.is_binding or gang.attempt is not attempt:
                self._decided.pop((gang, attempt)).set()

    async def _watch_pod_groups(self) -> NoReturn:
        """Only once a pod names one, since most clusters do not have the type."""
        handler = PodGroupHandler(self._gangs)
        while True:
            await asyncio.sleep(_SLOW_LOOK_SECONDS / 2)
            unsized = (gang for gang in self._gangs.by_name.values() if gang.size is None)
            if any(unsized):
                with contextlib.suppress(ApiError):
                    await self._api.call("GET", paths.POD_GROUPS, query={"limit": "1"})
                    await list_and_watch(self._api, paths.POD_GROUPS, PodGroup, handler)

    async def _look_after_the_incomplete(self) -> NoReturn:
        while True:
            await asyncio.sleep(_SLOW_LOOK_SECONDS)
            attempts.drop_the_unseen(self._placer, time.monotonic())
            short = [g for g in self._gangs.by_name.values() if g.pending and not g.is_complete]
            self._counted = {gang: self._counted[gang] for gang in short if gang in self._counted}
            for gang in short:
                with contextlib.suppress(ApiError):
                    await self._count_succeeded(gang)

    async def _count_succeeded(self, gang: Gang) -> None:
        """A Job's last pods may be fewer than the gang, and the watch shows no finished pod."""
        runs = frozenset(run_of(each.pod.metadata) for each in gang.pending.values()) - {""}
        members = len(gang.bound), runs
        if not runs or self._counted.get(gang) == members:
            return
        pods, count = paths.namespaced(gang.name.namespace, "pods"), 0
        for run in runs:
            query = {"labelSelector": run, "fieldSelector": "status.phase=Succeeded"}
            count += len(await list_all(self._api, pods, Object, query))
        self._gangs.set_succeeded(gang, runs, count)
        self._counted[gang] = members


class PodGroupHandler(Mirror[PodGroup]):
    def __init__(self, gangs: Gangs) -> None:
        super().__init__()
        self._gangs = gangs

    def put(self, group: PodGroup) -> None:
        about = group.metadata
        self._gangs.set_group_size(GangName(about.namespace, about.name), group.spec.min_member)

    def remove(self, about: Metadata) -> None:
        self._gangs.set_group_size(GangName(about.namespace, about.name), None)
