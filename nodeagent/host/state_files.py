"""What the agent records in its stateDir, so as to know it after a restart."""

import contextlib
import logging
from pathlib import Path

import msgspec

from gpuslice.runtime.errors import Failure
from nodeagent.core.claimed import Prepared
from nodeagent.host.files import read_state, write_atomically

log = logging.getLogger(__name__)


class SavedClock(msgspec.Struct, frozen=True):
    seconds: int
    gang: str


class IdleFile:
    """The idle clocks, where no pod's author can reach them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._has_failed = False

    def read(self) -> dict[str, SavedClock]:
        """Returns the clocks by the pod's uid."""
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


class ClaimRecords:
    """The prepared claims. The kubelet asks for each only once, even if the agent restarts."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @property
    def ever_used(self) -> bool:
        return self._folder.is_dir()

    def begin(self) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            log.warning("no claim can be prepared: %s (setting stateDir)", error)

    def read(self) -> dict[str, Prepared]:
        """A record that cannot be read keeps its claim's files, but limits nobody."""
        found = {}
        for file in self._folder.glob("*.json"):
            try:
                found[file.stem] = msgspec.json.decode(file.read_bytes(), type=Prepared)
            except (OSError, msgspec.DecodeError) as error:
                log.error("cannot read %s: %s. Restart that claim's pods", file, error)
                found[file.stem] = Prepared(1, "", "", file.stem, ())
        return found

    def write(self, claim: Prepared) -> None:
        try:
            write_atomically(self._folder / f"{claim.uid}.json", msgspec.json.encode(claim))
        except OSError as error:
            raise Failure(f"cannot record the claim: {error} (setting stateDir)") from None

    def remove(self, uid: str) -> None:
        try:
            (self._folder / f"{uid}.json").unlink(missing_ok=True)
        except OSError as error:
            raise Failure(f"cannot forget the claim: {error} (setting stateDir)") from None
