"""What the limiter counts, against what the GPU loses. No agent corrects the count here."""

import json

import pytest

from gpuslice_cli.selftest.checks import TOLERANCE
from tests.hardware.conftest import needs
from tests.limiter.container import OUT_OF_MEMORY

LIMIT = 4000
ALLOCATIONS = "tests.hardware.allocations"
KINDS = [
    *("plain", "just_over_a_page", "just_over_half_a_page", "a_third_of_a_page", "managed"),
    *("odd_managed", "pitched", "array", "odd_array", "virtual", "default_pool", "own_pool"),
    *("destroyed_pool", "graph", "context"),
]


@pytest.fixture(autouse=True)
def bindings():
    needs("cuda")


def start(container, kind="plain", most=LIMIT):
    (program := container.python(ALLOCATIONS, "fill", kind, most)).answer()
    return program


def got(program):
    return json.loads(program.ask(""))["got"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.deadline(20)
def test_a_kind_of_memory_is_refused_at_the_limit_and_given_back(container, used, kind):
    program = start(ours := container(LIMIT), kind)
    figures = [(0, ours.account().bytes >> 20, used())]
    figures += [(got(program), ours.account().bytes >> 20, used()) for _ in ("fill", "free")]
    print("Asked, counted and lost, at first, when full and at last:", *figures)
    assert all(abs(counted - lost) <= TOLERANCE for _, counted, lost in figures)
    (_, at_first, _), (_, when_full, _), (_, at_last, _) = figures
    assert LIMIT - at_first < when_full <= LIMIT
    assert at_last == at_first


@pytest.mark.deadline(20)
def test_a_refusal_does_not_spoil_another_thread_s_capture(container):
    program = container(LIMIT).python(ALLOCATIONS, "refusals_beside_a_capture")
    assert json.loads(program.answer())["codes"] == [OUT_OF_MEMORY, 0]


@pytest.mark.deadline(20)
def test_the_runtime_remembers_a_refusal_as_its_last_error(container):
    program = container(LIMIT).python(ALLOCATIONS, "last_error", LIMIT)
    assert json.loads(program.answer())["codes"] == [OUT_OF_MEMORY] * 2


@pytest.mark.deadline(20)
def test_the_processes_of_a_container_share_its_limit_until_one_is_killed(container):
    ours = container(LIMIT)
    first, second = start(ours), start(ours)
    whole = got(first)
    assert (whole > LIMIT / 2, got(second)) == (True, 0)
    first.kill()
    assert got(second) > whole


@pytest.mark.deadline(20)
def test_a_running_process_follows_a_resize(container):
    program = start(ours := container(LIMIT), most=2 * LIMIT)
    before, _ = got(program), got(program)
    for change in (2048, -1024):
        ours.resize(LIMIT + change)
        assert (got(program), got(program)) == (before + change, 0)


@pytest.mark.deadline(30)
def test_an_allocation_within_the_share_waits_until_the_borrower_has_gone(smi, container):
    size = int(smi("memory.total")[0][0])
    owner = start(ours := container(LIMIT))
    borrower = start(container(1000, limit=size), most=size)
    assert got(borrower) > size - LIMIT
    ours.advise(patience=20)
    owner.tell("")
    while not ours.account().starved_at:
        assert owner.process.poll() is None
    borrower.kill()
    assert json.loads(owner.answer())["got"] > LIMIT - 1024
