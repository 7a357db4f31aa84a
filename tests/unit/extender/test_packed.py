"""What the packed policy learns, and what it does with that."""

import random
import warnings
from collections import Counter

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from extender.watches.event_handlers import PodHandler
from extender.web.nodenames import node_names
from gpuslice.gpus.inventory import DEFAULT_MAX_CONTAINERS
from gpuslice.objects.resources import Footprint, footprint_of
from gpuslice.scheduling.placement.packed.demand import REMEMBERED, History
from gpuslice.scheduling.placement.packed.fragmentation import _ways_to_fill, expected_fill
from gpuslice.scheduling.placer import SHORTLIST
from tests.builders import container, inventory, make_gpu, pod
from tests.seeds import examples
from tests.unit.extender.cluster import Cluster


def asking(cpu=0, ram="0", **asks):
    resources = {"requests": {"cpu": str(cpu), "memory": ram}}
    return pod(spec={"containers": [container(resources=resources)]}, **asks)


def node(*gpus, cpu=64, ram_gib=512):
    return inventory(*gpus, cpu_milli=cpu * 1000, ram_mib=ram_gib << 10)


def teach(cluster, times, **asks):
    """Pods that the scheduler could offer no node."""
    for _ in range(times):
        cluster.placer.filter(asking(**asks), [], now=0)


def put(cluster, where, **asks):
    cluster.placer.commit(asking(**asks), where, now=0)


def test_it_leaves_a_gap_that_the_usual_request_fills():
    def choice(policy):
        cluster = Cluster(tight=node(10000), loose=node(10000))
        teach(cluster, 200, gpumem=4000)
        put(cluster, "tight", gpumem=6000)
        put(cluster, "loose", gpumem=4000)
        return cluster.gpu_of(gpumem=2000, policy=policy)[0]

    assert (choice("packed"), choice("binpack")) == ("loose", "tight")


def test_memory_and_cores_are_weighed_apart():
    cluster = Cluster(short_of_cores=node(10000), short_of_memory=node(10000))
    for memory, cores in ((1000, 10), (2000, 20), (1000, 30), (3000, 10)):
        teach(cluster, 50, gpumem=memory, gpucores=cores)
    put(cluster, "short_of_cores", gpumem=1000, gpucores=60)
    put(cluster, "short_of_memory", gpumem=6000, gpucores=10)
    hungry = pod(gpumem=3000, gpucores=5)
    assert cluster.filter(hungry).nodes[0] == "short_of_cores"
    cluster.placer.forget(hungry.metadata.uid)
    assert cluster.filter(pod(gpumem=500, gpucores=30)).nodes[0] == "short_of_memory"


@pytest.mark.parametrize(
    ("small", "needs"), [({"cpu": 18}, {"cpu": 16}), ({"ram_gib": 72}, {"ram": "64Gi"})]
)
@pytest.mark.parametrize("gpu", [{"gpus": 1}, {}], ids=["with a GPU", "without"])
def test_a_hungry_pod_does_not_strand_a_node_s_gpus(small, needs, gpu):
    cluster = Cluster(small=node(*[16000] * 4, **small), large=node(*[16000] * 4))
    teach(cluster, 100, gpus=1, cpu=4, ram="16Gi")
    assert cluster.filter(asking(**needs, **gpu)).nodes[0] == "large"


@pytest.mark.parametrize("cpu", [0, 1, 4, 8, 12, 14, 16])
def test_pods_that_fill_a_one_gpu_node_fill_one_after_another(cpu):
    cluster = Cluster(**{f"n{n}": node(24000) for n in range(6)})
    nodes = [cluster.place(asking(cpu, f"{cpu * 7}Gi", gpumem=6000))[0] for _ in range(12)]
    assert [len(set(nodes[:count])) for count in (4, 8, 12)] == [1, 2, 3]


