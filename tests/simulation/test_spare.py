"""Spare pods and idle pods give way, and borrowers get room to borrow."""

import random

import pytest

from tests.simulation.lending import Lending
from tests.simulation.manifests import GPU_MIB
from tests.simulation.nodes import A10
from tests.simulation.single_pods import gpu_of
from tests.simulation.store import node_of

BORROWER = {"gpumem": 2000, "gpumem_limit": 10000}
IDLE = {"idle_timeout": "1s", "idle_action": "when-needed", "grace": 1}


@pytest.fixture
def lending(cluster):
    return Lending(cluster, random.Random(0))


def places(pods, *names):
    return {(node_of(pods[name]), gpu_of(pods[name])) for name in names}


@pytest.mark.parametrize("policy", ["packed", "binpack", "spread"])
def test_borrowers_go_where_they_can_reach_their_limits(cluster, pods, policy):
    cluster.configure(default_policy=policy)
    cluster.add_nodes(2, gpus=3)
    for name in "abcdef":
        pods.run(name, **BORROWER)
    assert len(places(pods, *"abcdef")) == 6
    # A limit never keeps a pod waiting.
    pods.run("g", **BORROWER)


def test_a_borrower_joins_the_one_that_is_measured_to_use_less(cluster, pods, lending):
    cluster.add_nodes(gpus=2)
    for name, part in (("hungry", 1), ("modest", 0.3)):
        pods.run(name, **BORROWER)
        lending.hold(pods[name], part)
    cluster.wait(10)
    pods.run("new", **BORROWER)
    assert places(pods, "new") == places(pods, "modest")


def test_a_share_with_no_limit_is_packed_beside_a_borrower(cluster, pods):
    cluster.add_nodes(gpus=2)
    pods.run("borrower", **BORROWER)
    pods.run("plain", gpumem=8000)
    pods.run("tight", policy="binpack", **BORROWER)
    assert len(places(pods, "borrower", "plain", "tight")) == 1


def test_of_equal_gpus_a_share_takes_one_with_no_spare_pod(cluster, pods, lending):
    cluster.add_nodes(2, gpus=2)
    cluster.wait(5)
    pods.run("spare", spare="true", gpumem=4000)
    for name in "ab":
        pods.run(name, gpus=1)
    cluster.wait(5)
    assert not pods.leaving


def test_a_spare_pod_reserves_nothing_and_neither_asks_for_a_node_nor_keeps_one(
    cluster, pods, lending
):
    pool = {
        "gpus": [A10 | {"count": 1}],
        "cpu": "8",
        "memory": "512Gi",
        "maxNodes": 1,
        "nodeSelector": {"pool": "grown"},
    }
    cluster.configure(pools={"grown": pool}, reserve_after_seconds=1)
    pods.create("spare", spare="true", gpumem=4000)
    cluster.wait(120)
    assert not cluster.store.all("nodes")

    pods.create("share", gpumem=GPU_MIB // 2)
    pods.wait_until_bound("share", "spare", within=120)
    pods.create_pending("large", spare="true", gpumem=GPU_MIB)
    cluster.wait(30)
    assert not cluster.events("GPUReserved")
    pods.release("share", "large")
    cluster.wait_until(lambda: pods.bound <= {"spare"}, within=120)


def test_spare_memory_counts_towards_no_guarantee(cluster, pods, lending):
    cluster.add_nodes()
    cluster.add_team("owner", guarantee=GPU_MIB)
    cluster.wait(5)
    # No share of this namespace could start, since all of the room is guaranteed.
    pods.run("outsider", spare="true", gpumem=4000, grace=1)
    pods.run("own", namespace="owner", spare="true", gpumem=8000, grace=1)
    pods.create("whole", namespace="owner", gpus=1)
    pods.wait_until_bound("whole", within=1)
    cluster.wait_until(lambda: pods.bound == {"whole"})


def test_an_idle_gang_goes_only_when_all_of_it_is_idle(cluster, pods):
    cluster.add_nodes(2)
    for name in "ab":
        pods.create(name, gpus=1, gang="pair", gang_size=2, **IDLE)
    pods.wait_until_bound(*"ab")
    cluster.wait(5)
    cluster.nodes.set_idle(pods["b"], False)
    pods.create_pending("job", gpumem=1000)
    cluster.wait(30)
    assert not cluster.evicted

    cluster.nodes.set_idle(pods["b"])
    pods.wait_until_bound("job")
    assert sorted(cluster.evicted) == ["a", "b"]


def test_an_idle_pod_goes_before_a_less_important_one_that_works(cluster, pods):
    cluster.add_nodes(gpus=2)
    pods.run("idle", gpus=1, priority=1000, **IDLE)
    pods.run("working", gpus=1, grace=1)
    cluster.wait(5)
    pods.create("job", gpus=1, priority=100)
    pods.wait_until_bound("job")
    assert cluster.evicted == ["idle"]


def test_an_idle_pod_stays_if_its_replacement_would_take_the_room_back(cluster, pods):
    cluster.add_nodes(gpus=2)
    cluster.add_team("owner", guarantee=GPU_MIB)
    cluster.add_team("default", weight=1)
    cluster.run("guaranteed", namespace="owner", gpus=1, **IDLE)
    important = cluster.run("important", gpus=1, priority=100, **IDLE)
    important.scale(2)
    pods.create_pending("job", gpus=1)
    cluster.wait(30)
    assert not cluster.evicted

    pods.create("equal", gpus=1, priority=100)
    pods.wait_until_bound("equal")
    assert cluster.evicted == ["important-0"]


def test_spare_pods_go_for_cpu_that_they_took_after_the_node_was_offered(cluster, pods, lending):
    cluster.add_nodes(gpus=2, cpu=8)
    pods.run("first", gpus=1)
    pods.create_pending("large", gpus=2, cpu=6)
    pods.run("spare", gpumem=1000, spare="true", cpu=4, grace=1)
    pods.release("first")
    pods.wait_until_bound("large")
