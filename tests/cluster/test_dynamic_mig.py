"""Dynamic MIG on simulated nodes, as the commands and the scheduler show it."""

import json

import pytest

from gpuslice.kube import paths
from gpuslice.kube.client import ApiError
from tests.builders import manifest
from tests.cluster.environment import gpus, grants
from tests.mig import H100_MIB, HALF_MIB, WHOLE_MIB
from tests.waiting import eventually


def h100s(count=1):
    return gpus(count, H100_MIB, "NVIDIA H100", isolation="dynamic-mig")


async def gpu_of(env, name):
    (grant,) = grants(await env.bound(name))
    return grant["gpu"]


async def replicas_that_fit(env, status=0, **asks):
    answer = await env.answer("fit", "-f-", stdin=json.dumps(manifest(**asks)), status=status)
    return answer["items"][0]["replicasThatFit"]


async def test_the_commands_count_each_slice_once(env):
    await env.add_nodes(a=h100s())
    stored = await env.api.get(paths.named(paths.GPU_NODES, "a"), dict)
    assert (stored["spec"]["cards"], stored["status"]["memoryMiB"]) == ([], WHOLE_MIB)
    assert await replicas_that_fit(env, gpumem=4000) == 7
    await env.running("half", gpumem="30Gi", movable="true")
    assert await gpu_of(env, "half") == "gpu-0/3g.40gb@4-7"
    assert [await replicas_that_fit(env, gpumem=mib) for mib in (4000, 15000, 30000)] == [4, 2, 1]
    assert await replicas_that_fit(env, 3, gpumem=50000) == 0

    (node,) = (await env.answer("nodes"))["items"]
    assert [(gpu["id"], gpu["bookedMiB"], gpu["fits"]["memoryMiB"]) for gpu in node["cards"]] == [
        ("gpu-0/4g.40gb@0-3", 0, HALF_MIB),
        ("gpu-0/3g.40gb@4-7", HALF_MIB, 0),
    ]
    assert await env.metric("gpu_memory_capacity_bytes") == WHOLE_MIB << 20
    assert (await env.answer("defrag"))["moves"] == []
    edit = {"metadata": {"annotations": {"gpuslice.io/gpumem": "5000"}}}
    with pytest.raises(ApiError, match="MIG instance"):
        await env.api.patch(paths.named(env.pods, "half"), edit)

    await env.create("whole", gpumem="70Gi")
    await env.refusal("whole")
    nearest = (await env.answer("why", "whole"))["nearest"][0]
    assert (nearest["gpu"], nearest["freeMiB"]) == ("gpu-0/7g.80gb@0-7", 0)
    await env.delete("half")
    assert await gpu_of(env, "whole") == "gpu-0/7g.80gb@0-7"


async def test_a_large_pod_preempts_the_small_ones_in_its_way(env):
    await env.add_nodes(a=h100s())
    for number in range(7):
        await env.running(f"small-{number}", gpumem=4000)
    await env.create("large", gpumem="30Gi", spec=await env.priority(100))
    assert await gpu_of(env, "large") == "gpu-0/3g.40gb@4-7"
    assert len(await env.all()) == 5


async def test_a_gpu_is_cordoned_with_all_its_placements(env):
    await env.add_nodes(a=h100s(2))
    await env.gpuslice("cordon", "a")
    await env.gpuslice("uncordon", "a", "gpu-1")

    async def is_published():
        spec = (await env.api.get(paths.named(paths.GPU_NODES, "a"), dict))["spec"]
        closed = [each["parent"] for each in spec["migPlacements"] if each["cordoned"]]
        return closed == ["gpu-0"] * 18

    await eventually(is_published)
    await env.create("pod", gpumem=4000, gpu_id="gpu-0/1g.10gb@6-6,gpu-1/1g.10gb@0-0")
    assert await gpu_of(env, "pod") == "gpu-1/1g.10gb@0-0"
