"""The one reader of what a pod has been allocated: nothing, ours, HAMi's, or unreadable."""

from collections.abc import Sequence
from typing import assert_never

import msgspec

from gpuslice.gpus.allocation import (
    Allocation,
    Load,
    UnreadableAllocation,
    pod_loads,
    read_allocation,
)
from gpuslice.gpus.inventory import Gpu
from gpuslice.hami.allocation import (
    HamiAllocation,
    could_be_from_hami,
    estimate_from_limits,
    read_within_limits,
)
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.objects.vendors import AMD, NVIDIA


class OwnAllocation(msgspec.Struct, frozen=True):
    allocation: Allocation


class Unreadable(msgspec.Struct, frozen=True):
    cause: str
    # A tenant can spoil HAMi's record, so that pod counts with its limits. Only a Binding can
    # write ours; that pod might hold anything, and has no estimate.
    estimate: HamiAllocation | None = None


Record = OwnAllocation | HamiAllocation | Unreadable | None


def record_of(pod: Pod) -> Record:
    try:
        if allocation := read_allocation(pod):
            return OwnAllocation(allocation)
    except UnreadableAllocation as cause:
        return Unreadable(str(cause))
    if not has_hami_annotation(pod) or not could_be_from_hami(pod):
        return None
    try:
        return read_within_limits(pod)
    except UnreadableAllocation as cause:
        return Unreadable(str(cause), estimate_from_limits(pod))


def has_hami_annotation(pod: Pod) -> bool:
    annotations = pod.metadata.annotations
    return NVIDIA.record in annotations or AMD.record in annotations


def counted_record(pod: Pod) -> OwnAllocation | HamiAllocation | None:
    """Returns what the pod counts with. Raises UnreadableAllocation if it might hold anything."""
    if not isinstance(record := record_of(pod), Unreadable):
        return record
    if not record.estimate:
        raise UnreadableAllocation(record.cause)
    return record.estimate


def held_on(pod: Pod, gpus: Sequence[Gpu]) -> dict[str, Load]:
    """Returns loads by the node's own ids. Raises UnreadableAllocation if they are unknown."""
    if not (record := counted_record(pod)):
        return {}
    loads = pod_loads(record.allocation, pod)
    return record.loads_on(loads, gpus) if isinstance(record, HamiAllocation) else loads


def hami_fault_of(pod: Pod) -> str:
    """Returns why the HAMi record of a bound pod does not count as it is written, if it has one."""
    if not has_hami_annotation(pod):
        return ""
    match record := record_of(pod):
        case HamiAllocation():
            return (
                "HAMi's record counts only as far as the pod's limits allow"
                if record.is_cut
                else ""
            )
        case Unreadable(estimate=HamiAllocation()):
            return f"{record.cause}, so the pod counts with its limits"
        case OwnAllocation() | Unreadable():
            return f"HAMi's record is ignored, since the pod has {names.ALLOCATION}"
        case None:
            return "HAMi's record is ignored, since HAMi cannot have given this pod a GPU"
        case _:
            assert_never(record)
