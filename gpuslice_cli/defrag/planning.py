"""Empties the least used nodes, and then the least used GPUs.

Every pod goes to room that is free now. So no move waits for another, and each can fail alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuslice.objects.units import ALL_CORES
from gpuslice_cli.defrag.room import FleetNode, FleetRoom, Occupant, Place


class PlannedMove(NamedTuple):
    pod: Occupant
    to: Place
    # The moves of one group together empty a node or a GPU.
    group: int


class DefragPlan(NamedTuple):
    moves: list[PlannedMove]
    gpus_freed: int
    nodes_freed: list[str]
    # Whether more would be possible with more moves.
    is_cut_short: bool


def plan_defrag(nodes: Sequence[FleetNode], pods: Sequence[Occupant], most: int) -> DefragPlan:
    return _Planner(FleetRoom(nodes), pods, most).plan()


class _Planner:
    def __init__(self, room: FleetRoom, pods: Sequence[Occupant], most: int) -> None:
        self._room, self._most = room, most
        # By GPU, the pods that are on it or will be, each with its part of the GPU.
        self._on: list[dict[Occupant, float]] = [{} for _ in room.gpus]
        self._moves: dict[Occupant, PlannedMove] = {}
        self._groups = 0
        self._is_cut_short = False
        for pod in pods:
            room.take(pod.place, {})
            if not pod.is_leaving:
                self._enter(pod, pod.place)

    def plan(self) -> DefragPlan:
        room = self._room
        spans = [range(room.starts[row], room.starts[row + 1]) for row in range(len(room.nodes))]
        used_before = room.occupants > 0
        # An empty node may be about to be removed, and filling it would free none.
        for span in spans:
            room.is_open[span] &= used_before[span].any()
        for span in sorted(spans, key=self._weight):
            self._try_to_empty(span, may_open_gpus=True)
        for span in sorted((range(n, n + 1) for n in range(len(room.gpus))), key=self._weight):
            self._try_to_empty(span, may_open_gpus=False)
        used = room.occupants > 0
        freed = [
            node.name
            for node, span in zip(room.nodes, spans, strict=True)
            if used_before[span].any() and not used[span].any()
        ]
        moves = sorted(self._moves.values(), key=lambda move: move.group)
        return DefragPlan(moves, int(used_before.sum() - used.sum()), freed, self._is_cut_short)

    def _weight(self, span: range) -> tuple[float, int]:
        parts = [part for index in span for part in self._on[index].values()]
        return round(sum(parts), 6), len(parts)

    def _try_to_empty(self, span: range, *, may_open_gpus: bool) -> None:
        room = self._room
        parts: dict[Occupant, float] = {}
        for index in span:
            for pod, part in self._on[index].items():
                parts[pod] = parts.get(pod, 0) + part
        if not parts or not all(pod.request for pod in parts):
            return
        if len(self._moves) + sum(pod not in self._moves for pod in parts) > self._most:
            self._is_cut_short = True
            return
        was_open, used = room.is_open[span], np.count_nonzero(room.occupants)
        room.is_open[span] = False
        earlier: list[tuple[Occupant, PlannedMove | None]] = []
        for pod in sorted(parts, key=lambda each: -parts[each]):
            if not (place := room.fullest_place(pod, may_be_empty=may_open_gpus)):
                break
            earlier.append((pod, before := self._moves.get(pod)))
            self._put(pod, PlannedMove(pod, place, before.group if before else self._groups))
        if len(earlier) == len(parts) and np.count_nonzero(room.occupants) <= used:
            self._groups += 1
            return
        for pod, before in earlier:
            self._put(pod, before)
        room.is_open[span] = was_open

    def _put(self, pod: Occupant, move: PlannedMove | None) -> None:
        """None: where it is now. Its room there stays taken in either case."""
        before = self._moves.pop(pod, None)
        for index in self._room.indexes_of(before.to if before else pod.place):
            del self._on[index][pod]
            self._room.occupants[index] -= 1
        for each, times in ((before, -1), (move, 1)):
            if each:
                is_new_node = each.to.node != pod.place.node
                self._room.take(each.to, pod.node_requests if is_new_node else {}, times)
        if move:
            self._moves[pod] = move
        self._enter(pod, move.to if move else pod.place)

    def _enter(self, pod: Occupant, place: Place) -> None:
        for index in self._room.indexes_of(place):
            gpu = self._room.gpus[index]
            load = place.loads[gpu.id]
            self._on[index][pod] = max(
                load.memory_mib / max(gpu.memory_mib, 1), load.cores / ALL_CORES
            )
            self._room.occupants[index] += 1
