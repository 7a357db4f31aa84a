"""Compute priority on a stand-in GPU, judged by the work that it has done and has queued."""

import signal

import pytest

from tests.install import release
from tests.limiter.container import build
from tests.limiter.test_compute import MILLISECOND, busy, give_a_cpu, parts, settles_at
from tests.waiting import eventually

KERNELS = f"kernels {MILLISECOND}"


def holder_of(env, programs):
    return env.machine.processes()[programs[0].process.pid]


async def most_queued(env, programs, seconds):
    """Over the next seconds of its work, in ms."""
    holder, seen = holder_of(env, programs), []
    until = holder.done + seconds * 1e9
    await eventually(lambda: seen.append(holder.queued) or holder.done > until)
    return max(seen) / MILLISECOND


def quiet_server(env):
    server = env.start(env.container(cores=30, priority="high"))
    server.ask("request 1")
    return server


@pytest.mark.parametrize(
    "order", [KERNELS, f"kernels {40 * MILLISECOND}", f"graphs {40 * MILLISECOND}"]
)
async def test_a_flood_of_high_leaves_the_neighbour_its_cores(plain, order):
    other = busy(plain, 70, KERNELS, gets_a_cpu=True)
    await parts(plain, other, seconds=0.1)
    high = busy(plain, 30, order, priority="high", gets_a_cpu=True)
    await settles_at(plain, [0.3, 0.7], high, other)


@pytest.mark.parametrize("priority", ["high", "normal"])
async def test_only_high_ends_a_long_request_before_a_neighbour_s_short_one(cuda, priority):
    server = cuda.start(cuda.container(cores=50, priority=priority))
    other = cuda.start(cuda.container(cores=50))
    for program in (other, server):
        program.ask("request 1")
    holder = holder_of(cuda, [server])
    server.tell("request 600")
    await eventually(lambda: holder.done > 10 * MILLISECOND)
    other.ask("request 100")
    assert (holder.done == 601 * MILLISECOND) == (priority == "high")


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "paused"])
async def test_batches_stay_short_beside_a_quiet_server_for_as_long_as_it_runs(cuda, ending):
    server, other = quiet_server(cuda), busy(cuda, 70, KERNELS)
    await parts(cuda, other, seconds=1.2)
    assert await most_queued(cuda, other, 1.5) <= 8
    server.process.send_signal(ending)
    await eventually(lambda: holder_of(cuda, other).queued > 100 * MILLISECOND)


async def test_low_queues_little_even_alone_and_gives_way_to_one_with_no_cores(cuda):
    low = busy(cuda, 50, KERNELS, priority="low")
    await parts(cuda, low, seconds=0.1)
    assert await most_queued(cuda, low, 0.5) <= 8
    other = busy(cuda, 0, KERNELS)
    await settles_at(cuda, [0, 1], low, other)
    other[0].process.send_signal(signal.SIGSTOP)
    await settles_at(cuda, [1, 0], low, other)


async def test_a_kernel_that_waits_for_a_later_launch_does_not_stall_high(cuda):
    neighbour = busy(cuda, 50, KERNELS)
    await parts(cuda, neighbour, seconds=0.1)
    program = cuda.start(cuda.container(cores=50, priority="high"))
    assert 0 < int(program.ask("waiters 100")) < 1000
    program.finish()


@pytest.mark.may_skip
@pytest.mark.skipif(not release.is_in_history(), reason="needs the repository's history")
@pytest.mark.parametrize(
    ("priority", "wanted"), [("high", [0.7, 0.3]), ("normal", [0.7, 0.3]), ("low", [1, 0])]
)
async def test_the_released_limiter_keeps_its_limit_and_its_turns(
    plain, tmp_path_factory, priority, wanted
):
    container = plain.container(cores=70)
    container.library.unlink()
    container.library.symlink_to(build(root=release.check_out(tmp_path_factory.mktemp("old"))))
    old = plain.start(container)
    give_a_cpu(old)
    assert [old.ask(order) for order in ("plain 3000", "plain 3000", KERNELS)] == ["0", "2", "0"]
    new = busy(plain, 30, KERNELS, priority=priority, gets_a_cpu=True)
    await settles_at(plain, wanted, [old], new)
