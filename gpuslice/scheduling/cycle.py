"""Goes through the pending pods for which no room is free, and tries each way to make some."""

import enum
import functools
import math
from collections.abc import Callable, Generator, Iterator, Sequence

from gpuslice.scheduling.actions import attempts
from gpuslice.scheduling.actions.move import Mover
from gpuslice.scheduling.actions.reclaim import Reclaimer
from gpuslice.scheduling.actions.reserve import Notice, Reserver
from gpuslice.scheduling.actions.shed import shed_spare_pods
from gpuslice.scheduling.actions.time_out import time_out_gangs
from gpuslice.scheduling.commit import Commitment, commit, reserves_room_of
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.plan import Plan, Workload
from gpuslice.scheduling.solver import Solver
from gpuslice.scheduling.state.pending import PendingPod
from gpuslice.scheduling.state.queue_scan import QueueScan
from gpuslice.scheduling.state.records import Stage
from gpuslice.scheduling.steps import Clock, SteppedSearch
from gpuslice.scheduling.team_rules import FairShareRule
from gpuslice.scheduling.transaction import Snapshot, Transaction
from gpuslice.scheduling.victim_rules import IdleRule, PriorityRule, RuleMaker, SpareRule
from gpuslice.scheduling.victim_search import MOST_PLANS, Occupancy
from gpuslice.scheduling.workloads import (
    is_vouched_for,
    on_every_node,
    workload_of,
    workload_of_growth,
)

# Pods that preempt at the same time share the nodes that are compared, down to this many each.
_FEWEST_PLANS = 4
# The whole queue is gone through for this long in each cycle, and again after that rest.
_SWEEP_SECONDS, _REST_SECONDS = 0.1, 0.5
# While nothing changes for the pending pods, a search for victims is repeated only this often.
_REPEAT_SECONDS = 2


class Ask(enum.Enum):
    """What the cycle needs of its caller before it goes on."""

    PLACE = "give out the free room"


# None is a chance to pause.
Step = Commitment | Notice | Ask | None
# It returns whether the workload is served, so that no later action is tried.
Action = Callable[[Workload], Generator[Step, None, bool]]