@pytest.mark.parametrize("size", [800, 1600, 4000, 4096, 5600, 8000, 12000, 20000, 36000])
@pytest.mark.parametrize("cores", [0, 1])
@pytest.mark.parametrize("runs", [1, pytest.param(6, marks=pytest.mark.slow)])
def test_like_pods_fill_one_gpu_after_another_whenever_the_refreshes_come(size, cores, runs):
    chance, on_a_gpu = random.Random(size), min(80000 // size, DEFAULT_MAX_CONTAINERS)
    for _ in range(runs):
        cluster, gpus = Cluster(a=node(*[80000] * 8)), Counter()
        for number in range(2 * on_a_gpu):
            each = pod(gpumem=size, gpucores=cores)
            if not number or chance.random() < 0.15:
                cluster.filter(each)
            else:
                cluster.placer.filter(each, ["a"], now=0)
            gpus[cluster.placer.commit(each, "a", now=0).containers["app"][0].gpu] += 1
        assert list(gpus.values()) == [on_a_gpu] * 2


def test_a_pod_with_no_gpu_keeps_to_nodes_with_none():
    cluster = Cluster(gpu=node(16000))
    cluster.nodes += ["plain", "other"]
    assert cluster.filter(asking(cpu=1)).nodes == ["plain", "other"]


def test_the_cpu_of_other_schedulers_pods_counts():
    cluster = Cluster(a=node(16000, 16000), b=node(16000, 16000))
    teach(cluster, 100, gpus=1, cpu=8)
    (other := asking(cpu=50)).spec.node_name = "a"
    cluster.placer.observe(other)
    assert cluster.filter(asking(gpus=1, cpu=12)).nodes[0] == "b"


def test_room_for_large_pods_is_kept():
    cluster = Cluster(four=node(*[16000] * 4), five=node(*[16000] * 5))
    teach(cluster, 50, gpus=4)
    assert cluster.gpu_of(gpus=1)[0] == "five"


@pytest.mark.parametrize("choosy", [{"model": "A100"}, {"gpumem": 30000}])
def test_scarce_gpus_are_left_to_those_who_need_them(choosy):
    cluster = Cluster(rare=node(make_gpu(40000, model="A100")), common=node(*[24000] * 4))
    teach(cluster, 50, **choosy)
    teach(cluster, 50, gpumem=8000)
    assert cluster.gpu_of(gpumem=8000)[0] == "common"


def test_a_pod_counts_once_and_old_ones_are_forgotten():
    history = History()
    for uid in ["again"] * 5 + [*map(str, range(REMEMBERED - 1))]:
        history.see(uid, None, Footprint(len(uid) > 4))
    assert sorted(count for _, count in history.shapes()) == [1, REMEMBERED - 1]
    history.see("1 more", None, Footprint())
    assert [count for _, count in history.shapes()] == [REMEMBERED]


def test_after_a_restart_it_learns_from_the_cluster():
    before, after = Cluster(a=node(10000)), Cluster(a=node(10000))
    handler = PodHandler(after.placer)
    for _ in range(2):
        allocation = before.placer.commit(bound := asking(gpumem="40%", cpu=2), "a", now=0)
        bound.metadata.annotations["gpuslice.io/allocation"] = allocation.encode()
        bound.spec.node_name = "a"
        handler.changed(bound)
    handler.record_listed_demand()
    ((shape, count),) = after.placer.packed.history.shapes()
    assert (str(shape.container.memory), shape.footprint.cpu_milli, count) == ("40%", 2000, 2)


def large_cluster(count):
    cluster = Cluster(**{f"node-{n}": node(10000 + n, 20000) for n in range(count)})
    teach(cluster, 10, gpumem=3000)
    cluster.filter(pod(gpumem=1000))
    cluster.placer.ledger.set_inventory("node-0", None)
    return cluster


@pytest.mark.parametrize("policy", ["packed", "binpack", "spread"])
@pytest.mark.parametrize("count", [480, pytest.param(1200, marks=pytest.mark.slow)])
def test_a_long_list_of_nodes_gives_the_best_of_just_those(policy, count):
    """A list of more than 256 names is long. Only the one of every fortieth name is short."""
    placer, every_name = large_cluster(count).placer, [f"node-{n}" for n in range(count + 100)]
    request = placer.request_of(pod(gpumem=3000, policy=policy))
    costs = {}
    for name in every_name:
        costs |= placer.rank_nodes(request, [name]).best()
    for step in (1, 2, 40):
        offered = every_name[::step]
        names = node_names(msgspec.Raw(msgspec.json.encode(offered)))
        alone = {name: costs[name] for name in offered if name in costs}
        best = large_cluster(count).placer.rank_nodes(request, names).best(SHORTLIST)
        assert best == pytest.approx({name: alone[name] for name in best})
        assert list(best.values()) == pytest.approx(sorted(alone.values())[:SHORTLIST])


@pytest.mark.parametrize("cpus", [1, 300], ids=["alike nodes", "unlike nodes"])
def test_what_is_kept_between_requests_changes_no_cost(cpus):
    """A short list of nodes is priced from nothing, node by node."""
    chance, linked = random.Random(cpus), make_gpu(fabric="x")
    fleet = {f"n{n}": node(linked, linked, 24000, 40000, cpu=64 + n % cpus) for n in range(300)}
    cluster, placed = Cluster(**fleet), []
    placer, halves = cluster.placer, (cluster.nodes[:150], cluster.nodes[150:])
    for turn in range(60):
        asks = {"gpumem": chance.choice([3000, 9000, 30000]), "gpus": chance.choice([1, 1, 2])}
        asks |= chance.choice([{}, {}, {"gpucores": 30}, {"gpu_id": "gpu-1", "gpus": 1}])
        each = asking(chance.choice([1, 20]), **asks)
        request, footprint = placer.request_of(each), footprint_of(each)
        whole, *parts = (placer.rank_nodes(request, n, footprint) for n in (cluster.nodes, *halves))
        costs = whole.best()
        assert costs == parts[0].best() | parts[1].best()
        for name in list(costs)[:3]:
            assert whole.allocation(name) == parts[name in halves[1]].allocation(name)
        if turn % 10 == 0:
            cluster.filter(each)
        if costs:
            placer.commit(each, chance.choice(list(costs)[:20]), now=0)
            placed.append(each.metadata.uid)
        if turn % 4 == 3:
            placer.forget(placed.pop(0))
        if turn % 25 == 24:
            placer.ledger.set_inventory(
                chance.choice(cluster.nodes), node(*[40000] * (turn % 3 + 3))
            )


def test_the_quick_sums_of_a_refresh_follow_their_definitions():
    weights, ways = np.zeros(101), [1.0]
    weights[[1, 7, 30, 100]] = 0.5, 3, 1e9, 1e40
    for filled in range(1, 101):
        ways.append(sum(weights[size] * ways[filled - size] for size in range(1, filled + 1)))
    assert _ways_to_fill(weights, 1) == pytest.approx(ways, rel=1e-12)
    fill = expected_fill(np.bincount([30, 45], minlength=101).astype(float))
    assert fill[[29, 44, 59, 74, 89, 100]] == pytest.approx([0, 30, 45, 60, 75, 90])


@pytest.mark.parametrize("odd", ["1", '["a"]', "null"])
def test_a_long_list_with_something_else_in_it_is_refused(odd):
    names = ",".join(['"node"'] * 500)
    with pytest.raises(msgspec.ValidationError):
        node_names(msgspec.Raw(f"[{names},{odd},{names}]".encode()))


nodes = st.builds(
    lambda sizes, cpu, ram: node(*sizes, cpu=cpu, ram_gib=ram),
    st.lists(st.sampled_from([0, 100, 15000, 81559]), min_size=1, max_size=3)
    | st.just([24000] * 70),
    st.sampled_from([0, 1, 64, 1000]),
    st.sampled_from([0, 1, 512]),
)
pods = st.fixed_dictionaries(
    {"gpumem": st.sampled_from([1, 4000, 70000, 900000, "1%", "37%", "100%"])},
    optional={
        "gpucores": st.sampled_from([0, 1, 60, 100]),
        "gpus": st.sampled_from([2, 66]),
        "cpu": st.sampled_from(["1m", 8, 5000]),
        "ram": st.sampled_from(["1", "64Gi"]),
    },
)


@settings(max_examples=examples(40))
@given(st.lists(nodes, min_size=1, max_size=4), st.lists(pods, max_size=8))
def test_any_fleet_and_mix_gets_sound_costs_and_the_same_nodes_fit(fleet, asks):
    cluster = Cluster(**{f"n{number}": each for number, each in enumerate(fleet)})
    with warnings.catch_warnings(action="error"):
        for each in asks:
            request = cluster.placer.request_of(asking(**each))
            costs = cluster.placer.rank_nodes(request, cluster.nodes).best()
            plain = msgspec.structs.replace(request, policy="binpack")
            assert costs.keys() == cluster.placer.rank_nodes(plain, cluster.nodes).best().keys()
            assert np.all(np.abs(list(costs.values())) < 1e4)
            cluster.filter(asking(**each))
