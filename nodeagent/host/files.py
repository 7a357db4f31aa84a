"""The host's files, as seen from the agent's container."""

import logging
import os
from pathlib import Path, PurePosixPath
from typing import TypeVar

import msgspec

log = logging.getLogger(__name__)

T = TypeVar("T")
_MAX_LINKS = 40


class Host:
    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, *parts: str) -> Path:
        """Follows links as the host would: its /var/run leads to its own /run, not to ours."""
        remaining = list(reversed(PurePosixPath("/".join(parts)).parts))
        reached: list[str] = []
        links = 0
        while remaining:
            name = remaining.pop()
            here = self.root.joinpath(*reached, name.strip("/"))
            if name.startswith("/"):
                reached.clear()
            elif name == "..":
                del reached[-1:]
            elif links < _MAX_LINKS and os.path.islink(here):  # noqa: PTH114 (never raises)
                links += 1
                remaining += reversed(here.readlink().parts)
            else:
                reached.append(name)
        return self.root.joinpath(*reached)

    def name_of(self, path: str) -> str:
        """Returns the host's name for one of our paths."""
        return str("/" / Path(path).relative_to(self.root))


def write_atomically(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Leaves an equal file alone: every change makes the runtime read all CDI specs again."""
    if path.exists() and path.read_bytes() == content:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.tmp")
    temporary.write_bytes(content)
    temporary.chmod(mode)
    temporary.replace(path)


def read_state(path: Path, kind: type[T], consequence: str) -> T | None:
    """Returns None if the JSON file is missing, or with a warning if it cannot be read."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError) as error:
        log.warning("cannot read %s, so %s: %s", path, consequence, error)
        return None
