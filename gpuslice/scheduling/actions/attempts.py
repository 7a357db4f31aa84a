"""Keeps room for a whole gang while the scheduler takes its members one by one.

The scheduler has the last word on each member, and it counts a pod as placed while its bind is
under way. So each member's bind waits until all that are needed have come. If one does not come,
every bind fails and all of the room is free again.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence, Set

from gpuslice.allocations.assignment import Assignment
from gpuslice.gpus.request import RequestError
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import footprint_of
from gpuslice.requests import reasons
from gpuslice.requests.gangs import MAX_GANG_SIZE, gang_of
from gpuslice.scheduling.commit import fits_now
from gpuslice.scheduling.placement.counting import RoomCount
from gpuslice.scheduling.placer import FilterResult, Placer
from gpuslice.scheduling.plan import Placement, Plan, Workload
from gpuslice.scheduling.solver import Search, Solver
from gpuslice.scheduling.state.gangs import Attempt, Gang, Member
from gpuslice.scheduling.state.holds import Hold, HoldKind
from gpuslice.scheduling.state.pending import Changes
from gpuslice.scheduling.state.records import QUEUED, Stage
from gpuslice.scheduling.steps import SteppedSearch
from gpuslice.scheduling.transaction import Snapshot, Transaction
from gpuslice.scheduling.workloads import workload_of

# The scheduler gives up on a call after 30 s.
LONGEST_WAIT_SECONDS = 25
# Between two members. The scheduler's back-off lasts up to 10 s, but not for a pod that is new.
_PATIENCE_SECONDS = 12
_PATIENCE_FOR_THE_NEW = 3
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 1, 60
_FREE_STEPS = 32
_REST_SECONDS_A_STEP = 0.005
_UNSEEN_SECONDS = 10


def note_offer(placer: Placer, pod: Pod, nodes: Sequence[str], now: float) -> Gang | None:
    """Gives the pod's gang if that waits. Dispatch must then run, and `answer` follow it."""
    uid, gangs = pod.metadata.uid, placer.gangs
    if not (name := gang_of(pod.metadata)) or _is_sent(placer, uid):
        return None
    member = gangs.put_pending(pod, name)
    gang, offer = gangs.of_pod[uid], placer.queue.node_numbers.set_of(nodes)
    if not gangs.waiting_gang_of(uid):
        return None
    member.asked_at, was_absent, member.is_absent = now, member.is_absent, False
    if (attempt := gang.attempt) and uid in attempt.uids:
        attempt.offers[uid], attempt.progress_at = offer, now
        attempt.arrived.discard(uid)
        attempt.chosen.pop(uid, None)
        if len(attempt.offers) == 1 or member.nodes is None:
            member.nodes, member.crowded = offer, frozenset()
        if (kept := placer.ledger.assignment(uid)) and kept.node not in offer:
            attempt.is_refused = True
            placer.forget(uid)
            gangs.changed[gang] = None
        return gang
    crowded = placer.crowded_nodes(pod, member.footprint, offer) if member.request else frozenset()
    if offer | crowded != member.nodes or was_absent or not member.request:
        gangs.changed[gang] = None
    if not gang.attempt or member.nodes is None:
        member.nodes, member.crowded = offer | crowded, crowded
    if gang.failures and not gang.ever_offered.issuperset(nodes):
        # A node has come that no attempt has tried.
        gang.ever_offered.update(nodes)
        gangs.resting.pop(gang, None)
    if pending_pod := Workload([member], 1, gang.position).pending_pod(member):
        placer.refuse(pending_pod)
    return gang


def note_no_offer(placer: Placer, pod: Pod, now: float) -> None:
    """The scheduler has found no node for a pod that is not in the queue, and so has not asked."""
    uid, gang = pod.metadata.uid, placer.gangs.waiting_gang_of(pod.metadata.uid)
    if not pod.has_slot or pod.metadata.deletion_timestamp or placer.is_fixed(uid):
        return
    with contextlib.suppress(RequestError):
        if not gang and not placer.moves.awaits(uid):
            placer.note_no_offer(pod, now)
        member = gang.pending[uid] if gang and not gang.attempt else None
        is_unasked = member and member.nodes is None
        if is_unasked and placer.crowded_nodes(pod, footprint_of(pod), frozenset()):
            note_offer(placer, pod, (), now)


