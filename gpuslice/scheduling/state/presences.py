"""The pods on each node, as far as they can keep another pod off it."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from gpuslice.objects.footprint import Footprint
from gpuslice.objects.pod import HostPort, Pod
from gpuslice.objects.pod_terms import Term, anti_affinity_of
from gpuslice.objects.resources import CPU, MEMORY, PODS, Quantities, requests_of
from gpuslice.objects.units import MIB

Labels = Mapping[str, str]

# Replicas have the same labels, and there may be tens of thousands.
_shared_labels = functools.lru_cache(1024)(dict[str, str])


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
            _shared_labels(tuple(about.labels.items())),
            pod.host_ports,
            anti_affinity_of(pod),
            bool(about.deletion_timestamp),
        )

    @classmethod
    def of_footprint(cls, footprint: Footprint, node: str) -> "Presence":
        """Stands for a pod of which no more is known."""
        return cls(node, {CPU: footprint.cpu_milli, MEMORY: footprint.ram_mib * MIB, PODS: 1})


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
        # How many pods state each term of anti-affinity.
        self.repelling: dict[Term, int] = {}
        # Only a copy remembers its groups, since the labels of nodes change in the long run.
        self._groups: dict[Group, dict[str, set[str]]] | None = None

    def copy(self) -> "Presences":
        other = Presences(self._nodes, self._namespaces)
        other.by_uid, other._by_node = self.by_uid.copy(), self._by_node.copy()
        other.repelling, other._groups = self.repelling.copy(), {}
        return other

    def on(self, node: str) -> Mapping[str, Presence]:
        return self._by_node.get(node, {})

    def put(self, uid: str, pod: Presence) -> None:
        if pod == self.by_uid.get(uid):
            return
        self.remove(uid)
        self.by_uid[uid] = pod
        self._by_node[pod.node] = {**self.on(pod.node), uid: pod}
        for term in pod.anti_affinity:
            self.repelling[term] = self.repelling.get(term, 0) + 1
        for group, domains in self._groups.items() if self._groups else ():
            self._enter(group, domains, {uid: pod})

    def remove(self, uid: str) -> None:
        if not (pod := self.by_uid.pop(uid, None)):
            return
        others = self._by_node.pop(pod.node).copy()
        del others[uid]
        if others:
            self._by_node[pod.node] = others
        for term in pod.anti_affinity:
            if count := self.repelling.pop(term) - 1:
                self.repelling[term] = count
        if self._groups:
            self._groups = {}

    def by_domain(self, group: Group) -> Mapping[str, set[str]]:
        """Returns the uids of the group's pods, by their node's value of the group's label."""
        known = {} if self._groups is None else self._groups
        if group not in known:
            self._enter(group, known.setdefault(group, {}), self.by_uid)
        return known[group]

    def _enter(
        self, group: Group, domains: dict[str, set[str]], pods: Mapping[str, Presence]
    ) -> None:
        for term in group.terms:
            if group.is_stated:
                pods = {uid: pod for uid, pod in pods.items() if term in pod.anti_affinity}
            else:
                pods = {
                    uid: pod
                    for uid, pod in pods.items()
                    if term.selects(pod.namespace, pod.labels, self._namespaces)
                }
        for uid, pod in pods.items():
            if (domain := self._nodes.get(pod.node, {}).get(group.key)) is not None:
                domains.setdefault(domain, set()).add(uid)
