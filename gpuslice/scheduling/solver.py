"""Finds room for all the pods that a workload needs, or for none. Every action calls it."""

import itertools
from collections.abc import Generator, Iterator, Sequence, Set
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.gpus.allocation import peak_loads
from gpuslice.scheduling.placement.counting import RoomCount
from gpuslice.scheduling.placement.node_check import best_admitted
from gpuslice.scheduling.plan import Placement, Plan, Workload
from gpuslice.scheduling.state.cluster_state import PROMPT_SECONDS
from gpuslice.scheduling.state.gangs import Member
from gpuslice.scheduling.transaction import Snapshot, Transaction
from gpuslice.scheduling.victim_rules import RuleMaker
from gpuslice.scheduling.victim_search import MOST_PLANS, Occupancy, VictimSearch
from gpuslice.scheduling.workloads import domains_of
from gpuslice.teams.accounts import account_of

Search = Generator[None, None, Plan | None]

# For a gang, how many nodes are compared for each member, and how many domains for the whole.
_PLANS_FOR_A_GANG = 4
# The scheduler's calls wait while free room is given out.
_MOST_FREE_DOMAINS = 16


class _Way(NamedTuple):
    """One try at placing the members one after another."""

    members: Sequence[Member]
    policy: str = ""
    avoided: Set[str] = frozenset()
    # The uids of some members, and the only nodes that those may have.
    confined: Set[str] = frozenset()
    domain: Set[str] = frozenset()
    takes_crowded_nodes: bool = True