class Cycle:
    def __init__(self, placer: Placer, clock: Clock) -> None:
        self._placer, self._clock = placer, clock
        self.mover, self.reserver = Mover(placer), Reserver(placer)
        self._reclaimer = Reclaimer(placer)
        self._snapshot: Snapshot | None = None
        self._known: dict[str, Occupancy] = {}
        self._compared = MOST_PLANS
        self._sweep: Iterator[Step] | None = None
        self._swept_at = self._searched_at = -math.inf
        self._searched_version = 0

    def run(self) -> Iterator[Step]:
        """Runs one cycle. Each workload gets the first of these actions that serves it."""
        self._snapshot = None
        if not self._placer.queue:
            self._known.clear()
        # 1. Free room goes to whoever fits in it, in the order of the queue.
        yield Ask.PLACE
        # 2. Where something has changed, those that may evict try the mildest way first.
        if scan := self._those_that_may_evict_now():
            mild = self._take_vacancies, self._evict_the_unneeded, self._move
            yield from self._walk(scan, (*mild, self._reclaim, self._preempt))
        # 3. Time alone can allow a move, evening out or a reservation, so all pods get a turn.
        yield from self._sweep_further()
        # 4. A gang that has lacked members for too long gives up the rest, if it has opted in.
        yield from time_out_gangs(self._placer, self._clock.monotonic())
        # 5. Spare pods give up their part of a ceiling to their team's shares.
        yield from shed_spare_pods(self._placer, self._clock.monotonic())

    def _those_that_may_evict_now(self) -> QueueScan | None:
        placer = self._placer
        self._reclaimer.wake_owners(self._clock.unix())
        if not (changes := placer.queue.for_preemption.take()) or not placer.rules.preempts:
            return None
        scan = placer.scan(changes)
        scan.keep_preemptors(placer.allocated_pods.least_priority, placer.ledger.teams.tree.owners)
        scan.leave_out(placer.clearings)
        self._compared = max(MOST_PLANS // max(scan.count, 1), _FEWEST_PLANS)
        return scan

    def _sweep_further(self) -> Iterator[Step]:
        """A long queue takes several cycles, so that it holds up no new preemptor."""
        now = self._clock.monotonic
        if not self._sweep and now() >= self._swept_at + _REST_SECONDS:
            self._sweep = self._whole_queue()
        until = now() + _SWEEP_SECONDS
        for step in self._sweep or ():
            yield step
            if step is None and now() > until:
                return
        if self._sweep:
            self._sweep, self._swept_at = None, now()

    def _whole_queue(self) -> Iterator[Step]:
        queue, patience = self._placer.queue, self._placer.rules.reserve_after_seconds
        now = self._clock.monotonic()
        if queue.version != self._searched_version or now >= self._searched_at + _REPEAT_SECONDS:
            self._searched_version, self._searched_at = queue.version, now
            yield from self._evict_for_any()
        yield from self.reserver.review(self._clock)
        if queue and patience:
            scan = self._placer.scan()
            scan.keep_created_before(self._clock.unix() - patience)
            yield from self._walk(scan, [self._reserve], until=self.reserver.leaves_none_for)

    def _evict_for_any(self) -> Iterator[Step]:
        placer, queue, rules = self._placer, self._placer.queue, self._placer.rules
        self.mover.is_short_of_moves = False
        if queue and (placer.ledger.idle or placer.ledger.spare_uids):
            yield from self._walk(placer.scan(), [self._evict_the_unneeded])
        if queue and (yield from self.mover.find_candidates(self._clock)):
            yield from self._walk(placer.scan(), [self._move])
        for resize in placer.resizes.in_need_of_room() if rules.preempts else ():
            growth = workload_of_growth(placer, resize)
            if not (yield from self._evict_the_unneeded(growth)):
                yield from self._reclaim(growth)
        weighted = placer.ledger.teams.tree.weighted
        if queue and len(weighted) > 1 and rules.preempts:
            scan = placer.scan()
            scan.keep_namespaces(weighted)
            scan.leave_out(placer.clearings)
            yield from self._walk(scan, [functools.partial(self._evict, FairShareRule)])

    def _walk(
        self,
        scan: QueueScan,
        actions: Sequence[Action],
        until: Callable[[PendingPod], bool] = lambda _: False,
    ) -> Iterator[Step]:
        for pending_pod in scan:
            if until(pending_pod):
                return
            if workload := self._workload_of(pending_pod, scan):
                for action in actions:
                    if (yield from action(workload)):
                        break
                else:
                    if not workload.gang:
                        self._placer.skip_equivalent_pods(scan, pending_pod)
            yield None

    def _workload_of(self, pending_pod: PendingPod, scan: QueueScan) -> Workload | None:
        """Returns None if it has room already, or could not use any."""
        placer, uid = self._placer, pending_pod.pod.metadata.uid
        if not (gang := placer.gangs.waiting_gang_of(uid)):
            if placer.records.stage_of(uid) is not Stage.PENDING:
                return None
            return Workload.of(pending_pod._replace(nodes=scan.nodes_for(pending_pod)))
        scan.leave_out(gang.pending)
        if gang.attempt or not (gang.needed and gang.is_complete):
            return None
        if not placer.clearings.keys().isdisjoint(gang.pending):
            return None
        workload = workload_of(placer, gang)
        return workload if is_vouched_for(workload) else None

    def _evict_the_unneeded(self, workload: Workload) -> Generator[Step, None, bool]:
        """Spare and idle pods have agreed to go for any pod."""
        ledger, is_crowded = self._placer.ledger, any(m.crowded for m in workload.members)
        if ledger.spare_uids and is_crowded and (yield from self._evict(SpareRule, workload)):
            return True
        return bool(ledger.idle) and (yield from self._evict(IdleRule, workload))

    def _move(self, workload: Workload) -> Generator[Step, None, bool]:
        if workload.gang and not attempts.may_evict_for(self._placer, workload.gang):
            return False
        if not (yield from self.mover.find_candidates(self._clock)):
            return False
        plan = yield from self.mover.plan(self._cluster(), workload, self._known)
        if not plan or not self.mover.is_within_rate(plan, self._clock):
            return False
        return (yield from self._commit(workload, plan, self.mover.rule))

    def _reclaim(self, workload: Workload) -> Generator[Step, None, bool]:
        tree = self._placer.ledger.teams.tree
        if workload.namespace in tree.owners and len(tree.lenders) > 1:
            for make_rule in self._reclaimer.rules_for(self._cluster(), workload):
                if (yield from self._evict(make_rule, workload)):
                    return True
        return False

    def _preempt(self, workload: Workload) -> Generator[Step, None, bool]:
        """With no less important pod, it would only claim a leaving pod's room out of turn."""
        has_cause = workload.priority > self._placer.allocated_pods.least_priority
        return has_cause and (yield from self._evict(PriorityRule, workload))

    def _evict(self, make_rule: RuleMaker, workload: Workload) -> Generator[Step, None, bool]:
        placer, gang = self._placer, workload.gang
        if gang and not attempts.may_evict_for(placer, gang):
            return False
        cluster = self._cluster()
        solver = Solver(cluster, workload, self._known)
        yield from (search := SteppedSearch(solver.with_victims(make_rule, self._compared)))
        if not (plan := search.result):
            if gang and make_rule is PriorityRule:
                attempts.rest_after(placer, gang, search.steps, self._clock.monotonic())
            return False
        if make_rule in (SpareRule, IdleRule) and not plan.victims:
            # It would only claim a leaving pod's room out of turn.
            return False
        if any(room.node in member.crowded for member, room, _ in plan.placements):
            # No fresh offer will come, so the scheduler may not have tried a node that has room.
            anywhere = Solver(cluster, on_every_node(placer, workload))
            if (yield from anywhere.on_free_room()):
                return True
        overridden = map(
            placer.reservations.get, make_rule(cluster, workload).overridden_reservations()
        )
        if (
            plan.victims
            or plan.leaving
            or any(hold and reserves_room_of(hold, plan) for hold in overridden)
        ):
            return (yield from self._commit(workload, plan, make_rule))
        # The room was free when the snapshot was taken, but another pod may get it first.
        self._try_again(workload)
        return True

    def _take_vacancies(self, workload: Workload) -> Generator[Step, None, bool]:
        """The room that a less important gang keeps for a lost member costs no eviction."""
        placer = self._placer
        keys = [
            key
            for key, gang in placer.vacancies.gangs.items()
            if all(pod.priority < workload.priority for pod in gang.bound.values())
        ]
        if not keys:
            return False
        cluster = self._cluster().fork()
        for key in keys:
            cluster.release(key)
        plan = yield from Solver(cluster, workload).on_free_room()
        nodes = {room.node for _, room, _ in plan.placements} if plan else set()
        taken = [
            k for k in keys if k in placer.vacancies.gangs and placer.holds.by_key[k].node in nodes
        ]
        for key in taken:
            placer.vacancies.release(key)
            self._try_again(workload)
        return bool(taken)

    def _reserve(self, workload: Workload) -> Generator[Step, None, bool]:
        if any(member.uid in self._placer.reservations for member in workload.members):
            return True
        yield Ask.PLACE
        notice = yield from self.reserver.reserve(
            self._cluster(), workload, self._known, self._clock
        )
        if notice:
            self._snapshot = None
            yield notice
        return bool(notice)

    def _commit(
        self, workload: Workload, plan: Plan, make_rule: RuleMaker
    ) -> Generator[Step, None, bool]:
        # Room may have come free during the search.
        yield Ask.PLACE
        placer, self._snapshot = self._placer, None
        current = Transaction(placer, self._clock.unix())
        if commitment := commit(
            placer, current, workload, plan, make_rule, self._clock.monotonic()
        ):
            if not (plan.moves or current.reservers or workload.growth):
                self._snapshot = current.as_snapshot()
            yield commitment
        else:
            self._try_again(workload)
        return True

    def _try_again(self, workload: Workload) -> None:
        """The next cycle judges it on all of its nodes, unless it has been placed by then."""
        self._snapshot = None
        if not workload.growth:
            self._placer.queue.for_preemption.uids.update(m.uid for m in workload.members)

    def _cluster(self) -> Snapshot:
        """One snapshot serves until something takes effect."""
        self._snapshot = self._snapshot or Snapshot(self._placer, self._clock.unix())
        return self._snapshot
