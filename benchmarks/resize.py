"""How long a growth takes from the edit to the running process, on a real node."""

import asyncio
import statistics
import time
from typing import Annotated, Any

import typer

from benchmarks.node import node_env
from gpuslice.kube import paths
from gpuslice.objects import names
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.program import command, run
from tests.node.workload import Workload

_FIRST_MIB, _STEP_MIB = 1000, 10
_PATIENCE_SECONDS = 60


async def _growths(env: Any, count: int) -> list[float]:
    env.host.install_nvidia()
    env.host.add_nvidia(81559, "NVIDIA H100 80GB HBM3")
    env.write_settings()
    # With its default of 2 s between readings.
    await env.node.start_agent()
    await env.has_slots(32)
    pod, times = await Workload.in_pod(env, "pod", gpumem=_FIRST_MIB), []
    for size in range(_FIRST_MIB + _STEP_MIB, _FIRST_MIB + (count + 1) * _STEP_MIB, _STEP_MIB):
        started = time.monotonic()
        change = {"metadata": {"annotations": {names.GPUMEM: str(size)}}}
        await env.api.patch(paths.named(env.pods, "pod"), change)
        while await pod.ask(f"plain {size}") != "0":
            if time.monotonic() > started + _PATIENCE_SECONDS:
                raise Failure(f"the process never got {size} MiB")
        times.append(time.monotonic() - started)
        await pod.ask("free")
        await asyncio.sleep(0.1)
    return times


async def _report(count: int) -> None:
    async with node_env() as env:
        times = await _growths(env, count)
    median, p99 = statistics.median(times), statistics.quantiles(times, n=100)[98]
    print(f"{count} growths: median {median:.3f} s, p99 {p99:.3f} s, longest {max(times):.3f} s")


def main(growths: Annotated[int, typer.Option(min=2, max=5000)] = 300) -> None:
    run(_report(growths), stopped_status=130)


if __name__ == "__main__":
    command(main)()