def answer(placer: Placer, pod: Pod, nodes: Sequence[str], now: float) -> FilterResult:
    """Filter, for a pod that may be a member."""
    uid = pod.metadata.uid
    if not (gang := placer.gangs.waiting_gang_of(uid)) or _is_sent(placer, uid):
        return placer.filter(pod, nodes, now)
    attempt, kept = gang.attempt, placer.ledger.assignment(uid)
    if attempt and uid in attempt.uids and kept and kept.node in nodes:
        attempt.offers.setdefault(uid, gang.pending[uid].nodes or frozenset())
        choice = nodes if pod.has_soft_preferences else [kept.node]
        if (result := _hold(placer, gang.pending[uid], choice, now)).nodes:
            return result
        _abandon(placer, gang, now)
    elif attempt and attempt.is_binding and uid in attempt.uids and not gang.pending[uid].request:
        # Its Binding has failed. Any node of the scheduler's will do, so no new plan is made.
        return _hold(placer, gang.pending[uid], nodes, now)
    return FilterResult([], dict.fromkeys(nodes, _why_waiting(gang)))


def hold_on(placer: Placer, gang: Gang, uid: str, node: str, now: float) -> Attempt | None:
    """Holds the node to which the scheduler wants to bind the member, or returns None."""
    if not (attempt := gang.attempt) or uid not in attempt.uids:
        if placer.records.stage_of(uid) is Stage.HELD:
            _give_up_room(placer, gang, gang.pending[uid])
        return None
    attempt.chosen[uid] = placer.queue.node_numbers.set_of([node])
    attempt.progress_at, attempt.first_arrival_at = now, attempt.first_arrival_at or now
    held = placer.choices.get(uid)
    if (held and held.node == node) or _hold(placer, gang.pending[uid], [node], now).nodes:
        return attempt
    _abandon(placer, gang, now)
    return None


def arrive(placer: Placer, gang: Gang, uid: str, now: float) -> None:
    """Its Binding has passed a dry run. With the last member, all may be sent."""
    if attempt := gang.attempt:
        attempt.arrived.add(uid)
        _begin_binding(placer, gang, attempt, now)


def refuse_member(placer: Placer, gang: Gang, uid: str, now: float) -> None:
    """Its Binding would be refused."""
    if member := gang.pending.get(uid):
        member.is_absent = True
    _abandon(placer, gang, now)


def review(placer: Placer, now: float) -> Iterator[None]:
    """Comes before the queue is served, so that no other pod takes what an attempt has lost."""
    gangs = placer.gangs
    changed, gangs.changed = gangs.changed, {}
    placer.vacancies.review()
    for gang in list(gangs.attempting):
        yield from _repair(placer, gang, now)
    for gang in changed:
        if gang.attempt:
            continue
        queued = {uid for uid in gang.pending if uid in placer.queue.numbers}
        if not gang.is_waiting:
            gang.failures, gang.avoided, gang.ever_offered = 0, set(), set()
            gang.has_evicted, gang.in_vain_on = False, None
            for uid, member in gang.pending.items():
                if not member.request and member.asked_at and uid not in placer.records.by_uid:
                    gangs.to_requeue[uid], member.asked_at = member, 0
        elif not gang.is_complete:
            for uid in gang.pending:
                placer.stop_clearing(uid)
            continue
        elif not queued:
            yield from start(placer, gang, now)
            queued = _enqueue_followers(placer, gang)
        else:
            _move_in_the_queue(placer, gang)
        placer.queue.note(Changes(uids=queued))


