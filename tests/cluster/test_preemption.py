"""Important pods take the shares of less important ones."""

import asyncio

import pytest

from tests.builders import container
from tests.cluster.scene import gpus, grants
from tests.waiting import eventually


async def leaving(scene):
    pods = (pod["metadata"] for pod in await scene.all())
    return {about["name"] for about in pods if "deletionTimestamp" in about}


async def evicted(scene, count):
    async def enough():
        names = await leaving(scene)
        return len(names) >= count and names

    return await eventually(enough)


async def fill(scene, **pods):
    """A finalizer keeps each in sight, and on its card, after its eviction."""
    for name, asks in pods.items():
        await scene.run(name, finalizer=True, **asks)


async def protect(scene, labels, pods, allowed):
    spec = {"selector": {"matchLabels": labels}, "minAvailable": pods - allowed}
    path = await scene.add("policy/v1", "PodDisruptionBudget", "budget", spec=spec)

    async def is_counted():
        status = (await scene.api.get(path, dict))["status"]
        return (status["currentHealthy"], status["disruptionsAllowed"]) == (pods, allowed)

    await eventually(is_counted)
    return path


async def a_later_pod_preempts(scene):
    """By then the pods that waited before it have been judged."""
    await scene.add_nodes(later=gpus(model="Later"))
    await scene.run("later-low", model="Later")
    await scene.run("later", model="Later", spec=await scene.priority(1))


async def test_one_card_is_emptied_and_kept_for_the_pod_that_it_was_emptied_for(scene):
    await scene.add_nodes(a=gpus(2))
    await fill(scene, **{f"low-{n}": {"gpumem": 8000} for n in range(6)})
    await scene.create("high", gpus=1, spec=await scene.priority(100))
    victims = await evicted(scene, 3)
    (card,) = {grants(await scene.get(name))[0]["gpu"] for name in victims}
    for name in victims:
        (event,) = await eventually(lambda name=name: scene.events(name, "Preempted"))
        assert "goes to pod high, which has the priority 100" in event["message"]
    (event,) = await eventually(lambda: scene.events("high", "Preempting"))
    assert all(name in event["message"] for name in victims)

    *early, last = victims
    await asyncio.gather(*map(scene.release, early))
    await scene.metric_reaches(8000 << 20, "gpu_memory_allocated_bytes", gpu=card)
    await scene.create("replacement", gpumem=8000)
    await scene.refusal("replacement")
    await scene.release(last)
    assert grants(await scene.bound("high"))[0]["gpu"] == card
    assert await leaving(scene) == set()
    await scene.refusal("replacement")


async def test_the_victims_are_the_least_important_and_then_the_fewest(scene):
    await scene.add_nodes(a=gpus(2))
    await fill(
        scene,
        middling={"gpu_id": "gpu-0", "spec": await scene.priority(10)},
        large={"gpumem": 12000},
        **{f"small-{n}": {"gpumem": 4000} for n in range(3)},
    )
    await scene.create("high", gpumem=12000, spec=await scene.priority(100))
    assert await evicted(scene, 1) == {"large"}
    await scene.release("large")
    await scene.bound("high")
    assert await leaving(scene) == set()


async def test_a_disruption_budget_is_kept_and_its_pods_go_once_it_allows(scene):
    await scene.add_nodes(a=gpus())
    guarded = {"app": "guarded"}
    await fill(scene, **{name: {"gpumem": 12000, "labels": guarded} for name in "ab"})
    budget = await protect(scene, guarded, pods=2, allowed=1)
    await scene.create("high", model="A10", spec=await scene.priority(100))
    await scene.refusal("high")
    await a_later_pod_preempts(scene)
    assert await leaving(scene) == set()
    await scene.api.patch(budget, {"spec": {"minAvailable": 0}})
    assert await evicted(scene, 2) == {"a", "b"}


async def test_nobody_is_evicted_in_vain_or_for_a_pod_that_may_not_preempt(scene):
    await scene.add_nodes(a=gpus())
    high, polite = await scene.priority(100), await scene.priority(200, preemptionPolicy="Never")
    await fill(scene, low={"gpumem": 8000}, equal={"gpumem": 16000, "spec": high})
    waiting = {
        "polite": {"gpumem": 4000, "spec": polite},
        "too-large": {"gpumem": 9000, "spec": high},
        "elsewhere": {"gpumem": 4000, "spec": high | {"nodeSelector": {"zone": "other"}}},
    }
    for name, asks in waiting.items():
        await scene.create(name, model="A10", **asks)
        await scene.refusal(name)
    await a_later_pod_preempts(scene)
    assert await leaving(scene) == set()


async def test_the_room_is_freed_when_the_preemptor_is_deleted(scene):
    await scene.add_nodes(a=gpus())
    await fill(scene, low={"gpumem": 8000})
    await scene.create("high", gpus=1, spec=await scene.priority(100))
    await evicted(scene, 1)
    await scene.create("next", gpumem=8000)
    await scene.refusal("next")
    await scene.delete("high")
    await scene.bound("next")


async def test_the_room_is_freed_when_the_preemptor_came_and_went_unseen(scene, proxy):
    await scene.add_nodes(a=gpus())
    # The reservation would last as long.
    await fill(scene, low={"gpus": 1, "spec": {"terminationGracePeriodSeconds": 3600}})
    await scene.metric_reaches(0, "binds_unconfirmed")
    proxy.break_pod_watch()
    await scene.create("high", gpus=1, spec=await scene.priority(100))
    await evicted(scene, 1)
    await scene.delete("high")
    await scene.delete("low")
    await scene.release("low")
    proxy.mend_pod_watch(history_lost=True)
    await scene.run("next", gpus=1)


async def test_a_new_leader_waits_for_the_same_victims(scene):
    await scene.add_nodes(a=gpus(2))
    await fill(scene, one={"gpus": 1}, two={"gpus": 1})
    await scene.create("high", gpus=1, spec=await scene.priority(100))
    (victim,) = await evicted(scene, 1)
    await scene.restart_extender()
    await scene.metric_reaches(1, "reservations")
    assert await leaving(scene) == {victim}
    await scene.release(victim)
    await scene.bound("high")


@pytest.mark.parametrize("cards_fit", [True, False])
async def test_the_scheduler_evicts_for_cpu_only_where_the_cards_would_fit(scene, cards_fit):
    await scene.add_nodes(a=gpus())
    high, all_cpu = await scene.priority(100), [container(limits={"cpu": 64})]
    await fill(
        scene,
        equal={"gpumem": 16000, "spec": high},
        busy={"spec": {"containers": all_cpu}},
    )
    vetoes = await scene.metric("extender_requests_total", verb="preempt", result="no_fit")
    await scene.create(
        "high", gpumem=8000 if cards_fit else 9000, spec=high | {"containers": all_cpu}
    )
    if cards_fit:
        assert await evicted(scene, 1) == {"busy"}
        await scene.release("busy")
        await scene.bound("high")
    else:
        await scene.refusal("high", "Insufficient cpu")
        assert (
            await scene.metric("extender_requests_total", verb="preempt", result="no_fit") > vetoes
        )
        assert await leaving(scene) == set()


async def test_a_pod_that_lacks_both_cpu_and_a_card_gets_both(scene):
    await scene.add_nodes(a=gpus())
    all_cpu = {"containers": [container(limits={"cpu": 64})]}
    await scene.run("on-the-card", gpus=1)
    await scene.run("on-the-cpu", spec=all_cpu)
    await scene.run("high", gpus=1, spec=await scene.priority(100) | all_cpu)
    assert [pod["metadata"]["name"] for pod in await scene.all()] == ["high"]
