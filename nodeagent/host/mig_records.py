"""Which of a GPU's MIG instances the agent has created. The driver keeps no such mark."""

from pathlib import Path

import msgspec

from nodeagent.host.files import read_state, write_atomically
from nodeagent.host.sysfs import text_in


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
        stored = read_state(file, _Stored, "no instance counts as ours")
        # By the placement's id. None survives a reboot, and another can get the same id and UUID.
        self.instances = stored.instances if stored and stored.boot == self._boot else {}

    def store(self, instances: dict[str, Created]) -> None:
        """Raises OSError."""
        if instances != self.instances:
            write_atomically(self._file, msgspec.json.encode(_Stored(self._boot, instances)))
            self.instances = instances