def start(placer: Placer, gang: Gang, now: float) -> Iterator[None]:
    """Keeps room for the members that are needed, if all of them fit."""
    gangs = placer.gangs
    is_known = gang.bound or any(each.nodes is not None for each in gang.pending.values())
    if gang.attempt or gang in gangs.resting or not (gang.needed and gang.is_complete and is_known):
        return
    # Their Bindings may yet land, or fail.
    if any(placer.records.stage_of(uid) is Stage.BINDING for uid in gang.pending):
        gangs.resting[gang] = now + _FIRST_REST_SECONDS
        return
    workload = workload_of(placer, gang)
    yield from (search := SteppedSearch(_plan(placer, workload, gang.avoided)))
    if search.result and any(room.node in gang.avoided for _, room, _ in search.result.placements):
        # All have had their try, so the round begins again.
        gang.avoided = set()
    if search.result and gangs.by_name.get(gang.name) is gang and not gang.attempt:
        gang.attempt = attempt = Attempt(now)
        gangs.attempting[gang] = None
        _keep(placer, workload, attempt, search.result, now)
    else:
        rest_after(placer, gang, search.steps, now)


def may_evict_for(placer: Placer, gang: Gang) -> bool:
    """After evictions in vain it takes a node that was not there before."""
    is_futile = gang.in_vain_on is not None and _gpu_nodes_of(placer, gang) <= gang.in_vain_on
    return not (is_futile or gang in placer.gangs.resting)


def _gpu_nodes_of(placer: Placer, gang: Gang) -> set[str]:
    offers = {member.nodes for member in gang.pending.values() if member.nodes}
    return placer.ledger.inventories.keys() & gang.ever_offered.union(*offers)


def rest_after(placer: Placer, gang: Gang, steps: int, now: float) -> None:
    """A plan that fails after many steps is not made again at once: it would take all our time."""
    if steps > _FREE_STEPS and placer.gangs.by_name.get(gang.name) is gang:
        placer.gangs.resting[gang] = now + steps * _REST_SECONDS_A_STEP


def expire(placer: Placer, now: float) -> None:
    gangs = placer.gangs
    placer.vacancies.review()
    for gang in [gang for gang, until in gangs.resting.items() if until <= now]:
        del gangs.resting[gang]
        gangs.changed[gang] = None
    for gang in list(gangs.attempting):
        if (attempt := gang.attempt) and now > _deadline(placer, gang, attempt):
            for uid in (attempt.uids - attempt.offers.keys()) & gang.pending.keys():
                gang.pending[uid].is_absent = attempt.is_refused = True
            _abandon(placer, gang, now)
        elif attempt and _lost(placer, gang, attempt):
            gangs.changed[gang] = None
    for gang in set(filter(None, map(gangs.waiting_gang_of, placer.clearings))):
        clearing = placer.clearings.keys() & gang.pending
        if gang.attempt or len(clearing) < gang.needed:
            placer.stop_clearing(clearing.pop())


def drop_the_unseen(placer: Placer, now: float) -> None:
    """The watch tells nothing of a pod that had gone before the scheduler asked about it."""
    for gang in list(placer.gangs.by_name.values()):
        for member in list(gang.pending.values()):
            # A Binding may have landed while the watch lags. The binder settles that.
            if placer.is_fixed(member.uid):
                continue
            if member.is_unseen and now > member.asked_at + _UNSEEN_SECONDS:
                placer.gangs.remove(member.uid)
                placer.forget(member.uid)


def unclear(cause: RequestError, nodes: Sequence[str]) -> FilterResult:
    return FilterResult([], dict.fromkeys(nodes, reasons.unclear_request(str(cause))))


def _is_sent(placer: Placer, uid: str) -> bool:
    """Tells whether the member is bound, or its Binding may yet land."""
    gang = placer.gangs.of_pod.get(uid)
    return bool(gang and uid in gang.bound) or placer.is_fixed(uid)


def _why_waiting(gang: Gang) -> str:
    if gang.size is None:
        return gang.why_no_size
    if gang.size > MAX_GANG_SIZE:
        return reasons.gang_is_too_large(MAX_GANG_SIZE)
    return reasons.GANG_HAS_NO_ROOM if gang.is_complete else reasons.gang_is_incomplete(gang.size)


def _move_in_the_queue(placer: Placer, gang: Gang) -> None:
    for uid, member in gang.pending.items():
        is_pending = placer.records.stage_of(uid) is Stage.PENDING
        if is_pending and placer.waiting[uid].position != gang.position:
            _enqueue(placer, gang, member)


def _enqueue(placer: Placer, gang: Gang, member: Member) -> None:
    """A member with no GPU has no place in the queue: the others stand for it."""
    if pending_pod := Workload([member], 1, gang.position).pending_pod(member):
        placer.records.refuse(pending_pod)


