"""One limit for all of a container's threads and processes."""

import random
import signal

from tests.limiter.container import MIB, OUT_OF_MEMORY
from tests.limiter.environment import ONE_GPU
from tests.waiting import eventually

REFUSED = str(OUT_OF_MEMORY)


def test_processes_share_the_limit_and_containers_do_not(env):
    container = env.container()
    first, second, neighbour = env.start(container), env.start(container), env.start()
    assert first.ask("plain 3000") == "0"
    assert second.numbers("sizes")[0] == 1000
    assert [second.ask("plain 1001"), neighbour.ask("plain 4000")] == [REFUSED, "0"]
    first.ask("free")
    assert second.ask("plain 4000") == "0"


def test_a_pool_that_shrinks_makes_room_for_another_process(env):
    container = env.container()
    first, second = env.start(container), env.start(container)
    assert [first.ask("async 3200"), second.ask("plain 3200")] == ["0", REFUSED]
    assert [first.ask("free"), second.ask("plain 3200")] == ["0", "0"]


def test_a_forked_child_is_limited_and_leaves_its_parent_s_memory_counted(env):
    program = env.start()
    assert program.ask("plain 3000") == "0"
    # ROCm itself does not work in a forked child.
    within = "0" if env.vendor == "cuda" else REFUSED
    assert [program.ask(f"fork {mib}") for mib in (1001, 1000, 1000)] == [REFUSED, within, within]
    assert program.numbers("sizes")[0] == 1000


def test_a_killed_process_s_memory_is_released(env):
    container = env.container()
    survivor = env.start(container)
    for _ in range(3):
        doomed = env.start(container)
        assert doomed.ask("plain 4000") == "0"
        assert survivor.ask("plain 1") == REFUSED
        doomed.kill()
    assert survivor.ask("plain 4000") == "0"


def test_many_threads_in_many_processes(env):
    container = env.container()
    programs = [env.start(container, **ONE_GPU) for _ in range(6 if env.vendor == "cuda" else 2)]
    for seed, program in enumerate(programs):
        program.tell(f"churn {seed}")
    for program in programs:
        surprises, refusals = map(int, program.answer().split())
        assert surprises == 0
        assert 0 < refusals < 8000
    # HIP keeps a little for itself.
    assert container.account().bytes == env.machine.held_mib() * MIB
    assert env.machine.held_mib() <= (0 if env.vendor == "cuda" else 2 * 160)
    for program in programs:
        program.finish()


def test_racing_processes_never_get_more_than_the_limit(env):
    container = env.container(1000)
    programs = [env.start(container) for _ in range(8)]
    for program in programs:
        program.numbers("sizes")
    for program in programs:
        program.tell("\n".join(["plain 8"] * 60))
    granted = sum(program.answer() == "0" for program in programs for _ in range(60))
    assert env.machine.held_mib() == granted * 8 <= 1000
    # Two who race for the last room can both lose, but it stays there for the next.
    assert programs[0].numbers("sizes")[0] == 1000 - granted * 8


async def test_nobody_hangs_when_a_process_is_stopped_or_killed_at_any_point(cuda):
    container, chance = cuda.container(), random.Random(4)
    survivor = cuda.start(container)
    for seed in range(10):
        refunds = container.account().refunds + chance.randrange(1, 2000)
        (doomed := cuda.start(container)).tell("\n".join([f"churn {seed}"] * 500))
        await eventually(lambda refunds=refunds: container.account().refunds > refunds)
        doomed.process.send_signal(signal.SIGSTOP)
        assert survivor.ask("plain 4001") == REFUSED
        doomed.kill()
        assert [survivor.ask("plain 4000"), survivor.ask("free")] == ["0", "0"]
