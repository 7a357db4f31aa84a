"""Counts how many pods could fit, which is far quicker than placing them."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from gpuslice.allocations.arrangement import largest_first
from gpuslice.objects.units import ALL_CORES
from gpuslice.scheduling.placement.fit import Fit, Limits
from gpuslice.scheduling.state.gangs import Member
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.state.table import PLENTY

# Members of further kinds are taken to fit.
_MOST_KINDS = 16


class RoomCount:
    """An upper bound, as if each kind of member had the free room to itself."""

    def __init__(
        self, ledger: Ledger, members: Iterable[Member], *, when_empty: bool = False
    ) -> None:
        kinds: dict[object, Member] = {}
        counts = Counter(
            kinds.setdefault((member.request, member.footprint, member.nodes), member)
            for member in members
        )
        counted = [member for member in counts if member.request][:_MOST_KINDS]
        self._rooms = [
            (counts.pop(member), _by_node(ledger, member, when_empty)) for member in counted
        ]
        self._uncounted = counts.total()

    def on(self, nodes: Collection[str] | None = None) -> int:
        """Returns how many of the members could fit on those nodes, or on all."""
        return self._uncounted + sum(
            min(count, sum(rooms.get(node, 0) for node in (rooms if nodes is None else nodes)))
            for count, rooms in self._rooms
        )

    def room_on(self, nodes: Collection[str]) -> int:
        """Returns how many pods like the members could fit there, however few those are."""
        return sum(rooms.get(node, 0) for _, rooms in self._rooms for node in nodes)


def _by_node(ledger: Ledger, member: Member, when_empty: bool) -> Mapping[str, int]:
    gpus = ledger.gpu_arrays(list(member.nodes or ()))
    if not member.request or not len(gpus.starts):
        return {}
    if when_empty:
        cores, plenty = np.full_like(gpus.size, ALL_CORES), np.full_like(gpus.cpu, PLENTY)
        gpus = dataclasses.replace(
            gpus,
            free_memory=gpus.size,
            free_cores=cores,
            free_slots=gpus.slots,
            free_cpu=np.where(gpus.cpu > 0, gpus.cpu, plenty),
            free_ram=plenty,
        )
    container = largest_first(member.request)[0]
    fit = Fit(gpus, container, (), Limits(gpus))
    if not fit.on_node.any():
        return {}
    on_gpu = _times(
        (gpus.free_memory, gpus.free_cores, gpus.free_slots), (fit.memory, fit.cores, fit.slots)
    )
    by_gpus = np.add.reduceat(on_gpu * fit.on_gpu, gpus.starts) // container.gpus * fit.on_node
    by_node = np.minimum(by_gpus, _times((gpus.free_cpu, gpus.free_ram), member.footprint))
    rows = np.flatnonzero((by_node > 0) & (gpus.positions >= 0))
    names = map(gpus.names.__getitem__, rows.tolist())
    return dict(zip(names, by_node.take(rows).tolist(), strict=True))


def _times(rooms: Sequence[np.ndarray], needs: Sequence[np.ndarray | int]) -> np.ndarray:
    """Returns how often the needs fit."""
    counts = [
        np.where(need > 0, room.clip(0) // np.maximum(need, 1), 1 << 20)
        for room, need in zip(rooms, needs, strict=True)
    ]
    return np.asarray(np.minimum.reduce(counts), np.int64)
