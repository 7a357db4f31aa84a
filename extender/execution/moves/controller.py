"""Chooses the moves to make: first for pending pods, then those of gpuslice defrag."""

import asyncio
import contextlib
import math
import time
from collections.abc import Mapping
from typing import NoReturn

from msgspec.structs import replace

from extender.execution.binder import can_be_bound
from extender.execution.moves.mover import INTERRUPTED, Mover
from extender.execution.moves.record import MoveRecord
from extender.execution.pacing import in_slices, result_in_slices
from extender.execution.requeue import Requeuer
from gpuslice.allocations.disruption import Budget, Budgets
from gpuslice.allocations.moves import PROTECTED, WantedMove, stated_movable
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.events import Events
from gpuslice.kube.store import Store
from gpuslice.objects.node_rules import PodWithRules
from gpuslice.objects.pod import Object
from gpuslice.runtime.program import running
from gpuslice.scheduling.gangs.planning import Counted
from gpuslice.scheduling.moves.making_room import Proposal, RoomMaker
from gpuslice.scheduling.moves.relocation import MoveRules, Relocation
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.pending import Changes, PendingPod, QueueScan
from gpuslice.scheduling.state.records import Stage

_BUSY_SECONDS, _IDLE_SECONDS = 0.1, 0.5
# Of this process's time, what planning may take.
_PART = 0.2
# For this long the nodes that the scheduler offered are taken to suit a pod still.
_FRESH_SECONDS = 5
# What a moved pod may take beyond its grace period.
_SLACK_SECONDS = 30
_DETAILS_SECONDS = 30
# A requested move waits this long for its disruption budget, from the last move that was made.
_BUDGET_SECONDS = 300


