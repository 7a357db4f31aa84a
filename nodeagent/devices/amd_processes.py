"""The processes on AMD GPUs. DRM's fdinfo has all memory, Vulkan's too; KFD has ROCm's load."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from nodeagent.core.device import Process, memory_of
from nodeagent.core.plausibility import MOST_BYTES, Checker
from nodeagent.host.sysfs import number_in, text_in

_RENDER_NODE = "/dev/dri/renderD"
_UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
# Looking at every open file of the node is slow, so it waits for a sign, or for this long.
_SEARCH_SECONDS = 60
_SIGN_BYTES = 32 << 20
# The busy time of a client adds up over the GPU's rings, of which there are fewer than this.
_MOST_RINGS = 64
_VIDEO_ENGINES = "engine-enc", "engine-dec", "engine-jpeg", "engine-vpe"


class Target(NamedTuple):
    render_minor: int
    kfd_id: int
    units: int
    pool: str
    # What the GPU says is in use, if it does.
    used: int | None
    # No process can hold more.
    most_bytes: int


class _Client(NamedTuple):
    pid: int
    held: Process
    busy_ns: int
    video_ns: int
    # The kinds of impossible figure that it had.
    dropped: list[str]


class AmdProcesses:
    """One GPU's."""

    def __init__(self, proc: Path, sys: Path) -> None:
        self._proc = proc
        self._kfd = sys / "class/kfd/kfd/proc"
        self._files: set[tuple[int, str]] = set()
        self._kfd_pids: set[int] = set()
        self._unexplained = 0
        self._searched_at = self._read_at = -float(_SEARCH_SECONDS)
        self._earlier: dict[str, _Client] = {}

    def read(self, gpu: Target, checker: Checker) -> dict[int, Process] | None:
        now, kfd_pids = time.monotonic(), set(_numbered(self._kfd))
        for pid in kfd_pids - self._kfd_pids:
            self._files.update(self._files_of(pid, gpu))
        self._kfd_pids = kfd_pids
        clients = self._clients(gpu)
        is_due = now - self._searched_at > _SEARCH_SECONDS
        if is_due or abs(_unexplained(gpu, clients) - self._unexplained) > _SIGN_BYTES:
            pids = _numbered(self._proc)
            if not pids and not self._kfd.is_dir():
                return None
            self._files = {file for pid in pids for file in self._files_of(pid, gpu)}
            clients = self._clients(gpu)
            self._searched_at, self._unexplained = now, _unexplained(gpu, clients)

        processes = self._by_process(clients, now - self._read_at)
        self._earlier, self._read_at = clients, now
        checker.dropped += [figure for each in clients.values() for figure in each.dropped]
        for pid in kfd_pids:
            written = number_in(self._kfd / f"{pid}/vram_{gpu.kfd_id}")
            if written or pid in processes:
                # On an APU, kernels subtract GTT that they never added, and the counter wraps.
                counted = checker.within("process_memory", written, gpu.most_bytes)
                drm = processes.get(pid, Process())
                known = (each for each in (drm.memory, counted) if each is not None)
                # DRM's busy time leaves out ROCm's queues.
                busy = number_in(self._kfd / f"{pid}/stats_{gpu.kfd_id}/cu_occupancy")
                processes[pid] = replace(
                    drm,
                    memory=max(known, default=None),
                    load=drm.load if busy is None else max(busy / gpu.units, drm.load or 0),
                    # KFD counts no buffer that a process has imported.
                    allocated=counted or 0,
                    is_unmetered=busy is None,
                )
        return processes

    def _files_of(self, pid: int, gpu: Target) -> Iterator[tuple[int, str]]:
        node = f"{_RENDER_NODE}{gpu.render_minor}"
        with contextlib.suppress(OSError), os.scandir(f"{self._proc}/{pid}/fd") as files:
            for file in files:
                with contextlib.suppress(OSError):
                    if os.readlink(file) == node:  # noqa: PTH115 (much faster)
                        yield pid, file.name

    def _clients(self, gpu: Target) -> dict[str, _Client]:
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
            checker = Checker()
            held = _held(facts, gpu, checker)
            busy = facts.get("engine-gfx", 0) + facts.get("engine-compute", 0)
            video = sum(ns for name, ns in facts.items() if name.startswith(_VIDEO_ENGINES))
            client = _Client(pid, held, busy, video, checker.dropped)
            clients.setdefault(str(facts["client-id"]), client)
        return clients

    def _by_process(self, clients: dict[str, _Client], seconds: float) -> dict[int, Process]:
        held: dict[int, list[Process]] = {}
        for name, client in clients.items():
            before = self._earlier.get(name)
            load = before and max(0, client.busy_ns - before.busy_ns) / 1e9 / seconds
            codes_video = client.video_ns > before.video_ns if before else False
            process = replace(client.held, load=load, codes_video=codes_video)
            held.setdefault(client.pid, []).append(process)
        return {pid: _together(each) for pid, each in held.items()}


def _held(facts: dict[str, int], gpu: Target, checker: Checker) -> Process:
    pools = ("vram", "gtt") if gpu.pool == "ram" else (gpu.pool,)
    sizes = [facts.get(f"resident-{pool}", facts.get(f"memory-{pool}")) for pool in pools]
    written = None if None in sizes else sum(filter(None, sizes))
    memory = checker.within("process_memory", written, gpu.most_bytes)
    # This counts buffers that are not resident too. If it is impossible, all may be shared.
    shared = sum(facts.get(f"shared-{pool}", 0) for pool in pools)
    checker.within("process_memory", shared, MOST_BYTES)
    return Process(memory, shared=min(shared, gpu.most_bytes if memory is None else memory))


def _together(clients: list[Process]) -> Process:
    """Joins one process's entries, since Vulkan and ROCm can hold the same buffer."""
    loads = [each.load for each in clients if each.load is not None]
    load = sum(loads) if len(loads) == len(clients) else None
    if load and load <= _MOST_RINGS:
        load = min(load, 1)
    shared, codes_video = max(c.shared for c in clients), any(c.codes_video for c in clients)
    return Process(memory_of(clients), load, shared, codes_video=codes_video)


def _numbered(folder: Path) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdecimal()]  # noqa: PTH208
    except OSError:
        return []


def _unexplained(gpu: Target, clients: dict[str, _Client]) -> int:
    return gpu.used - sum(each.held.memory or 0 for each in clients.values()) if gpu.used else 0
