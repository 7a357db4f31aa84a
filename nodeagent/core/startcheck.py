"""The last look at an allocation, before a container gets its GPUs."""

import itertools
from collections.abc import Iterable, Sequence

import msgspec

from gpuslice.allocations.records import (
    counted_record,
    held_on,
)
from gpuslice.gpus.allocation import (
    IDLE,
    Allocation,
    Grant,
    Load,
    UnreadableAllocation,
    pod_loads,
    read_allocation,
)
from gpuslice.gpus.fit import capacity, excess, taken_by
from gpuslice.gpus.inventory import Gpu
from gpuslice.gpus.mig import extent_of, is_placement
from gpuslice.objects import names
from gpuslice.objects.pod import Pod


class Refusal(Exception):
    """The container may not start now. The text reaches the pod's events."""


def grants_of(pod: Pod, container: str, gpus: Sequence[Gpu]) -> list[Grant]:
    grants = _allocation(pod).containers.get(container)
    if not grants:
        raise Refusal(f"{names.ALLOCATION} has no share for container {container}")
    for grant in grants:
        if all(gpu.id != grant.gpu for gpu in gpus):
            raise Refusal(f"GPU {grant.gpu} is not one of this node's GPUs")
    return grants


def has_started(pod: Pod, created: Iterable[str]) -> bool:
    """Tells whether one of the created containers has had a GPU."""
    try:
        record = counted_record(pod)
        holders = list(record.allocation.containers) if record else []
    except UnreadableAllocation:
        holders = [container.name for container in pod.all_containers if container.has_slot]
    return not set(holders).isdisjoint(created)


def check_room(pod: Pod, started: Iterable[Pod], gpus: Sequence[Gpu]) -> None:
    """Only pods that have started count, so a forged one cannot keep an honest one out."""
    totals = pod_loads(_allocation(pod), pod)
    placements = list(filter(is_placement, totals))
    _check_overlaps(placements, placements)
    for neighbour in started:
        held = _held(neighbour, gpus)
        _check_overlaps(placements, held)
        for gpu, load in held.items():
            if gpu in totals:
                totals[gpu] += load
    for offered in gpus:
        total = totals.get(offered.id, IDLE)
        # An unmanaged process that came after the allocation must not fail the pod.
        over = excess(
            taken_by(total, offered), capacity(msgspec.structs.replace(offered, outside_mib=0))
        )
        if over.memory_mib:
            what = f"{total.memory_mib} of {offered.memory_mib} MiB"
        elif over.cores:
            what = f"{total.cores}% of its cores"
        elif over.seats:
            most = 1 if total.exclusive else offered.max_containers
            what = f"{total.containers} containers, where it takes {most}"
        else:
            continue
        raise Refusal(f"GPU {offered.id} would be overbooked: {what}")


def _check_overlaps(placements: Iterable[str], others: Iterable[str]) -> None:
    for own, other in itertools.product(placements, others):
        if own != other and extent_of(own).overlaps(extent_of(other)):
            raise Refusal(f"GPU {own} would be overbooked: it overlaps {other}")


def _held(pod: Pod, gpus: Sequence[Gpu]) -> dict[str, Load]:
    try:
        return held_on(pod, gpus)
    except UnreadableAllocation as cause:
        raise _unreadable(pod, str(cause)) from None


def _allocation(pod: Pod) -> Allocation:
    """HAMi's record counts against others, but gets nobody a GPU from us."""
    try:
        allocation = read_allocation(pod)
    except UnreadableAllocation as cause:
        raise _unreadable(pod, str(cause)) from None
    if not allocation:
        raise Refusal(
            f"the pod has no {names.ALLOCATION}: it was not placed through the gpuslice extender"
        )
    return allocation


def _unreadable(pod: Pod, cause: str) -> Refusal:
    return Refusal(f"the allocation of pod {pod.full_name} cannot be read: {cause}")
