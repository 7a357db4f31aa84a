"""The room on every GPU and node, in arrays, so that one pass judges thousands of nodes."""

import copy
import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gpuslice.allocations.unused_memory import Unused
from gpuslice.gpus.allocation import Load
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.mig import losses
from gpuslice.gpus.request import Selector
from gpuslice.gpus.sizing import GpuKind
from gpuslice.objects.resources import Footprint
from gpuslice.objects.units import ALL_CORES
from gpuslice.scheduling.placement.topology import LEVELS, groups_of, intact_gpus

Ints = NDArray[np.int32]
Indexes = NDArray[np.intp]
Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]

# A GPU's fragment is its free percent of memory and of cores, in one number.
GRID = 101
UNTOUCHED = GRID * GRID - 1
# The CPU and RAM of a node that does not say what it has.
PLENTY = 1 << 30

# The rows of a table's cells: those that change with the load, then those of the inventory, and
# then those that follow from measured use.
_CHANGING = 6
_UNUSED = _CHANGING + LEVELS + 6
_GPU_FIELDS = _UNUSED + len(Unused._fields)
# The last two of the inventory, the node and the id, only name a GPU.
_NODE = _UNUSED - 2
_NODE_FIELDS = 8
# Looking up more names than this takes longer than judging their nodes.
_MANY = 256


@dataclass(frozen=True)
class GpuArrays:
    """The GPUs of some nodes, node after node. A slot is room for one more container."""

    table: "Table"
    # The nodes that were asked for. If they are many, the others are here too.
    asked: Sequence[str]
    # By node.
    names: Sequence[str]
    starts: Ints
    counts: Ints
    is_open: Ints
    untouched: Ints
    free_cpu: Ints
    free_ram: Ints
    cpu: Ints
    # The number of its narrowest domain, or 0.
    domain: Ints
    # By GPU.
    node: Ints
    size: Ints
    slots: Ints
    free_memory: Ints
    free_cores: Ints
    free_slots: Ints
    # -1 if it is healthy but cordoned.
    healthy: Ints
    kind: Ints
    id: Ints
    fragment: Ints
    # Whether it is one of several well-connected GPUs that are all untouched. For a MIG
    # placement, how much of the free placements around it taking it would rule out.
    intact: Ints
    # For each level of topology, the first GPU of the node that it is connected to.
    groups: Ints
    # The number that `Table.put` was given for whoever the GPU is reserved for, or 0.
    reserved_for: Ints = field(default_factory=lambda: np.zeros(0, np.int32))
    # A row for each field of Unused. They are current only if the ledger was asked for them.
    unused: Ints = field(default_factory=lambda: np.zeros((0, 0), np.int32))

    def __post_init__(self) -> None:
        if not len(self.reserved_for):
            object.__setattr__(self, "reserved_for", np.zeros_like(self.node))

    @property
    def is_whole(self) -> bool:
        """Tells whether these are all nodes of the table, in its own order."""
        return self.names is self.table.names

    @functools.cached_property
    def positions(self) -> Indexes:
        """Returns by node its place in `asked`, or -1."""
        rows = self.table.rows if self.is_whole else {name: n for n, name in enumerate(self.names)}
        found = np.fromiter(map(rows.get, self.asked, itertools.repeat(-1)), np.intp)
        positions = np.full(len(self.starts) + 1, -1)
        positions[found] = np.arange(len(found))
        return positions[:-1]

    def cheapest(self, chosen: Bools, costs: Floats, most: int | None, needs: Footprint) -> Indexes:
        """Returns those of the chosen nodes that were asked for, the cheapest first."""
        if most and len(self.asked) > _MANY:
            # Usually enough of the cheapest of all were asked for, which is quicker to check.
            has_room = (self.free_cpu >= needs.cpu_milli) & (self.free_ram >= needs.ram_mib)
            nodes = (chosen & has_room & (self.is_open > 0)).nonzero()[0]
            if most == 1 and len(nodes):
                best = costs.take(nodes).argmin()
                if self.names[nodes[best]] in self.asked:
                    return nodes[best : best + 1]
            nodes = _lowest(nodes, costs, 4 * most)
            nodes = nodes[np.argsort(costs[nodes], kind="stable")[: 4 * most]]
            asked = (node for node in nodes.tolist() if self.names[node] in self.asked)
            if len(found := list(itertools.islice(asked, most))) == most:
                return np.array(found)
        nodes = _lowest(np.flatnonzero(chosen & (self.positions >= 0)), costs, most)
        return nodes[np.lexsort((self.positions[nodes], costs[nodes]))[:most]]

    def count_by_node(self, chosen: Bools) -> Ints:
        counts: Ints
        if (width := self.table.gpus_per_node) in (1, 2, 4, 8):
            # A node's flags are then one integer, which is many times faster.
            flags = np.ascontiguousarray(chosen, np.bool_).view(f"u{width}")
            counts = np.bitwise_count(flags).astype(np.int32)
        else:
            counts = np.add.reduceat(chosen, self.starts, dtype=np.int32)
        return counts

    def of_node(self, index: int) -> slice:
        start = int(self.starts[index])
        return slice(start, start + int(self.counts[index]))

    def matching(self, selector: Selector) -> Bools:
        allowed = [kind.suits(selector) for kind in self.table.kinds]
        matches: Bools = np.array(allowed, np.bool_).take(self.kind)
        for ids, is_excluded in ((selector.ids, False), (selector.excluded_ids, True)):
            if ids:
                numbers = [self.table.ids.get(each, -1) for each in ids]
                matches &= np.isin(self.id, numbers, invert=is_excluded)
        return matches


