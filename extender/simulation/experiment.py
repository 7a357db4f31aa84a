"""One run, and the figures that come of it."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from extender.simulation.arrivals import Draw, Step, churn, filling, timeline
from extender.simulation.gpu_sizes import GpuSizes
from extender.simulation.replay import Cluster, Placement
from gpuslice.simulation.job import Mode
from gpuslice.simulation.trace import TraceNode, TracePod

SIZES = ("no GPU", "under 0.5", "0.5 to 1", "1", "2 to 4", "over 4")


class Result(msgspec.Struct, omit_defaults=True):
    """Percents are of the memory of all GPUs."""

    policy: str
    seed: int
    gpus: int
    pods: int
    failed: int
    # By percent of load.
    allocated_percent: dict[str, float]
    curve: dict[int, float]
    # By size, of the pods that came until the load was 100%; with departures, of all.
    failed_percent: dict[str, float]
    # The most at any one time.
    peak_allocated_percent: float
    peak_gpus_in_use: int
    # With departures, once the first pods have been replaced.
    steady_allocated_percent: float | None = None


def size_of(pod: TracePod, sizes: GpuSizes) -> str:
    """A pod that asks by size is measured in the fleet's mean GPU."""
    milli = math.ceil(sizes.asked(pod)) if pod.gpu_memory_mib else pod.milli
    return SIZES[sum(milli >= start for start in (1, 500, 1000, 1001, 4001))]


def run(
    nodes: Sequence[TraceNode],
    pods: Sequence[TracePod],
    policy: str,
    *,
    load: float = 1.3,
    seed: int = 42,
    mode: Mode = "fill",
    progress: Callable[[float], None] = lambda _: None,
) -> tuple[Result, list[Placement]]:
    cluster, gpus = Cluster(nodes, policy, pods, seed), sum(node.gpu for node in nodes)
    sizes = GpuSizes(nodes, pods)
    if mode == "timeline":
        steps = timeline(pods)
        rising = len(steps)
    else:
        draw = Draw(pods, seed, sizes.asked)
        first = filling(draw, load * gpus * 1000)
        steps, rising = list(map(Step, first)), len(first)
        steps += churn(draw, first, load * gpus * 1000) if mode == "departures" else ()

    placements: dict[str, Placement] = {}
    pods_on = Counter[tuple[str, int]]()
    asked = held = 0.0
    peak_in_use = 0
    loads, allocated = [], []
    for number, (pod, leaves) in enumerate(steps):
        if leaves:
            _, node, indexes = placements[pod.name]
            cluster.leave(pod, node)
            asked -= sizes.asked(pod)
            held -= sizes.allocated(pod, node)
            for gpu in indexes:
                pods_on[node, gpu] -= 1
                if not pods_on[node, gpu]:
                    del pods_on[node, gpu]
            continue
        _, node, indexes = placements[pod.name] = cluster.arrive(pod)
        pods_on.update((node, gpu) for gpu in indexes)
        asked += sizes.asked(pod)
        held += sizes.allocated(pod, node)
        peak_in_use = max(peak_in_use, len(pods_on))
        loads.append(asked / gpus / 10)
        allocated.append(held / gpus / 10)
        progress(number / len(steps))

    curve = _curve(loads[:rising], allocated[:rising])
    marks = (100, 130, round(load * 100)) if mode != "timeline" else ()
    judged = [
        each
        for each, at in zip(placements.values(), loads, strict=True)
        if at <= 100 or mode != "fill"
    ]
    came = Counter(size_of(each.pod, sizes) for each in judged)
    failed = Counter(size_of(each.pod, sizes) for each in judged if not each.node)
    steady = allocated[(2 * rising + len(allocated)) // 3 :]
    result = Result(
        policy=policy,
        seed=seed,
        gpus=gpus,
        pods=len(placements),
        failed=sum(not each.node for each in placements.values()),
        allocated_percent={
            str(at): _at(curve, at) for at in sorted(marks) if at <= round(load * 100)
        },
        curve=curve,
        failed_percent={
            size: round(100 * failed[size] / came[size], 3) for size in SIZES if came[size]
        },
        peak_allocated_percent=round(max(allocated, default=0), 3),
        peak_gpus_in_use=peak_in_use,
        steady_allocated_percent=round(float(np.mean(steady)), 3) if mode == "departures" else None,
    )
    return result, list(placements.values())


def _curve(loads: list[float], allocated: list[float]) -> dict[int, float]:
    """Returns for each percent the mean over the arrivals whose load rounds to it."""
    rounded = np.round(loads).astype(int)
    counts, sums = np.bincount(rounded), np.bincount(rounded, allocated)
    return {int(at): round(float(sums[at] / counts[at]), 3) for at in np.flatnonzero(counts)}


def _at(curve: dict[int, float], load: int) -> float:
    """In a small cluster one pod is many percent, so the last figure before it serves."""
    return curve.get(max((at for at in curve if at <= load), default=0), 0)
