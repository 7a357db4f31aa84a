"""Teams get their fair share: from freed room, by evening out, and over time."""

import random

import pytest

from tests.seeds import seeds
from tests.simulation.cluster import simulated_cluster
from tests.simulation.manifests import GPU_MIB, HOST, on_nodes
from tests.simulation.teams import namespace_of


def flood(cluster, namespace, pods, **options):
    workload = cluster.deploy(namespace, pods, namespace=namespace, **{"gpus": 1} | options)
    cluster.wait(3)
    return workload


def end(cluster, workload, count):
    """Ends some of its pods one by one, and each is replaced."""
    for pod in workload.running[:count]:
        cluster.delete(pod)
        cluster.wait(4)


def counts(*workloads):
    return [len(workload.running) for workload in workloads]


@pytest.mark.parametrize("guarantee", [None, 5 * GPU_MIB])
def test_three_teams_that_flood_the_fleet_share_what_comes_free(cluster, guarantee):
    cluster.add_nodes(5, gpus=8)
    for team in "abc":
        cluster.add_team(team, guarantee=guarantee)
    first, *others = (flood(cluster, team, 45) for team in "abc")
    cluster.wait(10)
    assert len(first.running) == (30 if guarantee else 40)

    end(cluster, first, 30)

    assert sorted(counts(first, *others)) == [13, 13, 14]
    assert len(cluster.evicted) == (10 if guarantee else 0)


def test_a_team_that_wants_little_has_its_turn_as_often_as_one_that_wants_much(cluster):
    cluster.add_nodes(2, gpus=8)
    first, much, little = flood(cluster, "a", 16), flood(cluster, "b", 30), flood(cluster, "c", 3)
    end(cluster, first, 4)
    assert counts(first, much, little) == [12, 2, 2]


def test_with_the_order_oldest_the_first_team_keeps_all(cluster):
    cluster.configure(is_fair=False)
    cluster.add_nodes(gpus=4)
    first, second = flood(cluster, "a", 8), flood(cluster, "b", 8)
    end(cluster, first, 4)
    assert counts(first, second) == [4, 0]


def test_a_higher_priority_comes_before_the_fair_share(cluster):
    cluster.configure(preempts=False)
    cluster.add_nodes(gpus=4)
    first, second = flood(cluster, "a", 8, priority=1), flood(cluster, "b", 8)
    end(cluster, first, 2)
    assert counts(first, second) == [4, 0]


def test_the_order_holds_when_the_cpu_is_full_too(cluster):
    cluster.add_nodes(2, gpus=4, cpu=32)
    first, second = flood(cluster, "a", 16, cpu=7), flood(cluster, "b", 16, cpu=7)
    end(cluster, first, 6)
    cluster.wait(15)
    assert counts(first, second) == [4, 4]


def test_a_team_is_measured_by_cores_if_it_takes_more_of_those(cluster):
    cluster.add_nodes(2, gpus=4)
    first = flood(cluster, "a", 40, gpumem=4000, gpucores=25)
    second = flood(cluster, "b", 40, gpumem=100, gpucores=25)
    end(cluster, first, 24)
    assert counts(first, second) == [16, 16]


@pytest.mark.parametrize("changes_leader", [False, True])
def test_two_teams_whose_jobs_need_the_whole_fleet_take_turns(cluster, changes_leader):
    cluster.configure(reserve_after_seconds=10)
    cluster.add_nodes(2, gpus=4)
    jobs = []
    for team in "aaabbb":
        jobs.append(cluster.deploy(f"job{len(jobs)}", 2, namespace=team, gang=True, gpus=4))
        cluster.wait(2)
    order = ""
    while jobs:
        cluster.wait_until(lambda: any(job.is_running for job in jobs))
        (job,) = (job for job in jobs if job.is_running)
        # Each job is a little longer, so that the past is never level.
        cluster.wait(40 + 10 * len(order))
        if changes_leader:
            cluster.fail_over(overlap=0)
            cluster.wait(5)
        job.scale(0)
        jobs.remove(job)
        order += job.namespace
    assert order == "ababab"


@pytest.mark.parametrize(("half_life", "expected"), [(0, [6, 6]), (60, [4, 8])])
def test_past_use_lowers_a_weight(cluster, half_life, expected):
    cluster.configure(half_life_seconds=half_life, min_run_seconds=0)
    cluster.add_nodes(3, gpus=4)
    for team in "ab":
        cluster.add_team(team, weight=1)
    first = flood(cluster, "a", 12)
    cluster.wait(60)
    second = flood(cluster, "b", 12)
    cluster.wait(3)
    assert counts(first, second) == expected


def test_past_use_never_lowers_a_guarantee(cluster):
    cluster.configure(half_life_seconds=10, min_run_seconds=0)
    cluster.add_nodes(2, gpus=4)
    cluster.add_team("a", weight=1, guarantee=6 * GPU_MIB)
    cluster.add_team("b", weight=100)
    first = flood(cluster, "a", 8)
    cluster.wait(100)
    second = flood(cluster, "b", 8)
    end(cluster, first, 4)
    assert counts(first, second) == [6, 2]


