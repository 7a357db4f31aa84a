"""The extender's memory while pods come and go without end."""

import asyncio
import random
from collections import deque
from typing import Annotated

import typer

from benchmarks import fleet
from benchmarks.decisions import PODS, decisions_of
from gpuslice.kube import paths
from gpuslice.runtime.program import command, for_each, run

_NODES = 50
_ALIVE = 1000
_REPORTS = 10
_TOO_LARGE = (2 * fleet.GPU_MIB, 0)
_QUOTA = {"metadata": {"name": "gpus"}, "spec": {"hard": {"limits.gpuslice.io/gpumem": "20Ti"}}}


async def _measure(count: int) -> None:
    chance, alive = random.Random(1), deque[str]()
    async with fleet.cluster_of(_NODES) as cluster, decisions_of(cluster) as decisions:
        await cluster.api.call("POST", paths.namespaced("default", "resourcequotas"), _QUOTA)

        async def come_and_go(number: int) -> None:
            # The scheduler retries every waiting pod at every change, so there are few.
            waits = number % 50 == 0
            name = f"pod-{number}"
            pod = fleet.pod(name, chance, _TOO_LARGE if waits else fleet.share(chance))
            pod["metadata"]["labels"] = {"job": name}
            leaving = "" if await decisions.submit(pod) else name
            if not leaving:
                alive.append(name)
                leaving = alive.popleft() if len(alive) > _ALIVE else ""
            if leaving:
                await cluster.api.call("DELETE", paths.named(PODS, leaving), fleet.NOW)

        step = count // _REPORTS
        for start in range(0, step * _REPORTS, step):
            await for_each(range(start, start + step), come_and_go, 32)
            await asyncio.sleep(1)
            prefilled_pod = fleet.megabytes(cluster.processes["extender"], "VmRSS")
            print(f"{start + step:7} pods  {prefilled_pod:.1f} MB", flush=True)


def main(pods: Annotated[int, typer.Option(min=_REPORTS)] = 100_000) -> None:
    run(_measure(pods), stopped_status=130)


if __name__ == "__main__":
    command(main)()
