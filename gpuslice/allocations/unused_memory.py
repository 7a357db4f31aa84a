"""What is left of a node's GPUs when its pods count with their expected use, not their shares."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuslice.allocations.assignment import Assignment
from gpuslice.gpus.allocation import Load
from gpuslice.gpus.fit import free_beside
from gpuslice.gpus.inventory import Inventory


class Unused(NamedTuple):
    # What one more spare pod can have.
    spare_mib: int
    # Below 0 if shares have come since the spare pods did.
    spare_slots: int
    # What one more bursting container can count on. One not yet measured counts with its limit.
    headroom_mib: int


def unused_on(
    inventory: Inventory,
    loads: Sequence[Load],
    assignments: Mapping[str, Assignment],
    *,
    is_open: bool,
) -> list[Unused]:
    """Takes what is allocated on each GPU, and by uid what the node's pods have."""
    found = []
    for gpu, load in zip(inventory.gpus, loads, strict=True):
        expected = inventory.expected_mib.get(gpu.id, {})
        left = gpu.memory_mib - gpu.outside_mib - load.memory_mib
        slots, unmeasured = free_beside(load, gpu).seats, 0
        for uid, assignment in assignments.items():
            if uid in expected and (share := assignment.loads.get(gpu.id)):
                left += share.memory_mib - expected[uid]
            elif (beyond := assignment.beyond_share.get(gpu.id)) and assignment.is_spare:
                left, slots = left - beyond.memory_mib, slots - beyond.containers
            elif beyond:
                unmeasured += beyond.memory_mib
        is_offered = is_open and gpu.id in inventory.expected_mib
        spare = max(left, 0) if is_offered and gpu.is_open and slots > 0 else 0
        found.append(Unused(spare, slots, max(left - unmeasured, 0)))
    return found


def spare_mib_on(
    inventory: Inventory | str,
    loads: Sequence[Load],
    assignments: Mapping[str, Assignment],
    *,
    is_open: bool,
) -> dict[str, int]:
    """Returns by id what another spare pod could have of the GPUs that take any."""
    if isinstance(inventory, str) or not inventory.expected_mib:
        return {}
    unused = zip(
        inventory.gpus, unused_on(inventory, loads, assignments, is_open=is_open), strict=True
    )
    return {gpu.id: left.spare_mib for gpu, left in unused if gpu.id in inventory.expected_mib}
