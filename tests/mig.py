"""Simulated GPUs with dynamic MIG."""

from gpuslice.gpus.inventory import Inventory
from gpuslice.simulation.fleet import GpuGroup, simulated_gpus

H100_MIB = 81920
# The sizes of its 7g.80gb, and of its 3g.40gb and 4g.40gb.
WHOLE_MIB, HALF_MIB = 80896, 40448


def h100s(count=1, **fields):
    group = GpuGroup("nvidia", "NVIDIA H100", H100_MIB, count, isolation="dynamic-mig")
    return Inventory(gpus=simulated_gpus([group]), **fields)


def profile_of(gpu):
    return gpu.partition("/")[2].partition("@")[0]
