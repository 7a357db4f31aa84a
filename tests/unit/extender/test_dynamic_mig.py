"""Placements of dynamic MIG in the extender."""

import itertools
import random

import msgspec
import pytest

from benchmarks.recount import overlap
from extender.metrics.registry import Metrics
from extender.page.views.query import Query
from gpuslice.allocations.arrangement import tightest
from gpuslice.allocations.resizing import resized
from gpuslice.gpus.allocation import peak_loads, read_allocation
from gpuslice.gpus.fit import capacity, left_after
from tests.builders import container, pod
from tests.mig import HALF_MIB, WHOLE_MIB, h100s, profile_of
from tests.seeds import seeds
from tests.unit.extender.cluster import Cluster, ServedCluster
from tests.unit.extender.teams import TeamCluster
from tests.unit.extender.test_moves import MOVABLE, Moving
from tests.unit.extender.test_page import selected


def held(each):
    return [grant.gpu for own in read_allocation(each).containers.values() for grant in own]


def assert_disjoint(gpus):
    assert [pair for pair in itertools.combinations(gpus, 2) if overlap(*pair)] == []


@pytest.mark.parametrize("policy", ["packed", "binpack", "spread"])
@pytest.mark.parametrize(
    ("asks", "wanted"),
    [
        ({"gpumem": 1000}, "1g.10gb@6-6"),
        ({"gpumem": "9Gi"}, "1g.10gb@6-6"),
        ({"gpumem": 10241}, "1g.20gb@6-7"),
        ({"gpumem": 1000, "gpucores": 20}, "2g.20gb@4-5"),
        ({"gpumem": "10Gi"}, "1g.20gb@6-7"),
        ({"gpumem": "30Gi"}, "3g.40gb@4-7"),
        ({"gpumem": "30Gi", "gpucores": 50}, "4g.40gb@0-3"),
        ({"gpumem": "41Gi"}, "7g.80gb@0-7"),
    ],
)
def test_the_smallest_profile_where_it_leaves_the_most(asks, wanted, policy):
    assert Cluster(a=h100s()).gpu_of(policy=policy, **asks) == ("a", f"gpu-0/{wanted}")


def test_small_instances_gather_so_that_large_ones_still_fit():
    cluster = Cluster(a=h100s(2), b=h100s())
    small = [cluster.gpu_of(gpumem=4000) for _ in range(3)]
    assert len({(node, gpu.partition("/")[0]) for node, gpu in small}) == 1
    assert profile_of(cluster.gpu_of(gpumem=4000, gpucores=50)[1]) == "4g.40gb"
    assert [profile_of(cluster.gpu_of(gpumem="79Gi")[1]) for _ in range(2)] == ["7g.80gb"] * 2
    assert cluster.filter(pod(gpumem=1)).nodes == []


def test_a_gap_is_filled_before_a_free_half_is_broken():
    cluster = ServedCluster(a=h100s())
    cluster.run(pod(gpumem=1, gpu_id="gpu-0/1g.10gb@2-2"))
    assert held(cluster.run(pod(gpumem=1))) == ["gpu-0/1g.10gb@3-3"]


def test_an_allocation_counts_while_its_placement_is_not_listed():
    cluster = ServedCluster(a=(whole := h100s()))
    (own,) = held(cluster.run(pod(gpumem="79Gi")))
    rest = tuple(gpu for gpu in whole.gpus if gpu.id != own)
    cluster.placer.ledger.set_inventory("a", msgspec.structs.replace(whole, gpus=rest))
    cluster.pending(pod(gpumem=1))


def test_an_init_container_reuses_an_instance_or_keeps_clear_of_it():
    def with_init(mib, app_mib):
        annotations = {"gpuslice.io/gpumem.init": mib}
        return pod("p", annotations, gpumem=app_mib, spec={"initContainers": [container("init")]})

    assert len(set(held(ServedCluster(a=h100s()).run(with_init(1000, "30Gi"))))) == 1
    assert_disjoint(held(ServedCluster(a=h100s()).run(with_init("30Gi", 1000))))
    assert set(held(ServedCluster(a=h100s()).run(with_init("79Gi", 1000)))) == {"gpu-0/7g.80gb@0-7"}


@pytest.mark.parametrize(("mib", "most"), [(1000, 7), (20000, 4), (40000, 2), (80000, 1)])
def test_one_container_with_several_instances(mib, most):
    cluster = ServedCluster(a=h100s())
    cluster.pending(too_many := pod(gpumem=mib, gpus=most + 1, isolation="required"))
    cluster.end(too_many)
    gpus = held(cluster.run(pod(gpumem=mib, gpus=most, isolation="required")))
    assert len(gpus) == most
    assert_disjoint(gpus)


@pytest.mark.parametrize("seed", seeds(10, quick=10))
def test_a_pod_is_refused_only_if_no_placement_is_free(seed):
    chance, cluster, running = random.Random(seed), ServedCluster(a=(node := h100s(2))), []
    outcomes = set()
    for _ in range(80):
        if running and chance.random() < 0.4:
            cluster.end(running.pop(chance.randrange(len(running))))
        mib, taken = chance.choice([4000, 4000, 15000, 30000, 60000]), [*map(held, running)]
        sizes = {
            gpu.id: gpu.memory_mib
            for gpu in node.gpus
            if gpu.memory_mib >= mib and not any(overlap(gpu.id, other) for (other,) in taken)
        }
        if is_placed := bool(cluster.run(asking := pod(gpumem=mib))):
            assert sizes[held(asking)[0]] == min(sizes.values())
            running.append(asking)
        else:
            assert not sizes
            cluster.end(asking)
        outcomes.add(is_placed)
    assert outcomes == {True, False}