def _enqueue_followers(placer: Placer, gang: Gang) -> set[str]:
    """The scheduler offers them nothing, yet they may be the only members with a GPU."""
    if gang.attempt or placer.gangs.by_name.get(gang.name) is not gang:
        return set()
    workload = workload_of(placer, gang)
    followers = [member for member in workload.members if member.uid in workload.followers]
    for member in followers:
        _enqueue(placer, gang, member)
    return {member.uid for member in followers if member.request}


def _plan(placer: Placer, workload: Workload, avoided: Set[str] = frozenset()) -> Search:
    """Returns a plan on free room that holds at this moment."""
    members = workload.members
    has_room = any(member.uid in placer.ledger.uids for member in members)
    if len(members) < workload.needed or not (
        has_room or RoomCount(placer.ledger, members).on() >= workload.needed
    ):
        return None
    snapshot = Snapshot(placer)
    plan = yield from Solver(snapshot, workload).on_free_room(avoided)
    if not plan and workload.cleared:
        return _as_cleared(placer, workload)
    if plan and not fits_now(Transaction(placer), workload, plan, can_wait=False):
        # Only a change during the search is a cause to try again, or dispatch might never end.
        if fits_now(snapshot.fork(), workload, plan, can_wait=False):
            placer.queue.note(Changes(uids={member.uid for member in members}))
        return None
    return plan


def _as_cleared(placer: Placer, workload: Workload) -> Plan | None:
    """The search for victims may have found an arrangement that one for free room does not."""
    holds = ((member, placer.clearings.get(member.uid)) for member in workload.members)
    plan = Plan(
        [
            Placement(member, hold.assignment)
            for member, hold in holds
            if hold and hold.assignment and hold.node in (member.nodes or ())
        ]
    )
    is_whole = len(plan.placements) >= workload.needed
    return (
        plan if is_whole and fits_now(Transaction(placer), workload, plan, can_wait=False) else None
    )


def _keep(placer: Placer, workload: Workload, attempt: Attempt, plan: Plan, now: float) -> None:
    gang, expires = workload.gang, now + placer.seconds_to_retry
    assert gang
    for member, assignment, allocation in plan.placements:
        uid = member.uid
        if not (latest := gang.pending.get(uid)) or _is_sent(placer, uid):
            continue
        attempt.uids.add(uid)
        if uid in workload.followers:
            attempt.followers.add(uid)
        current = dataclasses.replace(latest, nodes=member.nodes)
        if pending_pod := workload.pending_pod(current):
            placer.grant(pending_pod, assignment, allocation, now)
            continue
        pod = latest.pod
        placer.records.hold(Hold(HoldKind.CHOICE, pod.metadata, assignment, expires, pod))
        if uid not in attempt.offers:
            placer.gangs.to_requeue[uid] = latest


def _hold(placer: Placer, member: Member, nodes: Sequence[str], now: float) -> FilterResult:
    if member.request:
        return placer.filter(member.pod, nodes, now)
    if not (inside := placer.in_its_domain(member.pod, nodes)):
        return FilterResult([], dict.fromkeys(nodes, reasons.OUTSIDE_THE_DOMAIN))
    kept, nodes = placer.ledger.assignment(member.uid), inside
    node = kept.node if kept and kept.node in nodes else nodes[0]
    placer.choose(member.pod, Assignment(node, {}, "", member.footprint), None, now)
    return FilterResult(list(nodes), {})


def _lost(placer: Placer, gang: Gang, attempt: Attempt) -> list[Member]:
    """Returns the members of the attempt that have no room any more."""
    lost = (gang.pending.get(uid) for uid in attempt.uids - placer.ledger.uids)
    return [each for each in lost if each and (each.request or not attempt.is_binding)]


