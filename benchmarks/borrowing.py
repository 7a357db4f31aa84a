"""Three teams whose demand comes in turns: with no quota, with guarantees, and with hard quotas.

In its turn a team asks for more than the whole fleet. The next team begins halfway through that
turn, and must reclaim its guarantee. An evicted pod is replaced, as a controller would do.
"""

import asyncio
import functools
import itertools
import statistics
import time
from typing import Annotated, NamedTuple

import typer

from benchmarks import fleet
from benchmarks.recount import Json, count
from benchmarks.spread import TURNS, ratios, spread
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.objects import names
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.program import command, for_each, run

TEAMS = ("vision", "speech", "text")
MODES = ("no quota", "guarantees", "hard quotas")
_SHARE_MIB = fleet.GPU_MIB // 2
_GRACE_SECONDS = 1
_LOOK_SECONDS = 0.25


class Outcome(NamedTuple):
    # The mean part of the fleet's memory that pods hold, without those that are terminating.
    allocated: float
    # For each team that began beside another, the time until it had a third of the fleet.
    waits: list[float]


class _Demand:
    def __init__(self, api: Api, shares: int) -> None:
        self._api, self.shares = api, shares
        self._numbers = itertools.count()

    async def keep_up(self, active: set[str]) -> dict[str, int]:
        """Gives how many shares each team has."""
        pods = (await self._api.get(paths.PODS, Json))["items"]
        if overbooked := count(await self._gpu_nodes(), pods).overbooked():
            raise Failure(f"overbooked: {overbooked}")
        staying = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        by_team = {t: [p for p in staying if p["metadata"]["namespace"] == t] for t in TEAMS}
        for team, own in by_team.items():
            path = paths.namespaced(team, "pods")
            create = functools.partial(self._api.call, "POST", path)
            if team in active:
                more = [self._pod() for _ in range(self.shares * 9 // 8 - len(own))]
                await for_each(more, create, 8)
            elif own:
                await self._api.call("DELETE", path, fleet.NOW)
        return {t: sum("nodeName" in p["spec"] for p in own) for t, own in by_team.items()}

    async def _gpu_nodes(self) -> list[Json]:
        return list((await self._api.get(paths.GPU_NODES, Json))["items"])

    def _pod(self) -> Json:
        about = {
            "name": f"pod-{next(self._numbers)}",
            "annotations": {names.GPUMEM: str(_SHARE_MIB)},
        }
        app = {"name": "app", "image": "benchmark"}
        spec = {"containers": [app], "terminationGracePeriodSeconds": _GRACE_SECONDS}
        return {"metadata": about, "spec": spec}


async def _turn(api: Api, demand: _Demand, mode: str, seconds: float) -> Outcome:
    third = demand.shares // len(TEAMS)
    for team in TEAMS:
        await api.call("DELETE", quotas := paths.namespaced(team, "resourcequotas"))
        quota: Json = {"metadata": {"name": "gpus"}}
        if mode == "guarantees":
            quota["metadata"]["annotations"] = {names.GUARANTEED_GPUMEM: str(third * _SHARE_MIB)}
        elif mode == "hard quotas":
            quota["spec"] = {"hard": {f"limits.{names.GPUMEM}": str(third * _SHARE_MIB)}}
        await api.call("POST", quotas, quota)
    # Each team alone, and then beside the next.
    phases = [set(TEAMS[n // 2 : n // 2 + 1 + n % 2]) for n in range(2 * len(TEAMS) - 1)]
    samples, waits, before = [], [], set[str]()
    for active in phases:
        started, newcomers = time.monotonic(), active - before if before else set()
        while (elapsed := time.monotonic() - started) < seconds:
            has = await demand.keep_up(active)
            samples.append(sum(has.values()) / demand.shares)
            if newcomers and all(has[team] >= third for team in newcomers):
                waits.append(elapsed)
                newcomers = set()
            await asyncio.sleep(_LOOK_SECONDS)
        before = active
    await demand.keep_up(set())
    return Outcome(statistics.mean(samples), waits)


async def measure(nodes: int, seconds: float, turns: int) -> dict[str, list[Outcome]]:
    outcomes: dict[str, list[Outcome]] = {mode: [] for mode in MODES}
    async with fleet.cluster_of(nodes) as cluster:
        for team in TEAMS:
            await cluster.api.call("POST", "/api/v1/namespaces", {"metadata": {"name": team}})
        demand = _Demand(cluster.api, nodes * fleet.GPUS * fleet.GPU_MIB // _SHARE_MIB)
        for _, mode in itertools.product(range(turns), MODES):
            outcomes[mode].append(outcome := await _turn(cluster.api, demand, mode, seconds))
            print(f"{mode:12}{outcome.allocated:7.1%}", flush=True)
    parts = {mode: [each.allocated for each in own] for mode, own in outcomes.items()}
    for mode in MODES[1:]:
        print(f"{mode} over no quota: {spread(ratios(parts[mode], parts[MODES[0]]))}")
    waits = [wait for each in outcomes["guarantees"] for wait in each.waits]
    if len(waits) < turns * (len(TEAMS) - 1):
        raise Failure(f"a guarantee was not reclaimed within {seconds:g} s")
    print(
        f"a guarantee reclaimed in {spread(waits, 1)} s, with a grace period of {_GRACE_SECONDS} s"
    )
    return outcomes


def main(
    nodes: Annotated[int, typer.Option(min=1, help="Of 8 GPUs each.")] = 3,
    seconds: Annotated[float, typer.Option(min=1, help="Of each of the five phases.")] = 8,
    turns: Annotated[int, typer.Option(min=1)] = TURNS,
) -> None:
    run(measure(nodes, seconds, turns), stopped_status=130)


if __name__ == "__main__":
    command(main)()
