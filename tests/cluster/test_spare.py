"""Spare pods, on simulated nodes."""

import json

import pytest
from playwright.async_api import expect

from gpuslice.kube import paths
from gpuslice.kube.client import ApiError
from gpuslice.objects import names
from gpuslice.requests.spare import PRIORITY
from nodeagent.simulation.usage import HOLDS
from tests.builders import container, manifest
from tests.cluster.environment import gpus, grants
from tests.cluster.pages import page_in_a_new_browser
from tests.cluster.teams import new_team
from tests.cluster.test_idle import only_these_stay
from tests.waiting import eventually

MIB = 1 << 20
SPARE = {"spare": "true", "gpumem": 4000}


async def holds(env, name, mib):
    change = {"metadata": {"annotations": {HOLDS: str(mib)}}}
    await env.api.patch(paths.named(env.pods, name), change)


async def test_it_runs_in_unused_memory_until_the_owner_grows(env):
    await env.add_nodes(spare_window=1, a=gpus())
    await env.running("owner", {HOLDS: 10000}, gpumem=20000)
    # 4000 MiB are free, and the owner is expected to use 11008.
    await env.metric_reaches(12992 * MIB, "gpu_memory_spare_bytes", node="a")
    for name in "abc":
        pod = await env.run(name, **SPARE)
    assert grants(pod) == [{"gpu": "gpu-0", "memoryMiB": 0, "cores": 0, "limitMiB": 4000}]
    await env.create("d", **SPARE)
    await env.refusal("d", "no GPU has 4000 MiB of memory to spare")
    assert await env.allocated() == {("a", "gpu-0"): 20000}
    assert await env.metric("spare_memory_held_bytes", namespace=env.namespace) == 12000 * MIB

    why = await env.answer("why", "d")
    assert [each["kind"] for each in why["obstacles"]] == ["spare"]
    assert why["changes"] == ["set gpuslice.io/gpumem: 992Mi"]
    (gpu,) = (await env.answer("nodes"))["items"][0]["cards"]
    assert (gpu["bookedMiB"], gpu["freeMiB"], gpu["spareMiB"]) == (20000, 4000, 992)
    assert "a(spare 4000Mi)" in await env.gpuslice("nodes", "a", "-n", env.namespace)
    assert {each["pod"] for each in (await env.answer("top"))["items"] if each["spare"]} >= {*"ab"}
    assert (await env.answer("why", "a"))["cards"][0]["limitMiB"] == 4000
    async with page_in_a_new_browser() as page:
        await page.goto(env.cluster.page_url)
        await expect(page.locator(".gpu .spare")).to_have_text(
            "11.7 GiB with spare pods, 992 MiB to spare"
        )
        await expect(page.locator(".gpu li", has_text="spare")).to_have_count(3)

    await env.delete("d")
    spec = {"maxUnavailable": 0, "selector": {}}
    await env.add("policy/v1", "PodDisruptionBudget", "all", spec=spec)
    await holds(env, "owner", 20000)

    async def one_is_left():
        return len(await env.all()) == 2

    await eventually(one_is_left)
    await env.metric_reaches(0, "gpu_memory_spare_bytes", node="a")
    await env.create("e", **SPARE)
    await env.refusal("e", "to spare")
    await holds(env, "owner", 2000)
    await env.bound("e")


async def test_a_share_counts_in_full_until_it_is_measured_and_without_the_limiter(env):
    await env.add_nodes(spare_window=1, a=gpus())
    await env.running("unlimited", {HOLDS: 100}, gpumem=12000, limiter="off")
    await env.running("limited", {HOLDS: 1000}, gpumem=12000)
    await env.metric_reaches((12000 - 1792) * MIB, "gpu_memory_spare_bytes", node="a")
    await env.add_nodes(b=gpus())
    await env.running("young", {HOLDS: 100}, gpumem=22000)
    await env.metric_reaches(2000 * MIB, "gpu_memory_spare_bytes", node="b")


