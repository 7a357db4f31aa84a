"""The web page, in Chromium."""

import asyncio
import json
import os
import re
import signal

import aiohttp
import pytest
from playwright.async_api import expect

from gpuslice.kube import paths
from gpuslice.objects import names
from gpuslice.runtime.program import for_each
from nodeagent.simulation.idling import IDLE
from nodeagent.simulation.usage import HOLDS
from tests.browser import chromium, relayed_page
from tests.builders import inventory, make_gpu, on_claim
from tests.cluster.environment import gpus
from tests.cluster.fleets import on_node
from tests.cluster.pages import (
    MARKUP,
    accessibility_findings,
    add_gpu_nodes,
    checked_page,
    needs_chromium,
    row,
    tile,
)
from tests.cluster.teams import new_team, state

pytestmark = needs_chromium
KEPT = {"app": "kept"}
BY_HAND = {"schedulerName": "by-hand"}


@pytest.fixture(scope="module")
async def browser():
    async with chromium() as started:
        yield started


@pytest.fixture
async def page(browser):
    async with checked_page(browser) as opened:
        yield opened


async def test_it_shows_gpus_pods_use_and_pending_pods_as_text(env, page):
    await env.add_nodes(a=gpus(2, model=MARKUP), t4=gpus(1, 15360, "Tesla T4"))
    await env.running("tenant", {HOLDS: 1920}, gpumem=7680, gpumem_limit=10240, model="T4")
    await env.create("pending", gpumem=4000, model="<script>alert(2)</script>")
    url = await env.stack.enter_async_context(relayed_page(await env.user("gpuslice-viewer")))
    await page.goto(url)
    await expect(page.locator(".about").first).to_have_text(f"2 \N{MULTIPLICATION SIGN} {MARKUP}")
    await expect(page.locator("#waiting li")).to_contain_text(
        "no GPU with model <script>alert(2)</script>"
    )
    await expect(page.locator(".node li")).to_have_text(f"{env.namespace}/tenant1.8 GiB of 7.5 GiB")

    async def parts_of_the_bar(*parts):
        widths = await page.evaluate(
            "parts => parts.map(part => document.querySelector(part).offsetWidth)",
            [".bar:has(.used)", *(f".bar .{each}" for each in parts)],
        )
        return [width / widths[0] for width in widths[1:]]

    assert await parts_of_the_bar("allocated", "used") == pytest.approx([1 / 2, 1 / 8], abs=0.01)
    await env.api.patch(f"{env.pods}/tenant", {"metadata": {"annotations": {HOLDS: "9216"}}})
    await expect(page.locator(".node li")).to_contain_text("bursts9 GiB of 7.5 GiB")
    await expect(page.locator(".gpu").last).to_contain_text("7.5 GiB free of 15 GiB")
    await expect(page.locator(".gpu").last).to_contain_text("1.5 GiB above the shares")
    assert (await env.answer("nodes", "t4"))["items"][0]["cards"][0]["freeMiB"] == 7680
    await expect(page.locator("#totals")).to_contain_text(
        "in use100%7.5 GiB of 7.5 GiB, and 1.5 GiB above the shares"
    )
    assert await parts_of_the_bar("burst") == pytest.approx([1 / 10], abs=0.01)

    await page.get_by_label("Model").select_option(MARKUP)
    await expect(page.locator("h3")).to_have_text(["a"])
    await expect(page.locator("#waiting")).to_be_hidden()
    await page.get_by_label("Namespace").select_option(env.namespace)
    await expect(page.locator("#nodes")).to_have_text("No GPU matches.")
    await page.get_by_label("Model").select_option("")
    await page.reload()
    await expect(page.locator("h3")).to_have_text(["t4"])
    await page.go_back()
    await page.go_back()
    await expect(page.locator("h3")).to_have_text(["a"])
    await expect(page.get_by_label("Namespace")).to_have_value("")
    await expect(page.get_by_label("Model")).to_have_value(MARKUP)

    shades = []
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        colour = await page.evaluate("getComputedStyle(document.body).backgroundColor")
        shades.append(int(colour.removeprefix("rgb(").split(",")[0]) > 128)
    assert shades == [True, False]
    assert all(each.startswith(url) for each in page.asked)
    for method, route, headers, status in (
        ("GET", "fleet", {"Host": "other.test"}, 403),
        ("POST", "fleet", {}, 405),
        ("GET", "overview", {}, 404),
    ):
        async with aiohttp.request(method, url + route, headers=headers) as response:
            assert response.status == status

    await env.stop_extender()
    await expect(page.get_by_role("alert")).to_contain_text("This is not up to date")
    await expect(page.locator("h3")).to_have_text(["a"])


