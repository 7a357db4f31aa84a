"""The CPU time that each process spends on a pod, from its creation to its bind."""

import random
from collections.abc import Sequence
from typing import Annotated

import typer

from benchmarks import fleet
from benchmarks.decisions import PODS
from benchmarks.processes import cpu_seconds, settle
from benchmarks.progress import progress_of, until
from benchmarks.spread import TURNS, spread
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.program import command, for_each, run
from gpuslice_cli.localcluster.cluster import LocalCluster

_PROCESSES = ("extender", "kube-apiserver", "kube-scheduler", "etcd")
_PATIENCE_SECONDS = 120


async def _turn(cluster: LocalCluster, count: int) -> dict[str, float]:
    """By process, milliseconds for a pod."""
    api, chance = cluster.api, random.Random(1)
    pods = [fleet.pod(f"pod-{number}", chance, fleet.share(chance)) for number in range(count)]
    pids = {name: cluster.processes[name].pid for name in _PROCESSES}
    async with progress_of(api) as progress:
        await settle(cluster)
        before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        await for_each(pods, lambda pod: api.call("POST", PODS, pod), 16)
        if not await until(lambda: len(progress.bound_at) == count, _PATIENCE_SECONDS):
            raise Failure(f"only {len(progress.bound_at)} of {count} pods were bound")
        # The scheduler's Events and the watches' echoes belong to these pods too.
        await settle(cluster)
        spent = {name: cpu_seconds(pid) - before[name] for name, pid in pids.items()}
    await api.call("DELETE", PODS, fleet.NOW)
    return {name: seconds * 1e3 / count for name, seconds in spent.items()}


async def measure(
    nodes: int, pods: int, turns: int, options: Sequence[str] = ()
) -> list[dict[str, float]]:
    async with fleet.cluster_of(nodes, options) as cluster:
        # Not counted: it opens the connections and fills the caches.
        await _turn(cluster, pods)
        results = [await _turn(cluster, pods) for _ in range(turns)]
    for name in _PROCESSES:
        print(f"{name:16}{spread(each[name] for each in results)} ms a pod")
    parts = (r["extender"] / (r["kube-apiserver"] + r["kube-scheduler"]) for r in results)
    print(f"extender over API server and scheduler at {nodes} nodes: {spread(parts, 3)}")
    return results


def main(
    options: fleet.ExtenderOptions = None,
    nodes: Annotated[int, typer.Option(min=1, help="Of 8 GPUs each.")] = 1000,
    pods: Annotated[int, typer.Option(min=20, help="In each turn.")] = 500,
    turns: Annotated[int, typer.Option(min=1)] = TURNS,
) -> None:
    run(measure(nodes, pods, turns, options or ()), stopped_status=130)


if __name__ == "__main__":
    command(main)()
