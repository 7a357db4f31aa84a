"""The GPUs of a burst are chosen ahead of the scheduler, and nothing else changes."""

import pytest

from tests.simulation.cluster import simulated_cluster
from tests.simulation.history import ALLOCATION
from tests.simulation.manifests import HOST, never_preempting
from tests.simulation.store import annotations_of, node_of

SIZES = 3000, 9000, 5000, 12000, 2000


def preferring(node):
    term = {"matchExpressions": [{"key": HOST, "operator": "In", "values": [node]}]}
    preferred = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": term}]
    }
    return lambda spec: spec.update(affinity={"nodeAffinity": preferred})


def prepare(cluster, nodes=4, least=1, **shape):
    """Leaves the scheduler busy for a second, so that the next pods are a burst."""
    cluster.configure(nominates_from_nodes=least)
    names = cluster.add_nodes(nodes, **shape)
    cluster.run("first", gpumem=1000).scale(0)
    cluster.wait(10)
    cluster.scheduler.pause(1)
    return names


def nominated(cluster):
    return [pod for pod in cluster.store.all("pods") if pod["status"].get("nominatedNodeName")]


def was_nominated(pod):
    return "scheduling.gpuslice.io/nominated" in annotations_of(pod)


def test_each_pod_gets_the_gpu_that_it_would_have_got():
    def outcome(least):
        with simulated_cluster(1) as cluster:
            prepare(cluster, nodes=70, least=least)
            burst = []
            for number in range(100):
                burst.append(
                    cluster.deploy(f"p{number}", gpumem=SIZES[number % 5], policy="binpack")
                )
                cluster.wait(0.005)
            cluster.settle()
            pods = [pod for workload in burst for pod in workload.running]
            rooms = [(node_of(pod), annotations_of(pod)[ALLOCATION]) for pod in pods]
            return rooms, sum(map(was_nominated, pods))

    (with_them, count), (without, none) = outcome(1), outcome(0)
    assert (len(with_them), count > 90, none) == (100, True, 0)
    assert with_them == without


@pytest.mark.parametrize(("pods", "least"), [(1, 1), (7, 1), (30, 5)])
def test_few_pods_and_small_fleets_cost_no_further_write(cluster, pods, least):
    prepare(cluster, least=least)
    burst = cluster.run("burst", pods, gpumem=1000)
    assert not any(map(was_nominated, burst.running))


def test_a_pod_with_a_preference_is_neither_nominated_nor_overtaken(cluster):
    nodes = prepare(cluster, nodes=12)
    early = cluster.deploy("early", 11, gpus=1)
    cluster.wait(0.3)
    choosy = cluster.deploy("choosy", gpus=1, rules=[preferring(nodes[0])])
    cluster.wait(0.3)
    late = cluster.deploy("late", 12, gpus=1)
    cluster.settle()

    assert sum(map(was_nominated, early.running)) == 10
    assert [was_nominated(pod) for pod in choosy.running] == [False]
    assert not late.running


def burst_with_nominations(cluster, **options):
    """Fills the fleet with nominations, and then holds the scheduler up."""
    burst = cluster.deploy("burst", 12, gpus=1, **options)
    cluster.wait_until(lambda: nominated(cluster))
    cluster.scheduler.pause(3)
    cluster.wait(1)
    assert len(nominated(cluster)) >= 10
    return burst


def test_a_more_important_newcomer_takes_nominated_room_and_evicts_nobody(cluster):
    prepare(cluster, nodes=12)
    burst = burst_with_nominations(cluster)
    urgent = cluster.deploy("urgent", 3, gpus=1, priority=100, gang=True)
    cluster.settle()

    assert (len(urgent.running), len(burst.running), cluster.evicted) == (3, 9, [])


def test_a_lowered_quota_holds_against_nominations(cluster):
    prepare(cluster, nodes=12)
    burst = burst_with_nominations(cluster)
    cluster.add_team("default", quota=5 * 16000)
    cluster.settle()

    assert (len(burst.running), nominated(cluster)) == (5, [])


@pytest.mark.parametrize("has_crashed", [False, True])
def test_a_nomination_does_not_outlive_its_hold(cluster, has_crashed):
    prepare(cluster, nodes=12)
    burst_with_nominations(cluster, rules=[never_preempting])
    cluster.scheduler.pause(100)
    if has_crashed:
        cluster.crash()
    cluster.wait_until(lambda: not nominated(cluster), within=5 if has_crashed else 31)


def test_a_wrong_guess_costs_only_the_ordinary_path(cluster):
    prepare(cluster, nodes=24)
    burst = burst_with_nominations(cluster)
    closed = {pod["status"]["nominatedNodeName"] for pod in nominated(cluster)[1:]}
    for node in closed:
        cluster.cordon(node)
    cluster.wait_until_running(burst, within=4)
    assert sum(node_of(pod) in closed for pod in burst.running) <= 1
