"""On which node one pod should evict others, and whom."""

import functools
import itertools
import math
from collections.abc import Collection, Container, Generator, Mapping, Sequence
from typing import NamedTuple

from gpuslice.allocations.arrangement import largest_first
from gpuslice.allocations.assignment import Assignment, loads_by_gpu
from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.gpus.allocation import Load
from gpuslice.gpus.fit import Amounts, capacity
from gpuslice.gpus.mig import with_overlaps
from gpuslice.gpus.request import Request
from gpuslice.gpus.sizing import GpuKind
from gpuslice.gpus.unified_memory import ram_held_by, ram_to_hold
from gpuslice.objects.resources import NOTHING, Footprint
from gpuslice.scheduling.plan import Placement, Plan
from gpuslice.scheduling.state.gangs import Member
from gpuslice.scheduling.state.ledger import Ledger, NodeState
from gpuslice.scheduling.state.pending import QueuePosition, unix_time_of
from gpuslice.scheduling.transaction import Snapshot
from gpuslice.scheduling.victim_rules import VictimRule
from gpuslice.scheduling.victim_sets import Candidate, NodeTrial, add_rooms, rooms_of
from gpuslice.teams.accounts import account_of
from gpuslice.teams.quota import Limit

# The best of this many nodes is good enough, as it is for kube-scheduler.
MOST_PLANS = 100
_NODES_A_STEP = 20
# Most pods fit on the first nodes that are tried. For the others, all nodes are sifted at once.
_FAILURES_BEFORE_SIFTING = 4


class Occupancy(NamedTuple):
    """What each entry of the ledger takes of one node's GPUs."""

    state: NodeState
    # The least important first, and of equals the youngest: it has the least work to lose.
    taken: dict[str, dict[int, Amounts]]
    # The Unix time at which each possible victim was created.
    created: dict[str, int]
    free_mib: int
    remembered: dict[frozenset[str], list[Amounts]]

    @classmethod
    def of(cls, cluster: Snapshot, node: str, state: NodeState) -> "Occupancy":
        taken, created = {}, {}
        for uid, assignment in cluster.ledger.assignments_on(node).items():
            if assignment.loads or assignment.is_spare:
                taken[uid] = rooms_taken(loads_by_gpu(assignment, state.gpus), state)
            if pod := cluster.pods.get(uid):
                created[uid] = unix_time_of(pod.created)
        order = sorted(taken, key=lambda uid: (created.get(uid, 0), uid), reverse=True)
        order.sort(key=lambda uid: cluster.pods[uid].priority if uid in created else math.inf)
        free_mib = sum(max(gpu.memory_mib - load.memory_mib, 0) for gpu, load in state.laid_out())
        return cls(state, {uid: taken[uid] for uid in order}, created, free_mib, {})

    def left_by(self, leavers: frozenset[str]) -> list[Amounts]:
        if leavers not in self.remembered:
            self.remembered.clear()
            self.remembered[leavers] = self.free_without(leavers)
        return self.remembered[leavers]

    def free_without(self, uids: Container[str]) -> list[Amounts]:
        free: list[Amounts] = [*map(capacity, self.state.gpus)]
        for uid, rooms in self.taken.items():
            if uid not in uids:
                add_rooms(free, rooms, -1)
        return free


def rooms_taken(loads: Mapping[str, Load], state: NodeState) -> dict[int, Amounts]:
    has_overlaps = state.allocated is not None
    return rooms_of(with_overlaps(loads, state.gpus) if has_overlaps else loads, state.gpus)


def has_ram_for(assignment: Assignment, ledger: Ledger, gone: Container[str]) -> bool:
    """Tells whether the node's RAM covers a share of unified memory, once those pods have gone."""
    node, footprint = assignment.node, assignment.footprint
    if node not in ledger.unified_nodes:
        return True
    held = ram_held_by(assignment.loads, ledger.states()[node].gpus, footprint)
    return not held or held + footprint.ram_mib <= ledger.free_ram(node, gone)


