"""Finds room for all the pods that a workload needs, or for none. Every action calls it."""

import math
from collections.abc import Generator, Iterator, Sequence, Set
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.scheduling.placement.node_check import best_admitted
from gpuslice.scheduling.plan import Placement, Plan, Workload
from gpuslice.scheduling.scopes import Scope, Scopes
from gpuslice.scheduling.state.cluster_state import PROMPT_SECONDS
from gpuslice.scheduling.state.gangs import Member
from gpuslice.scheduling.transaction import Snapshot, Transaction
from gpuslice.scheduling.victim_rules import RuleMaker, VictimRule
from gpuslice.scheduling.victim_search import MOST_PLANS, Occupancy, VictimSearch
from gpuslice.teams.accounts import account_of

Search = Generator[None, None, Plan | None]

# For a gang, how many nodes are compared for each member, and how many domains for the whole.
_PLANS_FOR_A_GANG = 4
# Of each level. The scheduler's calls wait while free room is given out.
_MOST_DOMAINS = 16


class _Way(NamedTuple):
    """One try at placing the members one after another."""

    members: Sequence[Member]
    policy: str = ""
    avoided: Set[str] = frozenset()
    scope: Scope = Scope()
    # The uids of the members that must stay within the scope's required nodes.
    tied: Set[str] = frozenset()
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
        scopes = Scopes(self._cluster, self._workload, self._workload.members)
        for shunned in (avoided, frozenset[str]()) if avoided else (avoided,):
            for scope in self._free_scopes(scopes):
                for way in self._ways(
                    _Way(self._workload.members, "", shunned, scope, scopes.tied)
                ):
                    if plan := (yield from self._try(self._cluster, way, None, 0)):
                        return plan
        return None

    def _free_scopes(self, scopes: Scopes) -> Iterator[Scope]:
        """Yields those of the narrowest level first, and of a level the fullest."""
        workload, cleared = self._workload, self._workload.cleared
        if not workload.gang:
            yield Scope()
            return
        for level in (*scopes.preferred(), scopes.required()):
            roomy, half = scopes.with_room(level), _MOST_DOMAINS // 2
            # The count knows nothing of rules such as anti-affinity, so the roomiest get a try too.
            for scope in roomy[:half] + roomy[half:][::-1][:half]:
                yield from filter(None, [scopes.in_fewest_racks(scope), scope])
            # Its victims go so that it can have that domain.
            if cleared and any(scope.nodes and cleared <= scope.nodes for scope in level):
                return
        if scopes.keys and not workload.gang.within:
            # Their affinity may also be met by pods that are no members.
            yield Scope()

    def _ways(self, way: _Way) -> Iterator[_Way]:
        yield way
        members = way.members
        # What the policy likes best may leave no room for the last member.
        if len({m.request for m in members}) > 1 or any(any(m.footprint) for m in members):
            yield way._replace(policy="binpack")
        if len(members) > self._workload.needed:
            yield way._replace(members=self._workload.smallest, policy="binpack")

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
        # For the other causes, kube-scheduler's own preemption frees CPU and RAM.
        way = _Way(members, takes_crowded_nodes=rule.takes_crowded_nodes)
        if not self._workload.gang:
            plan = yield from self._try(cluster, way, make_rule, compared)
            return plan if plan and rule.accepts(plan) else None
        scopes = Scopes(cluster, self._workload, members)
        widest = yield from self._cheapest(cluster, way, make_rule, scopes, scopes.required())
        # Nobody is evicted only so that a gang can be closer together.
        for level in scopes.preferred() if widest and widest.victims else ():
            if plan := (yield from self._cheapest(cluster, way, make_rule, scopes, level)):
                return plan
        return widest

    def _cheapest(
        self, cluster: Snapshot, way: _Way, make_rule: RuleMaker, scopes: Scopes, level: list[Scope]
    ) -> Search:
        """Compares the domains that have the least important pods, and of those the emptiest."""
        rule, hopeful, plans = make_rule(cluster, self._workload), [], list[Plan]()
        for place, scope in enumerate(scopes.with_room(level, when_empty=True)):
            if (weight := _least_weight(cluster, rule, scopes.nodes_of(scope))) < math.inf:
                hopeful.append((weight, -place, scope))
            yield
        for _, _, scope in sorted(hopeful)[
            : _MOST_DOMAINS if level[:1] and level[0].nodes else None
        ]:
            policy = "" if scope == Scope() else "binpack"
            inside = way._replace(policy=policy, scope=scope, tied=scopes.tied)
            plan = yield from self._try(cluster, inside, make_rule, _PLANS_FOR_A_GANG)
            if plan and rule.accepts(plan):
                plans.append(plan)
            if len(plans) == _PLANS_FOR_A_GANG:
                break
        return min(plans, key=lambda plan: rule.harm(plan.victims), default=None)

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
        nodes = way.scope.nodes if member.request else None
        if nodes is None and member.uid in way.tied:
            nodes = way.scope.required
        if (key := (offer, nodes, bool(way.avoided), len(barred))) not in self._nodes:
            among = offer if nodes is None else filter(offer.__contains__, sorted(nodes))
            self._nodes[key] = [n for n in among if n not in way.avoided and n not in barred]
        return self._nodes[key]


def _least_weight(cluster: Snapshot, rule: VictimRule, nodes: Set[str] | None) -> float:
    """Returns that of the first victim there. Infinite if no pod there could make room."""
    if nodes is None:
        return 0
    uids = (uid for node in nodes for uid in cluster.ledger.assignments_on(node))
    pods = filter(None, map(cluster.pods.get, uids))
    going = (pod for pod in pods if pod.uid in cluster.leaving or rule.may_go(pod))
    return min(map(rule.weight, going), default=math.inf)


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
    assignment = Assignment.planned(node, allocation, request, footprint, account, is_reserved=True)
    return Plan([Placement(member, assignment, allocation)])
