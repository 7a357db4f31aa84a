"""Simulated GPUs with dynamic MIG."""

from gpuslice.model.fleet import GpuGroup, simulated_gpus
from gpuslice.model.inventory import Inventory

H100_MIB = 81920


def h100s(count=1, **fields):
    group = GpuGroup("nvidia", "NVIDIA H100", H100_MIB, count, isolation="dynamic-mig")
    return Inventory(cards=simulated_gpus([group]), **fields)


def profile_of(gpu):
    return gpu.partition("/")[2].partition("@")[0]
