"""The commands in a large, busy fleet."""

import os
import random
import statistics
import subprocess
import time
from typing import Annotated

import typer

from benchmarks import fleet
from benchmarks.decisions import PODS
from benchmarks.scale import fill
from gpuslice.objects import names
from gpuslice.runtime.program import command, run
from gpuslice_cli.localcluster.cluster import LocalCluster
from gpuslice_cli.localcluster.processes import python_module

_TURNS = 5
# Longer than the extender keeps what it has worked out.
_PAUSE_SECONDS = 10


def _seconds(cluster: LocalCluster, *words: str) -> str:
    program = list(map(str, python_module("gpuslice_cli", *words)))
    environment = os.environ | {"KUBECONFIG": str(cluster.kubeconfig)}
    times = []
    for _ in range(_TURNS):
        time.sleep(_PAUSE_SECONDS)
        started = time.monotonic()
        subprocess.run(program, env=environment, check=True, capture_output=True)
        times.append(time.monotonic() - started)
    return f"{words[0]} {statistics.median(times):.2f} s (longest {max(times):.2f})"


async def _measure(count: int) -> None:
    chance = random.Random(1)
    async with fleet.cluster_of(count) as cluster:
        await fill(cluster, fleet.group(count).names(), chance)
        # More than any node has free, so that every GPU must be weighed.
        waiting = fleet.pod("waiting", chance, (fleet.GPU_MIB, 50))
        waiting["metadata"]["annotations"][names.GPUS] = str(fleet.GPUS)
        await cluster.api.call("POST", PODS, waiting)
        asked = ("nodes",), ("why", "waiting")
        cluster.processes["extender"].start()
        await cluster.extender_ready()
        figures = [_seconds(cluster, *words) for words in asked]
        print(f"{count} nodes:", *figures, sep="\n  ", flush=True)
        cluster.processes["extender"].kill()
        print("With the extender down:", *(_seconds(cluster, *each) for each in asked), sep="\n  ")


def main(nodes: Annotated[int, typer.Option()] = 5000) -> None:
    run(_measure(nodes), stopped_status=130)


if __name__ == "__main__":
    command(main)()
