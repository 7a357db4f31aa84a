"""Which of the nodes and cards that fit is best."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from extender.core.fit import Fit
from extender.core.table import Cards, Floats
from gpuslice.model.footprint import Footprint
from gpuslice.model.units import ALL_CORES, MAX_MEMORY_MIB

# Each of these only breaks the ties of the term before it.
_INTACT_WEIGHT = 1e-3
_NODE_WEIGHT = 1e-4
_NODE_SIZE_WEIGHT = 1e-10
_CARD_SIZE_WEIGHT = _NODE_SIZE_WEIGHT / MAX_MEMORY_MIB


class Ranking(NamedTuple):
    """The lowest cost wins. Where the container does not fit, a cost means nothing."""

    nodes: Floats
    # Those of the cards of the node with that index.
    cards: Callable[[int], list[float]]


class Policy(Protocol):
    # Whether the containers of one pod go on the same card when they can.
    keeps_pod_together: bool

    def rank(self, cards: Cards, fit: Fit, footprint: Footprint) -> Ranking: ...


class Steering(Protocol):
    def rank_without_gpu(self, cards: Cards, footprint: Footprint) -> Floats: ...


def loads(cards: Cards, span: slice = slice(None)) -> Floats:
    memory, cores = cards.free_memory[span] / cards.size[span], cards.free_cores[span] / ALL_CORES
    load: Floats = 1 - (memory + cores) / 2
    return load


def by_best_card(cards: Cards, fit: Fit, costs: Floats) -> Ranking:
    best = np.minimum.reduceat(np.where(fit.on_card, costs, np.inf), cards.starts)
    return Ranking(best, lambda index: costs[cards.of_node(index)].tolist())


def _fullness(cards: Cards) -> Floats:
    load = loads(cards)
    node_load = np.add.reduceat(load, cards.starts) / cards.counts
    node_cost = _NODE_WEIGHT * node_load - _NODE_SIZE_WEIGHT * cards.counts
    costs: Floats = load + np.repeat(node_cost, cards.counts) - _CARD_SIZE_WEIGHT * cards.size
    return costs


class Spread:
    """The emptiest card; then the emptiest node, the node with most cards, the largest card."""

    keeps_pod_together = False

    def rank(self, cards: Cards, fit: Fit, footprint: Footprint) -> Ranking:
        return by_best_card(cards, fit, _fullness(cards))


class ByNode:
    """HAMi's two levels: the fullest or the emptiest node, and on it another policy's cards."""

    def __init__(self, node_policy: str, cards: Policy) -> None:
        self._sign = 1 if node_policy == "spread" else -1
        self._cards = cards
        self.keeps_pod_together = cards.keeps_pod_together

    def rank(self, cards: Cards, fit: Fit, footprint: Footprint) -> Ranking:
        node_load = np.add.reduceat(loads(cards), cards.starts) / cards.counts
        return self._cards.rank(cards, fit, footprint)._replace(nodes=self._sign * node_load)


class Binpack:
    """The reverse, which keeps large cards and large nodes whole for pods that need them."""

    keeps_pod_together = True

    def rank(self, cards: Cards, fit: Fit, footprint: Footprint) -> Ranking:
        breaking = _INTACT_WEIGHT * cards.intact if fit.container.gpus == 1 else 0
        return by_best_card(cards, fit, breaking - _fullness(cards))
