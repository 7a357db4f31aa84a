"""One request held against many nodes: which fit, in what order, on which cards, and why not."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from extender.core.arrangement import Room, Search, Wish
from extender.core.fit import Fit
from extender.core.ledger import Ledger
from extender.core.policies import POLICIES
from extender.core.table import Floats, Ints
from gpuslice.model import reasons
from gpuslice.model.allocation import Allocation, Grant
from gpuslice.model.inventory import Card
from gpuslice.model.request import ContainerRequest, Request

# Steps of backtracking. Once the survey's are spent, a node gets the first try only.
_STEPS_PER_NODE = 1_000
_STEPS_PER_SURVEY = 10_000
# Only to sort sizes among percentages.
_TYPICAL_CARD_MIB = 40_000


class Survey:
    """Valid until the ledger changes."""

    def __init__(
        self, ledger: Ledger, request: Request, nodes: Sequence[str], default_policy: str
    ) -> None:
        self._ledger = ledger
        self._request = request
        self._nodes = nodes
        self._policy = POLICIES[request.policy or default_policy]
        self._cards = ledger.cards(nodes)
        self._fits = [Fit(self._cards, container) for container in request.containers]
        # Lasting containers first, so that init containers can reuse their cards; then by size.
        self._largest_first = sorted(
            self._fits,
            key=lambda fit: (
                fit.container.name not in request.phases[-1],
                -fit.container.gpus,
                -fit.container.memory.on(_TYPICAL_CARD_MIB),
            ),
        )
        self._steps_left = _STEPS_PER_SURVEY
        self._arranged: dict[int, Allocation | None] = {}

    @functools.cached_property
    def _costs(self) -> Floats:
        return self._policy.costs(self._cards)

    def best(self, most: int | None = None) -> dict[str, float]:
        """The nodes that fit, with their costs, the best first."""
        possible = np.flatnonzero(np.logical_and.reduce([fit.on_node for fit in self._fits]))
        if not len(possible):
            return {}
        card_costs = np.where(self._largest_first[0].on_card, self._costs, np.inf)
        costs = np.minimum.reduceat(card_costs, self._cards.starts)
        ranked = possible[np.argsort(costs[possible], kind="stable")]
        if len(self._fits) > 1:
            fitting = itertools.islice(filter(self._arrange, ranked.tolist()), most)
            ranked = np.fromiter(fitting, np.intp)
        ranked = ranked[:most]
        names = map(self._nodes.__getitem__, self._cards.positions[ranked].tolist())
        return dict(zip(names, costs[ranked].tolist(), strict=True))

    def allocation(self, node: str) -> Allocation:
        """The cards to book on one of the nodes that best() gave."""
        index = int(np.searchsorted(self._cards.positions, self._nodes.index(node)))
        allocation = self._arrange(index)
        assert allocation
        return allocation

    def refusals(self) -> dict[str, str]:
        """The reason for each node that best() found not to fit."""
        found = np.full(len(self._cards.positions), "", object)
        found[[index for index, fits in self._arranged.items() if not fits]] = reasons.NOT_TOGETHER
        for fit in reversed(self._fits):
            words = reasons.Shortfalls(self._request, fit.container)
            for reason, failing in reversed(fit.shortfalls(words)):
                found[failing] = reason
        by_position = np.full(len(self._nodes), None, object)
        by_position[self._cards.positions] = found
        states = self._ledger.states()
        return {
            node: reason or (states[node].closed if node in states else reasons.NO_INVENTORY)
            for node, reason in zip(self._nodes, by_position.tolist(), strict=True)
            if reason != ""
        }

    def _arrange(self, index: int) -> Allocation | None:
        if index not in self._arranged:
            self._arranged[index] = self._search(index)
        return self._arranged[index]

    def _search(self, index: int) -> Allocation | None:
        cards, span = self._cards, self._cards.of_node(index)
        order = np.argsort(self._costs[span], kind="stable").tolist()
        wishes = [self._wish(fit, span, order) for fit in self._largest_first]
        free = _rooms(span, cards.free_memory, cards.free_cores, cards.free_seats)
        steps = len(wishes) + min(_STEPS_PER_NODE, max(self._steps_left, 0))
        search = Search(wishes, free, len(self._request.phases), steps)
        chosen = search.run()
        self._steps_left -= max(steps - search.steps_left - len(wishes), 0)
        if not chosen:
            return None
        on_node = self._ledger.states()[self._nodes[cards.positions[index]]].cards
        grants = {
            fit.container.name: [
                _grant(fit.container, on_node[card], wish.options[card]) for card in sorted(taken)
            ]
            for fit, wish, taken in zip(self._largest_first, wishes, chosen, strict=True)
        }
        return Allocation(1, {each.name: grants[each.name] for each in self._request.containers})

    def _wish(self, fit: Fit, span: slice, order: list[int]) -> Wish:
        name, phases = fit.container.name, self._request.phases
        suits, takes = fit.on_card[span].tolist(), _rooms(span, fit.memory, fit.cores, fit.seats)
        return Wish(
            gpus=fit.container.gpus,
            options={card: takes[card] for card in order if suits[card]},
            phases=[number for number, phase in enumerate(phases) if name in phase],
            joins=self._policy.keeps_pod_together or name not in phases[-1],
        )


def _grant(container: ContainerRequest, card: Card, room: Room) -> Grant:
    memory, cores, _ = room
    limit = container.memory_limit.on(card.memory_mib) if container.memory_limit else 0
    limit = min(limit, card.memory_mib)
    return Grant(card.id, memory, cores, limit if limit > memory else 0)


def _rooms(span: slice, memory: Ints, cores: Ints, seats: Ints) -> list[Room]:
    return list(zip(memory[span].tolist(), cores[span].tolist(), seats[span].tolist(), strict=True))
