"""Creates pods and waits for what the scheduler makes of them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.pod_details import PodDetails
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.program import running
from gpuslice_cli.localcluster.cluster import LocalCluster

PODS = paths.namespaced("default", "pods")
_PATIENCE_SECONDS = 120


class Decisions:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._undecided: dict[str, asyncio.Future[bool]] = {}
        self._unbound: dict[str, asyncio.Future[bool]] = {}

    async def submit(self, pod: dict[str, Any]) -> bool:
        """Whether the pod was bound at its first try."""
        name = pod["metadata"]["name"]
        decision = self._undecided[name] = asyncio.Future()
        await self._api.call("POST", PODS, pod)
        try:
            return await asyncio.wait_for(decision, _PATIENCE_SECONDS)
        except TimeoutError:
            raise Failure(f"{name} was neither bound nor refused") from None

    def bound(self, name: str) -> asyncio.Future[bool]:
        return self._unbound.setdefault(name, asyncio.Future())

    def changed(self, pod: PodDetails) -> None:
        name, bound = pod.metadata.name, bool(pod.spec.node_name)
        if (bound or pod.refusal) and name in self._undecided:
            self._undecided.pop(name).set_result(bound)
        if bound and name in self._unbound:
            self._unbound.pop(name).set_result(True)

    def deleted(self, pod: PodDetails) -> None:
        pass

    def listed(self, uids: set[str]) -> None:
        pass


@contextlib.asynccontextmanager
async def decisions_of(cluster: LocalCluster) -> AsyncIterator[Decisions]:
    decisions = Decisions(cluster.api)
    async with running(
        list_and_watch(cluster.api, PODS, PodDetails, decisions), cluster.supervise()
    ):
        yield decisions
