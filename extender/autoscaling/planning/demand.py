"""A pending pod as a new node would have to take it, and the pools that could."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.allocations.arrangement import tightest
from gpuslice.autoscaling.pools import Pool, Pools
from gpuslice.gpus.fit import capacity
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.request import Request
from gpuslice.gpus.sizing import GpuKind
from gpuslice.gpus.unified_memory import ram_to_hold
from gpuslice.objects.footprint import Footprint, footprint_of
from gpuslice.objects.node import NodeLimits
from gpuslice.objects.node_rules import (
    HOSTNAME,
    NodeConstraints,
    PodWithRules,
    needs_a_node_of_its_own,
)
from gpuslice.objects.selectors import NodeSelector, NodeTerm
from gpuslice.scheduling.state.pending import QueuePosition
from gpuslice.teams.accounts import Account, account_of

NO_POOL_SUITS = "no pool has the labels that it selects and only taints that it tolerates"
TOO_LARGE = "no pool's nodes have the GPUs, CPU and RAM that it needs"


@dataclass(eq=False)
class Demand:
    pod: PodWithRules
    request: Request
    position: QueuePosition
    pools: Pools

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
    def footprint(self) -> Footprint:
        return footprint_of(self.pod)

    def footprint_on(self, gpus: Sequence[Gpu]) -> Footprint:
        """Returns what it takes of a node with those GPUs, counting unified memory as RAM."""
        kinds = {GpuKind.of(gpu) for gpu in gpus if gpu.unified}
        cpu, ram = own = self.footprint
        held = max((ram_to_hold(self.request, kind, own) for kind in kinds), default=0)
        return Footprint(cpu, ram + held)

    @functools.cached_property
    def constraints(self) -> NodeConstraints:
        return NodeConstraints.of(self.pod)

    @functools.cached_property
    def keeps_apart(self) -> bool:
        """From the other pods of its namespace that do."""
        return bool(self.pod.host_ports) or needs_a_node_of_its_own(self.pod)

    @functools.cached_property
    def shape(self) -> int:
        """The same for pods that fit in the same places."""
        return hash((self.request, self.footprint, self.constraints.key, self.account))

    @functools.cached_property
    def by_pool(self) -> dict[str, NodeConstraints]:
        """The pools whose empty nodes it fits, with what a placeholder must then require."""
        pools = self.pools.by_name
        return {name: own for name, own in self._suited.items() if self._fits_on(pools[name])}

    @property
    def why_no_pool(self) -> str:
        return TOO_LARGE if self._suited else NO_POOL_SUITS

    @functools.cached_property
    def _suited(self) -> dict[str, NodeConstraints]:
        """A label that a pool does not state is left to the autoscaler, unless some pool does."""
        pools = self.pools.by_name
        found = {
            name: own for name, p in pools.items() if (own := _on_a_new_node(self.constraints, p))
        }
        keys = set(self.constraints.selector)
        for term in (
            self.constraints.affinity.node_selector_terms if self.constraints.affinity else ()
        ):
            keys.update(e.key for e in term.match_expressions if e.operator in ("In", "Exists"))
        stated = {name: len(keys & pools[name].node_selector.keys()) for name in found}
        return {name: own for name, own in found.items() if stated[name] == max(stated.values())}

    def _fits_on(self, pool: Pool) -> bool:
        gpus = pool.node_gpus
        amounts = zip(self.footprint_on(gpus), pool.allocatable, strict=True)
        return all(asked <= has for asked, has in amounts if has) and not isinstance(
            tightest(self.request, gpus, [*map(capacity, gpus)]), str
        )


def _on_a_new_node(constraints: NodeConstraints, pool: Pool) -> NodeConstraints | None:
    """None if no new node of the pool can suit."""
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
        left = (_left_open(term, labels) for term in constraints.affinity.node_selector_terms)
        if not (terms := [term for term in left if term is not None]):
            return None
        affinity = NodeSelector(terms) if all(term.match_expressions for term in terms) else None
    return replace(constraints, selector=selector | labels, affinity=affinity)


def _left_open(term: NodeTerm, labels: dict[str, str]) -> NodeTerm | None:
    """The part of a term that those labels do not settle. None if it cannot hold."""
    by_name = term.match_fields + [each for each in term.match_expressions if each.key == HOSTNAME]
    if (
        not (term.match_expressions or term.match_fields)
        or any(each.operator not in ("NotIn", "Exists") for each in by_name)
        or not all(e.accepts(labels[e.key]) for e in term.match_expressions if e.key in labels)
    ):
        return None
    return NodeTerm([e for e in term.match_expressions if e.key not in (HOSTNAME, *labels)])
