"""Groups of nodes in the same state, so that a policy can judge one node of each."""

from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray


class EquivalentNodes:
    def __init__(self) -> None:
        self._states: dict[int, Hashable] = {}
        self._groups: dict[Hashable, int] = {}
        self._members: list[int] = []
        self._unused: list[int] = []
        self._group_of = np.zeros(8, np.intp)

    def __len__(self) -> int:
        return len(self._groups)

    def copy(self) -> "EquivalentNodes":
        other = EquivalentNodes()
        vars(other).update({name: part.copy() for name, part in vars(self).items()})
        return other

    def put(self, row: int, state: Hashable) -> None:
        """Rows are numbered from 0 with no gaps."""
        if row in self._states:
            self._leave(self._states[row])
        elif row == len(self._group_of):
            self._group_of = np.pad(self._group_of, (0, row))
        if state not in self._groups:
            if not self._unused:
                self._unused.append(len(self._members))
                self._members.append(0)
            self._groups[state] = self._unused.pop()
        self._states[row] = state
        self._group_of[row] = group = self._groups[state]
        self._members[group] += 1

    def samples(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """One row of each group; and by row, the place of its group's in that list."""
        group_of = self._group_of[: len(self._states)]
        sample = np.full(len(self._members), -1)
        sample[group_of] = np.arange(len(group_of))
        is_used = sample >= 0
        return sample[is_used], (is_used.cumsum() - 1).take(group_of)

    def _leave(self, state: Hashable) -> None:
        group = self._groups[state]
        self._members[group] -= 1
        if not self._members[group]:
            self._unused.append(self._groups.pop(state))
