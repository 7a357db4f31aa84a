"""Runs the engine's cycle again and again, and hands its plans to the executor."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import NoReturn, TypeVar

from extender.execution.announcements import Announcer
from extender.execution.binder import can_be_bound
from extender.execution.executor import Executor
from extender.execution.moves import read_in_full
from extender.execution.pacing import in_slices
from extender.execution.requeue import Requeuer
from gpuslice.gpus.request import Request
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import footprint_of
from gpuslice.scheduling.actions.reserve import Notice, Outcome
from gpuslice.scheduling.commit import Commitment
from gpuslice.scheduling.cycle import Ask, Cycle
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.plan import Workload
from gpuslice.scheduling.scheduler_victims import makes_its_own_room, plans_after
from gpuslice.scheduling.state.pending import PendingPod
from gpuslice.scheduling.steps import Clock, SteppedSearch
from gpuslice.scheduling.transaction import Snapshot
from gpuslice.teams.accounts import account_of

T = TypeVar("T")

_LOOK_SECONDS = 0.2
# Of this process's time, what planning may take.
_PART = 0.5
# The scheduler places nothing while it waits for an answer.
_CHECKING_SECONDS = 0.03


class CycleRunner:
    def __init__(
        self,
        api: Api,
        placer: Placer,
        *,
        executor: Executor,
        requeuer: Requeuer,
        announcer: Announcer,
    ) -> None:
        self._api, self._placer, self._executor = api, placer, executor
        self._requeuer, self._announcer = requeuer, announcer
        self.clock = Clock(time.monotonic, time.time)
        self.cycle = Cycle(placer, self.clock)

    async def run(self, evictions: asyncio.TaskGroup) -> NoReturn:
        """A plan takes effect as soon as it is made. Its evictions go on beside the next plan."""
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            async for step in in_slices(self.cycle.run(), _PART):
                match step:
                    case Ask.PLACE:
                        await self._requeuer.dispatch()
                    case Commitment():
                        evictions.create_task(self._executor.carry_out(step))
                    case Notice():
                        await self._announce(step)
                while self.cycle.mover.unread:
                    uid = self.cycle.mover.unread.pop()
                    if pod := await read_in_full(self._api, self._placer, uid):
                        self.cycle.mover.details[uid] = pod

    async def check_scheduler_victims(
        self, pod: Pod, request: Request, victims: Mapping[str, list[str]]
    ) -> list[str]:
        """Returns those of the nodes on which the scheduler's victims would not go in vain."""
        placer, uid = self._placer, pod.metadata.uid
        if uid in placer.clearings or uid in placer.records.denied_until:
            return []
        placer.note_full_nodes(pod, victims.keys())
        position, cluster = placer.queue.position_of(pod), Snapshot(placer, time.time())
        unqueued = PendingPod(
            pod, request, account_of(pod), 0, frozenset(), footprint_of(pod), position
        )
        workload = Workload.of(placer.waiting.get(uid, unqueued))
        if placer.rules.preempts:
            search = SteppedSearch(makes_its_own_room(cluster, workload))
            list(_briefly(search))
            if search.result:
                return []
        plans = list(filter(None, _briefly(plans_after(cluster, workload, victims))))
        if not placer.rules.preempts or not all(plan.victims for plan in plans):
            plans = [plan for plan in plans if not plan.victims]
        rooms = [plan.placements[0].assignment for plan in plans]
        if rooms and await can_be_bound(self._api, placer, pod, rooms[0].node, rooms[0].loads):
            return [room.node for room in rooms]
        return []

    async def _announce(self, notice: Notice) -> None:
        pod, (node, gpus) = notice.pending_pod.pod, next(iter(notice.reserved.items()))
        with contextlib.suppress(ApiError):
            is_made = notice.outcome is Outcome.MADE
            if is_made and not await can_be_bound(self._api, self._placer, pod, node, gpus):
                return
        self._announcer.reservation(notice)


def _briefly(steps: Iterable[T]) -> Iterator[T]:
    deadline = time.monotonic() + _CHECKING_SECONDS
    for step in steps:
        yield step
        if time.monotonic() > deadline:
            return
