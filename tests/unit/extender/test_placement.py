import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuslice.requests import reasons
from gpuslice.scheduling.placer import SHORTLIST, CannotPlace
from tests.builders import container, inventory, make_gpu, pod, prefers, sidecar
from tests.unit.extender.cluster import Cluster


def several(*sizes, **asks):
    amounts = {f"gpuslice.io/gpumem.c{n}": size for n, size in enumerate(sizes)}
    spec = {"containers": [container(f"c{n}") for n in range(len(sizes))]}
    return pod(annotations=amounts, spec=spec, **asks)


def test_binpack_fills_a_gpu_then_its_node():
    cluster = Cluster(a=inventory(10000, 10000), b=inventory(10000, 10000))
    assert [cluster.gpu_of(gpumem=5000, policy="binpack") for _ in range(5)] == [
        *[("a", "gpu-0")] * 2,
        *[("a", "gpu-1")] * 2,
        ("b", "gpu-0"),
    ]


def test_binpack_opens_the_smallest_node_and_gpu():
    cluster = Cluster(big=inventory(*[16000] * 8), small=inventory(80000, 16000))
    assert cluster.gpu_of(gpumem=4000, policy="binpack") == ("small", "gpu-1")


def test_spread_takes_the_emptiest_gpu_then_the_emptiest_node():
    cluster = Cluster(a=inventory(10000, 10000), b=inventory(10000, 10000))
    placed = [cluster.gpu_of(gpumem=1000, policy="spread") for _ in range(4)]
    assert placed == [("a", "gpu-0"), ("b", "gpu-0"), ("a", "gpu-1"), ("b", "gpu-1")]


def test_a_percentage_is_of_each_gpu():
    _, grants = Cluster(a=inventory(16000, 80000)).place(pod(gpumem="25%", gpus=2))
    assert grants == {"app": [("gpu-0", 4000, 0), ("gpu-1", 20000, 0)]}


@pytest.mark.parametrize("asks", [{"gpus": 1}, {"gpumem": "100%"}, {"gpumem": 24000}])
def test_a_whole_gpu_with_no_cores_stated_is_exclusive(asks):
    assert Cluster(a=inventory(24000)).place(pod(**asks))[1] == {"app": [("gpu-0", 24000, 100)]}


def test_all_cores_need_an_empty_gpu_and_keep_it():
    cluster = Cluster(a=inventory(24000, 24000))
    assert cluster.gpu_of(gpumem=1000) == ("a", "gpu-0")
    assert cluster.gpu_of(gpumem=1000, gpucores=100) == ("a", "gpu-1")
    assert cluster.refusal(pod(gpumem=1000, gpucores=100)) == "no GPU is entirely free"
    assert "exclusive" in cluster.refusal(pod(gpumem=1000, gpu_id="GPU-1"))


def test_best_effort_fits_beside_fully_allocated_cores():
    cluster = Cluster(a=inventory(24000))
    cluster.gpu_of(gpumem=1000, gpucores=50)
    cluster.gpu_of(gpumem=1000, gpucores=50)
    assert "1% of cores" in cluster.refusal(pod(gpumem=1000, gpucores=1))
    assert cluster.gpu_of(gpumem=1000) == ("a", "gpu-0")


def test_a_gpu_takes_32_containers():
    cluster = Cluster(a=inventory(24000))
    for _ in range(32):
        cluster.gpu_of(gpumem=500)
    assert "another container" in cluster.refusal(pod(gpumem=500))


def test_each_container_gets_its_vendor():
    cluster = Cluster(a=inventory(make_gpu(), make_gpu(vendor="amd", model="MI300X")))
    containers = [container("a", {"amd.com/gpu": 1}), container("n", {"nvidia.com/gpumem": 500})]
    _, grants = cluster.place(pod(spec={"containers": containers}))
    assert grants == {"a": [("gpu-1", 24000, 100)], "n": [("gpu-0", 500, 0)]}


@pytest.mark.parametrize("policy", ["binpack", "spread", "packed"])
def test_an_init_container_reuses_the_gpu_of_the_app(policy):
    asking = pod(
        annotations={"gpuslice.io/gpumem.init": 9000},
        gpumem=8000,
        policy=policy,
        spec={"initContainers": [container("init")]},
    )
    _, grants = Cluster(a=inventory(10000, 10000)).place(asking)
    assert grants == {"init": [("gpu-0", 9000, 0)], "app": [("gpu-0", 8000, 0)]}


def test_a_sidecar_needs_room_of_its_own():
    asking = pod(
        annotations={"gpuslice.io/gpumem.side": 6000},
        gpumem=6000,
        spec={"initContainers": [sidecar("side")]},
    )
    assert Cluster(a=inventory(10000)).refusal(asking) == reasons.NOT_TOGETHER


@given(
    st.lists(st.integers(4, 12), min_size=1, max_size=3),
    st.lists(st.integers(1, 8), min_size=2, max_size=6),
    st.sampled_from(["binpack", "spread", "packed"]),
)
def test_containers_are_placed_whenever_any_arrangement_fits(gpus, sizes, policy):
    def fits(choice):
        held = [0] * len(gpus)
        for size, index in zip(sizes, choice, strict=True):
            held[index] += size
        return all(used <= room for used, room in zip(held, gpus, strict=True))

    cluster, asking = Cluster(a=inventory(*gpus)), several(*sizes, policy=policy)
    if any(map(fits, itertools.product(range(len(gpus)), repeat=len(sizes)))):
        _, grants = cluster.place(asking)
        assert fits([int(grants[f"c{n}"][0][0][-1]) for n in range(len(sizes))])
    else:
        assert cluster.refusal(asking)


