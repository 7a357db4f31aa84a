"""ResourceClaims, allocated by the real scheduler on simulated nodes."""

from collections import Counter

import pytest

from gpuslice.kube import paths
from gpuslice.kube.client import ApiError, connect
from tests.builders import asking, container, manifest, on_claim
from tests.cluster.environment import gpus, grants


async def test_claims_select_by_memory_and_driver_version(env):
    await env.add_nodes(
        "dra",
        old=gpus(size=81000, driverVersion="535.247.01"),
        small=gpus(size=15000, driverVersion="580.82.07"),
        new=gpus(size=81000, driverVersion="570.158.01"),
        nameless=gpus(size=81000),
    )
    wanted = (
        "gpu.driverVersion.compareTo(semver('570.0.0')) >= 0",
        "size.isGreaterThan(quantity('40Gi'))",
    )
    for name in ("first", "second"):
        await env.claim(name, *wanted)
    assert (await env.run("first", spec=on_claim("first")))["spec"]["nodeName"] == "new"
    await env.create("second", spec=on_claim("second"))
    await env.refusal("second", "cannot allocate all claims")


async def test_claims_fill_two_gpus_and_the_extender_counts_them_but_allocates_nothing(env):
    await env.add_nodes("dra", a=gpus(2, 16384))
    for number in range(9):
        await env.claim(f"c{number}", memory="4Gi", cores=10)
        await env.create(f"c{number}", spec=on_claim(f"c{number}"))
    await env.settled(bound=8, waiting=1)
    bound = [pod["metadata"]["name"] for pod in await env.all() if "nodeName" in pod["spec"]]
    assert Counter([await env.device_of(name) for name in bound]) == {
        ("a", "gpu-0"): 4,
        ("a", "gpu-1"): 4,
    }
    for gpu in ("gpu-0", "gpu-1"):
        await env.metric_reaches(16 << 30, "gpu_memory_allocated_bytes", gpu=gpu)
        assert await env.metric("gpu_cores_allocated_ratio", gpu=gpu) == 0.4

    await env.delete(bound[0])
    await env.settled(bound=8, waiting=0)
    await env.clear()
    await env.metric_reaches(0, "gpu_memory_allocated_bytes")
    share = await env.create("share", gpumem=1000)
    await env.refusal("share")
    assert "ResourceClaims only" in str(await env.verb("filter", Pod=share, NodeNames=["a"]))


async def test_gpumem_beside_a_claim(env, kubectl):
    await env.add_nodes(a=gpus())
    await env.claim("gpu")
    pod = await env.create(
        "on-gpu", gpumem="4Gi", spec=on_claim("gpu") | {"schedulerName": "gpuslice"}
    )
    assert pod["spec"]["schedulerName"] == "default-scheduler"
    assert "limits" not in pod["spec"]["containers"][0]["resources"]

    await env.add("resource.k8s.io/v1", "ResourceClaimTemplate", "each", spec={"spec": asking()})
    from_template = on_claim("x") | {
        "resourceClaims": [{"name": "x", "resourceClaimTemplateName": "each"}]
    }
    assert (await env.create("own", gpumem="4Gi", spec=from_template))["spec"][
        "schedulerName"
    ] == "default-scheduler"

    network = {
        "devices": {
            "requests": [{"name": "nic", "exactly": {"deviceClassName": "nic.example.com"}}]
        }
    }
    await env.add("resource.k8s.io/v1", "ResourceClaim", "nic", spec=network)
    assert (await env.create("on-nic", gpumem="4Gi", spec=on_claim("nic")))["spec"][
        "schedulerName"
    ] == "gpuslice"

    _, warned = await kubectl(
        "create", "-f-", stdin=manifest("early", gpumem="4", gpucores=30, spec=on_claim("later"))
    )
    assert "does not exist yet" in warned
    assert "the claim chooses the GPUs" in warned
    assert "For GiB, write" in warned

    second = on_claim("gpu", app=container("model"))
    second["containers"].insert(0, container("proxy"))
    with pytest.raises(ApiError, match=r"Write gpuslice\.io/gpumem\.model"):
        await env.create("wrong", gpumem="4Gi", spec=second)
    with pytest.raises(ApiError, match="4000m"):
        await env.create("unclear", gpumem="4000m", spec=on_claim("gpu"))
    both = on_claim("gpu")
    both["containers"][0]["resources"]["limits"] = {"nvidia.com/gpu": "1"}
    with pytest.raises(ApiError, match="both a GPU claim and a GPU limit"):
        await env.create("both", spec=both)
    assert grants(await env.run("share", gpumem=1000))


async def test_slices_come_back_and_an_agent_writes_only_its_own(env):
    await env.add_nodes("dra", a=gpus(2), b=gpus())
    await env.offers_devices(3)
    agent = await env.stack.enter_async_context(
        connect(await env.cluster.kubeconfig_of("gpuslice-agent", "a"))
    )
    with pytest.raises(ApiError, match="may write only its own slices"):
        await agent.call("DELETE", paths.named(paths.SLICES, "b-gpuslice-gpu-0"))
    await agent.call("DELETE", paths.named(paths.SLICES, "a-gpuslice-gpu-0"))
    await env.offers_devices(3)
    await env.gpuslice("cordon", "a", "gpu-1")
    await env.offers_devices(2)