class VictimSearch:
    """For one member with a GPU. It changes nothing."""

    def __init__(
        self,
        cluster: Snapshot,
        member: Member,
        position: QueuePosition,
        rule: VictimRule,
        known: dict[str, Occupancy],
    ) -> None:
        """Searches share what they have worked out of each node through `known`."""
        assert member.request
        self._cluster, self._member, self._request = cluster, member, member.request
        self._position, self._rule, self._known = position, rule, known
        self._check = cluster.check(member, can_wait=True)
        self._account, self._largest = account_of(member.pod), largest_first(member.request)[0]
        self._allowance = rule.allowance(self._account)
        self._leaving = cluster.awaited

    def best(self, nodes: Sequence[str], enough: int) -> Generator[None, None, Plan | None]:
        """After that many plans it goes on only for victims of a lower weight."""
        promising, states = [], self._cluster.ledger.states()
        for count, node in enumerate(nodes, start=1):
            if (on := self._occupancy(node, states)) and (hope := self._least_harm(on)):
                promising.append((*hope, node, on))
            if not count % _NODES_A_STEP:
                yield
        best, least_harm, plans = None, (math.inf, 0, 0, 0), 0
        large_enough: Container[str] | None = None
        for tried, (weight, _, node, on) in enumerate(sorted(promising)):
            if large_enough is None and tried - plans >= _FAILURES_BEFORE_SIFTING:
                account = None if self._ceilings else self._account
                rank = self._cluster.ranker(self._request, NOTHING, account, self._position)
                large_enough = set(rank(nodes).large_enough())
            if large_enough is not None and node not in large_enough:
                continue
            if best and (least_harm[:2] <= (weight, 1) or plans >= MOST_PLANS):
                break
            if plans >= enough and least_harm[0] <= weight:
                break
            if best and (weight, self._fewest_victims(on)) >= least_harm[:2]:
                plans += 1
            elif plan := self.on_node(node):
                plans += 1
                oldest = min((unix_time_of(victim.created) for victim in plan.victims), default=0)
                if (harm := (*self._rule.harm(plan.victims), -oldest)) < least_harm:
                    best, least_harm = plan, harm
            yield
        return best

    def on_node(self, node: str, evicted_by_others: Collection[str] = ()) -> Plan | None:
        cluster, rule = self._cluster, self._rule
        if not (on := self._occupancy(node, cluster.ledger.states())):
            return None
        leaving = [uid for uid in on.taken if uid in self._leaving]
        gone = {*leaving, *evicted_by_others}
        pods = (cluster.pods.get(uid) for uid in on.taken if uid not in gone)
        candidates = [
            Candidate(pod, on.taken[pod.uid]) for pod in pods if pod and self._may_go(pod)
        ]
        candidates.sort(key=lambda one: (rule.weight(one.pod), -on.created.get(one.pod.uid, 0)))
        if not self._check.suits(node, gone.union(candidate.pod.uid for candidate in candidates)):
            return None
        free = on.free_without(gone)
        if node in cluster.ledger.unified_nodes:
            free_ram = cluster.ledger.free_ram(node, gone)
            free = _within_ram(self._request, self._member.footprint, on.state, free, free_ram)
        trial = NodeTrial(
            self._request,
            on.state.gpus,
            closed=rule.closed_gpus(node),
            free=free,
            allowance=self._allowance,
            rule=rule,
        )
        for pool in trial.pools(candidates):
            if not (cleared := trial.cleared_with(pool)):
                continue
            loads, chosen = cleared
            gpus = rooms_of(loads, on.state.gpus).keys()
            awaited = [cluster.leaving[uid] for uid in leaving if gpus & on.taken[uid].keys()]
            assignment = Assignment(node, loads, "", self._member.footprint, self._account, True)
            left = {*evicted_by_others, *(pod.uid for pod in awaited)}
            victims = self._with_room_on(node, [victim.pod for victim in chosen], pool, left)
            if victims is None or not self._fit_under_ceilings(assignment, victims, awaited):
                continue
            if rule.objection(victims):
                continue
            if has_ram_for(assignment, cluster.ledger, gone.union(pod.uid for pod in victims)):
                return Plan([Placement(self._member, assignment)], victims, awaited)
        return None

    def _with_room_on(
        self, node: str, victims: list[AllocatedPod], pool: Sequence[Candidate], gone: set[str]
    ) -> list[AllocatedPod] | None:
        """Adds the victims that must go for the pod's other needs. None if no set would do."""
        cluster, rule, others = self._cluster, self._rule, iter(pool)
        while True:
            victims = rule.with_gang_members(victims)
            without = gone.union(victim.uid for victim in victims)
            if not (lacking := self._check.lacking(node, without)):
                return victims if self._check.suits(node, without) else None
            for pod in (candidate.pod for candidate in others if candidate.pod.uid not in without):
                presence = cluster.bound.by_uid.get(pod.uid) or cluster.coming.by_uid.get(pod.uid)
                helps = presence and any(map(presence.requests.get, lacking))
                if helps and not rule.objection(rule.with_gang_members([*victims, pod])):
                    victims.append(pod)
                    break
            else:
                return None

    def _fit_under_ceilings(
        self, assignment: Assignment, victims: list[AllocatedPod], awaited: list[AllocatedPod]
    ) -> bool:
        """Adds the pods that must go for the limits that the pod shares with other namespaces."""
        cluster, rule = self._cluster, self._rule
        for limit, left in self._ceilings:
            lack = limit.part_of(cluster.ledger.charges_of(assignment))
            if not lack or lack <= left:
                continue
            leaving = [cluster.leaving[u] for u in self._leaving if cluster.charge_to(limit, u)]
            awaited += [pod for pod in leaving if pod not in awaited]
            others = (pod for pod in self._mildest_first if cluster.charge_to(limit, pod.uid))
            while lack > left + sum(cluster.charge_to(limit, p.uid) for p in (*leaving, *victims)):
                more = (rule.with_gang_members([*victims, p]) for p in others if p not in victims)
                if not (found := next((pods for pods in more if not rule.objection(pods)), None)):
                    return False
                victims[:] = found
        return True

    @functools.cached_property
    def _ceilings(self) -> list[tuple[Limit, int]]:
        limits = self._cluster.ledger.teams.allowance(self._account).limits
        return [(limit, left) for limit, left in limits if limit.holder]

    @functools.cached_property
    def _mildest_first(self) -> list[AllocatedPod]:
        """Returns the pods on any node that the rule could let go."""
        cluster, rule = self._cluster, self._rule
        pods = [p for p in cluster.pods.values() if p.uid not in cluster.leaving and rule.may_go(p)]
        pods.sort(key=lambda pod: pod.created, reverse=True)
        return sorted(pods, key=rule.weight)

    def _may_go(self, pod: AllocatedPod) -> bool:
        if not self._rule.may_go(pod):
            return False
        victims = self._rule.with_gang_members([pod])
        return not self._rule.objection(victims) and not any(
            self._check.is_companion(victim.namespace, victim.labels) for victim in victims
        )

    def _least_harm(self, on: Occupancy) -> tuple[float, int] | None:
        """Returns the weight of the node's first victim, and a tie-break. None if it has none."""
        leavers = frozenset(self._leaving.intersection(on.taken) if self._leaving else ())
        # Pods that are leaving cost nothing, unless their room is promised already.
        if leavers and any(
            slots > 0 and memory >= self._largest.memory.on(gpu.memory_mib)
            for gpu, (memory, _, slots) in zip(on.state.gpus, on.left_by(leavers), strict=True)
        ):
            return -math.inf, 0
        for uid in on.taken:
            pod = self._cluster.pods.get(uid)
            is_staying = uid not in self._leaving and uid not in self._cluster.spared
            if pod and is_staying and self._rule.may_go(pod):
                order = on.free_mib if self._rule.prefers_empty_nodes else on.created.get(uid, 0)
                return self._rule.weight(pod), -order
        return (math.inf, 0) if leavers else None

    def _fewest_victims(self, on: Occupancy) -> int:
        """Returns a lower bound, by the memory of the pod's largest container."""
        sizes: list[list[int]] = [[] for _ in on.state.gpus]
        for uid in on.taken.keys() - self._leaving:
            for index, room in on.taken[uid].items():
                sizes[index].append(room[0])
        counts = []
        for gpu, staying in zip(on.state.gpus, sizes, strict=True):
            spare = gpu.memory_mib - self._largest.memory.on(gpu.memory_mib)
            counts.append(sum(total > spare for total in itertools.accumulate(sorted(staying))))
        return max(sorted(counts)[: self._largest.gpus], default=0)

    def _occupancy(self, node: str, states: Mapping[str, NodeState]) -> Occupancy | None:
        state, known = states.get(node), self._known.get(node)
        if not state or state.closed:
            return None
        if not known or known.state is not state:
            known = self._known[node] = Occupancy.of(self._cluster, node, state)
        return known


def _within_ram(
    request: Request, footprint: Footprint, state: NodeState, free: list[Amounts], free_ram: float
) -> list[Amounts]:
    """Cuts unified memory down to the free RAM. A victim frees at least its share of both."""
    rooms = []
    for gpu, (memory, cores, slots) in zip(state.gpus, free, strict=True):
        kind, most = GpuKind.of(gpu), math.inf
        if held := ram_to_hold(request, kind, footprint):
            beside_the_share = held + footprint.ram_mib - ram_to_hold(request, kind, NOTHING)
            most = free_ram - beside_the_share
        rooms.append((int(min(memory, most)), cores, slots))
    return rooms
