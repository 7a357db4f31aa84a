"""Does for simulated nodes what a kubelet would: starts pods and finishes their deletion."""

import asyncio
import logging
from collections.abc import Container as Names
from datetime import UTC, datetime
from typing import Any, NoReturn

from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.watch import follow
from gpuslice.model.pod import Fields, Object, PodStatus
from gpuslice.program import running

log = logging.getLogger(__name__)

# On a pod, with any value: it stays Pending on its node, as if its image would not pull.
NEVER_START = "simulation.gpuslice.io/never-start"
_AT_ONCE = 8


class _Container(Fields):
    name: str
    image: str = ""


class _Spec(Fields):
    node_name: str
    containers: list[_Container]


class _Pod(Object):
    spec: _Spec
    status: PodStatus


class Kubelets:
    def __init__(self, api: Api, nodes: Names[str]) -> None:
        self._api = api
        self._nodes = nodes
        self._due: dict[str, _Pod] = {}
        self._queue = asyncio.Queue[str]()

    async def run(self) -> None:
        async with running(*(self._work() for _ in range(_AT_ONCE))):
            await follow(self._api, paths.PODS, _Pod, self, "spec.nodeName!=")

    def changed(self, pod: _Pod) -> None:
        starting = pod.status.phase == "Pending" and NEVER_START not in pod.metadata.annotations
        if pod.spec.node_name in self._nodes and (starting or pod.metadata.deletion_timestamp):
            self._due[pod.metadata.uid] = pod
            self._queue.put_nowait(pod.metadata.uid)

    def deleted(self, pod: _Pod) -> None:
        self._due.pop(pod.metadata.uid, None)

    def listed(self, uids: set[str]) -> None:
        pass

    async def _work(self) -> NoReturn:
        while True:
            uid = await self._queue.get()
            if not (pod := self._due.pop(uid, None)):
                continue
            try:
                await self._advance(pod)
            except ApiError as error:
                # The pod is gone, or has changed and will come by again.
                if error.status not in (404, 409):
                    log.warning("pod %s: %s", pod.metadata.name, error)
                    await asyncio.sleep(1)
                    self._due.setdefault(uid, pod)
                    self._queue.put_nowait(uid)

    async def _advance(self, pod: _Pod) -> None:
        path = paths.pod(pod.metadata.namespace, pod.metadata.name)
        if pod.metadata.deletion_timestamp:
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod.metadata.uid}}
            await self._api.call("DELETE", path, options)
        else:
            unchanged = {"resourceVersion": pod.metadata.resource_version}
            await self._api.call(
                "PATCH",
                f"{path}/status",
                {"metadata": unchanged, "status": _running(pod)},
                content_type="application/strategic-merge-patch+json",
            )


def _running(pod: _Pod) -> dict[str, Any]:
    now = datetime.now(UTC).replace(microsecond=0)
    return {
        "phase": "Running",
        "startTime": now,
        "conditions": [
            {"type": condition, "status": "True", "lastTransitionTime": now}
            for condition in ("Initialized", "ContainersReady", "Ready")
        ],
        "containerStatuses": [
            {
                "name": container.name,
                "image": container.image,
                "ready": True,
                "started": True,
                "state": {"running": {"startedAt": now}},
            }
            for container in pod.spec.containers
        ],
    }
