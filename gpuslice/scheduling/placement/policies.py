"""Which of the nodes and GPUs that fit is best."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from gpuslice.objects.resources import Footprint
from gpuslice.objects.units import ALL_CORES, MAX_MEMORY_MIB
from gpuslice.scheduling.placement.fit import Fit
from gpuslice.scheduling.state.table import Floats, GpuArrays

# Each of these only breaks the ties of the term before it.
_INTACT_WEIGHT = 1e-3
_NODE_WEIGHT = 1e-4
_NODE_SIZE_WEIGHT = 1e-10
_GPU_SIZE_WEIGHT = _NODE_SIZE_WEIGHT / MAX_MEMORY_MIB


class Ranking(NamedTuple):
    """The lowest cost wins. Where the container does not fit, a cost means nothing."""

    nodes: Floats
    # Those of the GPUs of the node with that index.
    gpus: Callable[[int], list[float]]


class Policy(Protocol):
    # Whether the containers of one pod go on the same GPU when they can.
    keeps_pod_together: bool

    def rank(self, gpus: GpuArrays, fit: Fit, footprint: Footprint) -> Ranking: ...


class Steering(Protocol):
    def rank_without_gpu(self, gpus: GpuArrays, footprint: Footprint) -> Floats: ...


def loads(gpus: GpuArrays, span: slice = slice(None)) -> Floats:
    memory, cores = gpus.free_memory[span] / gpus.size[span], gpus.free_cores[span] / ALL_CORES
    load: Floats = 1 - (memory + cores) / 2
    return load


def by_best_gpu(gpus: GpuArrays, fit: Fit, costs: Floats) -> Ranking:
    best = np.minimum.reduceat(np.where(fit.on_gpu, costs, np.inf), gpus.starts)
    return Ranking(best, lambda index: costs[gpus.of_node(index)].tolist())


def _fullness(gpus: GpuArrays) -> Floats:
    load = loads(gpus)
    node_load = np.add.reduceat(load, gpus.starts) / gpus.counts
    node_cost = _NODE_WEIGHT * node_load - _NODE_SIZE_WEIGHT * gpus.counts
    costs: Floats = load + np.repeat(node_cost, gpus.counts) - _GPU_SIZE_WEIGHT * gpus.size
    return costs


class Spread:
    """The emptiest GPU; then the emptiest node, the node with most GPUs, the largest GPU."""

    keeps_pod_together = False

    def rank(self, gpus: GpuArrays, fit: Fit, footprint: Footprint) -> Ranking:
        return by_best_gpu(gpus, fit, _fullness(gpus))


class ByNode:
    """HAMi's two levels: the fullest or the emptiest node, and on it another policy's GPUs."""

    def __init__(self, node_policy: str, gpu_policy: Policy) -> None:
        self._sign = 1 if node_policy == "spread" else -1
        self._gpu_policy = gpu_policy
        self.keeps_pod_together = gpu_policy.keeps_pod_together

    def rank(self, gpus: GpuArrays, fit: Fit, footprint: Footprint) -> Ranking:
        node_load = np.add.reduceat(loads(gpus), gpus.starts) / gpus.counts
        return self._gpu_policy.rank(gpus, fit, footprint)._replace(nodes=self._sign * node_load)


class Binpack:
    """The reverse, which keeps large GPUs and large nodes whole for pods that need them."""

    keeps_pod_together = True

    def rank(self, gpus: GpuArrays, fit: Fit, footprint: Footprint) -> Ranking:
        breaking = _INTACT_WEIGHT * gpus.intact if fit.container.gpus == 1 else 0
        return by_best_gpu(gpus, fit, breaking - _fullness(gpus))


class FillsDomains:
    """Fills the racks that are in use, which leaves whole ones to gangs."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.keeps_pod_together = policy.keeps_pod_together
        # It only breaks ties, and binpack tells empty nodes apart by far smaller costs.
        self._weight = _GPU_SIZE_WEIGHT if isinstance(policy, Binpack) else _NODE_SIZE_WEIGHT

    def rank(self, gpus: GpuArrays, fit: Fit, footprint: Footprint) -> Ranking:
        ranking, free = self._policy.rank(gpus, fit, footprint), gpus.table.untouched_by_domain()
        # A node that is in no domain spoils none.
        free[0] = 0
        costs = free * (self._weight / max(free.max(), 1))
        return ranking._replace(nodes=ranking.nodes + costs.take(gpus.domain))