async def test_a_large_fleet_is_searched_sorted_and_paged(env, page):
    specs = {f"n-{n}": inventory(*[24000] * 8) for n in range(300)}
    specs["n-0"] = inventory(make_gpu(healthy=False, problem=MARKUP), *[24000] * 7)
    specs["n-250"] = inventory(make_gpu(81920, model="H100"))
    await add_gpu_nodes(env, specs | {"n-299": {"cards": 2 * inventory(24000).gpus}})
    await page.goto(env.cluster.page_url)
    await expect(page.locator("#totals")).to_contain_text("2,385on 300 nodes, 1 closed")
    await expect(page.locator("h3")).to_have_text(["n-299", *(f"n-{n}" for n in range(24))])
    await expect(page.locator(".bad").first).to_contain_text("GPUNode cannot be read: two GPUs")
    await expect(page.locator(".bad").nth(1)).to_have_text(f"Unhealthy: {MARKUP}")
    assert "GPUNode cannot be read" in await env.gpuslice("nodes")

    following = page.get_by_role("button", name="Next nodes").first
    await following.press("Enter")
    await expect(page.locator("h3").first).to_have_text("n-24")
    await expect(following).to_be_focused()
    await page.get_by_label("Sort nodes").select_option("free")
    await expect(page.locator("h3").first).to_have_text("n-250")
    await page.get_by_label("Search").press_sequentially(" N-29")
    await expect(page.locator("h3")).to_have_text([f"n-{n}" for n in (29, *range(290, 300))])
    await page.go_back()
    await expect(page.locator("h3").first).to_have_text("n-250")
    await expect(page.get_by_label("Search")).to_have_value("")
    await page.goto(f"{env.cluster.page_url}/?q=h10")
    await expect(page.locator("h3")).to_have_text(["n-250"])


async def test_every_pending_pod_can_be_reached_with_the_advice_of_why(env, proxy, page):
    await env.add_nodes(a=gpus(), b=gpus(1, 16000))
    await env.run("needle", gpumem=20000)
    await env.run("other", gpumem=1000, spec=on_node("a"))
    await for_each(range(150), lambda n: env.create(f"p-{n}", gpumem=17000 + n, spec=BY_HAND), 8)
    proxy.pod_lists.clear()
    env.stack.callback(proxy.pod_lists.set)
    await page.goto(f"{env.cluster.page_url}/?pendingSort=name&pendingPage=7")
    await expect(tile(page, "Pending")).to_have_text("150")
    await page.locator("#waiting").get_by_role("button", name="Next").click()
    pods = page.locator("#waiting li")
    await expect(pods.locator(".name")).to_have_text(
        [f"{env.namespace}/p-{n}" for n in range(140, 150)]
    )
    (advice,) = (await env.answer("why", "p-149"))["changes"]
    await expect(pods.last).to_contain_text(f"It would fit if you: {advice}")
    async with aiohttp.request("GET", f"{env.cluster.page_url}/fleet") as response:
        released = await response.json()
    assert (len(released["waiting"]), released["waitingCount"]) == (100, 150)

    await page.get_by_label("Sort pods").select_option("largest")
    await expect(pods.first).to_contain_text("p-149")
    await page.get_by_label("Search").fill("p-77")
    await expect(pods.locator(".name")).to_have_text([f"{env.namespace}/p-77"])
    await expect(page.locator("#nodes")).to_have_text("No GPU matches.")
    await page.get_by_label("Search").fill("needle")
    await expect(page.locator(".node .row .name")).to_have_text(
        ["gpu-0", f"{env.namespace}/needle"]
    )
    await expect(page.locator("#waiting")).to_be_hidden()

    # The namespace has no pod on the GPU with the most room.
    await page.goto(f"{env.cluster.page_url}/?namespace={env.namespace}")
    await expect(page.locator("h3")).to_have_text(["a"])
    await expect(tile(page, "Largest")).to_have_text("15.6 GiB")
    await env.quota("team", {names.GPUMEM: str(21000 + 5120)})
    await expect(tile(page, "Largest")).to_have_text("5 GiB")


