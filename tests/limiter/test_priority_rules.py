"""Who gets the GPU under compute priorities, on a virtual clock."""

import ctypes
from pathlib import Path

import pytest

from nodeagent.limiter import formats
from tests import cache
from tests.limiter.container import ROOT

MILLISECOND = 1_000_000


@pytest.fixture(scope="module")
def rules():
    source, limiter = Path(__file__).with_name("virtual_turns.c"), ROOT / "nodeagent/limiter"
    command = "-shared", "-fPIC", "-O2", "-Wall", "-Werror", f"-I{limiter}", source
    library = ctypes.CDLL(cache.compiled("turns.so", command, [source, *limiter.glob("*.[ch]")]))
    library.open_gpu.restype = ctypes.c_void_p
    for question in (library.is_paced, library.has_server, library.take_turn):
        question.restype = ctypes.c_bool
    return library


class Process:
    def __init__(self, gpu, limits, slot, kernel):
        self.gpu, self.limits, self.slot, self.kernel = gpu, limits, slot, kernel
        self.own = ctypes.c_void_p(gpu.rules.open_gpu(limits, gpu.seats))
        self.queued = 0

    def call(self, name, *arguments):
        time = ctypes.c_int64(self.gpu.time * MILLISECOND)
        return getattr(self.gpu.rules, name)(self.own, *arguments, time)

    def sibling(self, slot):
        return Process(self.gpu, self.limits, slot, self.kernel)

    def set_cores(self, cores):
        ((content, offset),) = formats.encode_amounts(0, (None, None, cores))
        self.limits[offset : offset + len(content)] = content

    def take_turn(self):
        return self.call("take_turn", self.slot)

    def rest(self):
        self.queued = 0
        self.call("rest", self.slot)


class Gpu:
    """Gives equal time to the processes that have work queued. Times are milliseconds."""

    def __init__(self, rules):
        self.rules, self.time = rules, 1_000_000
        self.seats = ctypes.create_string_buffer(formats.FAIR_QUEUE_BYTES)

    def start(self, priority, cores=0, kernel=1):
        limits = formats.encode_limits([formats.Limits("gpu", 0, 0, cores)], priority)
        process = Process(self, ctypes.create_string_buffer(limits), 0, kernel)
        process.rest()
        return process

    def run(self, milliseconds, *busy):
        """Returns the percentage of that time which each process gets."""
        done = dict.fromkeys(busy, 0)
        for _ in range(milliseconds):
            for process in busy:
                if process.queued > 0:
                    process.call("go_on", process.slot)
                elif process.take_turn():
                    process.queued = process.kernel
            running = [process for process in busy if process.queued > 0]
            for process in running:
                process.queued -= 1 / len(running)
                done[process] += 1 / len(running)
            self.time += 1
        return [100 * work / milliseconds for work in done.values()]


@pytest.fixture
def gpu(rules):
    return Gpu(rules)


def about(*parts):
    return pytest.approx(parts, abs=2)


def test_high_goes_before_a_neighbour_that_has_had_less(gpu):
    high, other = gpu.start("high", 30), gpu.start("normal", 70)
    gpu.run(100, high)
    assert gpu.run(200, high, other) == [100, 0]


@pytest.mark.parametrize(("priority", "cores"), [("normal", 30), ("high", 0)])
def test_without_priority_or_without_cores_that_neighbour_goes_first(gpu, priority, cores):
    first, other = gpu.start(priority, cores), gpu.start("normal", 70)
    gpu.run(100, first)
    assert gpu.run(200, other, first) == [100, 0]
    assert not other.call("has_server")


@pytest.mark.parametrize("kernel", [1, 40])
@pytest.mark.parametrize(
    ("cores", "wanted"), [((30, 70), (30, 70)), ((10, 0), (10, 90)), ((20, 20), (50, 50))]
)
def test_a_flood_of_high_gets_only_its_ordinary_part(gpu, kernel, cores, wanted):
    both = gpu.start("high", cores[0], kernel), gpu.start("normal", cores[1])
    gpu.run(3000, *both)
    assert gpu.run(20000, *both) == about(*wanted)


@pytest.mark.parametrize(("cores", "kernel"), [(10, 60), (10, 200), (30, 200), (30, 400)])
def test_very_long_kernels_gain_nothing_by_high_priority(rules, cores, kernel):
    def part(priority):
        gpu = Gpu(rules)
        both = gpu.start(priority, cores, kernel), gpu.start("normal", 100 - cores)
        gpu.run(3000, *both)
        return gpu.run(20000, *both)[0]

    assert [part("high")] == about(part("normal"))


