"""How long people wait: for a burst of pods, and for a freed GPU."""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.decisions import PODS, Decisions, decisions_of
from benchmarks.fleet import NOW
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.objects import names
from gpuslice.runtime.program import command, run
from gpuslice.simulation.fleet import Fleet, GpuGroup, NodeGroup
from gpuslice_cli.localcluster.cluster import local_cluster


def _pod(name: str, memory: str, node: str = "") -> dict[str, Any]:
    return {
        "metadata": {"name": name, "annotations": {names.GPUMEM: memory}},
        "spec": {
            "containers": [{"name": "app", "image": "benchmark"}],
            "nodeSelector": {"kubernetes.io/hostname": node} if node else {},
        },
    }


async def _burst(decisions: Decisions) -> float:
    started = time.monotonic()
    pods = (_pod(f"burst-{number}", "4000", "fleet-0") for number in range(40))
    assert all(await asyncio.gather(*map(decisions.submit, pods)))
    return time.monotonic() - started


async def _handovers(api: Api, decisions: Decisions) -> list[float]:
    """One GPU, passed down a line of pods that each want all of it."""
    assert await decisions.submit(_pod("turn-0", "100%", "single"))
    seconds = []
    for turn in range(1, 21):
        assert not await decisions.submit(_pod(f"turn-{turn}", "100%", "single"))
        bound = decisions.bound(f"turn-{turn}")
        started = time.monotonic()
        await api.call("DELETE", paths.named(PODS, f"turn-{turn - 1}"), NOW)
        await bound
        seconds.append(time.monotonic() - started)
    return seconds


def _summary(seconds: list[float]) -> str:
    return f"median {statistics.median(seconds) * 1e3:.1f} ms, longest {max(seconds) * 1e3:.1f} ms"


def main(nodes: Annotated[int, typer.Option(min=1, help="Of 8 GPUs each.")] = 5000) -> None:
    large = NodeGroup("fleet", [GpuGroup("nvidia", "H100", 80_000, 8)], count=nodes)
    fleet = Fleet([large, NodeGroup("single", [GpuGroup("nvidia", "T4", 15_000)])])

    async def report() -> None:
        with tempfile.TemporaryDirectory(prefix="gpuslice-") as folder:
            started = time.monotonic()
            async with local_cluster(fleet, Path(folder)) as cluster:
                print(f"cluster ready        {time.monotonic() - started:.0f} s, {nodes} nodes")
                async with decisions_of(cluster) as decisions:
                    print(f"40 pods at once      {await _burst(decisions):.2f} s")
                    handovers = await _handovers(cluster.api, decisions)
                    print(f"release to bind      {_summary(handovers)}")

    run(report(), stopped_status=130)


if __name__ == "__main__":
    command(main)()
