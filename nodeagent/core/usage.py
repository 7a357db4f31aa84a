"""Whose processes use a GPU. Amounts are bytes, and None is unknown."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from gpuslice.gpus.inventory import Gpu
from gpuslice.objects.units import MIB
from nodeagent.core.device import Gauges, Process, memory_of
from nodeagent.core.shares import Share

Number = TypeVar("Number", int, float)

# With cgroupfs .../podUID/ID, and with systemd ...-podU_I_D.slice/RUNTIME-ID.scope.
POD_CGROUP = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})(?:\.slice)?")
_CONTAINER_CGROUP = re.compile(POD_CGROUP.pattern + r"[/:](?:[a-z-]+[-:])?([0-9a-f]{64})")
# Less than one step counts as nothing, or an idle X server would keep out every whole-GPU pod.
STEP_MIB = 256
# In readings.
_TO_RISE = 2
_TO_FALL = 30
_GROWTH = 1.1


class Owner(NamedTuple):
    pod_uid: str
    container_id: str


NO_POD = Owner("", "")


def owner_in(cgroup_file: str) -> Owner | None:
    """Reads the text of /proc/PID/cgroup, of either version."""
    if found := _CONTAINER_CGROUP.search(cgroup_file):
        return Owner(found[1].replace("_", "-"), found[2])
    return NO_POD if cgroup_file else None


class Use(NamedTuple):
    share: Share
    memory: int | None
    load: float | None


class Usage(NamedTuple):
    gpu: Gpu
    at: float
    uses: list[Use]
    # Less what the settings keep back for unmanaged processes.
    outside: int | None
    # Of what can be allocated. Unified memory can be overdrawn.
    free: int | None
    # By uid, whether a pod with a share has used compute. One whose use is unknown is left out.
    busy: Mapping[str, bool] = {}
    # By container id, what its limiter has counted, with any allocation that waits. A container
    # whose limiter has never seen an allocation is left out: its program may bypass that.
    counted: Mapping[str, int] = {}

    def is_whole(self, share: Share) -> bool:
        return share.memory >= self.gpu.memory_mib * MIB

    def is_enforced(self, share: Share) -> bool:
        return not (self.is_whole(share) or share.is_inherited)

    def forgotten(self) -> "Usage":
        return Usage(
            self.gpu, self.at, [Use(use.share, None, None) for use in self.uses], None, None
        )


def attribute(
    gpu: Gpu,
    gauges: Gauges,
    shares: Sequence[Share],
    owner_of: Callable[[int], Owner | None],
    reserved: int,
    launched: Mapping[str, bool] = {},
) -> Usage:
    """Divides a reading among the shares.

    launched: by container id, whether its limiter has seen a launch since the last reading. A
    container in which none was ever seen is left out.
    """
    if gauges.processes is None:
        return Usage(gpu, gauges.at, [Use(share, None, None) for share in shares], None, None)
    by_container: dict[str, list[Process]] = {
        share.container_id: [] for share in shares if share.container_id
    }
    # A process shows before the pod's status names its container.
    starting = {share.pod.uid for share in shares if not share.container_id}
    unmanaged, unassigned, is_complete = [], [], True
    loads: dict[str | None, list[float | None]] = {}
    for share in shares:
        if launched.get(share.container_id):
            loads[share.pod.uid] = [True]
    owned = [(owner_of(pid), process) for pid, process in gauges.processes.items()]
    for owner, process in _metered(owned, gauges.load, launched):
        work = process.codes_video or process.load
        loads.setdefault(owner.pod_uid if owner else None, []).append(work)
        if not owner:
            is_complete = False
            unassigned.append(process)
        elif owner.container_id in by_container:
            by_container[owner.container_id].append(process)
        elif owner.pod_uid not in starting:
            unmanaged.append(process)
        else:
            unassigned.append(process)

    def use_of(share: Share) -> Use:
        processes = by_container.get(share.container_id)
        if processes is None or not (processes or is_complete):
            return Use(share, None, None)
        load = _total((each.load for each in processes), 0.0)
        return Use(share, memory_of(processes), load and min(load, 1))

    outside = memory_of(unmanaged)
    taken = _total(map(memory_of, (*by_container.values(), unmanaged, unassigned)), 0)
    unnoticed = min(outside or 0, reserved)
    uids = {share.pod.uid for share in shares}
    is_video_untraced = gauges.codes_video and not any(p.codes_video for _, p in owned)
    return Usage(
        gpu,
        gauges.at,
        list(map(use_of, shares)),
        outside - unnoticed if outside is not None and (outside or is_complete) else None,
        None if taken is None else gpu.memory_mib * MIB + unnoticed - taken,
        dict.fromkeys(uids, True) if is_video_untraced else _busy_pods(uids, loads, gauges.load),
    )


def _metered(
    owned: Sequence[tuple[Owner | None, Process]],
    of_gpu: float | None,
    launched: Mapping[str, bool],
) -> list[tuple[Owner | None, Process]]:
    """Divides the load that the driver traces to no process among those that can have caused it."""
    traced = sum(process.load or 0 for _, process in owned)
    unmetered = [owner for owner, process in owned if process.is_unmetered]
    states = {owner: launched.get(owner.container_id) if owner else None for owner in unmetered}
    suspects = [owner for owner in unmetered if states[owner] is not False]
    if not suspects and not traced:
        # A kernel can run long after its launch.
        suspects = unmetered
    is_clear = all(states[owner] for owner in suspects) or (len(set(suspects)) == 1 and not traced)

    def load_of(owner: Owner | None, process: Process) -> float | None:
        if of_gpu is None or (of_gpu and owner in suspects and not is_clear):
            return process.load or None
        part = max(of_gpu - traced, 0) / len(suspects) if owner in suspects else 0
        return (process.load or 0) + part

    return [
        (owner, replace(process, load=load_of(owner, process)) if process.is_unmetered else process)
        for owner, process in owned
    ]


def _busy_pods(
    uids: set[str], loads: Mapping[str | None, list[float | None]], of_gpu: float | None
) -> dict[str, bool]:
    """`loads` has those of the processes by their pod's uid, or by None if that is unknown."""
    # A burst, or a process that has ended since, may show only in the GPU's own figure. It could
    # be anyone's, and so could a process with no known owner.
    if of_gpu and not any(map(any, loads.values())):
        return dict.fromkeys(uids, True)
    possible = {uid: loads.get(uid, []) + loads.get(None, []) for uid in uids}
    return {uid: any(own) for uid, own in possible.items() if any(own) or None not in own}


def _total(amounts: Iterable[Number | None], zero: Number) -> Number | None:
    total = zero
    for amount in amounts:
        if amount is None:
            return None
        total += amount
    return total


class UnmanagedMemory:
    """Damps what unmanaged processes hold of one GPU, since each change is a write to the GPUNode.

    It rises soon, with room for growth, and falls late.
    """

    def __init__(self) -> None:
        self.mib = 0
        self._recent: deque[int] = deque(maxlen=_TO_FALL)

    def update(self, held: int | None) -> None:
        if held is None:
            return
        self._recent.append(_rounded(held / MIB) if held >= STEP_MIB * MIB else 0)
        lately = min(list(self._recent)[-_TO_RISE:])
        if lately > self.mib:
            self.mib = max(lately, _rounded(self.mib * _GROWTH))
        elif len(self._recent) == _TO_FALL and _rounded(max(self._recent) * _GROWTH) < self.mib:
            self.mib = max(self._recent)
            self._recent = deque([self.mib], _TO_FALL)


def _rounded(mib: float) -> int:
    return math.ceil(mib / STEP_MIB) * STEP_MIB
