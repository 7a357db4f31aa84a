"""Reaches a running container's own mounts, through one of its processes."""

from pathlib import Path

from nodeagent.host.sysfs import text_in


class ContainerRoots:
    def __init__(self, proc: Path) -> None:
        self._proc = proc
        self._processes: dict[str, Path] = {}

    def of(self, container_id: str) -> Path | None:
        if not container_id:
            return None
        known = self._processes.get(container_id)
        if not known or not _is_in(known, container_id):
            self._processes = {key: p for key, p in self._processes.items() if _is_in(p, key)}
            every = self._proc.glob("[0-9]*")
            if not (known := next((p for p in every if _is_in(p, container_id)), None)):
                return None
            self._processes[container_id] = known
        return known / "root"


def _is_in(process: Path, container_id: str) -> bool:
    cgroups = text_in(process / "cgroup")
    # CRI-O's monitor has the container's id in its cgroup, and the host's root.
    return container_id in cgroups and "conmon" not in cgroups
