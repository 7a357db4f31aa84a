"""Whether one container fits on a card. The same for every vendor."""

import numpy as np

from extender.core.table import Bools, Cards, Ints
from gpuslice.model.reasons import Shortfalls
from gpuslice.model.request import ContainerRequest
from gpuslice.model.units import ALL_CORES, MILLION


class Fit:
    """What one container would take of each card, and where that fits."""

    def __init__(self, cards: Cards, container: ContainerRequest) -> None:
        self.container = container
        self._cards = cards
        self.memory = _memory(cards, container)
        self.cores: Ints = (
            (self.memory == cards.size) * np.int32(ALL_CORES)
            if container.cores is None
            else np.full_like(cards.size, container.cores)
        )
        # An exclusive container takes every seat: it needs an empty card and leaves a full one.
        self.seats: Ints = np.where(self.cores == ALL_CORES, cards.seats, np.int32(1))

        self._matching = cards.matching(container.selector)
        self._healthy = cards.healthy > 0
        self._has_memory = self.memory <= cards.free_memory
        self._has_cores = self.cores <= cards.free_cores
        self.on_card: Bools = (
            self._matching
            & self._healthy
            & self._has_memory
            & self._has_cores
            & (self.seats <= cards.free_seats)
        )
        self.on_node = self._enough(self.on_card)

    def shortfalls(self, words: Shortfalls) -> list[tuple[str, Bools]]:
        """Each reason with the nodes that fail by then, the most basic reason first."""
        exclusive = self.container.cores in (None, ALL_CORES)
        checks = (
            (words.unmatched, self._matching),
            (words.too_small, self.memory <= self._cards.size),
            (words.unhealthy, self._healthy),
            (words.memory, self._has_memory),
            (words.not_idle if exclusive else words.cores, self._has_cores),
            (words.not_idle if self.container.cores == ALL_CORES else words.seats, self.on_card),
        )
        passing = np.ones_like(self.on_card)
        failures = []
        for reason, passes in checks:
            passing &= passes
            failures.append((reason, ~self._enough(passing)))
        return failures

    def _enough(self, chosen: Bools) -> Bools:
        return self._cards.count_by_node(chosen) >= self.container.gpus


def _memory(cards: Cards, container: ContainerRequest) -> Ints:
    if container.memory.mib:
        return np.full_like(cards.size, container.memory.mib)
    part = cards.size * np.int64(container.memory.millionths) // MILLION
    return np.maximum(part, 1).astype(np.int32)
