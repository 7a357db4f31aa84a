"""Judges the cluster from the API. It shares no arithmetic or watch with the product.

Only for which GPUs are reserved does it take the extender's word, and it checks that too.
"""

import asyncio
import contextlib
import itertools
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from typing import NoReturn

from benchmarks.faults.mig import MIG
from benchmarks.faults.pools import MOVERS, pool_of
from benchmarks.faults.racks import RACKS
from benchmarks.faults.reservations import reserved_by_leaders
from benchmarks.faults.resizes import RESIZED, stuck_resizes
from benchmarks.faults.teams import GangChecker, gang_of, size_of
from benchmarks.recount import Count, GpuKey, Json, count, overlap
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.objects import names
from gpuslice.runtime.program import running

MEMORY, CORES = "limits.gpuslice.io/gpumem", "limits.gpuslice.io/gpucores"
_SCRAPE_SECONDS = 0.5


class Checker:
    """For pods with one container, gangs of like pods with one GPU, and fixed quotas."""

    def __init__(
        self, api: Api, gpu_nodes: list[Json], quotas: list[Json], metrics_urls: Sequence[str] = ()
    ) -> None:
        self._api = api
        self._metrics_urls = metrics_urls
        self._most_gpus_of_a_pod = 1
        # A GPU that is taken away keeps its pods, so it goes on being checked.
        self._gpu_nodes = gpu_nodes
        self._limits = {
            (quota["metadata"]["namespace"], key): int(most.replace("k", "000"))
            for quota in quotas
            for key, most in quota["spec"].get("hard", {}).items()
        }
        self.findings: set[str] = set()
        self.moments = 0
        self.placed: set[str] = set()
        self.resized: set[str] = set()
        self.nominated: set[str] = set()
        # The MIG placements that have been allocated.
        self.instances: set[GpuKey] = set()
        # By uid, in the order of their evictions.
        self.preempted: dict[str, Json] = {}
        self.gangs = GangChecker()
        self._largest_gang = 0
        self.most_reserved = 0
        # Set after each round.
        self.reservations = self.reclaimed = self.moved = self.nodes_asked_for = 0
        self.rule_cases = 0

    async def watch(self, version: str, first: list[Json]) -> NoReturn:
        """Checks the state after every single change of a pod."""
        pods = {pod["metadata"]["uid"]: pod for pod in first}
        while True:
            query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": "600"}
            async for line in self._api.lines(paths.PODS, query, silence=700):
                event = json.loads(line)
                assert event["type"] != "ERROR", f"the checker has missed changes: {event}"
                pod = event["object"]
                uid, version = pod["metadata"]["uid"], pod["metadata"]["resourceVersion"]
                pods[uid] = pod
                if names.NOMINATED in pod["metadata"].get("annotations", {}):
                    self.nominated.add(uid)
                if event["type"] == "DELETED":
                    del pods[uid]
                elif pod["spec"].get("nodeName") and _asks(pod, "gpumem"):
                    self.placed.add(uid)
                    if token := pod["metadata"]["annotations"].get(RESIZED):
                        self.resized.add(token)
                    is_evicted = "EvictionByEvictionAPI" in str(pod["status"].get("conditions"))
                    if is_evicted and pod["metadata"]["namespace"] not in (MOVERS, RACKS):
                        self.preempted[uid] = pod
                self.findings |= self.gangs.note(pod, is_evicted=uid in self.preempted)
                self._check(list(pods.values()))

    async def watch_reservations(self) -> NoReturn:
        while True:
            await self._reserved()
            await asyncio.sleep(_SCRAPE_SECONDS)

    async def await_no_reservation(self, seconds: float) -> None:
        """For when no pod is pending."""
        deadline = time.monotonic() + seconds
        while (reserved := await self._reserved()) and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        self.findings |= {f"{gpu} of {node} stayed reserved for no pod" for node, gpu in reserved}

    async def await_placement(self, seconds: float) -> int:
        """Gives that long for every pod that fits to be bound. Returns how many are left."""
        deadline = time.monotonic() + seconds
        while True:
            reserved = await self._reserved()
            pods, allocated = await self.snapshot()
            # Only those that were reserved on both sides of the snapshot excuse a pod.
            reserved &= await self._reserved()
            waiting, used = [pod for pod in pods if _is_waiting(pod)], self._quota_use(pods)
            fitting = [
                pod["metadata"]["name"]
                for pod in waiting
                if self._fits(pod, allocated, used, reserved if _is_behind(pod, waiting) else set())
                and sum(gang_of(each) == gang_of(pod) for each in waiting) >= size_of(pod)
            ]
            split = self.gangs.split(pods) | stuck_resizes(
                pods, allocated, reserved, self._quota_left(used)
            )
            split |= {
                f"pod {pod['metadata']['name']} kept its nomination"
                for pod in waiting
                if names.NOMINATED in pod["metadata"].get("annotations", {})
            }
            if not (fitting or split) or time.monotonic() > deadline:
                self.findings |= split
                self.findings |= {f"pod {name} fits, but was left waiting" for name in fitting}
                return len(waiting)
            await asyncio.sleep(0.2)

    async def snapshot(self) -> tuple[list[Json], Count]:
        pods = (await self._api.get(paths.PODS, Json))["items"]
        return pods, count((await self._api.get(paths.GPU_NODES, Json))["items"], pods)

    async def _reserved(self) -> set[GpuKey]:
        """Also checks that they are at most a tenth of the GPUs, or one pod's or gang's."""
        views = await reserved_by_leaders(self._metrics_urls)
        fleet = count(self._gpu_nodes, [])
        total = len(
            {(node, gpu.partition("/")[0]) for node, gpu in fleet.capacity | fleet.placements}
        )
        for gpus in views:
            self.most_reserved = max(self.most_reserved, len(gpus))
            is_on_one_node = len({node for node, _ in gpus}) == 1
            if len(gpus) > max(
                total / 10, self._most_gpus_of_a_pod * is_on_one_node, self._largest_gang
            ):
                self.findings.add(f"{len(gpus)} of {total} GPUs were reserved at once")
        return set.intersection(*views) if views else set()

    def _check(self, pods: list[Json]) -> None:
        self.moments += 1
        allocated, used = count(self._gpu_nodes, pods), self._quota_use(pods)
        self.instances |= allocated.memory.keys() & allocated.placements
        unknown = allocated.memory.keys() - allocated.capacity - allocated.placements.keys()
        for node, gpu in {*allocated.overbooked(), *unknown}:
            self.findings.add(f"{gpu} of {node} was overbooked")
        for (namespace, key), most in self._limits.items():
            if used[namespace, key] > most:
                self.findings.add(f"{key} of {namespace} was exceeded")
        for pod in pods:
            about = pod["metadata"]
            self._most_gpus_of_a_pod = max(self._most_gpus_of_a_pod, _asks(pod, "gpus"))
            self._largest_gang = max(self._largest_gang, _asks(pod, "gang-size"))
            has_gpu = "gpuslice.io/allocation" in about.get("annotations", {})
            if pod["spec"].get("nodeName") and _asks(pod, "gpumem") and not has_gpu:
                self.findings.add(f"pod {about['name']} was bound with no GPU")

    def _quota_use(self, pods: list[Json]) -> Counter[tuple[str, str]]:
        used = Counter[tuple[str, str]]()
        for namespace in {namespace for namespace, _ in self._limits}:
            own = count([], [pod for pod in pods if pod["metadata"]["namespace"] == namespace])
            used[namespace, MEMORY], used[namespace, CORES] = own.memory.total(), own.cores.total()
        return used

    def _quota_left(self, used: Counter[tuple[str, str]]) -> dict[str, tuple[int, int]]:
        limits = self._limits
        return {
            namespace: (
                limits.get((namespace, MEMORY), 1 << 40) - used[namespace, MEMORY],
                limits.get((namespace, CORES), 1 << 40) - used[namespace, CORES],
            )
            for namespace, _ in limits
        }

    def _fits(
        self, pod: Json, allocated: Count, used: Counter[tuple[str, str]], closed: set[GpuKey]
    ) -> bool:
        memory, cores, gpus = _asks(pod, "gpumem"), _asks(pod, "gpucores"), _asks(pod, "gpus") or 1
        for key, amount in ((MEMORY, memory), (CORES, cores)):
            limit = pod["metadata"]["namespace"], key
            if (
                limit in self._limits
                and used[limit] + amount * gpus * size_of(pod) > self._limits[limit]
            ):
                return False
        if pod["spec"].get("nodeSelector", {}).get("pool") == MIG:
            return _has_instances(pod, allocated, closed)
        times = {
            gpu: min(
                (size - allocated.memory[gpu]) // memory,
                (100 - allocated.cores[gpu]) // cores if cores else size,
            )
            for gpu, size in allocated.capacity.items()
            if _may_use(pod, gpu) and gpu not in closed
        }
        if gang_of(pod):
            return sum(times.values()) >= size_of(pod)
        roomy = Counter(node for (node, _), own in times.items() if own > 0)
        return any(own >= gpus for own in roomy.values())


