"""Each check of the simulation fails when its fault is planted."""

import json

import pytest

from tests.simulation.api_server import EXTENDER
from tests.simulation.evictions import EvictionAudit
from tests.simulation.history import ALLOCATION
from tests.simulation.manifests import GPU_MIB, host_port, on_nodes
from tests.simulation.store import key_of, name_of, uid_of
from tests.simulation.teams import Teams

NOWHERE = on_nodes({"no-node": "has-this"})


def bind_unasked(cluster, workload, gpu, mib):
    allocation = {"version": 1, "containers": {"app": [{"gpu": gpu, "memoryMiB": mib, "cores": 0}]}}
    cluster.server.bind(workload.pending[0], "node-0", {ALLOCATION: json.dumps(allocation)})


def announce(cluster, pod, reason, message):
    about = {"name": name_of(pod), "uid": uid_of(pod)}
    event = {"involvedObject": about, "reason": reason, "message": message}
    cluster.server.create("events", "default", {"metadata": {"generateName": "event-"}} | event)


def test_an_overbooked_gpu_is_found(cluster):
    cluster.add_nodes()
    cluster.run("first", gpumem=GPU_MIB - 1000)
    with pytest.raises(AssertionError, match="second-0 overbooks"):
        bind_unasked(cluster, cluster.deploy("second", gpumem=1001), "gpu-0", 1001)


def test_a_broken_quota_is_found(cluster):
    cluster.add_nodes()
    cluster.add_team("default", quota=5000)
    cluster.run("first", gpumem=4000)
    with pytest.raises(AssertionError, match="second-0 breaks its quota"):
        bind_unasked(cluster, cluster.deploy("second", gpumem=1001), "gpu-0", 1001)


def test_a_binding_against_the_schedulers_rules_is_found(cluster):
    cluster.add_nodes()
    web = cluster.run("web", gpumem=1000, rules=[host_port(80)])
    web.scale(2)
    with pytest.raises(AssertionError, match="web-1 breaks ports"):
        bind_unasked(cluster, web, "gpu-0", 1000)


def test_a_hold_for_a_pod_that_has_gone_is_found(cluster):
    cluster.add_nodes()
    gone = cluster.run("gone", gpus=1)
    cluster.disturb_watches(stall=1000)
    gone.scale(0)
    with pytest.raises(AssertionError, match="a hold has no owner"):
        cluster.wait(100)


def test_a_pod_that_fits_and_waits_is_found(cluster):
    cluster.add_nodes()
    cluster.run("first", gpumem=1000)
    cluster.scheduler.pause(1000)
    cluster.deploy("second", gpumem=GPU_MIB - 1000)
    with pytest.raises(AssertionError, match="waits although it fits: second-0"):
        cluster.settle()


def test_a_ledger_that_differs_from_the_pods_is_found(cluster):
    cluster.add_nodes()
    cluster.run("first", gpumem=1000)
    cluster.disturb_watches(stall=1000)
    bind_unasked(cluster, cluster.deploy("unseen", gpumem=1000), "gpu-0", 1000)
    with pytest.raises(AssertionError, match="miscount"):
        cluster.settle()


def test_an_eviction_for_nobody_is_found(cluster):
    cluster.add_nodes()
    cluster.server.evict(cluster.run("low", gpus=1).running[0], EXTENDER)
    with pytest.raises(AssertionError, match="evicted for nobody: low-0"):
        cluster.settle()


def test_an_eviction_in_vain_is_found(cluster):
    cluster.add_nodes()
    (victim,) = cluster.run("low", gpus=1).running
    (urgent,) = cluster.deploy("urgent", gpus=1, priority=100, rules=[NOWHERE]).pending
    cluster.server.evict(victim, EXTENDER)
    announce(cluster, victim, "Preempted", "For urgent-0")
    announce(cluster, urgent, "Preempting", "")
    with pytest.raises(AssertionError, match=r"evicted in vain: low-0 .* never bound"):
        cluster.settle()


@pytest.mark.parametrize(("later_gpus", "faults"), [(1, 1), (2, 0)])
def test_another_owner_is_an_excuse_only_once_the_team_borrows(cluster, later_gpus, faults):
    cluster.add_nodes(gpus=3)
    for team, guarantee in (("red", 0), ("blue", GPU_MIB), ("green", GPU_MIB)):
        cluster.add_team(team, guarantee=guarantee)
    (victim,) = cluster.run("low", gpus=1, namespace="red").running
    (owner,) = cluster.deploy("owner", gpus=1, namespace="blue", rules=[NOWHERE]).pending
    cluster.server.evict(victim, EXTENDER)
    announce(cluster, victim, "Preempted", "For owner-0")
    announce(cluster, owner, "GPUReclaiming", "It is within its guarantee")
    cluster.run("later", gpus=later_gpus, namespace="blue")
    cluster.deploy("rival", gpus=1, namespace="green", rules=[NOWHERE])
    cluster.wait(60)
    assert len(list(EvictionAudit(cluster.history, Teams(cluster.store)).faults())) == faults


def test_a_move_with_no_replacement_is_found(cluster):
    cluster.add_nodes()
    (moved,) = cluster.run("web", gpus=1).running
    cluster.store.patch("nodes", ("", "node-0"), {"spec": {"unschedulable": True}})
    cluster.server.evict(moved, EXTENDER)
    announce(cluster, moved, "GPUMoving", "")
    with pytest.raises(AssertionError, match="moved in vain: web-0"):
        cluster.settle()


def test_a_split_gang_is_found(cluster):
    cluster.add_nodes(gpus=2)
    gang = cluster.run("gang", 2, gang=True, gpus=1)
    cluster.cordon("node-0")
    cluster.server.evict(gang.running[0], EXTENDER)
    with pytest.raises(AssertionError, match="split gang: gang"):
        cluster.settle()


def test_an_error_that_the_extender_only_logs_is_found(cluster):
    cluster.add_nodes()
    (pod,) = cluster.run("web", gpus=1).running
    cluster.store.patch("pods", key_of(pod), {"spec": {"priority": "unreadable"}})
    with pytest.raises(Exception, match="Expected `int`"):
        cluster.wait(1)