def _lowest(nodes: Indexes, costs: Floats, most: int | None) -> Indexes:
    """Returns the cheapest so many nodes, and all that tie for the last place."""
    if not most or len(nodes) <= most:
        return nodes
    own = costs[nodes]
    lowest: Indexes = nodes[own <= np.partition(own, most - 1)[most - 1]]
    return lowest


class Table:
    """Nodes differ in size, so their GPUs lie end to end and not in rows."""

    def __init__(self, kinds: dict[GpuKind, int]) -> None:
        self.kinds = kinds
        self.ids: dict[str, int] = {}
        self.has_topology = False
        self.has_placements = False
        self._cells: Ints = np.zeros((_GPU_FIELDS, 64), np.int32)
        self._nodes: Ints = np.zeros((_NODE_FIELDS, 8), np.int32)
        self.rows: dict[str, int] = {}
        self.names: list[str] = []
        self._end = self._abandoned = 0
        # 0 if the nodes differ in that.
        self.gpus_per_node = 0
        # Of the nodes that take pods.
        self.untouched = 0
        # Nodes that differ only in their names and the ids of their GPUs.
        self.equivalent = EquivalentNodes()
        # It rises with every put.
        self.version = 0
        self._versions = np.zeros(8, np.int64)
        self._inventories: dict[int, tuple[Gpu, ...]] = {}

    def copy(self) -> "Table":
        """The kinds and ids are shared, since they are only ever added to."""
        other = copy.copy(self)
        other._cells, other._nodes = self._cells.copy(), self._nodes.copy()
        other.rows, other.names = self.rows.copy(), self.names.copy()
        other._versions, other._inventories = self._versions.copy(), self._inventories.copy()
        other.equivalent = self.equivalent.copy()
        return other

    @property
    def gpus(self) -> int:
        """Returns how many GPUs the nodes that take pods have."""
        return self._end - self._abandoned

    @property
    def mostly_abandoned(self) -> bool:
        return self._abandoned > max(self._end // 2, 64)

    def put(
        self,
        node: str,
        gpus: Sequence[Gpu],
        loads: Sequence[Load],
        allocatable: Footprint,
        requested: Footprint,
        reserved_for: Sequence[int] = (),
    ) -> None:
        if node not in self.rows or self._nodes[1, self.rows[node]] != len(gpus):
            self._add(node, len(gpus))
        row, groups = self.rows[node], groups_of(gpus)
        start = int(self._nodes[0, row])
        cells = self._cells[:, start : start + len(gpus)]
        if self._inventories.get(row) is not gpus:
            self._inventories[row] = tuple(gpus)
            self.has_topology |= any(group != (n,) * LEVELS for n, group in enumerate(groups))
            self.has_placements |= any(gpu.parent for gpu in gpus)
            cells[_CHANGING:_UNUSED].T[:] = [
                (*group, *self._described(gpu, row))
                for gpu, group in zip(gpus, groups, strict=True)
            ]
        *rooms, fragments = zip(
            *itertools.starmap(_room, zip(gpus, loads, strict=True)), strict=True
        )
        is_untouched = [fragment == UNTOUCHED for fragment in fragments]
        nothing = [0] * len(gpus)
        intact = intact_gpus(groups, is_untouched) if self.has_topology else nothing
        if self.has_placements:
            lost = zip(gpus, losses(gpus, is_untouched), intact, strict=True)
            intact = [loss if gpu.parent else other for gpu, loss, other in lost]
        cells[:_CHANGING] = *rooms, fragments, intact, reserved_for or nothing
        cpu, ram = (
            max(has - asked, 0) if has else PLENTY
            for has, asked in zip(allocatable, requested, strict=True)
        )
        self.untouched += sum(is_untouched) - int(self._nodes[3, row])
        self._nodes[2:-1, row] = True, sum(is_untouched), cpu, ram, allocatable.cpu_milli
        self.equivalent.put(row, (cells[:_NODE].tobytes(), cpu, ram, allocatable.cpu_milli))
        self._versions[row] = self.version = self.version + 1

    def put_unused(self, node: str, unused: Sequence[Unused]) -> None:
        start = int(self._nodes[0, self.rows[node]])
        self._cells[_UNUSED:, start : start + len(unused)].T[:] = unused

    def set_domain(self, node: str, number: int) -> None:
        self._nodes[-1, self.rows[node]] = number

    def untouched_by_domain(self) -> Floats:
        _, _, is_open, untouched, *_, domain = self._nodes[:, : len(self.names)]
        return np.bincount(domain, untouched * is_open).astype(np.float64, copy=False)

    def remove(self, node: str) -> None:
        if node in self.rows:
            row = self.rows.pop(node)
            self._abandoned += int(self._nodes[1, row])
            self.untouched -= int(self._nodes[3, row])
            self._nodes[2, row] = False
            self._inventories.pop(row, None)

    def changed_since(self, version: int) -> Indexes:
        """Returns the rows that have been put since then."""
        return (self._versions > version).nonzero()[0]

    def gpu_arrays(self, nodes: Sequence[str] | None = None) -> GpuArrays:
        """Returns these nodes or all. If they are many, copying them out would take the longest."""
        if nodes is None or len(nodes) > max(_MANY, len(self.names) // 4):
            by_node, by_gpu = self._nodes[:, : len(self.names)], self._cells[:, : self._end]
            return self._gpus(nodes or (), self.names, by_node, by_gpu)
        known = filter(self.rows.__contains__, dict.fromkeys(nodes))
        return self.copy_of(np.fromiter(map(self.rows.__getitem__, known), np.intp), nodes)[0]

    def copy_of(self, rows: Indexes, asked: Sequence[str] = ()) -> tuple[GpuArrays, Indexes]:
        """Returns the GPUs of those rows, and where each stands in the whole table."""
        by_node = self._nodes.take(rows, axis=1)
        counts = by_node[1]
        ends = counts.cumsum()
        nodes = np.arange(len(rows)).repeat(counts)
        sources = (by_node[0] + counts - ends).take(nodes) + np.arange(len(nodes))
        by_gpu = self._cells.take(sources, axis=1)
        by_node[0], by_gpu[_NODE] = ends - counts, nodes
        names = list(map(self.names.__getitem__, rows.tolist()))
        return self._gpus(asked, names, by_node, by_gpu), sources

    def _gpus(
        self, asked: Sequence[str], names: list[str], by_node: Ints, by_gpu: Ints
    ) -> GpuArrays:
        memory, cores, slots, fragment, intact, reserved_for = by_gpu[:_CHANGING]
        groups = by_gpu[_CHANGING : _CHANGING + LEVELS]
        size, all_slots, healthy, kind, node, ids = by_gpu[_CHANGING + LEVELS : _UNUSED]
        columns = node, size, all_slots, memory, cores, slots, healthy, kind, ids, fragment, intact
        others = groups, reserved_for, by_gpu[_UNUSED:]
        return GpuArrays(self, asked, names, *by_node, *columns, *others)  # type: ignore[call-arg]

    def _described(self, gpu: Gpu, row: int) -> tuple[int, ...]:
        return (
            max(gpu.memory_mib, 1),
            gpu.max_containers,
            -gpu.healthy if gpu.cordoned else gpu.healthy,
            self.kinds.setdefault(GpuKind.of(gpu), len(self.kinds)),
            row,
            self.ids.setdefault(gpu.id.casefold(), len(self.ids)),
        )

    def _add(self, node: str, count: int) -> None:
        self.remove(node)
        row = self.rows[node] = len(self.names)
        self.names.append(node)
        self.gpus_per_node = count if not row or count == self.gpus_per_node else 0
        self._end += count
        if self._end > self._cells.shape[1]:
            self._cells = np.pad(self._cells, ((0, 0), (0, self._end)))
        if row == self._nodes.shape[1]:
            self._nodes = np.pad(self._nodes, ((0, 0), (0, row)))
            self._versions = np.pad(self._versions, (0, row))
        self._nodes[:2, row] = self._end - count, count


def _room(gpu: Gpu, load: Load) -> tuple[int, int, int, int]:
    """Free memory, cores and slots, and the fragment."""
    memory = max(gpu.memory_mib - gpu.outside_mib - load.memory_mib, 0)
    cores = max(ALL_CORES - load.cores, 0)
    slots = 0 if load.exclusive else max(gpu.max_containers - load.containers, 0)
    is_usable = memory and slots and gpu.is_open
    return memory, cores, slots, memory * 100 // gpu.memory_mib * GRID + cores if is_usable else 0


class EquivalentNodes:
    """Groups the nodes that are in the same state, so that a policy can judge one of each."""

    def __init__(self) -> None:
        self._states: dict[int, Hashable] = {}
        self._groups: dict[Hashable, int] = {}
        self._members: list[int] = []
        self._unused: list[int] = []
        self._group_of = np.zeros(8, np.intp)

    def __len__(self) -> int:
        return len(self._groups)

    def copy(self) -> "EquivalentNodes":
        other = EquivalentNodes()
        vars(other).update({name: part.copy() for name, part in vars(self).items()})
        return other

    def put(self, row: int, state: Hashable) -> None:
        """Rows are numbered from 0 with no gaps."""
        if row in self._states:
            self._leave(self._states[row])
        elif row == len(self._group_of):
            self._group_of = np.pad(self._group_of, (0, row))
        if state not in self._groups:
            if not self._unused:
                self._unused.append(len(self._members))
                self._members.append(0)
            self._groups[state] = self._unused.pop()
        self._states[row] = state
        self._group_of[row] = group = self._groups[state]
        self._members[group] += 1

    def samples(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Returns one row of each group; and by row, the place of its group's in that list."""
        group_of = self._group_of[: len(self._states)]
        sample = np.full(len(self._members), -1)
        sample[group_of] = np.arange(len(group_of))
        is_used = sample >= 0
        return sample[is_used], (is_used.cumsum() - 1).take(group_of)

    def _leave(self, state: Hashable) -> None:
        group = self._groups[state]
        self._members[group] -= 1
        if not self._members[group]:
            self._unused.append(self._groups.pop(state))
