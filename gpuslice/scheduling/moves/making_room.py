"""The fewest moves that let a pending pod fit."""

import functools
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.disruption import Budget, Budgets
from gpuslice.allocations.moves import StoredMove
from gpuslice.objects.node_rules import PodWithRules
from gpuslice.scheduling.moves.relocation import MoveRules, Relocation
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.preemption import MOST_PLANS, Plan, Planner
from gpuslice.scheduling.preemption_round import PreemptionRound
from gpuslice.scheduling.state.allocated_pods import AllocatedPods
from gpuslice.scheduling.state.pending import PendingPod

# How many sets of pods are tried for one pending pod in one round.
_MOST_TRIES = 64
_TRIAL = "trial of a move"


class Proposal(NamedTuple):
    plan: Plan
    moves: list[StoredMove]


class RoomMaker:
    """For one round. It looks for victims as preemption does, among movable pods alone."""

    def __init__(
        self,
        placer: Placer,
        rules: MoveRules,
        budgets: Sequence[Budget],
        details: Mapping[str, PodWithRules],
    ) -> None:
        """details: by uid, the pods that have been read in full."""
        self._placer, self._rules, self._details = placer, rules, details
        self._budgets = Budgets(budgets)
        self._candidates = AllocatedPods()
        self._nodes: set[str] = set()
        self._admitting: dict[object, list[str]] = {}
        # The caller reads these into `details` at the next pause.
        self.unread: list[str] = []

    def find_candidates(self) -> Generator[None, None, bool]:
        """The movable pods that are no larger than the most room on any GPU."""
        placer, rules, gpus = self._placer, self._rules, self._placer.ledger.gpu_arrays()
        usable = (gpus.free_slots > 0) & (gpus.healthy > 0) & (gpus.is_open > 0).take(gpus.node)
        memory = int(gpus.free_memory[usable].max(initial=0))
        sizes = gpus.size[usable]
        # A percentage comes to less on a smaller GPU.
        scale = max(int(gpus.size.max(initial=1)) / int(sizes.min(initial=1 << 30)), 1)
        pods = placer.allocated_pods
        for uid in list(pods.by_uid if rules.movable_namespaces else pods.opted_in):
            pod, assignment = pods.by_uid.get(uid), placer.ledger.assignment(uid)
            if pod and assignment and not rules.obstacle(pod):
                smallest = min(e.memory_mib / e.containers for e in assignment.loads.values())
                if smallest <= memory * scale:
                    # With no priorities to weigh, the least harm is the fewest pods.
                    self._candidates.put(replace(pod, priority=0))
                    self._nodes.add(assignment.node)
            yield
        for pod in map(pods.by_uid.__getitem__, pods.leaving):
            self._candidates.put(pod)
        return bool(self._nodes)

    def propose(
        self, pending_pod: PendingPod, most: int, only_node: str = ""
    ) -> Generator[None, None, Proposal | None]:
        """It holds when this returns. most: how many moves there may be."""
        placer = self._placer
        barred = placer.facts.barred_since(pending_pod.since)
        nodes = [
            node
            for node in ([only_node] if only_node else self._nodes)
            if node in pending_pod.nodes and node not in barred
        ]
        request = PreemptionRound(placer, (), {}, ()).request_for(pending_pod)
        request = request._replace(priority=1, widen=list, may_evict=lambda _: True)
        spared = set[str]()
        planner = Planner(placer.ledger, self._candidates, self._budgets, spared)
        for _ in range(_MOST_TRIES):
            plan = None
            for best in planner.search(request, nodes, MOST_PLANS):
                plan = best
                yield
            if not plan or not 0 < len(plan.victims) <= most:
                return None
            if unread := [each.uid for each in plan.victims if each.uid not in self._details]:
                self.unread += unread
                yield
                if unread := [uid for uid in unread if uid not in self._details]:
                    spared.update(unread)
                    planner.look_again(plan.node)
                    continue
            relocations = [Relocation(placer, self._details[each.uid]) for each in plan.victims]
            for each in relocations:
                if each.kind not in self._admitting:
                    self._admitting[each.kind] = yield from each.admitting_nodes()
            planner.look_again(plan.node)
            if planner.plan(request, plan.node) != plan:
                continue
            moves = list(self._tried(plan, relocations))
            if len(moves) == len(relocations):
                return Proposal(plan, moves)
            spared.add(relocations[len(moves)].pod.metadata.uid)
            planner.look_again(plan.node)
        return None

    def spend(self, proposal: Proposal) -> None:
        for victim in proposal.plan.victims:
            self._budgets.spend(victim)
            self._candidates.put(
                replace(victim, is_leaving=victim.uid in self._placer.moves.by_uid)
            )

    def _tried(self, plan: Plan, relocations: list[Relocation]) -> Iterator[StoredMove]:
        """Until one has nowhere to go. Sorts them, the largest first. The ledger is put back."""
        ledger, pods = self._placer.ledger, self._placer.allocated_pods.by_uid
        relocations.sort(key=functools.partial(_negative_size, self._placer))
        trials = {_TRIAL: Assignment(plan.node, plan.loads, is_reserved=True)}
        try:
            ledger.substitute(_TRIAL, trials[_TRIAL])
            for each in relocations:
                pod = pods.get(each.pod.metadata.uid)
                if not pod or self._rules.obstacle(pod):
                    return
                if not (move := each.to_best_of(self._admitting[each.kind])):
                    return
                key = f"{_TRIAL} {move.uid}"
                trials[key] = Assignment(
                    move.node, move.loads, "", move.footprint, is_reserved=True
                )
                ledger.substitute(key, trials[key])
                yield move
        finally:
            for key in trials:
                ledger.substitute(key, None)


def _negative_size(placer: Placer, relocation: Relocation) -> int:
    assignment = placer.ledger.assignment(relocation.pod.metadata.uid)
    return -sum(each.memory_mib for each in assignment.loads.values()) if assignment else 0
