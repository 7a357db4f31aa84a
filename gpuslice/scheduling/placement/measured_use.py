"""What measured use and limits add to any policy. Neither decides whether a share fits."""

import numpy as np

from gpuslice.objects.resources import Footprint
from gpuslice.scheduling.placement.fit import Fit
from gpuslice.scheduling.placement.policies import Policy, Ranking
from gpuslice.scheduling.state.table import Floats, GpuArrays

# Any shortage outweighs opening another GPU. Both together are less than a level of topology.
_SHORT, _SHORTAGE = 5, 4
# On one node the shortage alone decides, and the policy breaks its ties.
_FIRST = 1e9
# It only breaks a policy's ties.
_DISPLACING = 1e-12


class RoomToBurst:
    """Prefers the GPUs on which a container could reach its limit."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.keeps_pod_together = policy.keeps_pod_together

    def rank(self, gpus: GpuArrays, fit: Fit, footprint: Footprint) -> Ranking:
        ranking = self._policy.rank(gpus, fit, footprint)
        if not (limit := fit.container.memory_limit):
            return ranking
        limits = [min(limit.on(kind.size), kind.size) for kind in gpus.table.kinds]
        wanted, (*_, headroom) = np.array(limits).take(gpus.kind), gpus.unused
        shortage = np.where(wanted > fit.memory, np.maximum(1 - headroom / wanted, 0), 0)
        least = np.minimum.reduceat(np.where(fit.on_gpu, shortage, 1), gpus.starts)
        is_short = gpus.count_by_node(fit.on_gpu & (shortage == 0)) < fit.container.gpus
        return _with(ranking, gpus, _SHORT * is_short + _SHORTAGE * least, _FIRST * shortage)


class AroundSparePods:
    """Of equally good GPUs, prefers one from which no spare pod would have to go."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.keeps_pod_together = policy.keeps_pod_together

    def rank(self, gpus: GpuArrays, fit: Fit, footprint: Footprint) -> Ranking:
        memory, slots, _ = gpus.unused
        is_tight = (memory < fit.memory) | (slots < fit.slots)
        displaces = fit.on_gpu & (slots < gpus.free_slots) & is_tight
        by_node = gpus.count_by_node(displaces) / np.maximum(gpus.count_by_node(fit.on_gpu), 1)
        ranking = self._policy.rank(gpus, fit, footprint)
        return _with(ranking, gpus, _DISPLACING * by_node, _DISPLACING * displaces)


def _with(ranking: Ranking, gpus: GpuArrays, by_node: Floats, by_gpu: Floats) -> Ranking:
    def of_gpus(index: int) -> list[float]:
        costs: list[float] = (by_gpu[gpus.of_node(index)] + ranking.gpus(index)).tolist()
        return costs

    return Ranking(ranking.nodes + by_node, of_gpus)
