"""Sees each move through to its replacement, and makes those that gpuslice defrag asks for."""

import asyncio
import contextlib
import time
from collections.abc import Container
from typing import NoReturn

from msgspec.structs import replace

from extender.execution.announcements import Announcer
from extender.execution.executor import INTERRUPTED, Executor
from extender.execution.journal import Journal
from extender.execution.pacing import in_slices
from extender.execution.requeue import Requeuer
from gpuslice.allocations.moves import PROTECTED, REST_SECONDS, WantedMove
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects.node_rules import PodWithRules
from gpuslice.objects.pod import Metadata
from gpuslice.scheduling.actions.move import Mover
from gpuslice.scheduling.commit import evict_for_nobody
from gpuslice.scheduling.moves.outcomes import finished_moves
from gpuslice.scheduling.moves.relocation import Relocation, obstacle_to_moving
from gpuslice.scheduling.placer import CannotPlace, Placer
from gpuslice.scheduling.plan import Cause
from gpuslice.scheduling.transaction import Snapshot

_BUSY_SECONDS, _IDLE_SECONDS = 0.1, 0.5
_REQUEUE_SECONDS = 2
# Of this process's time, what planning may take.
_PART = 0.2
# A requested move waits this long for its disruption budget, from the last move that was made.
_BUDGET_SECONDS = 300


async def read_in_full(api: Api, placer: Placer, uid: str) -> PodWithRules | None:
    """The extender keeps too little of a running pod to place its replacement."""
    if known := placer.allocated_pods.by_uid.get(uid):
        with contextlib.suppress(ApiError):
            pod = await api.find(paths.pod(known.namespace, known.name), PodWithRules)
            return pod if pod and pod.metadata.uid == uid else None
    return None


async def follow_moves(
    placer: Placer,
    *,
    journal: Journal,
    requeuer: Requeuer,
    announcer: Announcer,
    unbound: Container[str],
) -> NoReturn:
    """Ends the moves that are over, and keeps the journal up to date."""
    requeued_at = 0.0
    while True:
        progress, now, waiting = placer.moves.progress, time.monotonic(), dict[str, Metadata]()
        for move, failure in finished_moves(placer, progress.resting, now):
            waiting |= move.refused
            announcer.move_ended(move, failure)
            if move.stored.is_requested:
                progress.outcomes[move.stored.uid] = failure
            # One that was placed elsewhere must not be moved again at once either.
            for uid in filter(None, (move.replacement, *(move.refused if failure else ()))):
                progress.resting[uid] = int(time.time()) + REST_SECONDS
        for move in placer.moves.by_uid.values() if now > requeued_at + _REQUEUE_SECONDS else ():
            if move.gone_at is not None and not move.replacement:
                waiting |= move.refused
        for uid, about in waiting.items():
            if uid in unbound and uid not in placer.ledger.uids:
                requeued_at = now
                await requeuer.requeue_pod(about)
        with contextlib.suppress(ApiError, CannotPlace):
            await journal.save()
        await asyncio.sleep(_BUSY_SECONDS if placer.moves.by_uid else _IDLE_SECONDS)


class DefragRequests:
    def __init__(
        self,
        api: Api,
        placer: Placer,
        *,
        journal: Journal,
        executor: Executor,
        requeuer: Requeuer,
        mover: Mover,
    ) -> None:
        self._api, self._placer, self._journal = api, placer, journal
        self._executor, self._requeuer, self._mover = executor, requeuer, mover
        self._progress_at = 0.0

    async def run(self) -> NoReturn:
        moves = self._placer.moves
        while True:
            await asyncio.sleep(_IDLE_SECONDS / 2)
            request, progress = self._journal.request, moves.progress
            if request.id != progress.request:
                progress.request, progress.outcomes = request.id, {}
                self._progress_at = 0
            if len(progress.outcomes) >= len(request.moves):
                continue
            self._progress_at = self._progress_at or time.monotonic()
            failed = {move.group for move in request.moves if progress.outcomes.get(move.uid)}
            async for wanted in in_slices(request.moves, _PART):
                if self._journal.request.id != request.id:
                    break
                if wanted.uid in progress.outcomes or wanted.uid in moves.by_uid:
                    continue
                outcome = await self._start(wanted, is_pointless=wanted.group in failed)
                if outcome is not None:
                    progress.outcomes[wanted.uid] = outcome
                if outcome:
                    failed.add(wanted.group)

    async def _start(self, wanted: WantedMove, *, is_pointless: bool) -> str | None:
        """Returns the move's outcome, or None if it has begun or has to wait."""
        placer, evictions = self._placer, self._placer.evictions
        if not placer.rules.moves_per_minute:
            return "moves are turned off"
        if is_pointless:
            return "another pod stays on the GPU or node that was to be emptied"
        if wanted.uid in placer.writes:
            # The watch has yet to show that it is bound.
            return None
        if not (victim := placer.allocated_pods.by_uid.get(wanted.uid)):
            # That empties its GPU as well as a move would.
            return ""
        if placer.moves_left(time.time()) <= 0 or self._mover.is_short_of_moves:
            self._progress_at = time.monotonic()
            return None
        if wanted.uid in evictions.spared or not evictions.left().allow([victim]):
            return PROTECTED if time.monotonic() > self._progress_at + _BUDGET_SECONDS else None
        pod = await read_in_full(self._api, placer, wanted.uid)
        await self._requeuer.dispatch()
        victim = placer.allocated_pods.by_uid.get(wanted.uid)
        if not (pod and victim) or placer.moves_left(time.time()) <= 0:
            return None
        if obstacle := obstacle_to_moving(placer, victim, time.time()):
            return obstacle
        relocation = Relocation(Snapshot(placer), pod)
        if not (move := relocation.to(wanted.node, wanted.gpus)):
            cause = relocation.objection or f"no longer fits on node {wanted.node}"
            return f"its replacement {cause}"
        moves = [replace(move, is_requested=True)]
        held = evict_for_nobody(placer, Cause.DEFRAG, [victim], time.monotonic(), moves)
        failure = await self._executor.carry_out(
            held, lambda: wanted in self._journal.request.moves
        )
        if not failure:
            self._progress_at = time.monotonic()
        return None if failure in ("", INTERRUPTED) or wanted.uid in evictions.spared else failure
