"""Counts load and allocation by memory, in thousandths of the fleet's mean GPU."""

from collections import Counter
from collections.abc import Sequence

from gpuslice.gpus.request import Selector
from gpuslice.runtime.errors import Failure
from gpuslice.simulation.trace import TraceNode, TracePod


class GpuSizes:
    def __init__(self, nodes: Sequence[TraceNode], pods: Sequence[TracePod]) -> None:
        """At least one node has a GPU."""
        nodes = [node for node in nodes if node.gpu]
        unsized = [node.sn for node in nodes if not node.gpu_memory_mib]
        if unsized and (len(unsized) < len(nodes) or any(pod.gpu_memory_mib for pod in pods)):
            raise Failure(f"node {unsized[0]} needs a gpu_memory_mib, since other rows have one")
        self._by_node = {node.sn: node.gpu_mib for node in nodes}
        self._gpus = Counter[tuple[str, int]]()
        for node in nodes:
            self._gpus[node.model, node.gpu_mib] += node.gpu
        self._mean = _mean_size(self._gpus)
        self._means: dict[str, float] = {}

    def asked(self, pod: TracePod) -> float:
        """A part of a GPU is taken to be of the mean GPU among the pod's models."""
        if pod.gpu_memory_mib:
            return pod.num_gpu * pod.gpu_memory_mib * 1000 / self._mean
        if pod.gpu_spec not in self._means:
            allows = Selector(models=tuple(map(str.casefold, pod.models))).allows_model
            suitable = Counter({k: n for k, n in self._gpus.items() if allows("nvidia", k[0])})
            self._means[pod.gpu_spec] = _mean_size(suitable or self._gpus)
        return pod.milli * self._means[pod.gpu_spec] / self._mean

    def allocated(self, pod: TracePod, node: str) -> float:
        if not node or not pod.num_gpu:
            return 0
        return pod.num_gpu * pod.gpu_memory.on(self._by_node[node]) * 1000 / self._mean


def _mean_size(gpus: Counter[tuple[str, int]]) -> float:
    return sum(size * count for (_, size), count in gpus.items()) / gpus.total()
