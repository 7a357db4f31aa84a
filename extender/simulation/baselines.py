"""Two policies of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023), to compare with.

As there, they see a GPU as one amount, and round a node's score to a whole number from 0 to 100.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from gpuslice.gpus.request import Selector
from gpuslice.gpus.sizing import GpuKind
from gpuslice.objects.resources import Footprint
from gpuslice.scheduling.placement.fit import Fit
from gpuslice.scheduling.placement.policies import Ranking
from gpuslice.scheduling.state.table import GRID, UNTOUCHED, Floats, GpuArrays, Indexes, Ints
from gpuslice.simulation.trace import TracePod

_TYPICAL = 0.95


def _percents(gpus: GpuArrays) -> Ints:
    return gpus.fragment // GRID


class BestFit:
    """The node with the least CPU and GPU left, and its tightest GPU."""

    keeps_pod_together = True

    def __init__(self, largest_cpu: int, most_gpus: int) -> None:
        self._largest_cpu = largest_cpu
        self._most_gpus = most_gpus

    def rank(self, gpus: GpuArrays, fit: Fit, footprint: Footprint) -> Ranking:
        count, memory = fit.container.gpus, fit.container.memory
        sizes = gpus.size.take(gpus.starts)
        taken = count * memory.millionths / 10_000 + count * 100.0 * memory.mib / sizes
        costs = self.rank_without_gpu(gpus, footprint, taken)
        return Ranking(costs, lambda index: gpus.free_memory[gpus.of_node(index)].tolist())

    def rank_without_gpu(
        self, gpus: GpuArrays, footprint: Footprint, taken: Floats | float = 0
    ) -> Floats:
        cpu = (gpus.free_cpu - footprint.cpu_milli) / self._largest_cpu
        gpu = (np.add.reduceat(_percents(gpus), gpus.starts) - taken) / (100 * self._most_gpus)
        costs: Floats = -np.floor((1 - (cpu + gpu) / 2) * 100)
        return costs


class Fgd:
    """The greatest fall in the GPU that the typical pods cannot use. It knows the whole list."""

    keeps_pod_together = True

    def __init__(self, pods: Sequence[TracePod], kinds: Sequence[GpuKind], most_gpus: int) -> None:
        counts = Counter(
            (pod.cpu_milli, pod.milli, pod.num_gpu, tuple(pod.models), pod.gpu_memory_mib)
            for pod in pods
        )
        typical, covered = [], 0
        for shape, count in sorted(counts.items(), key=lambda each: each[::-1], reverse=True):
            if covered >= _TYPICAL * len(pods):
                break
            typical.append((shape, count))
            covered += count
        self._cpus = np.unique([cpu for (cpu, *_), _ in typical])
        # The percents that a typical pod can use: by kind and spare CPU, and then by a GPU's
        # free percent, or by the node's untouched GPUs.
        self._of_gpu = np.zeros((len(kinds), len(self._cpus) + 1, GRID))
        self._of_node = np.zeros((len(kinds), len(self._cpus) + 1, most_gpus + 1))
        free, whole = np.arange(100), np.arange(most_gpus + 1)
        for (cpu, part, gpus, models, mib), count in typical:
            selector = Selector(models=models)
            enough = slice(np.searchsorted(self._cpus, cpu) + 1, None)
            weight = count / covered
            for index, kind in enumerate(kinds):
                if gpus and mib <= kind.size and selector.allows_model(kind.vendor, kind.model):
                    milli = gpus * mib * 1000 / kind.size if mib else part
                    self._of_gpu[index, enough, :100] += weight * free * (free * 10 >= milli)
                    self._of_node[index, enough] += weight * 100 * whole * (whole >= gpus)

    def rank(self, gpus: GpuArrays, fit: Fit, footprint: Footprint) -> Ranking:
        count, memory = fit.container.gpus, fit.container.memory
        rows = self._rows(gpus, gpus.free_cpu - footprint.cpu_milli)
        change = self._usable(gpus, rows) - self._usable(gpus, self._rows(gpus, gpus.free_cpu))
        fitting = np.flatnonzero(fit.on_gpu & fit.on_node.take(gpus.node))
        nodes, free = gpus.node.take(fitting), _percents(gpus).take(fitting)
        percent = memory.millionths // 10_000 + memory.mib * 100 // gpus.size.take(fitting)
        # Rounding must not take more than is free.
        percent = np.minimum(percent, free)
        row, untouched = rows.take(nodes), gpus.untouched.take(nodes)
        left = np.maximum(untouched - count * (gpus.fragment.take(fitting) == UNTOUCHED), 0)
        cell = row * GRID + free
        gain = change.take(nodes) + self._of_gpu.take(cell - percent) - self._of_gpu.take(cell)
        cell = row * self._of_node.shape[2]
        gain += self._of_node.take(cell + left) - self._of_node.take(cell + untouched)
        costs, best = np.full(len(gpus.node), np.inf), np.full(len(gpus.starts), np.inf)
        costs[fitting] = _cost(gain + count * percent)
        np.minimum.at(best, nodes, costs[fitting])
        return Ranking(best, lambda index: costs[gpus.of_node(index)].tolist())

    def rank_without_gpu(self, gpus: GpuArrays, footprint: Footprint) -> Floats:
        after, before = (self._rows(gpus, gpus.free_cpu - cpu) for cpu in (footprint.cpu_milli, 0))
        return _cost(self._usable(gpus, after) - self._usable(gpus, before))

    def _rows(self, gpus: GpuArrays, cpu: Ints) -> Indexes:
        rows: Indexes = gpus.kind.take(gpus.starts).astype(np.intp) * (len(self._cpus) + 1)
        return rows + np.searchsorted(self._cpus, cpu, "right")

    def _usable(self, gpus: GpuArrays, rows: Indexes) -> Floats:
        by_gpu = self._of_gpu.take((rows * GRID).repeat(gpus.counts) + _percents(gpus))
        usable: Floats = np.add.reduceat(by_gpu, gpus.starts)
        return usable + self._of_node.take(rows * self._of_node.shape[2] + gpus.untouched)


def _cost(fall_in_percent: Floats) -> Floats:
    cost: Floats = -np.floor(100 / (1 + np.exp(-np.round(fall_in_percent, 9) / 100)))
    return cost
