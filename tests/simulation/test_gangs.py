"""Gangs across crashes, replacements and long waits."""

import json

import pytest

from gpuslice.scheduling.state.vacancies import VACANCY_SECONDS
from tests.simulation.history import ALLOCATION
from tests.simulation.manifests import GPU_MIB, on_nodes
from tests.simulation.single_pods import SLOW
from tests.simulation.store import name_of

URGENT = 100
NO_ROOM = "the pod's gang does not fit as a whole"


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
    cluster.wait(VACANCY_SECONDS)
    cluster.run("low", 2, gpus=1)

    gang.scale(2)
    cluster.wait(100)

    assert (len(cluster.evicted), len(gang.running)) == (1, 2)


def test_two_gangs_that_each_lack_a_member_do_not_take_turns_at_reserving(cluster):
    cluster.add_nodes(gpus=4)
    gangs = [cluster.run(name, 2, gang=True, gpus=1) for name in ("one", "two")]
    for gang in gangs:
        gang.scale(1)
    cluster.wait(VACANCY_SECONDS)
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


def test_an_incomplete_gang_holds_nothing_and_its_last_member_needs_no_gpu(cluster, pods):
    cluster.add_nodes(gpus=2)
    member = {"gang": "job", "gang_size": 3}
    for name in ("first", "second"):
        pods.create(name, **member, gpus=1)
    pods.wait_until_refused("second", "the pod's gang has fewer than its 3 members")
    assert cluster.leader.metric("gangs_pending", reason="incomplete") == 1

    pods.run("other", gpus=2)
    pods.create("launcher", **member)
    pods.wait_until_refused("launcher", NO_ROOM)
    pods.release("other")
    pods.wait_until_bound("first", "second", "launcher")

    pods.release("first")
    pods.create("replacement", **member, gpus=1)
    pods.wait_until_bound("replacement")


def test_a_gang_preempts_as_one_and_is_evicted_whole(cluster, pods):
    cluster.add_nodes(2, gpus=2)
    low = [*(f"low-{number}" for number in range(4)), "launcher"]
    for name in low:
        asks = {} if name == "launcher" else {"gpus": 1}
        pods.create(name, gang="low", gang_size=5, grace=SLOW, **asks)
    pods.wait_until_bound(*low)
    cluster.deploy("large", 3, gang=True, gpus=2, priority=URGENT)
    pods.wait_until_refused("large-2", NO_ROOM)

    cluster.deploy("high", 2, gang=True, gpus=1, priority=URGENT)
    cluster.wait(20)
    assert pods.leaving == set(low)
    (told,) = (event for event in cluster.events("Preempted") if name_of(event.pod) == "launcher")
    assert "A gang is evicted whole" in told.detail

    pods.release(*low)
    pods.wait_until_bound("high-0", "high-1")
    preempting = {name_of(event.pod) for event in cluster.events("Preempting")}
    assert {"high-1"} <= preempting <= {"high-0", "high-1"}


def test_the_next_leader_completes_a_gang_before_it_serves_older_pods(cluster, pods):
    (node,) = cluster.add_nodes(gpus=3)
    cluster.wait(5)
    cluster.scheduler.pause(10)
    pods.create("older", gpus=1)
    cluster.wait(2)
    cluster.deploy("gang", 3, gang=True, gpus=1)

    cluster.crash()
    # As the last act of the leader that died.
    grant = {"gpu": "gpu-0", "memoryMiB": GPU_MIB, "cores": 100}
    record = json.dumps({"version": 1, "containers": {"app": [grant]}})
    cluster.server.bind(pods["gang-0"], node, {ALLOCATION: record})

    pods.wait_until_refused("older")
    pods.wait_until_bound("gang-0", "gang-1", "gang-2")


def test_a_gang_with_no_cores_starts_beside_a_victim_whose_cores_are_promised(cluster):
    cluster.add_nodes()
    cluster.run("low", gpumem=1000, gpucores=60, grace=100)
    cluster.deploy("urgent", gpumem=1000, gpucores=60, priority=100)
    cluster.wait_until(lambda: cluster.evicted)

    cluster.wait_until_running(cluster.deploy("gang", 2, gang=True, gpumem=1000), within=20)


def test_a_gang_takes_the_very_room_that_was_cleared_for_it(cluster, pods):
    """Three pairs of halves fit on three GPUs only if no two members take the same pair."""
    cluster.add_nodes(gpus=3)
    for gpu, mib, priority in (("gpu-0", 8000, 1), ("gpu-0", 8000, 9), ("gpu-2", 8000, 5)):
        pods.run(f"low-{priority}", gpumem=mib, gpu_id=gpu, priority=priority, grace=1)
    gang = cluster.deploy(
        "gang", 3, gang=True, gpus=2, gpumem="50%", priority=URGENT, policy="binpack"
    )
    cluster.wait_until_running(gang, within=30)


def test_a_gang_that_is_just_starting_is_not_broken_against_its_budget(cluster, pods):
    cluster.add_nodes(gpus=4)
    cluster.nodes.start_seconds = 60
    gang = cluster.deploy("train", 4, gang=True, gpus=1, budget=4)
    cluster.wait_until(lambda: len(pods.bound) == 4)
    pods.create_pending("urgent", gpus=1, priority=100)
    cluster.wait(90)
    assert (cluster.evicted, len(gang.running)) == ([], 4)
