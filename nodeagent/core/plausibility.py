"""Drops the figures that cannot be true. Counters underflow, and containers write their ledgers."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from gpuslice.objects.units import MAX_MEMORY_MIB, MIB
from nodeagent.core.device import Device, Gauges, PollResult, Process, memory_of
from nodeagent.core.shares import Share
from nodeagent.limiter.formats import Account

Number = TypeVar("Number", int, float)
# Takes the GPU's id, and the kind of figure.
OnDropped = Callable[[str, str], None]

MOST_BYTES = MAX_MEMORY_MIB * MIB
_MOST_CELSIUS = 200
_MOST_WATTS = 10_000
_MOST_UNITS = 4096
# As many as Linux supports.
_NUMA_NODES = 1024


class Checker:
    """Notes the kind of each figure that it drops."""

    def __init__(self) -> None:
        self.dropped: list[str] = []

    def within(
        self, figure: str, value: Number | None, most: float, least: float = 0
    ) -> Number | None:
        """Returns None, which is unknown, for a value outside these bounds."""
        if value is None or least <= value <= most:
            return value
        self.dropped.append(figure)
        return None


def is_size(size: int) -> bool:
    return MIB <= size <= MOST_BYTES


def checked_poll(seen: PollResult, ram_bytes: int, on_dropped: OnDropped) -> PollResult:
    """A GPU that cannot be as it is described counts as unreadable, and so takes no new pods."""
    read = [each for each in seen.gpus.values() if isinstance(each, Device)]
    ids = Counter(part.id for each in read for part in (each, *each.instances))
    gpus = dict(seen.gpus)
    for key, answer in seen.gpus.items():
        if not isinstance(answer, Device):
            continue
        for part in (answer, *answer.instances):
            is_named = part.id and ids[part.id] == 1
            if figure := (_flaw_in(part, ram_bytes) if is_named else "id"):
                on_dropped(answer.id, figure)
                gpus[key] = f"the driver reports an impossible {figure.replace('_', ' ')}"
                break
        else:
            gpus[key] = _checked_device(answer, ram_bytes, on_dropped)
    return replace(seen, gpus=gpus)


def _flaw_in(device: Device, ram_bytes: int) -> str:
    size = device.memory_bytes
    if size is None:
        has_size = device.unified and ram_bytes <= MOST_BYTES
    else:
        # With MIG on, the memory is that of its instances.
        has_size = is_size(size) or (size == 0 and bool(device.instances or device.problem))
    if not has_size:
        return "memory_size"
    units = device.units
    if not 1 <= device.compute_percent <= 100 or (
        units and not 1 <= units.step <= units.count <= _MOST_UNITS
    ):
        return "compute_size"
    return ""


def _checked_device(device: Device, ram_bytes: int, on_dropped: OnDropped) -> Device:
    checker = Checker()
    # Where the RAM is unknown, only the bound on every GPU is left.
    of_ram = (ram_bytes or MOST_BYTES) * device.unified
    most = min(max(device.memory_bytes or 0, device.physical_bytes, of_ram), MOST_BYTES)
    checked = replace(
        device,
        numa_node=checker.within("numa_node", device.numa_node, _NUMA_NODES - 1),
        gauges=_checked_gauges(device.gauges, most, checker),
        instances=tuple(_checked_device(each, ram_bytes, on_dropped) for each in device.instances),
        dropped=(),
    )
    for figure in (*device.dropped, *checker.dropped):
        on_dropped(device.id, figure)
    return checked


def _checked_gauges(gauges: Gauges, most_bytes: int, checker: Checker) -> Gauges:
    processes = gauges.processes and {
        pid: _checked_process(each, most_bytes, checker) for pid, each in gauges.processes.items()
    }
    known = [each for each in (processes or {}).values() if each.memory is not None]
    # Nothing tells which of them is wrong.
    if checker.within("process_memory_total", memory_of(known), most_bytes) is None:
        processes = None
    return replace(
        gauges,
        memory_used=checker.within("memory_used", gauges.memory_used, most_bytes),
        load=checker.within("utilization", gauges.load, 1),
        celsius=checker.within("temperature", gauges.celsius, _MOST_CELSIUS, -_MOST_CELSIUS),
        watts=checker.within("power", gauges.watts, _MOST_WATTS),
        processes=processes,
    )


def _checked_process(process: Process, most_bytes: int, checker: Checker) -> Process:
    memory = checker.within("process_memory", process.memory, most_bytes)
    load = checker.within("process_utilization", process.load, 1)
    allocated, shared = (
        max(0, min(part, memory or 0)) for part in (process.allocated, process.shared)
    )
    return replace(process, memory=memory, load=load, shared=shared, allocated=allocated)


def is_possible(account: Account, share: Share, latest: float) -> bool:
    """The limiter waits only for memory within the share. latest: a time that has yet to come."""
    return (
        0 <= account.bytes <= MOST_BYTES
        and 0 <= account.starved_for <= share.limit
        and 0 <= account.starved_at <= latest
    )
