"""What a pod requires of the labels and taints of a node that does not exist yet."""

import itertools
from collections.abc import Iterable

from msgspec.structs import replace

from gpuslice.autoscaling.pools import Pool
from gpuslice.objects.node import NodeLimits
from gpuslice.objects.node_rules import HOSTNAME, NodeConstraints
from gpuslice.objects.selectors import NodeSelector, NodeTerm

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
