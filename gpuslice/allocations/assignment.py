"""What a pod holds of its node, as its own record tells."""

from collections.abc import Sequence

import msgspec

from gpuslice.allocations.records import counted_record
from gpuslice.gpus.allocation import (
    Allocation,
    Load,
    UnreadableAllocation,
    loads_beyond_share,
    peak_loads,
    pod_loads,
)
from gpuslice.gpus.inventory import Gpu, GPUNode, Inventory, UnreadableInventory
from gpuslice.gpus.request import Request
from gpuslice.hami.allocation import HamiAllocation
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import NOTHING, Footprint, footprint_of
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
    from_plugin: Charges = ()
    # Set if HAMi placed the pod. Only loads_by_gpu then gives the node's own ids and amounts.
    from_hami: HamiAllocation | None = None
    # What its limits let it take beyond its loads. None of that is allocated.
    beyond_share: dict[str, Load] = {}

    @property
    def is_spare(self) -> bool:
        return bool(self.beyond_share) and not self.loads

    @property
    def spare_loads(self) -> dict[str, Load]:
        return {} if self.loads else self.beyond_share

    @classmethod
    def planned(
        cls,
        node: str,
        allocation: Allocation,
        request: Request,
        footprint: Footprint,
        account: Account | None = None,
        *,
        is_reserved: bool = False,
    ) -> "Assignment":
        loads, beyond = peak_loads(allocation, request.phases), allocation.beyond_shares()
        beyond_share = peak_loads(beyond, request.phases) if beyond else {}
        return cls(node, loads, "", footprint, account, is_reserved, beyond_share=beyond_share)


def assignment_of(pod: Pod) -> Assignment | None:
    """Returns what a bound pod's own record says that it holds."""
    node, footprint = pod.spec.node_name, footprint_of(pod)
    try:
        record = counted_record(pod)
    except UnreadableAllocation as cause:
        return Assignment(node, {}, reasons.unreadable_allocation(pod.metadata.uid, str(cause)))
    if record:
        loads = pod_loads(record.allocation, pod)
        from_hami = record if isinstance(record, HamiAllocation) else None
        return Assignment(
            node,
            loads,
            "",
            footprint,
            account_of(pod),
            from_hami=from_hami,
            beyond_share=loads_beyond_share(record.allocation, pod),
        )
    if charges := plugin_charges(pod):
        return Assignment(node, {}, "", footprint, account_of(pod), from_plugin=charges)
    return Assignment(node, {}, "", footprint) if any(footprint) else None


def loads_by_gpu(assignment: Assignment, gpus: Sequence[Gpu]) -> dict[str, Load]:
    """A share on an AMD GPU that we cannot name might be on any, so it counts on all."""
    if assignment.from_hami:
        return assignment.from_hami.loads_on(assignment.loads, gpus)
    return assignment.loads


def inventory_of(gpu_node: GPUNode) -> Inventory | str:
    """The node's inventory, or the reason why it cannot be used."""
    try:
        return gpu_node.inventory()
    except UnreadableInventory as cause:
        return reasons.unreadable_inventory(str(cause))
