"""The RAM that a share on a GPU with unified memory takes beyond its pod's memory request."""

from collections.abc import Mapping, Sequence

from gpuslice.gpus.allocation import Load
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.request import Request
from gpuslice.gpus.sizing import GpuKind, amounts_on_kind
from gpuslice.objects.resources import Footprint

TOO_LITTLE_RAM = "the GPU's memory is the node's RAM, and too little of that is free"


def ram_held_by(loads: Mapping[str, Load], gpus: Sequence[Gpu], footprint: Footprint) -> int:
    """Returns the MiB to hold for a pod that has those loads."""
    own = [(loads[gpu.id].memory_mib, gpu) for gpu in gpus if gpu.unified and gpu.id in loads]
    is_whole = all(memory >= gpu.memory_mib for memory, gpu in own)
    return _beyond_request(sum(memory for memory, _ in own), footprint, is_whole=is_whole)


def ram_to_hold(request: Request, kind: GpuKind, footprint: Footprint) -> int:
    """Returns the MiB to hold for a pod if all of its GPUs are of that kind."""
    if not kind.is_unified:
        return 0
    memory = {each: amounts_on_kind(each, kind)[0] for each in request.containers}
    by_name = {each.name: memory[each] * each.gpus for each in request.containers}
    peak = max(sum(by_name[name] for name in phase) for phase in request.phases)
    return _beyond_request(peak, footprint, is_whole=min(memory.values()) >= kind.size)


def _beyond_request(share_mib: int, footprint: Footprint, *, is_whole: bool) -> int:
    # A request as large as the share is taken to include it. And a whole GPU may be all the RAM
    # that the node can spare, so that no request would fit beside it.
    if is_whole or footprint.ram_mib >= share_mib:
        return max(share_mib - footprint.ram_mib, 0)
    return share_mib
