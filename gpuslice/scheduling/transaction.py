"""The cluster at one moment, and private changes to it. Every what-if runs on these."""

import functools
from collections.abc import Callable, Iterable, Sequence, Set

from gpuslice.allocations.assignment import Assignment
from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.allocations.moves import StoredMove
from gpuslice.gpus.request import Request
from gpuslice.objects.resources import Footprint
from gpuslice.scheduling.placement.node_check import NodeCheck, Surroundings
from gpuslice.scheduling.placement.node_ranking import NodeRanking
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.plan import Workload
from gpuslice.scheduling.state.cluster_state import PROMPT_SECONDS
from gpuslice.scheduling.state.gangs import Member
from gpuslice.scheduling.state.holds import Hold, HoldKind
from gpuslice.scheduling.state.moves import hold_for
from gpuslice.scheduling.state.pending import QueuePosition, unix_time_of
from gpuslice.teams.accounts import Account
from gpuslice.teams.fair_shares import FairShares
from gpuslice.teams.quota import Allowance, Limit


class Snapshot:
    """A copy of all that a plan depends on, so that a search can pause. It is never changed.

    The labels and limits of nodes are not copied. A commit checks those again.
    """

    def __init__(self, placer: Placer, unix_time: float = 0) -> None:
        self._placer, self.unix_time = placer, unix_time
        self.facts, self.rules = placer.facts, placer.rules
        self.ledger = placer.ledger.copy()
        self.bound, self.coming = placer.facts.pods.copy(), placer.holds.coming.copy()
        # The entries of the ledger that are no running pod's.
        self.unbound = {*placer.holds.by_key, *placer.writes}
        # By uid, those that could be victims.
        self.pods = placer.allocated_pods.by_uid.copy()
        self.gang_of = placer.gangs.of_pod.copy()
        self.members = {gang: gang.bound.copy() for gang in placer.gangs.by_name.values()}
        self.reservers = [placer.waiting[uid] for uid in placer.reservations]
        self.budgets = placer.evictions.left()
        self.spared = set(placer.evictions.spared)
        leaving = {uid: self.pods[uid] for uid in placer.allocated_pods.leaving}
        self.leaving = placer.evictions.victims | leaving
        # The pods whose CPU, ports and so on count as free for a plan that can wait.
        self.gone = {
            uid
            for uid, pod in self.leaving.items()
            if uid not in self.spared and self.seconds_left(pod) <= PROMPT_SECONDS
        }

    def fork(self) -> "Transaction":
        fork = Transaction.__new__(Transaction)
        vars(fork).update(vars(self))
        for name in ("ledger", "coming", "unbound", "budgets", "spared", "leaving", "gone"):
            setattr(fork, name, getattr(self, name).copy())
        return fork

    def without(self, workload: Workload) -> "Snapshot":
        """Returns the cluster without what the workload has, which its plan would replace."""
        if not workload.growth and self.unbound.isdisjoint(m.uid for m in workload.members):
            return self
        (fork := self.fork()).set_aside(workload)
        return fork

    @property
    def awaited(self) -> set[str]:
        """Returns the uids of the pods that are leaving, and whose room a plan may wait for."""
        return self.leaving.keys() - self.spared

    @functools.cached_property
    def fair_shares(self) -> tuple[FairShares, Set[str]]:
        """Returns the shares without the pods that are leaving, and their uids. Forks share it."""
        return self._placer.fair_shares(self.ledger, self.leaving.values()), set(self.leaving)

    def charge_to(self, limit: Limit, uid: str) -> int:
        """Returns what a pod takes of a limit that several namespaces share."""
        assignment = self.ledger.assignment(uid)
        account = assignment and assignment.account
        if not (assignment and account and limit.covers(account)):
            return 0
        is_beneath = limit.holder in self.ledger.teams.holders_of(account)
        return limit.part_of(self.ledger.charges_of(assignment)) if is_beneath else 0

    def allowance(self, account: Account | None, *, can_wait: bool) -> Allowance:
        """A plan may wait for the part of a shared limit that leaving pods have."""
        return Allowance(
            [
                (limit, left + sum(self.charge_to(limit, uid) for uid in self.awaited))
                if can_wait and limit.holder
                else (limit, left)
                for limit, left in self.ledger.teams.allowance(account).limits
            ]
        )

    def seconds_left(self, pod: AllocatedPod) -> float:
        """Returns how long the pod may keep its room, if it is terminating or is evicted now."""
        left = unix_time_of(pod.deadline) - self.unix_time if pod.deadline else 0
        # One that is overdue may take any time.
        return left if left > 0 else pod.grace_seconds

    def victim(self, uid: str) -> AllocatedPod | None:
        """Finds any pod that could be evicted, also a member of a gang that has no GPU."""
        gang = self.gang_of.get(uid)
        return self.pods.get(uid) or (self.members[gang].get(uid) if gang else None)

    def surroundings(self, *, can_wait: bool = False) -> Surroundings:
        gone = self.gone if can_wait else ()
        return Surroundings(self.facts, self.ledger, self.bound, self.coming, self.gang_of, gone)

    def check(self, member: Member, *, can_wait: bool) -> NodeCheck:
        around = self.surroundings(can_wait=can_wait)
        return NodeCheck(
            around, member.pod, is_offered=not member.is_guessed, but_for=member.crowded
        )

    def ranker(
        self,
        request: Request,
        footprint: Footprint,
        account: Account | None,
        position: QueuePosition,
    ) -> Callable[[Sequence[str]], NodeRanking]:
        return lambda nodes: self._placer.rank_nodes(
            request, nodes, footprint, account, position, ledger=self.ledger
        )

    def gpus_closed_to(self, position: QueuePosition, node: str) -> Set[str]:
        """Returns those that are reserved for pods ahead of that place in the queue."""
        if not (numbers := self.ledger.reserved_gpus.get(node)):
            return frozenset()
        ahead = self._placer.queue.ahead_of(position)
        return {gpu for gpu, number in numbers.items() if ahead[number]}