async def test_a_new_share_takes_its_memory_its_cpu_and_its_part_of_a_ceiling(env):
    await env.add_nodes(a=gpus())
    cpus = (await env.api.get(paths.named(paths.NODES, "a"), dict))["status"]["allocatable"]["cpu"]
    greedy = {"containers": [container(limits={"cpu": cpus})]}
    await env.running("for-memory", spare="true", gpumem=20000)
    await env.run("large", gpumem=12000)
    await only_these_stay(env, "large")
    assert await eventually(lambda: env.events("for-memory", "GPUSpareEvicted"))

    await env.running("for-cpu", spec=greedy, **SPARE)
    for name in "ab":
        small = {"containers": [container(limits={"cpu": 1})]}
        await env.create(name, spec=small, gpumem=1000, gang="pair", gang_size=2)
    await env.bound("a")
    await only_these_stay(env, "large", *"ab")

    await env.quota("gpus", {"limits.gpuslice.io/gpumem": "19000"})
    await env.running("for-quota", **SPARE)
    await env.create("over", **SPARE)
    await env.refusal("over", "would exceed limits.gpuslice.io/gpumem")
    assert [each["kind"] for each in (await env.answer("why", "over"))["obstacles"]] == ["quota"]
    await env.run("within", gpumem=2000)
    await only_these_stay(env, "large", *"ab", "over", "within")


async def test_teams_divide_spare_memory_by_weight(env):
    await env.add_nodes(spare_window=1, a=gpus(size=27000))
    await env.running("owner", {HOLDS: 25000}, gpumem=25000)
    teams = await new_team(env, weight=2), await new_team(env)
    for team in teams:
        for number in range(6):
            await team.create(f"pod-{number}", **SPARE)
        await team.settled(0, 6)
    await holds(env, "owner", 1000)
    await teams[0].settled(4, 2)
    await teams[1].settled(2, 4)


async def test_admission(env, kubectl):
    await env.add_nodes(a=gpus())
    spec = await env.priority(100) | {"terminationGracePeriodSeconds": 600}
    pod = manifest("p", spec=spec, gpucores=30, spare=" True", gpumem=4000)
    text, warnings = await kubectl("create", "-ojson", "-f-", stdin=pod)
    made = json.loads(text)["spec"]
    assert (made["priority"], made["terminationGracePeriodSeconds"]) == (PRIORITY, 5)
    assert all(f"{key} is ignored" in warnings for key in ("priorityClassName", names.GPUCORES))
    assert grants(await env.bound("p"))[0]["cores"] == 0

    for change in ({names.SPARE: "false"}, {names.GPUMEM: "8000"}):
        with pytest.raises(ApiError, match="the pod anew"):
            await env.api.patch(paths.named(env.pods, "p"), {"metadata": {"annotations": change}})
    for asks, words in (
        ({"spare": "maybe"}, "neither true nor false"),
        ({"limiter": "off"}, "cannot have gpuslice.io/limiter"),
        ({"gang": "g", "gang_size": 2}, "cannot have a gang"),
        ({"isolation": "required"}, "cannot have gpuslice.io/isolation"),
        ({"compute_priority": "urgent"}, "unknown priority"),
    ):
        with pytest.raises(ApiError, match=words):
            await env.create("refused", **SPARE | asks)


async def test_an_agent_may_delete_only_the_spare_pods_of_its_node(env):
    await env.add_nodes(a=gpus(), b=gpus())
    on_a = {"nodeSelector": {"kubernetes.io/hostname": "a"}}
    await env.run("spare", spec=on_a, **SPARE)
    await env.run("share", spec=on_a, gpumem=1000)
    for node, pod, is_refused in (
        ("b", "spare", True),
        ("a", "share", True),
        ("a", "spare", False),
    ):
        agent = await env.cluster.kubeconfig_of("gpuslice-agent", node)
        arguments = f"--kubeconfig={agent}", "delete", "--wait=false", "pod", pod
        _, errors = await env.kubectl(*arguments, fails=is_refused)
        assert ("only the spare pods" in errors) == is_refused
    await only_these_stay(env, "share")


async def test_simulated_nodes_evict_a_borrower_as_the_watchdog_does(env):
    await env.add_nodes(a=gpus())
    await env.running("borrower", {HOLDS: 16000}, gpumem=2000, gpumem_limit=16000)
    await env.running("owner", {HOLDS: 12000}, gpumem=12000)
    await only_these_stay(env, "owner")
