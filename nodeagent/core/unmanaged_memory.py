"""Damps the memory that unmanaged processes hold, since every change is a write to the GPUNode."""

import math
from collections import deque

from gpuslice.objects.units import MIB

# Less than one step counts as nothing, or an idle X server would keep out every whole-GPU pod.
STEP_MIB = 256
# In readings.
_TO_RISE = 2
_TO_FALL = 30
_GROWTH = 1.1


class UnmanagedMemory:
    """One GPU's. It rises soon, with room for growth, and falls late."""

    def __init__(self) -> None:
        self.mib = 0
        self._recent: deque[int] = deque(maxlen=_TO_FALL)

    def update(self, held: int | None) -> None:
        if held is None:
            return
        self._recent.append(_rounded(held / MIB) if held >= STEP_MIB * MIB else 0)
        lately = min(list(self._recent)[-_TO_RISE:])
        if lately > self.mib:
            self.mib = max(lately, _rounded(self.mib * _GROWTH))
        elif len(self._recent) == _TO_FALL and _rounded(max(self._recent) * _GROWTH) < self.mib:
            self.mib = max(self._recent)
            self._recent = deque([self.mib], _TO_FALL)


def _rounded(mib: float) -> int:
    return math.ceil(mib / STEP_MIB) * STEP_MIB
