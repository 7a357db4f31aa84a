"""Spare pods beside owners, with the real limiter."""

from gpuslice.kube import paths
from tests.node.gpu_programs import MUSL
from tests.node.test_watchdog import OK, REFUSED, needs_debian
from tests.node.workload import Workload
from tests.waiting import eventually


async def start(env, **settings):
    env.host.install_nvidia()
    env.host.add_nvidia()
    await env.start_agent("--spare-window-seconds=1", gpus=1, **settings)


async def lenders(env):
    """Returns by name the MiB that pods are expected to use."""
    expected = (await env.inventory())["expectedMiB"]
    by_uid = {uid: mib for of_gpu in expected.values() for uid, mib in of_gpu.items()}
    pods = (pod["metadata"] for pod in await env.all())
    return {about["name"]: by_uid[about["uid"]] for about in pods if about["uid"] in by_uid}


async def staying(env):
    pods = (pod["metadata"] for pod in await env.all())
    return [about["name"] for about in pods if "deletionTimestamp" not in about]


async def test_an_owner_that_grows_gets_every_allocation_and_the_spare_pods_go(env):
    await start(env)
    owner = await Workload.in_pod(env, "owner", gpumem=22000)
    assert await owner.ask("plain 2000") == OK
    await eventually(lambda: lenders(env))
    spare = [await Workload.in_pod(env, name, gpumem=9000, spare="true") for name in "ab"]
    assert await spare[0].ask("sizes") == "9000 9000 9000 9000"
    for pod in spare:
        assert [await pod.ask("plain 9000"), await pod.ask("plain 2")] == [OK, REFUSED]
    budgets = paths.namespaced(env.namespace, "poddisruptionbudgets", "/apis/policy/v1")
    budget = {"metadata": {"name": "all"}, "spec": {"maxUnavailable": 0, "selector": {}}}
    await env.api.call("POST", budgets, budget)

    assert await owner.ask("plain 2000") == OK
    await owner.uses(4000)
    assert [await pod.stays() for pod in spare] == [True, True]
    assert await owner.ask("plain 8000") == OK
    assert len(await staying(env)) == 2
    assert [await owner.ask("plain 2000") for _ in range(5)] == [OK] * 5
    for pod in spare:
        assert "need its GPU memory" in await pod.event("GPUSpareEvicted")
        await eventually(pod.is_gone)
    await owner.uses(22000)
    assert await owner.stays()


@needs_debian
async def test_a_program_that_cannot_wait_lends_nothing_and_finds_its_memory_free(env):
    await start(env)
    spare = await Workload.in_pod(env, "spare", gpumem=20000, spare="true")
    assert await spare.ask("plain 20000") == OK
    on_musl = await Workload.in_pod(env, "on-musl", MUSL, gpumem=12000)
    assert [await on_musl.ask("plain 12000"), await staying(env)] == [OK, ["on-musl"]]

    opted_out = await Workload.in_pod(env, "opted-out", gpumem=4000, limiter="off")
    bypassing = await Workload.in_pod(env, "bypassing", MUSL, gpumem=3000)
    limited = await Workload.in_pod(env, "limited", gpumem=4000)
    for pod in (opted_out, bypassing, limited):
        assert await pod.ask("plain 100") == OK
        await pod.uses(100)
    assert await eventually(lambda: lenders(env)) == {"limited": 768}


async def test_a_node_whose_watchdog_only_observes_takes_none(env):
    await start(env, watchdog="observe")
    await env.create("spare", gpumem=1000, spare="true")
    await env.refusal("spare", "to spare")
