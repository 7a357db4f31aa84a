"""A GPU whose memory is the node's RAM, beside pods that the cluster's own scheduler places."""

import asyncio
import json
import os
import signal

import msgspec

from gpuslice.gpus.unified_memory import TOO_LITTLE_RAM
from gpuslice.kube import paths
from gpuslice.kube.client import connect
from gpuslice.objects.resources import footprint_in
from gpuslice.simulation.fleet import Fleet
from gpuslice_cli.localcluster import manifests
from nodeagent.simulation.nodes import simulate
from tests.builders import container, manifest
from tests.cluster.environment import gpus, grants, in_a_task_of_its_own
from tests.cluster.test_why import deployment
from tests.waiting import eventually

OWN_PODS = paths.namespaced("gpuslice-system", "pods")
APU = {"name": "apu", "memory": "122Gi", "gpus": [gpus(1, 96 << 10, "Halo", "amd", unified=True)]}
DISCRETE = {"name": "discrete", "memory": "16Gi", "gpus": [gpus(1, 96 << 10)]}


async def add_nodes(env, *groups):
    for group in groups:
        env.stack.push_async_callback(env.remove_node, group["name"])
    agent = await env.stack.enter_async_context(connect(env.cluster.plane.simulation_kubeconfig))
    nodes = simulate(msgspec.convert({"nodes": groups}, Fleet), env.api, agent)
    await env.stack.enter_async_context(in_a_task_of_its_own(nodes))
    for group in groups:
        await eventually(lambda g=group: env.metric("gpu_memory_capacity_bytes", node=g["name"]))


def ram(amount, **spec):
    return {"containers": [container(resources={"requests": {"memory": amount}})], **spec}


async def holders(env):
    query = {"labelSelector": "gpuslice.io/placeholder=ram"}
    return (await env.api.get(OWN_PODS, dict, query))["items"]


async def holds(env, gib):
    async def reached():
        specs = [pod["spec"] for pod in await holders(env)]
        amounts = (footprint_in(spec["containers"][0]["resources"]["requests"]) for spec in specs)
        are_bound = all("nodeName" in spec for spec in specs)
        return are_bound and sum(each.ram_mib for each in amounts) == gib << 10

    await eventually(reached)


async def resize(env, name, gpumem):
    edit = {"metadata": {"annotations": {"gpuslice.io/gpumem": gpumem}}}
    await env.api.patch(paths.named(env.pods, name), edit)


async def replicas_that_fit(env, status=0, **asks):
    answer = await env.answer("fit", "-f-", stdin=json.dumps(manifest(**asks)), status=status)
    return answer["items"][0]["replicasThatFit"]


async def test_the_second_waits_in_either_order(env):
    await add_nodes(env, APU)
    await env.running("share", gpumem="88Gi")
    await env.create("cpu", spec=ram("100Gi", **await env.priority(1000)))
    await env.refusal("cpu", "Insufficient memory")
    await env.delete("share")
    await env.bound("cpu")

    await env.create("later", gpumem="88Gi", spec=ram("2Gi"))
    await env.refusal("later", TOO_LITTLE_RAM)
    why = await env.answer("why", "later")
    assert why["obstacles"] == [{"kind": "memory", "text": TOO_LITTLE_RAM}]
    assert why["changes"] == ["set gpuslice.io/gpumem: 20Gi"]
    assert await replicas_that_fit(env, gpumem="10Gi", spec=ram("1Gi")) == 2
    await env.delete("cpu")
    await env.bound("later")
    await holds(env, 88)


async def test_of_two_that_arrive_together_one_is_bound(env):
    await add_nodes(env, APU)
    for pause in (0, 0.01, 0.03):
        await env.create("share", gpumem="88Gi")
        await asyncio.sleep(pause)
        await env.create("cpu", spec=ram("100Gi"))
        await env.settled(bound=1, waiting=1)
        await env.clear()
        await holds(env, 0)


async def test_only_a_share_on_the_unified_gpu_takes_ram(env):
    await add_nodes(env, APU, DISCRETE)
    placed = [await env.run(name, gpumem="75%") for name in ("one", "two")]
    assert {pod["spec"]["nodeName"] for pod in placed} == {"apu", "discrete"}
    await holds(env, 72)
    assert [pod["spec"]["nodeName"] for pod in await holders(env)] == ["apu"]


async def test_a_request_can_include_the_share(env):
    await add_nodes(env, APU)
    await env.run("by-hand", gpumem="88Gi", spec=ram("92Gi"))
    await env.run("cpu", spec=ram("30Gi"))
    assert await holders(env) == []
    await env.clear()
    await env.run("whole", gpus=1, spec=ram("40Gi"))
    await holds(env, 96 - 40)


