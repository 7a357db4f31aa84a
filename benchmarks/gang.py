"""The time to bind a gang, against as many single pods, from the first pod's creation."""

import random
import time
from typing import Annotated, NamedTuple

import typer

from benchmarks import fleet
from benchmarks.decisions import PODS
from benchmarks.processes import settle
from benchmarks.progress import progress_of, until
from benchmarks.recount import recount
from benchmarks.spread import TURNS, ratios, spread
from benchmarks.topology import NODES_A_RACK, RACK
from gpuslice.objects import names
from gpuslice.requests.gangs import MAX_GANG_SIZE
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.program import command, for_each, run
from gpuslice_cli.localcluster.cluster import LocalCluster

_PATIENCE_SECONDS = 120


class Turn(NamedTuple):
    seconds: float
    allocated_mib: int


async def _turn(cluster: LocalCluster, name: str, count: int, marks: dict[str, str]) -> Turn:
    api, chance = cluster.api, random.Random(1)
    pods = [fleet.pod(f"{name}-{number}", chance, fleet.share(chance)) for number in range(count)]
    for pod in pods:
        pod["metadata"]["annotations"] |= marks
    async with progress_of(api) as progress:
        await settle(cluster)
        started = time.monotonic()
        await for_each(pods, lambda pod: api.call("POST", PODS, pod), 16)
        if not await until(lambda: len(progress.bound_at) == count, _PATIENCE_SECONDS):
            raise Failure(f"{len(progress.bound_at)} of {count} bound in {_PATIENCE_SECONDS} s")
    allocated = await recount(api)
    if overbooked := allocated.overbooked():
        raise Failure(f"overbooked: {overbooked}")
    await api.call("DELETE", PODS, fleet.NOW)
    seconds = max(progress.bound_at.values()) - started
    print(f"{name:10}{seconds:6.1f} s; {len(progress.refused)} refused first", flush=True)
    return Turn(seconds, allocated.memory.total())


async def measure(nodes: int, pods: int, turns: int) -> list[tuple[Turn, ...]]:
    """Returns each turn's single pods, its gang, and its gang that requires a rack."""
    results = []
    async with fleet.cluster_of(nodes, nodes_a_rack=NODES_A_RACK) as cluster:
        for turn in range(turns):
            gang = {names.GANG: f"gang-{turn}", names.GANG_SIZE: str(pods)}
            within = gang | {names.GANG: f"within-{turn}", names.GANG_WITHIN: RACK}
            kinds = {"single": {}, "gang": gang, "within": within}.items()
            results.append(
                tuple([await _turn(cluster, f"{k}-{turn}", pods, marks) for k, marks in kinds])
            )
    singles, *gangs = ([turn.seconds for turn in kind] for kind in zip(*results, strict=True))
    print(f"{pods} pods on {nodes} nodes: singly {spread(singles, 1)} s")
    for label, times in zip(("a gang", "one that requires a rack"), gangs, strict=True):
        print(f"{label}: {spread(times, 1)} s, or {spread(ratios(times, singles))} of single pods")
    return results


def main(
    nodes: Annotated[int, typer.Option(min=1, help="Of 8 GPUs each.")] = 1000,
    pods: Annotated[int, typer.Option(min=2, max=MAX_GANG_SIZE)] = 256,
    turns: Annotated[int, typer.Option(min=1)] = TURNS,
) -> None:
    run(measure(nodes, pods, turns), stopped_status=130)


if __name__ == "__main__":
    command(main)()