def _repair(placer: Placer, gang: Gang, now: float) -> Iterator[None]:
    if not (attempt := gang.attempt):
        return
    attempt.uids &= gang.pending.keys()
    if attempt.is_binding and not attempt.uids:
        placer.gangs.end_attempt(gang)
        placer.gangs.changed[gang] = None
        return
    lost = {each.uid for each in _lost(placer, gang, attempt)}
    if not lost and (attempt.is_binding or len(attempt.uids) >= gang.needed):
        _begin_binding(placer, gang, attempt, now)
        return
    # Only for the lost, and then also for those whose room the scheduler has not taken yet.
    granted = {uid for uid in attempt.uids if uid in placer.grants} - attempt.offers.keys()
    for movable in (lost, lost | granted) if granted else (lost,):
        staying = attempt.uids - movable
        whole = workload_of(placer, gang)
        others = [member for member in whole.members if member.uid not in staying]
        count = len(movable) if attempt.is_binding else max(gang.needed - len(staying), 1)
        # The scheduler is waiting for an answer about some of them.
        others.sort(key=lambda member: (member.uid in whole.followers, member.uid not in lost))
        workload = whole._replace(members=others, needed=count)
        plan = yield from _plan(placer, workload)
        if gang.attempt is not attempt:
            return
        if plan:
            for uid in movable - {placement.member.uid for placement in plan.placements}:
                attempt.uids.discard(uid)
                if uid in gang.pending:
                    _give_up_room(placer, gang, gang.pending[uid])
            _keep(placer, workload, attempt, plan, now)
            return
    _abandon(placer, gang, now)


def _begin_binding(placer: Placer, gang: Gang, attempt: Attempt, now: float) -> None:
    uids = attempt.uids
    is_too_few = len(attempt.arrived) + len(attempt.followers) < len(uids)
    if attempt.is_binding or is_too_few or not attempt.arrived >= uids - attempt.followers:
        return
    if len(uids) < gang.needed or not uids <= gang.pending.keys():
        return
    # A GPU may have failed or a quota been lowered during the wait.
    kept = list(map(placer.ledger.assignment, uids))
    if all(each and (not each.loads or placer.ledger.is_valid(each)) for each in kept):
        attempt.is_binding, attempt.progress_at = True, now
        placer.gangs.outcomes["bound"] += 1
    elif all(kept):
        _abandon(placer, gang, now)


def _deadline(placer: Placer, gang: Gang, attempt: Attempt) -> float:
    if attempt.first_arrival_at is not None and not attempt.is_binding:
        longest = attempt.first_arrival_at + LONGEST_WAIT_SECONDS
    else:
        longest = float("inf")
    awaited = (gang.pending.get(uid) for uid in attempt.uids - attempt.arrived)
    patience = _PATIENCE_SECONDS
    if gang.bound or attempt.is_binding:
        # A new leader's scheduler has yet to start.
        patience = LONGEST_WAIT_SECONDS
    elif not any(each and each.asked_at for each in awaited):
        patience = _PATIENCE_FOR_THE_NEW
    backlog = placer.seconds_to_retry - placer.rules.hold_seconds
    return min(attempt.progress_at + patience + backlog, longest)


def _abandon(placer: Placer, gang: Gang, now: float) -> None:
    if not (attempt := gang.attempt):
        return
    gangs = placer.gangs
    gangs.end_attempt(gang)
    gangs.outcomes["abandoned"] += not attempt.is_binding
    rest = min(_FIRST_REST_SECONDS * 3**gang.failures, _LONGEST_REST_SECONDS)
    gangs.resting[gang], gang.failures = now + rest, min(gang.failures + 1, 10)
    if offers := list(attempt.offers.values()):
        # With an affinity between the members, this is the zone or rack that was too small.
        gang.avoided.update(offers[-1])
    for member in filter(None, map(gang.pending.get, attempt.uids)):
        if kept := placer.ledger.assignment(member.uid):
            gang.avoided.add(kept.node)
        _give_up_room(placer, gang, member)
    for offer in {each.nodes for each in gang.pending.values() if each.nodes}:
        gang.ever_offered.update(offer)
    if gang.has_evicted and attempt.is_refused:
        gang.in_vain_on = _gpu_nodes_of(placer, gang)


def _give_up_room(placer: Placer, gang: Gang, member: Member) -> None:
    if placer.records.stage_of(member.uid) not in (*QUEUED, Stage.HELD, None):
        return
    if member.request and member.nodes is not None:
        _enqueue(placer, gang, member)
    else:
        placer.forget(member.uid)
