"""Replays Alibaba's trace as real pods through the real kube-scheduler."""

import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from benchmarks.decisions import PODS, decisions_of
from benchmarks.manifests import fleet_of, manifest_of
from benchmarks.recount import GpuKey, recount
from extender.simulation import experiment
from gpuslice.kube import paths
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.program import command, for_each, run
from gpuslice.simulation.trace import TraceNode, TracePod, read_rows
from gpuslice_cli.localcluster.cluster import LocalCluster, local_cluster

# Enough to keep the scheduler busy, and few enough to keep the trace's order.
_IN_FLIGHT = 32


class Result(NamedTuple):
    placed: int
    refused: int
    seconds: float
    requested_gpus: float
    placed_gpus: float
    allocated_gpus: float
    gpus: int
    overbooked: list[GpuKey]
    # What gpuslice simulate places of the same pods in the same order.
    offline_gpus: float = 0


async def replay(cluster: LocalCluster, pods: Sequence[TracePod]) -> Result:
    """As in the paper, a pod has one try: one that is refused is deleted."""
    api = cluster.api
    placed: list[TracePod] = []

    async def submit(pod: TracePod) -> None:
        if await decisions.submit(manifest_of(pod)):
            placed.append(pod)
        else:
            await api.call("DELETE", paths.named(PODS, pod.name), {"gracePeriodSeconds": 0})

    async with decisions_of(cluster) as decisions:
        started = time.monotonic()
        await for_each(pods, submit, _IN_FLIGHT)
        seconds = time.monotonic() - started
    count = await recount(api)
    return Result(
        placed=len(placed),
        refused=len(pods) - len(placed),
        seconds=seconds,
        requested_gpus=_gpus(pods),
        placed_gpus=_gpus(placed),
        allocated_gpus=sum(mib / count.capacity[gpu] for gpu, mib in count.memory.items()),
        gpus=len(count.capacity),
        overbooked=count.overbooked(),
    )


def _gpus(pods: Sequence[TracePod]) -> float:
    return sum(pod.num_gpu * pod.gpu_milli for pod in pods) / 1000


def read_trace(traces: Path, variant: str, every: int) -> tuple[list[TraceNode], list[TracePod]]:
    nodes = read_rows(traces / "openb_node_list_gpu_node.csv", TraceNode)
    pods = read_rows(traces / f"openb_pod_list_{variant}.csv", TracePod)
    return nodes[::every], pods[::every]


async def replay_trace(traces: Path, variant: str, every: int) -> Result:
    nodes, pods = read_trace(traces, variant, every)
    _, offline = experiment.run(nodes, pods, "packed")
    pods = [placement.pod for placement in offline]
    with tempfile.TemporaryDirectory(prefix="gpuslice-") as folder:
        async with local_cluster(fleet_of(nodes), Path(folder), progress=_note) as cluster:
            _note(f"Creating {len(pods)} pods")
            result = await replay(cluster, pods)
    return result._replace(offline_gpus=_gpus([each.pod for each in offline if each.node]))


def _note(step: str) -> None:
    print(step, file=sys.stderr)


def main(
    traces: Annotated[Path, typer.Argument(help="The folder with the trace's CSV files.")],
    variant: Annotated[str, typer.Option(help="Which pod list.")] = "default",
    every: Annotated[int, typer.Option(min=1, help="Take each Nth node and pod.")] = 1,
) -> None:
    async def report() -> None:
        result = await replay_trace(traces, variant, every)
        decided = result.placed + result.refused
        print(f"pods             {result.placed} placed, {result.refused} refused")
        print(f"requested        {result.requested_gpus / result.gpus:.2%} of {result.gpus} GPUs")
        print(f"allocated        {result.allocated_gpus / result.gpus:.2%}")
        print(f"offline          {result.offline_gpus / result.gpus:.2%}")
        print(f"pods per second  {decided / result.seconds:.1f}")
        print(f"overbooked       {len(result.overbooked)} GPUs")
        if result.overbooked:
            raise Failure(f"overbooked: {result.overbooked}")

    run(report(), stopped_status=130)


if __name__ == "__main__":
    command(main)()
