"""What the agent costs on a real node with eight stand-in GPUs: when idle, and per container."""

import asyncio
import re
import shutil
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import wrappers_pb2

from benchmarks.node import node_env
from gpuslice.runtime.program import command, run
from nodeagent.host.specs import DRIVER_DEVICE, SHARE_KIND
from nodeagent.kubelet.checkpoint import read_holders
from nodeagent.kubelet.plugin import sockets_in
from nodeagent.kubelet.proto import deviceplugin_pb2 as api
from tests.node import image
from tests.node.workload import Workload

_RUNNING_PODS = 32
_IDLE_SECONDS = 60
_STARTS = 1000
_PLUGIN, _RUNTIME = "/v1beta1.DevicePlugin", "/runtime.v1.RuntimeService"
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


async def _idle(env: Any, label: str) -> None:
    pids = _family(env.node.processes["agent"].inner_pid)
    before = _cpu_seconds(pids)
    for _ in range(_IDLE_SECONDS // 15):
        await env.agent_metric("gpu_healthy")
        await asyncio.sleep(15)
    load = (_cpu_seconds(pids) - before) / _IDLE_SECONDS
    print(f"{label}: {load:.2%} of a core, {_resident_mb(pids):.0f} MB in {len(pids)} processes")


def _field(number: int, *content: bytes | str) -> bytes:
    """Of a protobuf message. Two calls of the runtime's API do not warrant its whole definition."""
    joined = b"".join(each.encode() if isinstance(each, str) else each for each in content)
    tag = wrappers_pb2.UInt32Value(value=number << 3 | 2).SerializeToString()[1:]
    return tag + wrappers_pb2.BytesValue(value=joined).SerializeToString()[1:]


def _creation(sandbox: str, devices: Sequence[str]) -> bytes:
    named = _field(1, _field(1, "measured"))
    # With no log path, the kubelet's clean-up would delete every file of its working directory.
    container = [named, _field(2, _field(1, image.NAME)), _field(11, "measured.log")]
    container += [_field(17, _field(1, device)) for device in devices]
    return (
        _field(1, sandbox)
        + _field(2, *container)
        + _field(3, named, _field(3, "/var/log/measured"))
    )


async def _starts(env: Any) -> tuple[list[float], list[float], list[float]]:
    """Makes the kubelet's calls: to the agent, and for a container with a GPU and one without."""
    folder = env.node.folder / "lib/kubelet/device-plugins"
    holders = read_holders(folder)
    log = env.node.processes["containerd"].log.read_text()
    sandbox = re.findall(r"CreateContainer within sandbox \W+(\w+)", log)[0]
    containerd = env.node.file("/run/containerd/containerd.sock")
    calls, with_gpu, plain = [], [], []
    async with (
        grpc.aio.insecure_channel(f"unix:{sockets_in(folder)[0]}") as agent,
        grpc.aio.insecure_channel(f"unix:{containerd}") as runtime,
    ):

        async def call(channel: Any, method: str, request: bytes) -> tuple[bytes, float]:
            start = time.perf_counter()
            return await channel.unary_unary(method)(request), time.perf_counter() - start

        async def create(*devices: str) -> float:
            request = _creation(sandbox, devices)
            its_id, seconds = await call(runtime, f"{_RUNTIME}/CreateContainer", request)
            await call(runtime, f"{_RUNTIME}/RemoveContainer", its_id)
            await asyncio.sleep(0.02)
            return seconds

        for number in range(_STARTS):
            holder = holders[number % len(holders)]
            next(file for file in env.specs() if holder.device in file.name).unlink()
            shutil.rmtree(env.host.root / "state/containers" / holder.pod_uid)
            plain.append(await create())
            slots = api.SlotIds(ids=holder.slots)
            asked = api.AllocateRequest(containers=[slots]).SerializeToString()
            _, first = await call(agent, f"{_PLUGIN}/Allocate", asked)
            _, second = await call(agent, f"{_PLUGIN}/PreStartContainer", slots.SerializeToString())
            calls.append(first + second)
            with_gpu.append(
                calls[-1] + await create(DRIVER_DEVICE, f"{SHARE_KIND}={holder.device}")
            )
    return calls, with_gpu, plain


def _summary(label: str, times: Sequence[float]) -> float:
    p99 = statistics.quantiles(times, n=100)[98] * 1000
    median = statistics.median(times) * 1000
    print(f"{label} ({len(times)} times): median {median:.1f} ms, p99 {p99:.1f} ms")
    return p99


async def _measure(env: Any) -> None:
    env.host.install_nvidia()
    for number in range(_DRIVER_FILES):
        (env.host.libraries / f"libnvidia-part{number}.so.580.82.07").touch()
    env.host.add_nvidia(81559, "NVIDIA H100 80GB HBM3", count=8)
    env.write_settings()
    await env.node.start_agent("--open-metrics")
    await env.has_slots(256)
    await _idle(env, "Idle, no pods")
    for number in range(_RUNNING_PODS):
        pod = await Workload.in_pod(env, f"running-{number}", gpumem=20000)
        await pod.ask("plain 8000")
    await _idle(env, f"{_RUNNING_PODS} pods that hold memory")
    calls, with_gpu, plain = await _starts(env)
    _summary("The agent's two calls", calls)
    slow = _summary("Those, and creating the container", with_gpu)
    print(f"Added at p99: {slow - _summary('Creating one with no GPU', plain):.1f} ms")


async def _main() -> None:
    async with node_env() as env:
        await _measure(env)


def benchmark() -> None:
    run(_main())


if __name__ == "__main__":
    command(benchmark)()
