"""A cluster that is moving over from HAMi."""

import asyncio
import contextlib
import json

import msgspec
import pytest

from gpuslice.kube import paths
from gpuslice.kube.client import ApiError, connect
from gpuslice.objects.pod import Pod
from gpuslice.requests.compute_priority import compute_priority
from gpuslice.simulation.fleet import Fleet
from gpuslice_cli.localcluster.cluster import local_cluster
from tests.builders import container, inventory, make_gpu, manifest
from tests.cluster.environment import ClusterEnv, gpus, grants, scrape, shares
from tests.waiting import eventually

MIB = 1 << 20
SHARE = {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 4000}
OPT_OUT = {"hami.io/webhook": "ignore"}


async def placed_by_hami(env, name, record, node="a"):
    """As it stands after HAMi's bind. It is older than our webhook, so that is kept away."""
    annotations = {"hami.io/vgpu-devices-allocated": record, "hami.io/bind-phase": "success"}
    spec = {"nodeName": node, "schedulerName": "hami-scheduler"}
    await env.create(name, annotations, limits=SHARE, spec=spec, labels=OPT_OUT)
    await env.api.patch(paths.named(env.pods, name), {"metadata": {"labels": None}})


async def test_its_running_pods_are_counted_on_their_gpus_and_in_quotas(env):
    await env.add_nodes(a=gpus(2))
    await env.quota("team", {"limits.nvidia.com/gpumem": "100k"})
    await placed_by_hami(env, "old", "gpu-0,NVIDIA,20000,30:;")
    await env.metric_reaches(20000 * MIB, "gpu_memory_allocated_bytes", gpu="gpu-0")
    assert await env.metric("quota_memory_used_bytes", namespace=env.namespace) == 20000 * MIB
    assert grants(await env.run("new", gpumem=20000))[0]["gpu"] == "gpu-1"
    await env.create("next", gpumem=20000)
    await env.refusal("next")
    await env.delete("old")
    assert grants(await env.bound("next"))[0]["gpu"] == "gpu-0"


async def test_a_record_that_cannot_be_read_counts_with_the_pods_limits(env):
    await env.add_nodes(a=gpus(2))
    await placed_by_hami(env, "old", "gpu-1,NVIDIA,lots")
    await env.metric_reaches(4000 * MIB, "gpu_memory_allocated_bytes", gpu="gpu-1")
    (event,) = await eventually(lambda: env.events("old", "GPUObjectFault"))
    assert "is not in HAMi's format" in event["message"]
    assert grants(await env.run("whole", gpus=1))[0]["gpu"] == "gpu-0"
    await env.create("large", gpumem=20001)
    await env.refusal("large", "no GPU has 20001 MiB of memory free")
    await env.run("rest", gpumem=20000)


@pytest.mark.parametrize("key", ["hami.io/vgpu-devices-allocated", "hami.io/amd-devices-allocated"])
async def test_a_tenant_cannot_write_its_record_on_a_pod_that_has_a_node(env, key):
    await env.add_nodes(a=gpus(2))
    await placed_by_hami(env, "old", "gpu-0,NVIDIA,4000,0:;")
    forged = manifest("forged", {key: "gpu-1,NVIDIA,4000,0:;"}, limits=SHARE)
    forged["metadata"]["labels"] = OPT_OUT
    forged["spec"]["schedulerName"] = "hami-scheduler"
    on_a_node = forged | {"spec": forged["spec"] | {"nodeName": "a"}}
    old = paths.named(env.pods, "old")
    async with connect(await env.user("edit")) as tenant:

        async def may_edit():
            with contextlib.suppress(ApiError):
                return await tenant.patch(old, {"metadata": {"annotations": {"note": "mine"}}})

        await eventually(may_edit)
        with pytest.raises(ApiError, match="written by its scheduler"):
            await tenant.call("POST", env.pods, on_a_node)
        for change in ({key: "gpu-1,NVIDIA,1,0:;"}, {"hami.io/vgpu-devices-allocated": None}):
            with pytest.raises(ApiError, match="written by its scheduler"):
                await tenant.patch(old, {"metadata": {"annotations": change}})
        # A copy of an old pod, which HAMi will place anew.
        await tenant.call("POST", env.pods, forged)


