"""Closes GPUs to later pods for one that has waited long, so that small pods cannot starve it."""

import enum
import functools
import math
from collections import deque
from collections.abc import Generator, Iterator, Set
from dataclasses import dataclass
from typing import NamedTuple

from gpuslice.allocations.assignment import Assignment
from gpuslice.gpus.fit import plus
from gpuslice.gpus.mig import extent_of
from gpuslice.gpus.request import Request
from gpuslice.scheduling.actions.nearest_gpus import NearestGpus, Needs
from gpuslice.scheduling.placement.node_check import NodeCheck
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.plan import Workload
from gpuslice.scheduling.state.holds import ReservedGpus
from gpuslice.scheduling.state.pending import PendingPod, QueuePosition, unix_time_of
from gpuslice.scheduling.state.records import Stage
from gpuslice.scheduling.steps import Clock
from gpuslice.scheduling.transaction import Snapshot
from gpuslice.scheduling.workloads import domains_of
from gpuslice.teams.accounts import Charge, Charges

# Reservations cover one GPU in this many, or one pod's.
_ONE_IN = 10
# One that makes no progress lapses after --reserve-after-seconds, but no sooner than a pod's usual
# grace period. Each time it lapses for a pod, that pod's next lasts twice as long, up to a limit.
_SHORTEST_PATIENCE = 30
_MOST_DOUBLINGS = 5
# A pod is expected to end until it is this much older than nine in ten of the last to end.
_LONGER_LIFE = 1.25
_MOST_LIVES = 64
_MOST_DOMAINS = 32


class Outcome(enum.Enum):
    MADE = enum.auto()
    LAPSED = enum.auto()


class Notice(NamedTuple):
    outcome: Outcome
    pending_pod: PendingPod
    reserved: ReservedGpus


@dataclass
class _Progress:
    # By node and GPU id, what the pod or its gang would take.
    needs: Needs
    charges: Charges
    least_lack: float
    since: float
    # That of the pod which owns the reservation.
    request: Request | None = None

    @property
    def reserved(self) -> ReservedGpus:
        return {node: tuple(own) for node, own in self.needs.items()}

    @property
    def gpus(self) -> set[tuple[str, str]]:
        """A MIG placement stands for its physical GPU."""
        return {(node, extent_of(gpu).gpu) for node, own in self.needs.items() for gpu in own}


