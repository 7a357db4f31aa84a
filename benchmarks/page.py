"""The web page on a large fleet with a backlog: its speed, and what it costs placement."""

import asyncio
import itertools
import random
import statistics
import time
from typing import Annotated, NamedTuple, NoReturn

import aiohttp
import msgspec
import typer

from benchmarks import fleet
from benchmarks.decisions import PODS
from benchmarks.processes import cpu_seconds, paused, settle
from benchmarks.scale import fill, filter_requests
from benchmarks.spread import TURNS, ratios, spread
from gpuslice.objects import names
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.program import command, for_each, run, running
from gpuslice_cli.localcluster.cluster import LocalCluster
from tests.browser import chromium
from tests.waiting import eventually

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
    # The seconds until one view has the use of every node.
    survey: list[float]
    # The part of a core that the extender takes with that view open, until then and afterwards.
    first_cost: list[float]
    later_cost: list[float]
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
    """Each on an extender that has just started, and has shown no page."""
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


async def _survey(
    cluster: LocalCluster, session: aiohttp.ClientSession, seconds: float
) -> list[list[float]]:
    """Keeps one view open on a new extender, until all use is known and that much longer."""
    (extender := cluster.processes["extender"]).kill()
    extender.start()
    await cluster.extender_ready()
    await settle(cluster)

    async def is_complete() -> bool:
        query = {"pendingSize": _PENDING_A_PAGE}
        async with session.get(f"{cluster.page_url}/fleet", params=query) as reply:
            coverage = (await reply.json())["coverage"]
        return bool(0 < coverage["nodes"] == coverage["measured"])

    started, before = time.monotonic(), cpu_seconds(extender.pid)
    await eventually(is_complete, 1800, least_pause=_REFRESH_SECONDS)
    took, between = time.monotonic() - started, cpu_seconds(extender.pid)
    async with running(_look(session, cluster.page_url, 0)):
        await asyncio.sleep(seconds)
    return [[took], [(between - before) / took], [(cpu_seconds(extender.pid) - between) / seconds]]


async def _look(session: aiohttp.ClientSession, url: str, number: int) -> NoReturn:
    """Each shows another view. It makes a browser's calls, whose drawing would take our cores."""
    query = {"page": number + 1, "pendingPage": number + 1, "pendingSize": _PENDING_A_PAGE}
    await asyncio.sleep(number * _REFRESH_SECONDS / _OPEN_PAGES)
    while True:
        async with session.get(f"{url}/fleet", params=query, raise_for_status=True) as reply:
            await reply.read()
        await asyncio.sleep(_REFRESH_SECONDS)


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


async def measure(count: int, pending: int, turns: int, rounds: int) -> Outcome:
    nodes, chance = fleet.group(count).names(), random.Random(1)
    async with fleet.cluster_of(count) as cluster, aiohttp.ClientSession() as session:
        # It goes on afterwards, for the agents' readings.
        with paused(cluster.processes["nodes"]):
            await fill(cluster, nodes, chance, ends_nodes=False)
            await _add_backlog(cluster, pending, chance)
        first_view, search = await _views(cluster, nodes, turns)
        survey, first, later = await _survey(cluster, session, 2 * _REFRESH_SECONDS * rounds)
        outcome = Outcome(first_view, search, survey, first, later, [], [])
        requests = filter_requests(nodes, chance, (number % 199 for number in range(400)))

        async def rate(pages: int, seconds: float) -> float:
            async with running(*(_look(session, cluster.page_url, n) for n in range(pages))):
                return await _rate(session, cluster.extender_url, requests, seconds)

        await rate(_OPEN_PAGES, 2 * _REFRESH_SECONDS)
        for _ in range(turns):
            # The machine's speed drifts within a minute, so the two alternate quickly. The views
            # stay open over the gaps, and all their renewal counts against the time with pages.
            # The fleet's agents are read during both, so _survey measures what that costs.
            pairs = [
                (await rate(0, _REFRESH_SECONDS), await rate(_OPEN_PAGES, 2 * _REFRESH_SECONDS))
                for _ in range(rounds)
            ]
            outcome.alone.append(statistics.mean(alone for alone, _ in pairs))
            outcome.watched.append(statistics.mean(watched for _, watched in pairs))
        async with session.get(f"{cluster.page_url}/fleet") as reply:
            shown = (await reply.json())["fleet"]["nodes"]
        if "usedMiB" not in shown[0]["cards"][0]:
            raise Failure("the agents were not read")
    return outcome


async def _report(nodes: int, pending: int, turns: int, rounds: int) -> None:
    own = await measure(nodes, pending, turns, rounds)
    print(f"first view: {spread(own.first_view)} s\nsearch: {spread(own.search)} s")
    print(f"use is known on all nodes after {own.survey[0]:.0f} s")
    print(f"the extender takes {own.first_cost[0]:.1%} of a core, and then {own.later_cost[0]:.1%}")
    print(f"placements a second with no page open: {spread(own.alone, 0)}")
    print(f"with {_OPEN_PAGES} pages, over that: {spread(ratios(own.watched, own.alone), 3)}")


def main(
    nodes: Annotated[int, typer.Option()] = 5000,
    pending: Annotated[int, typer.Option()] = 5000,
    turns: int = TURNS,
    rounds: Annotated[int, typer.Option(min=1, help="Alternations in each turn.")] = 5,
) -> None:
    run(_report(nodes, pending, turns, rounds), stopped_status=130)


if __name__ == "__main__":
    command(main)()