def test_evening_out_waits_for_the_minimum_run_time_and_needs_a_weight_on_both_sides(cluster):
    cluster.configure(min_run_seconds=100)
    cluster.add_nodes(2, gpus=4)
    cluster.add_team("b", weight=3)
    first, second = flood(cluster, "a", 8), flood(cluster, "b", 8)
    cluster.wait(150)
    assert cluster.evicted == []

    first.scale(0)
    second.scale(0)
    cluster.add_team("a", weight=1)
    first.scale(8)
    cluster.wait_until_running(first)
    second.scale(8)
    cluster.wait(95)
    assert cluster.evicted == []
    cluster.wait(20)
    assert (counts(first, second), len(cluster.evicted)) == ([2, 6], 6)
    assert "above its fair share" in cluster.events("Preempted")[0].detail


@pytest.mark.parametrize(("asks", "evicted"), [({}, 1), ({"gpus": 2}, 0), ({"priority": -1}, 0)])
def test_a_team_evicts_only_if_it_then_has_no_more_and_is_no_less_important(cluster, asks, evicted):
    cluster.configure(min_run_seconds=0)
    cluster.add_nodes(gpus=3)
    for team in "ab":
        cluster.add_team(team, weight=1)
    flood(cluster, "a", 3)
    flood(cluster, "b", 3, **asks)
    cluster.settle()
    assert len(cluster.evicted) == evicted


def test_a_team_evens_out_within_its_departments_ceiling(cluster):
    cluster.configure(min_run_seconds=0)
    cluster.add_nodes(4, gpus=4)
    cluster.add_team("research", weight=1, quota=6 * GPU_MIB)
    for team in "ab":
        cluster.add_team(team, parent="research")
    first, second = flood(cluster, "a", 8), flood(cluster, "b", 8)
    cluster.settle()
    assert (counts(first, second), len(cluster.evicted)) == ([3, 3], 3)


def test_a_team_above_its_share_keeps_no_gpus_reserved_against_one_below(cluster):
    cluster.configure(reserve_after_seconds=10)
    (node,) = cluster.add_nodes(gpus=4)
    small = flood(cluster, "a", 4)
    cluster.deploy("large", namespace="a", gpus=4)
    cluster.wait_until(lambda: cluster.events("GPUReserved"))
    other = flood(cluster, "b", 1, rules=[on_nodes({HOST: node})])
    end(cluster, small, 1)
    assert counts(other) == [1]


def test_a_large_pod_does_not_starve_between_two_teams_that_are_always_at_their_share(cluster):
    cluster.configure(reserve_after_seconds=10)
    cluster.add_nodes(4, gpus=4)
    streams = [flood(cluster, team, 20, lifetime=20) for team in "ab"]
    cluster.wait(60)
    large = cluster.deploy("large", namespace="a", gpus=4)
    cluster.wait_until_running(large, within=200)
    assert min(counts(*streams)) >= 3


def fair_gpus(gpus, children, stated):
    """Gives each team its guarantee, and the rest by weight. All want more than they can get."""

    def floor(name):
        beneath = sum(map(floor, children.get(name, ())))
        return max(stated[name]["guarantee"] // GPU_MIB, beneath)

    shares, left = {}, [("", gpus)]
    for department, amount in left:
        names = children.get(department, ())
        rest = amount - sum(map(floor, names))
        for name in names:
            part = stated[name]["weight"] / sum(stated[other]["weight"] for other in names)
            shares[name] = floor(name) + rest * part
            left.append((name, shares[name]))
    return shares


@pytest.mark.parametrize("seed", seeds(24, quick=4))
def test_saturated_teams_end_within_one_pod_of_their_shares_and_never_evict_in_turn(seed):
    chance, children, stated = random.Random(seed), {}, {}
    for name in "abcdefg"[: chance.randint(2, 7)]:
        parent = chance.choice(["", "", *stated])
        children.setdefault(parent, []).append(name)
        guarantee, weight = chance.choice([0, 0, 1, 2]) * GPU_MIB, chance.choice([1, 1, 2, 5, 10])
        stated[name] = {"guarantee": guarantee, "weight": weight, "parent": parent or None}
    teams = [name for name in stated if name not in children]
    chance.shuffle(teams)
    with simulated_cluster(seed, skips_backoff=False) as cluster:
        cluster.configure(min_run_seconds=0, half_life_seconds=0, reserve_after_seconds=0)
        gpus = 4 * len(cluster.add_nodes(chance.randint(4, 6), gpus=4))
        for name, own in stated.items():
            cluster.add_team(name, **own)
        workloads = []
        for team in teams:
            last = cluster.loop.now
            workloads.append(flood(cluster, team, gpus))
            cluster.wait(20)
        if seed % 2:
            cluster.crash()
            cluster.wait(15)
        for workload in workloads:
            end(cluster, workload, 3)
        evicted = len(cluster.evicted)
        cluster.settle()

        fair = fair_gpus(gpus, children, stated)
        assert counts(*workloads) == pytest.approx([fair[team] for team in teams], abs=1)
        assert len(cluster.evicted) == evicted
        losers = {namespace_of(gone.pod) for gone in cluster.history.evictions if gone.at > last}
        takers = {namespace_of(e.pod) for e in cluster.events("GPUReclaiming") if e.at > last}
        assert not losers & takers
