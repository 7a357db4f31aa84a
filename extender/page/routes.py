"""The read-only page, and the state behind it and the commands."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
from aiohttp import web

from extender.execution.pacing import result_in_slices
from extender.leader.tasks import LeaderTasks
from extender.page.fleet_view import FleetView, FleetViews, PageSources
from extender.page.tenant_objects import TenantObjects
from extender.page.view_cache import Effort, ViewCache
from extender.page.views.query import Query
from extender.page.views.tenant_view import overview_for, readings_for
from gpuslice.access import passes
from gpuslice.access.gate import Gate
from gpuslice.access.rate_limit import RateLimit
from gpuslice.kube import paths, relay
from gpuslice.kube.client import Api, ApiError
from gpuslice.runtime.page import FILES, HEADERS
from gpuslice.scheduling.overview import overview_later
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.standings import for_namespace, order_of_service
from gpuslice.scheduling.transaction import Snapshot

T = TypeVar("T")

_PAGE = Path(__file__).with_name("static")
# Of this process's time, however many commands ask for all nodes.
_MOST_EFFORT = 0.1
_NOTICEABLE_SECONDS = 0.02
# Of this process's time, for leaving other namespaces out of all nodes.
_TENANTS_EFFORT = 0.25
# Against a namespace's rate limit, where reading one agent costs 1.
_CALL_COST = 10
_PATIENCE_SECONDS = 3
# The Lease is read each second.
_CUT_OFF_SECONDS = 5
_LEADER_SECONDS = 3
_FORWARDED = "forwarded"
_CUT_OFF = "the extender is cut off from the API server"
_NOT_LEADING = (
    "The leading extender cannot be reached. This one does not know of reservations, of requested "
    "nodes, or of what gangs and resizes wait for."
)


class _Trouble(msgspec.Struct):
    trouble: str = ""


class _Recent(Generic[T]):
    """Works an answer out for one caller at a time, and keeps it for as long as it was costly."""

    def __init__(self, build: Callable[[], Awaitable[T]]) -> None:
        self._build, self._one_at_a_time = build, asyncio.Lock()
        self._kept: list[T] = []

    async def get(self) -> T:
        async with self._one_at_a_time:
            if self._kept:
                return self._kept[0]
            started = time.monotonic()
            answer = await self._build()
            if (took := time.monotonic() - started) > _NOTICEABLE_SECONDS:
                self._kept.append(answer)
                asyncio.get_running_loop().call_later(took / _MOST_EFFORT, self._kept.clear)
            return answer


class FleetRoutes:
    def __init__(
        self, api: Api, gate: Gate, placer: Placer, tasks: LeaderTasks, sources: PageSources
    ) -> None:
        self._api, self._gate, self._placer = api, gate, placer
        self._informed, self._leadership = tasks.informed, tasks.leadership
        self.views = FleetViews(api, gate.key, placer, sources)
        self._nodes = _Recent(lambda: asyncio.to_thread(overview_later(placer, sources.tolerated)))
        self._standings = _Recent(lambda: result_in_slices(self.views.standings()))
        self._turns = _Recent(lambda: result_in_slices(order_of_service(placer, sources.unbound)))
        self._cache = ViewCache(self._build)
        self._objects = TenantObjects(api, placer.facts)
        self._tenants_calls = RateLimit(per_second=100, burst=1000)
        self._one_tenant_at_a_time = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        data = {"/overview": self._overview, "/usage": self._usage, "/fleet": self._fleet}
        data |= {"/objects": self._object, "/teams": self._teams, "/queue": self._queue}
        return [
            *(web.get(route, self._file) for route in FILES),
            *(web.get(route, handler) for route, handler in data.items()),
        ]

    async def _namespace_of(self, request: web.Request, cost: int = _CALL_COST) -> str:
        """Returns the one namespace that the caller may see, if any, once it is her turn."""
        if namespace := await self._gate.namespace_of(request):
            wait = self._tenants_calls.take(namespace, cost, patience=_PATIENCE_SECONDS)
            await asyncio.sleep(1 if wait is None else wait)
            if wait is None:
                raise web.HTTPTooManyRequests(text="your namespace has asked too often\n")
        return namespace

    async def _file(self, request: web.Request) -> web.Response:
        await self._namespace_of(request, 1)
        name, kind = FILES[request.path]
        return web.Response(
            body=(_PAGE / name).read_bytes(), headers=HEADERS | {"Content-Type": kind}
        )

    async def _overview(self, request: web.Request) -> web.Response:
        namespace = await self._namespace_of(request)
        self._check_informed()
        nodes = await self._nodes.get()
        if not namespace:
            return _json(nodes)
        async with self._one_tenant_at_a_time:
            work = overview_for(namespace, nodes, Snapshot(self._placer))
            return _json(await result_in_slices(work, _TENANTS_EFFORT))

    async def _teams(self, request: web.Request) -> web.Response:
        namespace = await self._namespace_of(request) or request.query.get("namespace", "")
        if not self._leadership.term:
            return await self._only_of_the_leader(request)
        standings, teams = await self._standings.get(), self._placer.ledger.teams
        return _json(for_namespace(standings, teams, namespace) if namespace else standings)

    async def _queue(self, request: web.Request) -> web.Response:
        namespace = await self._namespace_of(request) or request.query.get("namespace", "")
        if not self._leadership.term:
            return await self._only_of_the_leader(request)
        queue = await self._turns.get()
        return _json(queue.within(namespace) if namespace else queue)

    async def _only_of_the_leader(self, request: web.Request) -> web.Response:
        if not (answer := await self._of_the_leader(request)):
            raise web.HTTPServiceUnavailable(text="the leading extender cannot be reached\n")
        return _json(msgspec.Raw(answer))

    async def _usage(self, request: web.Request) -> web.Response:
        named = request.query.get("nodes", "").split(",")[: relay.MOST_AGENTS]
        namespace = await self._namespace_of(request, len(named))
        inventories = ((node, self._placer.ledger.inventories.get(node, "")) for node in named)
        agents = {node: each.agent for node, each in inventories if not isinstance(each, str)}
        found = await relay.readings(self._api, agents, await self._gate.key.issue(passes.USAGE))
        return _json(readings_for(namespace, found) if namespace else found)

    async def _object(self, request: web.Request) -> web.Response:
        namespace = await self._namespace_of(request)
        return _json(await self._objects.read(request.query.get("path", ""), namespace))

    async def _fleet(self, request: web.Request) -> web.Response:
        query = Query.of(request.query)
        if namespace := await self._namespace_of(request):
            query = query._replace(namespace=namespace, hides_others=True)
        stands_by = not self._leadership.term
        if stands_by and (answer := await self._of_the_leader(request)):
            return _json(msgspec.Raw(answer))
        self._check_informed()
        view, built_at = await self._cache.get(query)
        unheard = self._seconds_unheard()
        if unheard <= _CUT_OFF_SECONDS:
            self.views.survey.note_viewer(query.namespace)
        return _json(
            msgspec.structs.replace(
                view,
                age_seconds=round(max(time.monotonic() - built_at, unheard), 1),
                trouble=_CUT_OFF if unheard > _CUT_OFF_SECONDS else "",
                remark=_NOT_LEADING * stands_by,
            )
        )

    async def _build(self, query: Query, effort: Effort) -> FleetView:
        is_connected = self._seconds_unheard() <= _CUT_OFF_SECONDS
        return await self.views.build(query, effort, is_connected=is_connected)

    async def _of_the_leader(self, request: web.Request) -> bytes:
        """Asks the leader, which alone knows the queue. Returns nothing without a fresh answer."""
        if _FORWARDED in request.query:
            return b""
        if self._seconds_unheard() <= _CUT_OFF_SECONDS:
            with contextlib.suppress(ApiError, TimeoutError, msgspec.DecodeError):
                async with asyncio.timeout(_LEADER_SECONDS):
                    address = await self._leadership.page_of_the_leader()
                    query = {**request.query, _FORWARDED: "true"}
                    hers = request.headers.get(passes.HEADER, "")
                    answer = await relay.fetch(self._api, address, request.path, query, hers)
                if not msgspec.json.decode(answer, type=_Trouble).trouble:
                    return answer
        return b""

    def _seconds_unheard(self) -> float:
        """Since the API server last answered, or since a watch broke."""
        now, broken = time.monotonic(), self._api.broken_watches
        times = [broken.get(path, now) for path in (paths.PODS, paths.GPU_NODES)]
        return now - min(self._leadership.heard_at, *times)

    def _check_informed(self) -> None:
        if not self._informed.is_set():
            raise web.HTTPServiceUnavailable(text="the extender is still reading the cluster\n")


def _json(content: object) -> web.Response:
    kind = {"Content-Type": "application/json"}
    return web.Response(body=msgspec.json.encode(content), headers=HEADERS | kind)
