"""Which of a GPU's MIG instances the agent has created. The driver keeps no such mark."""

import logging
from pathlib import Path

import msgspec

from nodeagent.host.files import write_atomically
from nodeagent.host.sysfs import text_in

log = logging.getLogger(__name__)


class Created(msgspec.Struct, frozen=True):
    pod: str
    # The GPU instance's id and the MIG UUID. The UUID is empty while it is being created.
    number: int = 0
    uuid: str = ""


class _Stored(msgspec.Struct):
    boot: str
    instances: dict[str, Created]


class MigRecord:
    def __init__(self, file: Path, proc: Path) -> None:
        self._file = file
        self._boot = text_in(proc / "sys/kernel/random/boot_id")
        # By the placement's id.
        self.instances = self._read()

    def store(self, instances: dict[str, Created]) -> None:
        """Raises OSError."""
        if instances != self.instances:
            write_atomically(self._file, msgspec.json.encode(_Stored(self._boot, instances)))
            self.instances = instances

    def _read(self) -> dict[str, Created]:
        try:
            stored = msgspec.json.decode(self._file.read_bytes(), type=_Stored)
        except FileNotFoundError:
            return {}
        except (OSError, msgspec.DecodeError) as error:
            log.warning("cannot read %s, so no instance counts as ours: %s", self._file, error)
            return {}
        # No instance survives a reboot, and someone else's can get the same id and UUID.
        return stored.instances if stored.boot == self._boot else {}
