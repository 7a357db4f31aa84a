"""Which GPUs of a node can be tested without disturbing a user's pod."""

from typing import NamedTuple

from gpuslice.allocations.overview import GpuView, NodeView
from gpuslice.gpus.selftest_check import Check
from gpuslice_cli.selftest.checks import MOST_CONTEXT, SHARES, Share

# Beside other pods there must also be room for what a failed limiter would let the pods take.
_NEEDED_MIB = sum(each.memory for each in SHARES)
_SPARE_MIB = len(SHARES) * MOST_CONTEXT
_TRY_LATER = "Run it again when a GPU of this node is free. gpuslice drain frees one."


class Choice(NamedTuple):
    gpu: GpuView
    # Empty if nothing can run.
    shares: tuple[Share, ...]
    skipped: tuple[Check, ...] = ()


def choices_on(node: NodeView) -> list[Choice]:
    """Returns the best GPU of each vendor."""
    best: dict[str, Choice] = {}
    for gpu in sorted(node.gpus, key=lambda each: -each.room.memory_mib):
        choice = _choice(node, gpu)
        if gpu.vendor not in best or _rank(choice) > _rank(best[gpu.vendor]):
            best[gpu.vendor] = choice
    return list(best.values())


def _rank(choice: Choice) -> tuple[bool, bool]:
    return bool(choice.shares), not choice.skipped


def _choice(node: NodeView, gpu: GpuView) -> Choice:
    def skipped(detail: str, remedy: str = "") -> Choice:
        return Choice(gpu, (), (Check("start", "skipped", detail, remedy),))

    def memory_only(detail: str, remedy: str = "") -> Choice:
        shares = tuple(each._replace(cores=0) for each in SHARES)
        return Choice(gpu, shares, (Check("compute", "skipped", detail, remedy),))

    if state := node.state_of(gpu):
        return skipped(f"the GPU is {state}", "See gpuslice nodes and gpuslice doctor.")
    if gpu.isolation == "mig":
        return skipped("a MIG instance is not shared, and the hardware keeps its limits")
    needed = _NEEDED_MIB + _SPARE_MIB * bool(gpu.occupants or gpu.outside_mib)
    if gpu.room.memory_mib < needed or gpu.room.seats < len(SHARES):
        return skipped(f"no GPU has {needed} MiB free for two more pods", _TRY_LATER)
    if node.mode == "dra":
        if gpu.occupants:
            return skipped("every GPU is in a claim", _TRY_LATER)
        return memory_only("the pods of one claim have no shares of compute")
    if gpu.occupants:
        return memory_only("every GPU has pods, which it would slow down", _TRY_LATER)
    return Choice(gpu, SHARES)
