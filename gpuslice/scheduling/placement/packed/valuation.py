"""What the GPUs and nodes are worth by one set of cost tables, kept between requests."""

import functools

import numpy as np

from gpuslice.objects.resources import Footprint
from gpuslice.scheduling.placement.fit import Fit
from gpuslice.scheduling.placement.packed.cost_tables import CostTables
from gpuslice.scheduling.placement.packed.demand import percents_taken
from gpuslice.scheduling.state.table import GRID, UNTOUCHED, Floats, GpuArrays, Indexes, Ints, Table

# The weights beside the worth that is taken from the GPUs themselves, which has weight 1.
_STRANDING = 2.5
_BLOCKS = 0.7
_PRESSURE = 1.05
# This breaks ties, for the node with the fewest untouched GPUs.
_UNTOUCHED = 0.001

# Each price list has 80 KB for each size of GPU.
_MOST_PRICE_TABLES = 64


class Valuation:
    """All that pricing needs of some nodes, whatever the request."""

    def __init__(self, tables: CostTables, dearness: Floats, gpus: GpuArrays) -> None:
        self._tables = tables
        # By GPU. A kind that is newer than the tables counts as another.
        places = gpus.fragment.astype(np.intp)
        if len(tables.sizes) > 1:
            places += tables.offsets.take(gpus.kind, mode="clip")
        # Where it stands in a price list, whose first entry is for GPUs that do not fit.
        self.places = places + 1
        self.is_fresh = gpus.fragment == UNTOUCHED
        self.cells = 2 * gpus.node.astype(np.intp) + self.is_fresh
        # By node.
        self.kind = np.minimum(gpus.kind.take(gpus.starts), len(dearness) - 1, dtype=np.intp)
        self.dearness = dearness.take(self.kind)
        self._useful = np.bincount(gpus.node, tables.worth.take(places)).astype(float)
        cpu, ram = gpus.free_cpu.astype(float), gpus.free_ram.astype(float)
        trouble = self._trouble(cpu, ram, self._useful, gpus.untouched)
        self._before = trouble - _UNTOUCHED * gpus.untouched

    def update(self, part: "Valuation", rows: Indexes, gpus: Indexes, nodes: Ints) -> None:
        """Takes over a valuation of those rows alone. `nodes` has the row of each of its GPUs."""
        self.places[gpus], self.is_fresh[gpus] = part.places, part.is_fresh
        self.cells[gpus] = 2 * nodes + part.is_fresh
        self.kind[rows], self.dearness[rows] = part.kind, part.dearness
        self._useful[rows], self._before[rows] = part._useful, part._before

    def harm(
        self, gpus: GpuArrays, footprint: Footprint, worth: Floats | int, opened: Indexes | int
    ) -> Floats:
        """Returns what a pod does to the rest of each node, if it takes that worth and that many
        untouched GPUs: it strands GPUs, and breaks blocks of them."""
        cpu = np.maximum(gpus.free_cpu - float(footprint.cpu_milli), 0)
        ram = np.maximum(gpus.free_ram - float(footprint.ram_mib), 0)
        useful = np.maximum(self._useful - worth, 0)
        harm = self._trouble(cpu, ram, useful, np.maximum(gpus.untouched - opened, 0))
        harm -= self._before
        return harm

    def _trouble(self, cpu: Floats, ram: Floats, useful: Floats, untouched: Ints) -> Floats:
        stranding, blocks = self._tables.stranding, self._tables.blocks
        _, rows, columns = blocks.shape
        steps = stranding.steps(cpu)
        trouble = stranding.of(cpu, ram, useful, steps)
        trouble *= _STRANDING
        start = self.kind * (rows * columns) + steps
        trouble -= _BLOCKS * blocks.take(np.minimum(untouched, rows - 1) * columns + start)
        return trouble


class Valuer:
    def __init__(self, tables: CostTables) -> None:
        self.tables = tables
        self._dearness = dearness = tables.largeness * (1 + _PRESSURE * tables.pressure)
        self._is_even = bool((dearness == dearness[0]).all())
        lists = functools.partial(_price_list, tables.worth, dearness[0] if self._is_even else 1)
        self._price_list = functools.lru_cache(_MOST_PRICE_TABLES // len(tables.sizes))(lists)
        self._kept: tuple[Table, int, Valuation] | None = None

    def of(self, gpus: GpuArrays) -> Valuation:
        """Of a whole table, only the nodes that have changed are valued again."""
        if not gpus.is_whole:
            return self._value(gpus)
        table, valuation = gpus.table, None
        if self._kept and self._kept[0] is table and len(self._kept[2].kind) == len(gpus.starts):
            _, version, valuation = self._kept
            if len(rows := table.changed_since(version)):
                part, places = table.copy_of(rows)
                valuation.update(self._value(part), rows, places, gpus.node.take(places))
        valuation = valuation or self._value(gpus)
        self._kept = table, table.version, valuation
        return valuation

    def prices(self, fit: Fit, gpus: GpuArrays, valuation: Valuation) -> Floats:
        """Returns by GPU the worth that the container takes, or infinity if it does not fit."""
        shares = tuple(percents_taken(fit.container, size) for size in self.tables.sizes)
        prices = self._price_list(shares).take(valuation.places * fit.on_gpu)
        if not self._is_even:
            prices *= self._dearness.take(gpus.kind, mode="clip")
        return prices

    def _value(self, gpus: GpuArrays) -> Valuation:
        return Valuation(self.tables, self._dearness, gpus)


def _price_list(worth: Floats, dearness: float, shares: tuple[tuple[int, int], ...]) -> Floats:
    """A share of memory and cores moves a GPU down its size's table and to the left."""
    prices = np.concatenate(([np.inf], worth))
    before, taken = worth.reshape(-1, GRID, GRID), prices[1:].reshape(-1, GRID, GRID)
    for table, (memory, cores) in enumerate(shares):
        taken[table, memory:, cores:] -= before[table, : GRID - memory, : GRID - cores]
    prices *= dearness
    return prices
