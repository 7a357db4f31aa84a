"""The one rule for whether something fits on a GPU.

gpuslice.scheduling.placement.fit applies it to arrays, and a test keeps the two in agreement.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpuslice.gpus.allocation import Load
from gpuslice.gpus.inventory import Gpu, Mode
from gpuslice.gpus.mig import with_overlaps
from gpuslice.gpus.request import ContainerRequest
from gpuslice.gpus.sizing import GpuKind, amounts_on_kind
from gpuslice.objects.units import ALL_CORES, MAX_MEMORY_MIB, Memory


class Room(NamedTuple):
    """An amount of one GPU: what is free on it, or what something takes of it."""

    memory_mib: int
    cores: int
    # Slots for containers. An exclusive container takes them all.
    seats: int


# Searches add and subtract plain tuples, which is several times quicker.
Amounts = tuple[int, int, int]


def fits(need: Amounts, free: Amounts) -> bool:
    return need[0] <= free[0] and need[1] <= free[1] and need[2] <= free[2]


def plus(room: Amounts, others: Iterable[Amounts], times: int = 1) -> Room:
    memory, cores, slots = room
    for other in others:
        memory, cores = memory + times * other[0], cores + times * other[1]
        slots += times * other[2]
    return Room(memory, cores, slots)


def excess(these: Amounts, those: Amounts) -> Room:
    """Returns by how much each amount exceeds the other, or 0."""
    return Room(
        max(these[0] - those[0], 0), max(these[1] - those[1], 0), max(these[2] - those[2], 0)
    )


def capacity(gpu: Gpu) -> Room:
    """Returns what can be allocated in all. Memory that unmanaged processes hold cannot."""
    return Room(gpu.memory_mib - gpu.outside_mib, ALL_CORES, gpu.max_containers)


def taken_by(load: Load, gpu: Gpu) -> Room:
    others = load.containers - 1 if load.exclusive else load.containers
    return Room(load.memory_mib, load.cores, others + gpu.max_containers * load.exclusive)


def left_after(
    free: Sequence[Amounts], gpus: Sequence[Gpu], loads: Mapping[str, Load]
) -> list[Amounts]:
    """`free` has the free room on each of the GPUs."""
    loads = with_overlaps(loads, gpus)
    return [
        plus(room, [taken_by(loads[gpu.id], gpu)], -1) if gpu.id in loads else room
        for gpu, room in zip(gpus, free, strict=True)
    ]


def free_beside(load: Load, gpu: Gpu) -> Room:
    return excess(capacity(gpu), taken_by(load, gpu))


def need_of(container: ContainerRequest, gpu: Gpu) -> Room | None:
    """Returns what the container would take of the GPU. None if its selector rules that GPU out."""
    if not container.selector.allows(gpu):
        return None
    memory, cores = amounts_on_kind(container, GpuKind.of(gpu))
    return Room(memory, cores, gpu.max_containers if cores == ALL_CORES else 1)


def need_by_claim(wanted: ContainerRequest, gpu: Gpu) -> Room:
    """The same for a claim's request, as kube-scheduler allocates it from the ResourceSlice.

    It counts no slots, and all cores do not make a claim exclusive.
    """
    size, cores = max(capacity(gpu).memory_mib, 1), wanted.cores or 0
    if gpu.isolation != "mig" and gpu.max_containers > 1:
        return Room(wanted.memory.on(size), cores, 0)
    # Such a device is given whole.
    lacks_compute = cores > gpu.compute_percent
    return Room(max(wanted.memory.mib, size), ALL_CORES + lacks_compute, gpu.max_containers)


def largest_request(
    gpu: Gpu, free: Room, mode: Mode, most: tuple[int, int] = (MAX_MEMORY_MIB, ALL_CORES)
) -> tuple[int, int]:
    """Returns the most memory and cores that a request can have there and stay within `most`."""
    memory, cores = min(free.memory_mib, most[0]), min(free.cores, gpu.compute_percent, most[1])
    # A share with all cores is exclusive, so beside any other container one percent less fits.
    for fewer in (cores, min(cores, ALL_CORES - 1)) if memory > 0 else ():
        wanted = ContainerRequest("", memory=Memory(memory), cores=fewer)
        need = need_by_claim(wanted, gpu) if mode == "dra" else need_of(wanted, gpu)
        if need and fits(need, free) and fits(need, (*most, need.seats)):
            return memory, fewer
    return 0, 0
