"""A figure that cannot be true is dropped and counted. It ends nothing and evicts nobody."""

import asyncio
import math
import random
import struct
import time
from collections import Counter

import msgspec
import pytest
from msgspec.structs import replace

from gpuslice.gpus.inventory import Inventory
from nodeagent.core.device import Device, Gauges, PollResult, Process, Units
from nodeagent.core.device_health import DeviceHealth
from nodeagent.core.masks import choose_parts
from nodeagent.core.offer import offer
from nodeagent.core.plausibility import checked_poll
from nodeagent.core.report import report
from nodeagent.core.settings import NodeSettings
from nodeagent.core.usage import NO_POD, Owner, Usage, Use, attribute
from nodeagent.core.watchdog import Watchdog
from nodeagent.devices.protocol import ReaderConfig
from nodeagent.devices.reader import Reader
from nodeagent.host.files import Host
from nodeagent.host.limiter_files import LimiterFiles
from nodeagent.loops.adviser import Adviser
from tests.limiter.container import Program
from tests.seeds import seeds
from tests.standins.compiler import cuda_caller
from tests.standins.host import GIB, MI300X, MIB, RX_7900_XTX, STRIX_HALO
from tests.unit.nodeagent.shares import GPU, share
from tests.unit.nodeagent.test_processes import device, shows
from tests.waiting import eventually

WRAPPED = (1 << 64) - 4096
KFD = "sys/class/kfd/kfd/proc"
DEVICE = Device(
    id="gpu", vendor="amd", model="any", memory_bytes=24000 * MIB, units=Units(96, 2, 1)
)


async def test_kfd_s_counter_wraps_on_an_apu(host, discover, dropped):
    host.add_amd(STRIX_HALO)
    host.add_drm_client(10, gtt=5 * GIB)
    for pid in (10, 11):
        host.write(f"{KFD}/{pid}/vram_4001", WRAPPED)
    await shows(await discover(), {10: 5 * GIB, 11: None})
    assert dropped.keys() == {"process_memory"}


async def test_fdinfo_s_counters_wrap(host, discover, dropped):
    host.add_amd(RX_7900_XTX)
    host.add_drm_client(10, vram=25 * GIB)
    host.write(f"{KFD}/10/vram_4001", 2 * GIB)
    host.add_drm_client(11, vram=WRAPPED)
    host.add_drm_client(12, vram=GIB, shared_vram=WRAPPED)
    discovery = await discover()
    await shows(discovery, {10: 2 * GIB, 11: None, 12: GIB})
    assert dropped.keys() == {"process_memory"}
    await eventually(lambda: device(discovery).gauges.processes[12].load == 0)
    host.add_drm_client(12, vram=GIB, gfx_ns=WRAPPED)
    await eventually(lambda: dropped["process_utilization"])


async def test_processes_that_together_hold_more_than_the_gpu_has(host, discover, dropped):
    host.add_amd(RX_7900_XTX)
    for pid in (10, 11):
        host.add_drm_client(pid, vram=20 * GIB)
    assert device(await discover()).gauges.processes is None
    assert dropped.keys() == {"process_memory_total"}


async def test_what_only_exceeds_the_offered_size_is_believed(host, discover, dropped):
    host.add_amd(MI300X, bus=5, partitions=8)
    host.add_amd(STRIX_HALO)
    host.add_drm_client(10, vram=30 * GIB)
    host.add_drm_client(11, render=136, gtt=100 * GIB)
    discovery = await discover()
    await shows(discovery, {10: 30 * GIB})
    await shows(discovery, {11: 100 * GIB}, 8)
    assert not dropped


async def test_sysfs_and_amdsmi(host, discover, dropped):
    files = {
        "mem_info_vram_used": WRAPPED,
        "gpu_busy_percent": 65535,
        "hwmon/hwmon3/temp1_input": 511000,
        "hwmon/hwmon3/power1_average": WRAPPED,
        "numa_node": WRAPPED,
    }
    host.add_amd(RX_7900_XTX, bank=WRAPPED, **files)
    host.install_amdsmi("Radeon", vram=1)
    discovery = await discover()
    (gpu,) = discovery.inventory.gpus
    assert (gpu.memory_mib, gpu.healthy, gpu.numa_node) == (24560, True, None)
    assert replace(device(discovery).gauges, at=0) == Gauges()
    kinds = {"memory_size", "memory_used", "utilization", "temperature", "power", "numa_node"}
    assert dropped.keys() == kinds


