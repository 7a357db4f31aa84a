"""What a replica does while it leads."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import NoReturn

from extender.autoscaling.autoscaler import Autoscaler
from extender.autoscaling.planning.scale_up import ScalePlan
from extender.execution.announcements import Announcer
from extender.execution.binder import Binder
from extender.execution.cycles import CycleRunner
from extender.execution.direct_binding import DirectBinder
from extender.execution.executor import Executor
from extender.execution.gangs import GangScheduler
from extender.execution.history import HistoryKeeper
from extender.execution.journal import Journal
from extender.execution.moves import DefragRequests, follow_moves
from extender.execution.nominator import Nominator
from extender.execution.ram_keeper import RamKeeper
from extender.execution.requeue import Requeuer
from extender.execution.resizer import Resizer
from extender.leader.leadership import NOT_LEADER, Election, Leadership
from extender.metrics.registry import Metrics
from extender.watches.claims import ClaimHandler
from extender.watches.cluster import BudgetHandler, NamespaceHandler, NodeHandler
from extender.watches.event_handlers import PodHandler
from extender.watches.pod_watch import PodWatch
from gpuslice.allocations.disruption import Budget
from gpuslice.autoscaling.pools import Pools
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.events import Events
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.node import Node
from gpuslice.objects.pod import Metadata, Object
from gpuslice.runtime.program import Job, forever, running, wait_at_most
from gpuslice.runtime.yamlfile import FollowedFile
from gpuslice.scheduling.inheritance import inherit
from gpuslice.scheduling.placer import CannotPlace, Placer

log = logging.getLogger(__name__)

NOT_READY = "gpuslice is still reading the cluster's pods and GPUNodes"
# An error costs the pod seconds of back-off, so a call waits a little for the start to finish.
_PATIENCE_SECONDS = 3


class LeaderTasks:
    def __init__(
        self,
        api: Api,
        placer: Placer,
        election: Election,
        metrics: Metrics,
        pools: FollowedFile[Pools] | None = None,
    ) -> None:
        self._api = api
        self._placer = placer
        self.pods = PodHandler(placer, election.namespace)
        self._pod_watch = PodWatch(api, self.pods)
        self.leadership = Leadership(api, election, self._pod_watch)
        self._events = Events(api, "gpuslice-extender", election.host)
        placer.own_namespace = election.namespace
        ram = RamKeeper(api, placer.ledger, election.namespace, self._events, pools)
        self.binder = Binder(
            api, placer, confirm=self._confirm, is_confirmed=self._is_confirmed_for, ram=ram
        )
        direct = DirectBinder(api, placer, self.binder, self._events, metrics)
        self.requeuer = Requeuer(api, placer, metrics, self.pods.unbound, direct.bind)
        self.gangs = GangScheduler(api, placer, self.requeuer)
        self.nominator = Nominator(
            api, placer, self.pods, requeuer=self.requeuer, gangs=self.gangs, metrics=metrics
        )
        self.claims = ClaimHandler(placer.ledger)
        self.nodes = NodeHandler(placer.facts, self.pods.agents)
        self._namespaces, self._budgets = NamespaceHandler(placer), BudgetHandler(placer)
        requeuer, announcer = self.requeuer, Announcer(self._events, metrics)
        self._journal = journal = Journal(api, election.namespace, placer.moves, self._confirm)
        self._executor = executor = Executor(
            api,
            placer,
            journal=journal,
            requeuer=requeuer,
            announcer=announcer,
            confirm=self._confirm,
        )
        watched = self._budgets.synced, self._namespaces.synced, self.nodes.synced
        self.cycles = CycleRunner(
            api, placer, executor=executor, requeuer=requeuer, announcer=announcer
        )
        mover, unbound = self.cycles.cycle.mover, self.pods.unbound
        defrag = DefragRequests(
            api, placer, journal=journal, executor=executor, requeuer=requeuer, mover=mover
        )
        self._history = HistoryKeeper(api, placer, election.namespace)
        self._jobs: list[Callable[[], Job]] = [
            self._history.keep_sampling,
            self._history.keep_storing,
            requeuer.run,
            self.gangs.run,
            self.nominator.run,
            journal.follow,
            lambda: _after(watched, defrag.run),
            lambda: follow_moves(
                placer, journal=journal, requeuer=requeuer, announcer=announcer, unbound=unbound
            ),
            lambda: self.pods.agents.keep_waking(api, self.claims.ticket_holders),
            Resizer(
                api, placer, requeuer, self._events, metrics, confirm=self._confirm, ram=ram
            ).run,
            ram.run,
        ]
        self._watched = watched
        self._autoscaler = None
        if pools:
            self._autoscaler = Autoscaler(
                api,
                placer,
                pools,
                election.namespace,
                requeuer,
                self._events,
                metrics.autoscaling,
                self.nodes.synced,
            )
            self._jobs.append(self._autoscaler.run)
        # Set by the service, once it has read the cluster.
        self.informed = asyncio.Event()
        self._placing = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        """A standby is ready too, since it serves the webhook."""
        return self._placing.is_set() or (self.informed.is_set() and self.leadership.has_stood_by)

    def scale_plan(self) -> ScalePlan:
        return self._autoscaler.plan if self._autoscaler else ScalePlan()

    async def run(self) -> None:
        watches = (
            list_and_watch(self._api, paths.NODES, Node, self.nodes),
            list_and_watch(self._api, paths.NAMESPACES, Object, self._namespaces),
            list_and_watch(self._api, paths.DISRUPTION_BUDGETS, Budget, self._budgets),
            self.claims.run(self._api),
        )
        async with running(self.leadership.run(self._lead), self._events.run(), *watches):
            # A list that begins after the claim needs no catching up.
            await self.leadership.decided.wait()
            await self._pod_watch.run()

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

    def _is_confirmed_for(self, pod: Metadata) -> bool:
        return self._placing.is_set() and self.leadership.is_confirmed_for(pod)

    async def _lead(self) -> None:
        try:
            await self.informed.wait()
            await self._pod_watch.catch_up()
            # That requeues them, so the oldest go first.
            contested = sorted(self.pods.contested(), key=lambda pod: pod.creation_timestamp or "")
            self._placer.resizes.take_over()
            await self.binder.take_over(contested)
            recorded, _ = await asyncio.gather(self._journal.take_over(), self._history.take_over())
            inherited = inherit(self._placer, recorded, self.pods.unbound, self.cycles.clock)
            self._journal.plans = [plan.entry for plan in inherited if plan.entry]
            self._placing.set()
            ledger = self._placer.ledger
            log.info("placing pods: %d nodes, %d pods", len(ledger.states()), len(ledger.uids))
            async with asyncio.TaskGroup() as evictions:
                for plan in inherited:
                    evictions.create_task(self._executor.carry_out(plan))
                jobs = (
                    *self._jobs,
                    lambda: _after(self._watched, lambda: self.cycles.run(evictions)),
                )
                async with running(self.binder.settle_overdue(), *map(_restarting, jobs)):
                    await forever()
        finally:
            self._placing.clear()
            self._placer.step_down()


async def _after(events: Iterable[asyncio.Event], job: Callable[[], Job]) -> None:
    for event in events:
        await event.wait()
    await job()


async def _restarting(job: Callable[[], Job]) -> NoReturn:
    """These work on tenants' objects. A fault with one must not stop placement for all."""
    while True:
        try:
            await job()
        except Exception:
            log.exception("serving the pending pods failed, and starts again")
        await asyncio.sleep(1)
