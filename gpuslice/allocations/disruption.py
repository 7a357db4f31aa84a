"""Which pods their PodDisruptionBudgets allow to be evicted."""

import copy
import sys
from collections import Counter
from collections.abc import Container, Iterable, Mapping

import msgspec

from gpuslice.allocations.moves import lasting_obstacle, stated_movable
from gpuslice.objects.pod import Fields, Object, Pod
from gpuslice.objects.selectors import LabelSelector


class AllocatedPod(msgspec.Struct, frozen=True, gc=False):
    uid: str
    namespace: str
    name: str
    priority: int
    created: str
    labels: Mapping[str, str]
    grace_seconds: int
    has_started: bool
    is_leaving: bool
    # The uid of its controller.
    controller: str = ""
    # None: its namespace decides.
    is_movable: bool | None = False
    is_ready: bool = True
    # When its grace period ends, once it is terminating.
    deadline: str = ""
    # When the kubelet took it up.
    started: str = ""
    is_spare: bool = False


def allocated_pod_of(pod: Pod, *, is_spare: bool = False) -> AllocatedPod:
    about, controller = pod.metadata, pod.metadata.controller
    could_move = controller and not is_spare and not lasting_obstacle(pod)
    return AllocatedPod(
        uid=about.uid,
        namespace=about.namespace,
        name=about.name,
        priority=pod.spec.priority,
        created=about.creation_timestamp or "",
        labels=about.shared_labels,
        grace_seconds=pod.spec.termination_grace_period_seconds,
        has_started=pod.status.phase not in ("", "Pending"),
        is_leaving=bool(about.deletion_timestamp),
        controller=sys.intern(controller.uid) if controller else "",
        is_movable=stated_movable(about) if could_move else False,
        is_ready=pod.is_ready,
        started=pod.status.start_time or "",
        deadline=about.deletion_timestamp or "",
        is_spare=is_spare,
    )


class _BudgetSpec(Fields):
    selector: LabelSelector | None = None
    unhealthy_pod_eviction_policy: str = ""


class _BudgetStatus(Fields):
    disruptions_allowed: int = 0
    current_healthy: int = 0
    desired_healthy: int = 0


class Budget(Object):
    """A PodDisruptionBudget."""

    spec: _BudgetSpec = msgspec.field(default_factory=_BudgetSpec)
    status: _BudgetStatus = msgspec.field(default_factory=_BudgetStatus)

    @property
    def guards_unready_pods(self) -> bool:
        is_met = self.status.current_healthy >= self.status.desired_healthy > 0
        return not is_met and self.spec.unhealthy_pod_eviction_policy != "AlwaysAllow"


class Budgets:
    def __init__(self, budgets: Iterable[Budget] = ()) -> None:
        self._selectors: dict[str, list[tuple[str, LabelSelector]]] = {}
        self._left = Counter[str]()
        self._guarding_unready: set[str] = set()
        self._unmet: set[str] = set()
        self._covering: dict[str, list[str]] = {}
        for budget in budgets:
            if selector := budget.spec.selector:
                uid, namespace = budget.metadata.uid, budget.metadata.namespace
                self._selectors.setdefault(namespace, []).append((uid, selector))
                self._left[uid] = budget.status.disruptions_allowed
                if budget.guards_unready_pods:
                    self._guarding_unready.add(uid)
                if budget.status.current_healthy < budget.status.desired_healthy:
                    self._unmet.add(uid)

    def copy(self) -> "Budgets":
        other = copy.copy(self)
        other._left = self._left.copy()
        return other

    def allow(self, victims: Iterable[AllocatedPod], members: Container[str] = ()) -> bool:
        """Takes the uids of those that are in a gang.

        No budget covers a pod until it starts. But a member may start once another has gone.
        """
        if not self._left:
            return True
        needed = Counter[str]()
        for victim in victims:
            if not (victim.has_started or victim.uid in members):
                continue
            own = self._of(victim)
            # The Eviction API refuses a pod that has two budgets.
            if len(own) > 1 or not (victim.has_started or self._unmet.isdisjoint(own)):
                return False
            needed.update(self._charged_for(victim))
        return all(count <= self._left[budget] for budget, count in needed.items())

    def spend(self, victim: AllocatedPod) -> None:
        self._left.subtract(self._charged_for(victim))

    def _charged_for(self, pod: AllocatedPod) -> list[str]:
        own = self._of(pod) if pod.has_started else ()
        return [uid for uid in own if pod.is_ready or uid in self._guarding_unready]

    def _of(self, pod: AllocatedPod) -> list[str]:
        if pod.uid not in self._covering:
            selectors = self._selectors.get(pod.namespace, ())
            covering = [uid for uid, selector in selectors if selector.selects(pod.labels)]
            self._covering[pod.uid] = covering
        return self._covering[pod.uid]
