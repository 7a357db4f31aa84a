"""C programs that are linked against CUDA or HIP."""

import pytest

from tests.limiter.container import MIB, OUT_OF_MEMORY
from tests.waiting import eventually

REFUSED = str(OUT_OF_MEMORY)
KINDS = [
    *("plain", "managed", "pitched", "array", "virtual", "async", "dlsym", "proc_address"),
    *("dlsym_default", "dlsym_next", "old_proc_address"),
]


def test_every_kind_of_memory_counts_once_and_is_given_back(cuda):
    program = cuda.start()
    for kind in KINDS:
        assert program.ask(f"{kind} 4032") == REFUSED, kind
        assert program.ask("plain 800") == "0"
        assert program.ask(f"{kind} 3232") == REFUSED, kind
        assert cuda.machine.held_mib() == 800, kind
        assert program.ask(f"{kind} 3200") == "0", kind
        assert program.numbers("sizes")[0] == 0, kind
        assert program.ask("plain 1") == REFUSED, kind
        assert [program.ask("free"), program.ask("free")] == ["0", "0"]
        assert (program.numbers("sizes")[0], cuda.machine.held_mib()) == (4000, 0), kind
    program.finish()


@pytest.mark.parametrize("kind", ["plain", "managed", "pitched", "array"])
@pytest.mark.parametrize("kib", [700, 1028, 2052, 3072])
def test_an_odd_size_counts_as_the_driver_rounds_it(plain, kind, kib):
    (program := plain.start(plain.container(1024))).ask("unit 1024")
    times, error = program.numbers(f"fill_{kind} {kib}")
    assert (error, 1000 < plain.machine.held_mib() <= 1024) == (OUT_OF_MEMORY, True)
    # Every other one, so that no shared page is given back. Which arrays share one is unknown.
    for freed in range(0 if kind == "array" else times // 2):
        program.ask(f"free {freed}")
    program.ask("fill_plain 4096")
    assert 1000 < plain.machine.held_mib() <= 1024


def test_every_call_gives_the_limit_as_the_size(env):
    assert set(env.start_unlimited().numbers("sizes")) == {24000}
    assert set(env.start(env.container(4000, limit=6000)).numbers("sizes")) == {6000}


def test_no_more_is_called_free_than_the_gpu_has(env):
    env.start_unlimited().ask("plain 23000")
    container = env.container(4000, limit=6000)
    program = env.start(container)
    assert program.numbers("sizes")[0] == 1000
    # The rest of its share can be taken back.
    container.advise(patience=60)
    assert program.numbers("sizes")[0] == 4000


def test_what_the_driver_refuses_is_not_counted(env):
    (other := env.start_unlimited()).ask("plain 23000")
    program = env.start()
    assert program.ask("plain 3000") == REFUSED
    other.kill()
    assert program.ask("plain 4000") == "0"


@pytest.mark.parametrize("mib", [2**43, 2**44 - 1])
def test_a_size_that_would_overflow(env, mib):
    program = env.start()
    # HIP's own sums overflow for the others.
    for kind in ("plain", "managed", *(KINDS[2:6] if env.vendor == "cuda" else ())):
        assert program.ask(f"{kind} {mib}") == REFUSED
    assert program.numbers("sizes")[0] == 4000


def test_each_gpu_has_its_own_limit_however_a_process_numbers_them(env):
    container = env.container(gpus=2)
    variable = "STANDIN_FIRST_GPU" if env.vendor == "cuda" else "ROCR_VISIBLE_DEVICES"
    first, second, third = (env.start(container, **{variable: gpu}) for gpu in "011")
    assert [each.ask("plain 3000") for each in (first, second, third)] == ["0", "0", REFUSED]


def test_the_agent_s_figures_apply_until_they_lapse(env):
    container = env.container(4000, limit=8000)
    program = env.start(container)
    container.advise(unseen=500 * MIB, withheld=2000 * MIB)
    assert [program.ask("plain 5501"), program.ask("plain 5500")] == [REFUSED, "0"]
    container.advise(seconds=-1, unseen=500 * MIB, withheld=2000 * MIB)
    assert program.ask("plain 2500") == "0"
    assert container.account().bytes == 8000 * MIB


async def test_an_owner_waits_for_its_share_but_a_borrower_does_not(env):
    (borrower := env.start_unlimited()).ask("plain 23000")
    container = env.container(4000, limit=8000)
    container.advise(patience=3600)
    owner = env.start(container)
    assert owner.ask("plain 4001") == REFUSED
    assert not container.account().starved_at
    if env.vendor == "hip":
        owner.ask("last_error")

    owner.tell("plain 4000")
    await eventually(lambda: container.account().starved_at)
    borrower.kill()
    assert owner.answer() == "0"
    assert not container.account().starved_at
    if env.vendor == "hip":
        assert owner.ask("last_error") == "0"


def test_an_owner_gives_up_when_no_room_comes(env):
    env.start_unlimited().ask("plain 23000")
    (container := env.container()).advise(patience=0.1)
    assert env.start(container).ask("plain 4000") == REFUSED
    assert container.account().bytes == 0
