"""Prices each way to place a container, in cards, from the tables of the latest study."""

from collections.abc import Iterator

import numpy as np

from extender.core.fit import Fit
from extender.core.packed.demand import History, percents_taken
from extender.core.packed.outlook import Outlook, Student, Supply
from extender.core.policies import Binpack, Ranking
from extender.core.table import GRID, UNTOUCHED, Cards, Floats, Indexes, Ints
from gpuslice.model.footprint import Footprint
from gpuslice.model.request import ContainerRequest

# The weights beside the worth that is taken from the cards themselves, which has weight 1.
_STRANDING = 2.5
_BLOCKS = 0.7
_PRESSURE = 1.05
_BREAKING_A_SET = 0.05
# These break ties: for a card that is in use, on the node with the fewest untouched ones.
_OPENING = 0.002
_UNTOUCHED = 0.001

_MOST_PODS_BETWEEN_STUDIES = 256
# The price where there is no such card. Not infinite, since it may be taken 0 times.
_NEVER = 1e6


class Packed:
    keeps_pod_together = True

    def __init__(self) -> None:
        self.history = History()
        self._student = Student()
        self._outlook: Outlook | None = None
        self._next_study = 0

    def is_due(self, kinds: int) -> bool:
        """kinds: how many kinds of card the ledger knows."""
        known = len(self._outlook.offsets) if self._outlook else 0
        return kinds > 0 and (kinds != known or self.history.pods_seen >= self._next_study)

    def study(self, cards: Cards) -> Iterator[None]:
        """Run it to its end. Until then the earlier tables serve."""
        supply, seen = Supply(cards), self.history.pods_seen
        if len(supply.kind):
            # The fewer pods or cards there are, the more each new pod changes.
            pause = min(seen // 2, len(supply.kind) // 8, _MOST_PODS_BETWEEN_STUDIES)
            self._next_study = seen + max(pause, 1)
            self._outlook = yield from self._student.study(self.history.shapes(), supply)

    def rank(self, cards: Cards, fit: Fit, footprint: Footprint) -> Ranking:
        """Weighs two ways on each node: as many cards in use as can be, or only fresh ones."""
        if not (outlook := self._outlook):
            return Binpack().rank(cards, fit, footprint)
        gpus, count, fitting = fit.container.gpus, len(cards.starts), np.flatnonzero(fit.on_card)
        places = _places(outlook, cards)
        prices = _worth_taken(outlook, fit.container).take(places.take(fitting))
        dearness = outlook.largeness * (1 + _PRESSURE * outlook.pressure)
        is_even = (dearness == dearness[0]).all()
        prices *= dearness[0] if is_even else dearness.take(cards.kind.take(fitting), mode="clip")

        # For each node, its cards in use in the first row and its fresh ones in the second.
        is_fresh = (cards.leftover == UNTOUCHED).take(fitting)
        cells = cards.node.take(fitting) + is_fresh * count
        least = np.full((2, count), _NEVER)
        np.minimum.at(least.ravel(), cells, prices)
        in_use, fresh = np.bincount(cells, minlength=2 * count).reshape(2, count)
        opened = np.stack([np.maximum(gpus - in_use, 0), np.full(count, gpus)])
        price = (gpus - opened) * least[0] + opened * least[1]
        harm = _Harm(outlook, cards, places, footprint)
        costs = price + harm.of(price / dearness.take(harm.kind), opened) + _OPENING * opened
        costs[1, fresh < gpus] = np.inf
        if cards.table.has_topology and gpus == 1:
            intact = np.bincount(cells, cards.intact.take(fitting), 2 * count)[count:]
            costs += _BREAKING_A_SET * opened * (intact == fresh)

        def by_card(index: int) -> list[float]:
            span = cards.of_node(index)
            part = slice(*fitting.searchsorted((span.start, span.stop)))
            is_other_way = is_fresh[part] != (costs[1, index] < costs[0, index])
            order = np.full(span.stop - span.start, np.inf)
            order[fitting[part] - span.start] = prices[part] + _NEVER * is_other_way
            return order.tolist()  # type: ignore[no-any-return]

        return Ranking(costs.min(axis=0), by_card)

    def rank_without_gpu(self, cards: Cards, footprint: Footprint) -> Floats:
        """By node, what a pod with no GPU would take from the cards there."""
        if not self._outlook:
            return cards.untouched.astype(float)
        return _Harm(self._outlook, cards, _places(self._outlook, cards), footprint).of(0, 0)


def _places(outlook: Outlook, cards: Cards) -> Indexes:
    """By card, where it stands in a table of worth. A kind newer than that counts as another."""
    places = cards.leftover.astype(np.intp)
    if len(outlook.sizes) > 1:
        places += outlook.offsets.take(cards.kind, mode="clip")
    return places


def _worth_taken(outlook: Outlook, container: ContainerRequest) -> Floats:
    """By place. The container's share moves a card down the table and to the left."""
    before = outlook.worth.reshape(-1, GRID, GRID)
    taken = before.copy()
    for table, size in enumerate(outlook.sizes):
        memory, cores = percents_taken(container, size)
        taken[table, memory:, cores:] -= before[table, : GRID - memory, : GRID - cores]
    return taken.ravel()


class _Harm:
    """What a pod does to the rest of each node: it strands cards, and breaks blocks of them."""

    def __init__(self, outlook: Outlook, cards: Cards, places: Indexes, footprint: Footprint):
        self._outlook = outlook
        self._untouched = cards.untouched
        self.kind = np.minimum(cards.kind.take(cards.starts), len(outlook.offsets) - 1)
        self._useful = np.bincount(cards.node, outlook.worth.take(places)).astype(float)
        cpu, ram = cards.free_cpu.astype(float), cards.free_ram.astype(float)
        self._before = self._trouble(cpu, ram, self._useful, cards.untouched)
        self._cpu = np.maximum(cpu - footprint.cpu_milli, 0)
        self._ram = np.maximum(ram - footprint.ram_mib, 0)

    def of(self, worth: Floats | int, opened: Indexes | int) -> Floats:
        """If it takes that much worth, and that many untouched cards."""
        useful, untouched = np.maximum(self._useful - worth, 0), self._untouched - opened
        after = self._trouble(self._cpu, self._ram, useful, np.maximum(untouched, 0))
        harm: Floats = after - (self._before - _UNTOUCHED * self._untouched)
        return harm

    def _trouble(self, cpu: Floats, ram: Floats, useful: Floats, untouched: Ints) -> Floats:
        stranding, blocks = self._outlook.stranding, self._outlook.blocks
        _, rows, columns = blocks.shape
        steps = stranding.steps(cpu)
        room = blocks.take((self.kind * rows + np.minimum(untouched, rows - 1)) * columns + steps)
        trouble: Floats = _STRANDING * stranding.of(cpu, ram, useful, steps) - _BLOCKS * room
        return trouble
