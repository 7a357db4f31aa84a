"""The host's files, as seen from the agent's container."""

import os
from pathlib import Path, PurePosixPath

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
        """The host's name for one of our paths."""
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