class Reserver:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self._progress: dict[str, _Progress] = {}
        self._search = NearestGpus(placer)
        # How old the pods became that ended last.
        self._lives = deque[float](maxlen=_MOST_LIVES)

    def review(self, clock: Clock) -> Iterator[Notice | None]:
        """Ends the reservations that are of no more use. Pauses after each."""
        placer = self._placer
        while placer.ended:
            self._lives.append(clock.unix() - unix_time_of(placer.ended.popleft()))
        for uid in list(self._progress):
            yield self._check(uid, clock)
        self._search.forget_the_ended()
        while len(self._holders) > 1 and self._count(self._holders) > self._most:
            placer.records.reopen_gpus(self._holders[-1])

    def leaves_none_for(self, pending_pod: PendingPod) -> bool:
        """Tells whether the pods ahead of it have reserved all that may be."""
        ahead = self._ahead_of(pending_pod.position)
        return bool(ahead) and self._count(ahead) >= self._most

    def reserve(
        self, cluster: Snapshot, workload: Workload, clock: Clock
    ) -> Generator[None, None, Notice | None]:
        """One member holds the GPUs of a whole gang."""
        placer, best = self._placer, None
        confined, domains = domains_of(workload, placer.facts)
        free = {node: self._search.free_memory_on(node) for domain in domains for node in domain}
        domains = sorted(domains, key=lambda nodes: -sum(map(free.__getitem__, nodes)))
        for domain in domains[:_MOST_DOMAINS] or [frozenset()]:
            found = yield from self._nearest(cluster, workload, confined, domain, clock.monotonic())
            if found and (not best or found.least_lack < best.least_lack):
                best = found
        uids = [member.uid for member in workload.members]
        owner = next(filter(None, map(placer.waiting.get, uids)), None)
        stages = {placer.records.stage_of(uid) for uid in uids} - {None}
        # With no lack of room, something else is in the way.
        if not (best and best.least_lack and owner and stages == {Stage.PENDING}):
            return None
        ahead = self._ahead_of(workload.position)
        if ahead and self._count(ahead) + len(best.gpus) > self._most:
            return None
        best.request = owner.request
        self._make(owner, best)
        return Notice(Outcome.MADE, owner, best.reserved)

    def _ahead_of(self, position: QueuePosition) -> list[str]:
        return [uid for uid in self._holders if self._placer.waiting[uid].position < position]

    @property
    def _holders(self) -> list[str]:
        """Returns the owners of the reservations, in the order of the queue."""
        waiting = self._placer.waiting
        return sorted(self._placer.reservations, key=lambda uid: waiting[uid].position)

    @property
    def _most(self) -> int:
        gpus = self._placer.ledger.gpu_arrays()
        if gpus.table.has_placements:
            states = (each for each in self._placer.ledger.states().values() if not each.closed)
            return sum(len({g.parent or g.id for g in each.cards}) for each in states) // _ONE_IN
        return int(gpus.counts @ (gpus.is_open > 0)) // _ONE_IN

    def _count(self, uids: list[str]) -> int:
        return sum(len(self._progress[uid].gpus) for uid in uids)

    def _make(self, pending_pod: PendingPod, found: _Progress) -> None:
        """Later pods give up theirs, where that is needed."""
        records, gpus, holders = self._placer.records, found.gpus, []
        for uid in self._holders:
            if gpus & self._progress[uid].gpus:
                records.reopen_gpus(uid)
            else:
                holders.append(uid)
        while holders and self._count(holders) + len(gpus) > self._most:
            records.reopen_gpus(holders.pop())
        self._progress[pending_pod.pod.metadata.uid] = found
        # All the placements of a GPU are closed together, since they overlap.
        closed = {
            node: own
            + tuple(
                g.id
                for g in self._placer.gpus_on(node)
                if (node, g.parent) in gpus and g.id not in own
            )
            for node, own in found.reserved.items()
        }
        records.reserve_gpus(pending_pod.pod.metadata.uid, closed)

    def _check(self, uid: str, clock: Clock) -> Notice | None:
        placer, progress, now = self._placer, self._progress[uid], clock.monotonic()
        if uid not in placer.reservations:
            del self._progress[uid]
            return None
        record, pending_pod = placer.records.by_uid[uid], placer.waiting[uid]
        if record.stage is Stage.GRANTED:
            return None
        if record.stage is not Stage.PENDING or not self._is_of_use(pending_pod):
            placer.records.reopen_gpus(uid)
            return None
        if (lack := self._search.lack(progress.needs)) < progress.least_lack:
            progress.least_lack, progress.since = lack, now
        patience = max(placer.rules.reserve_after_seconds, _SHORTEST_PATIENCE)
        if now < progress.since + patience * 2 ** min(record.lapses, _MOST_DOUBLINGS):
            return None
        is_too_long = now >= progress.since + patience * 2**_MOST_DOUBLINGS
        if not is_too_long and self._is_worth_waiting(progress, clock):
            return None
        self._search.note_lasting(progress.needs, pending_pod.position)
        record.lapses += 1
        placer.records.reopen_gpus(uid)
        return Notice(Outcome.LAPSED, pending_pod, progress.reserved)

    def _is_worth_waiting(self, progress: _Progress, clock: Clock) -> bool:
        """A lapse would hand back the GPUs that have been drained so far."""
        if not self._lives:
            # No other GPU promises more, and nobody is kept from free room.
            return not self._search.has_free_room(progress.needs)
        longest = sorted(self._lives)[(len(self._lives) - 1) * 9 // 10] * _LONGER_LIFE
        pods = map(self._placer.allocated_pods.by_uid.get, self._search.in_the_way(progress.needs))
        born = min((unix_time_of(pod.created) for pod in pods if pod), default=-math.inf)
        return clock.unix() - born < longest

    def _is_of_use(self, pending_pod: PendingPod) -> bool:
        """Whether the pod could have those GPUs, were they empty."""
        placer, uid = self._placer, pending_pod.pod.metadata.uid
        progress, gang = self._progress[uid], placer.gangs.waiting_gang_of(uid)
        return (
            self._search.could_hold(progress.needs)
            and pending_pod.request == progress.request
            and (not gang or gang.is_complete)
            and not placer.ledger.quotas.allowance(pending_pod.account).objection(progress.charges)
        )

    def _nearest(
        self,
        cluster: Snapshot,
        workload: Workload,
        confined: Set[str],
        domain: Set[str],
        now: float,
    ) -> Generator[None, None, _Progress | None]:
        """Finds the GPUs that are nearest to fitting all the members, with their other rules."""
        transaction = cluster.fork() if workload.gang else None
        cluster, account = transaction or cluster, None
        needs: Needs = {}
        charges: list[tuple[str, Charge]] = []
        for member in workload.smallest:
            admits = functools.partial(_could_admit, cluster, cluster.check(member, can_wait=True))
            nodes = member.nodes or frozenset()
            if member.uid in confined:
                nodes = frozenset(filter(nodes.__contains__, domain))
            if not (pending_pod := workload.pending_pod(member)):
                node = next(filter(admits, nodes), None)
            elif found := self._search.nearest(pending_pod._replace(nodes=nodes), needs, admits):
                node, account = found.node, pending_pod.account
                charges += found.charges
                for gpu, need in found.taken.items():
                    before = needs.setdefault(node, {}).get(gpu, (0, 0, 0))
                    needs[node][gpu] = plus(before, [need])
            else:
                return None
            if not node:
                return None
            if transaction:
                transaction.place(member, Assignment(node, {}, "", member.footprint))
                yield
        if self._placer.ledger.quotas.allowance(account).objection(charges):
            return None
        return _Progress(needs, charges, self._search.lack(needs), now)


def _could_admit(cluster: Snapshot, check: NodeCheck, node: str) -> bool:
    """Tells whether the pod could run there once the GPU pods that it does not need have ended."""
    pods = filter(None, map(cluster.pods.get, cluster.ledger.assignments_on(node)))
    return check.admits(
        node, [p.uid for p in pods if not check.is_companion(p.namespace, p.labels)]
    )
