"""A long backlog on full nodes: who gets a freed share, how soon, and for how many writes."""

import asyncio
import itertools
import json
import random
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

import typer

from benchmarks import fleet, prefill
from benchmarks.audit import WRITERS, Audit
from benchmarks.decisions import PODS
from benchmarks.prefill import HALF_MIB, PrefilledPod
from benchmarks.processes import settle
from benchmarks.progress import Progress, progress_of, until
from benchmarks.recount import recount
from benchmarks.spread import spread
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.objects import names
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.program import command, for_each, run

_FIRST_TRY_SECONDS = 300
_PATIENCE_SECONDS = 120
# How many a department has beneath it.
_WIDTH = 6


class Pending(NamedTuple):
    memory: int
    # Empty if it selects no node.
    node: str
    # The API server states it in whole seconds, so pods can be equally old.
    created: str

    def can_use(self, freed: PrefilledPod) -> bool:
        return self.memory <= freed.memory and self.node in ("", freed.node)


class Handover(NamedTuple):
    seconds: float
    passed_over: int
    writes: dict[str, Counter[str]]


def passed_over(chosen: Pending, others: Iterable[Pending], freed: PrefilledPod) -> int:
    """How many older pods could have used the share."""
    return sum(each.can_use(freed) and each.created < chosen.created for each in others)


async def _create_teams(api: Api, count: int) -> list[str]:
    """Returns their namespaces. Each has three departments above it, and all state a weight."""
    teams, parents = [f"team-{number}" for number in range(count)], dict[str, str]()
    for number, team in enumerate(teams):
        line = [team, *(f"level-{level}-{number // _WIDTH**level}" for level in (1, 2, 3)), ""]
        parents |= dict(itertools.pairwise(line))

    async def create(namespace: str) -> None:
        await api.call("POST", paths.NAMESPACES, {"metadata": {"name": namespace}})
        stated = {names.PARENT: parents[namespace], names.WEIGHT: str(1 + len(namespace) % 3)}
        quota = {"metadata": {"name": "gpus", "annotations": stated}}
        await api.call("POST", paths.namespaced(namespace, "resourcequotas"), quota)

    await for_each(list(parents), create, 16)
    return teams


async def _create(api: Api, count: int, nodes: list[str], teams: list[str]) -> dict[str, Pending]:
    """A third are small enough for a freed share, but no two together. Half select one node."""
    chance, pending = random.Random(1), {}
    sizes = chance.sample(range(HALF_MIB // 2 + 1, fleet.GPU_MIB), count)

    async def create(number: int) -> None:
        name, node = f"pod-{number}", chance.choice(nodes) if number % 2 else ""
        pod = fleet.pod(name, chance, (sizes[number], 0))
        pod["spec"]["nodeSelector"] = {"kubernetes.io/hostname": node} if node else {}
        path = paths.namespaced(teams[number % len(teams)], "pods") if teams else PODS
        created = json.loads(await api.call("POST", path, pod))["metadata"]["creationTimestamp"]
        pending[name] = Pending(sizes[number], node, created)

    await for_each(range(count), create, 16)
    return pending


async def _free(
    api: Api, share: PrefilledPod, pending: dict[str, Pending], progress: Progress
) -> tuple[float, int]:
    if not any(each.can_use(share) for each in pending.values()):
        raise Failure("no pending pod can use the share: ask for more pods or fewer shares")
    earlier, started = len(progress.bound_at), time.monotonic()
    await api.call("DELETE", share.path, fleet.NOW)
    if not await until(lambda: len(progress.bound_at) > earlier, _PATIENCE_SECONDS):
        raise Failure(f"no pod took the share in {_PATIENCE_SECONDS} s")
    name, at = list(progress.bound_at.items())[earlier]
    return at - started, passed_over(pending.pop(name), pending.values(), share)


async def measure(
    nodes: int, pods: int, shares: int, every: float, options: Sequence[str] = (), teams: int = 0
) -> list[Handover]:
    node_names, results = fleet.group(nodes).names(), []
    full = prefill.two_on_each_gpu(node_names)
    # Each on another GPU, so that what is left of two shares never adds up.
    freed = random.Random(1).sample(full[::2], min(shares, len(full) // 2))
    async with fleet.cluster_of(nodes, options) as cluster:
        api, audit, scheduler = cluster.api, Audit(cluster), cluster.processes["kube-scheduler"]
        for process in (scheduler, cluster.processes["extender"]):
            process.kill()
        await audit.start()
        cluster.processes["extender"].start()
        await cluster.extender_ready()
        await prefill.fill(api, full)
        pending = await _create(api, pods, node_names, await _create_teams(api, teams))
        async with progress_of(api, paths.PODS) as progress:
            scheduler.start()
            if not await until(lambda: len(progress.refused) == pods, _FIRST_TRY_SECONDS):
                raise Failure(f"the scheduler has refused {len(progress.refused)} of {pods} pods")
            await settle(cluster)
            audit.take()
            for share in freed:
                seconds, older = await _free(api, share, pending, progress)
                await asyncio.sleep(max(every - seconds, 1))
                results.append(Handover(seconds, older, writes := audit.take()))
                written = "; ".join(f"{who} {dict(what)}" for who, what in writes.items())
                print(f"{seconds:6.2f} s, {older} older passed over; {written}", flush=True)
        if overbooked := (await recount(api)).overbooked():
            raise Failure(f"overbooked: {overbooked}")
    _report(results, pods)
    return results


def _report(results: list[Handover], pods: int) -> None:
    print(f"{pods} pending pods: from freeing to bind {spread(r.seconds for r in results)} s")
    oldest = sum(not each.passed_over for each in results)
    print(f"{oldest} of {len(results)} shares went to the oldest pod that could use them")
    for writer in WRITERS.values():
        own = [each.writes[writer] for each in results]
        print(f"{writer}'s writes for a share: {spread((each.total() for each in own), 0)}")
        for resource in sorted(set().union(*own)):
            print(f"  {resource}: {spread((each[resource] for each in own), 0)}")


def main(
    options: fleet.ExtenderOptions = None,
    nodes: Annotated[int, typer.Option(min=1, help="Of 8 GPUs each.")] = 100,
    pods: Annotated[int, typer.Option(min=1, max=50_000)] = 5000,
    shares: Annotated[int, typer.Option(min=1, help="How many are freed.")] = 9,
    every: Annotated[float, typer.Option(min=0, help="Seconds from one to the next.")] = 15,
    teams: Annotated[int, typer.Option(min=0, help="The pods belong to them, in a tree.")] = 0,
) -> None:
    run(measure(nodes, pods, shares, every, options or (), teams), stopped_status=130)


if __name__ == "__main__":
    command(main)()
