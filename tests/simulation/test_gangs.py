"""Gangs across crashes, replacements and long waits."""

import pytest

from tests.simulation.manifests import on_nodes

URGENT = 100


def test_all_of_a_gang_goes_although_the_extender_dies_at_its_first_eviction(cluster):
    cluster.add_nodes(3, gpus=8)
    gang = cluster.run("gang", 24, gang=True, gpus=1, grace=30)

    urgent = cluster.deploy("urgent", gpus=1, priority=URGENT)
    cluster.wait_until(lambda: cluster.evicted)
    cluster.crash()
    cluster.wait(100)

    assert (len(gang.running), len(urgent.running)) == (0, 1)


def test_a_member_keeps_its_priority_after_a_restart_and_a_replacement(cluster):
    cluster.add_nodes(gpus=3)
    gang = cluster.run("gang", 2, gang=True, gpus=1, priority=URGENT)
    cluster.crash()
    cluster.wait(10)
    # The extender sees the replacement before the scheduler asks about it.
    cluster.scheduler.pause(1)
    cluster.delete(gang.running[0])
    cluster.wait_until_running(gang)
    gang.scale(1)
    cluster.run("low", 2, gpus=1)

    gang.scale(2)
    cluster.wait(100)

    assert (len(cluster.evicted), len(gang.running)) == (1, 2)


def test_two_gangs_that_each_lack_a_member_do_not_take_turns_at_reserving(cluster):
    cluster.add_nodes(gpus=4)
    gangs = [cluster.run(name, 2, gang=True, gpus=1) for name in ("one", "two")]
    for gang in gangs:
        gang.scale(1)
    cluster.run("other", 2, gpus=1)

    for gang in gangs:
        gang.scale(2)
    cluster.wait_until(lambda: cluster.events("GPUReserved"), within=620)
    cluster.wait(45)

    assert len(cluster.events("GPUReserved")) <= 2


def test_a_gang_whose_launcher_fits_no_node_reserves_nothing(cluster):
    cluster.configure(reserve_after_seconds=10)
    cluster.add_nodes(gpus=2)
    cluster.run("other", gpus=1)

    member = {"gang": "job", "gang_size": 3}
    cluster.deploy("launcher", **member, rules=[on_nodes({"no-node": "has-this"})])
    cluster.deploy("worker", 2, **member, gpus=1)
    cluster.wait(60)

    assert cluster.events("GPUReserved") == []


def test_a_launcher_whose_binding_is_throttled_soon_joins_its_workers(cluster):
    cluster.add_nodes()
    cluster.network.planned_faults["launcher-0", "binding"] = "throttled"

    member = {"gang": "job", "gang_size": 2}
    worker = cluster.deploy("worker", **member, gpus=1)
    launcher = cluster.deploy("launcher", **member, cpu=1)
    cluster.wait(10)

    assert (len(worker.running), len(launcher.running)) == (1, 1)


@pytest.mark.parametrize("seconds", [3, 15])
def test_a_member_keeps_its_share_while_the_watch_has_not_shown_it(cluster, seconds):
    cluster.add_nodes(gpus=3)
    gang = cluster.run("gang", 2, gang=True, gpus=1)
    cluster.wait(1)
    cluster.disturb_watches(stall=30)
    gang.scale(3)
    cluster.wait(seconds)

    other = cluster.deploy("other", gpus=1)
    cluster.wait(40)

    assert (len(gang.running), len(other.running)) == (3, 0)
