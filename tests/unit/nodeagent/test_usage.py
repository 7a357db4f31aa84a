"""From processes to containers and unmanaged processes."""

import itertools
import random

import pytest

from gpuslice.objects.units import MIB
from nodeagent.core.advice import UntrackedMemory
from nodeagent.core.device import Gauges, Process
from nodeagent.core.usage import NO_POD, Owner, UnmanagedMemory, attribute, owner_in
from nodeagent.limiter.formats import Account
from tests.seeds import seeds
from tests.unit.nodeagent.shares import GPU, share

UID, ID = "0b1d4a7e-61c2-4f7b-9d11-3c5e8f2a6b90", "3f" * 32
SLICE = (
    f"kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{UID.replace('-', '_')}.slice"
)


@pytest.mark.parametrize(
    "text",
    [
        f"12:pids:/\n11:memory:/kubepods/besteffort/pod{UID}/{ID}\n0::/",
        f"4:cpu,cpuacct:/{SLICE}/cri-containerd-{ID}.scope",
        f"0::/kubepods/pod{UID}/{ID}",
        f"0::/kubepods/burstable/pod{UID}/crio-{ID}",
        f"0::/{SLICE}/cri-containerd-{ID}.scope",
        f"0::/{SLICE}/crio-{ID}.scope/container",
        f"0::/../../../{SLICE.partition('/')[2]}/cri-containerd-{ID}.scope/init.scope",
        f"0::/system.slice/containerd.service/{SLICE.rpartition('/')[2]}:cri-containerd:{ID}",
    ],
)
def test_a_container_s_cgroup(text):
    assert owner_in(text) == (UID, ID)


def test_other_cgroups():
    assert owner_in(f"0::/system.slice/docker-{ID}.scope") == NO_POD
    assert owner_in("") is None


def measure(processes, shares, reserved=0):
    """Each process is its owner and its MiB."""
    readings = {pid: Process(mib and mib * MIB, 0.25) for pid, (_, mib) in enumerate(processes)}
    gauges = Gauges(processes=readings, at=1)
    usage = attribute(GPU, gauges, shares, lambda pid: processes[pid][0], reserved * MIB)
    figures = [*(use.memory for use in usage.uses), usage.outside, usage.free]
    return [each and each // MIB for each in figures]


A, B = Owner("a", "id-a"), Owner("b", "id-b")
BOTH = [share("a"), share("b")]


def test_processes_add_up_and_the_rest_are_unmanaged_processes():
    no_share_here, sidecar = Owner("c", "id-c"), Owner("a", "other")
    processes = [(A, 100), (A, 200), (NO_POD, 1000), (no_share_here, 20), (sidecar, 3)]
    assert measure(processes, BOTH) == [300, 0, 1023, 24000 - 1323]
    assert measure(processes, BOTH, reserved=1000) == [300, 0, 23, 24000 - 323]


def test_a_container_that_has_just_started_is_no_unmanaged_process():
    assert measure([(A, 5000)], [share("a")._replace(container_id="")]) == [None, 0, 19000]


def test_a_failed_reading_is_unknown_and_never_zero():
    assert measure([(A, None), (B, 7)], BOTH) == [None, 7, 0, None]
    assert measure([(A, 7), (None, 5000)], BOTH) == [7, None, None, 24000 - 5007]
    usage = attribute(GPU, Gauges(), BOTH, lambda _: A, 0)
    assert {usage.outside, usage.free, *(use.memory for use in usage.uses)} == {None}


def published(readings):
    unmanaged, figures = UnmanagedMemory(), []
    for mib in readings:
        unmanaged.update(mib and mib * MIB)
        figures.append(unmanaged.mib)
    return figures


def test_outside_use_shows_at_once_after_a_start_and_outlasts_failed_readings():
    assert set(published([12000] + [None] * 100)) == {12032}


def test_an_x_server_or_a_single_spike_does_not_count():
    assert set(published([200, 4, 9000, 255])) == {0}


@pytest.mark.parametrize("seed", seeds(5, quick=5))
def test_an_unsteady_or_growing_unmanaged_process_causes_few_writes(seed):
    chance = random.Random(seed)
    unsteady = published([chance.randrange(5000, 6000) for _ in range(1000)] + [0] * 60)
    assert sum(a != b for a, b in itertools.pairwise(unsteady)) <= 10
    assert (min(unsteady[:1000]) >= 5000, unsteady[-1]) == (True, 0)
    growing = published(range(8000, 80000, 100))
    assert len(set(growing)) <= 25
    assert all(figure >= 7900 + 100 * number for number, figure in enumerate(growing))


def test_memory_that_was_freed_since_the_reading_is_not_taken_for_unseen():
    unseen = UntrackedMemory()
    assert unseen.update(3400, 1, Account(3000, 0, 0), 1.1) == 0
    assert unseen.update(3400, 2, Account(3000, 0, 0), 2.1) == 400
    assert unseen.update(3400, 3, Account(0, 1, 0), 3.1) == 400
    assert unseen.update(100, 4, Account(0, 2, 0), 4.1) == 100


@pytest.mark.parametrize(
    ("of_gpu", "launched", "loads", "busy"),
    [
        (0, {}, [0, 0], {"a": False, "b": False}),
        (0, {"id-a": True}, [0, 0], {"a": True, "b": False}),
        (0.8, {"id-a": True, "id-b": False}, [0.8, 0], {"a": True, "b": False}),
        (0.8, {"id-a": True, "id-b": True}, [0.4, 0.4], {"a": True, "b": True}),
        (0.8, {"id-b": False}, [0.8, 0], {"a": True, "b": False}),
        # The second may work in a way that the limiter does not see.
        (0.8, {"id-a": True}, [None, None], {"a": True}),
        # Either may have a long kernel.
        (0.8, {"id-a": False, "id-b": False}, [None, None], {"a": True, "b": True}),
        (None, {"id-a": False}, [None, None], {}),
    ],
)
def test_launches_tell_whose_load_it_is_where_the_driver_does_not(of_gpu, launched, loads, busy):
    gauges = Gauges(load=of_gpu, processes=dict.fromkeys((0, 1), Process(1, is_unmetered=True)))
    usage = attribute(GPU, gauges, BOTH, (A, B).__getitem__, 0, launched)
    assert ([use.load for use in usage.uses], usage.busy) == (loads, busy)
