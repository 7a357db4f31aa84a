"""Leaves it to the scheduler which of the pending placeholders a new node ends."""

from collections.abc import Sequence

from extender.autoscaling.planning.placeholders import Changes
from gpuslice.objects.node_rules import NodeConstraints, PodWithRules, node_requests_of
from gpuslice.scheduling.state.node_facts import NodeFacts

# The scheduler's back-off is at most 10 s.
_LANDING_SECONDS = 12


class Landings:
    """If we withdrew one while the scheduler bound another, a new one would have to be made.

    The wait asks for no further node, since an autoscaler too sees that the placeholder fits.
    """

    def __init__(self, facts: NodeFacts) -> None:
        self._facts = facts
        # By node, since when a placeholder has been expected on it.
        self._since: dict[str, float] = {}

    def defer(self, changes: Changes, present: Sequence[PodWithRules], now: float) -> Changes:
        """Spares a placeholder for each node that can take one, and leaves that node free."""
        pending = {pod.metadata.uid: pod for pod in present if not pod.spec.node_name}
        occupied = {pod.spec.node_name for pod in present}
        surplus = [pending[p.metadata.uid] for p in changes.withdrawn if p.metadata.uid in pending]
        created, spared, expected = [], set(), {}
        for manifest in changes.created:
            node = manifest["spec"].get("nodeName")
            if node in self._facts.limits and node not in occupied:
                # The watch of all pods may be ahead of that of the placeholders.
                has_one = not pending.keys().isdisjoint(self._facts.pods.on(node))
                if pod := next((p for p in surplus if has_one or self._fits(p, node)), None):
                    expected[node] = self._since.get(node, now)
                    if now < expected[node] + _LANDING_SECONDS:
                        surplus.remove(pod)
                        spared.add(pod.metadata.uid)
                        continue
            created.append(manifest)
        self._since = expected
        withdrawn = [pod for pod in changes.withdrawn if pod.metadata.uid not in spared]
        return Changes(withdrawn, created, changes.released)

    def _fits(self, pod: PodWithRules, node: str) -> bool:
        facts, free = self._facts, self._facts.free_on(node)
        ports = (port for other in facts.pods.on(node).values() for port in other.ports)
        return (
            all(amount <= free.get(name, 0) for name, amount in node_requests_of(pod).items())
            and NodeConstraints.of(pod).admit(node, facts.labels[node], facts.limits[node])
            and not any(own.clashes_with(port) for port in ports for own in pod.host_ports)
        )