class Solver:
    """Its searches pause often, and change nothing but their own transactions."""

    def __init__(
        self, cluster: Snapshot, workload: Workload, known: dict[str, Occupancy] | None = None
    ) -> None:
        """Solvers share what they have worked out of each node through `known`."""
        self._workload, self._known = workload, {} if known is None else known
        self._cluster = cluster.without(workload)
        self._nodes: dict[object, list[str]] = {}

    def on_free_room(self, avoided: Set[str] = frozenset()) -> Search:
        """Does without the avoided nodes if it can."""
        members, needed = self._workload.members, self._workload.needed
        ways = [_Way(members, avoided=avoided)] if avoided else []
        ways.append(_Way(members))
        # What the policy likes best may leave no room for the last member.
        if len({m.request for m in members}) > 1 or any(any(m.footprint) for m in members):
            ways.append(_Way(members, "binpack"))
        if len(members) > needed:
            ways.append(_Way(self._workload.smallest, "binpack"))
        for way in itertools.chain(
            ways, itertools.islice(self._roomy_domains(), _MOST_FREE_DOMAINS)
        ):
            if plan := (yield from self._try(self._cluster, way, None, 0)):
                return plan
        return None

    def with_victims(self, make_rule: RuleMaker, compared: int = MOST_PLANS) -> Search:
        """Returns the least harmful plan of about that many. It may need no victims."""
        cluster = self._cluster
        if not (rule := make_rule(cluster, self._workload)).applies():
            return None
        if overridden := rule.overridden_reservations():
            cluster = fork = cluster.fork()
            fork.reopen_gpus_of(overridden)
        plan = yield from self._least_harmful(cluster, make_rule, compared)
        if not plan:
            return None
        wait = max(map(cluster.seconds_left, [*plan.victims, *plan.leaving]), default=0)
        if wait <= PROMPT_SECONDS:
            return plan
        # A far quicker plan is better if it does no more harm, or if this one waits for a pod
        # that was going anyway.
        impatient = cluster.fork()
        pods = cluster.pods.values()
        impatient.spared.update(pod.uid for pod in pods if cluster.seconds_left(pod) >= wait / 2)
        if not (quicker := (yield from self._least_harmful(impatient, make_rule, compared))):
            return plan
        only_waits = any(pod.uid in impatient.spared for pod in plan.leaving)
        is_as_mild = rule.harm(quicker.victims) <= rule.harm(plan.victims)
        return quicker if only_waits or is_as_mild else plan

    def _least_harmful(self, cluster: Snapshot, make_rule: RuleMaker, compared: int) -> Search:
        members, rule = self._workload.smallest, make_rule(cluster, self._workload)
        if self._workload.gang:
            compared = _PLANS_FOR_A_GANG
        plans: list[Plan] = []
        for way in [way for _, way in self._domains(members)] or [_Way(members)]:
            uids = (uid for node in way.domain for uid in cluster.ledger.assignments_on(node))
            pods = filter(None, map(cluster.pods.get, uids))
            if way.domain and not any(
                pod.uid in cluster.leaving or rule.may_go(pod) for pod in pods
            ):
                continue
            # For the other causes, kube-scheduler's own preemption frees CPU and RAM.
            way = way._replace(takes_crowded_nodes=rule.takes_crowded_nodes)
            plan = yield from self._try(cluster, way, make_rule, compared)
            if plan and rule.accepts(plan):
                plans.append(plan)
            if len(plans) == _PLANS_FOR_A_GANG:
                break
        return min(plans, key=lambda plan: rule.harm(plan.victims), default=None)

    def _roomy_domains(self) -> Iterator[_Way]:
        counted = self._domains(self._workload.members)
        yield from (way for count, way in counted if count >= self._workload.needed)

    def _domains(self, members: Sequence[Member]) -> list[tuple[int, _Way]]:
        """Returns a way for each domain with how many members could fit now, the most first."""
        confined, domains = domains_of(self._workload, self._cluster.facts)
        if not domains:
            return []
        count = RoomCount(self._cluster.ledger, [m for m in members if m.uid in confined])
        others = sum(member.uid not in confined for member in members)
        ways = (_Way(members, "binpack", confined=confined, domain=nodes) for nodes in domains)
        return sorted(((others + count.on(way.domain), way) for way in ways), key=lambda w: -w[0])

    def _try(
        self, cluster: Snapshot, way: _Way, make_rule: RuleMaker | None, compared: int
    ) -> Search:
        workload = self._workload
        placements: list[Placement] = []
        victims: dict[str, AllocatedPod] = {}
        leaving: dict[str, AllocatedPod] = {}
        transaction: Transaction | None = None
        for tried, member in enumerate(way.members, start=1):
            nodes = self._nodes_for(member, way)
            plan = _on_free_room(cluster, workload, member, nodes, way.policy, bool(make_rule))
            if not plan and make_rule and member.request:
                rule = make_rule(cluster, workload)
                search = VictimSearch(cluster, member, workload.position, rule, self._known)
                plan = yield from search.best(nodes, compared)
            if plan:
                placements += plan.placements
                leaving |= {pod.uid: pod for pod in plan.leaving if pod.uid not in victims}
                victims |= {pod.uid: pod for pod in plan.victims}
                if len(placements) == workload.needed:
                    return Plan(placements, [*victims.values()], [*leaving.values()])
                cluster = transaction = transaction or cluster.fork()
                transaction.evict(plan.victims)
                transaction.gone.update(pod.uid for pod in plan.leaving)
                transaction.place(member, plan.placements[0].assignment)
            if len(placements) + len(way.members) - tried < workload.needed:
                break
            yield
        return None

    def _nodes_for(self, member: Member, way: _Way) -> list[str]:
        offer, asked_at = member.nodes or frozenset(), member.asked_at
        if member.crowded and not way.takes_crowded_nodes:
            offer -= member.crowded
        barred = self._cluster.facts.tainted_or_cordoned_since(asked_at) if asked_at else {}
        if member.uid in way.confined:
            return sorted(node for node in way.domain if node in offer and node not in barred)
        if (key := (offer, bool(way.avoided), len(barred))) not in self._nodes:
            self._nodes[key] = [n for n in offer if n not in way.avoided and n not in barred]
        return self._nodes[key]


def _on_free_room(
    cluster: Snapshot,
    workload: Workload,
    member: Member,
    nodes: Sequence[str],
    policy: str,
    can_wait: bool,
) -> Plan | None:
    check, footprint = cluster.check(member, can_wait=can_wait), member.footprint
    if not (request := member.request):
        # Nodes that offer no GPUs come first, as they do for any steered pod.
        ordered = sorted(nodes, key=cluster.ledger.inventories.__contains__)
        node = next(filter(check.admits, ordered), None)
        return Plan([Placement(member, Assignment(node, {}, "", footprint))]) if node else None
    account = account_of(member.pod)
    request = replace(request, policy=policy) if policy else request
    rank = cluster.ranker(request, footprint, account, workload.position)
    node, ranking = best_admitted(rank, nodes, check)
    if not node:
        return None
    allocation = ranking.allocation(node)
    loads = peak_loads(allocation, request.phases)
    assignment = Assignment(node, loads, "", footprint, account, is_reserved=True)
    return Plan([Placement(member, assignment, allocation)])
