"""Builds what one view of the page shows, from what the extender has in memory."""

import asyncio
import functools
import logging
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import msgspec

from extender.autoscaling.planning.scale_up import ScalePlan
from extender.execution.pacing import result_in_slices
from extender.page.pending_advice import Adviser, PendingRow
from extender.page.survey import Coverage, Survey
from extender.page.view_cache import Effort
from extender.page.views import lists
from extender.page.views.pending import PendingSummaries, PendingSummary, select_pending
from extender.page.views.query import Listing, Query, natural
from extender.page.views.selection import Selection, select_nodes
from extender.page.views.shown_nodes import NodeShower
from extender.page.views.summaries import Summaries
from gpuslice.access.key import AccessKey
from gpuslice.allocations.overview import NodeView
from gpuslice.explain.quotas import NO_BOUNDS, Bounds
from gpuslice.gpus.selftest import LastTest
from gpuslice.kube.client import Api
from gpuslice.objects.pod import Pod
from gpuslice.requests.limit_ranges import NO_RANGES, Ranges
from gpuslice.scheduling.overview import node_view_now
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.standings import standings_of
from gpuslice.teams.accounts import plain_account
from gpuslice.teams.standing import Standings

log = logging.getLogger(__name__)

# Views that show the same node share its agent's answer for this long.
_READING_SECONDS = 2
# What is read for the views takes memory, so it goes when nobody looks.
_KEPT_SECONDS = 120
# Summing up 5000 nodes anew takes half a second, so this costs at most 1% of the time.
_SUMMARY_SECONDS = 60


@dataclass(frozen=True)
class PageSources:
    """What the page shows beyond the Placer."""

    unbound: Mapping[str, Pod] = field(default_factory=dict)
    selftests: Mapping[str, LastTest] = field(default_factory=dict)
    ranges_in: Callable[[str], Ranges] = lambda _: NO_RANGES
    scale_plan: Callable[[], ScalePlan] = ScalePlan
    # The keys of the taints for which admission gives every GPU pod a toleration.
    tolerated: Sequence[str] = ()


class FleetView(msgspec.Struct, rename="camel"):
    fleet: Selection
    waiting: list[PendingRow]
    waiting_count: int
    waiting_page: int
    waiting_pages: int
    lists: dict[str, Listing[Any]]
    coverage: Coverage = msgspec.field(default_factory=Coverage)
    # Whether the use is still to come.
    awaits_agents: bool = False
    # Of the oldest figure, when the answer is sent.
    age_seconds: float = 0
    # Why the figures may be out of date, or incomplete.
    trouble: str = ""
    remark: str = ""


