"""Whom a team may evict for its guarantee, and for its fair share."""

import functools
from collections.abc import Iterator, Mapping, Sequence, Set

from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.gpus.request import Request
from gpuslice.objects.units import ALL_CORES
from gpuslice.scheduling.plan import Cause, Plan, Workload
from gpuslice.scheduling.state.pending import unix_time_of
from gpuslice.scheduling.transaction import Snapshot
from gpuslice.scheduling.victim_rules import Objection, RuleMaker, VictimRule
from gpuslice.teams.accounts import Account, GpuType, Use
from gpuslice.teams.entitlements import GUARANTEE_KEYS
from gpuslice.teams.fair_shares import FairShares
from gpuslice.teams.guarantees import Guarantee
from gpuslice.teams.quota import Allowance, Limit

# More than any priority.
_LAST_RESORT = 1 << 33


class TeamRule(VictimRule):
    takes_crowded_nodes = True

    def allowance(self, account: Account) -> Allowance:
        """A department's limits are left out, since evicting its other teams' pods makes room."""
        return Allowance([pair for pair in super().allowance(account).limits if not pair[0].holder])

    def weight(self, pod: AllocatedPod) -> int:
        """A team that would fall below its own share gives last, or it would evict in its turn."""
        share = pod.namespace in self._tree.weighted and self._shares.of_pods.get(pod.namespace)
        stays_above = not share or share.has - self._part_of(pod) >= share.fair
        return pod.priority if stays_above else pod.priority + _LAST_RESORT

    @property
    def _shares(self) -> FairShares:
        return self._cluster.fair_shares[0]

    def _part_of(self, pod: AllocatedPod) -> float:
        return self._shares.part(self._cluster.ledger.use_by(pod.uid))

    def _taken_by(self, plan: Plan, model: str = "") -> Use:
        charges = (self._cluster.ledger.charges_of(room) for _, room, _ in plan.placements)
        return Use.charged((charge for own in charges for charge in own), model)


class GuaranteeRule(TeamRule):
    """Borrowers of any priority go, for a workload that stays within one of its guarantees."""

    cause = Cause.RECLAIM

    def __init__(self, holder: str, model: str, cluster: Snapshot, workload: Workload) -> None:
        super().__init__(cluster, workload)
        self._holder, self._model = holder, model

    def applies(self) -> bool:
        requests = (member.request for member in self._workload.smallest if member.request)
        request = next(requests, None)
        is_covered = request and self._could_cover(self._holder, self._model, request)
        return super().applies() and bool(is_covered)

    def may_go(self, pod: AllocatedPod) -> bool:
        tree = self._tree
        return pod.namespace in tree.lenders and self._holder not in tree.line_of(pod.namespace)

    def allowance(self, account: Account) -> Allowance:
        """What is left of the guarantee is one more limit."""
        guarantee = self._tree.of(self._holder).guarantees[self._model]
        use = self._use_without(self._holder, self._model)
        limits = [
            (Limit("guarantee", GUARANTEE_KEYS[amount], "", amount, most, ()), most - use[amount])
            for amount, most in enumerate(guarantee)
            if most is not None
        ]
        return Allowance([*super().allowance(account).limits, *limits])

    def closed_gpus(self, node: str) -> Set[str]:
        gpus = self._cluster.ledger.states()[node].gpus if self._model else ()
        others = {
            gpu.id for gpu in gpus if not GpuType(gpu.vendor, gpu.model).is_model(self._model)
        }
        return super().closed_gpus(node) | others

    def accepts(self, plan: Plan) -> bool:
        return self._covers(self._holder, self._model, self._taken_by(plan, self._model))

    def overridden_reservations(self) -> list[str]:
        return [
            pod.pod.metadata.uid
            for pod in self._cluster.reservers
            if self._holder not in self._tree.line_of(pod.account.namespace)
            and not any(
                self._could_cover(holder, model, pod.request)
                for holder, model in self._tree.guarantees_over(pod.account.namespace)
                if holder not in self._own_line
            )
        ]

    def _could_cover(self, holder: str, model: str, request: Request) -> bool:
        """Judges by the least that the request could take."""
        container = request.containers[0]
        memory = max(container.memory.mib, 1) * container.gpus
        # With no cores stated, it takes all of them if it takes all of the memory.
        choices = (0, ALL_CORES) if container.cores is None else (container.cores,)
        return any(self._covers(holder, model, Use(memory, cores)) for cores in choices)

    def _covers(self, holder: str, model: str, more: Use) -> bool:
        guarantee = self._tree.of(holder).guarantees.get(model)
        return guarantee is not None and guarantee.covers(self._use_without(holder, model), more)


