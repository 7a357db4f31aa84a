"""What keeps a pod off a node, other than its GPUs. kube-scheduler judges these."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.objects import names
from gpuslice.objects.node import CORDON, Taint
from gpuslice.objects.node_rules import required_nodes
from gpuslice.objects.pod import Container, Pod
from gpuslice.objects.resources import CPU, MEMORY, PODS, Quantities
from gpuslice.objects.units import MIB
from gpuslice.scheduling.placement.node_check import NodeCheck, PodRule
from gpuslice.scheduling.state.node_facts import NodeFacts
from gpuslice.scheduling.transaction import Snapshot

Edit = Callable[[Pod], Pod]
# The kinds that go when other pods end.
PASSING = frozenset(("ports", "podAffinity", "spread", "pods", "slots", "resource", CPU, MEMORY))


class Obstacle(NamedTuple):
    kind: str
    text: str
    # What would take it out of the way.
    remedy: str
    # Gives a pod that the scheduler would judge as it would once that is done.
    edit: Edit | None = None
    # For a lack of some resource, that resource and how much of it is free.
    resource: str = ""
    free: int = 0


def _with(**fields: object) -> Edit:
    return lambda pod: replace(pod, spec=replace(pod.spec, **fields))


def _without(field: str, key: str) -> Edit:
    def edit(pod: Pod) -> Pod:
        others = {name: value for name, value in getattr(pod.spec, field).items() if name != key}
        return _with(**{field: others})(pod)

    return edit


def _in_each_container(change: Callable[[Container], Container]) -> Edit:
    def edit(pod: Pod) -> Pod:
        apps, inits = [*map(change, pod.spec.containers)], [*map(change, pod.spec.init_containers)]
        return _with(containers=apps, init_containers=inits)(pod)

    return edit


def _requesting(name: str, amount: str) -> Edit:
    def edit(pod: Pod) -> Pod:
        def change(container: Container) -> Container:
            own = amount if container is pod.spec.containers[0] else "0"
            requests = container.resources.requests | {name: own}
            return replace(container, resources=replace(container.resources, requests=requests))

        return _with(resources=None)(_in_each_container(change)(pod))

    return edit


_OF_RULES = {
    PodRule.PORTS: Obstacle(
        "ports",
        "a host port that is in use",
        "choose another host port",
        _in_each_container(lambda container: replace(container, ports=())),
    ),
    PodRule.ANTI_AFFINITY: Obstacle(
        "podAffinity",
        "required anti-affinity between pods",
        "loosen that anti-affinity",
        _without("affinity", "podAntiAffinity"),
    ),
    PodRule.AFFINITY: Obstacle(
        "podAffinity",
        "the required affinity to other pods",
        "loosen that affinity",
        _without("affinity", "podAffinity"),
    ),
    PodRule.SPREAD: Obstacle(
        "spread",
        "a spread constraint",
        "loosen that spread constraint",
        _with(topology_spread_constraints=[]),
    ),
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
            yield Obstacle(
                "selector",
                f"the nodeSelector {key}={value}",
                remedy,
                _without("node_selector", key),
            )
    if (required := required_nodes(pod)) and not required.selects(node, labels):
        yield Obstacle(
            "affinity",
            "the required node affinity",
            "widen the required node affinity",
            _without("affinity", "nodeAffinity"),
        )
    volumes = facts.volumes.selectors_for(pod.metadata.namespace, pod.volume_claims)
    if not all(selector.selects(node, labels) for selector in volumes):
        yield Obstacle(
            "volume",
            "the place of its volume",
            f"use a volume that {node} can mount",
            _with(volumes=()),
        )
    for taint in facts.limits[node].untolerated(pod.spec.tolerations):
        yield _of_taint(taint, node)


def passing_obstacles(
    requests: Quantities, node: str, cluster: Snapshot, check: NodeCheck
) -> Iterator[Obstacle]:
    """Yields those that other pods cause, and the resources that the node does not have."""
    yield from map(_OF_RULES.__getitem__, check.broken_rules(node))
    allocatable = cluster.facts.limits[node].allocatable
    others = [*cluster.bound.on(node).values(), *cluster.coming.on(node).values()]
    for name, amount in requests.items() if allocatable else ():
        has = allocatable.get(name, 0)
        if amount > (free := has - sum(other.requests.get(name, 0) for other in others)):
            yield of_resource(name, max(free, 0), has, node)


def remedy_for(obstacles: Iterable[Obstacle]) -> str:
    return ", and ".join(dict.fromkeys(obstacle.remedy for obstacle in obstacles))


def of_resource(name: str, free: int, allocatable: int, node: str) -> Obstacle:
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
    return Obstacle(
        kind,
        f"the {name} request",
        f"request at most {amount} of {name}",
        _requesting(name, amount),
        name,
        free,
    )


def _of_taint(taint: Taint, node: str) -> Obstacle:
    def edit(pod: Pod) -> Pod:
        toleration = {"key": taint.key, "operator": "Exists"}
        return _with(tolerations=[*pod.spec.tolerations, toleration])(pod)

    if taint.key == CORDON.key:
        return Obstacle("taint", "a cordon of the node", f"kubectl uncordon {node}", edit)
    remedy = f"add the toleration {{key: {taint.key}, operator: Exists}}"
    if taint.key.startswith("node.kubernetes.io/"):
        remedy = f"mend the node {node}"
    return Obstacle("taint", f"the taint {taint}", remedy, edit)
