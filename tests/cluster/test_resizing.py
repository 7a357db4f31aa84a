"""A running pod's share follows its annotations."""

import asyncio
import json

import pytest

from gpuslice.kube import paths
from gpuslice.kube.client import ApiError, connect
from gpuslice.objects import names
from nodeagent.simulation.usage import HOLDS
from tests.builders import container, manifest
from tests.cluster.environment import gpus, grants, shares
from tests.waiting import eventually


async def edit(env, name, annotations=None, **asks):
    written = manifest(annotations=annotations, **asks)["metadata"]["annotations"]
    await env.api.patch(paths.named(env.pods, name), {"metadata": {"annotations": written}})


async def has(env, name, mib, cores=0):
    async def is_resized():
        (grant,) = grants(await env.get(name))
        return (grant["memoryMiB"], grant["cores"]) == (mib, cores)

    await eventually(is_resized)


async def waits(env, name, cause):
    async def is_told():
        return any(cause in each["message"] for each in await env.events(name, "GPUResizePending"))

    await eventually(is_told)


async def test_a_growth_waits_for_room_and_a_shrink_for_the_use_to_fall(env):
    await env.add_nodes(a=gpus(size=10000))
    await env.run("a", gpumem=4000, annotations={HOLDS: 3500})
    await env.run("b", gpumem=4000)
    said = await env.gpuslice(
        "resize", "b", "--gpumem=5000", "--gpucores", "30", "-n", env.namespace
    )
    assert "app has 5000Mi and 30 cores" in said
    await eventually(lambda: env.events("b", "GPUResized"))

    error = await env.gpuslice(
        "resize", "b", "--gpumem=7000", "--timeout=0.1", "-n", env.namespace, status=1
    )
    assert "It will be done when it can be" in error
    await waits(env, "b", "too little memory")
    assert "too little memory" in await env.gpuslice("why", "b", "-n", env.namespace)
    assert "pending" not in await env.gpuslice("why", "a", "-n", env.namespace)
    await edit(env, "a", gpumem=3000)
    await waits(env, "a", "below the new size")
    assert await env.allocated() == {("a", "gpu-0"): 9000}
    await edit(env, "a", {HOLDS: 3000})
    await has(env, "b", 7000, 30)
    await has(env, "a", 3000)
    assert (
        json.loads((await env.get("b"))["metadata"]["annotations"][names.ALLOCATION])["version"]
        == 1
    )


async def test_racing_growths_take_only_what_there_is(env):
    await env.add_nodes(a=gpus(size=10000))
    pods = [f"p{n}" for n in range(4)]
    for name in pods:
        await env.run(name, gpumem=1000)
    await asyncio.gather(*(edit(env, name, gpumem=4000) for name in pods))
    await env.metric_reaches(2, "resizes_pending")
    await env.restart_extender()
    await env.create("late", gpumem=1)
    await env.refusal("late")
    assert sorted([grants(await env.get(name))[0]["memoryMiB"] for name in pods]) == [
        1000,
        1000,
        4000,
        4000,
    ]


async def test_the_quota_and_the_order_of_service_hold(env):
    await env.add_nodes(a=gpus(size=10000))
    quota = await env.quota("team", {"limits.gpuslice.io/gpumem": "9000"})
    await env.run("growing", gpumem=2000)
    await env.run("leaving", gpumem=7000)
    await edit(env, "growing", gpumem=3000)
    await waits(env, "growing", "of the ResourceQuota team")
    await env.api.call("DELETE", quota)
    await has(env, "growing", 3000)

    await env.create("older", gpumem=4000)
    await env.refusal("older")
    await edit(env, "growing", gpumem=7000)
    await waits(env, "growing", "too little memory")
    await env.create("younger", gpumem=4000)
    await env.refusal("younger")
    await env.delete("leaving")
    await env.bound("older")
    await env.delete("older")
    await has(env, "growing", 7000)
    await env.settled(1, 1)


