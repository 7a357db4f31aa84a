"""Gangs stay close together, whichever way they get their room."""

import pytest

from tests.simulation.manifests import GPU_MIB, HOST, RACK, ZONE, apart_from, on_nodes
from tests.simulation.nodes import A10
from tests.simulation.store import labels_of, name_of, node_of

URGENT = 100
WITHIN = {"gang": True, "gang_within": RACK}
EITHER_WAY = pytest.mark.parametrize("marks", [{"gang": True}, WITHIN], ids=["near", "within"])


@pytest.fixture(autouse=True)
def _topology(cluster):
    cluster.configure(topology=(ZONE, RACK))


def add_racks(cluster, gpus=1, zone="east", **nodes):
    for rack, count in nodes.items():
        cluster.add_nodes(count, gpus=gpus, labels={ZONE: zone, RACK: rack})


def fill(cluster, name, rack, replicas=1, **asks):
    return cluster.run(name, replicas, rules=[on_nodes({RACK: rack})], **{"gpus": 1} | asks)


def places(cluster, workload, key=RACK):
    nodes = (cluster.store.get("nodes", ("", node_of(pod))) for pod in workload.running)
    return {labels_of(node).get(key) for node in nodes}


@EITHER_WAY
@pytest.mark.parametrize("policy", ["packed", "binpack", "spread"])
def test_a_gang_takes_the_fullest_rack_that_holds_it(cluster, marks, policy):
    add_racks(cluster, a=1, b=4, c=2, d=1)
    assert places(cluster, cluster.run("job", 2, gpus=1, policy=policy, **marks)) == {"c"}


def test_a_gang_that_no_rack_holds_takes_few_racks_of_one_zone(cluster):
    add_racks(cluster, zone="west", a=2, b=2)
    add_racks(cluster, a=1, b=1, c=3, d=1, e=2)
    job = cluster.run("job", 5, gang=True, gpus=1)
    assert (places(cluster, job, ZONE), places(cluster, job)) == ({"east"}, {"c", "e"})


def test_a_rack_that_only_seems_to_have_room_is_passed_over(cluster):
    add_racks(cluster, gpus=2, a=1, b=2)
    assert places(cluster, cluster.run("job", 2, gpus=1, rules=[apart_from("job")], **WITHIN)) == {
        "b"
    }


def test_a_gang_can_prefer_a_label_of_its_own(cluster):
    for board in "abb":
        cluster.add_nodes(labels={"board": board})
    job = cluster.run("job", 2, gang=True, gang_near="board", gpus=1)
    assert places(cluster, job, "board") == {"b"}


def test_a_launcher_must_join_only_a_required_rack(cluster):
    cluster.add_nodes(gpus=0)
    add_racks(cluster, a=2, b=3)
    for name, marks, expected in (("near", {}, None), ("within", {"gang_within": RACK}, "b")):
        launcher = cluster.deploy(f"{name}-launcher", gang=name, gang_size=3, cpu=1)
        workers = cluster.run(name, 2, gang=name, gang_size=3, gpus=1, **marks)
        assert (len(places(cluster, workers)), places(cluster, launcher)) == (1, {expected})


def test_a_required_rack_is_waited_for(cluster):
    cluster.add_nodes(2)
    add_racks(cluster, a=2, b=1)
    other = fill(cluster, "other", "a")
    job = cluster.deploy("job", 2, gpus=1, **WITHIN)
    cluster.wait(30)
    assert job.running == []

    other.scale(0)
    cluster.wait_until_running(job)
    assert places(cluster, job) == {"a"}


@pytest.mark.parametrize("size", [1, 2])
def test_further_members_keep_to_the_rack_under_a_new_leader(cluster, size):
    add_racks(cluster, a=3, b=4)
    job = cluster.deploy("job", 2, gpus=1, gang="job", gang_size=size, gang_within=RACK)
    cluster.wait_until_running(job)
    (rack,) = places(cluster, job)
    cluster.crash()
    job.scale(6)
    cluster.wait(30)
    assert (places(cluster, job), len(job.running)) == ({rack}, {"a": 3, "b": 4}[rack])


@EITHER_WAY
def test_a_replacement_returns_to_the_rack(cluster, marks):
    add_racks(cluster, a=3, b=1)
    job = cluster.run("job", 2, gpus=1, **marks)
    lost = job.running[0]
    cluster.cordon(node_of(lost))
    cluster.delete(lost)
    cluster.wait_until_running(job)
    assert places(cluster, job) == {"a"}


def test_a_victim_keeps_its_gang_in_the_rack_until_it_is_terminating(cluster):
    add_racks(cluster, a=1)
    job = cluster.run("job", gang="job", gang_size=1, gang_within=RACK, gpus=1)
    add_racks(cluster, b=1)
    faults = cluster.network.planned_faults
    faults["job-0", "eviction"] = "lost"
    cluster.deploy("urgent", gpus=1, priority=URGENT, rules=[on_nodes({RACK: "a"})])
    cluster.wait_until(lambda: not faults)

    job.scale(2)
    cluster.wait_until(lambda: cluster.evicted or len(job.running) > 1)
    assert (cluster.evicted, len(job.pending)) == (["job-0"], 1)


@EITHER_WAY
def test_preemption_clears_the_cheapest_rack(cluster, marks):
    add_racks(cluster, a=3, b=3, c=3)
    fill(cluster, "three", "a", 3)
    fill(cluster, "two", "b", 2, grace=20)
    fill(cluster, "dearer", "c", 2, priority=10)

    job = cluster.run("job", 3, gpus=1, priority=URGENT, **marks)

    assert (places(cluster, job), sorted(cluster.evicted)) == ({"b"}, ["two-0", "two-1"])


