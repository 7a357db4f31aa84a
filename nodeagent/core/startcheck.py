"""The last look at an allocation, before a container gets its cards."""

import contextlib
from collections.abc import Iterable, Sequence

from gpuslice.model import names
from gpuslice.model.allocation import (
    IDLE,
    Allocation,
    Grant,
    UnreadableAllocation,
    peak_loads,
    read_allocation,
)
from gpuslice.model.hami_records import read_hami_allocation
from gpuslice.model.inventory import Card
from gpuslice.model.pod import Pod
from gpuslice.model.units import ALL_CORES


class Refusal(Exception):
    """The container may not start now. The text reaches the pod's events."""


def grants_of(pod: Pod, container: str, cards: Sequence[Card]) -> list[Grant]:
    grants = _allocation(pod).containers.get(container)
    if not grants:
        raise Refusal(f"{names.ALLOCATION} has no share for container {container}")
    for grant in grants:
        if all(card.id != grant.gpu for card in cards):
            raise Refusal(f"GPU {grant.gpu} is not one of this node's cards")
    return grants


def has_started(pod: Pod, created: Iterable[str]) -> bool:
    """Whether one of the created containers has had a card."""
    with contextlib.suppress(Refusal):
        return not _held(pod).containers.keys().isdisjoint(created)
    return False


def check_room(pod: Pod, started: Iterable[Pod], cards: Sequence[Card]) -> None:
    """Only pods that have started count, so a forged one cannot keep an honest one out."""
    totals = peak_loads(_allocation(pod), pod.phases())
    for neighbour in started:
        for gpu, load in peak_loads(_held(neighbour), neighbour.phases()).items():
            if gpu in totals:
                totals[gpu] += load
    for card in cards:
        total = totals.get(card.id, IDLE)
        if total.memory_mib > card.memory_mib:
            excess = f"{total.memory_mib} of {card.memory_mib} MiB"
        elif total.cores > ALL_CORES:
            excess = f"{total.cores}% of its cores"
        elif total.containers > (most := 1 if total.exclusive else card.max_containers):
            excess = f"{total.containers} containers, where it takes {most}"
        else:
            continue
        raise Refusal(f"GPU {card.id} would be overbooked: {excess}")


def _held(pod: Pod) -> Allocation:
    """HAMi's record counts against others, but gets nobody a card from us."""
    if names.ALLOCATION not in pod.metadata.annotations:
        with contextlib.suppress(UnreadableAllocation):
            if allocation := read_hami_allocation(pod):
                return allocation
    return _allocation(pod)


def _allocation(pod: Pod) -> Allocation:
    try:
        allocation = read_allocation(pod)
    except UnreadableAllocation as cause:
        raise Refusal(f"the allocation of pod {pod.full_name} cannot be read: {cause}") from None
    if not allocation:
        raise Refusal(
            f"the pod has no {names.ALLOCATION}: it was not placed through the gpuslice extender"
        )
    return allocation
