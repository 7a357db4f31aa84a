"""What goes wrong. Each trouble mends itself before it returns."""

import asyncio
import contextlib
import random
import signal
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from aiohttp import web
from msgspec.structs import replace

from benchmarks.faults.pools import MAIN, pool_of
from benchmarks.recount import Json
from benchmarks.replicas import Replicas
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice_cli.localcluster.cluster import LocalCluster
from nodeagent.loops.publisher import Publisher

Send = Callable[[], Awaitable[web.Response]]
_SECONDS = 4


class Target(NamedTuple):
    cluster: LocalCluster
    replicas: Replicas
    # Through an API server that nothing happens to.
    api: Api
    publisher: Publisher
    chance: random.Random


async def calm(target: Target) -> None:
    """So that each trouble also comes alone: one could wipe out the harm of another."""


async def kill_the_leader(target: Target) -> None:
    with (await target.replicas.leader()).away(signal.SIGKILL):
        await target.replicas.leader()


async def pause_the_leader(target: Target) -> None:
    with (await target.replicas.leader()).away(signal.SIGSTOP):
        await target.replicas.leader()
        await asyncio.sleep(target.chance.random())


async def cut_the_leader_off(target: Target) -> None:
    """Its calls arrive after another has taken over."""
    leader = await target.replicas.leader()
    with leader.proxy.holding_everything():
        await asyncio.sleep(0.5)
        with leader.away(signal.SIGKILL, leader.scheduler):
            await target.replicas.leader()
            await asyncio.sleep(target.chance.random())


async def restart_the_extender(target: Target) -> None:
    (await target.replicas.leader()).extender.kill()


async def restart_the_scheduler(target: Target) -> None:
    (await target.replicas.leader()).scheduler.kill()


async def restart_the_api_server(target: Target) -> None:
    server = target.cluster.processes["kube-apiserver"]
    server.kill()
    server.start()
    await server.until(lambda: target.cluster.answers(f"{target.cluster.plane.api_url}/readyz"))


async def expire_watches(target: Target) -> None:
    for _ in range(_SECONDS):
        for replica in target.replicas.members:
            replica.proxy.expire_watches()
        await asyncio.sleep(1)


async def stall_watches(target: Target) -> None:
    with contextlib.ExitStack() as stack:
        for replica in target.replicas.members:
            stack.enter_context(replica.proxy.holding_events())
        await asyncio.sleep(_SECONDS)


async def delay_replies(target: Target) -> None:
    async def slowly(send: Send) -> web.Response:
        await asyncio.sleep(target.chance.random())
        reply = await send()
        await asyncio.sleep(target.chance.random())
        return reply

    await _meddle(target, slowly)


async def drop_replies(target: Target) -> None:
    async def unanswered(send: Send) -> web.Response:
        await send()
        return web.Response(status=504)

    await _meddle(target, unanswered)


async def land_after_timing_out(target: Target) -> None:
    async def later(send: Send) -> None:
        await asyncio.sleep(3 * target.chance.random())
        await send()

    async def time_out(send: Send) -> web.Response:
        stragglers.create_task(later(send))
        return web.Response(status=504)

    async with asyncio.TaskGroup() as stragglers:
        await _meddle(target, time_out)


async def throttle(target: Target) -> None:
    async def refuse(send: Send) -> web.Response:
        return web.Response(status=429, headers={"Retry-After": "1"})

    await _meddle(target, refuse)


async def _meddle(target: Target, fault: Callable[[Send], Awaitable[web.Response]]) -> None:
    """With a third of each extender's calls."""
    proxies = [replica.proxy for replica in target.replicas.members]
    for proxy in proxies:
        proxy.meddle = lambda send: fault(send) if target.chance.random() < 1 / 3 else send()
    await asyncio.sleep(_SECONDS)
    for proxy in proxies:
        proxy.meddle = lambda send: send()


def _some_node(target: Target) -> str:
    """Not one with movable pods: a replacement may well be lost together with its GPU."""
    return target.chance.choice(sorted(n for n in target.publisher.wanted if pool_of(n) == MAIN))


async def remove_a_node(target: Target) -> None:
    name = _some_node(target)
    node = await target.api.get(path := paths.named(paths.NODES, name), Json)
    await target.api.call("DELETE", path)
    await asyncio.sleep(_SECONDS)
    node["metadata"] = {"name": name, "labels": node["metadata"]["labels"]}
    await target.api.call("POST", paths.NODES, node)


async def remove_a_gpu(target: Target) -> None:
    name = _some_node(target)
    whole = target.publisher.wanted[name]
    lost = target.chance.choice(whole.gpus)
    target.publisher.publish(name, replace(whole, gpus=[c for c in whole.gpus if c != lost]))
    await asyncio.sleep(_SECONDS)
    target.publisher.publish(name, whole)


Trouble = Callable[[Target], Awaitable[None]]

# Of processes, of watches, of other calls, and of the fleet.
KINDS: tuple[list[Trouble], ...] = (
    [
        calm,
        kill_the_leader,
        pause_the_leader,
        cut_the_leader_off,
        restart_the_extender,
        restart_the_scheduler,
        restart_the_api_server,
    ],
    # A bind with an unknown outcome is most dangerous while the watch is silent.
    [calm, expire_watches, stall_watches],
    [calm, delay_replies, drop_replies, land_after_timing_out, throttle],
    [calm, remove_a_node, remove_a_gpu],
)
ROUNDS_FOR_ALL = max(map(len, KINDS))


def schedule(chance: random.Random) -> Iterator[tuple[Trouble, ...]]:
    """One of each kind at a time. None comes again before the others of its kind have."""

    def shuffled(troubles: list[Trouble]) -> Iterator[Trouble]:
        while True:
            yield from chance.sample(troubles, len(troubles))

    return zip(*map(shuffled, KINDS), strict=True)
