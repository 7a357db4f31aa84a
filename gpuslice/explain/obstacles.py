"""What keeps a pod off a node, other than its GPUs. kube-scheduler judges these."""

from collections.abc import Iterator
from typing import NamedTuple

from gpuslice.allocations.overview import NodeView
from gpuslice.objects import names
from gpuslice.objects.footprint import footprint_of
from gpuslice.objects.node import CORDON, Node, NodeLimits, Taint
from gpuslice.objects.node_rules import node_requests_of, required_nodes
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.resources import CPU, MEMORY, PODS, Quantities
from gpuslice.objects.units import MIB

_MOST_PODS = 1 << 30


class Obstacle(NamedTuple):
    kind: str
    text: str
    # What would take it out of the way.
    remedy: str


class NodeRules:
    def __init__(self, pod: PodDetails, slots: int = 0) -> None:
        """slots: how many admission gives it, for a pod that has not been through that."""
        self._spec = pod.spec
        self.footprint = footprint_of(pod)
        self.requests: Quantities = {
            **({names.SLOT: slots} if slots else {}),
            **node_requests_of(pod),
        }
        self._required = required_nodes(pod)

    def obstacles(self, node: Node, view: NodeView) -> Iterator[Obstacle]:
        yield from self.lasting_obstacles(node)
        limits = node.limits()
        for name, free in self._free(limits, view).items():
            if self.requests[name] > free:
                yield _of_resource(name, free, limits.allocatable.get(name, 0), view.name)

    def room_on(self, node: Node, view: NodeView) -> int:
        """For how many such pods."""
        if any(self.lasting_obstacles(node)):
            return 0
        free = self._free(node.limits(), view)
        return min((free[name] // self.requests[name] for name in free), default=_MOST_PODS)

    def lasting_obstacles(self, node: Node) -> Iterator[Obstacle]:
        """Those that stay when the node's pods end."""
        for key, value in self._spec.node_selector.items():
            if node.metadata.labels.get(key) != value:
                yield Obstacle(
                    "selector",
                    f"the nodeSelector {key}={value}",
                    f"remove {key} from the nodeSelector",
                )
        if self._required and not self._required.selects(node.metadata.name, node.metadata.labels):
            yield Obstacle(
                "affinity", "the required node affinity", "widen the required node affinity"
            )
        for taint in node.limits().untolerated(self._spec.tolerations):
            yield _of_taint(taint, node.metadata.name)

    def _free(self, limits: NodeLimits, view: NodeView) -> dict[str, int]:
        """Of each resource that the pod requests, as far as that is known."""
        free = {name: limits.allocatable.get(name, 0) for name in self.requests}
        if view.requested is not None:
            return {name: max(free[name] - view.requested.get(name, 0), 0) for name in free}
        # The extender has not seen the Node yet.
        known = free if limits.allocatable else {}
        for name, left, unit in ((CPU, view.free_cpu_milli, 1), (MEMORY, view.free_ram_mib, MIB)):
            if left is not None and name in self.requests:
                known[name] = max(left, 0) * unit
        return known


def _of_resource(name: str, free: int, allocatable: int, node: str) -> Obstacle:
    if name == PODS:
        remedy = f"end a pod on {node}, or raise its kubelet's maxPods"
        return Obstacle("pods", f"the limit of {allocatable} pods", remedy)
    if name == names.SLOT and not allocatable:
        remedy = f"mend the agent on {node}; gpuslice doctor says how"
        return Obstacle("slots", f"the lack of allocatable {name}", remedy)
    if name == names.SLOT:
        return Obstacle("slots", f"the lack of free {name}", f"end a GPU pod on {node}")
    is_bytes = name in (MEMORY, "ephemeral-storage") or name.startswith("hugepages-")
    amount = f"{free}m" if name == CPU else f"{free // MIB}Mi" if is_bytes else str(free)
    kind = name if name in (CPU, MEMORY) else "resource"
    return Obstacle(kind, f"the {name} request", f"request at most {amount} of {name}")


def _of_taint(taint: Taint, node: str) -> Obstacle:
    if taint.key == CORDON.key:
        return Obstacle("taint", "a cordon of the node", f"kubectl uncordon {node}")
    if taint.key.startswith("node.kubernetes.io/"):
        return Obstacle("taint", f"the taint {taint}", f"mend the node {node}")
    return Obstacle(
        "taint",
        f"the taint {taint}",
        f"add the toleration {{key: {taint.key}, operator: Exists}}",
    )
