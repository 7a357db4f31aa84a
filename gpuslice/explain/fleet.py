"""Scores every GPU of a fleet at once. Most GPUs are like others, so few need a look."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from gpuslice.allocations.overview import NodeView
from gpuslice.gpus.sizing import GpuKind
from gpuslice.scheduling.state.table import Floats, Indexes

if TYPE_CHECKING:
    from gpuslice.explain.inquiry import Inquiry


class Likenesses:
    """Gives the same number to the GPUs that differ in nothing but their ids and connections."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        # By number, a view that has only one such GPU.
        self.samples: list[NodeView] = []
        self._known: dict[str, tuple[NodeView, list[int]]] = {}

    def of(self, view: NodeView) -> list[int]:
        if (known := self._known.get(view.name)) and known[0] is view:
            return known[1]
        numbers = []
        for gpu in view.cards:
            closed = bool(view.state_of(gpu)), gpu.reserved_at
            ram = view.free_ram_mib if gpu.unified else None
            key = (
                GpuKind.of(gpu),
                gpu.max_containers,
                gpu.room,
                gpu.spare_mib,
                ram,
                view.mode,
                closed,
            )
            numbers.append(self._numbers.setdefault((key, gpu.outside_mib), len(self.samples)))
            if numbers[-1] == len(self.samples):
                self.samples.append(replace(view, cards=(gpu,)))
        self._known[view.name] = view, numbers
        return numbers


class Fleet:
    """The nodes that have GPUs, by name. It is never changed."""

    def __init__(self, views: Iterable[NodeView], likenesses: Likenesses | None = None) -> None:
        self.views = {view.name: view for view in views}
        self._likenesses = likenesses or Likenesses()
        self.inquiries: dict[Hashable, Inquiry] = {}

    def with_views(self, views: Iterable[NodeView]) -> "Fleet":
        """Returns a fleet in which those stand for the nodes of the same names."""
        return Fleet([*self.views.values(), *views], self._likenesses)

    def only(self, names: Iterable[str]) -> "Fleet":
        return Fleet(filter(None, map(self.views.get, names)), self._likenesses)

    @functools.cached_property
    def names(self) -> list[str]:
        return sorted(self.views)

    @functools.cached_property
    def samples(self) -> list[NodeView]:
        return [self._likenesses.samples[number] for number in self._gpus[1].tolist()]

    @functools.cached_property
    def has_reservations(self) -> bool:
        return any(view.cards[0].reserved_at is not None for view in self.samples)

    def best_sums(self, by_sample: Sequence[float], count: int, missing: float) -> Floats:
        """Returns by node the sum of its `count` lowest scores, with `missing` for any it lacks.

        An infinite score is none. The sum is infinite if no GPU has one.
        """
        nodes, _, sample_of = self._gpus
        scores = np.array(by_sample, float).take(sample_of)
        nodes, scores = nodes[scores < math.inf], scores[scores < math.inf]
        counts = np.bincount(nodes, minlength=len(self.names))
        scores = scores.take(np.lexsort((scores, nodes)))
        is_best = np.arange(len(nodes)) - (counts.cumsum() - counts).take(nodes) < count
        sums = np.bincount(nodes[is_best], scores[is_best], len(self.names))
        return np.where(counts, sums + missing * np.maximum(count - counts, 0), math.inf)

    def ranked(self, scores: Floats) -> list[str]:
        """Returns the nodes that have a score, the lowest first."""
        order = np.argsort(scores, kind="stable")[: np.count_nonzero(scores < math.inf)]
        return list(map(self.names.__getitem__, order.tolist()))

    @functools.cached_property
    def _gpus(self) -> tuple[Indexes, Indexes, Indexes]:
        """Returns each GPU's node, the numbers that occur, and each GPU's place among those."""
        rows = [self._likenesses.of(self.views[name]) for name in self.names]
        numbers = np.fromiter(itertools.chain.from_iterable(rows), np.intp)
        nodes = np.arange(len(rows)).repeat(np.fromiter(map(len, rows), np.intp))
        return nodes, *np.unique(numbers, return_inverse=True)
