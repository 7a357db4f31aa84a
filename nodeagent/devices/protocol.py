"""What every source of GPUs provides."""

from typing import Protocol

import msgspec

from gpuslice.model.inventory import Card


class Reading(msgspec.Struct, frozen=True):
    cards: tuple[Card, ...] = ()
    # Why there are no cards.
    problem: str = ""


class Backend(Protocol):
    def read(self) -> Reading:
        """The cards as they are now. May block; a driver's error is part of the result."""

    def close(self) -> None: ...
