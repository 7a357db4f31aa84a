"""A team's ResourceQuota limits the GPU shares of its namespace."""

import asyncio

import pytest

from benchmarks.recount import count
from tests.cluster.scene import Scene, gpus

MIB = 1 << 20
MEMORY = "limits.gpuslice.io/gpumem"


async def test_a_burst_cannot_slip_through_and_the_rest_start_as_room_appears(scene):
    await scene.add_nodes(a=gpus(4), b=gpus(4))
    quota = await scene.quota("team", {MEMORY: "20000"})
    await asyncio.gather(*(scene.create(f"p{n}", gpumem=4000) for n in range(12)))
    await scene.settled(bound=5, waiting=7)
    pods = sorted(await scene.all(), key=lambda pod: "nodeName" in pod["spec"])
    waiting, bound = pods[0]["metadata"]["name"], pods[-1]["metadata"]["name"]
    await scene.refusal(waiting, f"would exceed {MEMORY} of the ResourceQuota team")
    about = {"namespace": scene.namespace, "quota": "team", "resource": MEMORY}
    assert await scene.metric("quota_memory_used_bytes", **about) == 20000 * MIB
    assert await scene.metric("quota_memory_limit_bytes", **about) == 20000 * MIB

    await scene.delete(bound)
    await scene.settled(bound=5, waiting=6)
    await scene.api.patch(quota, {"spec": {"hard": {MEMORY: "28k"}}})
    await scene.settled(bound=7, waiting=4)
    await scene.api.call("DELETE", quota)
    await scene.settled(bound=11, waiting=0)


@pytest.mark.parametrize(
    "asks",
    [
        {"gpumem": "50%", "gpus": 2},
        {"gpus": 1},
        {"limits": {"nvidia.com/gpu": 3, "nvidia.com/gpumem": "8k"}},
        {"limits": {"nvidia.com/gpu": 4, "nvidia.com/gpumem-percentage": 25}},
    ],
    ids=str,
)
async def test_the_charge_is_the_real_memory_times_the_cards(scene, asks):
    await scene.add_nodes(a=gpus(4))
    quota = await scene.quota("team", {"limits.nvidia.com/gpumem": "23999"})
    await scene.create("p", **asks)
    await scene.refusal("p", "would exceed limits.nvidia.com/gpumem")
    await scene.api.patch(quota, {"spec": {"hard": {"limits.nvidia.com/gpumem": "24000"}}})
    await scene.bound("p")
    assert sum(count([], await scene.all()).memory.values()) == 24000


async def test_several_quotas_bind_at_once_and_each_vendors_only_on_its_cards(scene):
    await scene.add_nodes(green=gpus(), red=gpus(vendor="amd", model="MI210"))
    await scene.quota("green", {"limits.nvidia.com/gpumem": "4Gi"})
    await scene.quota("cores", {"limits.gpuslice.io/gpucores": "50"})
    await scene.run("first", gpumem="4Gi", gpucores=20, vendor="nvidia")
    assert (await scene.run("second", gpumem=1000, gpucores=20))["spec"]["nodeName"] == "red"
    await scene.create("third", gpumem=1000, gpucores=20, vendor="amd")
    await scene.refusal("third", "limits.gpuslice.io/gpucores of the ResourceQuota cores")
    assert await scene.metric("quota_cores_used_ratio", namespace=scene.namespace) == 0.4


async def test_a_quota_on_the_count_of_gpus_still_binds(scene):
    await scene.add_nodes(a=gpus(4))
    await scene.quota("count", {"requests.nvidia.com/gpu": "3"})
    await scene.run("first", limits={"nvidia.com/gpu": 2, "nvidia.com/gpumem": 1000})
    await scene.create("second", limits={"nvidia.com/gpu": 2})
    await scene.refusal("second", "would exceed requests.nvidia.com/gpu")
    await scene.run("third", gpumem=1000)
    await scene.delete("first")
    await scene.bound("second")


async def test_a_quota_covers_only_its_scope_and_its_namespace(scene):
    await scene.add_nodes(a=gpus(4))
    batch = await scene.priority(5)
    of_batch = {"scopeName": "PriorityClass", "operator": "In", "values": [*batch.values()]}
    await scene.quota("batch", {MEMORY: "4000"}, scopeSelector={"matchExpressions": [of_batch]})
    await scene.quota("jobs", {MEMORY: "1000"}, scopes=["Terminating"])
    await scene.run("service", gpumem=20000)
    await scene.run("batch-1", gpumem=4000, spec=batch)
    await scene.create("batch-2", gpumem=1000, spec=batch)
    await scene.create("job", gpumem=2000, spec={"activeDeadlineSeconds": 600})
    await scene.refusal("batch-2", "ResourceQuota batch")
    await scene.refusal("job", "ResourceQuota jobs")

    neighbour = Scene(scene.cluster, scene.stack)
    await neighbour.open()
    scene.stack.push_async_callback(neighbour.clear)
    await neighbour.run("batch", gpumem=8000, spec=batch)


async def test_a_restart_forgets_no_charge(scene):
    await scene.add_nodes(a=gpus())
    await scene.quota("team", {MEMORY: "5000"})
    await scene.run("first", gpumem=4000)
    await scene.restart_extender()
    await scene.create("second", gpumem=4000)
    await scene.refusal("second", "would exceed")
