"""No pod is lost because the agent is away."""

import asyncio
import itertools
import os
import signal

import pytest

from gpuslice.requests.reasons import AGENT_IS_AWAY
from tests.node.environment import ON_THE_NODE, STAY, gpu_container
from tests.node.gpu_programs import CUDA
from tests.node.test_handover import prove
from tests.waiting import eventually

# Its first line of output has what the limiter answers to one MiB too many, and then to all.
LIMITED = f"export GOT=$(printf 'plain 5001\\nplain 5000\\n' | {CUDA} | tr '\\n' ,)"


def limited_container():
    app = gpu_container(then=STAY)
    app["command"][2] = f"{LIMITED}; {app['command'][2]}"
    return app


# The kubelet tries a waiting pod again after a minute or more.
@pytest.mark.parametrize("tries", [1, pytest.param(2, marks=pytest.mark.slow)])
async def test_a_bare_pod_and_a_deployment_run_again_after_a_reboot(env, tries):
    env.host.install_nvidia()
    (gpu,) = env.host.add_nvidia(10000)
    await env.start_agent(gpus=1)
    labels, spec = {"app": "served"}, {"containers": [limited_container()], **ON_THE_NODE}
    about = {"labels": labels, "annotations": {"gpuslice.io/gpumem": "5000"}}
    wanted = {"selector": {"matchLabels": labels}, "template": {"metadata": about, "spec": spec}}
    deployment = await env.add("apps/v1", "Deployment", "served", spec=wanted)
    env.stack.push_async_callback(env.api.call, "DELETE", deployment)
    await env.create("bare", gpumem=5000, spec=spec)

    async def in_phase(phase, count):
        pods = [pod for pod in await env.all() if pod["status"]["phase"] == phase]
        return len(pods) == count and {pod["metadata"]["name"] for pod in pods}

    before = await eventually(lambda: in_phase("Running", 2))
    env.node.power_off()
    await env.node.boot()
    # The kubelet is up before any pod, and so before the agent.
    assert await eventually(lambda: in_phase("Failed", 1)) == before - {"bare"}

    async def has_waited():
        events = await env.events("bare", "FailedPrepareDynamicResources")
        return sum(each["count"] for each in events) >= tries

    await eventually(has_waited, 180)
    assert len(await env.all()) == 3
    await env.restart_agent()

    async def only_the_running_are_left():
        return len(await env.all()) == 2 and await in_phase("Running", 2)

    (replacement,) = await eventually(only_the_running_are_left) - {"bare"}
    assert replacement not in before
    for name, run in (("bare", 1), (replacement, 0)):
        assert (await prove(env, name, run=run)).env["GOT"] == "2,0,"
    assert await env.metric("gpu_memory_allocated_bytes", gpu=gpu.id) == 10000 << 20


async def test_an_agent_that_is_stopped_fails_none_of_a_stream_of_pods(env):
    env.host.install_nvidia()
    env.host.add_nvidia()
    await env.start_agent(gpus=1)
    await env.give_pods_a_controller()
    agent = env.node.processes["agent"]
    await env.create("pod-0", gpumem=200)
    await env.report("pod-0")
    for number in itertools.count(1):
        await env.create(name := f"pod-{number}", gpumem=200)
        if number == 2:
            os.kill(agent.inner_pid, signal.SIGTERM)
        if agent.status is not None:
            break
        await asyncio.sleep(0.3)
    await env.refusal(name)
    assert (await env.inventory())["problem"] == "its agent is down or is being replaced"
    await env.restart_agent()
    for each in range(number + 1):
        await env.report(f"pod-{each}")


async def test_a_killed_agent_is_ready_again_only_once_it_can_take_a_ticket(env):
    env.host.install_nvidia()
    env.host.add_nvidia()
    await env.start_agent(gpus=1)

    def registrations():
        return (env.node.folder / "agent.log").read_text().count("ticket.gpuslice.io: registered")

    env.node.stop("agent")
    earlier = registrations()
    await env.restart_agent()
    await eventually(env.agent_is_ready)
    assert registrations() > earlier
    await env.create("bare", gpumem=200)
    await env.report("bare")
    assert await env.events("bare", "FailedPrepareDynamicResources") == []


async def test_a_node_is_closed_for_a_while_if_its_kubelet_takes_no_tickets(env):
    env.host.install_nvidia()
    env.host.add_nvidia()
    await env.start_agent(gpus=1)

    async def state():
        inventory = await env.inventory()
        return inventory["problem"], inventory["tickets"], await env.agent_is_ready()

    async def reaches(*wanted):
        return await state() == wanted

    env.node.stop("agent")
    env.write_settings(pluginRegistryDir=str(env.host.root / "unwatched"))
    await env.restart_agent()
    await eventually(lambda: reaches(AGENT_IS_AWAY, True, False))
    await eventually(lambda: reaches("", False, True))
