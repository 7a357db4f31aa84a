"""How long placement stops when the leader goes, with the Lease times that we ship."""

import asyncio
import itertools
import random
import signal
import time
from functools import partial
from typing import Annotated

import typer

from benchmarks import fleet
from benchmarks.decisions import PODS, Decisions
from benchmarks.replicas import Replicas, replicated
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.pod_details import PodDetails
from gpuslice.runtime.program import command, run, running


class Clock:
    def __init__(self, api: Api, replicas: Replicas) -> None:
        self._api, self._replicas = api, replicas
        self.decisions = Decisions(api)
        self._numbers = itertools.count()
        self._chance = random.Random(1)

    async def replica_goes(self, going: signal.Signals) -> float:
        leader = await self._replicas.leader()
        with leader.away(going):
            started = time.monotonic()
            # A scheduler that is told to stop may still place a pod on its way out.
            await leader.scheduler.wait()
            await self.place_one()
            return time.monotonic() - started

    async def extender_goes(self) -> float:
        (await self._replicas.leader()).extender.kill()
        started = time.monotonic()
        await self.place_one()
        return time.monotonic() - started

    async def place_one(self) -> None:
        name = f"pod-{next(self._numbers)}"
        bound = self.decisions.bound(name)
        while True:
            try:
                await self._api.call("POST", PODS, fleet.pod(name, self._chance, (4000, 0)))
                break
            except ApiError as error:
                if error.refused:
                    raise
        await bound


async def _measure(nodes: int, turns: int) -> None:
    async with fleet.cluster_of(nodes) as cluster, replicated(cluster, {}) as replicas:
        clock = Clock(cluster.api, replicas)
        async with running(list_and_watch(cluster.api, PODS, PodDetails, clock.decisions)):
            for label, mishap in (
                ("Scheduler and extender killed", partial(clock.replica_goes, signal.SIGKILL)),
                ("Both told to stop", partial(clock.replica_goes, signal.SIGTERM)),
                ("Only the extender killed", clock.extender_goes),
            ):
                seconds = []
                for _ in range(turns):
                    await replicas.ready()
                    await clock.place_one()
                    await asyncio.sleep(2)
                    seconds.append(f"{await mishap():.1f}")
                print(f"{label:32}{', '.join(seconds)} s", flush=True)


def main(
    nodes: Annotated[int, typer.Option(min=1, help="Of 8 GPUs each.")] = 1000,
    turns: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    run(_measure(nodes, turns), stopped_status=130)


if __name__ == "__main__":
    command(main)()
