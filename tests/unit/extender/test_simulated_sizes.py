"""gpuslice simulate, for a fleet with GPUs of several sizes."""

from collections import Counter

import pytest

from extender.simulation.experiment import run
from gpuslice.runtime.errors import Failure
from gpuslice.simulation.job import POLICIES
from gpuslice.simulation.trace import TraceNode, TracePod

SIZES = {"small": 15360, "large": 81920}
NODES = [TraceNode(name, 10**6, 10**6, 2, name, size) for name, size in SIZES.items()]
ALL_MIB = 2 * sum(SIZES.values())


def pod(name, mib=0, milli=0, **more):
    return TracePod(name, 100, 100, 1, milli, gpu_memory_mib=mib, creation_time=0, **more)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_pod_goes_only_where_its_size_fits(policy):
    pods = [pod(f"p{n}", 40000) for n in range(5)] + [pod("little", 15000), pod("huge", 90000)]
    result, placements = run(NODES, pods, policy, mode="timeline")
    assert [each.node for each in placements] == ["large"] * 4 + ["", "small", ""]
    assert result.peak_allocated_percent == pytest.approx(100 * 175000 / ALL_MIB, abs=0.001)


def test_a_part_counts_by_the_size_of_its_gpu():
    result, _ = run(NODES, [pod("p", milli=500, gpu_spec="large")], "packed", mode="timeline")
    assert result.curve == {21: pytest.approx(100 * 40960 / ALL_MIB, abs=0.001)}


@pytest.mark.parametrize("policy", POLICIES)
def test_the_load_is_a_part_of_all_memory(policy):
    pods = [pod("a", 2000), pod("b", 7000), pod("c", 20000)]
    result, placements = run(NODES, pods, policy, load=1.3)
    assert 1.3 * ALL_MIB - 20000 < sum(e.pod.gpu_memory_mib for e in placements) <= 1.3 * ALL_MIB
    used = Counter()
    for each in filter(lambda each: each.node, placements):
        used[each.node, *each.gpus] += each.pod.gpu_memory_mib
    assert all(mib <= SIZES[node] for (node, _), mib in used.items())
    assert result.peak_allocated_percent == pytest.approx(100 * used.total() / ALL_MIB, abs=0.001)


@pytest.mark.parametrize(("others", "asked"), [(NODES, pod("p", milli=500)), ([], pod("p", 4000))])
def test_a_missing_size_is_not_guessed(others, asked):
    with pytest.raises(Failure, match="node bare needs a gpu_memory_mib"):
        run([*others, TraceNode("bare", 1000, 1000, 1)], [asked], "packed")
