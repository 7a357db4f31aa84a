"""What a replica does while it leads."""

import asyncio
import logging

from extender.cluster.binder import Binder
from extender.cluster.leadership import NOT_LEADER, Leadership, Seat
from extender.cluster.mirror import PodMirror
from extender.cluster.podfeed import PodFeed
from extender.cluster.preemptor import Preemptor
from extender.cluster.waker import Waker
from extender.core.placer import CannotPlace, Placer
from extender.metrics import Metrics
from gpuslice.kube.client import Api
from gpuslice.kube.events import Events
from gpuslice.model.pod import Metadata
from gpuslice.program import forever, running, wait_at_most

log = logging.getLogger(__name__)

NOT_READY = "gpuslice is still reading the cluster's pods and GPUNodes"
# An error costs the pod seconds of back-off, so a call waits a little for the start to finish.
_PATIENCE_SECONDS = 3


class Terms:
    def __init__(self, api: Api, placer: Placer, seat: Seat, metrics: Metrics) -> None:
        self._placer = placer
        self.pods = PodMirror(placer)
        self._feed = PodFeed(api, self.pods)
        self.leadership = Leadership(api, seat, self._feed)
        self.binder = Binder(api, placer, self._confirm)
        self._events = Events(api, "gpuslice-extender", seat.host)
        self._waker = Waker(api, placer, metrics, self.pods.unbound)
        self.preemptor = Preemptor(
            api, placer, self._waker, self._events, metrics, self._confirm, self.pods.unbound
        )
        # Set by the service, once it has read the cluster.
        self.informed = asyncio.Event()
        self._placing = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        """A standby is ready too, since it serves the webhook."""
        return self._placing.is_set() or (self.informed.is_set() and self.leadership.has_stood_by)

    async def run(self) -> None:
        async with running(self.leadership.run(self._lead), self._events.run()):
            # A list that begins after the claim needs no catching up.
            await self.leadership.decided.wait()
            await self._feed.run()

    async def why_not_placing(self, pod: Metadata) -> str:
        if not self._placing.is_set():
            self.leadership.called(pod)
            await wait_at_most(_PATIENCE_SECONDS, self._placing)
        if self._placing.is_set():
            return ""
        return NOT_LEADER if self.informed.is_set() and not self.leadership.term else NOT_READY

    async def _confirm(self) -> None:
        if not self._placing.is_set():
            raise CannotPlace(NOT_LEADER)
        await self.leadership.confirm()

    async def _lead(self) -> None:
        try:
            await self.informed.wait()
            await self._feed.catch_up()
            await self.binder.take_over(self.pods.contested())
            self._placing.set()
            ledger = self._placer.ledger
            log.info("placing pods: %d nodes, %d pods", len(ledger.states()), len(ledger.uids))
            async with running(
                self.binder.settle_overdue(), self._waker.run(), self.preemptor.run()
            ):
                await forever()
        finally:
            self._placing.clear()
            self._placer.stand_down()
