"""Guarantees, borrowing and reclaim through the real scheduler."""

import aiohttp
import pytest

from gpuslice.objects.names import GUARANTEED_GPUCORES, GUARANTEED_GPUMEM
from tests.cluster.environment import ClusterEnv, gpus
from tests.cluster.test_preemption import a_later_pod_preempts, evicted, leaving
from tests.waiting import eventually


async def new_team(env):
    await (team := ClusterEnv(env.cluster, env.stack)).open()
    env.stack.push_async_callback(team.clear)
    return team


@pytest.fixture
async def other(env):
    return await new_team(env)


async def guarantee(team, mib):
    about = {"name": "gpus", "annotations": {GUARANTEED_GPUMEM: str(mib)}}
    path = await team.add("v1", "ResourceQuota", "gpus", metadata=about)
    team.stack.push_async_callback(team.api.call, "DELETE", path)

    async def is_known():
        async with aiohttp.request("GET", team.cluster.metrics_url) as response:
            return (
                f'guarantee_memory_bytes{{namespace="{team.namespace}"}}' in await response.text()
            )

    await eventually(is_known)
    return path


async def test_a_guarantee_is_lent_and_reclaimed_and_nobody_takes_it_back(env, other):
    await env.add_nodes(a=gpus(3))
    await guarantee(env, 24000)
    await guarantee(other, 24000)
    important = await env.priority(100)
    for name in "xyz":
        await other.running(name, gpus=1, spec=important, finalizer=True)
    await env.metric_reaches(48000 << 20, "borrowed_memory_bytes", namespace=other.namespace)
    reclaimed = await env.metric("reclaimed_pods_total")

    await env.create("within", gpus=1)
    (victim,) = await evicted(other, 1)
    (event,) = await eventually(lambda: other.events(victim, "Preempted"))
    assert "above its guarantee. Another namespace reclaims it" in event["message"]
    (event,) = await eventually(lambda: env.events("within", "GPUReclaiming"))
    assert event["message"].startswith("Waiting for 1 borrower to end")
    assert "EvictionByEvictionAPI" in str((await other.get(victim))["status"]["conditions"])

    await other.create("replacement", gpus=1, model="A10", spec=important)
    await env.create("beyond", gpus=1, model="A10")
    await other.refusal("replacement"), await env.refusal("beyond")
    # The victim has its grace period.
    await env.refusal("within")
    await other.delete(victim), await other.release(victim)
    await env.bound("within")
    await a_later_pod_preempts(await new_team(env))
    assert (await leaving(other), await env.events("within", "Preempted")) == (set(), [])
    assert await env.metric("reclaimed_pods_total") == reclaimed + 1


async def test_an_unreadable_value_is_reported_and_guarantees_nothing(env):
    path = await guarantee(env, "1Gi")
    await env.api.patch(path, {"metadata": {"annotations": {GUARANTEED_GPUCORES: "1,5"}}})
    (event,) = await eventually(lambda: env.events("gpus", "GPUObjectFault"))
    assert f'{GUARANTEED_GPUCORES}: "1,5": a comma can be read two ways' in event["message"]
    await env.metric_reaches(0, "guarantee_memory_bytes", namespace=env.namespace)