class MoveController:
    def __init__(
        self,
        api: Api,
        placer: Placer,
        record: MoveRecord,
        mover: Mover,
        requeuer: Requeuer,
        events: Events,
        budgets: Mapping[str, Budget],
    ) -> None:
        self._api, self._placer, self._record, self._mover = api, placer, record, mover
        self._requeuer, self._events, self._budgets = requeuer, events, budgets
        self._namespaces, self._rules = Store(Object), MoveRules(placer)
        self._details: dict[str, PodWithRules] = {}
        self._details_until = self._progress_at = 0.0
        # A pending pod waits for the rate limit, so defrag must leave it some.
        self._is_short_of_moves = False

    async def run(self) -> NoReturn:
        namespaces = self._namespaces.follow(self._api, paths.NAMESPACES)
        async with running(namespaces, self._record.follow(), self._follow_up()):
            await self._namespaces.listed_once.wait()
            async with running(self._serve_requests()):
                while True:
                    await asyncio.sleep(2 * _IDLE_SECONDS)
                    self._is_short_of_moves = bool(self._placer.queue) and await self._make_room()

    async def _follow_up(self) -> NoReturn:
        while True:
            await self._mover.follow_up()
            await asyncio.sleep(_BUSY_SECONDS if self._placer.moves.by_uid else _IDLE_SECONDS)

    def _refresh_rules(self) -> None:
        namespaces = (each.metadata for each in self._namespaces.by_uid.values())
        self._rules.movable_namespaces = {each.name for each in namespaces if stated_movable(each)}
        self._rules.resting = self._mover.resting()
        self._rules.spared = self._mover.spared

    async def _make_room(self) -> bool:
        """Whether a pod waits for the rate limit."""
        placer, most = self._placer, self._placer.rules.moves_per_minute
        self._refresh_rules()
        if not (most and self._rules.has_any_movable):
            return False
        await self._requeuer.dispatch()
        # A pod can be edited, so it is read again now and then.
        if time.monotonic() > self._details_until:
            self._details, self._details_until = {}, time.monotonic() + _DETAILS_SECONDS
        maker = RoomMaker(placer, self._rules, list(self._budgets.values()), self._details)
        if not await result_in_slices(maker.find_candidates(), _PART):
            return False
        scan = QueueScan(placer.queue, Changes(is_everywhere=True))
        scan.leave_out(placer.reservations)
        async for pending_pod in in_slices(scan, _PART):
            uid = pending_pod.pod.metadata.uid
            if uid in placer.gangs.of_pod:
                continue
            proposal = await self._proposal(maker, pending_pod)
            if not proposal:
                barred = placer.facts.barred_since(pending_pod.since)
                scan.rule_out_likes(min(barred.values(), default=math.inf))
                continue
            if len(proposal.moves) > self._mover.moves_left:
                return True
            if (fresh := await self._offered_lately(uid)) and proposal.plan.node in fresh.nodes:
                proposal = await self._proposal(maker, fresh, proposal.plan.node)
                is_same = (
                    placer.records.stage_of(uid) is Stage.PENDING
                    and placer.waiting[uid].request == fresh.request
                )
                if proposal and is_same and len(proposal.moves) <= self._mover.moves_left:
                    await self._begin(placer.waiting[uid], proposal)
                    maker.spend(proposal)
        return False

    async def _offered_lately(self, uid: str) -> PendingPod | None:
        """Only the scheduler knows which nodes suit the pod by now."""
        waiting, now = self._placer.waiting, time.monotonic()
        if uid in waiting and waiting[uid].since < now - _FRESH_SECONDS:
            await self._requeuer.requeue(waiting[uid])
        while uid in waiting and time.monotonic() < now + _FRESH_SECONDS:
            if waiting[uid].since >= now - _FRESH_SECONDS:
                return waiting[uid]
            await asyncio.sleep(_BUSY_SECONDS)
        return None

    async def _proposal(
        self, maker: RoomMaker, pending_pod: PendingPod, node: str = ""
    ) -> Proposal | None:
        search = Counted(maker.propose(pending_pod, self._placer.rules.moves_per_minute, node))
        async for _ in in_slices(search, _PART):
            while maker.unread:
                with contextlib.suppress(ApiError):
                    await self._read(maker.unread.pop())
        return search.result

    async def _read(self, uid: str) -> PodWithRules | None:
        if known := self._placer.allocated_pods.by_uid.get(uid):
            pod = await self._api.find(paths.pod(known.namespace, known.name), PodWithRules)
            if pod and pod.metadata.uid == uid:
                self._details[uid] = pod
                return pod
        return None

    async def _begin(self, pending_pod: PendingPod, proposal: Proposal) -> None:
        placer, (plan, moves), pod = self._placer, proposal, pending_pod.pod
        grace = max(each.grace_seconds for each in plan.victims + plan.leaving)
        placer.reserve(pending_pod, plan, time.monotonic() + grace + _SLACK_SECONDS)
        uid, kept = pod.metadata.uid, placer.reservations[pod.metadata.uid]

        async def is_worth_it() -> bool:
            is_allowed = await can_be_bound(self._api, placer, pod, plan.node, plan.loads)
            return is_allowed and placer.reservations.get(uid) is kept

        if await self._mover.carry_out(moves, "to make room for a pending pod", is_worth_it):
            placer.unreserve(uid)
        else:
            count = f"{len(moves)} movable pod{'s' * (len(moves) > 1)}"
            message = f"Waiting for {count} to leave its GPUs on node {plan.node}"
            self._events.record("Pod", pod.metadata, "GPUMakingRoom", message, warning=False)

    async def _serve_requests(self) -> NoReturn:
        while True:
            await asyncio.sleep(_IDLE_SECONDS / 2)
            request, progress = self._record.request, self._record.progress
            if request.id != progress.request:
                progress.request, progress.outcomes = request.id, {}
                self._progress_at = 0
            if len(progress.outcomes) >= len(request.moves):
                continue
            self._progress_at = self._progress_at or time.monotonic()
            self._refresh_rules()
            failed = {each.group for each in request.moves if progress.outcomes.get(each.uid)}
            budgets = Budgets(self._budgets.values())
            async for wanted in in_slices(request.moves, _PART):
                if self._record.request.id != request.id:
                    break
                if wanted.uid in progress.outcomes or wanted.uid in self._placer.moves.by_uid:
                    continue
                failure = await self._start(wanted, budgets, wanted.group in failed)
                if failure:
                    progress.outcomes[wanted.uid] = failure
                    failed.add(wanted.group)

    async def _start(self, wanted: WantedMove, budgets: Budgets, is_pointless: bool) -> str:
        """Why the move is not made. Nothing if it has begun, or has to wait."""
        placer, mover = self._placer, self._mover
        if not placer.rules.moves_per_minute:
            return "moves are turned off"
        if is_pointless:
            return "another pod stays on the GPU or node that was to be emptied"
        if not (known := placer.allocated_pods.by_uid.get(wanted.uid)):
            # That empties its GPU as well as a move would.
            self._record.progress.outcomes[wanted.uid] = ""
            return ""
        if mover.moves_left <= 0 or self._is_short_of_moves:
            self._progress_at = time.monotonic()
            return ""
        if wanted.uid in mover.spared or not budgets.allow([known]):
            return PROTECTED * (time.monotonic() > self._progress_at + _BUDGET_SECONDS)
        try:
            pod = await self._read(wanted.uid)
        except ApiError:
            return ""
        await self._requeuer.dispatch()
        if not pod or not (known := placer.allocated_pods.by_uid.get(wanted.uid)):
            return ""
        if obstacle := self._rules.obstacle(known):
            return obstacle
        if not (move := Relocation(placer, pod).to(wanted.node, wanted.gpus)):
            return f"its replacement no longer fits on node {wanted.node}"
        if mover.moves_left <= 0:
            return ""
        budgets.spend(known)

        async def is_worth_it() -> bool:
            return wanted in self._record.request.moves

        moves = [replace(move, is_requested=True)]
        failure = await mover.carry_out(moves, "by gpuslice defrag", is_worth_it)
        if wanted.uid in placer.moves.by_uid:
            self._progress_at = time.monotonic()
        elif wanted.uid not in mover.spared and failure != INTERRUPTED:
            return failure
        return ""