class Transaction(Snapshot):
    """Changes that nobody else sees. Dropping it undoes them."""

    def place(self, member: Member, assignment: Assignment) -> None:
        self.hold(Hold(HoldKind.GRANT, member.pod.metadata, assignment, pod=member.pod))

    def move(self, move: StoredMove) -> None:
        self.hold(hold_for(move, self.ledger))

    def hold(self, hold: Hold) -> None:
        self.ledger.allocate(hold.key, hold.assignment)
        self.unbound.add(hold.key)
        if hold.presence:
            self.coming.put(hold.key, hold.presence)

    def release(self, key: str) -> None:
        if key in self.unbound:
            self.ledger.release(key)
            self.coming.remove(key)

    def set_aside(self, workload: Workload) -> None:
        for member in workload.members:
            self.release(member.uid)
            if workload.growth:
                self.ledger.release(member.uid)

    def as_snapshot(self) -> Snapshot:
        """Returns the cluster with these changes, which saves another copy."""
        vars(self).pop("fair_shares", None)
        return self

    def evict(self, victims: Iterable[AllocatedPod]) -> None:
        """A running pod keeps its share and its quota while it leaves. A pending one does not."""
        for victim in victims:
            if victim.uid in self.unbound:
                self.release(victim.uid)
            else:
                self.leaving[victim.uid] = victim
                self.gone.add(victim.uid)
                self.budgets.spend(victim)

    def reopen_gpus_of(self, uids: Iterable[str]) -> None:
        """Ends the reservations of those pending pods."""
        numbers = set(map(self._placer.queue.numbers.get, uids))
        for node, reserved in list(self.ledger.reserved_gpus.items()):
            if gpus := [gpu for gpu, number in reserved.items() if number in numbers]:
                self.ledger.reopen_gpus(node, gpus)
