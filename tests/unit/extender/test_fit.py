"""The rule for one GPU and the one for arrays agree, and searches are short but lose no pod."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuslice.allocations import arrangement
from gpuslice.allocations.assignment import Assignment
from gpuslice.gpus.allocation import Load
from gpuslice.gpus.fit import fits, free_beside, need_of
from gpuslice.gpus.request import ContainerRequest, Selector
from gpuslice.objects.units import Memory
from gpuslice.scheduling.actions.place import search_further
from gpuslice.scheduling.placement.fit import Fit
from gpuslice.scheduling.placement.node_ranking import STEPS_PER_NODE
from gpuslice.scheduling.state.ledger import Ledger
from tests.builders import inventory, make_gpu, pod, prefers
from tests.seeds import seeds
from tests.unit.extender.cluster import ServedCluster, uids, victims_for
from tests.unit.extender.test_placement import several
from tests.unit.extender.test_quota import MEMORY, limits

amounts = st.integers(0, 12)
cores = st.sampled_from([0, 30, 70, 100])
gpus = st.builds(
    make_gpu,
    amounts,
    vendor=st.sampled_from(["nvidia", "amd"]),
    max_containers=st.integers(1, 3),
    outside_mib=st.integers(0, 2),
    healthy=st.sampled_from([True, True, False]),
    cordoned=st.sampled_from([False, False, True]),
    isolation=st.sampled_from(["", "", "mig", "partition"]),
    compute_percent=st.sampled_from([50, 100]),
)
loads = st.just(Load()) | st.builds(
    lambda mib, c, n: Load(mib, c, n, c == 100), st.integers(1, 8), cores, st.integers(1, 2)
)
containers = st.builds(
    ContainerRequest,
    st.just("app"),
    memory=st.builds(Memory, mib=st.integers(1, 8))
    | st.builds(Memory, millionths=st.sampled_from([250_000, 1_000_000])),
    cores=st.none() | cores,
    selector=st.sampled_from(
        [Selector(), Selector(("amd",)), Selector(ids=("gpu-1",)), Selector(isolated=True)]
    ),
)


@given(st.lists(st.tuples(gpus, loads), min_size=4, max_size=12), containers)
def test_the_arrays_follow_the_rule_for_one_gpu(loaded, container):
    ledger, node = Ledger(), inventory(*(gpu for gpu, _ in loaded))
    by_id = {gpu.id: load for gpu, (_, load) in zip(node.gpus, loaded, strict=True)}
    ledger.set_inventory("a", node)
    ledger.allocate("pod", Assignment("a", by_id))
    devices, free = ledger.gpu_arrays(), [free_beside(by_id[gpu.id], gpu) for gpu in node.gpus]
    fit, needs = Fit(devices, container), [need_of(container, gpu) for gpu in node.gpus]
    assert (
        list(zip(devices.free_memory, devices.free_cores, devices.free_slots, strict=True)) == free
    )
    assert all(a in (None, b) for a, b in zip(needs, fit.rooms(devices.of_node(0)), strict=True))
    assert fit.on_gpu.tolist() == [
        bool(need) and gpu.is_open and fits(need, room)
        for gpu, need, room in zip(node.gpus, needs, free, strict=True)
    ]


def near_misses(count):
    """No counting shows that SIZES do not fit: they are even, and each GPU's room is odd."""
    return {
        f"n{n}": inventory(*(2001 + 2 * (n + k) for k in range(3)), 1997 - 6 * n)
        for n in range(count)
    }


SIZES = [2 * size for size in (310, 320, 330, 340, 350, 360, 370, 380, 390, 400, 452)]


@pytest.fixture
def steps(monkeypatch):
    """Counts the choices that searches make."""
    made, take = itertools.count(), arrangement.Search._take
    monkeypatch.setattr(arrangement.Search, "_take", lambda *args: (next(made), take(*args)))
    return lambda: next(made)


def test_a_pod_that_fits_only_after_many_near_misses_is_placed_and_no_call_is_long(steps):
    cluster = ServedCluster(**near_misses(40), last=inventory(*[4000] * 4))
    asking, before = several(*SIZES, policy="binpack"), steps()
    cluster.pending(asking)
    while cluster.placer.queue.unfinished:
        before, earlier = steps(), before
        assert before - earlier < 5 * STEPS_PER_NODE
        search_further(cluster.placer, 0)
    assert cluster.granted() == uids(asking)
    assert cluster.run(asking).spec.node_name == "last"


def test_a_search_that_failed_is_not_made_again(steps):
    cluster, asking = ServedCluster(**near_misses(5)), several(*SIZES)
    cluster.pending(asking)
    while cluster.placer.queue.unfinished:
        search_further(cluster.placer, 0)
    before = steps()
    cluster.pending(asking)
    assert (steps(), cluster.placer.queue.unfinished) == (before + 1, {})


def test_simple_near_misses_do_not_even_delay_the_pod():
    nodes = {f"n{n}": inventory(*[10000] * 8) for n in range(300)}
    cluster = ServedCluster(**nodes, last=inventory(*[12000] * 8))
    assert cluster.run(several(*[6000] * 9, policy="binpack")).spec.node_name == "last"


def test_a_pod_of_several_containers_still_sees_the_node_that_it_prefers():
    cluster = ServedCluster(**{f"n{n}": inventory(10000 + n) for n in range(600)})
    asking = several(4000, 4000, policy="binpack")
    asking.spec.affinity = pod(spec=prefers("n599")).spec.affinity
    assert "n599" in cluster.filter(asking).nodes
    assert cluster.placer.commit(asking, "n599", 0)


@pytest.mark.parametrize("seed", seeds(6, quick=6))
def test_on_a_mixed_node_a_pod_is_placed_whenever_some_gpus_keep_it_within_its_quota(seed):
    chance, outcomes = random.Random(seed), set()
    for _ in range(40):
        kinds = [
            (chance.choice([8000, 16000, 40000]), chance.choice(["nvidia", "amd"]))
            for _ in range(4)
        ]
        cluster = ServedCluster(
            a=inventory(*(make_gpu(size, vendor=vendor) for size, vendor in kinds))
        )
        placer, most, most_amd = cluster.placer, chance.randrange(5000, 40000), chance.randrange(3)
        hard = {MEMORY: str(most), "limits.amd.com/gpu": str(most_amd)}
        placer.ledger.teams.set_limits("test", limits(hard))
        count, policy = chance.randint(1, 3), chance.choice(["binpack", "spread", "packed"])
        asking = chance.choice(
            [pod(gpumem="60%", gpus=count, policy=policy), several(*["60%"] * count, policy=policy)]
        )
        expected = any(
            sum(size * 6 // 10 for size, _ in chosen) <= most
            and sum(vendor == "amd" for _, vendor in chosen) <= most_amd
            for chosen in itertools.combinations(kinds, count)
        )
        assert bool(victims_for(cluster, asking)) == expected
        assert bool(cluster.run(asking)) == expected
        assert all(used <= limit.most for _, limit, used in placer.ledger.teams.uses())
        outcomes.add(expected)
    assert outcomes == {True, False}
