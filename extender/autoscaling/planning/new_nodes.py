"""What a pod requires of the labels and taints of a node that does not exist yet."""

import functools
import itertools
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from gpuslice.autoscaling.pools import Pool
from gpuslice.objects.node import NodeLimits
from gpuslice.objects.node_rules import HOSTNAME, NodeConstraints
from gpuslice.objects.pod import Pod
from gpuslice.objects.selectors import NodeSelector, NodeTerm, Requirement
from gpuslice.scheduling.placement.node_check import NodeCheck, Surroundings
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.presences import Group, Presences

# Each selector multiplies the terms. One that would make more is left to the scheduler.
_MOST_TERMS = 64


def narrowed(constraints: NodeConstraints, selectors: Iterable[NodeSelector]) -> NodeConstraints:
    """Returns constraints whose node affinity also requires all of those selectors."""
    affinity = constraints.affinity
    for selector in selectors:
        if not affinity:
            affinity = selector
            continue
        ours, theirs = affinity.node_selector_terms, selector.node_selector_terms
        if len(ours) * len(theirs) <= _MOST_TERMS:
            both = itertools.starmap(_both, itertools.product(ours, theirs))
            affinity = NodeSelector([term for term in both if term])
    return replace(constraints, affinity=affinity)


def _both(one: NodeTerm, other: NodeTerm) -> NodeTerm | None:
    """Returns a term that requires both, or None if it is clear that no node can match it."""
    # An empty term matches no node.
    if NodeTerm() in (one, other):
        return None
    for own, theirs in (one, other), (other, one):
        for rule in own.match_expressions:
            rivals = [rival for rival in theirs.match_expressions if rival.key == rule.key]
            possible = (all(rival.accepts(value) for rival in rivals) for value in rule.values)
            if rule.operator == "In" and not any(possible):
                return None
    added = [rule for rule in other.match_expressions if rule not in one.match_expressions]
    return NodeTerm(one.match_expressions + added, one.match_fields + other.match_fields)


def on_a_new_node(constraints: NodeConstraints, pool: Pool) -> NodeConstraints | None:
    """Returns what a placeholder must require, or None if no new node of the pool can suit."""
    labels, selector = pool.node_selector, constraints.selector
    barring = tuple(each for each in pool.taints or () if each.effect != "PreferNoSchedule")
    if (
        HOSTNAME in selector
        or any(labels.get(key, value) != value for key, value in selector.items())
        or NodeLimits(barring, {}).untolerated(constraints.tolerations)
    ):
        return None
    affinity = None
    if constraints.affinity:
        left = (
            _left_open(term, selector | labels) for term in constraints.affinity.node_selector_terms
        )
        if not (terms := [term for term in left if term is not None]):
            return None
        affinity = NodeSelector(terms) if all(term.match_expressions for term in terms) else None
    return replace(constraints, selector=selector | labels, affinity=affinity)


def _left_open(term: NodeTerm, labels: dict[str, str]) -> NodeTerm | None:
    """Returns the part of a term that those labels do not settle, or None if it cannot hold."""
    by_name = term.match_fields + [each for each in term.match_expressions if each.key == HOSTNAME]
    if (
        not (term.match_expressions or term.match_fields)
        or any(each.operator not in ("NotIn", "Exists") for each in by_name)
        or not all(e.accepts(labels[e.key]) for e in term.match_expressions if e.key in labels)
    ):
        return None
    return NodeTerm([e for e in term.match_expressions if e.key not in (HOSTNAME, *labels)])


class Neighbours:
    """Restates a pod's rules about the pods that are bound as rules about a node's labels.

    It serves one plan, and remembers its answers, since replicas have the same rules.
    """

    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self._known: dict[object, list[NodeSelector]] = {}

    def selectors_for(self, pod: Pod) -> list[NodeSelector]:
        if not self._placer.check(pod).has_rules_about_pods:
            return []
        check = _DomainCheck(self._around, pod)
        if not check.has_rules_about_pods:
            return []
        if (rules := check.rules()) not in self._known:
            required = check.requirements()
            self._known[rules] = [NodeSelector([NodeTerm(required)])] if required else []
        return self._known[rules]

    @functools.cached_property
    def _around(self) -> Surroundings:
        facts = self._placer.facts
        nobody = Presences(facts.labels, facts.namespaces)
        return Surroundings(
            facts, self._placer.ledger, facts.pods.copy(), nobody, self._placer.gangs.of_pod
        )


class _DomainCheck(NodeCheck):
    def rules(self) -> object:
        """Returns the same for all pods whose requirements are the same."""
        spread = [(term, self._is_in(term), msgspec.json.encode(c)) for term, c in self._spread]
        own = frozenset(self._repelling), self._affinity, tuple(self.domain.items())
        return *own, *spread, self._constraints.key

    def requirements(self) -> list[Requirement]:
        bound, barred = self._around.bound, dict[str, set[str]]()
        for group in self._repelling:
            barred.setdefault(group.key, set()).update(bound.by_domain(group))
        for rule in self._spread_counts:
            term, _, domains, _ = rule
            full = (name for name in domains if not self._is_spread(*rule, {term.key: name}, ()))
            barred.setdefault(term.key, set()).update(full)
        # A pod that must be on the same node may be a DaemonSet's, which a new node gets too.
        keys = {term.key for term in self._affinity} - {HOSTNAME}
        near = {key: {*bound.by_domain(Group(key, self._affinity))} for key in keys}
        near |= {key: {value} for key, value in self.domain.items() if value is not None}
        return [
            Requirement(operator, key, values=sorted(by_key[key]))
            for operator, by_key in (("In", near), ("NotIn", barred))
            for key in sorted(by_key)
            if by_key[key]
        ]