async def test_its_annotations_for_type_uuid_and_numa(env):
    await env.add_nodes(a=gpus(4))
    models = ["NVIDIA A100-SXM4", "Tesla T4", "Tesla T4", "NVIDIA L4"]
    devices = (
        make_gpu(model=model, numa_node=numa)
        for model, numa in zip(models, (0, 0, 1, 1), strict=True)
    )
    env.publisher.publish("a", inventory(*devices))

    async def gpus_for(name, count=1, **asks):
        annotations = {f"nvidia.com/{key.replace('_', '-')}": value for key, value in asks.items()}
        pod = await env.run(name, annotations, limits=SHARE | {"nvidia.com/gpu": count})
        return [grant["gpu"] for grant in grants(pod)]

    assert await gpus_for("part", use_gputype="v100, a10") == ["gpu-0"]
    assert await gpus_for("other-type", nouse_gputype="t4,A10") == ["gpu-3"]
    assert await gpus_for("id", use_gpuuuid=" gpu-2 ") == ["gpu-2"]
    assert await gpus_for("other-id", use_gputype="T4", nouse_gpuuuid="gpu-2") == ["gpu-1"]
    assert await gpus_for("apart", 2, use_gputype="T4") == ["gpu-1", "gpu-2"]
    together = {"nvidia.com/use-gputype": "T4", "nvidia.com/numa-bind": "true"}
    await env.create("together", together, limits=SHARE | {"nvidia.com/gpu": 2})
    await env.refusal("together", "no NUMA node has enough GPUs")


@pytest.mark.parametrize(
    ("of_nodes", "of_gpus", "place"),
    [("binpack", "binpack", ("a", True)), ("binpack", "spread", ("a", False)),
     ("spread", "binpack", ("b", False))],
)  # fmt: skip
async def test_its_policies(env, of_nodes, of_gpus, place):
    await env.add_nodes(a=gpus(2), b=gpus(2))
    await placed_by_hami(env, "old", "gpu-1,NVIDIA,4000,0:;")
    await env.metric_reaches(4000 * MIB, "gpu_memory_allocated_bytes")
    policies = {"hami.io/node-scheduler-policy": of_nodes, "hami.io/gpu-scheduler-policy": of_gpus}
    pod = await env.run("new", policies, limits=SHARE)
    assert (pod["spec"]["nodeName"], grants(pod)[0]["gpu"] == "gpu-1") == place


async def test_its_cordon_closes_a_gpu_until_it_is_lifted(env):
    async def cordon(ids):
        change = {"metadata": {"annotations": {"hami.io/device-cordon": ids}}}
        await env.api.patch(paths.named(paths.NODES, "a"), change)

    await env.add_nodes(a=gpus(2))
    probe = await env.create("probe", gpumem=1, gpus=2, spec={"schedulerName": "nobody"})
    await cordon("gpu-0, GPU-1")

    async def extender_knows():
        return "cordoned" in str(await env.verb("filter", Pod=probe, NodeNames=["a"]))

    await eventually(extender_knows)
    await env.create("p", limits=SHARE)
    await env.refusal("p", "no GPU is healthy and not cordoned")
    await cordon("gpu-0")
    assert grants(await env.bound("p"))[0]["gpu"] == "gpu-1"


async def test_its_opt_out_label_on_a_pod_or_a_namespace(env):
    async def is_left_alone(name, **fields):
        pod = await env.create(name, limits={"nvidia.com/gpu": 1}, **fields)
        await env.delete(name)
        return pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1"}

    assert not await is_left_alone("plain")
    assert await is_left_alone("labelled", labels=OPT_OUT)
    namespace = paths.named("/api/v1/namespaces", env.namespace)
    await env.api.patch(namespace, {"metadata": {"labels": OPT_OUT}})
    await eventually(lambda: is_left_alone("plain"))


