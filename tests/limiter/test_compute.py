"""Shares of a stand-in GPU's time. The GPU counts the work that it does for each process."""

import contextlib
import os

import pytest

from tests.waiting import eventually

MILLISECOND = 1_000_000


def give_a_cpu(program):
    """A program that waits for a CPU leaves the GPU idle, which lowers its part of the work."""
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(program.process.pid, os.SCHED_RR, os.sched_param(1))


def busy(env, cores, order, processes=1, priority="normal", gets_a_cpu=False):
    container = env.container(cores=cores, priority=priority)
    programs = [env.start(container) for _ in range(processes)]
    for program in programs:
        if gets_a_cpu:
            give_a_cpu(program)
        assert program.ask(order) == "0"
    return programs


async def parts(env, *programs, seconds=2):
    """Of the next seconds of the GPU's work."""

    def done():
        holders = env.machine.processes()
        pids = ([program.process.pid for program in workload] for workload in programs)
        return [sum(holders[pid].done for pid in each if pid in holders) for each in pids]

    before = done()
    await eventually(lambda: sum(done()) - sum(before) > seconds * 1e9)
    work = [after - earlier for after, earlier in zip(done(), before, strict=True)]
    return [each / sum(work) for each in work]


async def settles_at(env, wanted, *programs):
    """Work that was queued before the neighbour came has to drain first."""
    seen = []

    async def reached():
        seen.append(await parts(env, *programs))
        return len(seen) > 1 and all(each == pytest.approx(wanted, abs=0.05) for each in seen[-2:])

    try:
        await eventually(reached, 15)
    finally:
        print(seen)


@pytest.mark.parametrize(
    ("small", "large"),
    [
        (f"kernels {MILLISECOND}", f"kernels {MILLISECOND}"),
        (f"kernels {5 * MILLISECOND}", f"kernels {MILLISECOND // 20}"),
        (f"graphs {40 * MILLISECOND}", f"kernels {MILLISECOND}"),
        (f"old_kernels {MILLISECOND}", f"kernels {MILLISECOND}"),
    ],
    ids=["alike", "long-and-short", "graphs", "old-calls"],
)
async def test_30_and_70(plain, small, large):
    await settles_at(plain, [0.3, 0.7], busy(plain, 30, small), busy(plain, 70, large))


async def test_a_program_that_queues_long_kernels_is_still_held_back(plain):
    large = busy(plain, 70, f"kernels {MILLISECOND}")
    await parts(plain, large, seconds=0.1)
    await settles_at(plain, [0.3, 0.7], busy(plain, 30, f"kernels {40 * MILLISECOND}"), large)


async def test_a_container_does_not_pay_for_the_time_that_it_waits_for_a_cpu(plain):
    small = busy(plain, 30, f"graphs {40 * MILLISECOND}")
    large = busy(plain, 70, f"kernels {MILLISECOND}")
    spinning = [plain.container().start("/bin/sh", "-c", "while :; do :; done") for _ in range(4)]
    for program in small + large + spinning:
        os.sched_setaffinity(program.process.pid, {max(os.sched_getaffinity(0))})
    await settles_at(plain, [0.3, 0.7], small, large)


async def test_half_of_a_188_sm_gpu_beside_a_neighbour_with_three_processes(cuda):
    """The driver alone would give it a quarter."""
    cuda.gpus[0].multiprocessors = 188
    products = f"kernels {2 * MILLISECOND}"
    await settles_at(cuda, [0.5, 0.5], busy(cuda, 50, products), busy(cuda, 0, products, 3))


async def test_a_container_gets_the_whole_gpu_again_when_its_neighbour_is_killed(plain):
    order = f"kernels {MILLISECOND}"
    small, large = busy(plain, 10, order), busy(plain, 90, order)
    await settles_at(plain, [0.1, 0.9], small, large)
    large[0].kill()
    holder = plain.machine.processes()[small[0].process.pid]
    # A paced program never has more than a few launches queued.
    await eventually(lambda: holder.queued > 100 * MILLISECOND)


async def test_containers_that_allocated_no_cores_are_not_paced(plain):
    for program in [busy(plain, 0, f"kernels {MILLISECOND}") for _ in range(2)]:
        await parts(plain, program, seconds=0.5)
        holder = plain.machine.processes()[program[0].process.pid]
        await eventually(lambda holder=holder: holder.queued > 100 * MILLISECOND)


async def test_a_kernel_that_waits_for_a_later_launch_is_not_waited_for(cuda):
    neighbour = busy(cuda, 50, f"kernels {MILLISECOND}")
    await parts(cuda, neighbour, seconds=0.1)
    program = cuda.start(cuda.container(cores=50))
    # The limiter looks at least once in a millisecond.
    assert 0 < int(program.ask("waiters 100")) < 1000
    program.finish()
