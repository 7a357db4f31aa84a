"""What limits evictions, whatever their cause."""

import math

from gpuslice.allocations.disruption import AllocatedPod, Budget, Budgets

# After a refused eviction.
SPARED_SECONDS = 30


class EvictionBudget:
    def __init__(self) -> None:
        # By uid, the PodDisruptionBudgets.
        self.budgets: dict[str, Budget] = {}
        # By uid, the pods that are chosen or have just been evicted. No budget shows that yet.
        self.victims: dict[str, AllocatedPod] = {}
        # By uid, until when a pod is neither evicted nor waited for.
        self.spared: dict[str, float] = {}
        # By namespace, the Unix time since which budgets may have kept it from reclaiming.
        self.blocked_since: dict[str, float] = {}

    def left(self) -> Budgets:
        budgets = Budgets(self.budgets.values())
        for victim in self.victims.values() if self.budgets else ():
            budgets.spend(victim)
        return budgets

    def give_up_on(self, uid: str) -> None:
        """The pod is terminating and does not end, so its room is not counted on again."""
        self.spared[uid] = math.inf
