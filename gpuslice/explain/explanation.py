"""Why a pod does not fit, and what would help."""

from collections.abc import Generator
from typing import TypeVar

import msgspec

T = TypeVar("T")
# Work that pauses often, so that the extender can answer the scheduler in between.
Steps = Generator[None, None, T]

SHOWN = 3
NODES_A_STEP = 50


class NearGpu(msgspec.Struct, rename="camel"):
    node: str
    gpu: str
    model: str
    free_mib: int = msgspec.field(name="freeMiB")
    short_mib: int = msgspec.field(name="shortMiB")
    short_cores: int
    other: str
    # The container, or the claim's request, that this is about.
    container: str = ""


class Blocker(msgspec.Struct):
    kind: str
    text: str


class Explanation(msgspec.Struct, rename="camel"):
    # Some of the nodes that would take it now.
    fits_on: list[str] = []
    obstacles: list[Blocker] = []
    nearest: list[NearGpu] = []
    # Any one of them would do. The smallest comes first.
    changes: list[str] = []
    # What must happen for it to start as it is, if that can come by itself or no change helps.
    waits_for: str = ""

    @staticmethod
    def of(kind: str, text: str, *remedies: str) -> "Explanation":
        return Explanation(obstacles=[Blocker(kind, text)], changes=list(remedies))
