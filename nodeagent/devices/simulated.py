"""Cards that exist only because a file lists them."""

from gpuslice.model.inventory import Card
from nodeagent.devices.protocol import Reading


class SimulatedBackend:
    def __init__(self, cards: tuple[Card, ...]) -> None:
        self.cards = cards

    def read(self) -> Reading:
        return Reading(self.cards)

    def close(self) -> None:
        pass
