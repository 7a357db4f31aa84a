"""kube-scheduler's rules for one pod, applied to a cluster that the scheduler cannot see.

The scheduler knows nothing of holds, of victims that have yet to go, or of a plan's other pods.
"""

import enum
import functools
import itertools
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuslice.objects.node_rules import NodeConstraints, node_requests_of
from gpuslice.objects.pod import Pod, SpreadConstraint
from gpuslice.objects.pod_terms import Term, affinity_of, anti_affinity_of, spread_of
from gpuslice.objects.resources import CPU, MEMORY, Quantities
from gpuslice.objects.units import MIB
from gpuslice.scheduling.placement.node_ranking import NodeRanking
from gpuslice.scheduling.state.gangs import Gang
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.state.node_facts import NodeFacts
from gpuslice.scheduling.state.presences import Group, Presence, Presences


class PodRule(enum.Enum):
    """A rule by which other pods keep a pod off a node."""

    PORTS = enum.auto()
    ANTI_AFFINITY = enum.auto()
    AFFINITY = enum.auto()
    SPREAD = enum.auto()
    DOMAIN = enum.auto()


class Surroundings(NamedTuple):
    facts: NodeFacts
    ledger: Ledger
    bound: Presences
    # The pods for which room is held.
    coming: Presences
    # By the uid of each member.
    gangs: Mapping[str, Gang]
    # The uids of the pods that count as having left.
    gone: Container[str] = ()

    def nodes_of(self, gang: Gang, but_for: str = "") -> Iterator[str]:
        """Yields the node of each member that is bound, or for which room is held.

        A victim counts until it is terminating, since its eviction may yet be called off.
        """
        for uid in itertools.chain(gang.bound, gang.pending):
            pod = self.bound.by_uid.get(uid) or self.coming.by_uid.get(uid)
            if pod and uid != but_for and pod.node in self.facts.labels:
                yield pod.node


