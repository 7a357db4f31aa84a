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
from gpuslice.kube.gangs import path_of_pod_groups, successes_in_run_of
from gpuslice.kube.mirror import Mirror
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.requests.gangs import GangName, Terms, run_of
from gpuslice.requests.pod_groups import API_GROUPS, PodGroup, group_of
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
        self._groups = {api_group: PodGroupHandler(self._gangs) for api_group in API_GROUPS}

    async def run(self) -> NoReturn:
        async with running(self._watch_pod_groups(), self._look_after_the_incomplete()):
            while True:
                await asyncio.sleep(_LOOK_SECONDS if self._gangs.by_name else 4 * _LOOK_SECONDS)
                attempts.expire(self._placer, time.monotonic())
                self._announce()
                members, self._gangs.to_requeue = self._gangs.to_requeue, {}
                if pods := [each.pod.metadata for each in members.values()]:
                    await for_each(pods, self._requeuer.requeue_pod, _AT_ONCE)

    async def filter(self, pod: Pod, nodes: Sequence[str]) -> FilterResult:
        """Answers filter for any pod, whether or not it is in a gang."""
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

    async def _watch_pod_groups(self) -> None:
        """Watches each type only once a pod names it, since most clusters do not have it."""
        api, unwatched = self._api, dict(self._groups)
        async with asyncio.TaskGroup() as watches:
            while unwatched:
                await asyncio.sleep(_SLOW_LOOK_SECONDS / 2)
                gangs = (gang for gang in self._gangs.by_name.values() if gang.pending)
                groups = (group_of(next(iter(g.pending.values())).pod.metadata) for g in gangs)
                for name in sorted(unwatched.keys() & {g.api_group for g in groups if g}):
                    with contextlib.suppress(ApiError):
                        if path := await path_of_pod_groups(api, name):
                            handler = unwatched.pop(name)
                            watches.create_task(list_and_watch(api, path, PodGroup, handler))

    async def _look_after_the_incomplete(self) -> NoReturn:
        """The watch shows no finished pod, and a Job's last pods may be fewer than the gang."""
        vacancies = self._placer.vacancies
        vacancies.unchecked = vacancies.unchecked or []
        while True:
            await asyncio.sleep(_SLOW_LOOK_SECONDS)
            attempts.drop_the_unseen(self._placer, time.monotonic())
            lost, vacancies.unchecked = vacancies.unchecked, []
            short = [g for g in self._gangs.by_name.values() if g.pending and not g.is_complete]
            self._counted = {gang: self._counted[gang] for gang in short if gang in self._counted}
            by_run = {(gang, run_of(pod) or pod.uid): pod for gang, pod in lost or ()}
            for gang in short:
                runs = {run_of(m.pod.metadata): m.pod.metadata for m in gang.pending.values()}
                if self._counted.get(gang) != (members := (len(gang.bound), frozenset(runs))):
                    self._counted[gang] = members
                    by_run |= {(gang, run): pod for run, pod in runs.items() if run}
            for (gang, run), pod in by_run.items():
                try:
                    if gang.needed and self._gangs.by_name.get(gang.name) is gang:
                        self._gangs.count_successes(gang, run, await self._successes(pod))
                except ApiError:
                    vacancies.unchecked.append((gang, pod))

    async def _successes(self, pod: Metadata) -> int:
        if run_of(pod):
            return await successes_in_run_of(self._api, pod)
        last = await self._api.find(paths.pod(pod.namespace, pod.name), Pod) or Pod()
        is_its_own_end = last.metadata.uid == pod.uid and not last.metadata.deletion_timestamp
        return int(is_its_own_end and last.status.phase == "Succeeded")


class PodGroupHandler(Mirror[PodGroup]):
    def __init__(self, gangs: Gangs) -> None:
        super().__init__()
        self._gangs = gangs

    def put(self, group: PodGroup) -> None:
        about = group.metadata
        self._gangs.set_group(GangName(about.namespace, about.name), Terms.of_group(group))

    def remove(self, about: Metadata) -> None:
        self._gangs.set_group(GangName(about.namespace, about.name), None)