def test_bursts_of_high_leave_the_neighbour_its_cores(gpu):
    high, other = gpu.start("high", 30), gpu.start("normal", 70)
    parts = []
    for _ in range(20):
        parts.append(gpu.run(700, high, other)[1] * 0.7)
        high.rest()
        parts.append(gpu.run(300, other)[0] * 0.3)
    assert sum(parts[2:]) / 19 >= 68


def test_the_reserve_fills_again_but_holds_only_one_second(gpu):
    high, other = gpu.start("high", 20), gpu.start("normal", 80)
    gpu.run(2000, high, other)
    for process in (high, other):
        process.rest()
    gpu.time += 10000
    # 200 ms, and what comes in while those are spent.
    assert gpu.run(240, high, other) == [100, 0]
    assert gpu.run(240, high, other)[0] < 30


def test_the_processes_of_a_container_share_one_reserve(gpu):
    high, other = gpu.start("high", 30), gpu.start("normal", 70)
    everyone = other, high, *(high.sibling(slot) for slot in (1, 15))
    gpu.run(3000, *everyone)
    assert gpu.run(10000, *everyone)[:1] == about(70)


def test_several_high_containers_and_a_neighbour_each_keep_their_cores(gpu):
    everyone = gpu.start("high", 20), gpu.start("high", 30), gpu.start("normal", 50)
    gpu.run(3000, *everyone)
    assert gpu.run(10000, *everyone) == about(20, 30, 50)


def test_of_two_high_containers_the_one_that_has_had_less_goes_first(gpu):
    busy, light = gpu.start("high", 60), gpu.start("high", 20)
    gpu.run(200, busy)
    assert gpu.run(20, light, busy) == [100, 0]


def test_a_resize_gives_high_its_reserve(gpu):
    high, other = gpu.start("high", 0), gpu.start("normal", 70)
    gpu.run(100, high)
    high.set_cores(30)
    assert gpu.run(200, high, other) == [100, 0]


def test_the_server_pays_for_short_batches_but_keeps_enough_to_go_first(gpu):
    high, other = gpu.start("high", 10), gpu.start("normal", 90)
    gpu.run(10, high)
    high.rest()
    idle = 0
    for _ in range(10000):
        gpu.time += 1
        high.call("is_paced")
        if other.call("has_server"):
            other.call("stand_idle", ctypes.c_int64((gpu.time - 1) * MILLISECOND))
            idle += 1
    assert [idle / 100] == about(10)
    assert gpu.run(40, high, other) == [100, 0]


@pytest.mark.parametrize("cores", [0, 60])
@pytest.mark.parametrize("owner", [("normal", 0), ("normal", 10), ("high", 10)])
def test_low_runs_only_when_nobody_else_wants_the_gpu(gpu, owner, cores):
    other, low = gpu.start(*owner), gpu.start("low", cores)
    assert gpu.run(3000, other, low) == [100, 0]
    assert other.call("is_paced")
    other.rest()
    assert gpu.run(1000, low) == about(100)
    assert gpu.run(1000, other, low) == [100, 0]


def test_low_keeps_out_of_a_short_gap_between_batches(gpu):
    other, low = gpu.start("normal"), gpu.start("low")
    gpu.run(10, other)
    other.rest()
    assert gpu.run(4, low) == [0]


@pytest.mark.parametrize(("cores", "wanted"), [((0, 0), (50, 50)), ((10, 30), (25, 75))])
def test_low_containers_divide_the_gpu_among_themselves(gpu, cores, wanted):
    assert gpu.run(5000, *(gpu.start("low", each) for each in cores)) == about(*wanted)


def test_the_cores_of_low_go_to_those_that_stated_none(gpu):
    everyone = gpu.start("normal", 40), gpu.start("normal"), gpu.start("low", 50)
    assert gpu.run(5000, *everyone) == about(40, 60, 0)


@pytest.mark.parametrize("priority", ["normal", "low"])
def test_a_process_that_stops_in_its_turn_blocks_nobody(gpu, priority):
    high, other = gpu.start("high", 50), gpu.start(priority, 50)
    assert gpu.run(10, high, other) == [100, 0]
    gpu.time += 20
    assert gpu.run(1000, other) == [100]
    assert not other.call("has_server")


def test_a_reserve_from_before_a_reboot_is_full(gpu):
    high, other = gpu.start("high", 30), gpu.start("normal", 70)
    gpu.run(2000, high, other)
    gpu.time = 60000
    for process in (high, other):
        process.rest()
    assert gpu.run(300, high, other) == [100, 0]
