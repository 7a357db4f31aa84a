"""The fewest moves that let a pending pod or gang fit."""

import dataclasses
import functools
from collections.abc import Generator

from gpuslice.allocations.moves import StoredMove
from gpuslice.objects.node_rules import PodWithRules
from gpuslice.scheduling.moves.relocation import Relocation, obstacle_to_moving
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.plan import Plan, Workload
from gpuslice.scheduling.solver import Search, Solver
from gpuslice.scheduling.steps import Clock
from gpuslice.scheduling.transaction import Snapshot
from gpuslice.scheduling.victim_rules import MoveRule, VictimRule
from gpuslice.scheduling.victim_search import Occupancy

# How many sets of pods are tried for one pending pod in one cycle.
_MOST_TRIES = 64
# The candidates are found again after a time that grows with the fleet: 1 s for 50,000 pods.
_KEPT_SECONDS_A_POD = 2e-5
_PODS_A_STEP = 100
# A pod can be edited, so it is read again now and then.
_DETAILS_SECONDS = 30


class Mover:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self._candidates: set[str] = set()
        self._nodes: set[str] = set()
        self._candidates_until = self._details_until = -1.0
        # By uid, the pods that have been read in full. The caller reads `unread` at each pause.
        self.details: dict[str, PodWithRules] = {}
        self.unread: list[str] = []
        # A pending pod waits for the rate limit, so defrag must leave it some.
        self.is_short_of_moves = False

    def rule(self, cluster: Snapshot, workload: Workload) -> VictimRule:
        return MoveRule(self._candidates, cluster, workload)

    def find_candidates(self, clock: Clock) -> Generator[None, None, bool]:
        """Finds the movable pods that are no larger than the most room on any GPU."""
        placer, pods, now = self._placer, self._placer.allocated_pods, clock.monotonic()
        if now > self._details_until:
            self.details, self._details_until = {}, now + _DETAILS_SECONDS
        movable = pods.by_uid if placer.moves.movable_namespaces else pods.opted_in
        if not (movable and placer.rules.moves_per_minute):
            return False
        if now < self._candidates_until:
            return bool(self._candidates)
        gpus, candidates, nodes = placer.ledger.gpu_arrays(), set(), set()
        usable = (gpus.free_slots > 0) & (gpus.healthy > 0) & (gpus.is_open > 0).take(gpus.node)
        memory = int(gpus.free_memory[usable].max(initial=0))
        # A percentage comes to less on a smaller GPU.
        scale = max(int(gpus.size.max(initial=1)) / int(gpus.size[usable].min(initial=1 << 30)), 1)
        unix_time = clock.unix()
        for count, uid in enumerate(list(movable) if memory else (), start=1):
            pod, assignment = pods.by_uid.get(uid), placer.ledger.assignment(uid)
            if pod and assignment and not obstacle_to_moving(placer, pod, unix_time):
                loads = assignment.loads.values()
                if min(load.memory_mib / load.containers for load in loads) <= memory * scale:
                    candidates.add(uid)
                    nodes.add(assignment.node)
            if not count % _PODS_A_STEP:
                yield
        self._candidates, self._nodes = candidates, nodes
        self._candidates_until = clock.monotonic() + len(movable) * _KEPT_SECONDS_A_POD
        return bool(candidates)

    def plan(self, cluster: Snapshot, workload: Workload, known: dict[str, Occupancy]) -> Search:
        """Leaves out one pod after another that has nowhere to go."""
        movable = set(self._candidates)
        nearby = workload if workload.gang else self._near_movable_pods(cluster, workload)
        for _ in range(_MOST_TRIES):
            solver = Solver(cluster, nearby, known)
            plan = yield from solver.with_victims(functools.partial(MoveRule, movable))
            if not plan or not 0 < len(plan.victims) <= self._placer.rules.moves_per_minute:
                return None
            self.unread += [pod.uid for pod in plan.victims if pod.uid not in self.details]
            yield
            moves = yield from self._relocate(cluster, plan)
            if not isinstance(moves, str):
                return plan._replace(moves=moves)
            movable.discard(moves)
        return None

    def _near_movable_pods(self, cluster: Snapshot, workload: Workload) -> Workload:
        (member,) = workload.members
        # Nobody is moved for a pod that need only wait for others to leave.
        leavers = filter(None, map(cluster.ledger.assignment, cluster.gone))
        hopeful = self._nodes.union(assignment.node for assignment in leavers)
        nodes = frozenset(filter((member.nodes or ()).__contains__, hopeful))
        return workload._replace(members=[dataclasses.replace(member, nodes=nodes)])

    def is_within_rate(self, plan: Plan, clock: Clock) -> bool:
        is_within = len(plan.moves) <= self._placer.moves_left(clock.unix())
        self.is_short_of_moves |= not is_within
        return is_within

    def _relocate(
        self, cluster: Snapshot, plan: Plan
    ) -> Generator[None, None, list[StoredMove] | str]:
        """Returns a move for each victim, the largest first, or the uid of one that has none."""

        def size(uid: str) -> int:
            assignment = cluster.ledger.assignment(uid)
            return sum(load.memory_mib for load in assignment.loads.values()) if assignment else 0

        transaction, moves = cluster.fork(), []
        for member, assignment, _ in plan.placements:
            transaction.place(member, assignment)
        for uid in sorted((pod.uid for pod in plan.victims), key=size, reverse=True):
            pod = self.details.get(uid)
            if not (move := pod and Relocation(transaction, pod).to_fullest()):
                return uid
            transaction.move(move)
            moves.append(move)
            yield
        return moves
