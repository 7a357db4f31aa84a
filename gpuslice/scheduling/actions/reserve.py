"""Closes GPUs to later pods for one that has waited long, so that small pods cannot starve it."""

import enum
import functools
import itertools
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpuslice.allocations.assignment import Assignment
from gpuslice.gpus.fit import capacity, fits, free_beside, taken_by
from gpuslice.gpus.mig import extent_of
from gpuslice.gpus.request import Request
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.plan import Workload
from gpuslice.scheduling.solver import Solver
from gpuslice.scheduling.state.holds import ReservedGpus
from gpuslice.scheduling.state.pending import PendingPod, QueuePosition, unix_time_of
from gpuslice.scheduling.state.records import Stage
from gpuslice.scheduling.steps import Clock
from gpuslice.scheduling.transaction import Snapshot
from gpuslice.scheduling.victim_rules import WaitingRule
from gpuslice.scheduling.victim_search import Occupancy
from gpuslice.teams.accounts import Charge, GpuType, charges_of
from gpuslice.teams.fair_shares import FairShares

# Reservations cover one GPU in this many, or one pod's.
_ONE_IN = 10
# One that makes no progress lapses after --reserve-after-seconds, but no sooner than a pod's usual
# grace period. Each time it lapses for a pod, that pod's next lasts twice as long, up to a limit.
_SHORTEST_PATIENCE = 30
_MOST_DOUBLINGS = 5
# A pod is expected to end until it is this much older than nine in ten of the last to end.
_LONGER_LIFE = 1.25
_MOST_LIVES = 64
_NODES_COMPARED = 16
_RIVALS_COMPARED = 16

# A node and the id of one of its GPUs. A MIG placement stands for its physical GPU.
NodeGpu = tuple[str, str]


class Outcome(enum.Enum):
    MADE = enum.auto()
    LAPSED = enum.auto()


class Notice(NamedTuple):
    outcome: Outcome
    pending_pod: PendingPod
    reserved: ReservedGpus


@dataclass
class _Wait:
    request: Request
    # What the pod, or all of its gang, would take.
    rooms: list[Assignment]
    # The uids of the pods on those GPUs that are yet to end, and when the last one did.
    awaited: set[str]
    since: float

    @functools.cached_property
    def reserved(self) -> ReservedGpus:
        by_node: dict[str, set[str]] = {}
        for room in self.rooms:
            by_node.setdefault(room.node, set()).update(room.loads)
        return {node: tuple(sorted(gpus)) for node, gpus in by_node.items()}

    @functools.cached_property
    def gpus(self) -> set[NodeGpu]:
        return {(room.node, extent_of(gpu).gpu) for room in self.rooms for gpu in room.loads}


