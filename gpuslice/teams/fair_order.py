"""Tells whose turn it is, among the teams that have a pending pod of one priority."""

from collections import defaultdict
from typing import NamedTuple

from gpuslice.teams.fair_shares import FairShares, Share


class _Turn(NamedTuple):
    """A team's next pod, as the team's department sees it. The lowest goes first."""

    # Every team reaches its guarantee, and then its fair share, before another passes its own.
    is_borrowed: bool
    is_above_share: bool
    level: float
    past: float
    birth: int
    size: float
    namespace: str


class FairOrder:
    def __init__(self, shares: FairShares) -> None:
        self._shares = shares
        # By department, the turns of those beneath it, and the departments that have changed.
        self._turns = defaultdict[Share, dict[Share, _Turn]](dict)
        self._changed = defaultdict[Share, set[Share]](set)

    def put(self, namespace: str, size: float, birth: int) -> None:
        """Names the team's next pod. Call it again when the team has got more."""
        share = self._shares.of_pods[namespace]
        self._note_change(share)[share] = _turn_of(share, birth, size, namespace)

    def remove(self, namespace: str) -> None:
        share = self._shares.of_pods[namespace]
        self._note_change(share).pop(share, None)

    def first(self) -> str:
        """Returns the namespace whose turn it is, or nothing."""
        turn = self._first_in(self._shares.top)
        return turn.namespace if turn else ""

    def _first_in(self, department: Share) -> _Turn | None:
        for child in self._changed.pop(department, ()):
            if turn := self._first_in(child):
                self._turns[department][child] = _turn_of(child, *turn[-3:])
            else:
                self._turns[department].pop(child, None)
        return min(self._turns[department].values(), default=None)

    def _note_change(self, share: Share) -> dict[Share, _Turn]:
        """Returns the turns of the share and its siblings."""
        assert share.parent
        for department in share.parent.line:
            assert department.parent
            self._changed[department.parent].add(department)
        return self._turns[share.parent]


def _turn_of(share: Share, birth: int, size: float, namespace: str) -> _Turn:
    is_borrowed, past = not share.is_within_guarantee(size), share.past / share.stated_weight
    is_above = share.is_above(size)
    # What is left over goes to whoever it takes least far. Among empty teams the past tells.
    level = share.level(size / 2 if is_above and not share.is_empty else 0)
    # Rounded, so that sums of the same pods in another order are level.
    return _Turn(is_borrowed, is_above, round(level, 12), past, birth, size, namespace)
