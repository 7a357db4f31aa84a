"""What the agent costs on a real node with eight stand-in cards: when idle, and per container."""

import asyncio
import contextlib
import re
import statistics
import tempfile
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import grpc

from gpuslice.errors import Failure
from gpuslice.program import command, run
from nodeagent.kubelet.checkpoint import read_holders
from nodeagent.kubelet.plugin import SOCKET
from nodeagent.kubelet.proto import deviceplugin_pb2 as api
from tests.node.programs import why_no_node
from tests.node.realnode import real_node
from tests.node.stage import Stage, tenant

_RESIDENTS = 32
_IDLE_SECONDS = 60
_CALLS = 1000
_STARTS = 200
# As many files as NVIDIA's spec mounts for a real driver.
_DRIVER_FILES = 60


def _family(pid: int) -> list[int]:
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for task in tasks for child in task.read_text().split()]
    return [pid, *(each for child in children for each in _family(child))]


def _cpu_seconds(pids: Sequence[int]) -> float:
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return sum(int(tick) for each in fields for tick in each[11:15]) / 100


def _resident_mb(pids: Sequence[int]) -> float:
    pages = (int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)
    return sum(pages) * 4096 / 1e6


async def _idle(stage: Any, label: str) -> None:
    pids = _family(stage.node.processes["agent"].inner_pid)
    before = _cpu_seconds(pids)
    for _ in range(_IDLE_SECONDS // 15):
        await stage.agent_metric("gpu_healthy")
        await asyncio.sleep(15)
    load = (_cpu_seconds(pids) - before) / _IDLE_SECONDS
    print(f"{label}: {load:.2%} of a core, {_resident_mb(pids):.0f} MB in {len(pids)} processes")


async def _calls(stage: Any) -> list[float]:
    """Allocate and PreStartContainer, as the kubelet makes them."""
    folder = stage.node.folder / "lib/kubelet/device-plugins"
    holders = read_holders(folder)
    times = []
    async with grpc.aio.insecure_channel(f"unix:{folder / SOCKET}") as channel:
        methods: list[Any] = [
            channel.unary_unary(f"/v1beta1.DevicePlugin/{name}")
            for name in ("Allocate", "PreStartContainer")
        ]
        for number in range(_CALLS):
            holder = holders[number % len(holders)]
            next(file for file in stage.specs() if holder.ticket in file.name).unlink()
            slots = api.SlotIds(ids=holder.slots)
            start = time.perf_counter()
            await methods[0](api.AllocateRequest(containers=[slots]).SerializeToString())
            await methods[1](slots.SerializeToString())
            times.append(time.perf_counter() - start)
            await asyncio.sleep(0.05)
    return times


def _creations(log: str, name: str) -> list[float]:
    """How long containerd took to create each container of that name. That includes CDI."""
    pattern = rf'time="(\S+)".*CreateContainer within sandbox \\"(\w+).*Name:{name},(.*)'
    begun: dict[str, datetime] = {}
    times = []
    for stamp, sandbox, rest in re.findall(pattern, log):
        if "returns container id" in rest:
            times.append((datetime.fromisoformat(stamp) - begun[sandbox]).total_seconds())
        else:
            begun[sandbox] = datetime.fromisoformat(stamp)
    return times


def _summary(label: str, times: Sequence[float]) -> float:
    p99 = statistics.quantiles(times, n=100)[98] * 1000
    median = statistics.median(times) * 1000
    print(f"{label} ({len(times)} times): median {median:.1f} ms, p99 {p99:.1f} ms")
    return p99


async def _measure(stage: Any) -> None:
    stage.host.install_nvidia()
    for number in range(_DRIVER_FILES):
        (stage.host.libraries / f"libnvidia-part{number}.so.580.82.07").touch()
    stage.host.add_nvidia(81559, "NVIDIA H100 80GB HBM3", count=8)
    stage.write_settings()
    await stage.node.start_agent()
    await stage.has_slots(256)
    await _idle(stage, "Idle, no pods")
    for number in range(_RESIDENTS):
        await stage.create(f"resident-{number}", gpumem=16000)
    for number in range(_RESIDENTS):
        await stage.report(f"resident-{number}")
    await _idle(stage, f"Idle, {_RESIDENTS} pods")
    calls = _summary("The kubelet's two calls", await _calls(stage))

    for number in range(2):
        for name, asks in (("gpu", {"gpumem": 1000}), ("plain", {})):
            spec = {"containers": [tenant(name, then="exit 1")]}
            await stage.create(f"{name}-{number}", spec=spec, **asks)
    log = stage.node.processes["containerd"].log
    while len(_creations(log.read_text(), "gpu")) < _STARTS:
        await asyncio.sleep(10)
    with_gpu = _summary("containerd creates one with a GPU", _creations(log.read_text(), "gpu"))
    plain = _summary("containerd creates one without", _creations(log.read_text(), "plain"))
    print(f"Added at p99: {calls + with_gpu - plain:.1f} ms")


async def _main() -> None:
    if reason := why_no_node():
        raise Failure(reason)
    with tempfile.TemporaryDirectory() as name:
        async with real_node(Path(name)) as node, contextlib.AsyncExitStack() as stack:
            stage = Stage(node, stack, Path(name) / "host")
            await stage.open()
            await _measure(stage)


def benchmark() -> None:
    run(_main())


if __name__ == "__main__":
    command(benchmark)()
