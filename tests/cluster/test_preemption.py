"""Important pods take the shares of less important ones."""

import asyncio

import pytest

from tests.builders import container
from tests.cluster.environment import gpus, grants
from tests.waiting import eventually


async def leaving(env):
    pods = (pod["metadata"] for pod in await env.all())
    return {about["name"] for about in pods if "deletionTimestamp" in about}


async def evicted(env, count):
    async def enough():
        names = await leaving(env)
        return len(names) >= count and names

    return await eventually(enough)


async def fill(env, **pods):
    """A finalizer keeps each in sight, and on its GPU, after its eviction."""
    for name, asks in pods.items():
        await env.run(name, finalizer=True, **asks)


async def protect(env, labels, pods, allowed):
    spec = {"selector": {"matchLabels": labels}, "minAvailable": pods - allowed}
    path = await env.add("policy/v1", "PodDisruptionBudget", "budget", spec=spec)

    async def is_counted():
        status = (await env.api.get(path, dict))["status"]
        return (status["currentHealthy"], status["disruptionsAllowed"]) == (pods, allowed)

    await eventually(is_counted)
    return path


async def a_later_pod_preempts(env):
    """By then the pods that waited before it have been judged."""
    await env.add_nodes(later=gpus(model="Later"))
    await env.run("later-low", model="Later")
    await env.run("later", model="Later", spec=await env.priority(1))


async def test_one_gpu_is_emptied_and_kept_for_the_pod_that_it_was_emptied_for(env):
    await env.add_nodes(a=gpus(2))
    await fill(env, **{f"low-{n}": {"gpumem": 8000} for n in range(6)})
    await env.create("high", gpus=1, spec=await env.priority(100))
    victims = await evicted(env, 3)
    (gpu,) = {grants(await env.get(name))[0]["gpu"] for name in victims}
    for name in victims:
        (event,) = await eventually(lambda name=name: env.events(name, "Preempted"))
        assert "goes to pod high, which has the priority 100" in event["message"]
    (event,) = await eventually(lambda: env.events("high", "Preempting"))
    assert all(name in event["message"] for name in victims)

    *early, last = victims
    await asyncio.gather(*map(env.release, early))
    await env.metric_reaches(8000 << 20, "gpu_memory_allocated_bytes", gpu=gpu)
    await env.create("replacement", gpumem=8000)
    await env.refusal("replacement")
    await env.release(last)
    assert grants(await env.bound("high"))[0]["gpu"] == gpu
    assert await leaving(env) == set()
    await env.refusal("replacement")


async def test_a_disruption_budget_is_kept_and_its_pods_go_once_it_allows(env):
    await env.add_nodes(a=gpus())
    guarded = {"app": "guarded"}
    await fill(env, **{name: {"gpumem": 12000, "labels": guarded} for name in "ab"})
    budget = await protect(env, guarded, pods=2, allowed=1)
    await env.create("high", model="A10", spec=await env.priority(100))
    await env.refusal("high")
    await a_later_pod_preempts(env)
    assert await leaving(env) == set()
    await env.api.patch(budget, {"spec": {"minAvailable": 0}})
    assert await evicted(env, 2) == {"a", "b"}


@pytest.mark.parametrize(
    "eased", [{"unhealthyPodEvictionPolicy": "AlwaysAllow"}, {"minAvailable": 1}], ids=str
)
async def test_a_pod_that_is_not_ready_goes_when_the_api_server_would_evict_it(env, eased):
    await env.add_nodes(a=gpus())
    guarded = {"app": "guarded"}
    await fill(env, **{name: {"gpumem": 12000, "labels": guarded} for name in ("crashing", "well")})
    budget = await protect(env, guarded, pods=2, allowed=0)
    unready = {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}
    await env.api.patch(f"{env.pods}/crashing/status", unready)

    async def is_counted():
        return (await env.api.get(budget, dict))["status"]["currentHealthy"] == 1

    await eventually(is_counted)
    await env.create("high", gpumem=12000, model="A10", spec=await env.priority(100))
    await env.refusal("high")
    await a_later_pod_preempts(env)
    assert await leaving(env) == set()
    await env.api.patch(budget, {"spec": eased})
    assert await evicted(env, 1) == {"crashing"}


@pytest.mark.parametrize("gpus_fit", [True, False])
async def test_the_scheduler_evicts_for_cpu_only_where_the_gpus_would_fit(env, gpus_fit):
    await env.add_nodes(a=gpus())
    high, all_cpu = await env.priority(100), [container(limits={"cpu": 64})]
    await fill(
        env,
        equal={"gpumem": 16000, "spec": high},
        busy={"spec": {"containers": all_cpu}},
    )
    vetoes = await env.metric("extender_requests_total", verb="preempt", result="no_fit")
    await env.create("high", gpumem=8000 if gpus_fit else 9000, spec=high | {"containers": all_cpu})
    if gpus_fit:
        assert await evicted(env, 1) == {"busy"}
        await env.release("busy")
        await env.bound("high")
    else:
        await env.refusal("high", "Insufficient cpu")
        assert await env.metric("extender_requests_total", verb="preempt", result="no_fit") > vetoes
        assert await leaving(env) == set()


async def test_a_pod_that_lacks_both_cpu_and_a_gpu_gets_both(env):
    await env.add_nodes(a=gpus())
    all_cpu = {"containers": [container(limits={"cpu": 64})]}
    await env.run("on-the-card", gpus=1)
    await env.run("on-the-cpu", spec=all_cpu)
    await env.run("high", gpus=1, spec=await env.priority(100) | all_cpu)
    assert [pod["metadata"]["name"] for pod in await env.all()] == ["high"]
