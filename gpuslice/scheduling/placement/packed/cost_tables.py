"""Tables of what things are worth, from the mix of requests and the state of the cluster.

A refresh is a generator that pauses every fraction of a millisecond, so no request waits for it.
"""

from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from gpuslice.gpus.request import ContainerRequest, Selector
from gpuslice.objects.resources import Footprint
from gpuslice.scheduling.placement.packed.demand import Demand, Shape
from gpuslice.scheduling.placement.packed.fragmentation import FragmentValues, combined
from gpuslice.scheduling.placement.packed.stranding import CPU_STEPS, Stranding, estimate_stranding
from gpuslice.scheduling.state.table import GRID, UNTOUCHED, Bools, Floats, GpuArrays, Indexes, Ints

# The part of the untouched GPUs that the prices of fragments look ahead to.
_HORIZON = 0.7
_FEWEST_TO_COME = 30
# GPUs of a rarer size are valued as the nearest of these.
_MOST_SIZES = 12
_MOST_PRESSURE = 2
_LARGE_CLUSTER = 2000
MOST_IN_BLOCK = 64


@dataclass(frozen=True)
class CostTables:
    # By fragment, for one size of GPU after another.
    worth: Floats
    sizes: list[int]
    stranding: Stranding
    # By kind of GPU: where its size begins in `worth`, and how large and how scarce it is.
    offsets: Indexes
    largeness: Floats
    pressure: Floats
    # By kind, untouched GPUs and spare CPU: the worth of the room for pods with several GPUs.
    blocks: Floats


