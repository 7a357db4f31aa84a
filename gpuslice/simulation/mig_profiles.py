"""The MIG profiles of a simulated A100 or H100. A real GPU's are read from its driver."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.mig import placement_id

_COMPUTE_SLICES, _MEMORY_SLICES = 7, 8
# Compute slices, memory slices and starts.
_PROFILES = (
    (1, 1, (6, 5, 4, 3, 2, 1, 0)),
    (1, 2, (6, 4, 2, 0)),
    (2, 2, (4, 2, 0)),
    (3, 4, (4, 0)),
    (4, 4, (0,)),
    (7, 8, (0,)),
)
# By memory slices, how much smaller than its name an instance of an H100 is.
_RESERVED_MIB = {1: 256, 2: 384, 4: 512, 8: 1024}
_LEAST_MIB = 8192


def simulated_placements(gpu: Gpu) -> Iterator[Gpu]:
    """Raises ValueError if that GPU has no such profiles."""
    if gpu.vendor != "nvidia" or not re.search(r"(?<![a-z0-9])[ah]100(?![0-9])", gpu.model.lower()):
        raise ValueError(
            f"isolation dynamic-mig needs an NVIDIA A100 or H100, "
            f"but the vendor is {gpu.vendor} and the model is {gpu.model[:80]!r}"
        )
    if gpu.memory_mib < _LEAST_MIB:
        raise ValueError(
            f"memoryMiB is {gpu.memory_mib}; with dynamic-mig, write that of the whole GPU, "
            "such as 81920"
        )
    # nvidia-smi shows a little less than the size on the box.
    nominal_mib = -(-gpu.memory_mib // 1024) * 1024
    for compute, width, starts in _PROFILES:
        memory = nominal_mib * width // _MEMORY_SLICES
        profile = f"{compute}g.{-(-memory // 1024)}gb"
        for start in starts:
            yield replace(
                gpu,
                id=placement_id(gpu.id, profile, start, width),
                parent=gpu.id,
                model=f"{gpu.model} MIG {profile}",
                memory_mib=memory - _RESERVED_MIB[width],
                max_containers=1,
                isolation="mig",
                compute_percent=100 * compute // _COMPUTE_SLICES,
            )
