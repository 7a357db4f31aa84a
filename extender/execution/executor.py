"""Carries out every plan that evicts. All of its victims go, or none."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from extender.execution.announcements import Announcer
from extender.execution.binder import can_be_bound
from extender.execution.journal import Journal, is_final
from extender.execution.requeue import Requeuer
from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.allocations.moves import NOT_MOVABLE, StoredPlan, StoredRoom, stated_movable
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.eviction import Eviction, Outcome, delete_past_budgets, evict
from gpuslice.kube.watch import list_all
from gpuslice.objects.pod import Metadata, Object
from gpuslice.requests.idle_timeout import LONGEST_GRACE_SECONDS
from gpuslice.scheduling.commit import Commitment, stop_counting_on
from gpuslice.scheduling.placer import CannotPlace, Placer
from gpuslice.scheduling.plan import Cause
from gpuslice.scheduling.state.evictions import SPARED_SECONDS
from gpuslice.scheduling.state.pending import PendingPod

log = logging.getLogger(__name__)

# By a change of leader or a busy API server. Such a plan can be tried again.
INTERRUPTED = "it was interrupted"
_NOT_NEEDED = "it is no longer needed"
_LOOK_SECONDS = 0.1
# After a failed call, and for the watch to show what an eviction took from a budget.
_REST_SECONDS = 1
# For this long the refused eviction of a member is tried again, once its gang has lost another.
_INSISTING_SECONDS = 60
_AT_ONCE = 32
_TOO_MANY = 429


class Executor:
    def __init__(
        self,
        api: Api,
        placer: Placer,
        *,
        journal: Journal,
        requeuer: Requeuer,
        announcer: Announcer,
        confirm: Callable[[], Awaitable[None]],
    ) -> None:
        self._api, self._placer, self._journal = api, placer, journal
        self._requeuer, self._announcer, self._confirm = requeuer, announcer, confirm
        self._turn = asyncio.Semaphore(_AT_ONCE)

    async def carry_out(
        self, plan: Commitment, is_wanted: Callable[[], bool] = lambda: True
    ) -> str:
        """Takes a plan whose room is held. Returns why not all were evicted, or nothing."""
        placer, evicted = self._placer, list[AllocatedPod]()
        entry = plan.entry or _entry_for(plan)
        nodes = {uid: pod.node for uid in _uids(plan) if (pod := placer.facts.pods.by_uid.get(uid))}

        def stands() -> bool:
            has_moves = all(placer.moves.by_uid.get(move.stored.uid) is move for move in plan.moves)
            return self._holds_all(plan) and has_moves and is_wanted()

        try:
            # 1. Nobody goes unless the scheduler still offers the room, and every write would pass.
            if plan.victims and not plan.begun:
                await self._await_a_fresh_offer(plan.stale, stands)
                while stands() and self._counts_on_another_plan(plan):
                    await asyncio.sleep(_LOOK_SECONDS)
                async with self._turn:
                    if failure := await self._dry_run(plan, stands):
                        return failure
            # 2. Any later leader knows of the plan before the first eviction can land.
            await self._record(plan, entry)
            async with self._turn:
                # 3. The Lease is still ours.
                await self._confirm()
                # 4. The victims go.
                return await self._evict_all(plan, stands, evicted)
        except (ApiError, CannotPlace) as error:
            log.warning("cannot carry out a %s: %s", plan.cause, error)
            await asyncio.sleep(_REST_SECONDS)
            return INTERRUPTED
        except Exception:
            # A fault with one tenant's pods must not end the term.
            log.exception("a %s failed", plan.cause)
            return INTERRUPTED
        finally:
            # 5. The room stays held only if all have gone.
            self._announcer.evicted(plan, evicted, nodes)
            self._cancel(plan, _uids(plan) - {victim.uid for victim in evicted})
            asyncio.get_running_loop().call_later(_REST_SECONDS, self._follow_up, plan, entry)

    def _holds_all(self, plan: Commitment) -> bool:
        return all(self._placer.holds.by_key.get(hold.key) is hold for hold in plan.holds)

    def _counts_on_another_plan(self, plan: Commitment) -> bool:
        """That one may yet be called off, and then its victims stay."""
        placer, awaited = self._placer, plan.holds[0].awaited if plan.holds else ()
        others = {pod.uid for pod in awaited} - _uids(plan) - placer.allocated_pods.leaving
        return any(uid in placer.evictions.victims and uid in placer.ledger.uids for uid in others)

    async def _await_a_fresh_offer(
        self, pod: PendingPod | None, stands: Callable[[], bool]
    ) -> None:
        """Only the scheduler knows for sure whether the node still suits the pod."""
        if not pod:
            return
        placer, uid = self._placer, pod.pod.metadata.uid
        deadline = time.monotonic() + placer.seconds_to_retry
        await self._requeuer.requeue_pod(pod.pod.metadata)
        while stands() and placer.waiting[uid].since <= pod.since:
            if time.monotonic() > deadline:
                placer.forget(uid)
                if gang := placer.gangs.waiting_gang_of(uid):
                    gang.pending[uid].is_absent = True
            await asyncio.sleep(_LOOK_SECONDS)

    async def _dry_run(self, plan: Commitment, stands: Callable[[], bool]) -> str:
        for hold in plan.holds:
            if not (hold.pod and hold.assignment):
                continue
            gpus = hold.assignment.loads
            if not (
                stands() and await can_be_bound(self._api, self._placer, hold.pod, hold.node, gpus)
            ):
                return _NOT_NEEDED
        for move in plan.moves:
            if await self._has_opted_out(move.about):
                self._placer.evictions.spared[move.stored.uid] = time.monotonic() + SPARED_SECONDS
                return NOT_MOVABLE
        for victim in plan.victims if len(plan.victims) > 1 else ():
            result = await self._evict(victim, plan, dry_run=True)
            if result.outcome is Outcome.UNKNOWN:
                raise ApiError(result.status, result.cause)
            if not result.is_done:
                return _failure_in(result)
        return ""

    async def _has_opted_out(self, about: Metadata) -> bool:
        """Asks the API server, since a watch may lag."""
        pod = await self._api.find(paths.pod(about.namespace, about.name), Object)
        if (stated := stated_movable(pod.metadata) if pod else True) is not None:
            return not stated
        query = {"fieldSelector": f"metadata.name={about.namespace}"}
        namespaces = await list_all(self._api, paths.NAMESPACES, Object, query)
        return not any(stated_movable(namespace.metadata) for namespace in namespaces)

    async def _record(self, plan: Commitment, entry: StoredPlan) -> None:
        if (plan.holds or plan.gangs) and not plan.entry:
            self._journal.plans.append(entry)
        try:
            await self._journal.save()
        except ApiError as error:
            # A lost ConfigMap must not stop preemption. A replacement's room depends on it.
            if plan.moves or not is_final(error):
                raise
            log.warning("cannot record a %s: %s", plan.cause, error)

    async def _evict_all(
        self, plan: Commitment, stands: Callable[[], bool], evicted: list[AllocatedPod]
    ) -> str:
        """Once a gang has lost a member, the rest of it goes, whether the room is needed or not."""
        begun, failure = set(plan.begun), ""
        moves = {move.stored.uid: move for move in plan.moves}
        for hold in plan.holds:
            hold.has_evicted = True
        insists_until = time.monotonic() + _INSISTING_SECONDS
        for victim in plan.victims:
            gang, move = plan.gangs.get(victim.uid), moves.get(victim.uid)
            failure = failure or ("" if stands() else _NOT_NEEDED)
            if failure and gang not in begun:
                continue
            if move:
                move.is_evicted = True
            # What becomes of a gang's other members, or of a move's room, depends on the outcome.
            is_needed = (lambda: True) if gang or move else stands
            until = insists_until if gang in begun else 0
            result = await self._evict_for_sure(victim, plan, until, is_needed)
            if not result.is_done:
                failure = failure or _failure_in(result)
                continue
            evicted.append(victim)
            begun.update([gang] if gang else [])
            if move:
                self._placer.moves.progress.started.append(int(time.time()) + 1)
        return failure

    async def _evict_for_sure(
        self,
        victim: AllocatedPod,
        plan: Commitment,
        insists_until: float,
        is_needed: Callable[[], bool],
    ) -> Eviction:
        """Tries until the outcome is known. Before that time, a refusal is no outcome either."""
        while not (result := await self._evict(victim, plan)).is_done:
            if result.outcome is Outcome.REFUSED and time.monotonic() >= insists_until:
                break
            await asyncio.sleep(_REST_SECONDS)
            with contextlib.suppress(ApiError):
                await self._confirm()
            if not is_needed():
                break
        return result

    async def _evict(
        self, victim: AllocatedPod, plan: Commitment, *, dry_run: bool = False
    ) -> Eviction:
        about, pods = (
            Metadata(victim.name, victim.namespace, victim.uid),
            self._placer.allocated_pods,
        )
        is_slow = plan.cause is Cause.IDLE and victim.grace_seconds > LONGEST_GRACE_SECONDS
        grace = LONGEST_GRACE_SECONDS if is_slow else None
        result = await evict(self._api, about, dry_run=dry_run, grace_seconds=grace)
        if plan.overrides_budgets and result.is_for_a_budget:
            result = await delete_past_budgets(self._api, about, dry_run=dry_run)
        if not result.is_done:
            log.warning("cannot evict %s/%s: %s", victim.namespace, victim.name, result.cause)
        if result.outcome is Outcome.REFUSED:
            self._placer.evictions.spared[victim.uid] = time.monotonic() + SPARED_SECONDS
        elif result.is_done and not dry_run:
            self._placer.evictions.spared.pop(victim.uid, None)
            if pod := pods.by_uid.get(victim.uid):
                pods.put(msgspec.structs.replace(pod, is_leaving=True))
        return result

    def _cancel(self, plan: Commitment, staying: set[str]) -> None:
        """Every pod that counted on the room of those victims plans again."""
        placer = self._placer
        self._release([victim for victim in plan.victims if victim.uid in staying])
        for hold in plan.holds if staying else ():
            if placer.holds.by_key.get(hold.key) is hold:
                placer.stop_clearing(hold.owner.uid)
        stop_counting_on(placer, staying)
        for uid in staying:
            placer.gangs.set_victim(uid, False)
        for move in plan.moves:
            if move.stored.uid in staying:
                placer.moves.end(move)
        if staying:
            self._journal.plans = [e for e in self._journal.plans if not _names_any(e, staying)]

    def _follow_up(self, plan: Commitment, entry: StoredPlan) -> None:
        """The watch shows the budgets as they are by now. The entry lasts as long as the room."""
        self._release([v for v in plan.victims if self._placer.evictions.victims.get(v.uid) is v])
        is_held = any(hold.key in self._placer.holds.by_key for hold in plan.holds)
        if is_held and time.time() < entry.expires and entry in self._journal.plans:
            rest = plan._replace(victims=())
            asyncio.get_running_loop().call_later(_REST_SECONDS, self._follow_up, rest, entry)
        elif entry in self._journal.plans:
            self._journal.plans.remove(entry)

    def _release(self, victims: Sequence[AllocatedPod]) -> None:
        evictions = self._placer.evictions
        for victim in victims:
            evictions.victims.pop(victim.uid, None)
        namespaces = {victim.namespace for victim in victims}
        if namespaces and any(
            b.metadata.namespace in namespaces for b in evictions.budgets.values()
        ):
            self._placer.queue.for_preemption.is_everywhere = True


def _uids(plan: Commitment) -> set[str]:
    return {victim.uid for victim in plan.victims}


def _names_any(entry: StoredPlan, uids: set[str]) -> bool:
    return any(not uids.isdisjoint(group) for group in entry.victims)


def _failure_in(refusal: Eviction) -> str:
    return INTERRUPTED if refusal.status == _TOO_MANY else refusal.cause


def _entry_for(plan: Commitment) -> StoredPlan:
    groups: dict[object, list[str]] = {}
    for victim in plan.victims:
        groups.setdefault(plan.gangs.get(victim.uid) or victim.uid, []).append(victim.uid)
    rooms = [
        StoredRoom(h.owner.uid, h.node, h.assignment.loads) for h in plan.holds if h.assignment
    ]
    seconds = max((hold.expires - time.monotonic() for hold in plan.holds), default=0)
    expires = math.ceil(time.time() + seconds)
    return StoredPlan(plan.cause, rooms, list(groups.values()), expires, plan.overrides_budgets)
