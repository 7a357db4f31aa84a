"""Guarantees, borrowing and reclaim through the real scheduler."""

import pytest

from gpuslice.kube import paths
from gpuslice.objects import names
from gpuslice.objects.names import GUARANTEED_GPUCORES
from gpuslice_cli.selftest.manifests import priority_class
from tests.builders import manifest
from tests.cluster.environment import gpus
from tests.cluster.teams import GPU_MIB, findings, new_team, state
from tests.cluster.test_gangs import all_bound, gang, with_cpus
from tests.cluster.test_preemption import a_later_pod_preempts, evicted, leaving, protect
from tests.cluster.test_resizing import edit, has
from tests.waiting import eventually


@pytest.fixture
async def other(env):
    return await new_team(env)


async def guarantee(team, mib):
    return await state(team, gpumem=mib)


async def let_go(team, count):
    """Waits for exactly that many evictions, and ends those pods."""
    victims = await evicted(team, count)
    assert len(victims) == count
    for name in victims:
        await team.delete(name), await team.release(name)
    return victims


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


async def test_a_namespace_that_states_nothing_keeps_its_pods_and_takes_no_more(env, other):
    await env.add_nodes(a=gpus(2))
    for name in ("first", "second"):
        await other.running(name, gpus=1)
    await other.create("third", gpus=1)
    await guarantee(env, GPU_MIB)
    await env.create("owner", gpus=1)
    await env.refusal("owner")
    assert ("guaranteed-room-is-held", f"namespace/{other.namespace}") in await findings(env)
    assert await leaving(other) == set()

    await env.delete("owner"), await other.delete("first")
    await other.create("fourth", gpus=1)
    await other.refusal("fourth", "would take room that other namespaces are guaranteed")
    await env.run("later", gpus=1)
    assert "guaranteed-room-is-held" not in dict(await findings(env))


async def test_a_self_test_starts_when_the_whole_fleet_is_guaranteed(env, other):
    await env.add_nodes(a=gpus())
    await guarantee(other, GPU_MIB)
    spec = {"priorityClassName": (name := f"{names.SELFTEST}{env.namespace}")}
    await env.api.call("POST", paths.PRIORITY_CLASSES, priority_class(name))
    env.stack.push_async_callback(env.api.call, "DELETE", f"{paths.PRIORITY_CLASSES}/{name}")
    await eventually(lambda: env.admits(manifest(spec=spec)))
    await env.create("plain", gpumem=1000)
    await env.refusal("plain", "other namespaces are guaranteed")
    await env.run("probe", gpumem=1000, spec=spec)
    await other.run("owner", gpus=1)


async def test_a_budget_that_allows_nothing_only_delays_a_reclaim(env, other):
    await env.restart_extender("--reclaim-past-budgets-after-seconds=1")
    await env.add_nodes(a=gpus(2))
    await guarantee(env, GPU_MIB), await guarantee(other, 0)
    for name in ("first", "second"):
        await other.running(name, gpus=1, labels={"app": "kept"}, finalizer=True)
    await protect(other, {"app": "kept"}, pods=2, allowed=0)
    await env.create("owner", gpus=1)
    (victim,) = await evicted(other, 1)
    pod = await other.get(victim)
    conditions = {condition["type"]: condition for condition in pod["status"]["conditions"]}
    assert (
        conditions["DisruptionTarget"]["status"] == conditions["PodScheduled"]["status"] == "True"
    )
    marked = conditions["DisruptionTarget"]["lastTransitionTime"]
    assert marked >= pod["metadata"]["creationTimestamp"]
    await let_go(other, 1)
    await env.bound("owner")
    assert await leaving(other) == set()


async def test_a_guarantee_on_one_model_holds_whatever_the_team_has_of_others(env, other):
    await env.add_nodes(dear=gpus(model="NVIDIA A100"), spare=gpus(2, model="NVIDIA L4"))
    await state(env, gpumem_a100=GPU_MIB), await guarantee(other, 0)
    await other.running("borrower", model="A100", finalizer=True)
    await env.running("spare", gpus=2, model="L4")
    await env.create("wanted", model="A100")
    await let_go(other, 1)
    await env.bound("wanted")


async def test_an_owner_reclaims_the_cpu_too(env, other):
    await env.add_nodes(a=gpus(2))
    node = await env.api.get(paths.named(paths.NODES, "a"), dict)
    asks = {"gpus": 1, "spec": with_cpus(int(node["status"]["allocatable"]["cpu"]) // 2 - 1)}
    await guarantee(env, GPU_MIB), await guarantee(other, 0)
    for name in ("first", "second"):
        await other.running(name, finalizer=True, **asks)
    await env.create("owner", **asks)
    await let_go(other, 1)
    await env.bound("owner")
    assert await leaving(other) == set()


async def test_a_gang_that_is_borrowed_in_part_goes_whole(env, other):
    await env.add_nodes(a=gpus(4))
    await guarantee(env, 3 * GPU_MIB), await guarantee(other, GPU_MIB)
    await all_bound(other, await gang(other, "train", 4, gpus=1, finalizer=True))
    await env.create("owner", gpus=3)
    await let_go(other, 4)
    await env.bound("owner")


async def test_a_pod_grows_within_its_guarantee_at_a_borrowers_cost(env, other):
    await env.add_nodes(a=gpus())
    await guarantee(env, 16000), await guarantee(other, 0)
    await env.running("growing", gpumem=8000)
    await other.running("borrower", gpumem=12000, finalizer=True)
    await edit(env, "growing", gpumem=16000)
    await let_go(other, 1)
    await has(env, "growing", 16000)
