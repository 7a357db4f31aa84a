"""Pending pods of different sizes and priorities that must all preempt, on full nodes."""

import itertools
import math
import random
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

import typer

from benchmarks import fleet, prefill
from benchmarks.decisions import PODS
from benchmarks.processes import settle
from benchmarks.progress import progress_of, until
from benchmarks.recount import recount
from benchmarks.spread import TURNS, spread
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.program import command, for_each, run
from gpuslice_cli.localcluster.cluster import LocalCluster

_PRIORITIES = (400, 300, 200, 100)
_PATIENCE_SECONDS = 120


class Turn(NamedTuple):
    seconds: float
    in_order: float
    # By priority, the median time to a bind.
    medians: dict[int, float]
    evicted_again: int
    sizes: list[int]
    victims: int = 0


def part_in_order(priorities: Mapping[str, int], bound_at: Mapping[str, float]) -> float:
    """Of the pairs of pods of different priority, those whose higher one was bound first."""
    pairs = [
        bound_at.get(high, math.inf) < bound_at.get(low, math.inf)
        for high, low in itertools.permutations(priorities, 2)
        if priorities[high] > priorities[low]
    ]
    return sum(pairs) / len(pairs)


async def _turn(cluster: LocalCluster, count: int, chance: random.Random) -> Turn:
    """The scheduler starts after the pods exist, so that all are pending at once."""
    api, scheduler = cluster.api, cluster.processes["kube-scheduler"]
    priorities = {f"pod-{n}": _PRIORITIES[n % len(_PRIORITIES)] for n in range(count)}
    sizes = chance.sample(range(4000, fleet.GPU_MIB), count)
    pods = [
        fleet.pod(name, chance, (size, 0))
        for name, size in zip(priorities, reversed(sizes), strict=True)
    ]
    for pod, priority in zip(pods, priorities.values(), strict=True):
        pod["spec"]["priorityClassName"] = f"priority-{priority}"
    await for_each(chance.sample(pods, count), lambda pod: api.call("POST", PODS, pod), 16)
    async with progress_of(api) as progress:
        await settle(cluster)
        started = time.monotonic()
        scheduler.start()
        if not await until(lambda: len(progress.bound_at) == count, _PATIENCE_SECONDS):
            raise Failure(f"{len(progress.bound_at)} of {count} bound in {_PATIENCE_SECONDS} s")
    scheduler.kill()
    if overbooked := (await recount(api)).overbooked():
        raise Failure(f"overbooked: {overbooked}")
    waits = {name: at - started for name, at in progress.bound_at.items()}
    medians = {
        priority: statistics.median(waits[name] for name in waits if priorities[name] == priority)
        for priority in _PRIORITIES
    }
    in_order = part_in_order(priorities, waits)
    return Turn(max(waits.values()), in_order, medians, len(progress.gone), sizes)


async def measure(nodes: int, pods: int, turns: int, options: Sequence[str] = ()) -> list[Turn]:
    if pods > nodes * fleet.GPUS:
        raise Failure("with more pods than GPUs, not all of them can be bound")
    full, results = prefill.two_on_each_gpu(fleet.group(nodes).names()), []
    async with fleet.cluster_of(nodes, options) as cluster:
        cluster.processes["kube-scheduler"].kill()
        for priority in _PRIORITIES:
            await fleet.add_priority_class(cluster.api, priority)
        await prefill.fill(cluster.api, full)
        for seed in range(turns):
            turn = await _turn(cluster, pods, random.Random(seed))
            victims = await prefill.fill(cluster.api, full)
            results.append(turn._replace(victims=victims))
            print(
                f"all bound in {turn.seconds:.1f} s; {victims} victims, "
                f"and {turn.evicted_again} of the pods themselves",
                flush=True,
            )
    print(f"{pods} pods on {nodes} full nodes: all in {spread((r.seconds for r in results), 1)} s")
    for priority in _PRIORITIES:
        print(f"priority {priority}: half in {spread((r.medians[priority] for r in results), 1)} s")
    print(f"pairs with the higher priority bound first: {spread(r.in_order for r in results)}")
    return results


def main(
    options: fleet.ExtenderOptions = None,
    nodes: Annotated[int, typer.Option(min=1, help="Of 8 GPUs each.")] = 200,
    pods: Annotated[int, typer.Option(min=len(_PRIORITIES))] = 400,
    turns: Annotated[int, typer.Option(min=1)] = TURNS,
) -> None:
    run(measure(nodes, pods, turns, options or ()), stopped_status=130)


if __name__ == "__main__":
    command(main)()