class Supply:
    """What a refresh needs of the cluster, copied, since the ledger goes on changing."""

    def __init__(self, gpus: GpuArrays) -> None:
        self.kinds = list(gpus.table.kinds)
        is_open = gpus.is_open > 0
        usable = is_open.take(gpus.node)
        self.kind, self.fragment = gpus.kind[usable], gpus.fragment[usable]
        self.node_kind = gpus.kind.take(gpus.starts[is_open])
        self.untouched, self.free_cpu = gpus.untouched[is_open], gpus.free_cpu[is_open]
        self.counts, self.cpu = gpus.counts[is_open], gpus.cpu[is_open]
        self.by_kind = np.bincount(self.kind, minlength=len(self.kinds)).astype(float)
        fresh = self.kind[self.fragment == UNTOUCHED]
        self.untouched_by_kind = np.bincount(fresh, minlength=len(self.kinds)).astype(float)

    def guesses(self) -> list[tuple[Shape, float]]:
        """Guesses, before any pod is seen, that one wants a GPU and one the largest node."""
        largest = np.lexsort((self.cpu, self.counts))[-1]
        count, cpu = int(self.counts[largest]), int(self.cpu[largest])
        # A small cluster cannot afford to keep a node empty on a guess.
        belief = min(1, len(self.kind) / _LARGE_CLUSTER)
        # Where there are only MIG instances, nothing else would fit.
        has_gpus = any(self.by_kind[n] and not k.is_instance for n, k in enumerate(self.kinds))
        single = ContainerRequest("", selector=Selector(isolated=None if has_gpus else True))
        return [
            (Shape(Footprint(cpu // count // 2), single), 1),
            (Shape(Footprint(cpu * 15 // 16), ContainerRequest("", count)), belief),
        ]


class CostTableBuilder:
    def __init__(self) -> None:
        self._fragment_values: dict[int, tuple[FragmentValues, FragmentValues]] = {}

    def build(
        self, shapes: list[tuple[Shape, float]], supply: Supply
    ) -> Generator[None, None, CostTables]:
        demand = Demand.of(shapes + supply.guesses(), supply.kinds, supply.by_kind)
        yield
        sizes = np.array([kind.size for kind in supply.kinds])
        distinct, size_of_kind = np.unique(sizes, return_inverse=True)
        commonest = np.argsort(-np.bincount(size_of_kind, supply.by_kind), kind="stable")
        valued = distinct[commonest[:_MOST_SIZES]]
        nearest = np.abs(np.log(sizes[:, None] / valued)).argmin(axis=1)
        self._fragment_values = {
            size: self._fragment_values.get(size) or (FragmentValues(), FragmentValues())
            for size in valued.tolist()
        }
        worths = []
        for number, size in enumerate(valued.tolist()):
            fragments = supply.fragment[nearest[supply.kind] == number]
            worths.append((yield from self._worth(demand, size, sizes == size, fragments)))
        cpu_for_each_gpu = float(supply.cpu.sum() / supply.counts.sum())
        stranding = yield from estimate_stranding(
            demand, int(supply.cpu.max()), cpu_for_each_gpu, bool(np.median(supply.counts) == 1)
        )
        blocks = yield from _blocks(demand, supply, stranding)
        largeness = sizes * supply.by_kind.sum() / (sizes @ supply.by_kind)
        pressure = _pressure(demand, supply)
        return CostTables(
            np.concatenate(worths),
            valued.tolist(),
            stranding,
            nearest * GRID**2,
            largeness,
            pressure,
            blocks,
        )

    def _worth(
        self,
        demand: Demand,
        size: int,
        kinds: Bools,
        fragments: Ints,
    ) -> Generator[None, None, Floats]:
        memory, cores = demand.memory[:, kinds].max(axis=1), demand.cores[:, kinds].max(axis=1)
        requests = demand.pods * demand.gpus * (memory > 0)
        sharing = requests * (memory < 100)
        untouched = np.count_nonzero(fragments == UNTOUCHED)
        filled = requests @ np.maximum(memory, cores) / 100
        to_come = max(
            _HORIZON * untouched / max(filled, 1e-9), _FEWEST_TO_COME / max(sharing.sum(), 1)
        )
        opened = np.divmod(fragments[fragments != UNTOUCHED], GRID)
        worths = []
        for values, asked, left in zip(
            self._fragment_values[size], (memory, cores), opened, strict=True
        ):
            by_size = np.bincount(asked, sharing * (asked > 0) * to_come, GRID).astype(float)
            counts = np.bincount(left, minlength=GRID).astype(float)
            worths.append((yield from values.worth(by_size, counts)))
        with_cores = sharing @ (memory * (cores > 0))
        if not with_cores:
            return combined(worths[0], worths[1], 1, 1)
        best_effort = 1 - with_cores / (sharing @ memory)
        return combined(worths[0], worths[1], sharing @ cores / (sharing @ memory), best_effort)


def _blocks(demand: Demand, supply: Supply, stranding: Stranding) -> Generator[None, None, Floats]:
    """Returns the GPUs that a node could still give to each shape. Rarer room counts more."""
    most = min(int(supply.counts.max()), MOST_IN_BLOCK)
    blocks = np.zeros((len(supply.kinds), most + 1, CPU_STEPS + 1))
    devices, cpu = np.arange(most + 1)[:, None], np.arange(CPU_STEPS + 1) * stranding.cpu_step
    nodes = np.minimum(supply.untouched, most), stranding.steps(supply.free_cpu.astype(float))
    wanted = demand.weights * (supply.untouched.sum() + 1)
    for shape in np.flatnonzero((demand.gpus > 1) & (demand.pods > 0)):
        gpus, fits = demand.gpus[shape], demand.fits[shape]
        by_cpu = (
            cpu // demand.cpu[shape] if demand.cpu[shape] and supply.cpu.any() else cpu * 0 + most
        )
        room = np.minimum(devices // gpus, by_cpu) * gpus
        on_offer = room[nodes] @ fits[supply.node_kind]
        blocks[fits] += room * min(wanted[shape] / (on_offer + gpus), 1)
        yield
    return blocks


def _pressure(demand: Demand, supply: Supply) -> Floats:
    """Returns by kind its part of the choosy demand over its part of the untouched GPUs."""
    is_choosy = ~demand.fits[:, supply.by_kind > 0].all(axis=1) & demand.fits.any(axis=1)
    fits, weights = demand.fits[is_choosy], demand.weights[is_choosy]
    free, pressure = supply.untouched_by_kind + 1, np.zeros(len(supply.kinds))
    # Demand that several kinds suit moves to those under less pressure.
    for _ in range(8):
        appeal = fits * free / (1 + pressure) ** 4
        shares = weights @ (appeal / appeal.sum(axis=1, keepdims=True))
        pressure = (pressure + shares / (free / free.sum())) / 2
    return np.minimum(pressure, _MOST_PRESSURE)
