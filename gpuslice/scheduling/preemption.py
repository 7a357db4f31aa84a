"""On which node a pending pod should evict others, and whom."""

import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuslice.allocations.assignment import loads_by_gpu
from gpuslice.allocations.disruption import AllocatedPod, Budgets
from gpuslice.gpus.allocation import Load
from gpuslice.gpus.fit import Amounts, capacity
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.mig import with_overlaps
from gpuslice.gpus.sizing import GpuKind
from gpuslice.gpus.unified_memory import ram_held_by, ram_to_hold
from gpuslice.objects.footprint import NOTHING
from gpuslice.scheduling.state.allocated_pods import AllocatedPods
from gpuslice.scheduling.state.ledger import Ledger, NodeState
from gpuslice.scheduling.victim_sets import (
    Candidate,
    NodeTrial,
    PreemptionRequest,
    add_rooms,
    harm_of,
    rooms_of,
)

# The best of this many nodes is good enough, as it is for kube-scheduler.
MOST_PLANS = 100


class Plan(NamedTuple):
    node: str
    loads: dict[str, Load]
    victims: list[AllocatedPod]
    # On the same GPUs, and going already.
    leaving: list[AllocatedPod]

    @property
    def harm(self) -> tuple[float, int, int]:
        return harm_of(self.victims)


def _oldest_victim(plan: Plan) -> str:
    return min((each.created for each in plan.victims), default="")


def _within_ram(
    preemptor: PreemptionRequest, gpus: Sequence[Gpu], free: list[Amounts], free_ram: float
) -> list[Amounts]:
    """Cuts unified memory down to the free RAM. A victim frees at least its share of both."""
    request, footprint, rooms = preemptor.request, preemptor.footprint, []
    for gpu, (memory, cores, slots) in zip(gpus, free, strict=True):
        kind, most = GpuKind.of(gpu), math.inf
        if held := ram_to_hold(request, kind, footprint):
            beside_the_share = held + footprint.ram_mib - ram_to_hold(request, kind, NOTHING)
            most = free_ram - beside_the_share
        rooms.append((int(min(memory, most)), cores, slots))
    return rooms


class _Occupancy(NamedTuple):
    """One node's pods, sorted once for all preemptors."""

    state: NodeState
    # Once those that are leaving have gone.
    free: list[Amounts]
    # The least important first, and of equals the youngest: it has the least work to lose.
    staying: list[Candidate]
    leaving: list[Candidate]
    # By uid, what each pod has that is not leaving.
    taken: dict[str, dict[int, Amounts]]

    @property
    def least_priority(self) -> float:
        return self.staying[0].pod.priority if self.staying else math.inf


