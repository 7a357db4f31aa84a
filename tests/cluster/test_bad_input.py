"""Bad input gets a message that names the cause, stops nothing and frees nothing."""

import io

import aiohttp

from extender.web.json_routes import MAX_BODY_BYTES
from gpuslice.kube import paths
from tests.builders import container
from tests.cluster.environment import gpus

MIB = 1 << 20


async def endless():
    for _ in range(20):
        yield b" " * MIB


async def test_malformed_and_oversized_bodies(env):
    await env.add_nodes(a=gpus())
    await env.run("p", gpumem=4000)
    verbs = [f"{env.cluster.extender_url}/{verb}" for verb in ("filter", "prioritize", "bind")]
    for url in [*verbs, f"{env.cluster.webhook_url}/admit"]:
        for body, status, cause in [
            (b"", 400, "truncated"),
            (b"<html>", 400, "malformed"),
            (b"[]", 400, "Expected `object`"),
            (b"{}", 400, "missing required field"),
            (
                b'{"Pod":{"metadata":{"name":"\xff"}},"Node":"\xff","request":{"uid":"\xff"}}',
                400,
                "UTF-8",
            ),
            (b'{"x":' + b"[" * 200_000, 400, "recursion"),
            (io.BytesIO(b" " * (MAX_BODY_BYTES + 1)), 413, "limit of 16 MiB"),
            (endless(), 413, "limit of 16 MiB"),
        ]:
            async with aiohttp.ClientSession() as session:
                response = await session.post(url, data=body, ssl=False)
                assert response.status == status
                assert cause in (await response.json())["Error"]
    assert await env.metric("gpu_memory_allocated_bytes") == 4000 * MIB


async def test_calls_that_a_wrong_scheduler_configuration_makes(env):
    pod = await env.create("p", spec={"schedulerName": "by-hand"})
    assert "nodeCacheCapable" in (await env.verb("filter", Pod=pod, Nodes={"items": []}))["Error"]
    # Without managedResources every pod comes by, and must be bound like any other.
    assert (await env.verb("filter", Pod=pod, NodeNames=["x", "y"]))["NodeNames"] == ["x", "y"]
    assert await env.bind(pod, "x") == {}


async def test_a_very_large_pod_passes_through(env):
    await env.add_nodes(a=gpus())
    # JSON spends six bytes on each of these.
    huge = container(env=[{"name": "TEXT", "value": "<" * 900_000}])
    await env.run("huge", gpumem=4000, spec={"containers": [huge]})
    await env.delete("huge")
    await env.metric_reaches(0, "gpu_memory_allocated_bytes")


async def test_an_unreadable_allocation_blocks_its_node_alone(env):
    await env.add_nodes(a=gpus(2), b=gpus())
    future = await env.create("future", gpumem=4000, spec={"schedulerName": "by-hand"})
    binding = {
        "metadata": {"name": "future", "annotations": {"gpuslice.io/allocation": '{"version":9}'}},
        "target": {"name": "a"},
    }
    await env.api.call("POST", f"{env.pods}/future/binding", binding)
    await env.metric_reaches(1, "node_blocked", node="a")
    assert (await env.run("first", gpus=1))["spec"]["nodeName"] == "b"
    await env.create("second", gpus=1)
    reason = await env.refusal("second")
    assert f"allocation of pod {future['metadata']['uid']} cannot be read" in reason
    assert "$.version" in reason
    await env.delete("future")
    await env.bound("second")


async def test_an_unreadable_gpunode_closes_its_node_and_keeps_its_shares(env):
    await env.add_nodes(a=gpus())
    await env.run("first", gpumem=16000)
    await env.stop_nodes()
    path = paths.named(paths.GPU_NODES, "a")
    await env.api.patch(path, {"spec": {"mode": "telepathy"}})
    await env.restart_extender()
    await env.create("small", gpumem=4000)
    await env.create("large", gpumem=16000)
    assert "GPUNode cannot be read: Invalid enum value 'telepathy'" in await env.refusal("small")
    await env.api.patch(path, {"spec": {"mode": "shares"}})
    await env.bound("small")
    await env.refusal("large")
    assert await env.allocated() == {("a", "gpu-0"): 20000}
