"""The idle clocks on disk, where they outlive the agent and no pod's author can reach them."""

import contextlib
import logging
from pathlib import Path

import msgspec

from nodeagent.host.files import read_state, write_atomically

log = logging.getLogger(__name__)


class SavedClock(msgspec.Struct, frozen=True):
    seconds: int
    gang: str


class IdleFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._has_failed = False

    def read(self) -> dict[str, SavedClock]:
        """By the pod's uid."""
        return read_state(self.path, dict[str, SavedClock], "idle times start again") or {}

    def write(self, clocks: dict[str, SavedClock]) -> None:
        if clocks:
            try:
                write_atomically(self.path, msgspec.json.encode(clocks), 0o600)
            except OSError as error:
                if not self._has_failed:
                    log.warning("cannot record idle times: %s (setting stateDir)", error)
                self._has_failed = True
            else:
                self._has_failed = False
                return
        # An older file could have the time of a pod that has been busy since.
        with contextlib.suppress(OSError):
            self.path.unlink()
