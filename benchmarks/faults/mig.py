"""Pods that come and go on GPUs with dynamic MIG, and ask for more than there is."""

import asyncio
import itertools
import random
from collections import deque

from benchmarks.faults.calls import call_until_done
from benchmarks.fleet import NOW
from benchmarks.recount import Json
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.simulation.fleet import GpuGroup, NodeGroup

# The name of the nodes. They are in no autoscaled pool.
MIG = "mig"
MIG_NODES = NodeGroup(
    MIG, [GpuGroup("nvidia", "A100", 40960, isolation="dynamic-mig")], 2, labels={"pool": MIG}
)
_ALIVE = 8
_PER_SECOND = 4


class MigChurn:
    def __init__(self, api: Api, chance: random.Random) -> None:
        self._api, self._chance = api, chance
        self._numbers = itertools.count()
        self._alive = deque[list[str]]()

    async def run(self, seconds: float) -> None:
        for _ in range(round(seconds * _PER_SECOND)):
            await asyncio.gather(self._arrive(), self._depart(), asyncio.sleep(1 / _PER_SECOND))

    async def _arrive(self) -> None:
        """One pod, or a gang of two."""
        choice = self._chance.choice
        asks: Json = {"gpumem": choice([4000, 4000, 5000, 9000, 9000, 20000, 24000])}
        if (size := choice([1, 1, 1, 2])) > 1:
            asks = {"gpumem": 4000, "gang": f"mig-gang-{next(self._numbers)}", "gang-size": size}
        annotations = {f"gpuslice.io/{key}": str(value) for key, value in asks.items()}
        spec = {
            "containers": [{"name": "app", "image": "benchmark"}],
            "nodeSelector": {"pool": MIG},
            "priorityClassName": choice(["high", "", "", ""]),
        }
        names = [f"mig-pod-{next(self._numbers)}" for _ in range(size)]
        for name in names:
            pod = {"metadata": {"name": name, "annotations": annotations}, "spec": spec}
            await call_until_done(self._api, "POST", paths.namespaced("default", "pods"), pod)
        self._alive.append(names)

    async def _depart(self) -> None:
        if len(self._alive) > _ALIVE:
            self._alive.rotate(self._chance.randrange(_ALIVE))
            for name in self._alive.popleft():
                await call_until_done(self._api, "DELETE", paths.pod("default", name), NOW)
