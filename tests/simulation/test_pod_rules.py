"""A plan respects every rule of its pods, so that nobody is evicted in vain."""

from tests.simulation.cluster import simulated_cluster
from tests.simulation.manifests import (
    HOST,
    RACK,
    ZONE,
    apart_from,
    host_port,
    near,
    on_nodes,
    spread,
)
from tests.simulation.node_filters import REQUIRED

URGENT = 100


def add_in_turn(cluster, label, values, **shape):
    return [cluster.add_nodes(labels={label: value}, **shape)[0] for value in values]


def test_a_gang_that_needs_one_zone_evicts_in_one_zone(cluster):
    nodes = add_in_turn(cluster, ZONE, "abab")
    # The youngest, which make the best victims, are in different zones.
    for node in nodes:
        cluster.run(f"on-{node}", gpus=1, rules=[on_nodes({HOST: node})])
        cluster.wait(2)

    gang = cluster.deploy("gang", 2, gang=True, gpus=1, priority=URGENT, rules=[near("gang", ZONE)])
    cluster.wait(100)

    assert (len(cluster.evicted), len(gang.running)) == (2, 2)


def test_a_gang_that_no_rack_can_hold_evicts_nobody(cluster):
    add_in_turn(cluster, RACK, "aabb")
    cluster.run("low", 4, gpus=1)

    cluster.deploy("gang", 4, gang=True, gpus=1, priority=URGENT, rules=[near("gang", RACK)])
    cluster.wait(240)

    assert cluster.evicted == []


def test_a_gang_whose_members_share_a_host_port_evicts_nobody_on_one_node(cluster):
    cluster.add_nodes(gpus=2)
    cluster.run("low", 2, gpus=1)

    cluster.deploy("gang", 2, gang=True, gpus=1, priority=URGENT, rules=[host_port(8080)])
    cluster.wait(100)

    assert cluster.evicted == []


def test_a_gang_clears_a_rack_although_the_free_gpus_of_two_racks_would_hold_it(cluster):
    for node in add_in_turn(cluster, RACK, "aabb")[::2]:
        cluster.run(f"on-{node}", gpus=1, rules=[on_nodes({HOST: node})])

    gang = cluster.deploy("gang", 2, gang=True, gpus=1, priority=URGENT, rules=[near("gang", RACK)])
    cluster.wait(100)

    assert (len(cluster.evicted), len(gang.running)) == (1, 2)


def test_replicas_that_avoid_each_other_evict_one_pod_on_each_node(cluster):
    for node in cluster.add_nodes(4, gpus=4):
        cluster.run(f"on-{node}", 4, gpus=1, rules=[on_nodes({HOST: node})])
        cluster.wait(2)

    urgent = cluster.deploy("urgent", 4, gpus=1, priority=URGENT, rules=[apart_from("urgent")])
    cluster.wait(100)

    assert (len(cluster.evicted), len(urgent.running)) == (4, 4)


def test_replicas_evict_only_for_as_many_as_the_cpus_can_run(cluster):
    cluster.add_nodes(gpus=4, cpu=96)
    cluster.run("low", 4, gpus=1, cpu=1)

    urgent = cluster.deploy("urgent", 4, gpus=1, cpu=60, priority=URGENT)
    cluster.wait(100)

    assert (len(cluster.evicted), len(urgent.running)) == (1, 1)


def test_workers_that_must_be_near_their_leader_start_with_it(cluster):
    cluster.add_nodes(gpus=8)
    member = {"gang": "job", "gang_size": 4, "gpus": 1}

    workers = cluster.deploy("worker", 3, **member, rules=[near("leader", HOST)])
    leader = cluster.deploy("leader", **member)
    cluster.wait(400, until=lambda: leader.is_running and workers.is_running)

    assert (len(leader.running), len(workers.running)) == (1, 3)


def test_a_gang_that_can_never_fit_evicts_nobody_while_other_pods_are_filtered():
    # Each step of a search then takes a whole slice, and calls come between the steps.
    with simulated_cluster(seconds_per_read=0.004) as cluster:
        cluster.add_nodes(2, gpus=2)
        cluster.run("low", 4, gpus=1)

        cluster.deploy("gang", 3, gang=True, gpus=2, priority=URGENT)
        for number in range(100):
            # Each new pod makes the scheduler ask about the members again.
            cluster.deploy(f"other-{number}", gpus=1).scale(0)
            cluster.wait(cluster.chance.uniform(0.05, 0.3))

        assert cluster.evicted == []


def test_spread_replicas_keep_their_room_while_one_zone_is_slower_to_clear(cluster):
    add_in_turn(cluster, ZONE, "ab", gpus=2)
    for zone, grace in (("a", 1), ("b", 20)):
        cluster.run(f"in-{zone}", 2, gpus=1, grace=grace, rules=[on_nodes({ZONE: zone})])

    urgent = cluster.deploy("urgent", 4, gpus=1, priority=URGENT, rules=[spread("urgent", ZONE)])
    cluster.wait(100)

    assert (len(cluster.evicted), len(urgent.running)) == (4, 4)


def test_a_gang_evicts_only_once_for_a_rule_that_the_extender_cannot_judge(cluster):
    def apart_by_the_fifth_term(spec):
        terms = []
        for app in ("a", "b", "c", "d", "urgent"):
            apart_from(app)(spec)
            terms += spec["affinity"]["podAntiAffinity"][REQUIRED]
        spec["affinity"]["podAntiAffinity"][REQUIRED] = terms

    cluster.add_nodes(gpus=2)
    cluster.run("low", 2, gpus=1)
    rules = [apart_by_the_fifth_term]
    urgent = cluster.deploy("urgent", 2, gang=True, gpus=1, priority=URGENT, rules=rules)
    cluster.wait(400)
    assert (len(cluster.evicted), len(urgent.running)) == (2, 0)

    cluster.add_nodes()
    cluster.wait_until_running(urgent, within=200)
    assert len(cluster.evicted) == 3
