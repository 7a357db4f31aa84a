"""The web page on a large fleet with a backlog: its speed, and what it costs placement."""

import asyncio
import contextlib
import itertools
import random
import time
from collections.abc import AsyncIterator
from typing import Annotated, NamedTuple, NoReturn

import aiohttp
import msgspec
import typer

from benchmarks import fleet
from benchmarks.decisions import PODS
from benchmarks.processes import settle
from benchmarks.progress import until
from benchmarks.scale import fill, filter_requests
from benchmarks.spread import TURNS, ratios, spread
from gpuslice.model import names
from gpuslice.program import command, for_each, run, running
from gpuslice_cli.localcluster.cluster import LocalCluster
from tests.browser import chromium

_OPEN_PAGES = 10
# As in page.js.
_REFRESH_SECONDS = 3
_PENDING_A_PAGE = 20
# Playwright's own waits look too seldom, or are refused by the page's security policy.
_UNTIL_DRAWN = """async ([selector, count]) => {
  while (document.querySelectorAll(selector).length !== count)
    await new Promise(requestAnimationFrame);
}"""


class Outcome(NamedTuple):
    first_view: list[float]
    search: list[float]
    # Placements a second, turn by turn.
    alone: list[float]
    watched: list[float]


async def _add_backlog(cluster: LocalCluster, count: int, chance: random.Random) -> None:
    """No two in a row are alike, so that each needs advice of its own."""

    async def add(number: int) -> None:
        pod = fleet.pod(f"pending-{number}", chance, (fleet.GPU_MIB - number % 500, 50))
        pod["metadata"]["annotations"][names.GPUS] = str(fleet.GPUS)
        pod["spec"]["containers"][0]["resources"]["limits"] = {names.SLOT: "1"}
        await cluster.api.call("POST", PODS, pod)

    await for_each(range(count), add, 16)


async def _views(cluster: LocalCluster, nodes: list[str], turns: int) -> list[list[float]]:
    """Each on an extender that has just started, and so has worked out nothing."""
    extender, first, search = cluster.processes["extender"], [], []
    async with chromium() as browser:
        for turn in range(turns):
            extender.kill()
            extender.start()
            await cluster.extender_ready()
            page = await browser.new_page()
            await settle(cluster)
            started = time.monotonic()
            await page.goto(cluster.page_url)
            await page.evaluate(_UNTIL_DRAWN, ["#waiting li", _PENDING_A_PAGE])
            first.append(time.monotonic() - started)
            started = time.monotonic()
            await page.fill("[name=q]", f"default/{nodes[-1 - turn]}-3")
            await page.evaluate(_UNTIL_DRAWN, [".node", 1])
            search.append(time.monotonic() - started)
            await page.close()
    return [first, search]


@contextlib.asynccontextmanager
async def _open_pages(session: aiohttp.ClientSession, url: str) -> AsyncIterator[None]:
    """Each shows another view. They make a browser's calls, whose drawing would take our cores."""
    answers = [0] * _OPEN_PAGES

    async def look(number: int) -> NoReturn:
        query = {"page": number + 1, "pendingPage": number + 1, "pendingSize": _PENDING_A_PAGE}
        await asyncio.sleep(number * _REFRESH_SECONDS / _OPEN_PAGES)
        while True:
            async with session.get(f"{url}/fleet", params=query, raise_for_status=True) as reply:
                await reply.read()
            answers[number] += 1
            await asyncio.sleep(_REFRESH_SECONDS)

    async with running(*map(look, range(_OPEN_PAGES))):
        await until(lambda: min(answers) > 1, 60)
        yield


async def _rate(
    session: aiohttp.ClientSession, url: str, requests: list[bytes], seconds: float
) -> float:
    """Filter calls, one after another as kube-scheduler makes them. Each takes a new hold."""
    count, started = 0, time.monotonic()
    for body in itertools.cycle(requests):
        async with session.post(f"{url}/filter", data=body) as reply:
            assert msgspec.json.decode(await reply.read())["NodeNames"]
        count += 1
        if time.monotonic() > started + seconds:
            break
    return count / (time.monotonic() - started)


async def measure(count: int, pending: int, turns: int, seconds: float) -> Outcome:
    nodes, chance = fleet.group(count).names(), random.Random(1)
    async with fleet.cluster_of(count) as cluster, aiohttp.ClientSession() as session:
        await fill(cluster, nodes, chance)
        await _add_backlog(cluster, pending, chance)
        # For the agents' readings.
        cluster.processes["nodes"].start()
        outcome = Outcome(*await _views(cluster, nodes, turns), [], [])  # type: ignore[call-arg]
        requests = filter_requests(nodes, chance, (number % 199 for number in range(400)))
        for _ in range(turns):
            outcome.alone.append(await _rate(session, cluster.extender_url, requests, seconds))
            async with _open_pages(session, cluster.page_url):
                outcome.watched.append(
                    await _rate(session, cluster.extender_url, requests, seconds)
                )
    return outcome


async def _report(nodes: int, pending: int, turns: int, seconds: float) -> None:
    own = await measure(nodes, pending, turns, seconds)
    print(f"first view: {spread(own.first_view)} s\nsearch: {spread(own.search)} s")
    print(f"placements a second with no page open: {spread(own.alone, 0)}")
    print(f"with {_OPEN_PAGES} pages, over that: {spread(ratios(own.watched, own.alone), 3)}")


def main(
    nodes: Annotated[int, typer.Option()] = 5000,
    pending: Annotated[int, typer.Option()] = 5000,
    turns: int = TURNS,
    seconds: Annotated[float, typer.Option(help="Of each measurement of the rate.")] = 20,
) -> None:
    run(_report(nodes, pending, turns, seconds), stopped_status=130)


if __name__ == "__main__":
    command(main)()
