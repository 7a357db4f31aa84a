"""Keeps the room of a gang's lost member until its replacement exists."""

from msgspec.structs import replace

from gpuslice.allocations.assignment import Assignment
from gpuslice.objects.pod import Metadata
from gpuslice.scheduling.state.gangs import Gang
from gpuslice.scheduling.state.holds import Hold, HoldKind, Holds

# A Job waits 10 s before it replaces a pod, and twice as long after each further failure.
VACANCY_SECONDS = 60


class Vacancies:
    def __init__(self, holds: Holds) -> None:
        self._holds = holds
        # By the key of each hold.
        self.gangs: dict[str, Gang] = {}
        # The lost members that may have succeeded. None: this replica does not lead.
        self.unchecked: list[tuple[Gang, Metadata]] | None = None

    def keep(self, gang: Gang, lost: Metadata, room: Assignment | None, now: float) -> None:
        if self.unchecked is None or not gang.needed:
            return
        self.unchecked.append((gang, lost))
        lacking = gang.needed - len(gang.pending) - sum(g is gang for g in self.gangs.values())
        if room and not room.fault and lacking > 0:
            kept = replace(room, is_reserved=True)
            self._holds.keep(hold := Hold(HoldKind.VACANCY, lost, kept, now + VACANCY_SECONDS))
            self.gangs[hold.key] = gang

    def review(self) -> None:
        """A gang that is complete again goes before its equals, and so needs the holds no more."""
        for key, gang in list(self.gangs.items()):
            if not gang.staying or len(gang.pending) >= gang.needed:
                self.release(key)

    def release(self, key: str) -> None:
        del self.gangs[key]
        self._holds.release(key)

    def step_down(self) -> None:
        self.unchecked = None
        for key in list(self.gangs):
            self.release(key)
