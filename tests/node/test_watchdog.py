"""Who is evicted, and who is not."""

import pytest

from gpuslice.kube import paths
from tests.debian import debian_source
from tests.node.amdgpu import strix_halo_with_hip
from tests.node.gpu_programs import HIP, MUSL
from tests.node.workload import Workload
from tests.waiting import eventually

OK, REFUSED = "0", "2"
needs_debian = pytest.mark.skipif(not debian_source(), reason="needs Debian's packages")


async def start(env, **settings):
    env.host.install_nvidia()
    env.host.add_nvidia()
    await env.start_agent(gpus=1, graceSeconds=1, **settings)


async def test_the_borrower_is_evicted_when_the_owner_needs_the_room(env):
    await start(env)
    small = await Workload.in_pod(env, "small", gpumem=2000, gpumem_limit=4000)
    large = await Workload.in_pod(env, "large", gpumem=4000, gpumem_limit=20000)
    owner = await Workload.in_pod(env, "owner", gpumem=16000)
    assert [await small.ask("plain 3000"), await large.ask("plain 14000")] == [OK, OK]
    await large.uses(14000)
    assert await owner.ask("sizes") == "16000 16000 16000 16000"
    assert await owner.ask("plain 4000") == OK
    await owner.uses(4000)
    assert await large.stays()

    assert await owner.ask("plain 12000") == OK
    assert "the GPU has run short" in await large.event("GPUEvicted")
    await eventually(large.is_gone)
    await owner.uses(16000)
    assert [await small.stays(), await owner.stays()] == [True, True]
    assert await env.agent_metric("evictions_total", cause="borrowing", result="evicted") == 1


@needs_debian
async def test_pods_that_bypass_the_limiter_are_caught(env):
    await start(env)
    honest = await Workload.in_pod(env, "honest", gpumem=4000)
    opted_out = await Workload.in_pod(env, "opted-out", gpumem=4000, limiter="Off")
    on_musl = await Workload.in_pod(env, "on-musl", MUSL, gpumem=4000)
    sly = await Workload.in_pod(env, "sly", gpumem=4000)
    assert await honest.ask("plain 4000") == OK
    for pod, order in ((opted_out, "plain 6000"), (on_musl, "plain 6000"), (sly, "unseen 6000")):
        assert await pod.ask(order) == OK
    for pod in (opted_out, on_musl, sly):
        assert "uses 6000 MiB" in await pod.event("GPUMemoryOverLimit")
        assert "stays past its limit" in await pod.event("GPUEvicted")
        await eventually(pod.is_gone)
    assert await honest.stays()


async def test_a_disruption_budget_is_honoured(env):
    await start(env)
    pod = await Workload.in_pod(env, "pod", gpumem=4000, limiter="off")
    budgets = paths.namespaced(env.namespace, "poddisruptionbudgets", "/apis/policy/v1")
    budget = {"metadata": {"name": "all"}, "spec": {"minAvailable": 1, "selector": {}}}
    await env.api.call("POST", budgets, budget)
    assert await pod.ask("plain 6000") == OK
    assert "disruption budget" in await pod.event("GPUEvictionRefused")
    assert await pod.stays()
    await env.api.call("DELETE", budgets)
    await eventually(pod.is_gone)


async def test_a_pod_that_two_budgets_select_is_passed_over(env):
    await start(env, limiter="off")
    stuck, other = [await Workload.in_pod(env, name, gpumem=4000) for name in ("stuck", "other")]
    labels = {"guarded": "twice"}
    pods = paths.namespaced(env.namespace, "pods")
    await env.api.patch(f"{pods}/stuck", {"metadata": {"labels": labels}})
    budgets = paths.namespaced(env.namespace, "poddisruptionbudgets", "/apis/policy/v1")
    for name in ("first", "second"):
        spec = {"minAvailable": 0, "selector": {"matchLabels": labels}}
        await env.api.call("POST", budgets, {"metadata": {"name": name}, "spec": spec})
    assert await stuck.ask("plain 9000") == OK
    assert "more than one PodDisruptionBudget" in await stuck.event("GPUEvictionRefused")
    assert await other.ask("plain 6000") == OK
    await eventually(other.is_gone)
    assert await stuck.stays()


async def test_it_can_be_set_to_only_observe(env):
    await start(env, watchdog="observe", limiter="off")
    assert (await env.inventory())["cards"][0]["enforcement"] == "none"
    pod = await Workload.in_pod(env, "pod", gpumem=4000)
    assert await pod.ask("plain 6000") == OK
    assert "stays past its limit" in await pod.event("GPUWouldEvict")
    assert await pod.ask("plain 2") == OK
    await pod.uses(6002)
    assert await pod.stays()


@needs_debian
async def test_on_strix_halo_one_pod_cannot_starve_the_other(env):
    """Its driver would give out all of the host's RAM."""
    host, rocm = env.host, await strix_halo_with_hip(env)
    await env.start_agent(gpus=1, graceSeconds=1, procDir=f"{host.root}/proc", hostReserve="32Gi")

    server = await Workload.in_pod(env, "server", HIP, rocm, gpumem="60Gi")
    painter = await Workload.in_pod(env, "painter", HIP, rocm, gpumem="30Gi", gpumem_limit="96Gi")
    assert await server.ask("sizes") == " ".join(["61440"] * 5)
    assert [await server.ask(f"plain {gib << 10}") for gib in (61, 40)] == [REFUSED, OK]

    async def can_borrow_what_is_left():
        return (await painter.ask("sizes")).startswith(f"{56 << 10} ")

    await eventually(can_borrow_what_is_left)
    assert [await painter.ask(f"plain {gib << 10}") for gib in (57, 45)] == [REFUSED, OK]
    await painter.uses(45 << 10)
    assert await painter.stays()
    assert await server.ask(f"plain {20 << 10}") == OK
    await eventually(painter.is_gone)
    assert await server.stays()
