"""Who may be evicted for a workload: the rules that all causes share, and each cause's own."""

import enum
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence, Set

from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.gpus.mig import with_overlaps
from gpuslice.gpus.request import Request
from gpuslice.objects import names
from gpuslice.objects.units import ALL_CORES
from gpuslice.scheduling.plan import Cause, Workload
from gpuslice.scheduling.transaction import Snapshot
from gpuslice.teams.accounts import Account
from gpuslice.teams.guarantees import Guarantee, Use
from gpuslice.teams.quota import CORES, MEMORY, Allowance, Limit


class Objection(enum.Enum):
    """Why a set of pods may not be evicted."""

    NO_CAUSE = "the rule does not let one of them go"
    BUDGET = "a disruption budget protects them"
    GUARANTEE = "a namespace would fall below its guarantee"


class VictimRule:
    """Valid until the snapshot or transaction changes."""

    cause: Cause
    # Which nodes are tried first: the emptiest, or else those with the youngest victim.
    prefers_empty_nodes = False

    def __init__(self, cluster: Snapshot, workload: Workload) -> None:
        self._cluster, self._workload = cluster, workload
        self._guarantees = cluster.ledger.guarantees
        self._staying: dict[str, Use] = {}

    def applies(self) -> bool:
        """Tells whether the workload may evict at all for this cause."""
        return self._workload.may_evict

    def may_go(self, pod: AllocatedPod) -> bool:
        raise NotImplementedError

    def weight(self, pod: AllocatedPod) -> int:
        """Many victims of a low weight are better than one of a higher."""
        return pod.priority

    def harm(self, victims: Sequence[AllocatedPod]) -> tuple[float, int, int]:
        weights = list(map(self.weight, victims))
        return max(weights, default=-math.inf), len(weights), sum(weights)

    def allowance(self, account: Account) -> Allowance:
        return self._cluster.ledger.quotas.allowance(account)

    def closed_gpus(self, node: str) -> Set[str]:
        return self._cluster.gpus_closed_to(self._workload.position, node)

    def covers(self, taken: Use) -> bool:
        """Tells whether the cause holds for a workload that takes that much in all."""
        return True

    def overridden_reservations(self) -> list[str]:
        """Returns the uids of the pending pods whose reserved GPUs the workload may take."""
        return []

    def with_gang_members(self, victims: Iterable[AllocatedPod]) -> list[AllocatedPod]:
        """A gang goes whole, unless it has members to spare."""
        if not self._cluster.gang_of:
            return list(victims)
        cluster, chosen = self._cluster, {victim.uid: victim for victim in victims}
        gangs = ((uid, cluster.gang_of.get(uid)) for uid in chosen)
        losses = Counter(gang for uid, gang in gangs if gang and uid in cluster.members[gang])
        for gang, lost in losses.items():
            members = cluster.members[gang].items()
            staying = {uid: pod for uid, pod in members if uid not in cluster.leaving}
            if len(staying) - lost < (gang.size or 0):
                chosen |= staying
        return list(chosen.values())

    def objection(self, victims: Sequence[AllocatedPod]) -> Objection | None:
        """Judges a whole set of victims, with the members of their gangs."""
        cluster, own_gang = self._cluster, self._workload.gang
        for victim in victims:
            is_own = own_gang and cluster.gang_of.get(victim.uid) is own_gang
            if is_own or victim.uid in cluster.spared or not self.may_go(victim):
                return Objection.NO_CAUSE
        if self._guarantees and not self.keeps_guarantees(victims):
            return Objection.GUARANTEE
        return None if cluster.budgets.allow(victims) else Objection.BUDGET

    def keeps_guarantees(self, victims: Sequence[AllocatedPod]) -> bool:
        """This binds a higher priority too, or two namespaces would evict each other in turn."""
        shares: dict[str, list[Use]] = {}
        for victim in filter(self._is_guarded, victims):
            shares.setdefault(victim.namespace, []).append(self._share_of(victim.uid))
        for namespace, lost in shares.items():
            left, guarantee = self._staying_in(namespace).minus(*lost), self._guarantees[namespace]
            if not all(guarantee.can_spare(left, share) for share in set(lost)):
                return False
        return True

    def _is_guarded(self, pod: AllocatedPod) -> bool:
        return pod.namespace != self._workload.namespace and pod.namespace in self._guarantees

    def _staying_in(self, namespace: str) -> Use:
        """Counts only what runs, since a hold may come to nothing."""
        if namespace not in self._staying:
            self._staying[namespace] = self._use_without(namespace, self._cluster.unbound)
        return self._staying[namespace]

    def _use_without(self, namespace: str, uids: Iterable[str] = ()) -> Use:
        """Pods that are leaving never count."""
        ledger, left_out = self._cluster.ledger, []
        for uid in {*uids, *self._cluster.leaving}:
            assignment = ledger.assignment(uid)
            if assignment and assignment.account and assignment.account.namespace == namespace:
                left_out.append(self._share_of(uid))
        return ledger.use_of(namespace).minus(*left_out)

    def _share_of(self, uid: str) -> Use:
        assignment = self._cluster.ledger.assignment(uid)
        return Use.of(assignment.loads.values()) if assignment else Use()


