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
from gpuslice.objects import names
from gpuslice.requests.gangs import MAX_GANG_SIZE
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.program import command, for_each, run
from gpuslice_cli.localcluster.cluster import LocalCluster

_PATIENCE_SECONDS = 120


class Turn(NamedTuple):
    seconds: float
    allocated_mib: int


async def _turn(cluster: LocalCluster, name: str, count: int, *, is_gang: bool) -> Turn:
    api, chance = cluster.api, random.Random(1)
    pods = [fleet.pod(f"{name}-{number}", chance, fleet.share(chance)) for number in range(count)]
    for pod in pods if is_gang else ():
        pod["metadata"]["annotations"] |= {names.GANG: name, names.GANG_SIZE: str(count)}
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


async def measure(nodes: int, pods: int, turns: int) -> list[tuple[Turn, Turn]]:
    """Returns each turn's single pods and its gang."""
    pairs = []
    async with fleet.cluster_of(nodes) as cluster:
        for turn in range(turns):
            singly = await _turn(cluster, f"single-{turn}", pods, is_gang=False)
            pairs.append((singly, await _turn(cluster, f"gang-{turn}", pods, is_gang=True)))
    singles, gangs = [singly.seconds for singly, _ in pairs], [whole.seconds for _, whole in pairs]
    print(
        f"{pods} pods on {nodes} nodes: singly {spread(singles, 1)} s, a gang {spread(gangs, 1)} s"
    )
    print(f"the gang over single pods: {spread(ratios(gangs, singles))}")
    return pairs


def main(
    nodes: Annotated[int, typer.Option(min=1, help="Of 8 GPUs each.")] = 1000,
    pods: Annotated[int, typer.Option(min=2, max=MAX_GANG_SIZE)] = 256,
    turns: Annotated[int, typer.Option(min=1)] = TURNS,
) -> None:
    run(measure(nodes, pods, turns), stopped_status=130)


if __name__ == "__main__":
    command(main)()
