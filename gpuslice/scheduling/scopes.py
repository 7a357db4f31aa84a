"""The sets of nodes within which the solver tries a gang, from the narrowest to the widest."""

import functools
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from gpuslice.objects.pod_terms import affinity_of
from gpuslice.scheduling.placement.counting import RoomCount
from gpuslice.scheduling.plan import Workload
from gpuslice.scheduling.state.gangs import Member
from gpuslice.scheduling.transaction import Snapshot
from gpuslice.scheduling.workloads import is_selected


class Scope(NamedTuple):
    """None is every node."""

    # For the members that have a GPU. A launcher may well run elsewhere.
    nodes: Set[str] | None = None
    # For the members that the gang's own rule or their affinity ties together.
    required: Set[str] | None = None


class Scopes:
    """For some members of one workload, on a cluster that has none of their holds."""

    def __init__(self, cluster: Snapshot, workload: Workload, members: Sequence[Member]) -> None:
        self._cluster, self._workload, self._members = cluster, workload, members
        self._domains, gang = cluster.facts.domains, workload.gang
        # The nodes of the members that have room already. Those have settled what is required.
        self._taken = set(cluster.surroundings().nodes_of(gang)) if gang else set[str]()
        self.tied: Set[str] = frozenset()
        self.keys: tuple[str, ...] = ()
        if gang and not self._taken:
            self._follow_affinity()
            if gang.within:
                self.tied, self.keys = {m.uid for m in members}, (*self.keys, *gang.within)

    def required(self) -> list[Scope]:
        """Returns a scope for each domain that the gang could choose, or one with every node."""
        if not self.keys:
            return [Scope()]
        labels = self._cluster.facts.labels
        domains = self._domains.by(self.keys).values()
        return [
            Scope(None, nodes) for nodes in domains if labels[min(nodes)].keys() >= {*self.keys}
        ]

    def preferred(self) -> Iterator[list[Scope]]:
        """Yields the scopes of each level of the topology, the narrowest first."""
        gang, topology = self._workload.gang, self._domains.topology
        if not gang or not any(member.request for member in self._members):
            return
        levels = [topology[:depth] for depth in range(len(topology), 0, -1)]
        for keys in [(gang.near,), *levels] if gang.near and gang.near not in topology else levels:
            domains = self._domains.by((*self.keys, *keys))
            taken = [nodes for nodes in domains.values() if not self._taken.isdisjoint(nodes)]
            if taken:
                yield [Scope(frozenset[str]().union(*taken))]
            elif domains and not self._taken:
                wider, depth = self._domains.by(self.keys) if self.keys else {}, len(self.keys)
                yield [
                    Scope(nodes, wider.get(values[:depth], frozenset()) if self.keys else None)
                    for values, nodes in domains.items()
                ]

    def in_fewest_racks(self, scope: Scope) -> Scope | None:
        """Narrows a scope to its roomiest domains of the narrowest level, if it takes several."""
        topology = self._domains.topology
        if len(racks := self._domains.by(topology).values() if topology else ()) < 2:
            return None
        outer, count = self.nodes_of(scope), self._free
        inside = [rack if outer is None else rack & outer for rack in racks]
        inside.sort(key=lambda rack: (self._taken.isdisjoint(rack), -count.room_on(rack)))
        nodes = set[str]()
        for used, rack in enumerate(inside[:-1], start=1):
            nodes |= rack
            if count.on(nodes) >= self._workload.needed:
                return scope._replace(nodes=frozenset(nodes)) if used > 1 else None
        return None

    def with_room(self, scopes: Sequence[Scope], *, when_empty: bool = False) -> list[Scope]:
        """Returns those that may hold the members, the fullest first."""
        if list(scopes) == [Scope()]:
            return [Scope()]
        needed, count = self._workload.needed, self._when_empty if when_empty else self._free
        roomy = (scope for scope in scopes if self._fitting(scope, count) >= needed)
        return sorted(roomy, key=lambda scope: self._free.room_on(self.nodes_of(scope) or ()))

    def closest(self) -> tuple[str, int] | None:
        """Returns a node of the required domain with the most room, and for how many that is."""
        gang = self._workload.gang
        domains = self._domains.by(tuple(gang.within)).values() if gang and gang.within else ()
        possible = [nodes for nodes in domains if not self._taken or self._taken & nodes]
        best = max(possible, key=self._free.on, default=None)
        return (min(best), self._free.on(best)) if best else None

    def nodes_of(self, scope: Scope) -> Set[str] | None:
        return scope.required if scope.nodes is None else scope.nodes

    def _fitting(self, scope: Scope, count: RoomCount) -> int:
        is_loose = scope.nodes is None and any(
            member.request and member.uid not in self.tied for member in self._members
        )
        return count.on(None if is_loose else self.nodes_of(scope))

    @functools.cached_property
    def _free(self) -> RoomCount:
        return RoomCount(self._cluster.ledger, self._members)

    @functools.cached_property
    def _when_empty(self) -> RoomCount:
        return RoomCount(self._cluster.ledger, self._members, when_empty=True)

    def _follow_affinity(self) -> None:
        """Takes the narrowest required affinity between the members."""
        members, facts, most = self._members, self._cluster.facts, 0
        for term in dict.fromkeys(term for member in members for term in affinity_of(member.pod)):
            uids = {member.uid for member in members if is_selected([term], member, facts)}
            if uids and (count := len(self._domains.by((term.key,)))) > most:
                uids.update(member.uid for member in members if term in affinity_of(member.pod))
                self.tied, self.keys, most = uids, (term.key,), count
