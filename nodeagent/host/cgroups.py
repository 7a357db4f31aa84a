"""A running container's cgroup and processes, as the kernel shows them."""

import os
from pathlib import Path

from nodeagent.core.usage import POD_CGROUP
from nodeagent.host.sysfs import text_in


class Cgroups:
    """Version 2 of the cgroup tree, which the driver's and the kernel's limits need."""

    def __init__(self, sys: Path) -> None:
        self.root = sys / "fs/cgroup"

    @property
    def is_unified(self) -> bool:
        return (self.root / "cgroup.controllers").exists()

    def of_container(self, pod_uid: str, container_id: str) -> Path | None:
        """Returns the cgroup with its processes. A limit higher up would show it the whole GPU."""
        for parent, names, _ in os.walk(self.root):
            for name in names:
                if container_id in name and "conmon" not in name:
                    found = Path(parent, name)
                    # crun keeps the processes one level down.
                    return found / "container" if (found / "container").is_dir() else found
            names[:] = [name for name in names if _may_hold(name, pod_uid)]
        return None

    def has_dmem_region(self, region: str) -> bool:
        return region in text_in(self.root / "dmem.capacity").split()

    def set_dmem_max(self, cgroup: Path, region: str, size: int) -> None:
        if not (cgroup / "dmem.max").exists():
            # systemd does not hand this controller down.
            for ancestor in reversed(cgroup.relative_to(self.root).parents):
                (self.root / ancestor / "cgroup.subtree_control").write_text("+dmem")
        (cgroup / "dmem.max").write_text(f"{region} {size}")


def _may_hold(name: str, pod_uid: str) -> bool:
    pod = POD_CGROUP.search(name)
    return not pod or pod[1].replace("_", "-") == pod_uid


class ContainerRoots:
    """Reaches a running container's own mounts, through one of its processes."""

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
