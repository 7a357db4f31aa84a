"""The limiter on the first GPU, which nothing else may be using. -rP shows the figures."""

import json
import statistics

import pytest

from gpuslice_cli.selftest.checks import TOLERANCE
from tests.hardware.conftest import needs

LIMIT = 4000
PROGRAMS = "tests.hardware.programs"
ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"


def ask(program, order, figure):
    return json.loads(program.ask(order))[figure]


# First, since it has the most time for a cold start of PyTorch.
@pytest.mark.deadline(100)
def test_a_training_step_loses_less_than_one_percent(container):
    needs("torch")
    both = [container(12000, 30, limited=each).python(PROGRAMS, "train") for each in (False, True)]
    turns = [[ask(program, "", "seconds") for program in both] for _ in range(30)]
    loss = statistics.median(limited / free - 1 for free, limited in turns[2:])
    print(f"A step loses {loss:.2%}")
    assert loss < 0.01


@pytest.mark.deadline(10)
def test_nvidia_smi_shows_the_limit(smi, container):
    assert smi("memory.total,memory.used", env=container(LIMIT).environment)[0] == [str(LIMIT), "0"]


@pytest.mark.parametrize(
    ("program", "allocator"),
    [
        ("torch", ""),
        ("torch", "expandable_segments:True"),
        ("torch", "backend:cudaMallocAsync"),
        ("torch_graphs", ""),
        ("torch_graphs", "backend:cudaMallocAsync"),
        ("jax", ""),
        ("cupy", ""),
    ],
)
@pytest.mark.deadline(30)
def test_a_framework_stays_under_the_ceiling(container, used, program, allocator):
    needs(program.partition("_")[0])
    variables = {ALLOCATOR: allocator} if allocator else {}
    workload = container(LIMIT).python(PROGRAMS, f"fill_{program}", **variables)
    seen = json.loads(workload.answer())
    lost = used()
    print(f"It saw {seen['size']} MiB and got {seen['got']}; the GPU lost {lost}")
    assert 0.8 * LIMIT <= seen["size"] <= LIMIT
    assert LIMIT / 2 <= seen["got"] <= lost <= LIMIT + TOLERANCE


@pytest.mark.parametrize("as_graph", [False, True], ids=["kernels", "graphs"])
@pytest.mark.deadline(50)
def test_shares_of_compute(container, as_graph):
    needs("torch")
    free, small, large = (
        container(LIMIT, cores, limited=bool(cores)).python(PROGRAMS, "multiply", as_graph)
        for cores in (0, 30, 70)
    )
    for program in (small, large, free):
        ask(program, 1, "rate")
    whole, alone = ask(free, 4, "rate"), ask(small, 4, "rate")
    for program in (small, large):
        program.tell(12)
    parts = [json.loads(program.answer())["rate"] / whole for program in (small, large)]
    print(f"Alone {alone / whole:.1%} of the GPU; together {parts[0]:.1%} and {parts[1]:.1%}")
    assert alone / whole >= 0.97
    assert parts == pytest.approx([0.3, 0.7], abs=0.05)


@pytest.mark.deadline(40)
def test_a_kernel_that_waits_for_a_later_launch_loses_milliseconds(container):
    needs("cupy")
    neighbour = container(LIMIT, 50).python(PROGRAMS, "multiply", False)
    program = container(LIMIT, 50).python(PROGRAMS, "wait_for_a_later_launch")
    # The first round loads the kernels, and waits for nothing.
    ask(program, "", "seconds")
    ask(neighbour, 0.1, "rate")
    neighbour.tell(3600)
    times = []
    while len(times) < 200 and max(times, default=0) < 0.1:
        times.append(ask(program, "", "seconds"))
    print(f"Median {statistics.median(times) * 1000:.1f} ms, longest {max(times) * 1000:.1f} ms")
    assert max(times) < 0.1
