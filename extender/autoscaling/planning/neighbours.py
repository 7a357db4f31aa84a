"""Restates a pod's rules about the pods that are bound as rules about a node's labels."""

import functools

import msgspec

from gpuslice.objects.node_rules import HOSTNAME
from gpuslice.objects.pod import Pod
from gpuslice.objects.selectors import NodeSelector, NodeTerm, Requirement
from gpuslice.scheduling.placement.node_check import NodeCheck, Surroundings
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.presences import Group, Presences


class Neighbours:
    """Serves one plan, and remembers its answers, since replicas have the same rules."""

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
        return Surroundings(facts, self._placer.ledger, facts.pods.copy(), nobody)


class _DomainCheck(NodeCheck):
    def rules(self) -> object:
        """Returns the same for all pods whose requirements are the same."""
        spread = [(term, self._is_in(term), msgspec.json.encode(c)) for term, c in self._spread]
        return frozenset(self._repelling), self._affinity, *spread, self._constraints.key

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
        return [
            Requirement(operator, key, values=sorted(by_key[key]))
            for operator, by_key in (("In", near), ("NotIn", barred))
            for key in sorted(by_key)
            if by_key[key]
        ]
