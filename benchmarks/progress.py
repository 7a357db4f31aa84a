"""What has become of some pods, and when."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

from benchmarks.decisions import PODS
from gpuslice.kube.client import Api
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.pod_details import PodDetails
from gpuslice.runtime.program import running


class Progress:
    def __init__(self) -> None:
        # By name, in the order of the binds.
        self.bound_at: dict[str, float] = {}
        self.refused: set[str] = set()
        self.gone: set[str] = set()
        self.is_listed = False

    def changed(self, pod: PodDetails) -> None:
        if pod.spec.node_name:
            self.bound_at.setdefault(pod.metadata.name, time.monotonic())
        elif pod.refusal:
            self.refused.add(pod.metadata.name)

    def deleted(self, pod: PodDetails) -> None:
        self.gone.add(pod.metadata.name)

    def listed(self, uids: set[str]) -> None:
        self.is_listed = True


async def until(condition: Callable[[], object], seconds: float) -> bool:
    """Whether it came true in that time."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    return bool(condition())


@contextlib.asynccontextmanager
async def progress_of(api: Api, pods: str = PODS) -> AsyncIterator[Progress]:
    progress = Progress()
    async with running(list_and_watch(api, pods, PodDetails, progress)):
        await until(lambda: progress.is_listed, 60)
        yield progress