class FleetViews:
    def __init__(self, api: Api, key: AccessKey, placer: Placer, sources: PageSources) -> None:
        self._api, self._placer, self._sources = api, placer, sources
        self._forgetting: asyncio.TimerHandle | None = None
        self._additions: set[asyncio.Task[None]] = set()
        self.survey = Survey(api, key, lambda: self._summaries.latest.values())
        self._summaries: Summaries = Summaries(placer, sources.tolerated, self.survey.readings)
        self._pending = PendingSummaries(placer, sources.unbound)
        self._forget()

    async def keep_summaries(self) -> NoReturn:
        """A first view then has to sum up only what has changed lately."""
        while True:
            try:
                await result_in_slices(self._summaries.read())
                await result_in_slices(self._pending.read())
            except Exception:
                # It reads tenants' objects, and a fault with one must not stop placement.
                log.exception("summing up the fleet for the page failed")
            await asyncio.sleep(_SUMMARY_SECONDS)

    async def build(self, query: Query, effort: Effort, *, is_connected: bool) -> FleetView:
        if self._forgetting:
            self._forgetting.cancel()
        self._forgetting = asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._forget)
        placer, bounds = self._placer, self._bounds_of(query.namespace)
        view_of = functools.cache(functools.partial(node_view_now, placer, self._sources.tolerated))
        fleet = await effort.work_on(self._summaries.read())
        selection = await effort.work_on(select_nodes(fleet, query, view_of, bounds))
        pending, listed = await effort.work_on(self._lists(query, selection))
        pods = [each.pod for each in pending.items]
        if is_connected:
            await self._adviser.read(pods, effort)
        rows = await effort.work_on(self._adviser.rows(pods, is_for_a_tenant=query.hides_others))
        view = FleetView(selection, rows, pending.count, pending.page, pending.pages, listed)
        agents = {node.name: node.agent for node in selection.nodes if node.agent and is_connected}
        due = self.survey.older_than(_READING_SECONDS, agents)
        shower = NodeShower(placer, query, bounds)

        async def add_use() -> None:
            chosen = selection
            if due:
                effort.count_calls(len(due))
                await self.survey.read(due)
                # The counts must come from the same readings as the pods beneath them.
                measured = await effort.work_on(self._summaries.read())
                chosen = await effort.work_on(select_nodes(measured, query, view_of, bounds))
            await effort.work_on(self._show(view, chosen, shower))
            view.awaits_agents = False

        if query.is_hurried and not due.keys() <= self.survey.readings.keys():
            await effort.work_on(self._show(view, selection, shower))
            view.awaits_agents = True
            self._additions.add(task := asyncio.create_task(add_use()))
            task.add_done_callback(self._additions.discard)
        else:
            await add_use()
        return view

    def standings(self) -> Generator[None, None, Standings]:
        pending = yield from self._pending.read()
        return standings_of(self._placer, ((p.pod.metadata.namespace, p.demand) for p in pending))

    def _forget(self) -> None:
        self._adviser = Adviser(self._api, self._placer, self._sources.ranges_in)

    def _bounds_of(self, namespace: str) -> Bounds:
        if not namespace:
            return NO_BOUNDS
        allowance = self._placer.ledger.teams.allowance(plain_account(namespace))
        return Bounds(allowance, self._sources.ranges_in(namespace))

    def _lists(
        self, query: Query, selection: Selection
    ) -> Generator[None, None, tuple[Listing[PendingSummary], dict[str, Listing[Any]]]]:
        placer = self._placer
        pending = yield from self._pending.read()
        chosen = select_pending(pending, query, placer)
        yield
        with_pending = {each.pod.metadata.namespace for each in pending}
        rows: dict[str, Sequence[Any]] = {"teams": lists.teams(placer, pending, query)}
        yield
        rows["gangs"] = lists.gangs(placer, query)
        rows["reservations"] = lists.reservations(placer, query)
        rows["resizes"] = lists.resizes(placer, query)
        rows["requestedNodes"] = lists.requested_nodes(self._sources.scale_plan(), query)
        with_quotas = *placer.ledger.teams.limits, *placer.ledger.teams.tree.entitlements
        every = {*selection.namespaces, *with_pending, *with_quotas}
        selection.namespaces = (
            [query.namespace] if query.hides_others else sorted(every, key=natural)
        )
        listed = {name: Listing.of(own, query.page_of(name)) for name, own in rows.items()}
        shown = Listing.of(chosen, query.page_of("pending"), query.pending_a_page)
        # It counts pods, although a gang has one row.
        gangs = filter(None, (placer.gangs.waiting_gang_of(row.pod.metadata.uid) for row in chosen))
        shown.count += sum(len(gang.pending) - 1 for gang in gangs)
        return shown, listed

    def _show(
        self, view: FleetView, selection: Selection, shower: NodeShower
    ) -> Generator[None, None, None]:
        shown: list[NodeView] = []
        for node in selection.nodes:
            if summary := self._summaries.latest.get(node.name):
                selftest = self._sources.selftests.get(node.name, LastTest())
                shown.append(shower.show(node, summary, selftest))
            yield
        namespaces = view.fleet.namespaces
        view.fleet = msgspec.structs.replace(selection, nodes=shown, namespaces=namespaces)
        view.coverage = self.survey.coverage(shower.query.namespace)
