"""Goes through the queue for pods that may preempt, and keeps their victims' room for them."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import NoReturn

from extender.execution.binder import can_be_bound
from extender.execution.evictor import Evictor
from extender.execution.pacing import in_slices
from extender.execution.requeue import Requeuer
from extender.metrics.registry import Metrics
from extender.watches.budgets import BudgetHandler
from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.gpus.request import Request
from gpuslice.kube.client import Api
from gpuslice.kube.events import Events
from gpuslice.objects.pod import Pod
from gpuslice.runtime.program import running
from gpuslice.scheduling.gangs import attempts
from gpuslice.scheduling.gangs.planning import Counted
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.preemption import MOST_PLANS
from gpuslice.scheduling.preemption_round import PreemptionRound
from gpuslice.scheduling.state.gangs import Gang
from gpuslice.scheduling.state.pending import PendingPod, QueueScan
from gpuslice.scheduling.state.records import Stage
from gpuslice.teams.accounts import account_of

_LOOK_SECONDS = 0.2
# Of this process's time, what planning may take.
_PART = 0.5
# Pods that preempt at the same time share the nodes that are compared, down to this many each.
_FEWEST_PLANS = 4
# The scheduler places nothing while it waits for an answer.
_VETTING_SECONDS = 0.03
# A look at this many nodes takes about as long as placing one member of a gang.
_NODES_A_STEP = 20


class Preemptor:
    def __init__(
        self,
        api: Api,
        placer: Placer,
        requeuer: Requeuer,
        events: Events,
        metrics: Metrics,
        confirm: Callable[[], Awaitable[None]],
    ) -> None:
        self._api = api
        self._placer = placer
        self._requeuer = requeuer
        self.budgets = BudgetHandler(self._look_everywhere)
        self._evictor = Evictor(api, placer, requeuer, events, metrics, confirm, self._uncharged)

    async def run(self) -> NoReturn:
        changes = self._placer.queue.for_preemption
        self._evictor.victims.clear()
        async with running(self.budgets.run(self._api)), asyncio.TaskGroup() as evictions:
            await self.budgets.synced.wait()
            while True:
                await asyncio.sleep(_LOOK_SECONDS)
                self._evictor.expire(time.monotonic())
                if changes and self._placer.rules.preempts:
                    await self._serve(QueueScan(self._placer.queue, changes.take()), evictions)

    async def vet(self, pod: Pod, request: Request, victims: Mapping[str, list[str]]) -> list[str]:
        """Of the nodes on which the scheduler would evict for CPU or RAM, those where it helps."""
        placer, uid = self._placer, pod.metadata.uid
        if uid in placer.reservations or uid in placer.records.denied_until:
            return []
        round_ = self._round()
        pending_pod = placer.waiting.get(uid) or PendingPod(
            pod, request, account_of(pod), 0, position=placer.queue.position_of(pod)
        )
        preemptor, deadline = round_.request_for(pending_pod), time.monotonic() + _VETTING_SECONDS
        # Where the GPUs alone are short, we make the room, and nobody else must go.
        nodes = list(pending_pod.nodes) if placer.rules.preempts else []
        for found in round_.search(pending_pod, nodes, 1):
            if found:
                return []
            if time.monotonic() > deadline:
                break
        plans, deadline = [], time.monotonic() + _VETTING_SECONDS
        for node, uids in victims.items():
            is_fair = round_.spares(pending_pod, uids)
            if is_fair and (plan := round_.planner.plan(preemptor, node, uids)):
                plans.append(plan)
            if time.monotonic() > deadline:
                break
        plans = [plan for plan in plans if not plan.victims] or plans * placer.rules.preempts
        if plans and await can_be_bound(self._api, placer, pod, plans[0].node, plans[0].loads):
            return [plan.node for plan in plans]
        return []

    async def _serve(self, scan: QueueScan, evictions: asyncio.TaskGroup) -> None:
        """A plan takes effect as soon as it is made. Its evictions go on beside the next plan."""
        placer = self._placer
        scan.keep_preemptors(placer.allocated_pods.least_priority, placer.ledger.guarantees)
        scan.leave_out(placer.reservations)
        if not scan.count:
            return
        enough, round_ = max(MOST_PLANS // scan.count, _FEWEST_PLANS), self._round()
        async for pending_pod in in_slices(scan, _PART):
            uid, found = pending_pod.pod.metadata.uid, None
            if gang := placer.gangs.waiting_gang_of(uid):
                scan.leave_out(gang.pending)
                if await self._serve_gang(round_, gang, evictions):
                    round_ = self._round()
                continue
            barred = placer.facts.barred_since(pending_pod.since)
            nodes = [node for node in scan.nodes_for(pending_pod) if node not in barred]
            async for best in in_slices(round_.search(pending_pod, nodes, enough), _PART):
                found = best
            await self._requeuer.dispatch()
            if placer.records.stage_of(uid) is not Stage.PENDING:
                continue
            if not found:
                scan.rule_out_likes(min(barred.values(), default=math.inf))
            elif not (plan := round_.checked(placer.waiting[uid], found)):
                placer.queue.for_preemption.uids.add(uid)
            elif plan.victims or plan.leaving:
                job = self._evictor.begin(placer.waiting[uid], plan, reclaims=found.reclaims)
                evictions.create_task(job)
                for victim in plan.victims:
                    round_.budgets.spend(victim)
                round_.planner.look_again_at(plan.victims)

    async def _serve_gang(
        self, round_: PreemptionRound, gang: Gang, evictions: asyncio.TaskGroup
    ) -> bool:
        """Whether it has victims now."""
        placer = self._placer
        if gang.attempt or not placer.reservations.keys().isdisjoint(gang.pending):
            return False
        if gang in placer.gangs.resting:
            return False
        search = Counted(round_.search_for_gang(gang))
        async for _ in in_slices(search, _PART):
            pass
        if not search.result:
            attempts.rest_after(placer, gang, search.steps // _NODES_A_STEP, time.monotonic())
            return False
        plan, reclaims = search.result
        uids = [pending_pod.pod.metadata.uid for pending_pod, _ in plan.members]
        stages = {placer.records.stage_of(uid) for uid in uids}
        if gang.attempt or stages != {Stage.PENDING} or not (plan.victims or plan.leaving):
            return False
        (first, own), *others = plan.members
        whole = own._replace(victims=plan.victims, leaving=plan.leaving)
        evictions.create_task(self._evictor.begin(first, whole, others, reclaims=reclaims))
        return True

    def _round(self) -> PreemptionRound:
        budgets, evictor = list(self.budgets.by_uid.values()), self._evictor
        return PreemptionRound(self._placer, budgets, evictor.victims, evictor.spared)

    def _uncharged(self, victim: AllocatedPod) -> None:
        """Its budget now stands as the watch shows it, which may allow other plans."""
        if not self._placer.queue.for_preemption.is_everywhere and any(
            each.metadata.namespace == victim.namespace for each in self.budgets.by_uid.values()
        ):
            self._look_everywhere()

    def _look_everywhere(self) -> None:
        self._placer.queue.for_preemption.is_everywhere = True
