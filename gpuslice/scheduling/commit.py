"""Checks a plan against the cluster as it is now, and makes it take effect with no pause."""

from collections.abc import Sequence, Set
from typing import NamedTuple

from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.allocations.moves import StoredMove, StoredPlan
from gpuslice.gpus.fit import Amounts
from gpuslice.gpus.inventory import Gpu
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.plan import Cause, Placement, Plan, Workload
from gpuslice.scheduling.state.gangs import Gang
from gpuslice.scheduling.state.holds import Hold, HoldKind
from gpuslice.scheduling.state.moves import Move
from gpuslice.scheduling.state.pending import PendingPod, QueuePosition
from gpuslice.scheduling.state.records import Stage
from gpuslice.scheduling.transaction import Snapshot, Transaction
from gpuslice.scheduling.victim_rules import RuleMaker
from gpuslice.scheduling.victim_search import Occupancy, has_ram_for, rooms_taken
from gpuslice.scheduling.victim_sets import add_rooms, rooms_of
from gpuslice.teams.accounts import charges_of

# For this long the nodes that the scheduler offered are taken to suit a pod still.
FRESH_SECONDS = 5
# What a victim may take beyond its grace period.
SLACK_SECONDS = 30


class Commitment(NamedTuple):
    """A plan whose room is held, and whose victims are yet to be evicted."""

    cause: Cause
    holds: Sequence[Hold]
    victims: Sequence[AllocatedPod]
    # By uid, the gangs of the victims that have one.
    gangs: dict[str, Gang]
    moves: Sequence[Move] = ()
    # A pod about which the scheduler must ask again first, because its offer is old.
    stale: PendingPod | None = None
    # For an earlier leader's plan, its entry in the journal and the gangs that have lost a member.
    entry: StoredPlan | None = None
    begun: Sequence[Gang] = ()
    overrides_budgets: bool = False


def fits_now(cluster: Transaction, workload: Workload, plan: Plan, *, can_wait: bool) -> bool:
    """Applies the plan to that transaction, and tells whether every rule held."""
    cluster.set_aside(workload)
    cluster.evict(plan.victims)
    cluster.gone.update(pod.uid for pod in plan.leaving)
    room = _Room(cluster, cluster.awaited if can_wait else set())
    for member, assignment, _ in plan.placements:
        node, allowance = assignment.node, cluster.allowance(assignment.account, can_wait=can_wait)
        closed = cluster.gpus_closed_to(workload.position, node)
        if (
            not room.take(assignment)
            or any(gpu in closed for gpu in assignment.loads)
            or allowance.objection(charges_of(assignment.loads, room.gpus_on(node)))
            or not cluster.check(member, can_wait=can_wait).admits(node)
        ):
            return False
        cluster.place(member, assignment)
    # A replacement may come before any victim has gone.
    room = _Room(cluster, set()) if plan.moves else room
    return all(room.take(Assignment(m.node, m.loads, "", m.footprint)) for m in plan.moves)


def commit(
    placer: Placer,
    current: Transaction,
    workload: Workload,
    plan: Plan,
    make_rule: RuleMaker,
    now: float,
) -> Commitment | None:
    """Tries a plan with victims on a fresh transaction, and holds its room if it still holds."""
    if not all(_is_waiting(placer, workload, placement) for placement in plan.placements):
        return None
    current.set_aside(workload)
    rule = make_rule(current, workload)
    found = (current.victim(victim.uid) for victim in plan.victims)
    victims = rule.with_gang_members(pod for pod in found if pod and pod.uid not in current.leaving)
    if {pod.uid for pod in victims} != {pod.uid for pod in plan.victims} or rule.objection(victims):
        return None
    running = [victim for victim in victims if victim.uid not in current.unbound]
    is_covered, overridden = rule.accepts(plan), rule.overridden_reservations()
    current.reopen_gpus_of(overridden)
    if not (is_covered and fits_now(current, workload, plan, can_wait=True)):
        return None
    for uid in overridden:
        if reserves_room_of(placer.reservations[uid], plan):
            placer.records.reopen_gpus(uid)
    for victim in victims:
        placer.stop_clearing(victim.uid)
    held = hold_room(placer, rule.cause, workload, plan._replace(victims=running), now)
    return held._replace(overrides_budgets=rule.overrides_budgets)


