"""A pending pod as a new node would have to take it, and the pools that could."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from extender.autoscaling.planning.new_nodes import narrowed, on_a_new_node
from gpuslice.allocations.arrangement import tightest
from gpuslice.autoscaling.pools import Pool, Pools
from gpuslice.gpus.fit import capacity
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.request import Request
from gpuslice.gpus.sizing import GpuKind
from gpuslice.gpus.unified_memory import ram_to_hold
from gpuslice.objects import names
from gpuslice.objects.node_rules import (
    HOSTNAME,
    NodeConstraints,
    PodWithRules,
    node_requests_of,
)
from gpuslice.objects.pod import HostPort
from gpuslice.objects.pod_terms import Term, affinity_of, anti_affinity_of
from gpuslice.objects.resources import CPU, MEMORY, PODS, STORAGE, Quantities, footprint_of
from gpuslice.objects.selectors import NodeSelector
from gpuslice.objects.units import MIB
from gpuslice.scheduling.state.pending import QueuePosition
from gpuslice.teams.accounts import Account, account_of

NO_POOL_SUITS = (
    "no pool has the labels that it and its volumes need and only taints that it tolerates"
)
TOO_LARGE = "no pool's nodes have the GPUs, CPU and RAM, or the other resources, that it needs"
_ZONE = "topology.kubernetes.io/zone"
_OF_EVERY_NODE = frozenset((CPU, MEMORY, PODS, STORAGE))


@dataclass(eq=False)
class Demand:
    pod: PodWithRules
    request: Request
    position: QueuePosition
    pools: Pools
    # What a node must match, besides the pod's own selector and node affinity.
    places: Sequence[NodeSelector]
    # By name, the labels of all namespaces.
    namespaces: Mapping[str, Mapping[str, str]]

    @property
    def uid(self) -> str:
        return self.pod.metadata.uid

    @functools.cached_property
    def owner(self) -> str:
        """What goes wrong for one replica will for the others."""
        controller = self.pod.metadata.controller
        return f"{self.pod.metadata.namespace}/{controller.uid if controller else self.uid}"

    @functools.cached_property
    def account(self) -> Account:
        return account_of(self.pod)

    @functools.cached_property
    def requests(self) -> Quantities:
        """Returns what it takes of a node, apart from its GPUs."""
        requests = node_requests_of(self.pod).items()
        return {name: amount for name, amount in requests if name != names.SLOT}

    @functools.cached_property
    def devices(self) -> frozenset[str]:
        """Returns the names of its resources that only some kinds of node have."""
        return frozenset(self.requests) - _OF_EVERY_NODE

    def requests_on(self, gpus: Sequence[Gpu]) -> Quantities:
        """Returns what it takes of a node with those GPUs, counting unified memory as RAM."""
        if not (kinds := {GpuKind.of(gpu) for gpu in gpus if gpu.unified}):
            return self.requests
        held_mib = max(ram_to_hold(self.request, kind, footprint_of(self.pod)) for kind in kinds)
        return {**self.requests, MEMORY: self.requests.get(MEMORY, 0) + held_mib * MIB}

    @functools.cached_property
    def constraints(self) -> NodeConstraints:
        return narrowed(NodeConstraints.of(self.pod), self.places)

    @functools.cached_property
    def ports(self) -> tuple[HostPort, ...]:
        return self.pod.host_ports

    @functools.cached_property
    def anti_affinity(self) -> tuple[Term, ...]:
        return anti_affinity_of(self.pod)

    @functools.cached_property
    def mutual_terms(self) -> frozenset[tuple[str, Term]]:
        """Returns the terms between its replicas that their placeholders must keep too, by kind."""
        # An autoscaler would bring no node for affinity by a label that it cannot foresee.
        near = [("podAffinity", term) for term in affinity_of(self.pod) if term.key == _ZONE]
        apart = [("podAntiAffinity", term) for term in self.anti_affinity if term.key != HOSTNAME]
        return frozenset((kind, term) for kind, term in near + apart if self.is_selected_by(term))

    def is_selected_by(self, term: Term) -> bool:
        about = self.pod.metadata
        return term.selects(about.namespace, about.labels, self.namespaces)

    @functools.cached_property
    def shape(self) -> int:
        """Returns a number that is the same for pods that fit in the same places."""
        rules = self.constraints.key, self.ports, self.anti_affinity, self.mutual_terms
        return hash((self.request, *self.requests.items(), *rules, self.account))

    @functools.cached_property
    def by_pool(self) -> dict[str, NodeConstraints]:
        """Returns the pools whose empty nodes it fits, with what a placeholder must require."""
        pools = self.pools.by_name
        return {name: own for name, own in self._suited.items() if self._fits_on(pools[name])}

    @property
    def why_no_pool(self) -> str:
        return TOO_LARGE if self._suited else NO_POOL_SUITS

    @functools.cached_property
    def _suited(self) -> dict[str, NodeConstraints]:
        """A label or a device is left to the autoscaler, unless some pool states it."""
        pools = self.pools.by_name
        found = {
            name: own for name, p in pools.items() if (own := on_a_new_node(self.constraints, p))
        }
        keys = set(self.constraints.selector)
        for term in (
            self.constraints.affinity.node_selector_terms if self.constraints.affinity else ()
        ):
            keys.update(e.key for e in term.match_expressions if e.operator in ("In", "Exists"))
        stated = {
            name: len(keys & pools[name].node_selector.keys())
            + len(self.devices & pools[name].resources.keys())
            for name in found
        }
        return {name: own for name, own in found.items() if stated[name] == max(stated.values())}

    def _fits_on(self, pool: Pool) -> bool:
        gpus = pool.node_gpus
        asked = self.requests_on(gpus)
        return all(
            asked.get(name, 0) <= has for name, has in pool.allocatable.items()
        ) and not isinstance(tightest(self.request, gpus, [*map(capacity, gpus)]), str)