async def test_it_says_when_it_is_paused_or_out_of_date(env, proxy, page):
    await add_gpu_nodes(env, {f"n{n}": inventory(*[24000] * 8) for n in range(12)})
    await page.goto(env.cluster.page_url)
    await expect(tile(page, "GPUs")).to_have_text("96")
    await page.locator("h3").first.select_text()
    await expect(page.get_by_role("status")).to_have_text("Paused while text is selected.")
    await env.api.call("DELETE", paths.named(paths.GPU_NODES, "n0"))
    await page.get_by_label("Search").click()
    await expect(tile(page, "GPUs")).to_have_text("88")
    await expect(page.get_by_label("Search")).to_be_focused()
    await page.get_by_role("button", name="Pause").click()
    await expect(page.get_by_role("status")).to_have_text("Paused.")
    await page.get_by_role("button", name="Resume").click()

    alert, age = page.get_by_role("alert"), page.locator("#age")
    await page.locator(".gpu").last.scroll_into_view_if_needed()
    with proxy.holding_everything():
        await expect(alert).to_contain_text("the extender is cut off from the API server")
        assert int((await age.text_content()).split()[3]) >= 5
        for notice in (alert, age):
            await expect(notice).to_be_in_viewport()
    await expect(alert).to_be_empty()
    proxy.break_pod_watch()
    await expect(alert).to_contain_text("cut off")
    proxy.mend_pod_watch(history_lost=False)
    await expect(alert).to_be_empty()

    extender = env.cluster.processes["extender"].pid
    os.kill(extender, signal.SIGSTOP)
    try:
        await expect(alert).to_contain_text("the extender does not answer")
    finally:
        os.kill(extender, signal.SIGCONT)


async def test_it_shows_the_teams_as_a_tree_with_their_fair_shares(env, page):
    await env.restart_extender("--usage-half-life=0")
    await env.add_nodes(a=gpus(4, size=10240))
    await state(env, weight=2)
    small = await new_team(env, parent=env.namespace, gpumem_a10="1Gi")
    large = await new_team(env, parent=env.namespace, weight=2)
    await small.running("first", gpus=4)
    await large.create("second", gpus=4)

    await page.goto(env.cluster.page_url)
    for team, texts in (
        (env, ["2", "none", "none", "40 GiB, 400 cores", "40 GiB, 400 cores"]),
        (small, ["1 GiB on a10", "none", "14 GiB, 140 cores", "40 GiB, 400 cores"]),
        (large, ["2", "none", "none", "26 GiB, 260 cores", "0 MiB"]),
    ):
        await expect(row(page, "teams", team.namespace)).to_contain_text(texts)
    cells = await page.locator("#teams tbody td:first-child").all_text_contents()
    beneath = sorted(f"\u2003{team.namespace}" for team in (small, large))
    assert cells == [env.namespace, *beneath]
    assert await accessibility_findings(page) == []


