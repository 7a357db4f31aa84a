"""What gangs and guarantees mean for the choice of victims."""

import itertools
from collections import Counter
from collections.abc import Container, Iterable, Mapping

from gpuslice.allocations.disruption import AllocatedPod
from gpuslice.objects import names
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.pending import PendingPod
from gpuslice.teams.guarantees import Guarantee, Use
from gpuslice.teams.quota import CORES, MEMORY, Allowance, Limit


class VictimRules:
    """For one preemptor, as things stand now."""

    def __init__(
        self,
        placer: Placer,
        preemptor: PendingPod,
        evicting: Mapping[str, AllocatedPod],
        spared: Container[str],
        *,
        reclaims: bool = False,
    ) -> None:
        """reclaims: its victims are borrowers of any priority, and no others."""
        self._placer, self._evicting, self._spared = placer, evicting, spared
        self._reclaims = reclaims
        self._namespace = preemptor.account.namespace
        self._priority = -preemptor.position.negative_priority
        self._own_gang = placer.gangs.of_pod.get(preemptor.pod.metadata.uid)
        self._guarantees = dict(placer.ledger.guarantees)
        self._staying: dict[str, Use] = {}

    def with_their_gangs(self, victims: Iterable[AllocatedPod]) -> list[AllocatedPod]:
        """A gang goes whole, unless it has members to spare."""
        chosen, of_pod = {each.uid: each for each in victims}, self._placer.gangs.of_pod
        losses = Counter(gang for uid in chosen if (gang := of_pod.get(uid)) and uid in gang.bound)
        for gang, lost in losses.items():
            staying = {uid: pod for uid, pod in gang.bound.items() if uid not in self._evicting}
            if len(staying) - lost < (gang.size or 0):
                chosen |= staying
        return list(chosen.values())

    def allow(self, victims: list[AllocatedPod]) -> bool:
        """For a whole set of victims, with their gangs."""
        for victim in victims:
            gang = self._placer.gangs.of_pod.get(victim.uid)
            may_go = (
                self._is_guarded(victim) if self._reclaims else victim.priority < self._priority
            )
            if not may_go or victim.uid in self._spared or (gang and gang is self._own_gang):
                return False
        return self.keep_guarantees(victims)

    def keep_guarantees(self, victims: list[AllocatedPod]) -> bool:
        """Also against a higher priority, or the two namespaces would evict each other in turn."""
        charges: dict[str, list[Use]] = {}
        for victim in filter(self._is_guarded, victims):
            charges.setdefault(victim.namespace, []).append(self._charge(victim.uid))
        for namespace, own in charges.items():
            left, guarantee = self._staying_in(namespace).minus(*own), self._guarantees[namespace]
            if not all(guarantee.can_spare(left, each) for each in set(own)):
                return False
        return True

    def within_guarantee(self, allowance: Allowance) -> Allowance:
        """That allowance, with what is left of the guarantee as one more limit."""
        amounts = zip(
            (MEMORY, CORES),
            (names.GUARANTEED_GPUMEM, names.GUARANTEED_GPUCORES),
            self._guarantees.get(self._namespace, Guarantee(0, 0)),
            self.own_use(),
            strict=True,
        )
        limits = [
            (Limit("guarantee", key, "", amount, most, ()), most - used)
            for amount, key, most, used in amounts
            if most is not None
        ]
        return Allowance([*allowance.limits, *limits])

    def own_use(self) -> Use:
        """With the room that is kept for the namespace's pending pods."""
        return self._use_without(self._namespace, ())

    def _is_guarded(self, victim: AllocatedPod) -> bool:
        return victim.namespace != self._namespace and victim.namespace in self._guarantees

    def _staying_in(self, namespace: str) -> Use:
        """Only what runs, since the room that is kept for a pending pod may come to nothing."""
        if namespace not in self._staying:
            placer = self._placer
            unbound = itertools.chain(
                placer.grants, placer.holds, placer.writes, placer.reservations
            )
            self._staying[namespace] = self._use_without(namespace, unbound)
        return self._staying[namespace]

    def _use_without(self, namespace: str, uids: Iterable[str]) -> Use:
        ledger = self._placer.ledger
        gone = map(
            ledger.assignment, {*uids, *self._placer.allocated_pods.leaving, *self._evicting}
        )
        own = (
            each for each in gone if each and each.account and each.account.namespace == namespace
        )
        return ledger.use_of(namespace).minus(*(Use.of(each.loads.values()) for each in own))

    def _charge(self, uid: str) -> Use:
        assignment = self._placer.ledger.assignment(uid)
        return Use.of(assignment.loads.values()) if assignment else Use()
