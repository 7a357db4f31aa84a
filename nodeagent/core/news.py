"""What people should hear of a change to the node's cards."""

from collections.abc import Iterator
from typing import NamedTuple

from gpuslice.model.inventory import Inventory


class News(NamedTuple):
    reason: str
    message: str
    bad: bool


def news_between(before: Inventory, after: Inventory) -> Iterator[News]:
    earlier = {card.id: card.problem for card in before.cards}
    for card in after.cards:
        if card.problem == earlier.get(card.id, ""):
            continue
        if card.problem:
            yield News("GPUUnhealthy", f"GPU {card.id} takes no new pods: {card.problem}", True)
        else:
            yield News("GPURecovered", f"GPU {card.id} takes pods again", False)
    if after.problem and after.problem != before.problem:
        yield News("GPUsUnavailable", f"The node takes no GPU pods: {after.problem}", True)
    elif before.problem and not after.problem:
        yield News("GPUsAvailable", "The node takes GPU pods", False)