async def test_an_amd_gpu_with_no_possible_size(host, discover, dropped):
    host.add_amd(RX_7900_XTX, bus=3, mem_info_vram_total=WRAPPED)
    host.add_amd((RX_7900_XTX[0] | {"simd_count": (1 << 32) - 1}, RX_7900_XTX[1]), bus=4)
    host.add_amd(RX_7900_XTX, bus=5)
    host.add_amd(STRIX_HALO, mem_info_gtt_total=WRAPPED)
    assert [gpu.problem for gpu in (await discover()).inventory.gpus] == [
        "the driver reports an impossible memory size",
        "the driver reports an impossible compute size",
        "the driver reports an impossible memory size",
        "",
    ]
    assert dropped.keys() == {"memory_size", "compute_size"}


async def test_nvml_s_gauges(host, discover, dropped):
    host.install_nvidia()
    (gpu,) = host.add_nvidia()
    program = Program([cuda_caller()], {"LD_LIBRARY_PATH": host.libraries})
    program.ask("plain 1024")
    gpu.used = gpu.misreported_bytes = -4096 - GIB
    gpu.load = gpu.celsius = gpu.milliwatts = (1 << 32) - 1
    discovery = await discover()
    assert replace(device(discovery).gauges, at=0) == Gauges(
        processes={program.process.pid: Process()}
    )
    of_gpu = {"memory_used", "utilization", "temperature", "power"}
    assert dropped.keys() == of_gpu | {"process_memory", "process_utilization"}
    assert discovery.inventory.gpus[0].healthy
    program.kill()


@pytest.mark.parametrize(
    ("field", "value"),
    [("total", -4096), ("total", 0), ("reserved", 24000 * MIB), ("reserved", 24001 * MIB)],
)
async def test_an_nvidia_gpu_keeps_its_size(host, discover, dropped, field, value):
    host.install_nvidia()
    bad, _ = host.add_nvidia(count=2)
    discovery = await discover()
    sizes, before = set(), getattr(bad, field)
    discovery.on_update.append(lambda: sizes.add(discovery.inventory.gpus[0].memory_mib))
    setattr(bad, field, value)
    await eventually(lambda: [gpu.healthy for gpu in discovery.inventory.gpus] == [False, True])
    setattr(bad, field, before)
    await eventually(lambda: discovery.inventory.gpus[0].healthy)
    assert (sizes, dropped.keys()) == ({24000}, {"memory_size"})


async def test_mig_instances_with_one_id(host, discover, dropped):
    host.install_nvidia()
    host.add_nvidia(81559, count=2)
    one, other = host.cut_nvidia(0, "3g.40gb", "3g.40gb")
    one.uuid = other.uuid
    gpus = (await discover()).inventory.gpus
    assert [gpu.problem for gpu in gpus] == ["the driver reports an impossible id", ""]
    assert dropped.keys() == {"id"}


@pytest.mark.parametrize("line", [b'{"gpus": {"0": {"id": 7}}}\n', b"x" * 100 + b"\n", b'"0'])
async def test_a_line_that_cannot_be_read_counts_as_a_crash(line):
    rounds, lines = [], asyncio.StreamReader(limit=64)
    lines.feed_data(line)
    lines.feed_eof()
    await Reader(ReaderConfig("amd", NodeSettings(), "/", 1), str, rounds.append)._listen(lines)
    assert rounds == [PollResult(problem="the driver's library crashed")]


class Ledgers:
    """Those of a GPU's containers, and the adviser that reads them."""

    def __init__(self, root, shares):
        self._root, self.dropped = root, Counter()
        files = LimiterFiles(Host(root), "/state")
        for each in shares:
            files.prepare([each], [DEVICE])
        self.adviser = Adviser(
            files, NodeSettings(), 8, lambda _, figure: self.dropped.update([figure])
        )

    def write(self, pod, counted=0, starved_for=0, starved_in=0):
        starved_at = int((time.monotonic() + starved_in) * 1e9)
        with (self._root / f"state/containers/{pod}/app/ledger").open("r+b") as file:
            file.write(struct.pack("=6q", 0, starved_at, starved_for, 2, counted, counted))


BAD_LEDGERS = [
    {"counted": -(1 << 63), "starved_for": MIB},
    {"counted": (1 << 63) - 1, "starved_for": MIB},
    {"starved_for": -1},
    {"starved_for": 16001 * MIB},
    {"starved_for": MIB, "starved_in": 3600},
]
OWNER, BORROWER = share("owner", 16000), share("borrower", 4000, 20000)


