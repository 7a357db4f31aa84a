"""A pod's required rules about other pods: affinity, anti-affinity and spread."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from gpuslice.objects.node_rules import required_terms
from gpuslice.objects.pod import Fields, Pod, SpreadConstraint
from gpuslice.objects.selectors import LabelSelector

# Each term costs a pass over the pods that it could select. So those of one kind that are beyond
# these limits are left to the scheduler.
_MOST_TERMS = 4
_LONGEST_TERM = 1024


class _Written(Fields):
    topology_key: str = ""
    label_selector: LabelSelector | None = None
    namespaces: list[str] = []
    namespace_selector: LabelSelector | None = None


@dataclass(frozen=True, eq=False)
class Term:
    """Selects pods, and names the node label whose values are its domains."""

    key: str
    selector: LabelSelector | None
    namespaces: frozenset[str]
    namespace_selector: LabelSelector | None

    def covers(self, namespace: str, namespace_labels: Mapping[str, Mapping[str, str]]) -> bool:
        if namespace in self.namespaces:
            return True
        selector = self.namespace_selector
        return bool(selector and selector.selects(namespace_labels.get(namespace, {})))

    def selects(
        self,
        namespace: str,
        labels: Mapping[str, str],
        namespace_labels: Mapping[str, Mapping[str, str]],
    ) -> bool:
        is_covered = self.covers(namespace, namespace_labels)
        return bool(is_covered and self.selector and self.selector.selects(labels))


def affinity_of(pod: Pod) -> tuple[Term, ...]:
    return _terms(pod, required_terms(pod, "podAffinity")) if pod.spec.affinity else ()


def anti_affinity_of(pod: Pod) -> tuple[Term, ...]:
    return _terms(pod, required_terms(pod, "podAntiAffinity")) if pod.spec.affinity else ()


def spread_of(pod: Pod) -> list[tuple[Term, SpreadConstraint]]:
    spread, labels = [], pod.metadata.labels
    for constraint in pod.spec.topology_spread_constraints[:_MOST_TERMS]:
        selector = constraint.label_selector
        if constraint.when_unsatisfiable == "DoNotSchedule" and selector is not None:
            shared = {key: labels[key] for key in constraint.match_label_keys if key in labels}
            selector = selector | {"matchLabels": selector.get("matchLabels", {}) | shared}
            written = {"topologyKey": constraint.topology_key, "labelSelector": selector}
            spread += [(term, constraint) for term in _terms(pod, [written])]
    return spread


def _terms(pod: Pod, written: list[dict[str, Any]]) -> tuple[Term, ...]:
    texts = map(msgspec.json.encode, written[:_MOST_TERMS])
    return tuple(_term(pod.metadata.namespace, text) for text in texts if len(text) < _LONGEST_TERM)


# Replicas then share one object, by which what it selects is remembered.
@functools.lru_cache(4096)
def _term(namespace: str, text: bytes) -> Term:
    term = msgspec.json.decode(text, type=_Written)
    names_others = term.namespaces or term.namespace_selector
    namespaces = frozenset(term.namespaces if names_others else [namespace])
    return Term(term.topology_key, term.label_selector, namespaces, term.namespace_selector)
