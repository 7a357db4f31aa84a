"""The real HIP and ROCr. What counts is the memory that the kernel driver has given out."""

import random

import pytest

from tests.limiter.container import MIB, OUT_OF_MEMORY
from tests.limiter.environment import ONE_GPU, LimiterEnv
from tests.seeds import seeds

LIMIT, OVERDRAFT = 1024, 64
OK, REFUSED = "0", str(OUT_OF_MEMORY)
KINDS = [
    *("plain", "flagged", "pitched", "pitched_elements", "pitched_3d", "dlsym", "proc_address"),
    *("array", "array_3d", "described", "described_3d", "virtual", "mapped"),
    *("async", "pool", "graph", "captured"),
]


@pytest.fixture
def rocm(tmp_path):
    with LimiterEnv(tmp_path, "hip") as made:
        yield made


def start(rocm, limit=LIMIT):
    (program := rocm.start(rocm.container(limit))).ask("unit 1024")
    return program


@pytest.mark.parametrize("kind", KINDS)
def test_any_size_is_refused_at_the_limit_and_given_back(rocm, kind):
    program = start(rocm)
    for kib in (700, 1028, 2052, 3072, 65536)[3 * (kind in ("graph", "captured")) :]:
        times, error = program.numbers(f"fill_{kind} {kib}")
        assert (error, rocm.gpus[0].peak <= (LIMIT + OVERDRAFT) * MIB) == (OUT_OF_MEMORY, True), kib
        assert rocm.machine.held_mib() >= 0.85 * LIMIT, kib
        # The end of a capture is a later call.
        assert kind == "captured" or program.ask("last_error") == REFUSED
        program.tell("\n".join(["free"] * times))
        assert {program.answer() for _ in range(times)} == {OK}
    assert program.ask(f"plain {1000 << 10}") == OK
    program.finish()


def test_managed_memory_counts_in_full(rocm):
    program = start(rocm)
    assert program.ask(f"managed {1000 << 10}") == OK
    for kind in ("managed", "plain"):
        assert [program.ask(f"{kind} {25 << 10}"), program.ask("last_error")] == [REFUSED] * 2
    assert [program.ask("free"), program.ask(f"plain {LIMIT << 10}")] == [OK, OK]


def test_a_destroyed_pool_counts_until_its_last_allocation_is_freed(rocm):
    program = rocm.start(rocm.container(LIMIT))
    orders = "pool 1000", "destroy_pool", "pool 1000", "plain 1000", "free", "plain 1000"
    assert list(map(program.ask, orders)) == [OK, OK, REFUSED, REFUSED, OK, OK]


def test_a_graph_needs_only_the_most_that_it_holds_at_once(rocm):
    program = rocm.start(rocm.container(LIMIT))
    assert [program.ask("looping 900"), program.ask("plain 1000")] == [OK, OK]


def test_a_graph_that_cannot_fit_does_not_start(rocm):
    """Its kernels would run on memory that is not there."""
    program = rocm.start(rocm.container(LIMIT))
    assert [program.ask("plain 1000"), program.ask("graph 40")] == [OK, REFUSED]
    assert rocm.gpus[0].peak < 1010 * MIB


def test_a_program_that_has_filled_its_limit_can_still_launch(rocm):
    program = rocm.start(rocm.container(4000))
    assert [program.ask("plain 4000"), program.ask("launch")] == [OK, OK]
    assert 4000 < rocm.machine.held_mib() <= 4000 + OVERDRAFT


@pytest.mark.parametrize("kind", ["plain", "pool", "async"])
def test_a_reset_frees_all(hip, kind):
    program = hip.start(hip.container(LIMIT))
    assert [program.ask(each) for each in (f"{kind} 1000", "reset") * 2] == [OK] * 4
    assert program.ask(f"{kind} {LIMIT + 2}") == REFUSED


def test_partitions_of_one_gpu_are_told_apart(tmp_path):
    with LimiterEnv(tmp_path, "hip", partitions=2) as rocm:
        container = rocm.container(gpus=2)
        programs = [rocm.start(container, ROCR_VISIBLE_DEVICES=gpu) for gpu in "011"]
        assert [each.ask("plain 3000") for each in programs] == [OK, OK, REFUSED]


@pytest.mark.parametrize(
    ("visible", "masks"),
    [
        ({}, ["f", "ffc00"]),
        ({"HIP_VISIBLE_DEVICES": "1"}, ["ffc00"]),
        ({"ROCR_VISIBLE_DEVICES": "1"}, ["ffc00"]),
        ({"ROCR_VISIBLE_DEVICES": " 1 , 0"}, ["ffc00", "f"]),
        ({"ROCR_VISIBLE_DEVICES": "gpu-ABCD00000000001b,0,7"}, ["ffc00", "f"]),
    ],
    ids=str,
)
def test_a_gpu_keeps_its_mask_however_a_process_numbers_it(rocm, visible, masks):
    program = rocm.start(rocm.container(gpus=2), HSA_CU_MASK="0:0-3;1:10-19", **visible)
    assert [program.ask(f"mask {device}") for device in range(len(masks))] == masks


@pytest.mark.parametrize("seed", seeds(30, 4))
def test_any_sequence_stays_within_the_limit_and_is_refused_only_near_it(rocm, seed):
    chance, container = random.Random(seed), rocm.container(limit := (300, 1024, 2500)[seed % 3])
    programs = {rocm.start(container, **ONE_GPU): [] for _ in range(2)}
    for program in programs:
        program.ask("unit 1024")
    refusals = 0
    for _ in range(600):
        program, held = chance.choice(list(programs.items()))
        (step,) = chance.choices(["take", "free", "other"], [60, 25, 3])
        if step == "take":
            kib = int((limit * 200) ** chance.random() ** 0.3)
            kind = chance.choice([*KINDS, "managed"])
            answer = program.ask(f"{kind} {kib}")
            held += [kib * (kind == "managed")] * (answer == OK)
            if answer != OK:
                refusals += 1
                got = rocm.machine.held_mib() + (sum(map(sum, programs.values())) + kib) / 1024
                assert (answer, got >= 0.85 * limit) == (REFUSED, True), (kind, kib)
        elif step == "free" and held:
            held.pop(-1 - (back := chance.randrange(len(held))))
            assert program.ask(f"free {back}") == OK
        elif step == "other":
            order = chance.choice(["destroy_pool", "fork 4096", f"churn {seed}", "reset"])
            program.ask(order)
            del held[: len(held) * (order == "reset")]
        assert rocm.gpus[0].peak <= (limit + OVERDRAFT) * MIB
    assert refusals
