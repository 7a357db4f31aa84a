"""Carries out a plan of preemption: all of its victims go, or none."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Collection, Container, Mapping, Sequence
from typing import NamedTuple

import msgspec

from extender.execution.binder import can_be_bound
from extender.execution.requeue import Requeuer
from extender.metrics.registry import Metrics
from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.events import Events
from gpuslice.kube.eviction import Outcome, evict
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.runtime.program import Job
from gpuslice.scheduling.placer import CannotPlace, Placer
from gpuslice.scheduling.preemption import Plan
from gpuslice.scheduling.state.gangs import Gang
from gpuslice.scheduling.state.pending import PendingPod
from gpuslice.scheduling.state.records import Reservation

log = logging.getLogger(__name__)

# For this long the nodes that the scheduler offered are taken to suit the pod still.
_FRESH_SECONDS = 5
_LOOK_SECONDS = 0.1
# What a victim may take beyond its grace period.
_SLACK_SECONDS = 30
_SPARED_SECONDS = 30
# After a failed call, and for the watch to show what an eviction took from a budget.
_REST_SECONDS = 1
_AT_ONCE = 16


class _Eviction(NamedTuple):
    pending_pod: PendingPod
    plan: Plan
    # That pod, or all of its gang.
    members: list[Pod]
    kept: dict[str, Reservation]
    reclaims: bool
    # The victims that are members of a gang.
    in_gangs: Container[str]


class Evictor:
    def __init__(
        self,
        api: Api,
        placer: Placer,
        requeuer: Requeuer,
        events: Events,
        metrics: Metrics,
        confirm: Callable[[], Awaitable[None]],
        on_release: Callable[[AllocatedPod], None],
    ) -> None:
        """on_release: is told of each pod that leaves `victims`."""
        self._on_release = on_release
        self._api = api
        self._placer = placer
        self._requeuer = requeuer
        self._events = events
        self._metrics = metrics
        self._confirm = confirm
        self._turn = asyncio.Semaphore(_AT_ONCE)
        # By uid, the pods that are chosen or have just been evicted.
        self.victims: dict[str, AllocatedPod] = {}
        # By uid, until when a pod is not to be counted on.
        self.spared: dict[str, float] = {}

    def begin(
        self,
        pending_pod: PendingPod,
        plan: Plan,
        others: Sequence[tuple[PendingPod, Plan]] = (),
        *,
        reclaims: bool = False,
    ) -> Job:
        """Keeps the room at once. What it returns does the evicting.

        others: the rest of the pod's gang. Their victims are in the pod's own plan too.
        """
        placer, now = self._placer, time.monotonic()
        running = [each for each in plan.victims if each.uid not in placer.reservations]
        for victim in plan.victims:
            placer.unreserve(victim.uid)
        plan = plan._replace(victims=running)
        grace = max((each.grace_seconds for each in running + plan.leaving), default=0)
        is_fresh = now < pending_pod.since + _FRESH_SECONDS
        asked_by = now if is_fresh else now + placer.seconds_to_retry
        for member, own in ((pending_pod, plan), *others):
            awaiting = plan._replace(node=own.node, loads=own.loads)
            placer.reserve(member, awaiting, asked_by + grace + _SLACK_SECONDS)
        self.victims |= {each.uid: each for each in running}
        members = [each.pod for each, _ in ((pending_pod, plan), *others)]
        in_gangs = {each.uid for each in running if each.uid in placer.gangs.of_pod}
        kept = {pod.metadata.uid: placer.reservations[pod.metadata.uid] for pod in members}
        eviction = _Eviction(pending_pod, plan, members, kept, reclaims, in_gangs)
        return self._carry_out(eviction, asked_by)

    def expire(self, now: float) -> None:
        placer = self._placer
        for uid, reservation in list(placer.reservations.items()):
            if reservation.expires <= now:
                placer.unreserve(uid)
                # They are stuck, and their room is not to be counted on again.
                self.spared |= {each.uid: math.inf for each in reservation.awaited}
        for uid, until in list(self.spared.items()):
            if until <= now or not (
                uid in placer.allocated_pods.by_uid or uid in placer.gangs.of_pod
            ):
                del self.spared[uid]
                if assignment := placer.ledger.assignment(uid):
                    placer.queue.for_preemption.nodes.add(assignment.node)

    async def _carry_out(self, eviction: _Eviction, asked_by: float) -> None:
        placer, (pending_pod, plan, members, *_) = self._placer, eviction
        evicted: dict[str, AllocatedPod] = {}
        nodes = {
            each.uid: kept.node
            for each in plan.victims
            if (kept := placer.ledger.assignment(each.uid))
        }

        def stands() -> bool:
            return all(placer.reservations.get(uid) is own for uid, own in eviction.kept.items())

        try:
            if plan.victims and await self._is_offered_lately(pending_pod, stands, asked_by):
                async with self._turn:
                    if stands() and await self._is_worth_it(members, plan):
                        await self._evict_all(plan.victims, stands, evicted)
        except (ApiError, CannotPlace) as error:
            log.warning("cannot preempt for %s: %s", pending_pod.pod.full_name, error)
            await asyncio.sleep(_REST_SECONDS)
        finally:
            self._cancel([each for each in plan.victims if each.uid not in evicted])
            self._announce(eviction, evicted.values(), nodes)
            asyncio.get_running_loop().call_later(_REST_SECONDS, self._release, [*evicted.values()])

    async def _evict_all(
        self,
        victims: list[AllocatedPod],
        stands: Callable[[], bool],
        evicted: dict[str, AllocatedPod],
    ) -> None:
        """Once a gang has lost a member, the rest of it goes, whether the room is needed or not."""
        gangs = self._placer.gangs
        of_victims, begun = [gangs.of_pod.get(each.uid) for each in victims], set[Gang]()
        is_needed = True
        for victim, gang in zip(victims, of_victims, strict=True):
            is_needed = is_needed and stands()
            if not is_needed and gang not in begun:
                continue
            if gang and gangs.by_name.get(gang.name) is gang:
                # Or a replacement would join the members that have yet to go.
                gangs.resting[gang] = time.monotonic() + _REST_SECONDS
            if await self._evict(victim):
                evicted[victim.uid] = victim
                begun.update(filter(None, [gang]))
            else:
                is_needed = False

    async def _is_offered_lately(
        self, pending_pod: PendingPod, stands: Callable[[], bool], asked_by: float
    ) -> bool:
        """Only the scheduler knows whether the node suits the pod by now."""
        placer, uid, now = self._placer, pending_pod.pod.metadata.uid, time.monotonic()
        if asked_by <= now:
            return True
        await self._requeuer.requeue(pending_pod)
        while stands() and placer.waiting[uid].since <= pending_pod.since:
            if time.monotonic() > asked_by:
                placer.forget(uid)
            await asyncio.sleep(_LOOK_SECONDS)
        return stands()

    async def _is_worth_it(self, members: list[Pod], plan: Plan) -> bool:
        """Nobody goes unless all can, and the pods can take their place."""
        for pod in members:
            kept = self._placer.ledger.assignment(pod.metadata.uid)
            if not kept or not await can_be_bound(
                self._api, self._placer, pod, kept.node, kept.loads
            ):
                return False
        for victim in plan.victims if len(plan.victims) > 1 else ():
            if not await self._evict(victim, dry_run=True):
                return False
        await self._confirm()
        return True

    async def _evict(self, victim: AllocatedPod, *, dry_run: bool = False) -> bool:
        eviction = await evict(self._api, _about(victim), dry_run=dry_run)
        if eviction.outcome is Outcome.UNKNOWN and eviction.status != 500:
            raise ApiError(eviction.status, eviction.cause)
        if not eviction.is_done:
            self.spared[victim.uid] = time.monotonic() + _SPARED_SECONDS
            log.warning("cannot evict %s/%s: %s", victim.namespace, victim.name, eviction.cause)
            return False
        if not dry_run and (pod := self._placer.allocated_pods.by_uid.get(victim.uid)):
            self._placer.allocated_pods.put(msgspec.structs.replace(pod, is_leaving=True))
        return True

    def _cancel(self, staying: list[AllocatedPod]) -> None:
        """Every pod that counted on their room plans again."""
        placer, uids = self._placer, {each.uid for each in staying}
        self._release(staying)
        for uid, reservation in list(placer.reservations.items()) if uids else ():
            if any(each.uid in uids for each in reservation.awaited):
                placer.unreserve(uid)

    def _release(self, victims: list[AllocatedPod]) -> None:
        for victim in victims:
            self.victims.pop(victim.uid, None)
            self._on_release(victim)

    def _announce(
        self, eviction: _Eviction, victims: Collection[AllocatedPod], nodes: Mapping[str, str]
    ) -> None:
        if not victims:
            return
        pod, node = eviction.pending_pod.pod, eviction.plan.node
        about = pod.metadata
        (self._metrics.reclaimed if eviction.reclaims else self._metrics.preemptions).inc(
            len(victims)
        )
        for victim in victims:
            name = about.name if victim.namespace == about.namespace else about.uid
            share = f"Its GPU share on node {nodes.get(victim.uid, node)}"
            message = f"{share} goes to pod {name}, which has the priority {pod.spec.priority}"
            if eviction.reclaims:
                message = (
                    f"{share} was borrowed, as its namespace is above its guarantee. Another "
                    f"namespace reclaims it for pod {name}, which is within its guarantee"
                )
            if victim.uid in eviction.in_gangs:
                message += ". A gang is evicted whole"
            self._events.record("Pod", _about(victim), "Preempted", message)
        if eviction.reclaims:
            borrowers = f"{len(victims)} borrower{'s' * (len(victims) > 1)}"
            reason = "GPUReclaiming"
            message = f"Waiting for {borrowers} to end, as this namespace is within its guarantee"
        else:
            # Names stay within their namespace.
            named = (v.name if v.namespace == about.namespace else v.uid for v in victims)
            reason = "Preempting"
            message = f"Waiting for the GPU shares on node {node} of evicted {', '.join(named)}"
        for member in eviction.members:
            self._events.record("Pod", member.metadata, reason, message[:1000], warning=False)


def _about(pod: AllocatedPod) -> Metadata:
    return Metadata(name=pod.name, namespace=pod.namespace, uid=pod.uid)
