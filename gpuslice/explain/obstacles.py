"""What keeps a pod off a node, other than its GPUs. kube-scheduler judges these."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpuslice.objects import names
from gpuslice.objects.node import CORDON, Taint
from gpuslice.objects.node_rules import required_nodes
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import CPU, MEMORY, PODS, Quantities
from gpuslice.objects.units import MIB
from gpuslice.scheduling.placement.node_check import NodeCheck, PodRule
from gpuslice.scheduling.state.node_facts import NodeFacts
from gpuslice.scheduling.transaction import Snapshot


class Obstacle(NamedTuple):
    kind: str
    text: str
    # What would take it out of the way.
    remedy: str


_OF_RULES = {
    PodRule.PORTS: Obstacle("ports", "a host port that is in use", "choose another host port"),
    PodRule.ANTI_AFFINITY: Obstacle(
        "podAffinity", "required anti-affinity between pods", "loosen that anti-affinity"
    ),
    PodRule.AFFINITY: Obstacle(
        "podAffinity", "the required affinity to other pods", "loosen that affinity"
    ),
    PodRule.SPREAD: Obstacle("spread", "a spread constraint", "loosen that spread constraint"),
    PodRule.DOMAIN: Obstacle(
        "domain", "the domain that its gang requires", f"remove {names.GANG_WITHIN}"
    ),
}


def lasting_obstacles(pod: Pod, node: str, facts: NodeFacts) -> Iterator[Obstacle]:
    """Yields those that stay when the node's pods end."""
    labels = facts.labels[node]
    for key, value in pod.spec.node_selector.items():
        if labels.get(key) != value:
            remedy = f"remove {key} from the nodeSelector"
            yield Obstacle("selector", f"the nodeSelector {key}={value}", remedy)
    if (required := required_nodes(pod)) and not required.selects(node, labels):
        yield Obstacle("affinity", "the required node affinity", "widen the required node affinity")
    volumes = facts.volumes.selectors_for(pod.metadata.namespace, pod.volume_claims)
    if not all(selector.selects(node, labels) for selector in volumes):
        yield Obstacle("volume", "the place of its volume", f"use a volume that {node} can mount")
    for taint in facts.limits[node].untolerated(pod.spec.tolerations):
        yield _of_taint(taint, node)


def passing_obstacles(
    requests: Quantities, node: str, cluster: Snapshot, check: NodeCheck
) -> Iterator[Obstacle]:
    """Yields those that other pods cause, and the resources that the node does not have."""
    if rule := check.broken_rule(node):
        yield _OF_RULES[rule]
    allocatable = cluster.facts.limits[node].allocatable
    others = [*cluster.bound.on(node).values(), *cluster.coming.on(node).values()]
    for name, amount in requests.items() if allocatable else ():
        has = allocatable.get(name, 0)
        if amount > (free := has - sum(other.requests.get(name, 0) for other in others)):
            yield _of_resource(name, max(free, 0), has, node)


def remedy_for(obstacles: Iterable[Obstacle]) -> str:
    return ", and ".join(dict.fromkeys(obstacle.remedy for obstacle in obstacles))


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
