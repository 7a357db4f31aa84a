"""Writes nominations just ahead of the scheduler, and withdraws those that have no hold."""

import asyncio
import itertools
import logging
import time
from collections.abc import Sequence
from typing import NoReturn

from extender.execution.gangs import GangScheduler
from extender.execution.pacing import in_slices
from extender.execution.requeue import Requeuer
from extender.metrics.registry import Metrics
from extender.watches.event_handlers import PodHandler
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.runtime.program import for_each, running, wait_at_most
from gpuslice.scheduling.placer import FilterResult, Placer
from gpuslice.scheduling.state.holds import Hold

log = logging.getLogger(__name__)

# Filter waits until the watch shows this many of the next nominations, but no longer than this.
# The scheduler's own watch may lag behind ours, so a lead of a few pods would not do.
_LEAD, _PATIENCE_SECONDS = 12, 0.2
_LOOK_SECONDS = 0.2
# Each write under way takes a connection, and a handshake costs more than the write.
_AT_ONCE = 16


class Nominator:
    def __init__(
        self,
        api: Api,
        placer: Placer,
        pods: PodHandler,
        *,
        requeuer: Requeuer,
        gangs: GangScheduler,
        metrics: Metrics,
    ) -> None:
        self._api, self._placer, self._metrics = api, placer, metrics
        self._nominations, self._progress = pods.nominations, pods.has_changed
        self._requeuer, self._gangs = requeuer, gangs
        # Only the scheduler's calls set it, so nothing is nominated while that is away.
        self._is_due = asyncio.Event()
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def filter(self, pod: Pod, nodes: Sequence[str]) -> FilterResult:
        """Answers filter for any pod, whether or not it is nominated."""
        placer, nominations = self._placer, self._nominations
        is_new = pod.metadata.uid not in placer.waiting
        if (verdict := nominations.answer(pod, nodes, time.monotonic())) is None:
            verdict = await self._gangs.filter(pod, nodes)
            if is_new and not verdict.nodes and placer.nominations:
                # It is ahead of the nominated pods, so their room is its own first.
                nominations.release_all()
                await self._requeuer.dispatch()
                verdict = await self._gangs.filter(pod, nodes)
        if len(verdict.nodes) > 1:
            nominations.note_undecided(pod.metadata.uid)
        if not self._is_due.is_set() and nominations.next_batch():
            self._is_due.set()
        await self._keep_the_lead()
        return verdict

    async def run(self) -> NoReturn:
        async with running(self._withdraw_the_outlived()):
            while True:
                await self._is_due.wait()
                try:
                    await self._nominate(self._nominations.next_batch())
                finally:
                    self._is_due.clear()
                    self._progress.set()

    async def _keep_the_lead(self) -> None:
        """A pod that the scheduler took before its nomination would cost that write for nothing."""
        nominations, held = self._nominations, self._placer.nominations

        def is_ready(uid: str) -> bool:
            return nominations.is_written(held[uid]) if uid in held else not self._is_due.is_set()

        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (left := deadline - time.monotonic()) > 0 and not all(
            is_ready(pod.metadata.uid) for pod in itertools.islice(nominations.arrivals, _LEAD)
        ):
            self._progress.clear()
            await wait_at_most(left, self._progress)

    async def _nominate(self, pods: Sequence[Pod]) -> None:
        async with asyncio.TaskGroup() as writes:
            async for pod in in_slices(pods):
                # The pending pods come first for any room that has come free.
                await self._requeuer.dispatch()
                if pod not in self._nominations.arrivals:
                    continue
                if not (hold := self._nominations.hold(pod, time.monotonic())):
                    break
                writes.create_task(self._write(pod, hold))

    async def _write(self, pod: Pod, hold: Hold) -> None:
        if await self._patch(pod, hold.node, {"nominatedNodeName": hold.node}):
            self._metrics.nominations.inc()
        elif self._placer.nominations.get(pod.metadata.uid) is hold:
            self._nominations.give_up(pod)

    async def _withdraw_the_outlived(self) -> NoReturn:
        """These include what an earlier leader has left."""

        async def withdraw(pod: Pod) -> None:
            # The scheduler may have put a nomination of its own in the place of ours.
            is_ours = pod.status.nominated_node_name == pod.metadata.annotations[names.NOMINATED]
            if not await self._patch(pod, None, {"nominatedNodeName": None} if is_ours else {}):
                await asyncio.sleep(_LOOK_SECONDS * 5)

        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if pods := self._nominations.outlived():
                await for_each(pods, withdraw, _AT_ONCE)

    async def _patch(self, pod: Pod, mark: str | None, status: dict[str, str | None]) -> bool:
        """It names the pod's version, so it cannot land after a Binding or a change of leader."""
        about = pod.metadata
        metadata = {
            "resourceVersion": about.resource_version,
            "annotations": {names.NOMINATED: mark},
        }
        try:
            path = paths.pod(about.namespace, about.name) + "/status"
            async with self._turns:
                await self._api.patch(path, {"metadata": metadata, "status": status})
        except ApiError as error:
            if error.status not in (404, 409):
                log.warning("cannot change the nomination of %s: %s", pod.full_name, error)
            return False
        return True
