"""Does for simulated nodes what a kubelet would: starts pods, ends them and deletes them."""

import asyncio
import logging
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, NoReturn, Protocol

import msgspec

from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.pod import Container, Metadata, Pod, PodSpec
from gpuslice.runtime.program import running

log = logging.getLogger(__name__)

# With any value. A pod stays Pending on its node, as if its image would not pull, and a new Node
# is not adopted.
NEVER_START = "simulation.gpuslice.io/never-start"
_AT_ONCE = 8
_OWN_FINALIZER = re.compile(r"[^/]*|([^/]*\.)?(kubernetes|k8s|x-k8s)\.io/.*")
_ENDED_BY_SIGTERM = {"exitCode": 143, "reason": "Error"}


class _Container(Container):
    image: str = ""


class _Spec(PodSpec):
    containers: list[_Container] = []  # type: ignore[assignment]


class _Metadata(Metadata):
    finalizers: list[str] = []


class _Pod(Pod, kw_only=True):
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    spec: _Spec = msgspec.field(default_factory=_Spec)


class Follower(Protocol):
    """Another part of the simulated nodes, which shares the watch."""

    def changed(self, pod: Pod) -> None: ...

    def deleted(self, pod: Pod) -> None: ...


class Kubelets:
    def __init__(self, api: Api, nodes: Iterable[str], followers: Sequence[Follower]) -> None:
        self._followers = followers
        self._api = api
        self._nodes = set(nodes)
        # By uid, also those of other nodes, which may yet be added.
        self._pods: dict[str, _Pod] = {}
        self._due: dict[str, _Pod] = {}
        self._queue = asyncio.Queue[str]()
        # By UID, when a pod's grace period is over, and the timer for that.
        self._stopping: dict[str, tuple[float, asyncio.TimerHandle]] = {}

    async def run(self) -> None:
        async with running(*(self._work() for _ in range(_AT_ONCE))):
            await list_and_watch(self._api, paths.PODS, _Pod, self, "spec.nodeName!=")

    def changed(self, pod: _Pod) -> None:
        self._pods[pod.metadata.uid] = pod
        for follower in self._followers:
            follower.changed(pod)
        starting = pod.status.phase == "Pending" and NEVER_START not in pod.metadata.annotations
        if pod.spec.node_name in self._nodes and (starting or pod.metadata.deletion_timestamp):
            self._due[pod.metadata.uid] = pod
            self._queue.put_nowait(pod.metadata.uid)

    def add_node(self, name: str) -> None:
        self._nodes.add(name)
        for pod in [pod for pod in self._pods.values() if pod.spec.node_name == name]:
            self.changed(pod)

    def deleted(self, pod: _Pod) -> None:
        for follower in self._followers:
            follower.deleted(pod)
        self._pods.pop(pod.metadata.uid, None)
        self._due.pop(pod.metadata.uid, None)
        if stopping := self._stopping.pop(pod.metadata.uid, None):
            stopping[1].cancel()

    def listed(self, uids: set[str]) -> None:
        for uid in self._pods.keys() - uids:
            self.deleted(self._pods[uid])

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
                    self._requeue(pod)

    def _requeue(self, pod: _Pod) -> None:
        self._due.setdefault(pod.metadata.uid, pod)
        self._queue.put_nowait(pod.metadata.uid)

    async def _advance(self, pod: _Pod) -> None:
        path = paths.pod(pod.metadata.namespace, pod.metadata.name)
        if not pod.metadata.deletion_timestamp:
            await self._report(path, pod, is_running=True)
            return
        # Whoever set a finalizer may wait for the last phase. With none, nobody would see it.
        has_ended = pod.status.phase in ("Succeeded", "Failed")
        if pod.metadata.finalizers and not has_ended and self._has_stopped(pod):
            await self._report(path, pod, is_running=False)
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod.metadata.uid}}
        await self._api.call("DELETE", path, options)

    def _has_stopped(self, pod: _Pod) -> bool:
        """With a user's finalizer it takes its whole grace period, to be seen terminating."""
        if all(map(_OWN_FINALIZER.fullmatch, pod.metadata.finalizers)):
            return True
        loop = asyncio.get_running_loop()
        end = loop.time() + pod.spec.termination_grace_period_seconds
        if earlier := self._stopping.get(pod.metadata.uid):
            end, timer = earlier
            timer.cancel()
        if loop.time() >= end:
            return True
        self._stopping[pod.metadata.uid] = end, loop.call_at(end, self._requeue, pod)
        return False

    async def _report(self, path: str, pod: _Pod, *, is_running: bool) -> None:
        unchanged = {"resourceVersion": pod.metadata.resource_version}
        await self._api.call(
            "PATCH",
            f"{path}/status",
            {"metadata": unchanged, "status": _status(pod, is_running)},
            content_type="application/strategic-merge-patch+json",
        )


def _status(pod: _Pod, is_running: bool) -> dict[str, Any]:
    now = datetime.now(UTC).replace(microsecond=0)
    conditions = (["Initialized"] if is_running else []) + ["ContainersReady", "Ready"]
    state = (
        {"running": {"startedAt": now}}
        if is_running
        else {"terminated": {**_ENDED_BY_SIGTERM, "finishedAt": now}}
    )
    return {
        **({"phase": "Running", "startTime": now} if is_running else {"phase": "Failed"}),
        "conditions": [
            {"type": condition, "status": str(is_running), "lastTransitionTime": now}
            for condition in conditions
        ],
        "containerStatuses": [
            {
                "name": container.name,
                "image": container.image,
                "ready": is_running,
                "started": is_running,
                "state": state,
            }
            for container in pod.spec.containers
        ],
    }