async def test_a_pod_with_hamis_limits_and_a_second_container_resizes(env):
    await env.add_nodes(a=gpus())
    limits = {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 2000}
    await env.run("p", spec={"containers": [container(limits=limits), container("side", limits)]})
    await env.answer("resize", "p", "--gpumem=3Gi")
    answer = await env.answer("resize", "p", "-c", "side", "--gpumem=1000", "--gpumem-limit=50%")
    assert shares(await env.get("p")) == {"app": [3072], "side": [1000]}
    assert answer["containers"]["side"][0]["limitMiB"] == 12000
    error = await env.gpuslice(
        "resize", "p", "-c", "x", "--gpumem=1", "-n", env.namespace, status=1
    )
    assert "app, side" in error


async def test_what_cannot_change_is_refused_with_the_reason(env):
    await env.add_nodes(
        a=gpus(2),
        amd=gpus(vendor="amd", model="MI210"),
        mig=gpus(size=10000, model="A100 MIG 2g.10gb", isolation="mig"),
    )
    limits = [
        {
            "type": "Container",
            "max": {"gpuslice.io/gpumem": "20Gi"},
            "default": {"gpuslice.io/gpumem": "1Gi"},
        }
    ]
    await env.run("plain", gpumem=4000, model="A10", isolation="excluded")
    await env.run("masked", gpumem=4000, gpucores=30, vendor="amd")
    await env.run("instance", gpumem=4000, isolation="required")
    for name, asks, cause in (
        ("plain", {"gpus": 2}, "the number of GPUs cannot change"),
        ("plain", {"gpumem": 25000}, "its GPU has only 24000"),
        ("plain", {"gpumem": "lots"}, "Write, for example"),
        ("plain", {"gpumem_limit": 1000}, "less than the share"),
        ("masked", {"gpucores": 50}, "compute mask"),
        ("instance", {"gpumem": 5000}, "MIG instance"),
    ):
        with pytest.raises(ApiError, match=cause):
            await edit(env, name, **asks)
    await edit(env, "masked", gpumem=5000)
    await has(env, "masked", 5000, 30)

    await env.add("v1", "LimitRange", "range", spec={"limits": limits})

    async def is_refused():
        change = {"metadata": {"annotations": {names.GPUMEM: "22000"}}}
        try:
            await env.api.patch(paths.named(env.pods, "plain"), change, {"dryRun": "All"})
        except ApiError as error:
            return "LimitRange" in str(error)

    await eventually(is_refused)


async def test_only_the_extender_changes_the_record(env):
    await env.add_nodes(a=gpus())
    pod = await env.run("p", gpumem=4000)
    await env.create("pending", gpumem=99000)
    larger = pod["metadata"]["annotations"][names.ALLOCATION].replace("4000", "9000")
    async with connect(await env.cluster.kubeconfig_of("gpuslice-extender")) as extender:
        for api, name, record in (
            (env.api, "p", larger),
            (extender, "p", None),
            (extender, "pending", larger),
        ):
            with pytest.raises(ApiError, match="is written by the scheduler"):
                await api.patch(
                    f"{env.pods}/{name}/status",
                    {"metadata": {"annotations": {names.ALLOCATION: record}}},
                )


async def test_a_pod_of_the_first_release_keeps_its_share_until_it_is_edited_again(env):
    """It has no admission record, and an edit that the release ignored."""
    await env.add_nodes(a=gpus())
    old = manifest("old", gpumem=9000, limits={names.SLOT: 1}, spec={"schedulerName": "by-hand"})
    old["metadata"]["labels"] = {"hami.io/webhook": "ignore"}
    await env.submit(old)
    record = '{"version":1,"containers":{"app":[{"gpu":"gpu-0","memoryMiB":4000,"cores":0}]}}'
    binding = {
        "metadata": {"name": "old", "annotations": {names.ALLOCATION: record}},
        "target": {"name": "a"},
    }
    await env.api.call("POST", f"{env.pods}/old/binding", binding)
    await edit(env, "old", movable="false")
    await env.run("rest", gpumem=20000)
    await env.delete("rest")
    await edit(env, "old", gpumem=6000)
    await has(env, "old", 6000)
