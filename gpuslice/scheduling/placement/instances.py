"""MIG instances, which are taken whole. Whatever the policy, the smallest that fits comes first."""

import copy

import numpy as np

from gpuslice.objects.resources import Footprint
from gpuslice.scheduling.placement.fit import Fit
from gpuslice.scheduling.placement.policies import Policy, Ranking, loads
from gpuslice.scheduling.state.table import Bools, Floats, GpuArrays

# More than any policy's cost.
_APART = 1e6
# Among placements of one size, each of these only breaks the ties of the one before it.
_COMPUTE_WEIGHT = 5e-3
_LOSS_WEIGHT = 2e-5
_IDLE_WEIGHT = 2e-8


class SmallestInstance:
    """An instance beats a shared GPU if the request fills more than half of it."""

    def __init__(self, others: Policy) -> None:
        self._others = others
        self.keeps_pod_together = others.keeps_pod_together

    def rank(self, gpus: GpuArrays, fit: Fit, footprint: Footprint) -> Ranking:
        is_instance = _is_instance(gpus)
        fitting = fit.on_gpu & is_instance
        if not fitting.any():
            return self._others.rank(gpus, fit, footprint)
        # Of equal ones, that on the node with fewest idle GPUs.
        weights: Floats | float = 1e-3
        if gpus.table.has_placements:
            weights = np.where(_is_placement(gpus), _IDLE_WEIGHT, weights)
        costs = _costs(gpus, fit) + gpus.untouched[gpus.node] * weights
        best = np.minimum.reduceat(np.where(fitting, costs, np.inf), gpus.starts)

        rest = copy.copy(fit)
        rest.on_gpu = fit.on_gpu & ~is_instance
        rest.on_node = gpus.count_by_node(rest.on_gpu) >= fit.container.gpus
        shared = self._others.rank(gpus, rest, footprint) if rest.on_node.any() else None

        def of_gpus(index: int) -> list[float]:
            span = gpus.of_node(index)
            others = shared.gpus(index) if shared and rest.on_node[index] else 0
            own: list[float] = np.where(is_instance[span], costs[span], others).tolist()
            return own

        if shared:
            best = np.minimum(best, np.where(rest.on_node, shared.nodes, np.inf))
        return Ranking(best, of_gpus)

    def on_one_node(self, gpus: GpuArrays, fit: Fit, span: slice) -> list[float]:
        """Ranks GPUs for further containers, whose node is settled. Shared GPUs go by load."""
        shared = loads(gpus, span) * (-1 if self.keeps_pod_together else 1)
        is_instance = _is_instance(gpus, span)
        costs: list[float] = np.where(is_instance, _costs(gpus, fit, span), shared).tolist()
        return costs


def _is_instance(gpus: GpuArrays, span: slice = slice(None)) -> Bools:
    return np.array([kind.is_instance for kind in gpus.table.kinds]).take(gpus.kind[span])


def _is_placement(gpus: GpuArrays, span: slice = slice(None)) -> Bools:
    return np.array([kind.is_placement for kind in gpus.table.kinds]).take(gpus.kind[span])


def _costs(gpus: GpuArrays, fit: Fit, span: slice = slice(None)) -> Floats:
    is_snug = 2 * fit.container.memory.mib > gpus.size[span]
    costs: Floats = np.where(is_snug, -_APART, _APART) + gpus.size[span]
    if gpus.table.has_placements:
        compute = np.array([k.compute_percent for k in gpus.table.kinds]).take(gpus.kind[span])
        ties = compute * _COMPUTE_WEIGHT + gpus.intact[span] * _LOSS_WEIGHT
        costs += ties * _is_placement(gpus, span)
    return costs
