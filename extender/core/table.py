"""The room on every card, in arrays, so that one pass judges thousands of nodes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpuslice.model.allocation import Load
from gpuslice.model.inventory import MAX_CARDS, Card
from gpuslice.model.request import Selector
from gpuslice.model.units import ALL_CORES

Ints = NDArray[np.int32]
Indexes = NDArray[np.intp]
Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]

_FIELDS = 8
# A node's first cell and its number of cards share one integer, for one look-up a node.
_SPAN = MAX_CARDS + 1


@dataclass(frozen=True, slots=True)
class Cards:
    """The cards of some nodes, node after node. A seat is room for one more container."""

    table: "Table"
    # By node.
    positions: Indexes  # in the list of names that was asked for
    starts: Indexes
    counts: Indexes
    # By card.
    size: Ints
    seats: Ints
    free_memory: Ints
    free_cores: Ints
    free_seats: Ints
    healthy: Ints
    model: Ints
    id: Ints

    def count_by_node(self, chosen: Bools) -> Ints:
        counts: Ints = np.add.reduceat(chosen, self.starts, dtype=np.int32)
        return counts

    def of_node(self, index: int) -> slice:
        start = int(self.starts[index])
        return slice(start, start + int(self.counts[index]))

    def matching(self, selector: Selector) -> Bools:
        matches = np.ones(len(self.size), np.bool_)
        if selector.vendors or selector.models or selector.excluded_models:
            allowed = [selector.allows_model(*model) for model in self.table.models]
            matches &= np.array(allowed).take(self.model)
        if selector.ids:
            matches &= np.isin(self.id, [self.table.ids.get(each, -1) for each in selector.ids])
        return matches


class Table:
    """Nodes differ in size, so their cards lie end to end and not in rows."""

    def __init__(self) -> None:
        self.models: dict[tuple[str, str], int] = {}
        self.ids: dict[str, int] = {}
        self._cells: Ints = np.zeros((_FIELDS, 64), np.int32)
        self._spans: dict[str, int] = {}
        self._end = 0
        self._abandoned = 0

    @property
    def mostly_abandoned(self) -> bool:
        return self._abandoned > max(self._end // 2, 64)

    def put(self, node: str, cards: Sequence[Card], loads: Sequence[Load]) -> None:
        start, count = divmod(self._spans.get(node, 0), _SPAN)
        if count != len(cards):
            self.remove(node)
            start, count = self._end, len(cards)
            self._end += count
            self._spans[node] = start * _SPAN + count
            if self._end > self._cells.shape[1]:
                self._cells = np.pad(self._cells, ((0, 0), (0, self._end)))
        self._cells.T[start : start + count] = [
            (
                max(card.memory_mib, 1),
                card.max_containers,
                max(card.memory_mib - card.outside_mib - load.memory_mib, 0),
                max(ALL_CORES - load.cores, 0),
                0 if load.exclusive else max(card.max_containers - load.containers, 0),
                card.healthy,
                self.models.setdefault((card.vendor, card.model), len(self.models)),
                self.ids.setdefault(card.id.casefold(), len(self.ids)),
            )
            for card, load in zip(cards, loads, strict=True)
        ]

    def remove(self, node: str) -> None:
        self._abandoned += self._spans.pop(node, 0) % _SPAN

    def cards(self, nodes: Sequence[str]) -> Cards:
        """A copy of these nodes' cards, leaving out the nodes that are not in the table."""
        spans = np.fromiter(map(self._spans.get, nodes, itertools.repeat(0)), np.intp, len(nodes))
        positions = np.flatnonzero(spans)
        sources, counts = np.divmod(spans[positions], _SPAN)
        starts = np.cumsum(counts) - counts
        cells = np.repeat(sources - starts, counts) + np.arange(counts.sum())
        return Cards(self, positions, starts, counts, *self._cells.take(cells, axis=1))