@pytest.mark.parametrize("content", BAD_LEDGERS)
def test_an_impossible_ledger_does_not_make_a_gpu_short(tmp_path, content):
    ledgers = Ledgers(tmp_path, [OWNER, BORROWER])
    uses = [Use(OWNER, GIB, 0), Use(BORROWER, 9 * GIB, 0)]
    usage = Usage(GPU, time.monotonic(), uses, 0, 12 * GIB)
    ledgers.write("owner", starved_for=15000 * MIB)
    assert ledgers.adviser.advise([usage]) == {"gpu"}
    ledgers.write("owner", **content)
    assert not ledgers.adviser.advise([usage]) | ledgers.adviser.advise([usage])
    assert ledgers.dropped == {"ledger": 1}


def spoiled(chance, true):
    """The reading with one figure made impossible, and the kind of that figure."""
    most = 512 * GIB if true.unified else true.memory_bytes
    size = chance.choice([-1, most + 1, 1 << 63, WRAPPED, chance.randrange(most + 1, 1 << 70)])
    ratio = chance.choice([-0.01, 1.01, 42949672.95, math.inf, math.nan])
    pid, processes = chance.randrange(3), true.gauges.processes

    def with_gauges(**figures):
        return replace(true, gauges=replace(true.gauges, **figures))

    def with_process(**figures):
        return with_gauges(processes=processes | {pid: replace(processes[pid], **figures)})

    choices = {
        "process_memory": with_process(memory=size),
        "process_memory_total": with_process(memory=most),
        "process_utilization": with_process(load=ratio),
        "memory_used": with_gauges(memory_used=size),
        "utilization": with_gauges(load=ratio),
        "temperature": with_gauges(celsius=chance.choice([511, math.nan])),
        "power": with_gauges(watts=ratio * 1e4),
        "numa_node": replace(true, numa_node=size),
        "memory_size": replace(true, memory_bytes=chance.choice([-1, 0, 4096, WRAPPED])),
        "compute_size": replace(true, units=Units(*chance.choice([(size, 2), (96, size)]), 1)),
        "id": replace(true, id=""),
    }
    return chance.choice(list(choices.items()))


@pytest.mark.parametrize("seed", seeds(10, quick=10))
def test_no_run_of_impossible_figures_evicts_a_pod(tmp_path, seed):
    """One pod borrows what nobody needs. With no grace period, one wrong verdict would show."""
    chance, settings = random.Random(seed), NodeSettings(grace_seconds=0)
    owners = [Owner("owner", "id-owner"), Owner("borrower", "id-borrower"), NO_POD]
    ledgers = Ledgers(tmp_path, [OWNER, BORROWER])
    health, watchdog, dropped = DeviceHealth(0, {}), Watchdog(settings, 8), []
    for number in range(100):
        held = [chance.randrange(1, most) * MIB for most in (8000, 12000, 2000)]
        processes = {pid: Process(size, chance.random()) for pid, size in enumerate(held)}
        gauges = Gauges(sum(held), 0.5, 60, 200, processes, time.monotonic())
        seen = replace(DEVICE, unified=bool(seed % 2), gauges=gauges)
        figure, seen = spoiled(chance, seen) if number else (None, seen)
        ledgers.write("owner", **chance.choice(BAD_LEDGERS))

        dropped.clear()
        checked = checked_poll(PollResult({"0": seen}), 512 * GIB, lambda _, f: dropped.append(f))
        assert dropped == [figure] * bool(figure)
        health.update("amd", checked, 0)
        (listed,) = health.devices(0)
        (gpu,) = gpus = offer([listed], settings, 512 << 10)
        assert msgspec.json.decode(msgspec.json.encode(Inventory(gpus=gpus)), type=Inventory)
        assert (gpu.memory_mib, len(choose_parts(listed.units, 50, []))) == (24000, 24)

        usage = attribute(gpu, listed.gauges, [OWNER, BORROWER], owners.__getitem__, 0)
        assert all(use.memory in (None, size) for use, size in zip(usage.uses, held, strict=False))
        assert report([usage], {})
        is_starved = bool(ledgers.adviser.advise([usage]))
        assert watchdog.judge(usage, time.monotonic(), is_starved=is_starved) == ([], None, "")
    assert ledgers.dropped
