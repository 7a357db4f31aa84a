"""The pods on each node, as far as they can keep another pod off it."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from gpuslice.objects.pod import HostPort, Pod
from gpuslice.objects.pod_terms import Term, anti_affinity_of
from gpuslice.objects.resources import CPU, MEMORY, PODS, Footprint, Quantities, requests_of
from gpuslice.objects.units import MIB

Labels = Mapping[str, str]

# Of the terms of anti-affinity that can select one pod, those beyond this many are left to the
# scheduler. So one tenant's terms cannot slow the placing of another's pods.
_MOST_STATED = 64
_ANY_NAMESPACE = ""


class Presence(msgspec.Struct, frozen=True, gc=False):
    node: str
    requests: Quantities
    namespace: str = ""
    labels: Labels = {}
    ports: tuple[HostPort, ...] = ()
    anti_affinity: tuple[Term, ...] = ()
    is_terminating: bool = False

    @classmethod
    def of(cls, pod: Pod, node: str) -> "Presence":
        about = pod.metadata
        return cls(
            node,
            requests_of(pod),
            about.namespace,
            about.shared_labels,
            pod.host_ports,
            anti_affinity_of(pod),
            bool(about.deletion_timestamp),
        )

    @classmethod
    def of_footprint(
        cls, footprint: Footprint, node: str, others: Quantities | None = None
    ) -> "Presence":
        """Stands for a pod of which no more is known."""
        amounts = {CPU: footprint.cpu_milli, MEMORY: footprint.ram_mib * MIB, PODS: 1}
        return cls(node, {**amounts, **(others or {})})


class Group(NamedTuple):
    """The pods that all of the terms select, or those that state the one term."""

    key: str
    terms: tuple[Term, ...]
    is_stated: bool = False


class Presences:
    def __init__(self, nodes: Mapping[str, Labels], namespaces: Mapping[str, Labels]) -> None:
        self._nodes, self._namespaces = nodes, namespaces
        self.by_uid: dict[str, Presence] = {}
        # A node's entry is replaced and never edited, so that copies can share it.
        self._by_node: dict[str, dict[str, Presence]] = {}
        self._by_namespace: dict[str, dict[str, Presence]] = {}
        # The pods that state each term of anti-affinity, and the terms by the namespace they cover.
        self._by_term: dict[Term, dict[str, Presence]] = {}
        self._terms: dict[str, dict[Term, None]] = {}
        # Only a copy remembers its groups, since the labels of nodes change in the long run.
        self._groups: dict[Group, dict[str, set[str]]] | None = None

    def copy(self) -> "Presences":
        other = Presences(self._nodes, self._namespaces)
        other.by_uid, other._by_node, other._groups = self.by_uid.copy(), self._by_node.copy(), {}
        other._by_namespace = {name: pods.copy() for name, pods in self._by_namespace.items()}
        other._by_term = {term: pods.copy() for term, pods in self._by_term.items()}
        other._terms = {name: terms.copy() for name, terms in self._terms.items()}
        return other

    def on(self, node: str) -> Mapping[str, Presence]:
        return self._by_node.get(node, {})

    def put(self, uid: str, pod: Presence) -> None:
        if pod == self.by_uid.get(uid):
            return
        self.remove(uid)
        self.by_uid[uid] = self._by_namespace.setdefault(pod.namespace, {})[uid] = pod
        self._by_node[pod.node] = {**self.on(pod.node), uid: pod}
        for term in pod.anti_affinity:
            self._by_term.setdefault(term, {})[uid] = pod
            self._terms.setdefault(_scope_of(term), {})[term] = None
        for group, domains in self._groups.items() if self._groups else ():
            self._enter(group, domains, {uid: pod})

    def remove(self, uid: str) -> None:
        if not (pod := self.by_uid.pop(uid, None)):
            return
        self._by_node[pod.node] = self._by_node[pod.node].copy()
        _take_out(self._by_node, pod.node, uid)
        _take_out(self._by_namespace, pod.namespace, uid)
        for term in set(pod.anti_affinity):
            if _take_out(self._by_term, term, uid):
                _take_out(self._terms, _scope_of(term), term)
        if self._groups:
            self._groups = {}

    def terms_against(self, namespace: str, labels: Labels) -> Iterator[Term]:
        """Yields the terms of these pods' anti-affinity that select such a pod."""
        for scope in (namespace, _ANY_NAMESPACE) if self._terms else ():
            for term in itertools.islice(self._terms.get(scope, ()), _MOST_STATED):
                if term.selects(namespace, labels, self._namespaces):
                    yield term

    def by_domain(self, group: Group) -> Mapping[str, set[str]]:
        """Returns the uids of the group's pods, by their node's value of the group's label."""
        known, term = {} if self._groups is None else self._groups, group.terms[0]
        if group not in known:
            domains = known[group] = {}
            if group.is_stated:
                self._enter(group, domains, self._by_term.get(term, {}))
            for namespace, pods in () if group.is_stated else self._by_namespace.items():
                if term.covers(namespace, self._namespaces):
                    self._enter(group, domains, pods)
        return known[group]

    def _enter(
        self, group: Group, domains: dict[str, set[str]], pods: Mapping[str, Presence]
    ) -> None:
        for term in group.terms:
            pods = {
                uid: pod
                for uid, pod in pods.items()
                if (
                    term in pod.anti_affinity
                    if group.is_stated
                    else term.selects(pod.namespace, pod.labels, self._namespaces)
                )
            }
        for uid, pod in pods.items():
            if (domain := self._nodes.get(pod.node, {}).get(group.key)) is not None:
                domains.setdefault(domain, set()).add(uid)


def _scope_of(term: Term) -> str:
    is_for_one = len(term.namespaces) == 1 and not term.namespace_selector
    return min(term.namespaces) if is_for_one else _ANY_NAMESPACE


def _take_out(index: dict[Any, dict[Any, Any]], key: object, entry: object) -> bool:
    """Returns whether that was the key's last entry."""
    del index[key][entry]
    return not index[key] and not index.pop(key)