class Reserver:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self._waits: dict[str, _Wait] = {}
        # The pods of each GPU that outlasted a reservation, with the place of its owner. No pod
        # behind that waits for them again until one of them has ended.
        self._lasting: dict[frozenset[str], QueuePosition] = {}
        # How old the pods became that ended last.
        self._lives = deque[float](maxlen=_MOST_LIVES)

    def review(self, clock: Clock) -> Iterator[Notice | None]:
        """Ends the reservations that are of no more use. Pauses after each."""
        placer, running = self._placer, self._placer.ledger.uids
        while placer.ended:
            self._lives.append(clock.unix() - unix_time_of(placer.ended.popleft()))
        self._lasting = {uids: place for uids, place in self._lasting.items() if uids <= running}
        vars(self).pop("_shares", None)
        for uid in list(self._waits):
            yield self._check(uid, clock)
        while len(owners := self._owners()) > 1 and self._count(owners) > self._most():
            placer.records.reopen_gpus(owners[-1])

    def leaves_none_for(self, pending_pod: PendingPod, gpus: int = 1) -> bool:
        """Tells whether the pods ahead of it have reserved so many that it may not have those."""
        waiting = self._placer.waiting
        ahead = [uid for uid in self._owners() if waiting[uid].position < pending_pod.position]
        return bool(ahead) and self._count(ahead) + gpus > self._most()

    def reserve(
        self, cluster: Snapshot, workload: Workload, known: dict[str, Occupancy], clock: Clock
    ) -> Generator[None, None, Notice | None]:
        """Takes the GPUs on which the fewest pods must end. One member owns those of a gang."""
        placer = self._placer
        if self._must_yield(workload.position, workload):
            return None
        groups = (uids for uids, place in self._lasting.items() if place <= workload.position)
        rule = functools.partial(WaitingRule, set[str]().union(*groups))
        plan = yield from Solver(cluster, workload, known).with_victims(rule, _NODES_COMPARED)
        uids = [member.uid for member in workload.members]
        owner = next(filter(None, map(placer.waiting.get, uids)), None)
        is_pending = {placer.records.stage_of(uid) for uid in uids} <= {Stage.PENDING, None}
        # With no pod to wait for, something else is in the way.
        if not (plan and (plan.victims or plan.leaving) and owner and is_pending):
            return None
        rooms = [assignment for _, assignment, _ in plan.placements if assignment.loads]
        wait = _Wait(owner.request, rooms, set(), clock.monotonic())
        wait.awaited = set[str]().union(*self._pods_on(wait))
        # The reservation would close its GPUs to a pod for which room is held there.
        is_held = any(uid in placer.clearings or uid in placer.grants for uid in wait.awaited)
        if is_held or self.leaves_none_for(owner, len(wait.gpus)):
            return None
        self._make(owner.pod.metadata.uid, wait)
        return Notice(Outcome.MADE, owner, wait.reserved)

    @functools.cached_property
    def _shares(self) -> FairShares:
        """They serve until the next review."""
        return self._placer.fair_shares()

    def _must_yield(self, position: QueuePosition, more: Workload | None = None) -> bool:
        """A team closes no GPUs to pass its fair share, while another is short of its own."""
        placer, scan = self._placer, self._placer.scan()
        scan.keep_rivals_of(position)
        if not scan.count:
            return False
        shares = scan.shares = self._shares
        size = shares.part(more.demand.on_gpus_of(shares.gpu_mib)) if more else 0
        for rival in itertools.islice(scan, _RIVALS_COMPARED):
            if shares.must_yield(position.team, size, rival.position.team, scan.size):
                gang = placer.gangs.waiting_gang_of(rival.pod.metadata.uid)
                could_fit = placer.rank_nodes(rival.request, [*rival.nodes], account=rival.account)
                if (not gang or gang.is_complete) and could_fit.large_enough():
                    return True
            scan.skip_equivalent_pods()
        return False

    def _owners(self) -> list[str]:
        waiting = self._placer.waiting
        return sorted(self._placer.reservations, key=lambda uid: waiting[uid].position)

    def _most(self) -> int:
        gpus = self._placer.ledger.gpu_arrays()
        if gpus.table.has_placements:
            states = (state for state in self._placer.ledger.states().values() if not state.closed)
            return sum(len({g.parent or g.id for g in state.gpus}) for state in states) // _ONE_IN
        return int(gpus.counts @ (gpus.is_open > 0)) // _ONE_IN

    def _count(self, uids: list[str]) -> int:
        return sum(len(self._waits[uid].gpus) for uid in uids)

    def _make(self, uid: str, wait: _Wait) -> None:
        """Later pods give up theirs, where that is needed."""
        records = self._placer.records
        for other in self._owners():
            if wait.gpus & self._waits[other].gpus:
                records.reopen_gpus(other)
        while (owners := self._owners()) and self._count(owners) + len(wait.gpus) > self._most():
            records.reopen_gpus(owners[-1])
        self._waits[uid] = wait
        # All the placements of a GPU are closed together, since they overlap.
        gpus = {node: self._placer.gpus_on(node) for node in wait.reserved}
        closed = {
            node: tuple(g.id for g in own if (node, extent_of(g.id).gpu) in wait.gpus)
            for node, own in gpus.items()
        }
        records.reserve_gpus(uid, {node: ids for node, ids in closed.items() if ids})

    def _check(self, uid: str, clock: Clock) -> Notice | None:
        placer, wait, now = self._placer, self._waits[uid], clock.monotonic()
        if uid not in placer.reservations:
            del self._waits[uid]
            return None
        record, pending_pod = placer.records.by_uid[uid], placer.waiting[uid]
        if record.stage is Stage.GRANTED:
            return None
        is_of_use = record.stage is Stage.PENDING and self._is_of_use(pending_pod, wait)
        if not is_of_use or self._must_yield(pending_pod.position):
            placer.records.reopen_gpus(uid)
            return None
        if ended := {pod for pod in wait.awaited if pod not in placer.ledger.uids}:
            wait.awaited, wait.since = wait.awaited - ended, now
        patience = max(placer.rules.reserve_after_seconds, _SHORTEST_PATIENCE)
        doublings = _MOST_DOUBLINGS if self._is_worth_waiting(wait, clock) else record.lapses
        if now < wait.since + patience * 2 ** min(doublings, _MOST_DOUBLINGS):
            return None
        self._lasting |= dict.fromkeys(self._pods_on(wait), pending_pod.position)
        record.lapses += 1
        placer.records.reopen_gpus(uid)
        return Notice(Outcome.LAPSED, pending_pod, wait.reserved)

    def _pods_on(self, wait: _Wait) -> list[frozenset[str]]:
        """Returns the uids on each reserved GPU that has any."""
        by_gpu: dict[NodeGpu, set[str]] = {gpu: set() for gpu in wait.gpus}
        for node in wait.reserved:
            for uid, assignment in self._placer.ledger.assignments_on(node).items():
                for gpu in assignment.loads:
                    by_gpu.get((node, extent_of(gpu).gpu), set()).add(uid)
        return [frozenset(uids) for uids in by_gpu.values() if uids]

    def _is_worth_waiting(self, wait: _Wait, clock: Clock) -> bool:
        """A lapse would hand back the GPUs that have been drained so far."""
        if self._lives:
            usual = sorted(self._lives)[(len(self._lives) - 1) * 9 // 10]
            pods = filter(None, map(self._placer.allocated_pods.by_uid.get, wait.awaited))
            ages = [clock.unix() - unix_time_of(pod.started or pod.created) for pod in pods]
            return bool(ages) and max(ages) < usual * _LONGER_LIFE
        # No pod ends anywhere, so no other GPU promises more. It may stay if it blocks no room.
        states = self._placer.ledger.states()
        return not any(
            gpu.id in gpus and fits((1, 0, 1), free_beside(load, gpu))
            for node, gpus in wait.reserved.items()
            for gpu, load in zip(states[node].gpus, states[node].promised, strict=True)
        )

    def _is_of_use(self, pending_pod: PendingPod, wait: _Wait) -> bool:
        """Tells whether the pod could have those GPUs, were they empty."""
        placer, charges = self._placer, list[tuple[GpuType, Charge]]()
        for room in wait.rooms:
            gpus = {gpu.id: gpu for gpu in placer.open_gpus_on(room.node) if gpu.is_open}
            for name, load in room.loads.items():
                if name not in gpus or not fits(taken_by(load, gpus[name]), capacity(gpus[name])):
                    return False
            charges += charges_of(room.loads, list(gpus.values()))
        gang = placer.gangs.waiting_gang_of(pending_pod.pod.metadata.uid)
        return (
            pending_pod.request == wait.request
            and (not gang or gang.is_complete)
            and not placer.ledger.teams.allowance(pending_pod.account).objection(charges)
        )
