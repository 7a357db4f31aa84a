"""What kube-scheduler weighs besides GPUs, as far as the extender must know it."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gpuslice.objects.affinity_terms import AffinityTerms
from gpuslice.objects.node import Node, NodeLimits, Taint
from gpuslice.objects.node_rules import required_terms
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import PODS, Quantities, total_of
from gpuslice.objects.volumes import Volumes
from gpuslice.scheduling.state.domains import NodeDomains
from gpuslice.scheduling.state.presences import Presence, Presences

# The scheduler's watches and ours are taken to be no further apart than this.
SKEW_SECONDS = 1


class _Known(NamedTuple):
    # A hash of all that the scheduler's filters read.
    content: int
    changed_at: float
    barring: frozenset[Taint]
    is_avoided: bool
    most_pods: int


class NodeFacts:
    def __init__(self, topology: Sequence[str], tell_domain: Callable[[str, int], None]) -> None:
        self._nodes: dict[str, _Known] = {}
        # When each was last given a taint or a cordon that it still has.
        self._barred_at: dict[str, float] = {}
        self.limits: dict[str, NodeLimits] = {}
        self.labels: dict[str, dict[str, str]] = {}
        self.created: dict[str, str] = {}
        self.namespaces: dict[str, dict[str, str]] = {}
        self.pods = Presences(self.labels, self.namespaces)
        self.domains = NodeDomains(self.labels, topology, tell_domain)
        self.volumes = Volumes()
        self._scoring = AffinityTerms()
        self._repelling = AffinityTerms()

    def put_node(self, node: Node, now: float) -> None:
        name, spec, allocatable = node.metadata.name, node.spec, node.status.allocatable
        taints = [*spec.taints, Taint(effect="NoSchedule")] if spec.unschedulable else spec.taints
        content = hash((*node.metadata.labels.items(), *taints, *allocatable.items()))
        if (before := self._nodes.get(name)) and before.content == content:
            return
        barring = frozenset(each for each in taints if each.effect != "PreferNoSchedule")
        if before and barring - before.barring:
            self._barred_at[name] = now
        elif not barring:
            self._barred_at.pop(name, None)
        self.limits[name] = node.limits()
        # Thousands of nodes have nearly the same.
        self.labels[name] = {sys.intern(k): sys.intern(v) for k, v in node.metadata.labels.items()}
        self.domains.note_change(name)
        self.created[name] = node.metadata.creation_timestamp or ""
        most_pods = self.limits[name].allocatable.get(PODS, 0)
        self._nodes[name] = _Known(content, now, barring, len(barring) < len(taints), most_pods)

    def remove_node(self, name: str) -> None:
        self._nodes.pop(name, None)
        self.limits.pop(name, None)
        self.labels.pop(name, None)
        self.domains.note_change(name)
        self.created.pop(name, None)
        self._barred_at.pop(name, None)

    def put_pod(self, pod: Pod) -> None:
        """Takes a pod that is bound."""
        if pod.spec.affinity and pod.metadata.uid not in self.pods.by_uid:
            self._scoring.put(pod, _scoring_terms(pod))
            self._repelling.put(pod, required_terms(pod, "podAntiAffinity"))
        self.pods.put(pod.metadata.uid, Presence.of(pod, pod.spec.node_name))

    def remove_pod(self, uid: str) -> None:
        if uid in self.pods.by_uid:
            self.pods.remove(uid)
            self._scoring.remove(uid)
            self._repelling.remove(uid)

    def keep_only_pods(self, uids: set[str]) -> None:
        for uid in self.pods.by_uid.keys() - uids:
            self.remove_pod(uid)

    def free_on(self, node: str) -> Quantities:
        requested = total_of(pod.requests for pod in self.pods.on(node).values())
        allocatable = self.limits[node].allocatable.items()
        return {name: amount - requested.get(name, 0) for name, amount in allocatable}

    def is_repelled(self, pod: Pod) -> bool:
        """Tells whether the anti-affinity of a bound pod may keep it off some node."""
        return self._repelling.may_select(pod)

    def could_outvote(self, pod: Pod, node: str) -> bool:
        """Tells whether the scheduler might prefer another node, for a pod with no preference."""
        known = self._nodes.get(node)
        return not known or known.is_avoided or self._scoring.may_select(pod)

    def tainted_or_cordoned_since(self, offered_at: float) -> dict[str, float]:
        """Returns the last good time of each node that was tainted or cordoned after an offer."""
        times = ((node, at - SKEW_SECONDS) for node, at in self._barred_at.items())
        return {node: at for node, at in times if offered_at < at}

    def still_suits(self, pod: Pod, node: str, offered_at: float, arriving: int) -> bool:
        """Tells whether the scheduler would offer the node again, CPU and RAM apart.

        For a pod that has no rule about other pods. arriving: pods that may be on their way there.
        """
        known = self._nodes.get(node) or _Known(0, math.inf, frozenset(), False, 0)
        return (
            known.changed_at + SKEW_SECONDS < offered_at
            and len(self.pods.on(node)) + arriving <= known.most_pods
            and not self.is_repelled(pod)
        )


def _scoring_terms(pod: Pod) -> Iterator[dict[str, Any]]:
    yield from required_terms(pod, "podAffinity")
    for kind, affinity in pod.spec.affinity.items():
        if kind != "nodeAffinity":
            for weighted in affinity.preferred_during_scheduling_ignored_during_execution:
                yield weighted.get("podAffinityTerm", {})
