"""A server of high priority beside a batch job. It needs no framework."""

import os
import statistics

import pytest

from benchmarks.turns.priority import JOB_CORES, Bench, Case

CASE = Case(request=10, server_kernel=1, job_kernel=1)
REQUESTS, ROUNDS = 100, 3


@pytest.mark.deadline(90)
def test_high_priority_is_nearly_as_quick_as_alone_and_takes_no_cores(smi, library):
    uuid = smi("uuid")[0][0]
    bench = Bench(uuid, os.environ | {"CUDA_VISIBLE_DEVICES": uuid})
    rounds = [
        (bench.alone(CASE, REQUESTS), *bench.beside(CASE, "high", REQUESTS)) for _ in range(ROUNDS)
    ]
    slowdown = statistics.median(beside / alone for alone, beside, _ in rounds)
    parts = statistics.median(part for *_, part in rounds), bench.flooded(CASE, "high", 4)
    print(f"The p99 is {slowdown:.2f} times that alone")
    print("The job gets {:.1f}% of the GPU, and {:.1f}% in a flood".format(*parts))
    assert slowdown <= 1.3
    assert min(parts) >= JOB_CORES - 5
