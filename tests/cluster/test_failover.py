"""Two replicas, each beside its own kube-scheduler."""

import asyncio
import signal

import pytest
from playwright.async_api import expect

from benchmarks.replicas import SHORT_LEASE, replicated
from gpuslice.kube import paths
from gpuslice.objects.names import GPUMEM
from nodeagent.simulation.usage import HOLDS
from tests.builders import manifest
from tests.cluster.conftest import needs_host_names
from tests.cluster.environment import gpus, in_a_task_of_its_own, scrape
from tests.cluster.pages import needs_chromium, page_in_a_new_browser, row
from tests.waiting import eventually

pytestmark = needs_host_names
BY_HAND = {"schedulerName": "by-hand"}


@pytest.fixture(scope="module")
async def replicas(cluster):
    async with in_a_task_of_its_own(replicated(cluster, SHORT_LEASE)) as started:
        yield started
    for name in ("kube-scheduler", "extender"):
        cluster.processes[name].start()
    await cluster.extender_ready()
    assert started.crashes == []


@pytest.fixture
async def leader(replicas, env):
    async def of_the_leader(name, **labels):
        return await metric(await replicas.leader(), name, **labels)

    await replicas.ready()
    env.metric = of_the_leader
    await env.add_nodes(a=gpus())
    yield await replicas.leader()
    await replicas.ready()


async def metric(replica, name, **labels):
    return await scrape(f"{replica.status_url}/metrics", f"gpuslice_{name}", **labels)


async def test_the_leader_is_killed_while_pods_are_created(replicas, leader, env):
    await asyncio.gather(*(env.create(f"early-{n}", gpumem=4000) for n in range(4)))
    with leader.away(signal.SIGKILL):
        for n in range(4):
            await eventually(lambda: env.admits(manifest(gpumem=4000)))
            await env.create(f"late-{n}", gpumem=4000)
        await env.settled(bound=6, waiting=2)
        assert await replicas.leader() is not leader
    assert {pod["spec"]["schedulerName"] for pod in await env.all()} == {"gpuslice"}
    assert await env.allocated() == {("a", "gpu-0"): 24000}


async def test_the_standby_follows_along_and_places_nothing(replicas, leader, env):
    (standby,) = set(replicas.members) - {leader}
    await env.run("first", gpumem=4000)

    async def has_seen_it():
        return await metric(standby, "pods_booked") == 1

    await eventually(has_seen_it)
    pod = await env.create("second", gpumem=4000, spec=BY_HAND)
    assert "another replica" in (await env.bind(pod, "a", standby.verbs_url))["Error"]
    assert [await metric(each, "leader") for each in (leader, standby)] == [1, 0]
    assert await metric(standby, "gpu_memory_allocated_bytes") == 0


async def test_a_paused_leaders_bind_cannot_land_after_its_successors(leader, env):
    delayed = asyncio.Future()

    async def delay(send):
        delayed.set_result(send)
        return await answer

    answer = asyncio.Future()
    leader.proxy.binding_faults.append(delay)
    first = await env.create("first", gpumem=16000, spec=BY_HAND)
    binding = asyncio.ensure_future(env.bind(first, "a", leader.verbs_url))
    send = await delayed
    with leader.away(signal.SIGSTOP):
        await eventually(lambda: env.admits(manifest(gpumem=4000)))
        await env.run("second", gpumem=16000)
        answer.set_result(await send())
    assert answer.result().status == 409
    assert (await binding)["Error"]
    assert await env.allocated() == {("a", "gpu-0"): 16000}


async def test_a_leader_that_was_cut_off_binds_nothing_from_its_old_view(leader, env):
    stale = await env.create("stale", gpumem=16000, spec=BY_HAND)
    with leader.proxy.holding_events():
        with leader.proxy.holding_everything():
            verdict = await env.verb("filter", leader.verbs_url, Pod=stale, NodeNames=["a"])
            assert verdict["NodeNames"] == ["a"]
            with leader.away(signal.SIGKILL, leader.scheduler):
                await eventually(lambda: env.admits(manifest(gpumem=4000)))
                await env.run("fresh", gpumem=16000)
            binding = asyncio.ensure_future(env.bind(stale, "a", leader.verbs_url))
        assert "another replica" in (await binding)["Error"]
    assert await env.allocated() == {("a", "gpu-0"): 16000}


async def test_a_claim_that_lands_late_does_not_leave_the_cluster_without_a_leader(
    replicas, leader, env
):
    lease = paths.lease("gpuslice-system", "gpuslice-extender")
    await env.api.patch(lease, {"spec": {"holderIdentity": "elsewhere_long-ago"}})
    assert await replicas.leader() is leader
    await env.run("p", gpumem=4000)


@needs_chromium
async def test_a_page_on_the_standby_shows_what_the_leader_knows(replicas, leader, env):
    (standby,) = set(replicas.members) - {leader}
    await env.run("growing", gpumem=4000)
    await env.run("neighbour", {HOLDS: 17000}, gpumem=16000, gpumem_limit=18000)
    await env.api.patch(f"{env.pods}/growing", {"metadata": {"annotations": {GPUMEM: "9000"}}})
    async with page_in_a_new_browser() as page:
        # Only a leader has tried to grow it.
        cause, remark = row(page, "resizes", "growing").last, page.locator("#remark")
        borrowers = page.locator("[data-show=bursting]")
        await page.goto(standby.status_url)
        await expect(cause).to_contain_text("too little memory")
        await expect(borrowers).to_have_text("1 bursting pod")
        # Its scheduler keeps the Lease, so the standby stays one and has to answer by itself.
        with leader.away(signal.SIGSTOP, leader.extender):
            await expect(remark).to_contain_text("The leading extender cannot be reached")
            await expect(borrowers).to_have_text("1 bursting pod")
        with leader.away(signal.SIGKILL):
            await eventually(lambda: env.admits(manifest(gpumem=4000)))
            await env.run("later", gpumem=1000)
            await expect(page.locator(".node li")).to_have_count(3)
            await expect(remark).to_be_hidden()
            await expect(cause).to_contain_text("too little memory")
            await borrowers.click()
            await expect(page.locator(".node li")).to_contain_text(["neighbour"])
            await expect(page.locator(".node li")).to_have_count(1)
        await replicas.ready()
        await page.goto(leader.status_url)
        await expect(cause).to_contain_text("too little memory")
        await expect(remark).to_be_hidden()
