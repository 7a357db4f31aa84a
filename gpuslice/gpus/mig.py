"""Dynamic MIG. Each placement, which is a profile at a start, is offered as a GPU of its own.

The placements of one GPU overlap, so an allocation on one of them takes the others that it
overlaps. Its id states the memory slices, so that this holds even while it is not listed.
"""

import functools
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from gpuslice.gpus.allocation import Load
from gpuslice.gpus.inventory import Gpu
from gpuslice.objects.units import ALL_CORES

G = TypeVar("G", bound=Gpu)

_ID = re.compile(r"(.+)/[^/@]+@([0-9]{1,2})-([0-9]{1,2})")
_ALL_SLICES = -1


class Extent(NamedTuple):
    """A part of a physical GPU."""

    gpu: str
    # A bit for each memory slice.
    slices: int

    @classmethod
    def at(cls, gpu: str, start: int, width: int) -> "Extent":
        return cls(gpu, ((1 << max(width, 0)) - 1) << start)

    def overlaps(self, other: "Extent") -> bool:
        return bool(self.slices & other.slices) and self.gpu == other.gpu


def placement_id(parent: str, profile: str, start: int, width: int) -> str:
    return f"{parent}/{profile}@{start}-{start + width - 1}"


@functools.lru_cache(1 << 16)
def extent_of(gpu: str) -> Extent:
    """Any id but a placement's means all of that GPU."""
    if not (found := _ID.fullmatch(gpu)):
        return Extent(gpu, _ALL_SLICES)
    return Extent.at(found[1], int(found[2]), int(found[3]) - int(found[2]) + 1)


def is_placement(gpu: str) -> bool:
    return "@" in gpu and extent_of(gpu).slices != _ALL_SLICES


def has_placements(gpus: Iterable[Gpu]) -> bool:
    return any(gpu.parent for gpu in gpus)


def overlapping(gpu: str, gpus: Sequence[Gpu]) -> list[int]:
    """Returns the indexes of the other placements that cannot exist beside it."""
    own = extent_of(gpu)
    return [
        n
        for n, other in enumerate(gpus)
        if other.parent == own.gpu and other.id != gpu and extent_of(other.id).slices & own.slices
    ]


def with_overlaps(loads: Mapping[str, Load], gpus: Sequence[Gpu]) -> Mapping[str, Load]:
    """Each load also takes all of every placement that it overlaps. Never charge a quota this."""
    if not has_placements(gpus):
        return loads
    totals = dict(loads)
    for gpu in loads:
        for other in map(gpus.__getitem__, overlapping(gpu, gpus)):
            whole = Load(other.memory_mib, ALL_CORES, 1, exclusive=True)
            totals[other.id] = totals[other.id] + whole if other.id in totals else whole
    return totals


def losses(gpus: Sequence[Gpu], is_free: Sequence[bool]) -> list[int]:
    """Returns by GPU the compute of all the free placements that taking it would rule out."""
    free: dict[str, list[tuple[int, int]]] = {}
    for gpu, has_room in zip(gpus, is_free, strict=True):
        if gpu.parent and has_room:
            free.setdefault(gpu.parent, []).append((extent_of(gpu.id).slices, gpu.compute_percent))

    def loss(gpu: Gpu) -> int:
        own = extent_of(gpu.id).slices
        return sum(compute for slices, compute in free.get(gpu.parent, ()) if slices & own)

    return [loss(gpu) if has_room else 0 for gpu, has_room in zip(gpus, is_free, strict=True)]


def layout(gpus: Sequence[G], allocated: Container[str], *, finest: bool = False) -> Sequence[G]:
    """Returns the GPUs to show and add up, chosen so that no memory counts twice.

    Of the placements, it keeps the allocated ones and the largest that fit in between.
    finest: the smallest instead.
    """
    if not has_placements(gpus):
        return gpus
    kept = {gpu.id for gpu in gpus if not gpu.parent or gpu.id in allocated}
    taken = [extent_of(gpu) for gpu in kept]
    free = (gpu for gpu in gpus if gpu.parent and gpu.outside_mib < gpu.memory_mib)
    for gpu in sorted(free, key=lambda g: (g.memory_mib, g.compute_percent), reverse=not finest):
        if not any(map(extent_of(gpu.id).overlaps, taken)):
            kept.add(gpu.id)
            taken.append(extent_of(gpu.id))
    parents = list(dict.fromkeys(["", *(gpu.parent for gpu in gpus)]))
    return sorted(
        (gpu for gpu in gpus if gpu.id in kept),
        key=lambda gpu: (parents.index(gpu.parent), extent_of(gpu.id).slices),
    )
