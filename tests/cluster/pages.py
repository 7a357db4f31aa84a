"""Fixtures and checks for the tests of the web page."""

import contextlib

import pytest
from axe_playwright_python.async_playwright import Axe
from playwright.async_api import expect

from gpuslice.kube import paths
from gpuslice.runtime.program import for_each
from tests.browser import chromium, has_chromium

needs_chromium = pytest.mark.skipif(not has_chromium(), reason="needs Debian, or chromium on PATH")
expect.set_options(timeout=60_000)

MARKUP = "<img src=x onerror=alert(1)>"
_RULES = ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa", "wcag22aa", "best-practice"]
_PHONE, _DESKTOP = 320, 1400


@contextlib.asynccontextmanager
async def checked_page(browser):
    """No script may fail in it, and no markup from the cluster come to life."""
    opened = await browser.new_page()
    opened.troubles, opened.asked = [], []
    for event in ("pageerror", "dialog"):
        opened.on(event, lambda trouble: opened.troubles.append(trouble))
    opened.on("request", lambda request: opened.asked.append(request.url))
    yield opened
    assert await opened.locator("body img, body script").count() == 0
    await opened.close()
    assert opened.troubles == []


@contextlib.asynccontextmanager
async def page_in_a_new_browser():
    async with chromium() as browser, checked_page(browser) as page:
        yield page


async def add_gpu_nodes(env, specs):
    """With no Node and no agent."""
    env.stack.push_async_callback(env.metric_reaches, 0, "gpu_memory_capacity_bytes")
    env.stack.push_async_callback(env.api.call, "DELETE", paths.GPU_NODES)

    async def add(name):
        about = {"apiVersion": "gpuslice.io/v1alpha1", "kind": "GPUNode", "spec": specs[name]}
        await env.api.call("POST", paths.GPU_NODES, about | {"metadata": {"name": name}})

    await for_each(list(specs), add, 8)


async def accessibility_findings(page):
    """In light and dark mode, at the width of a phone and of a desktop."""
    found = []
    for width in (_PHONE, _DESKTOP):
        await page.set_viewport_size({"width": width, "height": 800})
        if await page.evaluate("document.documentElement.scrollWidth") > width:
            found.append((width, "it scrolls sideways"))
        for scheme in ("dark", "light"):
            await page.emulate_media(color_scheme=scheme)
            results = await Axe().run(page, options={"runOnly": _RULES})
            found += [
                (width, scheme, each["id"], each["nodes"][0]["html"])
                for each in results.response["violations"]
            ]
    return found


def row(page, section, name):
    return page.locator(f"#{section} tbody tr", has_text=name).locator("td")


def tile(page, title):
    return page.locator("#totals > div", has_text=title).locator("dd").first
