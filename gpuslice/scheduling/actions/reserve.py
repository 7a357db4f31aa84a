"""Closes GPUs to later pods for one that has waited long, so that small pods cannot starve it."""

import enum
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpuslice.gpus.fit import plus
from gpuslice.gpus.mig import extent_of
from gpuslice.gpus.request import Request
from gpuslice.scheduling.actions.nearest_gpus import NearestGpus, Needs
from gpuslice.scheduling.gangs.planning import candidates_of, pending_pod_of
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.gangs import Gang
from gpuslice.scheduling.state.pending import Changes, PendingPod, QueueScan
from gpuslice.scheduling.state.records import ReservedGpus, Stage
from gpuslice.teams.accounts import Charge, Charges

# Reservations cover one GPU in this many, or one pod's.
_ONE_IN = 10
# One that makes no progress lapses after --reserve-after-seconds, but no sooner than a pod's usual
# grace period. Each time it lapses for a pod, that pod's next lasts twice as long, up to a limit.
_SHORTEST_PATIENCE = 30
_MOST_DOUBLINGS = 5


class Outcome(enum.Enum):
    MADE = enum.auto()
    LAPSED = enum.auto()


class Notice(NamedTuple):
    outcome: Outcome
    pending_pod: PendingPod
    reserved: ReservedGpus


@dataclass
class _Progress:
    request: Request
    # By node and GPU id, what the pod or its gang would take.
    needs: Needs
    charges: Charges
    least_lack: float
    since: float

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

    def review(self, now: float, unix_time: float) -> Iterator[Notice | None]:
        """Pauses after each pod that it looks at."""
        placer = self._placer
        for uid in list(self._progress):
            yield self._check(uid, now)
        self._search.forget_the_ended()
        while len(self._holders) > 1 and self._count(self._holders) > self._most:
            placer.records.reopen_gpus(self._holders[-1])
        scan = QueueScan(placer.queue, Changes(is_everywhere=True))
        scan.keep_created_before(unix_time - placer.rules.reserve_after_seconds)
        for pending_pod in scan:
            uid = pending_pod.pod.metadata.uid
            gang = placer.gangs.waiting_gang_of(uid)
            members = list(gang.pending) if gang else [uid]
            scan.leave_out(members)
            if not self._is_due(members):
                yield None
                continue
            ahead = [u for u in self._holders if placer.waiting[u].position < pending_pod.position]
            if ahead and self._count(ahead) >= self._most:
                return
            found = yield from self._nearest_for_all(pending_pod, gang, now)
            ahead = [each for each in ahead if each in placer.records.with_reserved_gpus]
            if (found and uid in placer.waiting and self._is_due(members)) and (
                not ahead or self._count(ahead) + len(found.gpus) <= self._most
            ):
                self._make(pending_pod, found)
                yield Notice(Outcome.MADE, pending_pod, found.reserved)
            else:
                if not gang:
                    scan.rule_out_likes()
                yield None

    def _is_due(self, uids: list[str]) -> bool:
        records = filter(None, map(self._placer.records.by_uid.get, uids))
        return all(each.stage is Stage.PENDING and not each.reserved_gpus for each in records)

    @property
    def _holders(self) -> list[str]:
        """In the order of the queue."""
        queue = self._placer.queue
        holders = self._placer.records.with_reserved_gpus
        return sorted(holders, key=lambda uid: queue.pods[queue.numbers[uid]].position)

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

    def _check(self, uid: str, now: float) -> Notice | None:
        placer, progress = self._placer, self._progress[uid]
        record = placer.records.with_reserved_gpus.get(uid)
        if not record or not record.pending_pod:
            del self._progress[uid]
            return None
        if record.stage is Stage.GRANTED:
            return None
        if record.stage is not Stage.PENDING or not self._is_of_use(record.pending_pod):
            placer.records.reopen_gpus(uid)
            return None
        if (lack := self._search.lack(progress.needs)) < progress.least_lack:
            progress.least_lack, progress.since = lack, now
        patience = max(placer.rules.reserve_after_seconds, _SHORTEST_PATIENCE)
        if now < progress.since + patience * 2 ** min(record.lapses, _MOST_DOUBLINGS):
            return None
        self._search.note_lasting(progress.needs)
        record.lapses += 1
        placer.records.reopen_gpus(uid)
        return Notice(Outcome.LAPSED, record.pending_pod, progress.reserved)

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

    def _nearest_for_all(
        self, pending_pod: PendingPod, gang: Gang | None, now: float
    ) -> Generator[None, None, _Progress | None]:
        """One member holds the GPUs of a whole gang."""
        placer, members = self._placer, [pending_pod]
        if gang:
            candidates = candidates_of(placer, gang)
            if not gang.is_complete or len(candidates) < gang.needed:
                return None
            members = [
                pending_pod_of(gang, each, each.request, each.nodes or pending_pod.nodes)
                for each in candidates[-gang.needed :]
                if each.request
            ]
        needs: Needs = {}
        charges: list[tuple[str, Charge]] = []
        for member in members:
            if not (found := self._search.nearest(member, needs)):
                return None
            node, taken, own = found
            charges += own
            for gpu, need in taken.items():
                before = needs.setdefault(node, {}).get(gpu, (0, 0, 0))
                needs[node][gpu] = plus(before, [need])
            if gang:
                yield
        # With no lack of room, something else is in the way.
        lack = self._search.lack(needs)
        if not lack or placer.ledger.quotas.allowance(pending_pod.account).objection(charges):
            return None
        return _Progress(pending_pod.request, needs, charges, lack, now)
