"""How many of a node's free GPUs will go unused for want of CPU or RAM."""

from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from gpuslice.scheduling.placement.packed.demand import Demand
from gpuslice.scheduling.state.table import Floats, Indexes

CPU_STEPS = 256
# A node with more free GPUs than this is far from its end, and counts as having this many.
MOST_GPUS = 16

_RATIOS = 1024
_ENDGAME_WEIGHT = 0.3
# In GPUs. The higher, the less the best way to fill a node outweighs the others.
_TEMPERATURE = 0.3
# The waste of as much idle CPU as a GPU usually takes, in GPUs.
_IDLE_CPU = 0.35
# The weight of a node's simply being left as it is.
_STOP = 0.02
# Pods that share a GPU seldom fill it with more than this many.
_MOST_SHARING = 3
_MOST_ROWS = 8
_BLOCKS_BETWEEN_PAUSES = 32


@dataclass(frozen=True)
class Stranding:
    cpu_step: float
    cpu_per_ram: float
    ratio_step: float
    # By spare CPU for each free GPU: the part of the GPUs that the mix cannot use.
    unusable: Floats
    # By whole GPUs and spare CPU: the waste once the node has been filled pod by pod.
    endgame: Floats
    # Whether most nodes have one GPU. What is left of it then needs only its part of a whole
    # GPU's CPU. Among larger nodes, asking for all of that CPU packs a little tighter.
    has_lone_gpus: bool

    def of(self, cpu: Floats, ram: Floats, gpus: Floats, steps: Indexes) -> Floats:
        spare = np.minimum(cpu, ram * self.cpu_per_ram) if self.cpu_per_ram else cpu
        ratio = np.minimum(spare / (np.maximum(gpus, 1e-5) * self.ratio_step), _RATIOS - 1)
        waste: Floats = self.unusable.take(ratio.astype(np.intp))
        waste *= gpus
        whole = np.minimum(gpus, MOST_GPUS)
        row = np.floor(whole)
        start = row.astype(np.intp) * (CPU_STEPS + 1)
        here = there = start + steps
        if self.has_lone_gpus:
            there = start + self.steps(cpu / np.minimum(np.maximum(gpus, 1e-5), 1))
        below, rise = self.endgame.take(here), self.endgame[CPU_STEPS + 1 :].take(there)
        rise -= below
        rise *= whole - row
        waste += below
        waste += rise
        return waste

    def steps(self, cpu: Floats) -> Indexes:
        return np.minimum(cpu / self.cpu_step, CPU_STEPS).astype(np.intp)


def estimate_stranding(
    demand: Demand, largest_cpu: int, cpu_for_each_gpu: float, has_lone_gpus: bool
) -> Generator[None, None, Stranding]:
    on_gpu = demand.pods * (demand.gpus > 0)
    cpu, ram, weights = float(on_gpu @ demand.cpu), float(on_gpu @ demand.ram), demand.weights
    cpu_per_gpu = max(cpu / float(on_gpu @ demand.taken), 1)
    needs = np.maximum(demand.cpu, 1) / np.maximum(demand.taken, 0.01)
    ratio_step = 8 * cpu_per_gpu / _RATIOS
    order = np.argsort(needs)
    # The sum over all shapes of weight x max(0, 1 - ratio / need).
    ratios = np.arange(_RATIOS) * ratio_step
    hungrier = np.searchsorted(needs[order], ratios)
    total, slope = (
        np.append(each[order][::-1].cumsum()[::-1], 0) for each in (weights, weights / needs)
    )
    unusable = total[hungrier] - ratios * slope[hungrier]
    cpu_step = max(largest_cpu, 1) / CPU_STEPS
    endgame = np.zeros((MOST_GPUS + 2, CPU_STEPS + 1))
    if cpu and largest_cpu:
        # Idle CPU is no waste where pods need less than half of what there is.
        scarcity = min(1, 2 * cpu_per_gpu / cpu_for_each_gpu) ** 2
        idle_step = _IDLE_CPU * scarcity * cpu_step / cpu_per_gpu
        endgame = yield from _endgame(demand, cpu_step, idle_step)
    else:
        unusable[:] = 0
    cpu_per_ram = cpu / ram if ram else 0
    return Stranding(cpu_step, cpu_per_ram, ratio_step, unusable, endgame.ravel(), has_lone_gpus)


def _endgame(demand: Demand, cpu_step: float, idle_step: float) -> Generator[None, None, Floats]:
    """Returns a soft minimum over the orders in which pods of the mix could fill the node."""
    # Pods that share a GPU come as one move, which takes that GPU.
    each = demand.taken / np.maximum(demand.gpus, 1)
    sharing = np.where(each > 0, np.floor(1 / np.maximum(each, 0.01) + 1e-9), 1)
    steps = np.ceil(demand.cpu * np.minimum(sharing, _MOST_SHARING) / cpu_step).clip(
        1, CPU_STEPS + 1
    )
    codes = np.minimum(demand.gpus, MOST_GPUS + 1) * (CPU_STEPS + 2) + steps.astype(np.intp)
    moves, move_of = np.unique(codes, return_inverse=True)
    chances = np.bincount(move_of, demand.pods / sharing) / (demand.pods / sharing).sum()
    gpus, cpu = np.divmod(moves, CPU_STEPS + 2)

    free, spare = np.arange(MOST_GPUS + 1), np.arange(CPU_STEPS + 1)[:, None]
    possible = (free[:, None] >= gpus) * chances
    stop = _STOP * np.exp(-np.minimum((free + idle_step * spare) / _TEMPERATURE, 600))
    total = np.einsum("sm,fm->sf", (cpu <= spare).astype(float), possible) + _STOP
    # By spare CPU and free GPUs. A move that needs too much CPU lands in the zeros before it.
    padded = np.zeros((2 * (CPU_STEPS + 1), len(free)))
    promise = padded[CPU_STEPS + 1 :]
    # No move is shorter than this, so that many rows depend only on earlier ones.
    block = min(int(cpu.min()), _MOST_ROWS)
    after = (spare[:block, None] + CPU_STEPS + 1 - cpu) * len(free)
    after = after + (free[:, None] - gpus).clip(0)
    for number, first in enumerate(range(0, CPU_STEPS + 1, block), 1):
        rows = slice(first, first + block)
        onward = np.vecdot(padded[first:].take(after[: CPU_STEPS + 1 - first]), possible)
        promise[rows] = (onward + stop[rows]) / total[rows]
        if number % _BLOCKS_BETWEEN_PAUSES == 0:
            yield
    by_gpus = np.vstack([promise.T, promise.T[-1:]])
    waste: Floats = -_TEMPERATURE * _ENDGAME_WEIGHT * np.log(by_gpus)
    return waste