class Planner:
    """For one round of preemptors."""

    def __init__(
        self,
        ledger: Ledger,
        allocated_pods: AllocatedPods,
        budgets: Budgets,
        spared: Container[str] = (),
        evicting: Container[str] = (),
    ) -> None:
        """spared: pods that cannot be evicted, or that are terminating and never end.

        evicting: pods that are chosen as victims, and count as leaving.
        """
        self._ledger = ledger
        self._allocated_pods = allocated_pods.by_uid
        self._budgets = budgets
        self._spared = spared
        self._evicting = evicting
        self._known: dict[str, _Occupancy] = {}

    def search(
        self, preemptor: PreemptionRequest, nodes: Iterable[str], enough: int
    ) -> Iterator[Plan | None]:
        """The best plan so far, after each node. It may be out of date by the end.

        After that many plans it goes on only for victims of a lower priority.
        """
        promising = []
        for node in nodes:
            if (on := self._occupancy(node)) and (
                on.leaving or on.least_priority < preemptor.priority
            ):
                # Pods that are leaving cost nothing, unless their room is promised already.
                is_spare = on.leaving and on.state.promised is on.state.loads
                promising.append((-math.inf if is_spare else on.least_priority, node))
            yield None
        best, plans = None, 0
        for least, node in sorted(promising):
            if best and (best.harm[:2] <= (least, 1) or plans >= MOST_PLANS):
                break
            if best and plans >= enough and best.harm[0] <= least:
                break
            if plan := self.plan(preemptor, node):
                best, plans = plan if not best or plan.harm < best.harm else best, plans + 1
            yield best

    def search_borrowers(
        self, preemptor: PreemptionRequest, nodes: Iterable[str], enough: int
    ) -> Iterator[Plan | None]:
        """As search, but only some pods may go, and between nodes too the youngest goes first."""
        promising = []
        for node in nodes:
            if on := self._occupancy(node):
                first = next((c.pod for c in on.staying if self._may_evict(preemptor, c.pod)), None)
                if on.leaving and on.state.promised is on.state.loads:
                    promising.append((-math.inf, "", node))
                elif first:
                    promising.append((first.priority, first.created, node))
            yield None
        promising.sort(key=lambda each: each[1], reverse=True)
        promising.sort(key=lambda each: each[0])
        plans: list[Plan] = []
        for _, _, node in promising:
            if plan := self.plan(preemptor, node):
                plans.append(plan)
                plans.sort(key=_oldest_victim, reverse=True)
                plans.sort(key=lambda each: each.harm)
            yield plans[0] if plans else None
            if len(plans) >= enough:
                break

    def plan(
        self, preemptor: PreemptionRequest, node: str, gone: Container[str] = ()
    ) -> Plan | None:
        """gone: pods that someone else will evict."""
        if not (on := self._occupancy(node)):
            return None
        free = list(on.free)
        for uid, rooms in on.taken.items():
            if uid == preemptor.uid or uid in gone:
                add_rooms(free, rooms)
        freed: set[str] = set()
        if is_unified := node in self._ledger.unified_nodes:
            freed = {preemptor.uid, *(each.pod.uid for each in on.leaving)}
            freed.update(uid for uid in self._ledger.assignments_on(node) if uid in gone)
            free = _within_ram(preemptor, on.state.cards, free, self._ledger.free_ram(node, freed))
        candidates = [
            each
            for each in itertools.takewhile(
                lambda c: c.pod.priority < preemptor.priority, on.staying
            )
            if each.pod.uid not in gone and self._may_evict(preemptor, each.pod)
        ]
        trial = NodeTrial(preemptor, on.state.cards, preemptor.closed_on(node), free, self._budgets)
        for pool in trial.pools(candidates):
            if found := trial.cleared_with(pool):
                loads, victims = found
                gpus = rooms_of(loads, on.state.cards).keys()
                going = [each.pod for each in on.leaving if gpus & each.rooms.keys()]
                widened = preemptor.widen(each.pod for each in victims)
                if is_unified and not self._has_ram(preemptor, node, loads, freed, widened):
                    continue
                if trial.is_allowed(widened):
                    return Plan(node, loads, widened, going)
        return None

    def look_again(self, node: str) -> None:
        self._known.pop(node, None)

    def look_again_at(self, victims: Iterable[AllocatedPod]) -> None:
        for assignment in filter(None, (self._ledger.assignment(each.uid) for each in victims)):
            self.look_again(assignment.node)

    def _has_ram(
        self,
        preemptor: PreemptionRequest,
        node: str,
        loads: Mapping[str, Load],
        freed: set[str],
        victims: list[AllocatedPod],
    ) -> bool:
        """The search judges each GPU alone, though several may draw on the same RAM."""
        held = ram_held_by(loads, self._ledger.states()[node].cards, preemptor.footprint)
        free = self._ledger.free_ram(node, freed.union(victim.uid for victim in victims))
        return not held or held + preemptor.footprint.ram_mib <= free

    def _may_evict(self, preemptor: PreemptionRequest, pod: AllocatedPod) -> bool:
        victims = preemptor.widen([pod])
        is_companion = (
            own.selects(each.labels) for own in preemptor.companions for each in victims
        )
        return (
            self._budgets.allow(victims) and preemptor.may_evict(victims) and not any(is_companion)
        )

    def _occupancy(self, node: str) -> _Occupancy | None:
        state = self._ledger.states().get(node)
        if not state or state.closed:
            return None
        if (known := self._known.get(node)) and known.state is state:
            return known
        on = self._known[node] = _Occupancy(state, [*map(capacity, state.cards)], [], [], {})
        for uid, assignment in self._ledger.assignments_on(node).items():
            if not assignment.loads:
                continue
            loads: Mapping[str, Load] = loads_by_gpu(assignment, state.cards)
            if state.allocated is not None:
                loads = with_overlaps(loads, state.cards)
            rooms = rooms_of(loads, state.cards)
            pod = None if uid in self._spared else self._allocated_pods.get(uid)
            if pod and (pod.is_leaving or uid in self._evicting):
                on.leaving.append(Candidate(pod, rooms))
                continue
            on.taken[uid] = rooms
            add_rooms(on.free, rooms, -1)
            if pod:
                on.staying.append(Candidate(pod, rooms))
        on.staying.sort(key=lambda each: (each.pod.created, each.pod.uid), reverse=True)
        on.staying.sort(key=lambda each: each.pod.priority)
        return on
