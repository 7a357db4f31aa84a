"""The nodes that have been asked for, on the web page."""

from playwright.async_api import expect

from tests.cluster.pages import needs_chromium, page_in_a_new_browser, row


@needs_chromium
async def test_it_shows_how_many_nodes_are_asked_for_and_for_whom(env):
    for number in range(3):
        await env.create(f"half-{number}", gpumem=7000, model="T4")
    async with page_in_a_new_browser() as page:
        await page.goto(env.cluster.page_url)
        asked = row(page, "requestedNodes", "t4")
        await expect(asked).to_have_text(["t4", "2", "3 pods", "Asked for"])
        await expect(page.locator("#waiting li").first).to_contain_text("pool t4 has been asked")
        await page.get_by_label("Search").fill("half-1")
        await expect(asked).to_have_text(["t4", "1", "1 pod", "Asked for"])
