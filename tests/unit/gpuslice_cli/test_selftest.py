"""The self-test's judgement, and its choice of a GPU."""

import ast
import dataclasses
import inspect
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuslice.allocations.overview import GpuView, NodeView, Occupant
from gpuslice_cli.selftest import probe
from gpuslice_cli.selftest.checks import SHARES, Observed, Report, judge, part_of_work
from gpuslice_cli.selftest.choice import choices_on

KINDS = {"pools": (992, 2), "graphs": (992, 2)}


def steady(rate, start=0, seconds=10):
    return [(start + 250 * step, rate * step) for step in range(4 * seconds)]


def failures(measured=1530, **changes):
    def good(share):
        got, sizes = share.memory - 544, [share.memory] * 2
        amounts = got + 16, got, got, 2
        return Report(True, False, "", "", sizes, *amounts, steady(share.cores), kinds=KINDS)

    first = Observed(SHARES[0], dataclasses.replace(good(SHARES[0]), **changes), measured)
    checks = judge([first, Observed(SHARES[1], good(SHARES[1]), 2040)])
    assert all(bool(each.remedy) == (each.outcome != "passed") for each in checks)
    return [each.check for each in checks if each.outcome == "failed"]


@pytest.mark.parametrize(
    ("changes", "failed"),
    [
        ({}, []),
        ({"error": "cuInit answered 100"}, ["start"]),
        ({"sizes": [1536, 81559]}, ["limit"]),
        ({"sizes": [2048, 2048]}, ["limit"]),
        ({"got": 640, "held": 640}, ["allocation"]),
        ({"free": 64, "got": 64, "held": 64, "measured": 600}, ["allocation"]),
        ({"got": 1568, "refusal": 0}, ["refusal"]),
        ({"refusal": 999}, ["refusal"]),
        ({"measured": 1800}, ["refusal"]),
        ({"held": 496, "odd": 248}, []),
        ({"held": 496, "odd": 496, "measured": 2020}, ["refusal"]),
        ({"kinds": KINDS | {"pools": (1568, 0)}}, ["pools"]),
        ({"kinds": KINDS | {"graphs": (320, 700)}}, ["graphs"]),
        ({"kinds": KINDS | {"graphs": (0, 801)}}, []),
        ({"measured": None}, ["measurement"]),
        ({"measured": 500}, ["measurement"]),
        ({"progress": steady(37)}, []),
        ({"progress": steady(39)}, ["compute"]),
        ({"progress": steady(23)}, ["compute"]),
        ({"progress": steady(30, start=6000)}, ["compute"]),
        ({"progress": [], "kernel_error": "cuModuleLoadData answered 221"}, ["compute"]),
    ],
    ids=str,
)
def test_each_fault_fails_its_own_check(changes, failed):
    assert failures(**changes) == failed


@given(st.integers(1, 100), st.integers(1, 100), st.integers(-4000, 4000))
def test_the_split_does_not_depend_on_who_started_first(one, other, lead):
    part = part_of_work(steady(one, 10_000 + lead), steady(other, 10_000))
    assert part == pytest.approx(100 * one / (one + other))


def test_the_probe_runs_on_an_old_python_and_its_report_fits_the_kubelet_s_limit():
    source = inspect.getsource(probe)
    ast.parse(source, feature_version=(3, 8))
    # The kubelet would expand these.
    assert "$" not in source
    after_a_year = [[31_536_000_000, 999_999]] * probe._SAMPLES
    fullest = Report(sizes=[1 << 24] * 2, error="x" * 500, progress=after_a_year)
    assert len(json.dumps(dataclasses.asdict(fullest), separators=(",", ":"))) < 4096


def gpu(name, used=0, vendor="nvidia", **fields):
    occupants = (Occupant("team", "pod", used),) * bool(used)
    return GpuView(
        id=name, vendor=vendor, model="", memory_mib=24000, occupants=occupants, **fields
    )


@pytest.mark.parametrize(
    ("gpus", "chosen"),
    [
        ([gpu("a", 1), gpu("b", outside_mib=2000)], [("b", [30, 70])]),
        ([gpu("a", 9000), gpu("b", 1000), gpu("c", healthy=False)], [("b", [0, 0])]),
        ([gpu("a", 19000)], [("a", [])]),
        ([gpu("a", cordoned=True), gpu("b", isolation="mig")], [("a", [])]),
        ([gpu("a", max_containers=1)], [("a", [])]),
        ([gpu("a"), gpu("b", vendor="amd"), gpu("c")], [("a", [30, 70]), ("b", [30, 70])]),
    ],
)
def test_it_takes_compute_only_from_an_idle_gpu_and_memory_only_from_what_is_free(gpus, chosen):
    choices = choices_on(NodeView("node", tuple(gpus)))
    assert [(each.gpu.id, [share.cores for share in each.shares]) for each in choices] == chosen
    assert all(each.skipped or each.shares == SHARES for each in choices)
