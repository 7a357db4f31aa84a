"""What people should hear of a change to the node's GPUs."""

from collections.abc import Iterator
from typing import NamedTuple

from gpuslice.gpus.inventory import Inventory


class NodeEvent(NamedTuple):
    reason: str
    message: str
    bad: bool


def _problems(inventory: Inventory) -> dict[str, str]:
    """Returns them by GPU. Its MIG placements count as one."""
    problems: dict[str, str] = {}
    for gpu in inventory.gpus:
        name = gpu.parent or gpu.id
        problems[name] = problems.get(name) or gpu.problem
    return problems


def events_between(before: Inventory, after: Inventory) -> Iterator[NodeEvent]:
    earlier = _problems(before)
    for gpu, problem in _problems(after).items():
        if problem == earlier.get(gpu, ""):
            continue
        if problem:
            yield NodeEvent("GPUUnhealthy", f"GPU {gpu} takes no new pods: {problem}", True)
        else:
            yield NodeEvent("GPURecovered", f"GPU {gpu} takes pods again", False)
    if after.problem and after.problem != before.problem:
        yield NodeEvent("GPUsUnavailable", f"The node takes no GPU pods: {after.problem}", True)
    elif before.problem and not after.problem:
        yield NodeEvent("GPUsAvailable", "The node takes GPU pods", False)