RuleMaker = Callable[[Snapshot, Workload], VictimRule]


class PriorityRule(VictimRule):
    """Less important pods go."""

    cause = Cause.PREEMPTION

    def may_go(self, pod: AllocatedPod) -> bool:
        return pod.priority < self._workload.priority


class GuaranteeRule(VictimRule):
    """Borrowers of any priority go, for a workload that stays within its guarantee."""

    cause = Cause.RECLAIM

    def applies(self) -> bool:
        requests = (member.request for member in self._workload.smallest if member.request)
        request = next(requests, None)
        return (
            super().applies()
            and len(self._guarantees) > 1
            and bool(request and self._could_cover(self._workload.namespace, request))
        )

    def may_go(self, pod: AllocatedPod) -> bool:
        return self._is_guarded(pod)

    def allowance(self, account: Account) -> Allowance:
        """What is left of the guarantee is one more limit."""
        amounts = zip(
            (MEMORY, CORES),
            (names.GUARANTEED_GPUMEM, names.GUARANTEED_GPUCORES),
            self._guarantees.get(account.namespace, Guarantee(0, 0)),
            self._use_without(account.namespace),
            strict=True,
        )
        limits = [
            (Limit("guarantee", key, "", amount, most, ()), most - used)
            for amount, key, most, used in amounts
            if most is not None
        ]
        return Allowance([*super().allowance(account).limits, *limits])

    def covers(self, taken: Use) -> bool:
        return self._is_within_guarantee(self._workload.namespace, taken)

    def overridden_reservations(self) -> list[str]:
        return [
            pod.pod.metadata.uid
            for pod in self._cluster.reservers
            if pod.account.namespace != self._workload.namespace
            and not self._could_cover(pod.account.namespace, pod.request)
        ]

    def _could_cover(self, namespace: str, request: Request) -> bool:
        """Judges by the least that the request could take."""
        container = request.containers[0]
        memory = max(container.memory.mib, 1) * container.gpus
        # With no cores stated, it takes all of them if it takes all of the memory.
        choices = (0, ALL_CORES) if container.cores is None else (container.cores,)
        return any(self._is_within_guarantee(namespace, Use(memory, cores)) for cores in choices)

    def _is_within_guarantee(self, namespace: str, more: Use) -> bool:
        guarantee = self._guarantees.get(namespace)
        return guarantee is not None and guarantee.covers(self._use_without(namespace), more)


class MoveRule(VictimRule):
    """Movable pods go, whatever their priority. Nobody loses a share, so no guarantee objects."""

    cause = Cause.MOVE

    def __init__(self, movable: Container[str], cluster: Snapshot, workload: Workload) -> None:
        super().__init__(cluster, workload)
        self._movable = movable

    def applies(self) -> bool:
        return True

    def may_go(self, pod: AllocatedPod) -> bool:
        return pod.uid in self._movable

    def weight(self, pod: AllocatedPod) -> int:
        return 0

    def keeps_guarantees(self, victims: Sequence[AllocatedPod]) -> bool:
        return True


class WaitingRule(VictimRule):
    """Nobody is evicted. The plan's victims are the pods whose end a reservation waits for."""

    prefers_empty_nodes = True

    def __init__(self, lasting: Container[str], cluster: Snapshot, workload: Workload) -> None:
        super().__init__(cluster, workload)
        self._lasting = lasting

    def applies(self) -> bool:
        return True

    def may_go(self, pod: AllocatedPod) -> bool:
        return pod.uid not in self._lasting and pod.uid not in self._cluster.unbound

    def weight(self, pod: AllocatedPod) -> int:
        return 0

    def closed_gpus(self, node: str) -> Set[str]:
        """A reservation would close a GPU to the very pod for which room is held there."""
        ledger, own_gang = self._cluster.ledger, self._workload.gang
        held = (
            room
            for uid, room in ledger.assignments_on(node).items()
            if room.is_reserved and not (own_gang and uid in own_gang.pending)
        )
        gpus = ledger.states()[node].cards
        return super().closed_gpus(node) | {
            gpu for room in held for gpu in with_overlaps(room.loads, gpus)
        }

    def harm(self, victims: Sequence[AllocatedPod]) -> tuple[float, int, int]:
        memory = sum(self._share_of(victim.uid).memory_mib for victim in victims)
        return *super().harm(victims)[:2], memory

    def with_gang_members(self, victims: Iterable[AllocatedPod]) -> list[AllocatedPod]:
        return list(victims)

    def objection(self, victims: Sequence[AllocatedPod]) -> Objection | None:
        objection = super().objection(victims)
        return objection if objection is Objection.NO_CAUSE else None
