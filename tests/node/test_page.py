"""The web page, with what the whole agent measures."""

import re

from playwright.async_api import expect

from tests.cluster.pages import needs_chromium, page_in_a_new_browser
from tests.node.workload import Workload


@needs_chromium
async def test_it_counts_and_marks_pods_by_the_agents_readings(env):
    env.host.install_nvidia()
    env.host.add_nvidia()
    await env.start_agent(gpus=1)
    budget = {"maxUnavailable": 0, "selector": {}}
    await env.add("policy/v1", "PodDisruptionBudget", "all", spec=budget)
    borrower = await Workload.in_pod(env, "borrower", gpumem="2Gi", gpumem_limit="8Gi")
    idle = await Workload.in_pod(env, "idle", gpumem="10Gi", idle_timeout="2s")
    assert [await borrower.ask("plain 3072"), await idle.ask("plain 100")] == ["0", "0"]

    async with page_in_a_new_browser() as page:
        await page.goto(env.cluster.page_url)
        counts, pods = page.locator("#attention .warn"), page.locator(".node li")
        await expect(counts).to_have_text(
            ["1 bursting pod", "1 idle pod", "1 pod using under 20% of its share"]
        )
        await expect(page.locator("#totals")).to_contain_text(
            "2 GiB of 12 GiB, and 1 GiB above the shares"
        )
        await counts.nth(0).click()
        await expect(pods).to_have_text([f"{env.namespace}/borrowerbursts3 GiB of 2 GiB"])
        await counts.nth(1).click()
        marks = r"uses littleidle for \w+ of 2s: kept by a disruption budget"
        await expect(pods).to_have_text([re.compile(f"/idle{marks}100 MiB of 10 GiB")])
        read = [(own["usedMiB"], own["idleFate"]) for own in (await env.answer("top"))["items"]]
        assert read == [(3072, ""), (100, "budget")]

        # The kubelet cannot end the pods without it.
        env.stack.push_async_callback(env.restart_agent)
        env.node.stop("agent")
        await expect(page.locator("#attention p")).to_contain_text("Use is known on 0 of")
        await expect(counts.filter(has_text="pod")).to_have_count(0)