@pytest.mark.parametrize(("mib", "victims"), [("9Gi", 1), ("39Gi", 3), ("79Gi", 7)])
def test_preemption_clears_the_fewest_small_instances(mib, victims):
    cluster = ServedCluster(a=h100s())
    small = {each.metadata.uid: each for each in (cluster.run(pod(gpumem=1)) for _ in range(7))}
    large = cluster.pending(pod(gpumem=mib, spec={"priority": 10}))
    plan = cluster.next_plan()
    assert len(plan.victims) == victims
    first, *others = (small[each.uid] for each in plan.victims)
    cluster.end(first)
    cluster.end(cluster.pending(pod(gpumem=1)), *others)
    assert held(cluster.run(large)) == list(plan.holds[0].assignment.loads)


@pytest.mark.parametrize("seed", seeds(10, quick=10))
def test_gangs_and_preemptors_overlap_nothing(seed):
    chance, cluster = random.Random(seed), TeamCluster(a=h100s(2), b=h100s())
    for _ in range(30):
        asks = {
            "gpumem": chance.choice([4000, 15000, 30000, 60000]),
            "priority": chance.randrange(3),
        }
        if chance.random() < 0.3:
            cluster.gang(f"g{chance.random()}", 2, **asks)
        else:
            cluster.add(**asks)
        cluster.schedule()
        while cluster.preempt():
            cluster.schedule()
        bound = [each for each in cluster.pods.values() if each.spec.node_name]
        assert_disjoint([f"{p.spec.node_name}:{gpu}" for p in bound for gpu in held(p)])
        if chance.random() < 0.4:
            cluster.delete(chance.choice(list(cluster.pods.values())))
    assert cluster.evicted


def test_a_reservation_closes_every_placement_of_its_gpu():
    cluster = ServedCluster(a=h100s())
    first, second = (cluster.run(pod(gpumem=1)) for _ in range(2))
    large = cluster.pending(pod(gpumem="79Gi"))
    assert len(cluster.wait(601)) == 1
    cluster.end(first)
    later = pod(gpumem=1)
    later.metadata.creation_timestamp = "1970-01-01T00:10:00Z"
    cluster.pending(later)
    cluster.end(second)
    assert held(cluster.run(large)) == ["gpu-0/7g.80gb@0-7"]


def test_metrics_and_the_page_count_each_slice_once():
    cluster = ServedCluster(a=h100s(2))
    cluster.run(pod(gpumem="30Gi"))
    (metrics := Metrics(cluster.placer, as_hami=True)).snapshot()
    sums = {each.name: sum(s.value for s in each.samples) for each in metrics.collect()}
    assert sums["gpuslice_gpu_memory_capacity_bytes"] == 2 * WHOLE_MIB << 20
    assert sums["hami_gpu_memory_limit_bytes"] == 2 * WHOLE_MIB << 20
    assert sums["gpuslice_gpu_memory_allocated_bytes"] == HALF_MIB << 20
    assert sums["gpuslice_gpu_containers"] == 1
    assert cluster.placer.ledger.teams.use_of("test") == (HALF_MIB, 100)
    totals = selected(cluster.placer, Query()).totals
    assert (totals.capacity, totals.booked, totals.largest_fit) == (
        2 * WHOLE_MIB,
        HALF_MIB,
        WHOLE_MIB,
    )


def test_an_instance_keeps_its_size():
    cluster = ServedCluster(a=(node := h100s()))
    allocation = read_allocation(cluster.run(pod(gpumem=4000)))
    assert resized(cluster.placer.request_of(pod(gpumem=2000)), allocation, node.gpus) == allocation


def test_a_move_makes_room_and_its_reserved_room_takes_what_it_overlaps():
    moving = Moving()
    for node in "ab":
        moving.placer.ledger.set_inventory(node, h100s())
    small = moving.put("a", 4000, **MOVABLE)
    moving.put("b", 30000)
    assert moving.propose(gpumem="79Gi") == {(small.metadata.uid, "b")}
    moving.begin(small, "b", "gpu-0/1g.10gb@0-0")
    moving.pending(pod(gpumem=30000), ["b"])
    assert held(moving.run(pod(gpumem=15000), ["b"])) == ["gpu-0/1g.20gb@2-3"]


def test_the_autoscalers_plan_fills_a_gpu_only_once():
    gpus, request = h100s().gpus, Cluster().placer.request_of(pod(gpumem=30000))
    free, placed = [*map(capacity, gpus)], []
    while not isinstance(found := tightest(request, gpus, free), str):
        placed += (loads := peak_loads(found, request.phases))
        free = left_after(free, gpus, loads)
    assert placed == ["gpu-0/3g.40gb@4-7", "gpu-0/3g.40gb@0-3"]