def test_a_hopeless_search_ends():
    nodes = {f"n{n}": inventory(*range(10000, 10016)) for n in range(50)}
    assert Cluster(**nodes).refusal(several(*range(6000, 6017))) == reasons.NOT_TOGETHER


@pytest.mark.parametrize(
    ("gpus", "asks", "reason"),
    [
        (None, {"gpumem": 4000}, reasons.NO_INVENTORY),
        (inventory(24000, mode="dra"), {"gpumem": 4000}, reasons.DRA_MODE),
        (inventory(problem="no driver"), {"gpus": 1}, "takes no GPU shares: no driver"),
        (inventory(24000), {"model": "A100"}, "no GPU with model a100"),
        (inventory(24000), {"gpus": 2}, "fewer than 2 GPUs"),
        (inventory(24000), {"gpumem": "32Gi"}, "no GPU is as large as 32768 MiB"),
        (inventory(make_gpu(healthy=False)), {"gpumem": 4000}, "no GPU is healthy"),
    ],
)
def test_reasons(gpus, asks, reason):
    assert Cluster(a=gpus).refusal(pod(**asks)) == reason


def test_a_reason_does_not_change_with_the_free_amount():
    cluster = Cluster(a=inventory(10000))
    for size in (7000, 1000):
        cluster.gpu_of(gpumem=size)
        assert cluster.refusal(pod(gpumem=4000)) == "no GPU has 4000 MiB of memory free"


def test_a_hold_counts_against_others_only_and_until_it_expires():
    cluster, first = Cluster(a=inventory(10000)), pod(gpumem=6000)
    assert cluster.filter(first).nodes == cluster.filter(first).nodes == ["a"]
    assert cluster.refusal(pod(gpumem=6000))
    assert cluster.placer.expire_holds(now=29) == 0
    assert cluster.placer.expire_holds(now=30) == 1
    assert cluster.gpu_of(gpumem=6000)
    with pytest.raises(CannotPlace, match="6000 MiB"):
        cluster.placer.commit(first, "a", now=31)


def test_bind_moves_the_hold_to_the_node_that_the_scheduler_chose():
    cluster, asking = Cluster(a=inventory(10000), b=inventory(10000)), pod(gpus=1)
    assert cluster.filter(asking).nodes == ["a", "b"]
    cluster.placer.commit(asking, "b", now=0)
    assert cluster.filter(pod(gpus=1)).nodes == ["a"]


def test_bind_notices_a_gpu_that_failed_since_filter():
    cluster, asking = Cluster(a=inventory(10000)), pod(gpus=1)
    cluster.filter(asking)
    cluster.placer.ledger.set_inventory("a", inventory(make_gpu(10000, healthy=False)))
    with pytest.raises(CannotPlace, match="healthy"):
        cluster.placer.commit(asking, "a", now=0)


def test_a_list_older_than_a_write_does_not_free_it():
    cluster = Cluster(a=inventory(10000))
    cluster.gpu_of(gpumem=6000)
    cluster.placer.keep_only(set())
    assert cluster.refusal(pod(gpumem=6000))


def test_only_a_pod_with_preferences_sees_every_node():
    cluster = Cluster(**{f"n{n}": inventory(10000) for n in range(40)})
    assert len(cluster.filter(pod(gpumem=1000)).nodes) == SHORTLIST
    assert len(cluster.filter(pod(gpumem=1000, spec=prefers("n39"))).nodes) == 40


def test_scores_keep_packing_among_the_nodes_that_a_pod_prefers():
    cluster = Cluster(a=inventory(10000), b=inventory(10000), c=inventory(10000))
    cluster.placer.commit(pod(gpumem=5000), "a", now=0)
    cluster.placer.commit(pod(gpumem=2000), "c", now=0)
    scores = cluster.placer.prioritize(pod(gpumem=1000, spec=prefers("b")), cluster.nodes, now=0)
    assert 10 == scores["a"] > scores["c"] > scores["b"] >= 0


def test_allocations_survive_nodes_that_come_go_and_change_shape():
    cluster = Cluster(a=inventory(10000))
    cluster.gpu_of(gpumem=6000)
    for count in range(300):
        cluster.placer.ledger.set_inventory(
            "a", inventory(*[10000] * (count % 7)) if count else None
        )
        cluster.placer.ledger.states()
    cluster.placer.ledger.set_inventory("a", inventory(10000))
    assert cluster.refusal(pod(gpumem=4001))
    assert cluster.gpu_of(gpumem=4000) == ("a", "gpu-0")


@pytest.mark.parametrize(
    ("limit", "recorded"), [("8000", 8000), ("50%", 12000), ("90Gi", 24000), ("10%", 0), ("4k", 0)]
)
def test_the_limit_is_recorded_for_the_gpu_that_was_chosen(limit, recorded):
    placer = Cluster(a=inventory(24000)).placer
    record = placer.commit(pod(gpumem=4000, gpumem_limit=limit), "a", now=0).encode()
    assert json.loads(record)["containers"]["app"][0].get("limitMiB", 0) == recorded


def test_what_unmanaged_processes_hold_is_not_allocated():
    cluster = Cluster(a=inventory(make_gpu(outside_mib=12032), make_gpu()))
    assert [cluster.gpu_of(gpumem=mib)[1] for mib in (16000, 11968)] == ["gpu-1", "gpu-0"]
    assert cluster.refusal(pod(gpumem=8001)) == "no GPU has 8001 MiB of memory free"