class NodeCheck:
    """Valid until the surroundings change. Each `without` names more pods that count as gone."""

    def __init__(
        self,
        around: Surroundings,
        pod: Pod,
        *,
        is_offered: bool = True,
        but_for: Container[str] = (),
    ) -> None:
        """Unless the scheduler has offered a node, its labels and taints are judged too."""
        self._around, self._pod, self._is_offered, self._but_for = around, pod, is_offered, but_for
        self._uid = pod.metadata.uid
        self._requests, self._ports = node_requests_of(pod), pod.host_ports
        self._affinity, self._spread = affinity_of(pod), spread_of(pod)
        about = pod.metadata.namespace, pod.metadata.labels
        stated = {*around.bound.terms_against(*about), *around.coming.terms_against(*about)}
        self._repelling = [
            *(Group(term.key, (term,)) for term in anti_affinity_of(pod)),
            *(Group(term.key, (term,), is_stated=True) for term in stated),
        ]
        self._groups: dict[Group, list[Mapping[str, set[str]]]] = {}
        # The labels that its gang requires of a node. Any value will do while no member has one.
        self.domain: dict[str, str | None] = {}
        if (gang := around.gangs.get(self._uid)) and (keys := gang.within):
            labels = around.facts.labels.get(next(around.nodes_of(gang, self._uid), ""), {})
            self.domain = {key: labels.get(key) for key in keys}

    @property
    def has_rules_about_pods(self) -> bool:
        return bool(self._affinity or self._spread or self._repelling or self.domain)

    def admits(self, node: str, without: Collection[str] = ()) -> bool:
        return self.suits(node, without) and not self.lacking(node, without)

    def suits(self, node: str, without: Collection[str] = ()) -> bool:
        """Tells whether every rule holds that is not about an amount."""
        is_offered = self._is_offered and node not in self._but_for
        return (is_offered or self._has_labels_for(node)) and not self.broken_rule(node, without)

    def broken_rule(self, node: str, without: Collection[str] = ()) -> PodRule | None:
        has_rules = self._ports or self.has_rules_about_pods
        return next(self.broken_rules(node, without), None) if has_rules else None

    def broken_rules(self, node: str, without: Collection[str] = ()) -> Iterator[PodRule]:
        if self._ports and any(
            own.clashes_with(port)
            for pod in self._pods_on(node, without)
            for port in pod.ports
            for own in self._ports
        ):
            yield PodRule.PORTS
        if not self.has_rules_about_pods:
            return
        if not self.is_in_domain(node):
            yield PodRule.DOMAIN
        labels = self._around.facts.labels.get(node, {})
        if any(self._has(group, labels.get(group.key), without) for group in self._repelling):
            yield PodRule.ANTI_AFFINITY
        if not self._is_near_companions(labels, without):
            yield PodRule.AFFINITY
        if not all(self._is_spread(*rule, labels, without) for rule in self._spread_counts):
            yield PodRule.SPREAD

    def is_in_domain(self, node: str) -> bool:
        labels = self._around.facts.labels.get(node, {})
        return all(
            key in labels and value in (None, labels[key]) for key, value in self.domain.items()
        )

    def lacking(self, node: str, without: Collection[str] = ()) -> set[str]:
        """Returns the resources of which the node has too little left."""
        allocatable, pods = self._allocatable(node), list(self._pods_on(node, without))
        return {
            name
            for name, amount in self._requests.items()
            if name in allocatable
            and amount + sum(pod.requests.get(name, 0) for pod in pods) > allocatable[name]
        }

    def is_companion(self, namespace: str, labels: Mapping[str, str]) -> bool:
        """Tells whether the pod's required affinity names such a pod."""
        namespaces = self._around.facts.namespaces
        return any(term.selects(namespace, labels, namespaces) for term in self._affinity)

    def _allocatable(self, node: str) -> Quantities:
        if limits := self._around.facts.limits.get(node):
            return limits.allocatable
        state = self._around.ledger.states().get(node)
        cpu, ram = state.allocatable if state else (0, 0)
        return {name: amount for name, amount in ((CPU, cpu), (MEMORY, ram * MIB)) if amount}

    def _has_labels_for(self, node: str) -> bool:
        facts = self._around.facts
        if not (limits := facts.limits.get(node)):
            return True
        labels = facts.labels[node]
        volumes = facts.volumes.selectors_for(self._pod.metadata.namespace, self._pod.volume_claims)
        return (
            self._constraints.admit(node, labels, limits)
            and self._requests.keys() <= limits.allocatable.keys()
            and all(selector.selects(node, labels) for selector in volumes)
        )

    @functools.cached_property
    def _constraints(self) -> NodeConstraints:
        return NodeConstraints.of(self._pod)

    def _is_in(self, term: Term) -> bool:
        about = self._pod.metadata
        return term.selects(about.namespace, about.labels, self._around.facts.namespaces)

    def _counts(self, uid: str, without: Container[str]) -> bool:
        return not (uid == self._uid or uid in without or uid in self._around.gone)

    def _pods_on(self, node: str, without: Container[str]) -> Iterator[Presence]:
        for pods in (self._around.bound, self._around.coming):
            yield from (pod for uid, pod in pods.on(node).items() if self._counts(uid, without))

    def _domains(self, group: Group) -> list[Mapping[str, set[str]]]:
        if group not in self._groups:
            around = self._around
            self._groups[group] = [around.bound.by_domain(group), around.coming.by_domain(group)]
        return self._groups[group]

    def _has(self, group: Group, domain: str | None, without: Container[str]) -> bool:
        return domain is not None and any(
            self._counts(uid, without)
            for domains in self._domains(group)
            for uid in domains.get(domain, ())
        )

    def _is_near_companions(self, labels: Mapping[str, str], without: Container[str]) -> bool:
        groups = [Group(term.key, self._affinity) for term in self._affinity]
        if not all(group.key in labels for group in groups):
            return False
        if all(self._has(group, labels[group.key], without) for group in groups):
            return True
        # The first of some pods that select one another may go anywhere.
        return all(map(self._is_in, self._affinity)) and not any(
            self._has(group, domain, without)
            for group in groups
            for domains in self._domains(group)
            for domain in domains
        )

    @functools.cached_property
    def _spread_counts(self) -> list[tuple[Term, SpreadConstraint, dict[str, set[str]], int]]:
        """Returns for each constraint the pods that count in each domain, and the fewest in any."""
        rules, around = [], self._around
        for term, constraint in self._spread:
            nodes = {node for node in around.facts.labels if self._spreads_over(node, constraint)}
            domains = {around.facts.labels[node][term.key]: set[str]() for node in nodes}
            for pods in (around.bound, around.coming):
                for domain, uids in pods.by_domain(Group(term.key, (term,))).items():
                    for uid in uids:
                        pod = pods.by_uid[uid]
                        if pod.node in nodes and self._counts(uid, ()) and not pod.is_terminating:
                            domains.setdefault(domain, set()).add(uid)
            has_enough = len(domains) >= (constraint.min_domains or 1)
            fewest = min(map(len, domains.values())) if has_enough else 0
            rules.append((term, constraint, domains, fewest))
        return rules

    def _spreads_over(self, node: str, constraint: SpreadConstraint) -> bool:
        facts, constraints = self._around.facts, self._constraints
        labels, heeds_taints = facts.labels[node], constraint.node_taints_policy == "Honor"
        return (
            all(term.key in labels for term, _ in self._spread)
            and (constraint.node_affinity_policy == "Ignore" or constraints.select(node, labels))
            and not (heeds_taints and facts.limits[node].untolerated(constraints.tolerations))
        )

    def _is_spread(
        self,
        term: Term,
        constraint: SpreadConstraint,
        domains: Mapping[str, set[str]],
        fewest: int,
        labels: Mapping[str, str],
        without: Collection[str],
    ) -> bool:
        if term.key not in labels:
            return False
        # The victims of a gang may be in other domains too.
        if without:
            fewest = min([fewest, *(len(uids.difference(without)) for uids in domains.values())])
        here = domains.get(labels[term.key], set()).difference(without)
        return len(here) + self._is_in(term) - fewest <= constraint.max_skew


def best_admitted(
    rank: Callable[[Sequence[str]], NodeRanking], nodes: Sequence[str], check: NodeCheck
) -> tuple[str | None, NodeRanking]:
    """Returns the best node that has room and passes the check, with the ranking that chose it."""
    ranking = rank(nodes)
    while node := next(iter(ranking.best(1, checks_cpu_and_ram=True)), None):
        if check.admits(node):
            break
        others = (other for other in ranking.best(checks_cpu_and_ram=True) if other != node)
        if not (nodes := list(itertools.dropwhile(lambda other: not check.admits(other), others))):
            return None, ranking
        ranking = rank(list(filter(check.suits, nodes)) if check.has_rules_about_pods else nodes)
    return node, ranking
