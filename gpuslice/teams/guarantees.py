"""What a namespace can always get, and which of its pods only borrow.

A pod reclaims only if its team then stays within the guarantee in every amount. A pod is evicted
only if it takes its team past the guarantee in some amount. So the replacement of an evicted pod
cannot reclaim that room, and no two teams evict each other in turn.
"""

from typing import NamedTuple

from gpuslice.objects.words import counted, quantity
from gpuslice.teams.accounts import Use
from gpuslice.teams.quota import MEMORY


class Guarantee(NamedTuple):
    """None: that amount is not stated, and only the other one counts."""

    memory_mib: int | None = None
    cores: int | None = None

    def covers(self, use: Use, more: Use) -> bool:
        """Tells whether a pod that takes `more` stays within it."""
        stated = self._stated(use, more)
        return any(own for _, _, own in stated) and all(
            used + own <= most for most, used, own in stated
        )

    def can_spare(self, use_left: Use, victim: Use) -> bool:
        """`use_left` is the team's use once this victim and all others have gone."""
        taken = [(most, left) for most, left, own in self._stated(use_left, victim) if own]
        return not taken or any(left >= most for most, left in taken)

    def is_exceeded_by(self, use_left: Use, victim: Use) -> bool:
        """Tells whether the victim is borrowed at least in part."""
        return any(own and left + own > most for most, left, own in self._stated(use_left, victim))

    def borrowed(self, use: Use) -> Use:
        if not any(self):
            return use
        pairs = zip(self, use, strict=True)
        return Use(*(0 if most is None else max(used - most, 0) for most, used in pairs))

    def _stated(self, use: Use, pod: Use) -> list[tuple[int, int, int]]:
        amounts = zip(self, use, pod, strict=True)
        return [(most, used, own) for most, used, own in amounts if most is not None]


def in_words(amount: int, number: int) -> str:
    return quantity(number) if amount == MEMORY else counted(number, "core")
