"""Keeps the search for a pod of several containers short, and lets a later one carry it on."""

from collections.abc import Sequence

import numpy as np

from gpuslice.scheduling.state.table import Bools, GpuArrays

# A step takes some 10 microseconds. After this many, a node counts as having no room.
STEPS_PER_NODE = 1_000
_MOST_MISFITS = 100_000
_ODD = np.uint64(0x9E3779B97F4A7C15)


class SearchBudget:
    def __init__(self, steps: int = STEPS_PER_NODE, misfits: dict[int, str] | None = None) -> None:
        """misfits: by fingerprint, why earlier searches failed. This one adds to them."""
        self.steps = steps
        self.misfits = {} if misfits is None else misfits

    def remember(self, fingerprint: int, reason: str) -> None:
        if len(self.misfits) >= _MOST_MISFITS:
            self.misfits.clear()
        self.misfits[fingerprint] = reason


def fingerprints(gpus: GpuArrays, usable: Sequence[Bools], request: int) -> list[int]:
    """By node, a hash of all that a search for that request depends on. Alike nodes share one."""
    mixed = np.full(len(gpus.kind), request % 2**64, np.uint64)
    room = gpus.free_memory, gpus.free_cores, gpus.free_slots, gpus.slots
    if gpus.table.has_placements:
        # It matters which placements are free, and not only how many of each kind.
        mixed += (np.arange(len(mixed)) - gpus.starts.take(gpus.node)).astype(np.uint64) * _ODD
    for column in (*room, gpus.kind, gpus.healthy, gpus.groups[-1], *usable):
        mixed += column.astype(np.uint64)
        mixed *= _ODD
        mixed ^= mixed >> np.uint64(29)
    by_node: list[int] = np.add.reduceat(mixed, gpus.starts).tolist()
    return by_node
