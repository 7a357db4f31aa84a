"""Pods that come and go, and ask for more than there is."""

import asyncio
import contextlib
import itertools
import random
from collections import deque

from benchmarks.faults.calls import call_until_done
from benchmarks.faults.checker import CORES, MEMORY
from benchmarks.faults.pools import GPU_MIB, MAIN, pool_of
from benchmarks.faults.teams import GUARANTEE, gang_of, size_of
from benchmarks.fleet import NOW, PRIORITY_CLASSES
from benchmarks.recount import Count, Json
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.runtime.program import for_each
from tests.waiting import eventually

_QUOTA = {MEMORY: "120000", CORES: "300"}
# The first two have a guarantee.
_NAMESPACES = "team", "lender", "default"
_ALIVE = 70
# One gang is replaced each second.
_GANGS = 5
_PER_SECOND = 16
_PODS_FOR_A_RESIZE = 2
_BURST = 32
# These pods outlast many others. One is replaced each second.
_BACKLOG = 24
_PATIENCE_SECONDS = 120
_ASKS = "gpumem", "gpucores", "gpus"


class Churn:
    def __init__(self, api: Api, chance: random.Random) -> None:
        self._api, self._chance = api, chance
        self._numbers = itertools.count()
        self._alive: list[str] = []
        self._finished: list[str] = []
        self._replacements: list[str] = []
        self._backlog = deque[str]()
        self._gangs = deque[list[str]]()

    async def prepare(self) -> None:
        for path, name, fields in (
            ("/api/v1/namespaces", "team", {}),
            ("/api/v1/namespaces", "lender", {}),
            (PRIORITY_CLASSES, "high", {"value": 100}),
            (PRIORITY_CLASSES, "never-preempts", {"value": 50, "preemptionPolicy": "Never"}),
        ):
            await self._api.call("POST", path, {"metadata": {"name": name}, **fields})
        for namespace, mib, hard in (("team", 120_000, _QUOTA), ("lender", 72_000, {})):
            about = {"name": "gpus", "annotations": {GUARANTEE: str(mib)}}
            quota = {"metadata": about, "spec": {"hard": hard}}
            await self._api.call("POST", paths.namespaced(namespace, "resourcequotas"), quota)

    async def fill(self) -> None:
        for _ in range(_ALIVE):
            await self._arrive()
        for _ in range(_BACKLOG):
            await self._renew_backlog()

    @staticmethod
    def seconds_for(pods: int) -> float:
        return pods / _PER_SECOND

    async def run(self, pods: int) -> None:
        """Each takes the place of one chosen at random. A burst of small ones comes among them."""
        burst_at, namespace = self._chance.randrange(pods), self._chance.choice(_NAMESPACES)
        burst = [self._pod({"gpumem": 300}) for _ in range(_BURST)]
        self._finished += [paths.pod(namespace, pod["metadata"]["name"]) for pod in burst]
        for number in range(pods):
            steps = [self._arrive(), self._depart(), asyncio.sleep(1 / _PER_SECOND)]
            if number == burst_at:
                steps += [self._create(namespace, pod) for pod in burst]
            if number % _PODS_FOR_A_RESIZE == 0:
                steps.append(self._resize())
            if number % _PER_SECOND == 0:
                steps += self._renew_backlog(), self._renew_a_gang()
            await asyncio.gather(*steps)
        while self._finished:
            await self._call("DELETE", self._finished.pop(), NOW)

    async def replace(self, evicted: list[Json]) -> None:
        """As their controllers would. A gang comes back whole, under a new name."""
        gangs = {gang_of(pod): pod for pod in evicted if gang_of(pod)}
        for old in [*gangs.values(), *(pod for pod in evicted if not gang_of(pod))]:
            written = old["metadata"]["annotations"]
            asks = {
                key: written[f"gpuslice.io/{key}"]
                for key in _ASKS
                if f"gpuslice.io/{key}" in written
            }
            namespace, priority = old["metadata"]["namespace"], old["spec"].get("priorityClassName")
            self._replacements += await self._create_all(namespace, asks, priority, size_of(old))

    async def remove_the_replacements(self) -> None:
        while self._replacements:
            await self._call("DELETE", self._replacements.pop(), NOW)

    async def await_the_scheduler(self) -> None:
        """After an outage its own watch backs off, for up to a minute at each failure."""
        pod, namespace = self._pod({}), "default"
        path = paths.pod(namespace, pod["metadata"]["name"])

        async def is_bound() -> bool:
            return "nodeName" in (await self._api.get(path, Json))["spec"]

        await self._create(namespace, pod)
        await eventually(is_bound, 2 * _PATIENCE_SECONDS)
        await self._call("DELETE", path, NOW)

    async def ask_for_the_rest(self, allocated: Count) -> None:
        """A pod for exactly what is free on each GPU. It would wait if a share had leaked."""
        smallest = min(allocated.placements.values(), default=0)
        instances = {gpu: n for gpu, n in allocated.free_placements().items() if n == smallest}
        pods = [
            self._pod(
                {"gpumem": free, "gpu-id": gpu},
                nodeSelector={"pool": pool_of(node), "kubernetes.io/hostname": node},
            )
            for (node, gpu), size in (allocated.capacity | instances).items()
            if (free := size - allocated.memory[node, gpu])
        ]
        for pod in pods:
            pod["metadata"]["labels"] = {"probe": ""}
        await for_each(pods, lambda pod: self._create("default", pod), 8)

    async def give_the_rest_back(self) -> None:
        pods = paths.namespaced("default", "pods")
        await self._api.call("DELETE", pods, NOW, query={"labelSelector": "probe"})

    async def withdraw_the_pending(self) -> None:
        for namespace in _NAMESPACES:
            pods = paths.namespaced(namespace, "pods")
            await self._api.call("DELETE", pods, NOW, query={"fieldSelector": "spec.nodeName="})

    async def withdraw_all(self) -> None:
        for namespace in _NAMESPACES:
            await self._api.call("DELETE", paths.namespaced(namespace, "pods"), NOW)

    async def _renew_backlog(self) -> None:
        """With a pod that may not preempt, and is large or can never be placed."""
        choice, between = self._chance.choice, self._chance.randrange
        asks, selector = choice(
            [
                ({"gpumem": GPU_MIB}, {}),
                ({"gpumem": between(17_000, GPU_MIB), "gpus": choice([1, 2])}, {}),
                ({"gpumem": between(GPU_MIB + 1, 2 * GPU_MIB)}, {}),
                ({"gpumem": between(1000, GPU_MIB)}, {"kubernetes.io/hostname": "absent"}),
            ]
        )
        priority = choice(["never-preempts", "", ""])
        pod = self._pod(asks, nodeSelector={"pool": MAIN} | selector, priorityClassName=priority)
        namespace = choice(_NAMESPACES)
        await self._create(namespace, pod)
        self._backlog.append(paths.pod(namespace, pod["metadata"]["name"]))
        if len(self._backlog) > _BACKLOG:
            await self._call("DELETE", self._backlog.popleft(), NOW)

    async def _renew_a_gang(self) -> None:
        choice = self._chance.choice
        asks, priority = {"gpumem": choice([4000, 8000, 12000])}, choice(["high", "", ""])
        members = await self._create_all(choice(_NAMESPACES), asks, priority, choice([2, 3, 4]))
        self._gangs.append(members)
        for path in self._gangs.popleft() if len(self._gangs) > _GANGS else ():
            await self._call("DELETE", path, NOW)

    async def _create_all(self, namespace: str, asks: Json, priority: str, size: int) -> list[str]:
        """A gang, or one pod. Gives the paths."""
        if size > 1:
            asks = asks | {"gang": f"gang-{next(self._numbers)}", "gang-size": size}
        pods = [self._pod(asks, priorityClassName=priority) for _ in range(size)]
        for pod in pods:
            await self._create(namespace, pod)
        return [paths.pod(namespace, pod["metadata"]["name"]) for pod in pods]

    async def _arrive(self) -> None:
        choice = self._chance.choice
        asks = {
            "gpumem": choice([4000, 6000, 8000, 12000, 16000]),
            "gpucores": choice([0, 10, 25, 50]),
            "gpus": choice([1, 1, 1, 2]),
        }
        pod = self._pod(asks, priorityClassName=choice(["high", *[""] * 9]))
        namespace = choice(_NAMESPACES)
        await self._create(namespace, pod)
        self._alive.append(paths.pod(namespace, pod["metadata"]["name"]))

    async def _resize(self) -> None:
        """Some of these pods are pending, and some are resized again before the last is done."""
        choice = self._chance.choice
        amounts = {"gpumem": choice([2000, 6000, 10000, 14000]), "gpucores": choice([0, 10, 50])}
        annotations = {f"gpuslice.io/{key}": str(value) for key, value in amounts.items()}
        await self._call("PATCH", choice(self._alive), {"metadata": {"annotations": annotations}})

    async def _depart(self) -> None:
        path = self._alive.pop(self._chance.randrange(len(self._alive)))
        way = self._chance.choice(["at once", "gracefully", "by finishing"])
        if way == "by finishing":
            self._finished.append(path)
            with contextlib.suppress(ApiError):
                await self._api.patch(f"{path}/status", {"status": {"phase": "Succeeded"}})
        else:
            await self._call("DELETE", path, NOW if way == "at once" else None)

    def _pod(self, asks: Json, **spec: object) -> Json:
        annotations = {f"gpuslice.io/{key}": str(value) for key, value in asks.items()}
        return {
            "metadata": {"name": f"pod-{next(self._numbers)}", "annotations": annotations},
            "spec": {
                "containers": [{"name": "app", "image": "benchmark"}],
                "nodeSelector": {"pool": MAIN},
                **spec,
            },
        }

    async def _create(self, namespace: str, pod: Json) -> None:
        await self._call("POST", paths.namespaced(namespace, "pods"), pod)

    async def _call(self, method: str, path: str, body: object) -> None:
        await call_until_done(self._api, method, path, body)
