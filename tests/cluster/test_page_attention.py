"""The web page leads to what needs attention, and agrees with the commands."""

import asyncio
import json
import re

import pytest
from playwright.async_api import expect

from gpuslice.kube import paths
from gpuslice.objects import names
from nodeagent.simulation.idling import IDLE
from nodeagent.simulation.usage import HOLDS
from tests.builders import inventory, make_gpu, quota
from tests.cluster.environment import gpus
from tests.cluster.fleets import on_node
from tests.cluster.pages import (
    MARKUP,
    accessibility_findings,
    add_gpu_nodes,
    needs_chromium,
    page_in_a_new_browser,
    row,
)
from tests.cluster.teams import new_team
from tests.firefox import firefox_tab, has_firefox

TIMES = "\N{MULTIPLICATION SIGN}"


@needs_chromium
async def test_on_300_nodes_each_count_leads_to_its_list(env):
    specs = {f"n-{n}": inventory(24000) for n in range(297)}
    await add_gpu_nodes(env, specs | {"n-250": inventory(24000, make_gpu(cordoned=True))})
    await env.add_nodes(x=gpus(2), y=gpus(), z=gpus())
    budget = {"maxUnavailable": 0, "selector": {"matchLabels": {"app": "kept"}}}
    await env.add("policy/v1", "PodDisruptionBudget", "kept", spec=budget)
    idle, ring = {IDLE: "true", names.IDLE_TIMEOUT: "2s"}, {"gang": "ring", "gang_size": 2}
    on_x, on_y = ({"gpumem": 2000, "spec": on_node(node)} for node in "xy")
    await asyncio.gather(
        env.running("borrower", {HOLDS: 7000}, gpumem_limit=8000, **on_x),
        env.running("spare", {HOLDS: 10}, spare="true", **on_x),
        env.running("busy", {HOLDS: 1000}, **ring, **on_x),
        env.running("member", idle | {HOLDS: 1000}, **ring, **on_y),
        env.running("guarded", idle | {HOLDS: 1000}, labels={"app": "kept"}, **on_y),
        env.running("patient", idle | {HOLDS: 1000}, idle_action="when-needed", **on_y),
        env.running("hoarder", {HOLDS: 200}, gpumem=20000, spec=on_node("z")),
    )
    fates = {
        "guarded": "kept by a disruption budget",
        "member": "kept by its gang",
        "patient": "kept by idle-action when-needed",
    }

    async with page_in_a_new_browser() as page:
        await page.goto(env.cluster.page_url)
        counts, nodes, pods = map(page.locator, ("#attention a:visible", "h3", ".node li"))
        await expect(counts).to_have_text(
            [
                "1 bursting pod",
                "3 idle pods",
                "1 pod using under 20% of its share",
                "1 closed or unhealthy GPU",
            ]
        )
        await expect(nodes.last).to_have_text("n-47")
        await expect(page.locator("#totals")).to_contain_text("in use21%6 GiB of 29.2 GiB")

        await counts.nth(0).click()
        await expect(pods).to_have_text([f"{env.namespace}/borrowerbursts6.8 GiB of 1.9 GiB"])
        await expect(page.locator("section:visible h2")).to_have_text(["GPUs"])
        await counts.nth(1).press("Enter")
        await expect(pods).to_have_text(
            [re.compile(rf"/{pod}idle for \w+ of 2s: {fate}") for pod, fate in fates.items()]
        )
        await expect(counts.nth(1)).to_be_focused()
        assert await accessibility_findings(page) == []
        await counts.nth(2).click()
        await expect(pods).to_have_text([f"{env.namespace}/hoarderuses little200 MiB of 19.5 GiB"])
        await page.goto(env.cluster.page_url + "/" + await counts.nth(3).get_attribute("href"))
        await expect(nodes).to_have_text(["n-250"])
        await expect(page.locator(".gpu")).to_have_text([re.compile("^gpu-1.*Cordoned$")])
        await page.get_by_role("link", name="Show everything").click()
        await expect(nodes).to_have_count(48)

    lines = (await env.gpuslice("top", "--once", "-n", env.namespace)).splitlines()
    for pod, mark in (fates | {"borrower": "bursting", "hoarder": "uses little"}).items():
        assert [line.split()[0] for line in lines if mark in line] == [pod]


