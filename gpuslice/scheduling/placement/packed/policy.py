"""Prices each way to place a container, in GPUs, from the latest cost tables."""

import copy
from collections.abc import Iterator

import numpy as np

from gpuslice.objects.resources import Footprint
from gpuslice.scheduling.placement.fit import Fit
from gpuslice.scheduling.placement.packed.cost_tables import CostTableBuilder, Supply
from gpuslice.scheduling.placement.packed.demand import History
from gpuslice.scheduling.placement.packed.spare import fullest_first, has_room_to_spare
from gpuslice.scheduling.placement.packed.valuation import Valuer
from gpuslice.scheduling.placement.policies import Binpack, Ranking
from gpuslice.scheduling.state.table import UNTOUCHED, Floats, GpuArrays

# The weight of breaking a well-connected set, where the worth that is taken has weight 1.
_BREAKING_A_SET = 0.05
# This breaks ties, for a GPU that is in use.
_OPENING = 0.002

_MOST_PODS_BETWEEN_REFRESHES = 256
# The price where there is no such GPU. Not infinite, since it may be taken 0 times.
_NEVER = 1e6
# Judging one node of each group pays only if that leaves out this part of the nodes.
_ENOUGH_ALIKE = 0.75


class Packed:
    keeps_pod_together = True

    def __init__(self) -> None:
        self.history = History()
        self._builder = CostTableBuilder()
        self._valuer: Valuer | None = None
        self._next_refresh = 0
        # Tables that nobody has read since they were made are not made again.
        self._is_read = False

    def is_due(self, kinds: int) -> bool:
        """`kinds` is the number of kinds of GPU that the ledger knows."""
        known = len(self._valuer.tables.offsets) if self._valuer else 0
        is_old = self._is_read and self.history.pods_seen >= self._next_refresh
        return kinds > 0 and (kinds != known or is_old)

    def refresh(self, gpus: GpuArrays) -> Iterator[None]:
        """Run it to its end. Until then the earlier tables serve."""
        supply, seen = Supply(gpus), self.history.pods_seen
        if len(supply.kind):
            # The fewer pods or GPUs there are, the more each new pod changes.
            pause = min(seen // 2, len(supply.kind) // 8, _MOST_PODS_BETWEEN_REFRESHES)
            self._next_refresh, self._is_read = seen + max(pause, 1), False
            self._valuer = Valuer((yield from self._builder.build(self.history.shapes(), supply)))

    def rank(self, gpus: GpuArrays, fit: Fit, footprint: Footprint) -> Ranking:
        self._is_read = True
        if not (valuer := self._valuer):
            return Binpack().rank(gpus, fit, footprint)
        table, selector = gpus.table, fit.container.selector
        are_alike = len(table.equivalent) < (1 - _ENOUGH_ALIKE) * len(table.names)
        if gpus.is_whole and are_alike and not (selector.ids or selector.excluded_ids):
            rows, sample_of = table.equivalent.samples()
            samples, sources = table.copy_of(rows)
            part = copy.copy(fit)
            part.on_gpu, part.on_node = fit.on_gpu.take(sources), fit.on_node.take(rows)
            if (part.on_node.take(sample_of) == fit.on_node).all():
                costs, by_gpu = _rank(valuer, samples, part, footprint)
                return Ranking(costs.take(sample_of), lambda index: by_gpu(sample_of[index]))
        return _rank(valuer, gpus, fit, footprint)

    def rank_without_gpu(self, gpus: GpuArrays, footprint: Footprint) -> Floats:
        """Returns by node what a pod with no GPU would take from the GPUs there."""
        self._is_read = True
        if not self._valuer:
            return gpus.untouched.astype(float)
        return self._valuer.of(gpus).harm(gpus, footprint, 0, 0)


def _rank(valuer: Valuer, arrays: GpuArrays, fit: Fit, footprint: Footprint) -> Ranking:
    """Weighs two ways on each node: as many GPUs in use as can be, or only fresh ones."""
    gpus, valued = fit.container.gpus, valuer.of(arrays)
    prices = valuer.prices(fit, arrays, valued)
    # For each node, its GPUs in use in the first column and its fresh ones in the second.
    lowest = np.full(2 * len(arrays.starts), _NEVER)
    np.minimum.at(lowest, valued.cells, prices)
    least = lowest.reshape(-1, 2).T
    if gpus == 1:
        in_use, fresh = least < _NEVER
    else:
        fresh = arrays.count_by_node(fit.on_gpu & valued.is_fresh)
        in_use = arrays.count_by_node(fit.on_gpu) - fresh
    opened = np.full(least.shape, gpus)
    opened[0] -= np.minimum(in_use, gpus)
    price = opened * least[1]
    price[0] += (gpus - opened[0]) * least[0]
    costs = valued.harm(arrays, footprint, price / valued.dearness, opened)
    costs += price
    costs += _OPENING * opened
    np.putmask(costs[1], fresh < gpus, np.inf)
    if arrays.table.has_topology and gpus == 1:
        loose = arrays.count_by_node(fit.on_gpu & valued.is_fresh & (arrays.intact == 0))
        costs += _BREAKING_A_SET * opened * (loose == 0)
    best = np.minimum(costs[0], costs[1])
    if has_room_to_spare(arrays.table):
        # Pods that can use nothing else ask for more than its part of the untouched GPUs.
        is_scarce = (valuer.tables.pressure > 1).take(arrays.kind, mode="clip")
        return fullest_first(arrays, fit, best, prices, is_scarce)

    def by_gpu(index: int) -> list[float]:
        span = arrays.of_node(index)
        is_other_way = (arrays.fragment[span] == UNTOUCHED) != (costs[1, index] < costs[0, index])
        return (prices[span] + _NEVER * is_other_way).tolist()  # type: ignore[no-any-return]

    return Ranking(best, by_gpu)
