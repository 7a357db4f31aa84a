"""gpuslice cordon, drain and uncordon."""

import asyncio

from gpuslice.kube import paths
from tests.cluster.environment import gpus, grants
from tests.waiting import eventually, timed_out_drain


async def cordoned(env, *wanted):
    async def published():
        gpus = (await env.api.get(paths.named(paths.GPU_NODES, "a"), dict))["spec"]["cards"]
        return tuple(gpu["id"] for gpu in gpus if gpu["cordoned"]) == wanted

    await eventually(published)


async def test_one_gpu_at_a_time(env):
    await env.add_nodes(a=gpus(3))
    for number in range(2):
        await env.run(f"on-{number}", gpumem=4000, gpu_id=f"gpu-{number}")
    shown = await env.gpuslice("drain", "a", " GPU-0", "--evict")
    assert shown.endswith("a: gpu-0 drained\n")
    assert [pod["metadata"]["name"] for pod in await env.all()] == ["on-1"]
    await env.gpuslice("cordon", "node/a ")
    await cordoned(env, "gpu-0", "gpu-1", "gpu-2")
    await env.create("next", gpumem=4000, gpu_id="gpu-0,gpu-2")
    await env.refusal("next", "not cordoned")
    await env.gpuslice("uncordon", "a", "gpu-2")
    assert grants(await env.bound("next"))[0]["gpu"] == "gpu-2"
    await cordoned(env, "gpu-0", "gpu-1")
    await env.gpuslice("uncordon", "a")
    assert not (await env.api.get(paths.named(paths.NODES, "a"), dict))["metadata"].get(
        "annotations"
    )


async def test_a_drain_honours_budgets_and_leaves_other_pods(env):
    await env.add_nodes(a=gpus())
    await env.run("plain")
    await env.run("kept", gpumem=4000, labels={"app": "kept"})
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "kept"}}}
    budget = await env.add("policy/v1", "PodDisruptionBudget", "kept", spec=spec)

    async def is_guarded():
        return (await env.api.get(budget, dict))["status"]["currentHealthy"]

    await eventually(is_guarded)
    assert (await timed_out_drain(env, "a", "--evict")).startswith("error: still waiting for 1 pod")
    draining = asyncio.ensure_future(env.gpuslice("drain", "a", "--evict"))
    await env.api.call("DELETE", budget)
    assert "the driver can be unloaded" in await draining
    assert [pod["metadata"]["name"] for pod in await env.all()] == ["plain"]


async def test_a_slip_changes_nothing(env):
    await env.add_nodes(a=gpus(2))
    for arguments, cause in (
        (["b"], "there is no GPU node 'b'"),
        (["a", "gpu-0", "gpu"], "'gpu' names 2 GPUs of a"),
        (["a", ""], "leave it out to mean all"),
    ):
        assert cause in await env.gpuslice("drain", *arguments, "--evict", status=1)
    assert not (await env.api.get(paths.named(paths.NODES, "a"), dict))["metadata"].get(
        "annotations"
    )


async def test_a_drain_waits_for_pods_whose_gpu_cannot_be_told(env):
    await env.add_nodes(a=gpus(2, vendor="amd"))
    await env.run("elsewhere", gpumem=4000, gpu_id="gpu-0")
    await env.create("future", gpumem=4000, spec={"schedulerName": "by-hand"})
    about = {"name": "future", "annotations": {"gpuslice.io/allocation": '{"version":9}'}}
    binding = {"metadata": about, "target": {"name": "a"}}
    await env.api.call("POST", f"{env.pods}/future/binding", binding)
    await env.create(
        "hamis",
        {"hami.io/amd-devices-allocated": "a-AMDGPU-1,AMDGPU,4000,0:;"},
        limits={"amd.com/gpu": 1, "amd.com/gpumem": 4000},
        spec={"nodeName": "a", "schedulerName": "hami-scheduler"},
        labels={"hami.io/webhook": "ignore"},
    )
    assert "waiting for 2 pods" in await timed_out_drain(env, "a", "gpu-1")
    assert (await env.gpuslice("drain", "a", "gpu-1", "--evict")).endswith("a: gpu-1 drained\n")
    assert [pod["metadata"]["name"] for pod in await env.all()] == ["elsewhere"]
