"""Plans evictions for one pending pod or gang after another: by guarantee, or else by priority."""

import functools
from collections.abc import Container, Generator, Iterator, Sequence
from typing import NamedTuple

import msgspec

from gpuslice.allocations.disruption import AllocatedPod, Budget, Budgets
from gpuslice.objects.selectors import LabelSelector
from gpuslice.objects.units import ALL_CORES
from gpuslice.scheduling.gangs.preemption import GangPlan, plan_for
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.preemption import Plan, Planner
from gpuslice.scheduling.state.gangs import Gang
from gpuslice.scheduling.state.pending import PendingPod
from gpuslice.scheduling.victim_sets import PreemptionRequest
from gpuslice.scheduling.victims import VictimRules
from gpuslice.teams.guarantees import Use

_ABOVE_ALL = 1 << 32


class Found(NamedTuple):
    plan: Plan
    # Its victims are borrowers.
    reclaims: bool


class PreemptionRound:
    def __init__(
        self,
        placer: Placer,
        budgets: Sequence[Budget],
        evicting: dict[str, AllocatedPod],
        spared: Container[str],
    ) -> None:
        self._placer, self._all_budgets = placer, budgets
        self._evicting, self._spared = evicting, spared
        self.budgets = Budgets(budgets)
        for victim in evicting.values():
            self.budgets.spend(victim)
        self.planner = Planner(placer.ledger, placer.allocated_pods, self.budgets, spared, evicting)

    def request_for(self, pending_pod: PendingPod, *, reclaims: bool = False) -> PreemptionRequest:
        pod, placer = pending_pod.pod, self._placer
        affinity = pod.spec.affinity.get("podAffinity")
        terms = affinity and affinity.required_during_scheduling_ignored_during_execution
        request = PreemptionRequest(
            pod.metadata.uid,
            _ABOVE_ALL if reclaims else -pending_pod.position.negative_priority,
            pending_pod.request,
            placer.ledger.quotas.allowance(pending_pod.account),
            [
                msgspec.convert(term["labelSelector"], LabelSelector)
                for term in terms or ()
                if term.get("labelSelector") is not None
            ],
            functools.partial(placer.gpus_closed_to, pending_pod),
            footprint=pending_pod.footprint,
        )
        if not (placer.gangs.by_name or placer.ledger.guarantees):
            return request
        rules = self._rules(pending_pod, reclaims)
        allowance = rules.within_guarantee(request.allowance) if reclaims else request.allowance
        return request._replace(
            allowance=allowance, widen=rules.with_their_gangs, may_evict=rules.allow
        )

    def search(
        self, pending_pod: PendingPod, nodes: Sequence[str], enough: int
    ) -> Iterator[Found | None]:
        """The best so far, after each node."""
        found = None
        if self._may_reclaim([pending_pod]):
            request = self.request_for(pending_pod, reclaims=True)
            for plan in self.planner.search_borrowers(request, nodes, enough):
                yield (found := plan and Found(plan, reclaims=True))
        if not (found and self._is_covered(pending_pod, [found.plan])):
            yield None
            for plan in self.planner.search(self.request_for(pending_pod), nodes, enough):
                yield plan and Found(plan, reclaims=False)

    def checked(self, pending_pod: PendingPod, found: Found) -> Plan | None:
        """Much may have changed during the search."""
        node = found.plan.node
        self.planner.look_again(node)
        if node not in pending_pod.nodes or (
            found.reclaims and not self._may_reclaim([pending_pod])
        ):
            return None
        plan = self.planner.plan(self.request_for(pending_pod, reclaims=found.reclaims), node)
        return (
            None if plan and found.reclaims and not self._is_covered(pending_pod, [plan]) else plan
        )

    def search_for_gang(self, gang: Gang) -> Generator[None, None, tuple[GangPlan, bool] | None]:
        """With whether it reclaims."""
        waiting = self._placer.waiting
        members = [waiting[uid] for uid in gang.pending if uid in waiting]
        for each in gang.pending.values():
            # The scheduler may have no node at all for a member that it has not asked about.
            if each.pod.spec.preemption_policy == "Never" or each.nodes is None:
                return None
        if self._may_reclaim(members):
            plan = yield from self._plan_for(gang, reclaims=True)
            if plan and self._is_covered(members[0], [each for _, each in plan.members]):
                return plan, True
        if self._placer.allocated_pods.any_below(-gang.position.negative_priority):
            plan = yield from self._plan_for(gang, reclaims=False)
            return plan and (plan, False)
        return None

    def spares(self, pending_pod: PendingPod, uids: Sequence[str]) -> bool:
        """Whether the scheduler's own choice of victims leaves every gang and guarantee whole."""
        placer, rules = self._placer, self._rules(pending_pod, reclaims=False)
        gangs = ((uid, placer.gangs.of_pod.get(uid)) for uid in uids)
        known = {uid: gang.bound[uid] for uid, gang in gangs if gang and uid in gang.bound}
        known |= {uid: pod for uid in uids if (pod := placer.allocated_pods.by_uid.get(uid))}
        victims = [each for each in known.values() if not each.is_leaving]
        return len(rules.with_their_gangs(victims)) == len(victims) and rules.keep_guarantees(
            victims
        )

    def _plan_for(self, gang: Gang, *, reclaims: bool) -> Generator[None, None, GangPlan | None]:
        """In a round of its own, since the victims that it chooses may yet stay."""
        evicting = dict(self._evicting)
        own = PreemptionRound(self._placer, self._all_budgets, evicting, self._spared)
        search = own.planner.search_borrowers if reclaims else own.planner.search

        def choose(victims: list[AllocatedPod]) -> None:
            for victim in victims:
                evicting[victim.uid] = victim
                own.budgets.spend(victim)
            own.planner.look_again_at(victims)

        return plan_for(
            self._placer,
            gang,
            lambda pod, nodes, most: search(own.request_for(pod, reclaims=reclaims), nodes, most),
            choose,
        )

    def _rules(self, pending_pod: PendingPod, reclaims: bool) -> VictimRules:
        return VictimRules(
            self._placer, pending_pod, self._evicting, self._spared, reclaims=reclaims
        )

    def _may_reclaim(self, members: Sequence[PendingPod]) -> bool:
        """By the least that they could take, to save a search."""
        guarantees = self._placer.ledger.guarantees
        if not members or len(guarantees) < 2 or members[0].account.namespace not in guarantees:
            return False
        container = members[0].request.containers[0]
        memory = max(container.memory.mib, 1) * container.gpus
        # With no cores stated, it takes all of them if it takes all of the memory.
        cores = (0, ALL_CORES) if container.cores is None else (container.cores,)
        use = self._rules(members[0], reclaims=True).own_use()
        guarantee = guarantees[members[0].account.namespace]
        return any(guarantee.covers(use, Use(memory, each)) for each in cores)

    def _is_covered(self, pending_pod: PendingPod, plans: Sequence[Plan]) -> bool:
        guarantee = self._placer.ledger.guarantees.get(pending_pod.account.namespace)
        more = Use.of(load for plan in plans for load in plan.loads.values())
        use = self._rules(pending_pod, reclaims=True).own_use()
        return bool(guarantee and guarantee.covers(use, more))