class FirmGuaranteeRule(GuaranteeRule):
    """A gang or a pod goes even if only a part of it is borrowed.

    And a guarantee on one model goes before a guarantee that any other model can fulfil.
    """

    def _guarantees_of(self, pod: AllocatedPod) -> list[tuple[str, str]]:
        return [(h, model) for h, model in super()._guarantees_of(pod) if model or not self._model]

    def _can_spare(self, guarantee: Guarantee, left: Use, lost: Mapping[str, Use]) -> bool:
        if super()._can_spare(guarantee, left, lost):
            return True
        units: dict[object, Use] = {}
        for uid, share in lost.items():
            # If not all guarantees can be kept, one pod's eviction only changes whose is broken.
            if (gang := self._cluster.gang_of.get(uid)) or not self._teams.is_overpromised:
                units[gang or uid] = share.plus(units.get(gang or uid, Use()))
        return any(guarantee.is_exceeded_by(left, share) for share in units.values())


class OverdueGuaranteeRule(FirmGuaranteeRule):
    """The borrowers' disruption budgets have delayed the reclaim for long enough."""

    overrides_budgets = True


def guarantee_rules(
    cluster: Snapshot, workload: Workload, *kinds: type[GuaranteeRule]
) -> Iterator[RuleMaker]:
    """Yields each kind of rule for each of the guarantees that could cover the workload."""
    cluster = cluster.without(workload)
    for kind in kinds:
        for holder, model in cluster.ledger.teams.tree.guarantees_over(workload.namespace):
            if kind(holder, model, cluster, workload).applies():
                yield functools.partial(kind, holder, model)


class FairShareRule(TeamRule):
    """Borrowers of a team above its fair share go, for a team below its own.

    A more important pod stays, since its replacement would only preempt for the room again.
    """

    cause = Cause.FAIR_SHARE

    def __init__(self, cluster: Snapshot, workload: Workload) -> None:
        super().__init__(cluster, workload)
        _, discounted = cluster.fair_shares
        self._earlier = [pod for uid, pod in cluster.leaving.items() if uid not in discounted]
        self._size = self._shares.part(workload.demand.on_gpus_of(self._shares.gpu_mib))
        self._gives: dict[str, bool] = {}

    def applies(self) -> bool:
        return (
            super().applies()
            and self._workload.namespace in self._tree.weighted
            and any(map(self._could_give, self._shares.above))
        )

    def may_go(self, pod: AllocatedPod) -> bool:
        if pod.priority > self._workload.priority or not self._could_give(pod.namespace):
            return False
        cluster = self._cluster
        age = cluster.unix_time - unix_time_of(pod.started) - 1 if pod.started else 0
        return pod.uid not in cluster.unbound and max(age, 0) >= cluster.rules.min_run_seconds

    def objection(self, victims: Sequence[AllocatedPod]) -> Objection | None:
        is_fair = not victims or self._evens_out(self._size, victims)
        return super().objection(victims) if is_fair else Objection.NO_CAUSE

    def accepts(self, plan: Plan) -> bool:
        return self._evens_out(self._shares.part(self._taken_by(plan)), plan.victims)

    def _could_give(self, namespace: str) -> bool:
        if namespace not in self._gives:
            self._gives[namespace] = namespace in self._tree.weighted and self._shares.evens_out(
                self._workload.namespace, self._size, {namespace: 0}
            )
        return self._gives[namespace]

    def _evens_out(self, taken: float, victims: Sequence[AllocatedPod]) -> bool:
        lost: dict[str, float] = {}
        for pod in (*self._earlier, *victims):
            lost[pod.namespace] = lost.get(pod.namespace, 0) + self._part_of(pod)
        return self._shares.evens_out(self._workload.namespace, taken, lost)
