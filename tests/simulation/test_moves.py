"""A moved pod's room and quota are kept for its replacement."""

import asyncio
import json

import pytest

from tests.simulation.api_server import OWN_NAMESPACE
from tests.simulation.manifests import GPU_MIB, HOST, on_nodes
from tests.simulation.single_pods import SLOW, gpu_of
from tests.simulation.store import node_of, uid_of

RECORD = OWN_NAMESPACE, "gpuslice-moves"
# With this policy a replacement would never choose a GPU that is in use.
SCATTERED = {"gpumem": GPU_MIB // 4, "policy": "spread", "movable": "true", "grace": SLOW}


def ask_to_move(cluster, pod, other):
    """Asks as gpuslice defrag does."""
    move = {"uid": uid_of(pod), "node": node_of(other), "gpus": [gpu_of(other)]}
    request = json.dumps({"id": "request", "moves": [move]})
    cluster.store.patch("configmaps", RECORD, {"data": {"request": request}})


def move_beside(cluster, pod, other):
    ask_to_move(cluster, pod, other)
    cluster.wait_until(lambda: cluster.evicted)


def outcomes_in(cluster):
    return json.loads(cluster.store.get("configmaps", RECORD)["data"]["progress"])["outcomes"]


def has_moved(cluster, pod):
    return outcomes_in(cluster) == {uid_of(pod): ""}


@pytest.mark.parametrize(
    ("team", "limits", "cause"),
    [
        ("default", {"quota": GPU_MIB // 4}, "would exceed limits.gpuslice.io/gpumem"),
        ("owner", {"guarantee": 2 * GPU_MIB}, "would take room that other namespaces"),
    ],
)
def test_a_move_that_a_limit_forbids_names_that_limit(cluster, team, limits, cause):
    cluster.add_nodes(gpus=2)
    first, second = cluster.run("web", 2, **SCATTERED).running
    cluster.add_team(team, **limits)
    cluster.wait(1)
    ask_to_move(cluster, first, second)
    cluster.wait(5)
    assert outcomes_in(cluster)[uid_of(first)].startswith(f"its replacement {cause}")
    assert not cluster.evicted


def test_the_room_and_the_quota_outlast_a_slow_pod_and_a_new_leader(cluster, pods):
    cluster.add_team("default", quota=GPU_MIB)
    (target,) = cluster.add_nodes()
    pods.run("bare", gpumem="75%")
    (source,) = cluster.add_nodes()
    cluster.wait(1)
    database = cluster.run("db", kind="StatefulSet", **SCATTERED)
    (old,) = database.running
    assert node_of(old) == source

    move_beside(cluster, old, pods["bare"])
    # It is older than the replacement, and wants the same room and the same quota.
    pods.create_pending("rival", gpumem="25%", rules=[on_nodes({HOST: target})])
    cluster.crash()
    cluster.wait(10)
    assert cluster.leader.metric("moves_active") == 1
    pods.release("db-0")

    cluster.wait_until(lambda: has_moved(cluster, old))
    cluster.wait(10)
    (new,) = database.running
    assert (node_of(new), gpu_of(new)) == (target, gpu_of(old))
    assert pods.bound == {"bare", "db-0"}


def test_a_replacement_waits_for_the_quota_of_a_pod_that_is_slow_to_end(cluster, pods):
    cluster.add_team("default", quota=GPU_MIB * 3 // 4)
    cluster.add_nodes(gpus=2)
    pods.run("bare", gpumem=GPU_MIB // 2)
    web = cluster.run("web", **SCATTERED)
    (old,) = web.running
    assert gpu_of(old) != gpu_of(pods["bare"])

    move_beside(cluster, old, pods["bare"])
    cluster.wait_until(lambda: web.pending)
    pods.wait_until_refused("web-1", "room is reserved for it")
    pods.release("web-0")

    cluster.wait_until(lambda: has_moved(cluster, old))
    assert (pods.bound, gpu_of(pods["web-1"])) == ({"bare", "web-1"}, gpu_of(pods["bare"]))


@pytest.mark.parametrize("kind", ["pods", "namespaces"])
def test_an_opt_out_counts_although_the_watch_has_not_shown_it(cluster, pods, kind):
    def state(key, value):
        cluster.store.patch(kind, key, {"metadata": {"labels": {"gpuslice.io/movable": value}}})

    cluster.add_nodes(gpus=2)
    web = cluster.run("web", 2, gpumem=GPU_MIB // 4, policy="spread")
    keys = [("default", "web-0"), ("default", "web-1")] if kind == "pods" else [("", "default")]
    for key in keys:
        state(key, "true")
    cluster.wait(5)

    cluster.disturb_watches(stall=20)
    for key in keys:
        state(key, "false")
    pods.create("whole", gpumem=GPU_MIB)
    cluster.wait(60)
    assert (cluster.evicted, len(web.running)) == ([], 2)

    for key in keys:
        state(key, "true")
    cluster.wait_until(lambda: "whole" in pods.bound, within=300)


def test_a_pod_that_is_not_yet_seen_bound_does_not_count_as_moved(cluster, pods):
    cluster.add_nodes(gpus=2)
    pods.run("bare", gpumem=GPU_MIB // 2)
    lines = cluster.leader.connection.lines

    async def with_late_pods(path, query, silence):
        async for line in lines(path, query, silence):
            if b'"web-0"' in line and b'"nodeName"' in line:
                await asyncio.sleep(2)
            yield line

    cluster.leader.connection.lines = with_late_pods
    cluster.disturb_watches(status=0)
    cluster.wait(5)
    web = cluster.deploy("web", **SCATTERED)
    cluster.wait_until(lambda: web.running)

    move_beside(cluster, web.running[0], pods["bare"])
    assert cluster.evicted == ["web-0"]


def test_the_replacements_room_includes_its_other_devices(cluster, pods):
    nic = {"example.com/nic": "1"}
    (target,) = cluster.add_nodes(resources=nic)
    pods.run("bare", gpumem="25%")
    cluster.add_nodes(resources=nic)
    cluster.wait(1)
    (old,) = cluster.run("db", kind="StatefulSet", requests=nic, **SCATTERED).running

    move_beside(cluster, old, pods["bare"])
    pods.create_pending("rival", gpumem=1000, requests=nic, rules=[on_nodes({HOST: target})])
    pods.release("db-0")
    cluster.wait_until(lambda: has_moved(cluster, old))
    assert node_of(pods["db-0"]) == target
