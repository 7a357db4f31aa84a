"""No GPU pod is bound to a node whose agent is down or is being replaced."""

import pytest

from gpuslice.kube import paths
from tests.builders import manifest
from tests.cluster.environment import NOW, gpus
from tests.waiting import eventually

AWAY = "its agent is down or is being replaced"
OWN_PODS = paths.namespaced("gpuslice-system", "pods")
AGENT = paths.named(OWN_PODS, "agent")


async def is_refused(env, name):
    """The extender's watches may lag, so a dry call goes first."""
    probe = manifest("probe", gpumem=1000)
    probe["metadata"] |= {"uid": "probe", "namespace": env.namespace}

    async def is_closed():
        return AWAY in str(await env.verb("filter", Pod=probe, NodeNames=["a"]))

    await eventually(is_closed)
    await env.create(name, gpumem=1000)
    await env.refusal(name, AWAY)


async def set_ready(env, status):
    conditions = [{"type": "Ready", "status": status}]
    await env.api.patch(f"{AGENT}/status", {"status": {"conditions": conditions}})


@pytest.mark.parametrize("tickets", [False, True])
async def test_while_the_agents_pod_is_not_ready_or_is_terminating(env, tickets):
    await env.add_nodes(tickets=tickets, a=gpus())
    agent = manifest("agent", {"simulation.gpuslice.io/never-start": ""}, spec={"nodeName": "a"})
    agent["metadata"]["labels"] = {"app.kubernetes.io/name": "gpuslice-agent"}
    agent["metadata"]["finalizers"] = ["test.gpuslice.io/keep"]
    await env.api.call("POST", OWN_PODS, agent)
    try:
        await is_refused(env, "first")
        await set_ready(env, "True")
        await env.bound("first")
        await env.api.call("DELETE", AGENT)
        await is_refused(env, "second")
    finally:
        await env.api.call("DELETE", AGENT, NOW)
        await env.api.patch(AGENT, {"metadata": {"finalizers": None}})
    await env.bound("second")


async def test_a_pod_with_a_ticket_waits_for_the_nodes_slots_and_is_woken_by_them(env):
    await env.add_nodes(tickets=True, a=gpus())
    await env.running("before", gpumem=1000)

    async def set_slots(count):
        status = {"status": {"allocatable": {"gpuslice.io/share": count}}}
        await env.api.patch(f"{paths.NODES}/a/status", status)

    await set_slots(0)
    await is_refused(env, "after")
    assert "gpuslice.io/share" in await env.gpuslice("why", "after", "-n", env.namespace)
    await set_slots(32)
    await env.bound("after")

    async def is_woken():
        return "gpuslice.io/woken" in (await env.get("before"))["metadata"]["annotations"]

    await eventually(is_woken)
