"""Who may be evicted for a workload: the rules that all causes share, and each cause's own."""

import enum
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence, Set

from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.gpus.mig import with_overlaps
from gpuslice.scheduling.plan import Cause, Plan, Workload
from gpuslice.scheduling.transaction import Snapshot
from gpuslice.teams.accounts import Account, Use
from gpuslice.teams.guarantees import Guarantee
from gpuslice.teams.quota import Allowance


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
    # Whether it also evicts for CPU and RAM, on nodes that the scheduler has not offered.
    takes_crowded_nodes = False
    overrides_budgets = False

    def __init__(self, cluster: Snapshot, workload: Workload) -> None:
        self._cluster, self._workload = cluster, workload
        self._teams, self._tree = cluster.ledger.teams, cluster.ledger.teams.tree
        self._own_line = self._tree.line_of(workload.namespace)
        self._staying: dict[tuple[str, str], Use] = {}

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
        return self._teams.allowance(account)

    def closed_gpus(self, node: str) -> Set[str]:
        return self._cluster.gpus_closed_to(self._workload.position, node)

    def accepts(self, plan: Plan) -> bool:
        """Tells whether the cause holds for all that the plan takes."""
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
        if self._tree.guaranteed and not self.keeps_guarantees(victims):
            return Objection.GUARANTEE
        uids = (victim.uid for victim in victims if victim.uid in cluster.gang_of)
        members = {uid for uid in uids if uid not in cluster.unbound}
        is_allowed = self.overrides_budgets or cluster.budgets.allow(victims, members)
        return None if is_allowed else Objection.BUDGET

    def keeps_guarantees(self, victims: Sequence[AllocatedPod]) -> bool:
        """This binds a higher priority too, or two namespaces would evict each other in turn."""
        losses: dict[tuple[str, str], dict[str, Use]] = {}
        for victim in (pod for pod in victims if not pod.is_spare):
            for holder, model in self._guarantees_of(victim):
                lost = self._cluster.ledger.use_by(victim.uid, model)
                losses.setdefault((holder, model), {})[victim.uid] = lost
        for (holder, model), by_uid in losses.items():
            left = self._staying_with(holder, model).minus(*by_uid.values())
            if not self._can_spare(self._tree.of(holder).guarantees[model], left, by_uid):
                return False
        return True

    def _guarantees_of(self, pod: AllocatedPod) -> list[tuple[str, str]]:
        """A department's guarantee does not protect one of its teams from another."""
        every = self._tree.guarantees_over(pod.namespace)
        return [(holder, model) for holder, model in every if holder not in self._own_line]

    def _can_spare(self, guarantee: Guarantee, left: Use, lost: Mapping[str, Use]) -> bool:
        return all(guarantee.can_spare(left, share) for share in set(lost.values()))

    def _staying_with(self, holder: str, model: str) -> Use:
        """Counts only what runs, since a hold may come to nothing."""
        if (holder, model) not in self._staying:
            self._staying[holder, model] = self._use_without(holder, model, self._cluster.unbound)
        return self._staying[holder, model]

    def _use_without(self, holder: str, model: str, uids: Iterable[str] = ()) -> Use:
        """Pods that are leaving never count."""
        cluster, left_out = self._cluster, []
        for uid in {*uids, *cluster.leaving}:
            account = (assignment := cluster.ledger.assignment(uid)) and assignment.account
            if account and holder in self._tree.line_of(account.namespace):
                left_out.append(cluster.ledger.use_by(uid, model))
        return self._teams.use_of(holder, model).minus(*left_out)


RuleMaker = Callable[[Snapshot, Workload], VictimRule]


class PriorityRule(VictimRule):
    """Less important pods go."""

    cause = Cause.PREEMPTION

    def may_go(self, pod: AllocatedPod) -> bool:
        return pod.priority < self._workload.priority

    def allowance(self, account: Account) -> Allowance:
        """A limit that several namespaces share is like room, unless it is overdrawn already."""
        limits = self._cluster.allowance(account, can_wait=True).limits
        return Allowance([(limit, left) for limit, left in limits if not limit.holder or left < 0])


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


class SpareRule(VictimRule):
    """Spare pods go for their CPU and RAM. Their GPU memory is in no share's way."""

    cause = Cause.SPARE
    takes_crowded_nodes = overrides_budgets = True

    def applies(self) -> bool:
        return True

    def may_go(self, pod: AllocatedPod) -> bool:
        return pod.is_spare


class IdleRule(VictimRule):
    """The pods go that their agents have found to be past their idle timeout.

    One that a controller would make again stays if the new pod would only take the room back.
    """

    cause = Cause.IDLE
    takes_crowded_nodes = True

    def applies(self) -> bool:
        return True

    def may_go(self, pod: AllocatedPod) -> bool:
        # A member with no GPU goes with its gang.
        if pod.is_spare or pod.uid not in self._cluster.pods:
            return True
        ledger, taker = self._cluster.ledger, self._workload.members[0].pod.metadata.controller
        room = ledger.assignment(pod.uid)
        if not (room and pod.uid in ledger.idle.get(room.node, ())):
            return False
        is_sibling = taker and taker.uid == pod.controller
        return not pod.controller or not (is_sibling or pod.priority > self._workload.priority)

    def keeps_guarantees(self, victims: Sequence[AllocatedPod]) -> bool:
        return super().keeps_guarantees([pod for pod in victims if pod.controller])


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
        gpus = ledger.states()[node].gpus
        return super().closed_gpus(node) | {
            gpu for room in held for gpu in with_overlaps(room.loads, gpus)
        }

    def harm(self, victims: Sequence[AllocatedPod]) -> tuple[float, int, int]:
        memory = sum(self._cluster.ledger.use_by(victim.uid).memory_mib for victim in victims)
        return *super().harm(victims)[:2], memory

    def with_gang_members(self, victims: Iterable[AllocatedPod]) -> list[AllocatedPod]:
        return list(victims)

    def objection(self, victims: Sequence[AllocatedPod]) -> Objection | None:
        objection = super().objection(victims)
        return objection if objection is Objection.NO_CAUSE else None