async def test_what_is_not_supported_is_named(env, kubectl):
    await env.add_nodes(a=gpus())
    with pytest.raises(ApiError, match=r'nvidia\.com/vgpu-mode: "mps"'):
        await env.create("mps", {"nvidia.com/vgpu-mode": "mps"}, limits=SHARE)

    annotations = {
        "hami.io/device-scoring-weights": "slot=1,core=1,memory=3",
        "hami.io/gpu-scheduler-policy": "mutex",
        "hami.io/vgpu-devices-allocated": "gpu-9,NVIDIA,1,0:;",
    }
    variables = [{"name": "CUDA_DISABLE_CONTROL", "value": "true"}]
    app = container(limits=SHARE | {"nvidia.com/priority": 1}, env=variables)
    pod = manifest("p", annotations, spec={"containers": [app], "schedulerName": "hami-scheduler"})
    _, warnings = await kubectl("create", "-f-", stdin=pod)
    for name in ("scoring-weights", "mutex", "CUDA_DISABLE_CONTROL", "hami-scheduler"):
        assert name in warnings
    bound = await env.bound("p")
    assert compute_priority(msgspec.convert(bound, Pod), "app") == "low"
    assert "hami.io/vgpu-devices-allocated" not in bound["metadata"]["annotations"]


async def test_the_schedulers_half_of_its_dashboard(env):
    url = env.cluster.metrics_url
    await env.add_nodes(a=gpus())
    assert await scrape(url, "hami_gpu_memory_limit_bytes") == 0
    await env.restart_extender("--hami-metrics")
    await asyncio.gather(*(env.run(name, gpumem=3000, gpucores=15) for name in "ab"))
    labels = {"zone": "vGPU", "node": "a", "device_uuid": "gpu-0", "device_index": "0"}
    expected = {
        "hami_gpu_memory_limit_bytes": 24000 * MIB,
        "hami_gpu_memory_allocated_bytes": 6000 * MIB,
        "hami_gpu_core_allocated_ratio": 30,
        "hami_gpu_shared_count": 2,
        "hami_node_gpu_memory_allocated_ratio": 0.25,
    }
    assert {name: await scrape(url, name, **labels) for name in expected} == expected


async def test_a_renamed_count_is_followed_in_pods_quotas_and_warnings(tmp_path):
    """The API server has to know the name too, so this takes a cluster of its own."""
    options = ["--resource-aliases", "nvidia.com/vgpu=nvidia.com/gpu"]
    async with contextlib.AsyncExitStack() as stack:
        cluster = local_cluster(Fleet([]), tmp_path, extender_options=options)
        env = ClusterEnv(await stack.enter_async_context(cluster), stack)
        await env.open()
        await env.add_nodes(a=gpus(4))
        await env.quota("team", {"limits.nvidia.com/vgpu": 3})
        pod = manifest("two", limits={"nvidia.com/vgpu": 2, "nvidia.com/gpumem": 4000})
        for _ in range(2):
            await env.kubectl("apply", "-f-", stdin=pod)
        assert shares(await env.bound("two")) == {"app": [4000, 4000]}
        _, warnings = await env.kubectl(
            "create", "-f-", stdin=manifest("whole", limits={"nvidia.com/vgpu": 1})
        )
        assert warnings == ""
        assert shares(await env.bound("whole")) == {"app": [24000]}
        await env.create("more", gpumem=4000)
        await env.refusal("more", "limits.nvidia.com/vgpu")
        assert "limits.nvidia.com/vgpu" in json.dumps(await env.answer("why", "more"))
        with pytest.raises(ApiError, match="disagree"):
            await env.create("both", limits={"nvidia.com/vgpu": 1, "nvidia.com/gpu": 2})
