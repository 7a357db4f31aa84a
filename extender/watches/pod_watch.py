"""The watch on pods, and the proof that it has shown all that happened before some moment."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable
from typing import NoReturn

from extender.execution.requeue import touch
from extender.watches.event_handlers import PodHandler
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.runtime.program import running

_ECHO_SECONDS = 2


class PodWatch:
    """A watch keeps order, so a change of our own that comes back proves it. So does a new list."""

    def __init__(self, api: Api, handler: PodHandler) -> None:
        self._api = api
        self._handler = handler
        self._token = uuid.uuid4().hex
        self._has_proof = False
        self._is_listing = True
        self._pod_to_touch: Metadata | None = None
        self._changed = asyncio.Event()
        self._list_again = asyncio.Event()
        # Counts the versions of unbound pods. By uid, the latest version and its number.
        self.shown = 0
        self._versions: dict[str, tuple[str, int]] = {}

    async def run(self) -> NoReturn:
        while True:
            self._list_again.clear()
            watch = list_and_watch(
                self._api, paths.PODS, Pod, self, paths.UNFINISHED, self._listing
            )
            async with running(watch):
                await self._list_again.wait()

    def mark(self) -> None:
        """Makes this the moment that catch_up is about."""
        self._token, self._has_proof = uuid.uuid4().hex, False

    def offer(self, pod: Metadata) -> None:
        """Notes a pod that the scheduler asks about. Until there is one, there is no hurry."""
        self._pod_to_touch = pod
        self._changed.set()

    async def catch_up(self) -> None:
        await self._until(lambda: self._has_proof or bool(self._pod_to_touch))
        pod, self._pod_to_touch = self._pod_to_touch, None
        if pod and not self._has_proof:
            with contextlib.suppress(ApiError, TimeoutError):
                async with asyncio.timeout(_ECHO_SECONDS):
                    await touch(self._api, pod, self._token)
                    await self._until(lambda: self._has_proof)
        if not self._has_proof:
            self._list_again.set()
        await self._until(lambda: self._has_proof)

    def had_shown(self, pod: Metadata, count: int) -> bool:
        """Tells whether that version of the pod was among the first so many."""
        version, number = self._versions.get(pod.uid, ("", count + 1))
        return number <= count and version == pod.resource_version

    def changed(self, pod: Pod) -> None:
        if pod.spec.node_name:
            self._versions.pop(pod.metadata.uid, None)
        else:
            self.shown += 1
            self._versions[pod.metadata.uid] = pod.metadata.resource_version, self.shown
        self._handler.changed(pod)
        if pod.metadata.annotations.get(names.WOKEN) == self._token:
            self._has_proof = True
            self._changed.set()

    def deleted(self, pod: Pod) -> None:
        self._versions.pop(pod.metadata.uid, None)
        self._handler.deleted(pod)

    def listed(self, uids: set[str]) -> None:
        self._versions = {uid: each for uid, each in self._versions.items() if uid in uids}
        self._handler.listed(uids)
        self._is_listing = False
        self._changed.set()

    def _listing(self) -> None:
        self._is_listing = self._has_proof = True

    async def _until(self, holds: Callable[[], bool]) -> None:
        """Waits until that holds and no list is under way, since a list has no order."""
        while self._is_listing or not holds():
            self._changed.clear()
            await self._changed.wait()
