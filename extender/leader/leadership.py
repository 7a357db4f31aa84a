"""Which replica places pods: the last one that wrote its term into our Lease.

No clock is trusted. A leader sends a Binding for a version of a pod only if it has read the Lease
since it got that version. A successor writes the Lease, catches up, and then gives every unbound
pod a new version. So a Binding of the old leader is either seen or can never land.

One reading serves for all the unbound pods that the watch had shown when it began.
"""

import asyncio
import itertools
import logging
import time
import uuid
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import msgspec

from extender.watches.pod_watch import PodWatch
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects.pod import Fields, Metadata, Object
from gpuslice.runtime.program import Job, running, wait_at_most
from gpuslice.scheduling.placer import CannotPlace

log = logging.getLogger(__name__)

LEASE = "gpuslice-extender"
NOT_LEADER = "another replica of the gpuslice extender places pods"
_PAGE = "gpuslice.io/page"
_POLL_SECONDS = 1


class Election(NamedTuple):
    """Where a replica is."""

    namespace: str
    # kube-scheduler signs its Lease with the same name.
    host: str
    # The path of that Lease. Empty: whichever scheduler calls is taken to lead.
    scheduler_lease: str = ""
    # Where the others reach its page, as relay.fetch takes it.
    page: str = ""


class _Spec(Fields):
    holder_identity: str = ""


class _Lease(Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)


class Leadership:
    def __init__(self, api: Api, election: Election, pod_watch: PodWatch) -> None:
        self._api = api
        self._election = election
        self._pod_watch = pod_watch
        self._lease = paths.lease(election.namespace, LEASE)
        # Never the same twice. Empty on standby.
        self.term = ""
        self._signature = f"{election.host}_{uuid.uuid4()}"
        self._claims = itertools.count()
        self._claimed_for: str | None = None
        self._called = asyncio.Event()
        self._lost = asyncio.Event()
        self.decided = asyncio.Event()
        self.has_stood_by = False
        # When the API server last answered. A replica asks each second, whether or not it leads.
        self.heard_at = time.monotonic()
        self._reading = asyncio.Lock()
        self._readings = self._last_good_reading = 0
        # How much the watch had shown when the last good reading began.
        self._confirmed = 0

    async def run(self, lead: Callable[[], Job]) -> NoReturn:
        """Runs lead() during each term."""
        while True:
            await self._win()
            async with running(lead()):
                await self._keep()
            log.info("standing by")

    def called(self, pod: Metadata) -> None:
        """Our scheduler takes itself for the leader."""
        self._pod_watch.offer(pod)
        self._called.set()

    async def confirm(self) -> None:
        """Raises CannotPlace unless the term has lasted until after this call began."""
        term = self.term
        wanted = self._readings + 1
        async with self._reading:
            # Callers that come while it is read share the next reading.
            if term and term == self.term and self._last_good_reading < wanted:
                number = self._readings = self._readings + 1
                shown = self._pod_watch.shown
                if await self._holder_of(self._lease) == term:
                    self._last_good_reading, self._confirmed = number, shown
                elif term == self.term:
                    self._lose()
        if not term or term != self.term:
            raise CannotPlace(NOT_LEADER)

    def is_confirmed_for(self, pod: Metadata) -> bool:
        """Tells whether the term has lasted until after this version of the pod came to be."""
        return bool(self.term) and self._pod_watch.had_shown(pod, self._confirmed)

    async def page_of_the_leader(self) -> str:
        return (await self._api.get(self._lease, _Lease)).metadata.annotations.get(_PAGE, "")

    async def _win(self) -> None:
        while not self.term:
            is_called = self._called.is_set()
            self._called.clear()
            try:
                scheduler = await self._own_scheduler()
                # Unasked only once, or two replicas that both qualify would take turns for ever.
                if scheduler is not None and (
                    is_called or scheduler != self._claimed_for or await self._is_abandoned()
                ):
                    await self._acquire()
                    self._claimed_for = scheduler
            except ApiError as error:
                log.warning("cannot tell who leads: %s", error)
            else:
                self.has_stood_by |= not self.term
                self.decided.set()
            if not self.term:
                await wait_at_most(_POLL_SECONDS, self._called)

    async def _is_abandoned(self) -> bool:
        """A claim that timed out may land later, and end the term of one that did not."""
        holder = await self._holder_of(self._lease)
        is_elsewhere = self._election.scheduler_lease and _host_of(holder) != self._election.host
        return bool(is_elsewhere) or holder.startswith(self._signature)

    async def _acquire(self) -> None:
        term = f"{self._signature}-{next(self._claims)}"
        about = {"name": LEASE, "annotations": {_PAGE: self._election.page}}
        claim = {"metadata": about, "spec": {"holderIdentity": term}}
        try:
            await self._api.patch(self._lease, claim)
        except ApiError as error:
            if error.status != 404:
                raise
            # No manifest has it, since Argo CD applies no Lease.
            await self._api.call("POST", self._lease.rpartition("/")[0], claim)
        self.term = term
        self._lost.clear()
        self._pod_watch.mark()
        log.info("leading")

    async def _keep(self) -> None:
        async with running(self._poll()):
            await self._lost.wait()
        self._called.clear()

    async def _poll(self) -> None:
        while self.term:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                if await self._own_scheduler() is None:
                    self._lose()
                await self.confirm()
            except CannotPlace:
                return
            except ApiError as error:
                log.warning("cannot tell who leads: %s", error)

    def _lose(self) -> None:
        self.term, self.has_stood_by = "", True
        self._lost.set()

    async def _own_scheduler(self) -> str | None:
        """Returns our scheduler's identity, unless it is known not to lead."""
        if not self._election.scheduler_lease:
            return ""
        holder = await self._holder_of(self._election.scheduler_lease)
        return holder if _host_of(holder) == self._election.host else None

    async def _holder_of(self, path: str) -> str:
        lease = await self._api.find(path, _Lease)
        self.heard_at = time.monotonic()
        return lease.spec.holder_identity if lease else ""


def _host_of(holder: str) -> str:
    return holder.rpartition("_")[0]
