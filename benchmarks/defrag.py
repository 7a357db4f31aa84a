"""How long a plan of moves takes on a large fleet, and how long it holds up placement."""

import asyncio
import json
import os
import random
import subprocess
import time
from typing import Annotated, NamedTuple

import aiohttp
import typer

from benchmarks import fleet, prefill
from benchmarks.decisions import PODS
from benchmarks.progress import progress_of, until
from benchmarks.spread import TURNS, spread
from benchmarks.worst_pods.probes import Probes
from gpuslice.objects import names
from gpuslice.runtime.program import command, run
from gpuslice_cli.localcluster.cluster import LocalCluster
from gpuslice_cli.localcluster.processes import python_module


class Turn(NamedTuple):
    plan_seconds: float
    moves: int
    # From the creation of a pod that needs a whole node, until eight moves have let it be bound.
    fit_seconds: float
    # The longest filter call for an ordinary pod meanwhile, and with nothing going on.
    filter_seconds: float
    idle_filter_seconds: float


async def _plan(cluster: LocalCluster) -> tuple[float, int]:
    program = list(map(str, python_module("gpuslice_cli", "defrag", "-ojson")))
    environment = os.environ | {"KUBECONFIG": str(cluster.kubeconfig)}
    started = time.monotonic()
    done = await asyncio.to_thread(
        subprocess.run, program, env=environment, check=True, capture_output=True
    )
    return time.monotonic() - started, len(json.loads(done.stdout)["moves"])


async def measure(nodes: int, turns: int) -> list[Turn]:
    chance, listed, outcomes = random.Random(1), fleet.group(nodes).names(), []
    sizes = [fleet.GPU_MIB * part // 10 for part in (1, 2, 3, 4, 5, 6)]
    scattered = [
        prefill.PrefilledPod(node, gpu, chance.choice(sizes), is_movable=True)
        for node in listed
        for gpu in range(fleet.GPUS)
    ]
    async with (
        fleet.cluster_of(nodes, ["--moves-per-minute=120"]) as cluster,
        aiohttp.ClientSession() as session,
        progress_of(cluster.api) as progress,
    ):
        await prefill.fill(cluster.api, scattered)
        probes = Probes(cluster, session, listed)
        for turn in range(turns + 1):
            async with probes.timing() as idle:
                await asyncio.sleep(3)
            whole = fleet.pod(name := f"whole-{turn}", chance, (fleet.GPU_MIB, 100))
            whole["metadata"]["annotations"][names.GPUS] = str(fleet.GPUS)
            async with probes.timing() as longest:
                plan = await _plan(cluster)
                started = time.monotonic()
                await cluster.api.call("POST", PODS, whole)
                await until(lambda name=name: name in progress.bound_at, 120)  # type: ignore[misc]
            took = progress.bound_at[name] - started
            outcomes.append(Turn(*plan, took, longest["filter"], idle["filter"]))
    # The first opens the connections, while the control plane catches up with the pods.
    return outcomes[1:]


async def _report(nodes: int, turns: int) -> None:
    own = await measure(nodes, turns)
    print(f"defrag: {spread(each.plan_seconds for each in own)} s for {own[0].moves} moves")
    print(f"a whole node for a pending pod: {spread(each.fit_seconds for each in own)} s")
    print(f"longest filter meanwhile: {spread((e.filter_seconds * 1000 for e in own), 0)} ms")
    print(f"longest filter before: {spread((e.idle_filter_seconds * 1000 for e in own), 0)} ms")


def main(nodes: Annotated[int, typer.Option()] = 1000, turns: int = TURNS) -> None:
    run(_report(nodes, turns), stopped_status=130)


if __name__ == "__main__":
    command(main)()
