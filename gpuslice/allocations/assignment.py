"""What a pod holds of its node, as its own record tells."""

from collections.abc import Sequence
from typing import assert_never

import msgspec

from gpuslice.allocations.records import OwnAllocation, Unreadable, record_of
from gpuslice.gpus.allocation import IDLE, Load, pod_loads
from gpuslice.gpus.inventory import Gpu, GPUNode, Inventory, UnreadableInventory
from gpuslice.hami.allocation import HamiAllocation
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import NOTHING, Footprint, footprint_of
from gpuslice.objects.vendors import VENDORS
from gpuslice.requests import reasons
from gpuslice.teams.accounts import (
    Account,
    Charges,
    account_of,
    plugin_charges,
)


class Assignment(msgspec.Struct, frozen=True, gc=False):
    """What one pod has on one node."""

    node: str
    loads: dict[str, Load]
    # Set if the pod's record cannot be read. It might hold anything, so it blocks the node.
    fault: str = ""
    footprint: Footprint = NOTHING
    account: Account | None = None
    # Kept for a preemptor. Its victims may still hold the same room.
    is_reserved: bool = False
    # HAMi names AMD GPUs by ids that we do not have.
    has_foreign_ids: bool = False
    from_plugin: Charges = ()
    # Set if HAMi placed the pod. Only loads_by_gpu then gives the node's own ids and amounts.
    from_hami: HamiAllocation | None = None


def assignment_of(pod: Pod) -> Assignment | None:
    """What a bound pod's own record says that it holds."""
    node, footprint = pod.spec.node_name, footprint_of(pod)
    match record := record_of(pod):
        case OwnAllocation():
            return Assignment(
                node, pod_loads(record.allocation, pod), "", footprint, account_of(pod)
            )
        case None:
            if charges := plugin_charges(pod):
                return Assignment(node, {}, "", footprint, account_of(pod), from_plugin=charges)
            return Assignment(node, {}, "", footprint) if any(footprint) else None
        case HamiAllocation():
            from_hami = record
        case Unreadable():
            if not record.estimate:
                return Assignment(
                    node, {}, reasons.unreadable_allocation(pod.metadata.uid, record.cause)
                )
            from_hami = record.estimate
        case _:
            assert_never(record)
    loads = pod_loads(from_hami.allocation, pod)
    foreign = any(VENDORS[vendor].has_foreign_ids for vendor in from_hami.vendors.values())
    return Assignment(
        node, loads, "", footprint, account_of(pod), has_foreign_ids=foreign, from_hami=from_hami
    )


def loads_by_gpu(assignment: Assignment, cards: Sequence[Gpu]) -> dict[str, Load]:
    """A share on an AMD GPU that we cannot name might be on any, so it counts on all."""
    if assignment.from_hami:
        return assignment.from_hami.loads_on(assignment.loads, cards)
    if not assignment.has_foreign_ids:
        return assignment.loads
    ids = {device.id for device in cards}
    loads = {gpu: load for gpu, load in assignment.loads.items() if gpu in ids}
    for gpu in assignment.loads.keys() - ids:
        for device in cards:
            if VENDORS[device.vendor].has_foreign_ids:
                loads[device.id] = loads.get(device.id, IDLE).peak(assignment.loads[gpu])
    return loads


def inventory_of(gpu_node: GPUNode) -> Inventory | str:
    """The node's inventory, or the reason why it cannot be used."""
    try:
        return gpu_node.inventory()
    except UnreadableInventory as cause:
        return reasons.unreadable_inventory(str(cause))
