"""Each scheduling benchmark runs at a tiny size, and its arithmetic is right. No time is judged."""

import math
import random

import pytest

from benchmarks import (
    backlog,
    borrowing,
    cpu,
    defrag,
    fair_shares,
    gang,
    page,
    preemption,
    scale,
    throughput,
    topology,
)
from benchmarks.backlog import Pending
from benchmarks.node_hours.days import Trial, outcome
from benchmarks.prefill import HALF_MIB, PrefilledPod
from benchmarks.spread import ratios, spread
from benchmarks.worst_pods import turns
from benchmarks.worst_pods.cases import CASES, LIST_CHARACTERS
from gpuslice.objects import names
from gpuslice.scheduling.state.cluster_state import Rules
from gpuslice.simulation.trace import TracePod
from tests.benchmarks.workload import write_trace
from tests.cluster.pages import needs_chromium

BY_LABEL = {case.label: case for case in CASES}


def test_a_ratio_is_taken_turn_by_turn():
    assert spread(ratios([1, 9, 4], [2, 3, 4]), 1) == "1.0 (0.5 to 3.0)"


@pytest.mark.parametrize(
    ("bound_at", "part"),
    [({"a": 1, "b": 2, "c": 3}, 1), ({"a": 2, "b": 1, "c": 3}, 0.5), ({"b": 1, "c": 2}, 0)],
)
def test_pairs_in_order_of_priority(bound_at, part):
    assert preemption.part_in_order({"a": 2, "b": 1, "c": 1}, bound_at) == part


def test_only_an_older_pod_that_could_use_the_share_was_passed_over():
    passed = [Pending(4000, "", "1"), Pending(1, "a", "1")]
    others = [Pending(4001, "", "1"), Pending(1, "b", "1"), Pending(1, "", "2")]
    assert (
        backlog.passed_over(Pending(1, "", "2"), passed + others, PrefilledPod("a", 0, 4000)) == 2
    )


def test_the_worst_pod_is_as_large_as_its_label_says():
    pod = BY_LABEL["64 and lists, nearly fit"].pod("p", random.Random(1), LIST_CHARACTERS)
    asked = pod["metadata"]["annotations"]
    assert len({size for key, size in asked.items() if key.startswith(names.GPUMEM)}) == 64
    assert {len(asked[names.MODEL]), len(asked[names.GPU_ID])} <= {15_999, 16_000}


@pytest.mark.slow
async def test_throughput():
    rates = await throughput.measure(nodes=2, count=10, turns=2, program=None)
    assert {label: len(own) for label, own in rates.items()} == dict.fromkeys(
        ("no extender", "default profile", "gpuslice"), 2
    )


@pytest.mark.slow
async def test_cpu():
    (spent,) = await cpu.measure(nodes=3, pods=60, turns=1)
    assert spent["extender"] > 0
    assert spent["kube-apiserver"] > 0


@pytest.mark.slow
async def test_scale():
    outcome = await scale.measure(20, turns=2, calls=5)
    assert [ratio > 0 for ratio in outcome.ratios] == [True, True]
    assert outcome.counted_mib == outcome.filled_mib > 0


@pytest.mark.slow
async def test_worst_pods():
    outcomes = {
        "64 with init, fit": "bound",
        "64 alike, nearly fit": "pending",
    }
    trials = await turns.measure(nodes=2, turns=1, cases=[BY_LABEL[each] for each in outcomes])
    assert {case.label: trial.outcome for case, (trial,) in trials.items()} == outcomes
    assert all(min(trial.longest.values()) > 0 for (trial,) in trials.values())


@pytest.mark.slow
async def test_preemption():
    """The second turn needs the victims of the first to be back."""
    first, second = await preemption.measure(nodes=2, pods=4, turns=2)
    for turn in (first, second):
        halves = [size / HALF_MIB for size in turn.sizes]
        assert sum(halves) <= turn.victims <= sum(map(math.ceil, halves))
        assert turn.evicted_again == 0


@pytest.mark.slow
@pytest.mark.parametrize("teams", [0, 8])
async def test_backlog(teams):
    handovers = await backlog.measure(nodes=2, pods=40, shares=2, every=0, teams=teams)
    assert len(handovers) == 2
    assert sum(each.writes["extender"]["pods/binding"] for each in handovers) == 2


@pytest.mark.slow
async def test_gang():
    ((singly, together, within),) = await gang.measure(nodes=2, pods=8, turns=1)
    assert within.allocated_mib == together.allocated_mib == singly.allocated_mib > 0


@pytest.mark.slow
def test_topology():
    shares = [TracePod("share", 4000, 8192, 1, milli) for milli in (250, 500, 1000)]
    without, with_it = (
        topology.outcome(shares, rules, racks=4, turnovers=3, seed=0)
        for rules in (Rules(topology=()), Rules())
    )
    assert without.came == with_it.came
    assert with_it.percent(with_it.in_one_rack) > 2 * without.percent(without.in_one_rack)


@pytest.mark.slow
async def test_borrowing():
    outcomes = await borrowing.measure(nodes=1, seconds=4, turns=1)
    assert outcomes["hard quotas"][0].allocated <= 2 / 3
    assert len(outcomes["guarantees"][0].waits) == 2


@pytest.mark.slow
async def test_defrag():
    (turn,) = await defrag.measure(nodes=6, turns=1)
    assert turn.moves


def test_the_fair_shares_of_the_reference():
    shares = fair_shares.fair_gpus({"research-0": 500, "research-3": 500, "data-1": 10})
    # Data wants less than its guarantee. Of research's 134, 4 are guaranteed and 130 go 1 to 2.
    wanted = {"research-0": 130 / 3, "research-3": 4 + 260 / 3, "data-1": 10}
    assert {team: gpus for team, gpus in shares.items() if gpus} == pytest.approx(wanted)


def test_teams_come_far_nearer_to_their_fair_gpu_hours_than_with_no_rules():
    fair, plain = (
        fair_shares.outcome(Rules(is_fair=is_fair), has_teams=is_fair, days=0.3, seed=0)
        for is_fair in (True, False)
    )
    assert fair_shares.worst(fair.of_fair) < fair_shares.worst(plain.of_fair) / 2
    assert fair.allocated > 0.97 * plain.allocated


def test_moves_bring_the_node_hours_nearer_to_their_bound(tmp_path):
    traces = write_trace(tmp_path, nodes=20, pods=500)
    moved, unmoved = (
        outcome(Trial(traces, 1, moves, nodes=6, hours=12)) for moves in (True, False)
    )
    assert moved.bound == unmoved.bound <= moved.node_hours < unmoved.node_hours
    assert moved.moves > unmoved.moves == 0


@pytest.mark.slow
@needs_chromium
async def test_page():
    outcome = await page.measure(25, 25, 1, 1)
    assert [len(each) for each in outcome] == [1] * 7
    assert min(outcome.alone + outcome.watched) > 0
