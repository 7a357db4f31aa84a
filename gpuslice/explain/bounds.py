"""The largest request that a namespace's quotas and LimitRanges allow on a GPU."""

from typing import NamedTuple

from gpuslice.allocations.overview import GpuView, NodeView
from gpuslice.requests.limit_ranges import NO_RANGES, Ranges
from gpuslice.teams.quota import UNLIMITED, Allowance


class Bounds(NamedTuple):
    """What one namespace allows."""

    allowance: Allowance = UNLIMITED
    ranges: Ranges = NO_RANGES

    def largest_on(self, node: NodeView, gpu: GpuView) -> tuple[int, int]:
        memory, cores = node.largest_on(gpu, self.allowance)
        if not self.ranges or node.mode != "shares":
            return memory, cores
        return self.ranges.largest(gpu.vendor, gpu.memory_mib, memory, cores)


NO_BOUNDS = Bounds()