def hold_room(
    placer: Placer, cause: Cause, workload: Workload, plan: Plan, now: float
) -> Commitment:
    """Takes the plan as it is."""
    # The scheduler cannot confirm a node that it has not offered.
    offered = (member for member, room, _ in plan.placements if room.node not in member.crowded)
    asked = (placer.waiting.get(m.uid) for m in offered if m.uid not in workload.followers)
    stale = next(filter(None, asked), None)
    if stale and now < stale.since + FRESH_SECONDS:
        stale = None
    awaited = [*plan.victims, *plan.leaving]
    grace = max((pod.grace_seconds for pod in awaited), default=0)
    expires = now + grace + SLACK_SECONDS + (placer.seconds_to_retry if stale else 0)
    holds = []
    for member, assignment, _ in plan.placements:
        if workload.growth:
            hold = placer.resizes.clear_for(workload.growth, expires)
            hold.awaited, hold.cause = awaited, cause
        else:
            hold = Hold(HoldKind.CLEARING, member.pod.metadata, assignment, expires, member.pod)
            hold.awaited, hold.cause = awaited, cause
            hold.is_guessed = assignment.node in member.crowded
            pending_pod = placer.waiting.get(member.uid) or workload.pending_pod(member)
            placer.records.hold(hold, pending_pod)
        holds.append(hold)
    if workload.gang:
        workload.gang.has_evicted |= bool(plan.victims)
    placer.evictions.victims |= {victim.uid: victim for victim in plan.victims}
    of_pod = placer.gangs.of_pod
    gangs = {victim.uid: of_pod[victim.uid] for victim in plan.victims if victim.uid in of_pod}
    for uid in gangs:
        placer.gangs.set_victim(uid, True)
    moves = [placer.moves.begin(move, now) for move in plan.moves]
    return Commitment(cause, holds, plan.victims, gangs, moves, stale)


def evict_for_nobody(
    placer: Placer,
    cause: Cause,
    victims: Sequence[AllocatedPod],
    now: float,
    moves: Sequence[StoredMove] = (),
) -> Commitment:
    nobody = Workload((), 0, QueuePosition())
    return hold_room(placer, cause, nobody, Plan((), victims, moves=moves), now)


def stop_counting_on(placer: Placer, staying: Set[str]) -> None:
    """Ends the holds that cannot do without the room of those pods, which will not go after all."""
    clearings = placer.clearings.values()
    holds = [hold for hold in clearings if any(pod.uid in staying for pod in hold.awaited)]
    if not holds:
        return
    cluster = Transaction(placer)
    for hold in holds:
        cluster.release(hold.key)
    room = _Room(cluster, cluster.awaited)
    for hold in holds:
        hold.awaited = [pod for pod in hold.awaited if pod.uid not in staying]
        if not (hold.assignment and room.take(hold.assignment)):
            placer.stop_clearing(hold.owner.uid)


def _is_waiting(placer: Placer, workload: Workload, placement: Placement) -> bool:
    """Tells whether the member still asks for the same, and may still have that node."""
    member, uid, gang = placement.member, placement.member.uid, workload.gang
    if workload.growth:
        return workload.growth in placer.resizes.in_need_of_room()
    if (
        placer.records.stage_of(uid) not in (Stage.PENDING, None)
        or uid in placer.records.denied_until
    ):
        return False
    is_same_gang = placer.gangs.waiting_gang_of(uid) is gang
    if not is_same_gang or (gang and (gang.attempt or gang.needed != workload.needed)):
        return False
    latest = gang.pending[uid] if gang else placer.waiting.get(uid)
    return bool(
        latest
        and latest.request == member.request
        and (member.is_guessed or placement.assignment.node in (latest.nodes or ()))
    )


def reserves_room_of(reservation: Hold, plan: Plan) -> bool:
    reserved = reservation.reserved or {}
    return any(
        not assignment.loads.keys().isdisjoint(reserved.get(assignment.node, ()))
        for _, assignment, _ in plan.placements
    )


class _Room:
    """The free room of the nodes that a plan touches, once some pods have gone."""

    def __init__(self, cluster: Snapshot, gone: set[str]) -> None:
        self._cluster, self._gone = cluster, gone
        self._states = dict(cluster.ledger.states())
        self._free: dict[str, list[Amounts]] = {}

    def gpus_on(self, node: str) -> Sequence[Gpu]:
        return self._states[node].gpus if node in self._states else ()

    def take(self, assignment: Assignment) -> bool:
        node, loads = assignment.node, assignment.loads
        if not loads:
            return True
        state = self._states.get(node)
        if not state or state.closed or not loads.keys() <= {g.id for g in state.gpus if g.is_open}:
            return False
        if node not in self._free:
            self._free[node] = Occupancy.of(self._cluster, node, state).free_without(self._gone)
        free = self._free[node]
        # A victim and a hold may both have a GPU's cores, which is no matter to a pod with none.
        has_room = all(
            amount <= max(left, 0)
            for gpu, need in rooms_of(loads, state.gpus).items()
            for amount, left in zip(need, free[gpu], strict=True)
        )
        if not (has_room and has_ram_for(assignment, self._cluster.ledger, self._gone)):
            return False
        add_rooms(free, rooms_taken(loads, state), -1)
        return True