def test_a_gang_waits_for_all_of_the_rack_that_is_cleared_for_it(cluster):
    add_racks(cluster, a=2, b=1)
    fill(cluster, "quick", "a", grace=1)
    fill(cluster, "slow", "a", grace=30)
    other = fill(cluster, "other", "b", priority=URGENT)
    job = cluster.deploy("job", 2, gang=True, gpus=1, priority=URGENT)
    cluster.wait_until(lambda: len(cluster.evicted) == 2)
    other.scale(0)
    cluster.wait_until_running(job)
    assert places(cluster, job) == {"a"}


def test_nobody_is_evicted_for_a_rack_that_is_only_preferred(cluster):
    add_racks(cluster, a=2, b=1)
    fill(cluster, "low", "a")
    job = cluster.run("job", 2, gang=True, gpus=1, priority=URGENT)
    assert (places(cluster, job), cluster.evicted) == ({"a", "b"}, [])


def test_a_guarantee_is_reclaimed_within_one_rack(cluster):
    add_racks(cluster, a=2, b=2, c=1)
    cluster.add_team("owner", guarantee=2 * GPU_MIB)
    cluster.add_team("borrower", guarantee=0)
    fill(cluster, "two", "a", 2, namespace="borrower")
    fill(cluster, "one", "b", namespace="borrower")
    job = cluster.run("job", 2, gpus=1, namespace="owner", **WITHIN)
    assert (places(cluster, job), cluster.evicted) == ({"b"}, ["one-0"])


def test_a_pod_is_moved_out_of_a_rack_for_a_gang(cluster):
    add_racks(cluster, a=2)
    web = cluster.run("web", gpumem="25%", movable="true")
    add_racks(cluster, b=1)
    job = cluster.run("job", 2, gpus=1, **WITHIN)
    cluster.wait_until_running(web)
    assert (places(cluster, job), places(cluster, web)) == ({"a"}, {"b"})


@EITHER_WAY
def test_gpus_are_reserved_within_one_rack(cluster, marks):
    cluster.configure(reserve_after_seconds=10)
    add_racks(cluster, a=1, b=2, c=1)
    in_the_way = {rack: fill(cluster, rack, rack, count) for rack, count in (("b", 2), ("c", 1))}
    job = cluster.deploy("job", 2, gpus=1, **marks)
    cluster.wait_until(lambda: cluster.events("GPUReserved"))

    in_the_way["b"].scale(1)
    later = cluster.deploy("later", gpumem=1000, rules=[on_nodes({RACK: "b"})])
    cluster.wait(5)
    assert later.running == []
    in_the_way["b"].scale(0)
    cluster.wait_until_running(job)
    assert marks is not WITHIN or places(cluster, job) == {"b"}


@EITHER_WAY
def test_new_nodes_come_in_the_rack_that_needs_the_fewest(cluster, marks):
    pools = {
        rack: {
            "gpus": [A10 | {"count": 1}],
            "cpu": "64",
            "maxNodes": most,
            "nodeSelector": {RACK: rack},
        }
        for rack, most in (("a", 2), ("b", 4), ("c", 4))
    }
    cluster.configure(pools=pools)
    cluster.add_nodes(labels={RACK: "c"})
    job = cluster.deploy("job", 3, gpus=1, **marks)
    cluster.wait_until_running(job, within=200)
    assert (places(cluster, job), len(cluster.store.all("nodes"))) == ({"c"}, 3)


def test_no_node_is_asked_for_in_a_domain_that_no_pool_has(cluster):
    cluster.configure(pools={"any": {"gpus": [A10], "nodeSelector": {"pool": "any"}}})
    cluster.add_nodes()
    cluster.deploy("job", 2, gpus=1, **WITHIN)
    cluster.wait_until(lambda: cluster.events("GPUNodeNotRequested"))
    assert "must share one rack" in cluster.events("GPUNodeNotRequested")[0].detail


@pytest.mark.parametrize("policy", ["packed", "binpack"])
def test_single_pods_fill_the_rack_that_is_in_use(cluster, policy):
    add_racks(cluster, a=3, b=3, c=3)
    fill(cluster, "first", "b")
    assert places(cluster, cluster.run("small", 4, gpumem="50%", policy=policy)) == {"b"}


def test_binpack_still_keeps_a_large_node_whole(cluster):
    add_racks(cluster, gpus=2, a=1)
    add_racks(cluster, b=3)
    assert places(cluster, cluster.run("small", gpumem="50%", policy="binpack")) == {"b"}


def test_linked_gpus_are_waited_for_and_cleared(cluster, pods):
    cluster.add_nodes(gpus=2)
    (node,) = cluster.add_nodes(gpus=4, gpu=A10 | {"links": 2})
    for gpu in ("gpu-0", "gpu-2"):
        pods.run(gpu, gpus=1, gpu_id=gpu, grace=1, rules=[on_nodes({HOST: node})])
    pods.create("pair", gpus=2, links="required")
    pods.wait_until_refused("pair", "joined by NVLink")

    pods.create("urgent", gpus=2, links="required", priority=URGENT)
    pods.wait_until_bound("urgent")
    (stays,) = {"gpu-0", "gpu-2"} & pods.bound
    record = pods["urgent"]["metadata"]["annotations"]["gpuslice.io/allocation"]
    taken = {f"gpu-{number}" for number in range(4) if f"gpu-{number}" in record}
    assert taken == ({"gpu-2", "gpu-3"} if stays == "gpu-0" else {"gpu-0", "gpu-1"})
    assert name_of(pods["pair"]) not in pods.bound
