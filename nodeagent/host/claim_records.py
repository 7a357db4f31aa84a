"""Prepared claims on disk. The kubelet asks for each only once, even if the agent restarts."""

import logging
from pathlib import Path

import msgspec

from gpuslice.runtime.errors import Failure
from nodeagent.core.claimed import Prepared
from nodeagent.host.files import write_atomically

log = logging.getLogger(__name__)


class ClaimRecords:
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
