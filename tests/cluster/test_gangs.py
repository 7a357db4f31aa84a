"""Gangs through the real scheduler."""

import asyncio

import pytest

from gpuslice.kube import paths
from gpuslice.kube.gangs import path_of_pod_groups
from gpuslice.requests.gangs import KUEUE_COUNT, KUEUE_GROUP
from gpuslice.requests.pod_groups import COSCHEDULING_LABEL
from gpuslice_cli.localcluster import manifests
from tests.builders import container, manifest
from tests.chart.test_api_server import any_content
from tests.cluster.environment import gpus
from tests.cluster.test_order import bound_names, deny_bindings
from tests.waiting import eventually

NO_ROOM = "the pod's gang does not fit as a whole"


async def gang(env, name, size, count=None, **asks):
    names = [f"{name}-{number}" for number in range(count or size)]
    for each in names:
        await env.create(each, gang=name, gang_size=size, **asks)
    return names


async def all_bound(env, names):
    return [(await env.bound(name))["spec"]["nodeName"] for name in names]


async def job(env, name, pods, size, **fields):
    template = manifest(gang_size=size, **fields.pop("asks"))
    del template["metadata"]["name"], template["apiVersion"], template["kind"]
    template["spec"]["restartPolicy"] = "Never"
    spec = {"parallelism": pods, "completions": pods, "template": template} | fields
    path = await env.add("batch/v1", "Job", name, spec=spec)
    env.stack.push_async_callback(env.api.call, "DELETE", path, {"propagationPolicy": "Background"})


async def serve_pod_groups(env, version="scheduling.x-k8s.io/v1alpha1"):
    """Another test may have added the type already."""
    kind = any_content(*version.split("/"), "PodGroup", "Namespaced")
    if version.partition("/")[0].endswith("k8s.io"):
        kind["metadata"]["annotations"] = {"api-approved.kubernetes.io": "unapproved, for a test"}
    if not await path_of_pod_groups(env.api, kind["spec"]["group"]):
        await manifests.create(env.api, [kind])
    path = await eventually(lambda: path_of_pod_groups(env.api, kind["spec"]["group"]))
    await eventually(lambda: env.api.find(path, dict))


def with_cpus(count):
    return {"containers": [container(resources={"requests": {"cpu": count}})]}


@pytest.mark.parametrize("short_of", ["GPUs", "CPU"])
async def test_two_jobs_of_six_on_room_for_eight_run_one_after_the_other(env, short_of):
    await env.add_nodes(a=gpus(4), b=gpus(4))
    node = await env.api.get(paths.named(paths.NODES, "a"), dict)
    quarter = int(node["status"]["allocatable"]["cpu"]) // 4
    asks = {"gpus": 1} if short_of == "GPUs" else {"gpumem": 1000, "spec": with_cpus(quarter)}
    await asyncio.gather(*(job(env, name, 6, 6, asks=dict(asks)) for name in "xy"))
    await env.settled(bound=6, waiting=6)
    first = await bound_names(env)
    assert len({name[0] for name in first}) == 1
    await env.metric_reaches(6, "gpu_containers")
    for name in first:
        await env.api.patch(f"{env.pods}/{name}/status", {"status": {"phase": "Succeeded"}})
    await env.settled(bound=12, waiting=0)


async def test_affinity_is_judged_for_the_whole_gang(env):
    await env.add_nodes(a=gpus(4), b=gpus(4))
    term = {
        "labelSelector": {"matchLabels": {"apart": ""}},
        "topologyKey": "kubernetes.io/hostname",
    }
    apart = {
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    }
    spread = await gang(env, "spread", 3, gpus=1, labels={"apart": ""}, spec=apart)
    await env.refusal(spread[-1], NO_ROOM)

    abandoned = await env.metric("gang_attempts_total", result="abandoned")
    await gang(env, "g", 3, count=2, gpus=4)
    # Only the scheduler knows that this member has no node.
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "missing"}}]
    await env.create("nowhere", gang="g", gang_size=3, spec={"volumes": volumes})
    await env.metric_reaches(abandoned + 1, "gang_attempts_total", result="abandoned")
    assert (await bound_names(env), await env.metric("gpu_containers")) == (set(), 0)

    await env.add_nodes(c=gpus(4))
    assert sorted(await all_bound(env, spread)) == ["a", "b", "c"]


async def test_no_member_is_bound_if_one_binding_would_be_denied(env):
    await env.add_nodes(a=gpus(2))
    await deny_bindings(env, "denied")
    abandoned = await env.metric("gang_attempts_total", result="abandoned")
    for name in ("allowed", "denied"):
        await env.create(name, gang="g", gang_size=2, gpus=1)

    async def is_abandoned():
        return await env.metric("gang_attempts_total", result="abandoned") > abandoned

    await eventually(is_abandoned)
    assert await bound_names(env) == set()


async def test_the_last_pods_of_a_job_count_those_that_have_succeeded(env):
    await env.add_nodes(a=gpus(3))
    await job(env, "job", 3, 3, asks={"gpus": 1}, completions=4)
    await env.settled(bound=3, waiting=0)
    env.cluster.processes["extender"].kill()
    for name in await bound_names(env):
        await env.api.patch(f"{env.pods}/{name}/status", {"status": {"phase": "Succeeded"}})
    await env.restart_extender()
    await env.settled(bound=4, waiting=0)


async def test_kueue_s_marks_and_a_pod_group_make_gangs_too(env):
    await env.add_nodes(a=gpus(4))
    of_kueue = {"labels": {KUEUE_GROUP: "k"}, "annotations": {KUEUE_COUNT: 2}, "gpus": 1}
    await env.create("k-0", **of_kueue)
    await env.refusal("k-0", "fewer than its 2 members")
    await env.create("p-0", labels={COSCHEDULING_LABEL: "p"}, gpus=1)
    await env.refusal("p-0", "the pod's PodGroup p does not exist")

    await serve_pod_groups(env)
    await env.add("scheduling.x-k8s.io/v1alpha1", "PodGroup", "p", spec={"minMember": 2})
    await env.create("k-1", **of_kueue)
    await all_bound(env, ["k-0", "k-1"])
    assert await bound_names(env) == {"k-0", "k-1"}
    await env.create("p-1", labels={COSCHEDULING_LABEL: "p"}, gpus=1)
    await all_bound(env, ["p-0", "p-1"])

    await env.api.patch(f"{env.pods}/k-0/status", {"status": {"phase": "Succeeded"}})
    await env.delete("k-1")
    await env.run("k-again", **of_kueue)
