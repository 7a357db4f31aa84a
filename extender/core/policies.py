"""Which of the cards that fit is best."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from extender.core.table import Cards, Floats
from gpuslice.model.units import ALL_CORES, MAX_MEMORY_MIB

# Each of these only breaks the ties of the term before it.
_NODE_WEIGHT = 1e-4
_NODE_SIZE_WEIGHT = 1e-10
_CARD_SIZE_WEIGHT = _NODE_SIZE_WEIGHT / MAX_MEMORY_MIB


class Policy(NamedTuple):
    # By card; the lowest wins.
    costs: Callable[[Cards], Floats]
    # Whether the containers of one pod go on the same card when they can.
    keeps_pod_together: bool


def _spread(cards: Cards) -> Floats:
    """The emptiest card; then the emptiest node, the node with most cards, the largest card."""
    load = 1 - (cards.free_memory / cards.size + cards.free_cores / ALL_CORES) / 2
    node_load = np.add.reduceat(load, cards.starts) / cards.counts
    node_cost = _NODE_WEIGHT * node_load - _NODE_SIZE_WEIGHT * cards.counts
    costs: Floats = load + np.repeat(node_cost, cards.counts) - _CARD_SIZE_WEIGHT * cards.size
    return costs


def _binpack(cards: Cards) -> Floats:
    """The reverse, which keeps large cards and large nodes whole for pods that need them."""
    return -_spread(cards)


_BINPACK = Policy(_binpack, keeps_pod_together=True)

POLICIES = {
    "binpack": _BINPACK,
    "spread": Policy(_spread, keeps_pod_together=False),
    # Admission warns a pod that asks for this.
    "packed": _BINPACK,
}