def _has_instances(pod: Json, allocated: Count, closed: set[GpuKey]) -> bool:
    free = [
        (node, gpu)
        for (node, gpu), size in allocated.free_placements().items()
        if size >= _asks(pod, "gpumem")
        and _may_use(pod, (node, gpu))
        and (node, gpu.partition("/")[0]) not in closed
    ]
    return any(
        not any(a[0] == b[0] and overlap(a[1], b[1]) for a, b in itertools.combinations(some, 2))
        for some in itertools.combinations(free, size_of(pod))
    )


def _asks(pod: Json, what: str) -> int:
    return int(pod["metadata"].get("annotations", {}).get(f"gpuslice.io/{what}", 0))


def _is_waiting(pod: Json) -> bool:
    is_over = "deletionTimestamp" in pod["metadata"] or pod["status"]["phase"] != "Pending"
    return bool(_asks(pod, "gpumem")) and not (is_over or pod["spec"].get("nodeName"))


def _is_behind(pod: Json, waiting: list[Json]) -> bool:
    """Whether a reservation can be another's. Ages are in whole seconds, so they can be equal."""

    def rank(each: Json) -> tuple[int, str]:
        return -each["spec"].get("priority", 0), each["metadata"]["creationTimestamp"]

    return any(other is not pod and rank(other) <= rank(pod) for other in waiting)


def _may_use(pod: Json, gpu: GpuKey) -> bool:
    selector = pod["spec"].get("nodeSelector", {})
    if selector.get("pool", pool_of(gpu[0])) != pool_of(gpu[0]):
        return False
    node = selector.get("kubernetes.io/hostname", gpu[0])
    return (node, pod["metadata"]["annotations"].get("gpuslice.io/gpu-id", gpu[1])) == gpu


@contextlib.asynccontextmanager
async def checking(api: Api, metrics_urls: Sequence[str] = ()) -> AsyncIterator[Checker]:
    """The API server must stay up, or the history has a gap."""
    gpu_nodes, quotas, pods = [
        await api.get(path, Json) for path in (paths.GPU_NODES, paths.QUOTAS, paths.PODS)
    ]
    checker = Checker(api, gpu_nodes["items"], quotas["items"], metrics_urls)
    watching = checker.watch(pods["metadata"]["resourceVersion"], pods["items"])
    async with running(watching, checker.watch_reservations()):
        yield checker
