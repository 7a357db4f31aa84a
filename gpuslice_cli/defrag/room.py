"""The free room of a whole fleet in arrays, since a plan asks for it many thousand times."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuslice.allocations.arrangement import largest_first, tightest
from gpuslice.gpus.allocation import Load, peak_loads
from gpuslice.gpus.fit import Amounts, capacity, need_of, taken_by
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.request import ContainerRequest, Request
from gpuslice.gpus.sizing import GpuKind
from gpuslice.objects.node import NodeLimits
from gpuslice.objects.node_rules import NodeConstraints
from gpuslice.objects.resources import Quantities
from gpuslice.objects.units import ALL_CORES

Bools = NDArray[np.bool_]
Ints = NDArray[np.int64]

_NEVER = (1 << 40,) * 3
# It outweighs how full any GPU in use is.
_EMPTY_COST = 10
_NODES_TRIED = 8


class FleetNode(NamedTuple):
    name: str
    gpus: Sequence[Gpu]
    labels: Mapping[str, str]
    limits: NodeLimits
    # By all of its pods.
    requested: Quantities


class Place(NamedTuple):
    node: str
    loads: Mapping[str, Load]


@dataclass(eq=False)
class Occupant:
    """A pod with a share."""

    uid: str
    place: Place
    # None: it stays where it is.
    request: Request | None = None
    node_requests: Quantities = field(default_factory=dict)
    constraints: NodeConstraints = field(default_factory=NodeConstraints)
    stays_on_its_node: bool = False
    # It is terminating. Its room cannot be counted on, and it keeps no GPU from being emptied.
    is_leaving: bool = False


class FleetRoom:
    def __init__(self, nodes: Sequence[FleetNode]) -> None:
        self.nodes = nodes
        self.rows = {node.name: row for row, node in enumerate(nodes)}
        self.gpus = gpus = [gpu for node in nodes for gpu in node.gpus]
        counts = np.array([len(node.gpus) for node in nodes], np.int64)
        self.starts: list[int] = [0, *counts.cumsum().tolist()]
        self.node = np.arange(len(nodes)).repeat(counts)
        self._indexes = {
            (node.name, gpu.id): self.starts[row] + n
            for row, node in enumerate(nodes)
            for n, gpu in enumerate(node.gpus)
        }
        self._free: Ints = np.array([*map(capacity, gpus)], np.int64).reshape(-1, 3).T.copy()
        self.sizes = np.array([max(gpu.memory_mib, 1) for gpu in gpus], np.int64)
        self.is_open: Bools = np.array([gpu.is_open for gpu in gpus], np.bool_)
        self.occupants: Ints = np.zeros(len(gpus), np.int64)
        firsts: dict[object, int] = {}
        alike = [
            firsts.setdefault((GpuKind.of(g), g.max_containers), n) for n, g in enumerate(gpus)
        ]
        self._firsts, self._kinds = np.unique(np.array(alike, np.int64), return_inverse=True)
        self._resources: dict[str, Ints] = {}
        self._admitting: dict[bytes, Bools] = {}
        self._needs = functools.lru_cache(256)(self._needs_of)

    def indexes_of(self, place: Place) -> list[int]:
        found = (self._indexes.get((place.node, gpu)) for gpu in place.loads)
        return [index for index in found if index is not None]

    def take(self, place: Place, node_requests: Quantities, times: int = 1) -> None:
        for index in self.indexes_of(place):
            gpu = self.gpus[index]
            for row, amount in enumerate(taken_by(place.loads[gpu.id], gpu)):
                self._free[row, index] -= times * amount
        for name, amount in node_requests.items():
            self._free_of(name)[self.rows[place.node]] -= times * amount

    def fullest_place(self, pod: Occupant, *, may_be_empty: bool) -> Place | None:
        assert pod.request
        largest = largest_first(pod.request)[0]
        usable = self._nodes_for(pod).take(self.node) & self.is_open
        if not may_be_empty:
            usable &= self.occupants > 0
        need, free = self._needs(largest), self._free
        fitting = np.flatnonzero(
            usable & (free[0] >= need[0]) & (free[1] >= need[1]) & (free[2] >= need[2])
        )
        if len(fitting) < largest.gpus:
            return None
        is_empty = self.occupants.take(fitting) == 0
        costs = free[0].take(fitting) / self.sizes.take(fitting) + _EMPTY_COST * is_empty
        costs += free[1].take(fitting) / (2 * ALL_CORES)
        if len(pod.request.containers) == largest.gpus == 1:
            index = int(fitting[costs.argmin()])
            return self._place(pod.request, int(self.node[index]), {index})
        rows = self.node.take(fitting.take(costs.argsort(kind="stable")))
        rows = rows[np.bincount(rows).take(rows) >= largest.gpus]
        for row in list(dict.fromkeys(rows.tolist()))[:_NODES_TRIED]:
            span = range(self.starts[row], self.starts[row + 1])
            if place := self._place(pod.request, row, [index for index in span if usable[index]]):
                return place
        return None

    def _place(self, request: Request, row: int, indexes: Sequence[int] | set[int]) -> Place | None:
        gpus = [self.gpus[index] for index in indexes]
        free: list[Amounts] = [tuple(self._free[:, index].tolist()) for index in indexes]
        found = tightest(request, gpus, free)
        if isinstance(found, str):
            return None
        return Place(self.nodes[row].name, peak_loads(found, request.phases))

    def _nodes_for(self, pod: Occupant) -> Bools:
        constraints, own = pod.constraints, self.rows[pod.place.node]
        if constraints.key not in self._admitting:
            admitted = [constraints.admit(n.name, n.labels, n.limits) for n in self.nodes]
            self._admitting[constraints.key] = np.array(admitted, np.bool_)
        has_room: Bools = np.full(len(self.nodes), not pod.stays_on_its_node)
        for name, amount in pod.node_requests.items():
            has_room &= self._free_of(name) >= amount
        # There it leaves what it has to its replacement.
        has_room[own] = True
        has_room &= self._admitting[constraints.key]
        return has_room

    def _free_of(self, name: str) -> Ints:
        if name not in self._resources:
            free = (
                n.limits.allocatable.get(name, 0) - n.requested.get(name, 0) for n in self.nodes
            )
            self._resources[name] = np.array([min(max(e, -1), 1 << 62) for e in free], np.int64)
        return self._resources[name]

    def _needs_of(self, container: ContainerRequest) -> Ints:
        """Memory, cores and slots, each by GPU."""
        by_id = bool(container.selector.ids or container.selector.excluded_ids)
        gpus = self.gpus if by_id else [self.gpus[index] for index in self._firsts]
        needs = np.array([need_of(container, gpu) or _NEVER for gpu in gpus], np.int64).T
        return needs if by_id or len(gpus) == 1 else needs.take(self._kinds, axis=1)
