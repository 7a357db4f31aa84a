"""While there is room to spare, GPUs that are in use are filled before another is opened.

Keeping a gap for a pod that may come pays only once the cluster fills up. Until then it would
just keep more GPUs from being idle.
"""

import numpy as np

from gpuslice.scheduling.placement.fit import Fit
from gpuslice.scheduling.placement.policies import Ranking, by_best_gpu, loads
from gpuslice.scheduling.state.table import UNTOUCHED, Bools, Floats, GpuArrays, Table

# With more GPUs in use than this, pods come often enough to fill the gaps that are kept for them.
_FEW_IN_USE = 128
_SPARE_PART = 0.25

# Each outweighs all that follow it, and together they are less than a level of topology.
_SCARCE = 4
_OPENING = 2
_NODE_LOAD = 1e-4


def has_room_to_spare(table: Table) -> bool:
    is_little_used = table.gpus - table.untouched < _FEW_IN_USE
    return is_little_used and table.untouched >= _SPARE_PART * table.gpus


def fullest_first(
    gpus: GpuArrays, fit: Fit, node_costs: Floats, prices: Floats, is_scarce: Bools
) -> Ranking:
    """GPUs in use go as under binpack, then fresh ones by those costs. Scarce ones come last.

    prices and is_scarce are by GPU.
    """
    is_fresh, load = gpus.fragment == UNTOUCHED, loads(gpus)
    node_load = np.add.reduceat(load, gpus.starts) / gpus.counts
    in_use = -load - _NODE_LOAD * node_load.take(gpus.node)
    last = _SCARCE * is_scarce
    costs = last + np.where(is_fresh, _opening(node_costs).take(gpus.node), in_use)

    def by_gpu(index: int) -> list[float]:
        span = gpus.of_node(index)
        own = last[span] + np.where(is_fresh[span], _opening(prices[span]), in_use[span])
        return own.tolist()  # type: ignore[no-any-return]

    return Ranking(by_best_gpu(gpus, fit, costs).nodes, by_gpu)


def _opening(costs: Floats) -> Floats:
    """Returns costs in the same order, but less than 1 away from the cost of opening."""
    bounded: Floats = _OPENING + np.arctan(costs) / 2
    return bounded
