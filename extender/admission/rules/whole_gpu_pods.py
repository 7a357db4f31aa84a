"""Decides who serves a pod that has nothing but nvidia.com/gpu or amd.com/gpu."""

from collections.abc import Container

from gpuslice.gpus.inventory import Inventory
from gpuslice.objects import names
from gpuslice.objects.node import NodeLimits
from gpuslice.objects.node_rules import NodeConstraints
from gpuslice.objects.pod_details import PodDetails
from gpuslice.scheduling.state.cluster_state import ClusterState

_UNTAINTED = NodeLimits((), {})


def is_left_without_a_plugin(
    pod: PodDetails, cluster: ClusterState, served_by_claims: Container[str]
) -> bool:
    """Tells whether the pod would wait for ever unless gpuslice takes it.

    served_by_claims: the resources that a DeviceClass stands for.
    """
    counts = [
        resource
        for resource in names.COUNT_LIMITS
        if any(resource in each.resources.limits for each in pod.all_containers)
    ]
    # A vendor's operator tests its plugin with a pod that names its node.
    if not counts or pod.spec.node_name or any(each in served_by_claims for each in counts):
        return False
    rules, labels = NodeConstraints.of(pod), cluster.facts.labels
    with_plugin = {
        node: limits
        for node, limits in cluster.facts.limits.items()
        if all(map(limits.allocatable.get, counts))
    }
    if any(rules.admit(node, labels[node], limits) for node, limits in with_plugin.items()):
        return False
    inventories = cluster.ledger.inventories.items()
    ours = [node for node, own in inventories if isinstance(own, Inventory) and own.slots]
    if not ours:
        return not with_plugin
    # A pod that selects none of our nodes may be meant for a vendor's pool that is empty now.
    return any(rules.admit(node, labels.get(node, {}), _UNTAINTED) for node in ours)