async def test_the_ram_follows_a_resize(env):
    await add_nodes(env, APU)
    await env.running("share", {"simulation.gpuslice.io/holds-mib": 100}, gpumem="40Gi")
    await env.run("cpu", spec=ram("70Gi"))
    await resize(env, "share", "60Gi")
    (event,) = await eventually(lambda: env.events("share", "GPUResizePending"))
    assert TOO_LITTLE_RAM in event["message"]
    await env.delete("cpu")
    await eventually(lambda: env.events("share", "GPUResized"))
    await holds(env, 60)

    await env.run("beside", spec=ram("60Gi"))
    await env.create("too-large", spec=ram("50Gi"))
    await env.create("fits-then", spec=ram("30Gi"))
    await env.settled(bound=2, waiting=2)
    await resize(env, "share", "30Gi")
    await env.bound("fits-then")
    await holds(env, 30)
    await env.refusal("too-large")


async def test_a_running_share_gets_the_holder_that_it_lacks(env):
    await add_nodes(env, APU)
    await env.running("share", gpumem="88Gi")
    env.cluster.processes["extender"].kill()
    await env.api.call("DELETE", OWN_PODS, {"gracePeriodSeconds": 0})
    await env.restart_extender()
    await holds(env, 88)


async def test_a_share_is_preempted_for_its_ram_and_never_in_vain(env):
    await add_nodes(env, APU)
    await env.run("cpu", spec=ram("50Gi"))
    await env.running("low", gpumem="40Gi")
    urgent = await env.priority(100)
    await env.create("hopeless", gpumem="80Gi", spec=urgent)
    await env.create("next-cpu", spec=ram("40Gi"))
    await env.settled(bound=2, waiting=2)
    await env.create("urgent", gpumem="50Gi", spec=urgent)
    assert grants(await env.bound("urgent"))[0]["memoryMiB"] == 50 << 10
    await env.settled(bound=2, waiting=2)
    (event,) = await eventually(lambda: env.events("low", "Preempted"))
    assert "urgent" in event["message"]
    await holds(env, 50)


async def test_no_share_is_bound_before_the_scheduler_has_given_it_the_ram(env):
    await add_nodes(env, APU)
    scheduler = env.cluster.processes["kube-scheduler"].pid
    os.kill(scheduler, signal.SIGSTOP)
    try:
        pod = await env.create("share", gpumem="88Gi")
        assert await env.bind(pod, "apu") == {"Error": TOO_LITTLE_RAM}
        assert await env.allocated() == {}
    finally:
        os.kill(scheduler, signal.SIGCONT)
    await env.bound("share")


async def test_the_commands_count_the_ram_of_other_pods_and_of_those_that_would_go(env):
    await add_nodes(env, APU)
    await env.run("cpu", spec=ram("70Gi"))
    (node,) = (await env.answer("nodes"))["items"]
    assert node["cards"][0]["fits"]["memoryMiB"] == 52 << 10
    serving = deployment(2, gpumem="30Gi")
    answer = await env.answer("fit", "-f-", stdin=json.dumps(serving), status=3)
    assert answer["items"][0]["obstacles"] == [{"kind": "memory", "text": TOO_LITTLE_RAM}]

    serving["spec"]["replicas"] = 1
    await env.kubectl("apply", "-f-", stdin=serving)
    await env.settled(bound=2, waiting=0)
    await env.kubectl("set", "image", "deployment/serve", "app=newer")
    await env.settled(bound=2, waiting=1)
    (new,) = [pod["metadata"]["name"] for pod in await env.all() if "nodeName" not in pod["spec"]]
    assert "rollout" in [each["kind"] for each in (await env.answer("why", new))["obstacles"]]
    await env.kubectl("delete", "deployment/serve", "--cascade=foreground")


async def test_the_services_of_the_strix_halo_example_start_and_can_be_updated(env):
    await env.add_nodes(halo=gpus(size=96 << 10, vendor="amd", model="Radeon 8060S", unified=True))
    example = str(manifests.DEPLOY / "examples/strix-halo.yaml")
    await env.kubectl("apply", "-f", example)
    env.stack.push_async_callback(env.kubectl, "delete", "-f", example)
    rollout = "rollout", "status", "--timeout=60s", "deployment", "llm-server", "image-generator"
    await env.kubectl(*rollout)
    await env.kubectl("set", "env", "deployment", "--all", "VERSION=2")
    await env.kubectl(*rollout)
    assert await env.allocated() == {("halo", "gpu-0"): 88 << 10}
