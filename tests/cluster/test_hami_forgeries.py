"""Any tenant can write HAMi's annotations. They count only where HAMi could have written them."""

from gpuslice.kube import paths
from gpuslice.kube.faults import REASON
from gpuslice.objects.vendors import AMD, NVIDIA
from tests.builders import container
from tests.cluster.environment import gpus, grants
from tests.cluster.test_hami import OPT_OUT, SHARE
from tests.waiting import eventually

MIB = 1 << 20
WHOLE = "gpu-0,NVIDIA,24000,100:;"


async def annotate(env, name, annotations):
    await env.api.patch(paths.named(env.pods, name), {"metadata": {"annotations": annotations}})


async def fault(env, name):
    return (await eventually(lambda: env.events(name, REASON)))[0]["message"]


async def as_hamis(env, name, record, **spec):
    spec |= {"nodeName": "a", "schedulerName": "hami-scheduler"}
    await env.create(name, {NVIDIA.record: record}, limits=SHARE, spec=spec, labels=OPT_OUT)


async def test_a_record_on_a_pod_that_hami_cannot_have_placed_counts_for_nothing(env):
    await env.add_nodes(a=gpus(), b=gpus(vendor="amd"))
    await env.quota("team", {"limits.gpuslice.io/gpumem": "48k"})
    for name, node, key, record in (
        ("nonsense", "a", NVIDIA.record, "nonsense"),
        ("formed", "a", NVIDIA.record, WHOLE),
        ("amd", "b", AMD.record, "any,MI300X,24000,304:;"),
    ):
        await env.create(name, {key: record}, spec={"nodeName": node})
    await env.run("later")
    await annotate(env, "later", {NVIDIA.record: WHOLE, AMD.record: "nonsense"})
    await env.run("ours", gpumem=1000, vendor="nvidia")
    await annotate(env, "ours", {NVIDIA.record: WHOLE})
    for name in ("nonsense", "formed", "amd", "later", "ours"):
        assert "HAMi's record is ignored" in await fault(env, name)
    assert await env.metric("gpu_memory_allocated_bytes") == 1000 * MIB
    await env.run("rest", gpumem=23000, vendor="nvidia")
    await env.run("whole", vendor="amd")


async def test_a_record_counts_no_further_than_the_pods_limits(env):
    await env.add_nodes(a=gpus(2, 23000))
    await as_hamis(env, "greedy", "gpu-0,NVIDIA,23000,100:gpu-1,NVIDIA,23000,100:;")
    assert "only as far as the pod's limits allow" in await fault(env, "greedy")
    assert await env.metric("gpu_memory_allocated_bytes") == 4000 * MIB
    assert grants(await env.run("whole", gpus=1))[0]["gpu"] == "gpu-1"
    await env.run("rest", gpumem=19000, gpucores=90)


async def test_the_entry_that_hami_2_5_writes_for_a_container_with_no_gpu(env):
    await env.add_nodes(a=gpus())
    containers = [container("proxy"), container("app", SHARE)]
    await as_hamis(env, "old", ",,0,0:;gpu-0,NVIDIA,4000,0:;", containers=containers)
    await env.metric_reaches(4000 * MIB, "gpu_memory_allocated_bytes")
    await env.run("rest", gpumem=20000)
    assert not await env.events("old", REASON)
