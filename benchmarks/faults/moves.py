"""Moves on nodes of their own, each with a rival for the room of its replacement."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from benchmarks.faults.calls import call_until_done
from benchmarks.faults.pools import GPU_MIB, HOME, MOVERS
from benchmarks.faults.rules import gpu_of
from benchmarks.fleet import NOW
from benchmarks.recount import GpuKey, Json
from gpuslice.kube import paths
from gpuslice.kube.client import Api

T = TypeVar("T")

_PODS = paths.namespaced(MOVERS, "pods")
_SETS = paths.namespaced(MOVERS, "replicasets", "/apis/apps/v1")
_RECORD = paths.config_map(HOME, "gpuslice-moves")
_REPLICAS = 4
# How long a replacement is held back, so that troubles and the rival can strike meanwhile.
_GATED_SECONDS = 3
_PATIENCE_SECONDS = 110


class Lost(Exception):
    pass


class Movers:
    def __init__(self, api: Api, chance: random.Random) -> None:
        self._api, self._chance = api, chance
        self._numbers = itertools.count()
        self.findings: set[str] = set()
        self.moved = 0

    async def prepare(self) -> None:
        about = {"name": MOVERS, "annotations": {"gpuslice.io/movable": "true"}}
        await self._api.call("POST", paths.NAMESPACES, {"metadata": about})

    async def scatter(self) -> None:
        """Half of each GPU. By their own policy, no replacement would join another pod."""
        template = self._pod("", GPU_MIB // 2, {"gpuslice.io/policy": "spread"})
        labels = template["metadata"]["labels"] = {"app": f"set-{next(self._numbers)}"}
        template["spec"]["schedulingGates"] = [{"name": "benchmark.gpuslice.io/hold"}]
        spec = {"replicas": _REPLICAS, "selector": {"matchLabels": labels}, "template": template}
        await self._api.call("POST", _SETS, {"metadata": {"name": labels["app"]}, "spec": spec})

        async def all_are_bound() -> bool:
            for pod in (pods := await self._pods()):
                await self._ungate(pod)
            return sum(bool(gpu_of(pod)) for pod in pods) == _REPLICAS

        await self._until(all_are_bound, "movable pods were not placed")

    async def move_one(self) -> None:
        """For a pending pod, or as gpuslice defrag asks. Clears the pool afterwards."""
        await asyncio.sleep(self._chance.random())
        try:
            await self._move_one(await self._pods())
            self.moved += 1
        except Lost as finding:
            record = (await self._api.get(_RECORD, Json))["data"]
            places = sorted(filter(None, map(gpu_of, await self._pods())))
            self.findings.add(f"{finding}. The pods are on {places}, and the record is {record}")
            return
        await self._api.call("DELETE", _SETS)

        async def is_empty() -> bool:
            await self._api.call("DELETE", _PODS, NOW)
            return not await self._pods()

        await self._until(is_empty, "the movable pods did not go")

    async def _move_one(self, before: list[Json]) -> None:
        uids = {pod["metadata"]["uid"] for pod in before}
        if is_for_a_pod := self.moved % 2 == 0:
            await call_until_done(self._api, "POST", _PODS, self._pod("whole", GPU_MIB))
        else:
            await self._request(*(pair := self._chance.sample(before, 2)))

        async def replacement() -> Json | None:
            if not is_for_a_pod and await self._was_refused_for_a_guarantee():
                print("A guarantee forbade a move, which is asked for again", flush=True)
                await self._request(*pair)
            new = (p for p in await self._pods() if p["metadata"]["uid"] not in uids)
            return next((pod for pod in new if "ownerReferences" in pod["metadata"]), None)

        new = await self._until(replacement, "no pod was moved")
        progress = await self._record("progress")
        if not (moves := [each for each in progress["active"] if each["uid"] in uids]):
            raise Lost("a pod was evicted, and no room is recorded for its replacement")
        targets = {(move["node"], *move["loads"]) for move in moves}
        node, gpu = min(targets)
        rival = self._pod("rival", GPU_MIB // 2, {"gpuslice.io/gpu-id": gpu})
        # Or another move would make room for the rival.
        for pod in before:
            await self._opt_out(pod)
        rival["spec"]["nodeSelector"]["kubernetes.io/hostname"] = node
        await call_until_done(self._api, "POST", _PODS, rival)
        await asyncio.sleep(_GATED_SECONDS)
        await self._ungate(new)
        landed = await self._until(
            lambda: self._gpu(new["metadata"]["name"]), "a replacement was not placed"
        )
        if landed not in targets or await self._gpu("rival"):
            raise Lost("a replacement lost the room that was reserved for it")
        if is_for_a_pod:
            await self._until(lambda: self._gpu("whole"), "a move did not let its pod fit")

    async def _request(self, pod: Json, beside: Json) -> None:
        node, gpu = gpu_of(beside) or ("", "")
        move = {"uid": pod["metadata"]["uid"], "node": node, "gpus": [gpu]}
        request = json.dumps({"id": str(next(self._numbers)), "moves": [move]})
        await self._api.patch(_RECORD, {"data": {"request": request}})

    async def _was_refused_for_a_guarantee(self) -> bool:
        """While a node is away, the guarantees may leave these pods no room for a replacement."""
        request, progress = await self._record("request"), await self._record("progress")
        is_answered = progress["request"] == request["id"]
        return is_answered and any("are guaranteed" in c for c in progress["outcomes"].values())

    async def _record(self, key: str) -> Json:
        return dict(json.loads((await self._api.get(_RECORD, Json))["data"][key]))

    async def _opt_out(self, pod: Json) -> None:
        change = {"metadata": {"labels": {"gpuslice.io/movable": "false"}}}
        await call_until_done(
            self._api, "PATCH", paths.named(_PODS, pod["metadata"]["name"]), change
        )

    async def _ungate(self, pod: Json) -> None:
        if pod["spec"].get("schedulingGates"):
            path = paths.named(_PODS, pod["metadata"]["name"])
            await call_until_done(self._api, "PATCH", path, {"spec": {"schedulingGates": None}})

    async def _pods(self) -> list[Json]:
        return list((await self._api.get(_PODS, Json))["items"])

    async def _gpu(self, name: str) -> GpuKey | None:
        return gpu_of(await self._api.get(paths.named(_PODS, name), Json))

    def _pod(self, name: str, mib: int, more: Json | None = None) -> Json:
        return {
            "metadata": {
                "name": name,
                "annotations": {"gpuslice.io/gpumem": str(mib), **(more or {})},
            },
            "spec": {
                "containers": [{"name": "app", "image": "benchmark"}],
                "nodeSelector": {"pool": MOVERS},
            },
        }

    async def _until(self, look: Callable[[], Awaitable[T | None]], finding: str) -> T:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (found := await look()):
            if time.monotonic() > deadline:
                raise Lost(finding)
            await asyncio.sleep(0.2)
        return found