async def test_it_shows_every_capability_to_everyone(env, page):
    await env.restart_extender("--reserve-after-seconds=1")
    await env.add_nodes("dra", claims=gpus())
    await env.add_nodes(a=gpus(size=10240), b=gpus(size=10240, model=MARKUP * 4))
    guarantee = {"metadata": {"annotations": {names.GUARANTEED_GPUMEM: "4Gi"}}}
    await env.api.patch(await env.quota("team", {names.GPUMEM: "100Gi"}), guarantee)
    budget = {"maxUnavailable": 0, "selector": {"matchLabels": KEPT}}
    await env.add("policy/v1", "PodDisruptionBudget", "kept", spec=budget)
    await env.claim("room", memory="2Gi")
    long_name = "over-" + "x" * 200
    await asyncio.gather(
        env.running("claimant", spec=on_claim("room")),
        env.running(long_name, {HOLDS: 7168}, gpumem=6144, spec=on_node("a")),
        env.running("growing", gpumem=2048, spec=on_node("a")),
        env.running(
            "small",
            {IDLE: "true", names.IDLE_TIMEOUT: "4s"},
            labels=KEPT,
            gpumem=1024,
            spec=on_node("b"),
        ),
    )
    await env.api.patch(f"{env.pods}/growing", {"metadata": {"annotations": {names.GPUMEM: "5Gi"}}})
    await env.create("whole", gpus=1, spec=on_node("b"))
    await env.create("member", {names.GANG: "ring", names.GANG_SIZE: 3}, gpumem=1024)
    check = {"check": MARKUP, "outcome": "failed", "detail": ""}
    result = {"node": "b", "time": "2026-01-01T00:00:00Z", "outcome": "failed", "checks": [check]}
    stored = {"annotations": {"gpuslice.io/selftest": json.dumps([result])}}
    await env.api.patch(paths.named(paths.GPU_NODES, "b"), {"metadata": stored})

    await page.goto(env.cluster.page_url)
    home, lines = env.namespace, page.locator(".node li")
    await expect(lines.filter(has_text="/room")).to_contain_text("claimof claimant")
    await expect(lines.filter(has_text=long_name)).to_contain_text("over its limit7 GiB of 6 GiB")
    await expect(page.locator(".bar .over")).to_have_count(1)
    await expect(lines.filter(has_text="small")).to_contain_text(re.compile(r"idle for \w+ of 4s"))
    await expect(lines.filter(has_text="growing")).to_contain_text("resize pending")
    await expect(row(page, "resizes", "growing")).to_have_text(
        [f"{home}/growing", "2 GiB", "5 GiB", "Its GPU has too little memory free"]
    )
    await expect(row(page, "gangs", "ring")).to_have_text(
        [f"{home}/ring", "1 of 3", "2 more members"]
    )
    await expect(page.locator("#waiting li", has_text="/ring")).to_contain_text("create 2 more")
    await expect(row(page, "reservations", "whole")).to_contain_text(
        [f"{home}/whole", "b", "1 GPU"]
    )
    pending = "2 pods: 1 GiB, 1 GPU, 100 cores"
    await expect(row(page, "teams", home)).to_have_text(
        [home, "\u2013", "4 GiB", "100 GiB", re.compile("GiB"), "9 GiB", "5 GiB", pending]
    )
    await expect(page.locator(".node").nth(0)).to_contain_text("Self-test not run")
    await expect(page.locator(".node").nth(1)).to_contain_text(f"d ago: {MARKUP}")
    assert await accessibility_findings(page) == []

    await page.get_by_label("Model").select_option(MARKUP * 4)
    await expect(page.locator("section:visible h2")).to_have_text(
        ["Pending pods", "Pending gangs", "Reservations", "Teams", "GPUs"]
    )
    await page.get_by_label("Model").select_option("")
    await page.get_by_label("Search").fill("claimant")
    await expect(page.locator("h3")).to_have_text(["claims"])
    await expect(page.locator("section:visible h2")).to_have_text(["GPUs"])
    await page.goto(f"{env.cluster.page_url}/?namespace=elsewhere")
    await expect(page.locator("#nodes")).to_have_text("No GPU matches.")
    await expect(page.locator("section:visible h2")).to_have_text(["GPUs"])