@needs_chromium
async def test_searches_sorts_teams_and_resizes_say_what_is_so(env):
    await add_gpu_nodes(env, {f"small-{n}": inventory(1000) for n in range(48)})
    await env.add_nodes(
        a=gpus(4, 8192),
        drained=gpus(size=80000),
        exclusive=gpus(size=70000),
        t4=gpus(2, 15360, "Tesla T4"),
        tainted=gpus(size=60000),
    )
    await asyncio.gather(
        env.running("train-10", gpumem=2048, spec=on_node("a")),
        env.running("train-1", {HOLDS: 12000}, gpumem=12288, gpumem_limit="14Gi", model="T4"),
        env.running("alone", gpumem=1000, gpucores=100, spec=on_node("exclusive")),
    )
    for node, spec in (
        ("drained", {"unschedulable": True}),
        ("tainted", {"taints": [{"key": "team", "effect": "NoSchedule"}]}),
    ):
        await env.api.patch(paths.named(paths.NODES, node), {"spec": spec})

    async def add_team(hard=None, **stated):
        about = {"name": "q", "annotations": quota(**stated).metadata.annotations}
        team = await new_team(env)
        await team.add("v1", "ResourceQuota", "q", metadata=about, spec={"hard": hard or {}})
        return team.namespace

    no_cores = await add_team({names.GPUCORES: "0"}, gpucores=0)
    by_kind = await add_team({"limits.nvidia.com/gpumem": "8192", names.GPUS: "0"})
    mistyped = await add_team(gpumem=MARKUP)
    await asyncio.gather(*(add_team({names.GPUMEM: "1Gi"}) for _ in range(18)))

    async with page_in_a_new_browser() as page:
        nodes, search = page.locator("h3"), page.get_by_label("Search")
        for team, cells in (
            (no_cores, ["0 cores", "0 cores"]),
            (by_kind, ["none", f"{names.GPUS}: 0 in q; limits.nvidia.com/gpumem: 8192Mi in q"]),
            (mistyped, ["unclear", "none"]),
        ):
            await page.goto(f"{env.cluster.page_url}/?namespace={team}")
            for column, text in enumerate(cells, 2):
                await expect(row(page, "teams", team).nth(column)).to_have_text(text)
        await expect(page.locator("#teams .problem")).to_contain_text(MARKUP)
        assert await accessibility_findings(page) == []

        await page.goto(f"{env.cluster.page_url}/?sort=free")
        await expect(nodes.nth(0)).to_have_text("t4")
        await expect(nodes.nth(1)).to_have_text("a")
        # Each pager is beside its list's title, and names what it turns.
        await page.locator("#teams .heading").get_by_role("button", name="Next teams").click()
        await expect(page.locator("#teams .name")).to_have_count(2)
        await expect(nodes.first).to_have_text("t4")
        await page.locator("#gpus .heading").get_by_role("button", name="Next nodes").click()
        await expect(nodes).to_have_text(
            ["small-46", "small-47", "drained", "exclusive", "tainted"]
        )

        # What is left of t4 has 3 GiB free, and what is left of a has 6.
        await search.fill("train")
        await expect(nodes).to_have_text(["a", "t4"])
        await expect(page.locator(".about").last).to_have_text(f"2 {TIMES} Tesla T4 · 1 shown")
        await page.goto(f"{env.cluster.page_url}/?q=train-1")
        await expect(nodes).to_have_text(["t4", "a"])
        await search.fill("gpu-3")
        await expect(page.locator(".gpu > .row .name")).to_have_text(["gpu-3"])
        await search.fill(f"train  {env.namespace} TESLA")
        await expect(page.locator(".node li .name")).to_have_text([f"{env.namespace}/train-1"])

        # It cannot be lowered below what the pod uses.
        await env.api.patch(f"{env.pods}/train-1", {"metadata": {"annotations": {HOLDS: "14000"}}})
        change = {"metadata": {"annotations": {names.GPUMEM_LIMIT: "13000"}}}
        await env.api.patch(f"{env.pods}/train-1", change)
        await expect(row(page, "resizes", "train-1")).to_contain_text(
            ["12 GiB, limit 14 GiB", "12 GiB, limit 13,000 MiB"]
        )


@pytest.mark.skipif(not has_firefox(), reason="needs Debian, or firefox on PATH")
async def test_it_works_in_firefox(env, tmp_path):
    await env.add_nodes(a=gpus(model=MARKUP), b=gpus(size=16000))
    await env.running("plain", {HOLDS: 1000}, gpumem=2000, spec=on_node("a"))
    await env.running("borrower", {HOLDS: 6000}, gpumem=4000, gpumem_limit=8000, spec=on_node("b"))
    await env.create("pending", gpumem=30000)
    async with firefox_tab(env.cluster.page_url, tmp_path) as tab:
        await tab.shows(".about", [f"1 {TIMES} {MARKUP}", f"1 {TIMES} NVIDIA A10"])
        await tab.shows("#waiting .name", [f"{env.namespace}/pending"])
        await tab.shows("#attention .warn", ["1 bursting pod"])
        await tab.click("#attention .warn")
        await tab.shows("h2, h3", ["GPUs", "b"])
        await tab.shows("[aria-current]", ["1 bursting pod"])
        parts = json.dumps([".bar", ".bar .allocated", ".bar .burst"])
        bar, *widths = await tab.value_of(
            f"{parts}.map(s => document.querySelector(s).offsetWidth)"
        )
        assert [width / bar for width in widths] == pytest.approx([1 / 4, 1 / 8], abs=0.01)

        await tab.go_back()
        await tab.shows("h3", ["a", "b"])
        await tab.click("[name=q]")
        await tab.type("gpu-0 plain")
        await tab.shows("h3", ["a"])
        await env.delete("plain")
        await tab.shows("#nodes", ["No GPU matches."])
        await tab.shows("#trouble:not(:empty), body img", [])
