"""The processes on AMD cards. DRM's fdinfo has all memory, Vulkan's too; KFD has ROCm's load."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nodeagent.core.device import Process
from nodeagent.host.sysfs import number_in, text_in

_RENDER_NODE = "/dev/dri/renderD"
_UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
# Looking at every open file of the node is slow, so it waits for a sign, or for this long.
_SEARCH_SECONDS = 60
_SIGN_BYTES = 32 << 20


class Target(NamedTuple):
    render_minor: int
    kfd_id: int
    units: int
    pool: str
    # What the card says is in use, if it does.
    used: int | None


class _Client(NamedTuple):
    pid: int
    memory: int | None
    busy_ns: int


class AmdProcesses:
    """One card's."""

    def __init__(self, proc: Path, sys: Path) -> None:
        self._proc = proc
        self._kfd = sys / "class/kfd/kfd/proc"
        self._files: set[tuple[int, str]] = set()
        self._kfd_pids: set[int] = set()
        self._unexplained = 0
        self._searched_at = self._read_at = -float(_SEARCH_SECONDS)
        self._earlier: dict[str, _Client] = {}

    def read(self, card: Target) -> dict[int, Process] | None:
        now, kfd_pids = time.monotonic(), set(_numbered(self._kfd))
        for pid in kfd_pids - self._kfd_pids:
            self._files.update(self._files_of(pid, card))
        self._kfd_pids = kfd_pids
        clients = self._clients(card)
        is_due = now - self._searched_at > _SEARCH_SECONDS
        if is_due or abs(_unexplained(card, clients) - self._unexplained) > _SIGN_BYTES:
            pids = _numbered(self._proc)
            if not pids and not self._kfd.is_dir():
                return None
            self._files = {file for pid in pids for file in self._files_of(pid, card)}
            clients = self._clients(card)
            self._searched_at, self._unexplained = now, _unexplained(card, clients)

        processes = self._by_process(clients, now - self._read_at)
        self._earlier, self._read_at = clients, now
        for pid in kfd_pids:
            counted = number_in(self._kfd / f"{pid}/vram_{card.kfd_id}")
            if counted or pid in processes:
                drm = processes[pid].memory if pid in processes else None
                memory = max((each for each in (drm, counted) if each is not None), default=None)
                # DRM's busy time leaves out ROCm's queues.
                busy = number_in(self._kfd / f"{pid}/stats_{card.kfd_id}/cu_occupancy")
                processes[pid] = Process(memory, busy and busy / card.units)
        return processes

    def _files_of(self, pid: int, card: Target) -> Iterator[tuple[int, str]]:
        node = f"{_RENDER_NODE}{card.render_minor}"
        with contextlib.suppress(OSError), os.scandir(f"{self._proc}/{pid}/fd") as files:
            for file in files:
                with contextlib.suppress(OSError):
                    if os.readlink(file) == node:  # noqa: PTH115 (much faster)
                        yield pid, file.name

    def _clients(self, card: Target) -> dict[str, _Client]:
        """A forked child has its parent's clients, so each counts once."""
        clients: dict[str, _Client] = {}
        for pid, number in sorted(self._files):
            text = text_in(self._proc / f"{pid}/fdinfo/{number}")
            facts = {
                name: int(amount) * _UNITS.get(unit, 1)
                for name, amount, unit in re.findall(r"^drm-([\w-]+):\s+(\d+) ?(\w*)$", text, re.M)
            }
            if "client-id" not in facts:
                self._files.remove((pid, number))
                continue
            pools = ("vram", "gtt") if card.pool == "ram" else (card.pool,)
            sizes = [facts.get(f"resident-{pool}", facts.get(f"memory-{pool}")) for pool in pools]
            memory = None if None in sizes else sum(filter(None, sizes))
            busy = facts.get("engine-gfx", 0) + facts.get("engine-compute", 0)
            clients.setdefault(str(facts["client-id"]), _Client(pid, memory, busy))
        return clients

    def _by_process(self, clients: dict[str, _Client], seconds: float) -> dict[int, Process]:
        processes: dict[int, Process] = {}
        for name, client in clients.items():
            before, so_far = self._earlier.get(name), processes.get(client.pid, Process(0, 0))
            memory = load = None
            if so_far.memory is not None and client.memory is not None:
                memory = so_far.memory + client.memory
            if so_far.load is not None and before:
                load = so_far.load + max(0, client.busy_ns - before.busy_ns) / 1e9 / seconds
            processes[client.pid] = Process(memory, load)
        return processes


def _numbered(folder: Path) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdecimal()]  # noqa: PTH208
    except OSError:
        return []


def _unexplained(card: Target, clients: dict[str, _Client]) -> int:
    return card.used - sum(each.memory or 0 for each in clients.values()) if card.used else 0
