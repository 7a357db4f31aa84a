"""The multi-node recipes start within one rack, replace a member and are updated."""

import copy
import json

import pytest

from gpuslice.objects import names
from tests.cluster.environment import gpus
from tests.cluster.fleets import all_know, change_node
from tests.cluster.test_gang_controllers import apply
from tests.cluster.test_gang_topology import RACK
from tests.controllers.conftest import SERVING, TRAINING
from tests.waiting import eventually


@pytest.fixture(autouse=True)
async def _racks(env):
    """Only the racks b and c hold two pods."""
    nodes = "a1", "b1", "b2", "c1", "c2", "c3", "d1"
    await env.add_nodes(**dict.fromkeys(nodes, gpus(8, links=8)))
    for node in nodes:
        await change_node(env, node, labels={RACK: node[0]})
    await all_know(env)


async def running(env, count=2, *, without=(), image=""):
    """Waits until exactly that many pods exist and run, and returns them by name."""

    async def reached():
        pods = await env.all()
        is_right = (
            pod["status"]["phase"] == "Running"
            and pod["metadata"]["uid"] not in without
            and "deletionTimestamp" not in pod["metadata"]
            and image in pod["spec"]["containers"][0]["image"]
            for pod in pods
        )
        return (
            len(pods) == count
            and all(is_right)
            and sorted(pods, key=lambda p: p["metadata"]["name"])
        )

    return await eventually(reached, 120)


def racks(pods):
    return "".join(pod["spec"]["nodeName"][0] for pod in pods)


async def lose_a_node(env, pods):
    """Returns the pods once a new one has taken the place of the last."""
    await change_node(env, pods[-1]["spec"]["nodeName"], unschedulable=True)
    await env.delete(pods[-1]["metadata"]["name"])
    return await running(env, len(pods), without=[pods[-1]["metadata"]["uid"]])


def job_of(job_set):
    return job_set["spec"]["replicatedJobs"][0]["template"]["spec"]


async def test_a_job_set_restarts_in_another_rack_and_is_updated(env):
    assert await apply(env, TRAINING) == ""
    pods = await running(env)
    assert racks(pods) == "bb"
    assert racks(await lose_a_node(env, pods)) == "cc"

    # A JobSet's pods can change only while it is suspended.
    await env.kubectl("patch", "jobset/train", "--type=merge", '-p={"spec": {"suspend": true}}')

    async def is_empty():
        return not await env.all()

    await eventually(is_empty)
    path = "/spec/replicatedJobs/0/template/spec/template/spec/nodeSelector"
    edits = ((path, {RACK: "c"}), ("/spec/suspend", False))
    patch = json.dumps([{"op": "add", "path": path, "value": value} for path, value in edits])
    await env.kubectl("patch", "jobset/train", "--type=json", f"-p={patch}")
    assert [pod["spec"]["nodeSelector"] for pod in await running(env)] == [{RACK: "c"}] * 2


async def test_a_job_set_s_jobs_make_one_gang_whose_member_is_replaced_in_its_rack(env):
    content = copy.deepcopy(TRAINING)
    content["spec"]["replicatedJobs"][0]["replicas"] = 2
    (job := job_of(content)).update(parallelism=1, completions=1, backoffLimit=100)
    job["template"]["metadata"]["annotations"][names.GANG] = "train"
    await change_node(env, "b1", unschedulable=True)
    await all_know(env)
    assert await apply(env, content) == ""
    pods = await running(env)
    assert racks(pods) == "cc"

    after = await lose_a_node(env, pods)
    assert (racks(after), after[0]["metadata"]["uid"]) == ("cc", pods[0]["metadata"]["uid"])


@pytest.mark.parametrize("policy", ["RecreateGroupOnPodRestart", "None"])
async def test_each_group_of_a_leader_worker_set_is_a_gang_in_one_rack(env, policy):
    content = copy.deepcopy(SERVING)
    content["spec"]["replicas"] = 2
    (group := content["spec"]["leaderWorkerTemplate"])["restartPolicy"] = policy
    assert await apply(env, content) == ""
    pods = await running(env, 4)
    assert racks(pods) in ("bbcc", "ccbb")

    lost = next(pod for pod in reversed(pods) if racks([pod]) == "c")
    pods = await lose_a_node(env, [*(pod for pod in pods if pod is not lost), lost])
    assert racks(pods) in ("bbcc", "ccbb")

    group["workerTemplate"]["spec"]["containers"][0]["image"] = "newer"
    await apply(env, content)
    assert racks(await running(env, 4, image="newer")) in ("bbcc", "ccbb")


async def test_a_leader_that_must_be_ready_first_draws_a_warning(env):
    content = copy.deepcopy(SERVING)
    content["spec"]["startupPolicy"] = "LeaderReady"
    assert "spec.startupPolicy: LeaderCreated" in await apply(env, content)
