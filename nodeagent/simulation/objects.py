"""The Node object of a simulated node."""

from typing import Any

from gpuslice.gpus.inventory import Inventory
from gpuslice.objects import names
from gpuslice.objects.node_rules import HOSTNAME
from gpuslice.simulation.fleet import NodeGroup
from nodeagent.core.offer import gpu_counts
from nodeagent.core.slices import shortened


def kubelet_labels(name: str) -> dict[str, str]:
    return {HOSTNAME: shortened(name, 63), "kubernetes.io/os": "linux"}


def status_of(group: NodeGroup, inventory: Inventory, *, is_in_pool: bool) -> dict[str, Any]:
    counts = {names.SLOT: inventory.slots, **(gpu_counts(inventory) if is_in_pool else {})}
    capacity = {"cpu": group.cpu, "memory": group.memory, "pods": str(group.pods)}
    capacity |= {resource: str(count) for resource, count in counts.items() if count}
    return {
        "capacity": capacity,
        "allocatable": capacity,
        "conditions": [{"type": "Ready", "status": "True", "reason": "Simulated"}],
        "nodeInfo": {"kubeletVersion": "simulated"},
    }
