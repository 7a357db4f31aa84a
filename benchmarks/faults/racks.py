"""Urgent pods and gangs with rules about one another, on full nodes of their own."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.faults.calls import call_until_done
from benchmarks.faults.pools import GPU_MIB
from benchmarks.faults.rules import REQUIRED, broken_rules, evictions_in_vain, gpu_of
from benchmarks.faults.teams import GANG, GANG_SIZE
from benchmarks.fleet import NOW
from benchmarks.recount import Json
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.simulation.fleet import GpuGroup, NodeGroup

# The name of the nodes and of the namespace. The nodes are in no autoscaled pool.
RACKS = "racks"
HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
NODES = {
    f"{RACKS}-{number}": {"pool": RACKS, HOST: f"{RACKS}-{number}", ZONE: zone}
    for number, zone in enumerate("aabb")
}
_GPUS = 2
RACK_NODES = [
    NodeGroup(name, [GpuGroup("nvidia", "A10", GPU_MIB, _GPUS)], labels=labels)
    for name, labels in NODES.items()
]
_PODS = paths.namespaced(RACKS, "pods")
_PATIENCE_SECONDS = 90
# Long enough for a pending pod to evict another.
QUIET_SECONDS = 2


def rule(kind: str, key: str, role: str = "worker") -> Json:
    term = {"topologyKey": key, "labelSelector": {"matchLabels": {"role": role}}}
    return {"affinity": {kind: {REQUIRED: [term]}}}


_PORTS = [{"containerPort": 80, "hostPort": 8080}]
WITH_A_PORT = {"containers": [{"name": "app", "image": "benchmark", "ports": _PORTS}]}


class Case(NamedTuple):
    label: str
    workers: int
    spec: Json
    # How many of its pods can run, each for one eviction.
    fitting: int
    is_gang: bool = False
    has_leader: bool = False


CASES = (
    Case("a gang in one zone", 3, rule("podAffinity", ZONE), 3, is_gang=True),
    Case("a gang that is larger than a zone", 5, rule("podAffinity", ZONE), 0, is_gang=True),
    Case(
        "a gang near its leader",
        2,
        rule("podAffinity", ZONE, "leader"),
        3,
        is_gang=True,
        has_leader=True,
    ),
    Case(
        "a gang with one port on one node",
        2,
        WITH_A_PORT | {"nodeSelector": NODES[f"{RACKS}-0"]},
        0,
        is_gang=True,
    ),
    Case("replicas with one port", 6, WITH_A_PORT, 4),
    Case("replicas on separate nodes", 6, rule("podAntiAffinity", HOST), 4),
    Case("replicas in separate zones", 3, rule("podAntiAffinity", ZONE), 2),
)


class Racks:
    def __init__(self, api: Api, chance: random.Random) -> None:
        self._api, self._chance = api, chance
        self._numbers = itertools.count()
        self._cases = itertools.cycle(chance.sample(CASES, len(CASES)))
        self._case = CASES[0]
        self._fillers: list[Json] = []
        self.judged = 0

    async def prepare(self) -> None:
        await self._api.call("POST", paths.NAMESPACES, {"metadata": {"name": RACKS}})

    async def fill(self) -> None:
        for _ in range(count := len(NODES) * _GPUS):
            await self._create("filler", {}, {})
        self._fillers = await self._await_pods(lambda pods: all(map(gpu_of, pods)))
        assert sum(map(bool, map(gpu_of, self._fillers))) == count, "the racks were not filled"

    async def submit(self) -> None:
        await asyncio.sleep(self._chance.random())
        case = self._case = next(self._cases)
        pods = [("worker", case.spec)] * case.workers
        if case.has_leader:
            pods.append(("leader", {}))
        gang = {GANG: f"rack-gang-{next(self._numbers)}", GANG_SIZE: str(len(pods))}
        for role, spec in pods:
            annotations = gang if case.is_gang else {}
            await self._create(role, annotations, spec | {"priorityClassName": "high"})

    async def judge(self) -> set[str]:
        """Returns the findings once the troubles are over, or else clears the pool."""
        case = self._case
        await self._await_pods(lambda pods: _urgent_bound(pods) >= case.fitting)
        await asyncio.sleep(QUIET_SECONDS)
        pods = await self._pods()
        findings = evictions_in_vain(self._fillers, pods) | broken_rules(pods, NODES)
        if (bound := _urgent_bound(pods)) != case.fitting:
            findings.add(f"{bound} pods were bound, and not {case.fitting}")
        if not findings:
            self.judged += 1
            await self._api.call("DELETE", _PODS, NOW)
        return {f"{case.label}: {finding}" for finding in findings}

    async def _create(self, role: str, annotations: Json, spec: Json) -> None:
        about = {
            "name": f"{role}-{next(self._numbers)}",
            "labels": {"role": role},
            "annotations": {"gpuslice.io/gpumem": str(GPU_MIB), **annotations},
        }
        plain = {
            "containers": [{"name": "app", "image": "benchmark"}],
            "nodeSelector": {"pool": RACKS},
        }
        await call_until_done(self._api, "POST", _PODS, {"metadata": about, "spec": plain | spec})

    async def _pods(self) -> list[Json]:
        return list((await self._api.get(_PODS, Json))["items"])

    async def _await_pods(self, is_reached: Callable[[list[Json]], bool]) -> list[Json]:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not is_reached(pods := await self._pods()) and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        return pods


def _urgent_bound(pods: list[Json]) -> int:
    return sum(bool(gpu_of(pod)) for pod in pods if pod["metadata"]["labels"]["role"] != "filler")
