"""What gpuslice why would say of each pending pod that the page lists."""

import asyncio
import contextlib
import copy
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from extender.page.view_cache import Effort
from gpuslice.allocations.disruption import Budgets
from gpuslice.allocations.overview import NodeView
from gpuslice.explain.answer import Answer
from gpuslice.explain.explanation import Steps
from gpuslice.explain.forecast import Forecast, Subject, without_holds
from gpuslice.explain.gangs import GangStatus, UnknownSize
from gpuslice.explain.inquiry import Fleet, Likenesses
from gpuslice.explain.pending import PendingGang, judge
from gpuslice.explain.quotas import Admission, CountedQuota, NamespaceQuotas
from gpuslice.explain.rollout import old_pods_of
from gpuslice.explain.trial import priority_as_newcomer
from gpuslice.explain.wanted import Wanted, wanted_or_cause
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.kube.watch import FROM_CACHE, list_all
from gpuslice.objects import names
from gpuslice.objects.node_rules import NodeConstraints
from gpuslice.objects.pod import Pod
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.resources import requests_of
from gpuslice.requests.limit_ranges import LimitRange, Ranges
from gpuslice.runtime.program import for_each
from gpuslice.scheduling.overview import node_view_now
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.gangs import Gang
from gpuslice.scheduling.transaction import Transaction
from gpuslice.teams.accounts import account_of

_AT_ONCE = 16
_READING_SECONDS = 2
# A pod's claims, its older siblings and its LimitRanges can change while the pod does not.
_KEPT_SECONDS = 10
_MOST_KEPT = 1000


class PendingRow(msgspec.Struct):
    namespace: str
    name: str
    since: str | None
    # The scheduler's own words.
    reason: str
    # The same, or why it has said nothing.
    scheduler: str
    # None if the pod could not be read.
    why: Answer | None
    # For a gang, whose name the row has, how many of its members are pending.
    members: int = 0


class _Details(NamedTuple):
    version: str
    pod: PodDetails
    wanted: Wanted


class _Beside(NamedTuple):
    """What a controller's pods have in common, and the watch does not show."""

    read_at: float
    old_pods: Mapping[str, list[PodDetails]]
    limit_ranges: Sequence[LimitRange]
    quotas: Sequence[CountedQuota]


class Adviser:
    """Keeps what it has read and worked out until nobody has looked for a while."""

    def __init__(self, api: Api, placer: Placer, ranges_in: Callable[[str], Ranges]) -> None:
        self._api, self._placer, self._ranges_in = api, placer, ranges_in
        # By the uid of a pod, and by its namespace and the uid of its controller.
        self._details: dict[str, _Details] = {}
        self._beside: dict[tuple[str, str], _Beside] = {}
        # By node, its view and all that the view was made from.
        self._views: dict[str, tuple[NodeView, object, object]] = {}
        self._likenesses = Likenesses()

    async def read(self, pods: Sequence[Pod], effort: Effort) -> None:
        """The watch decodes too little of a pod, so each that is shown is read once a version."""
        oldest = time.monotonic() - _KEPT_SECONDS
        self._details = dict(list(self._details.items())[-_MOST_KEPT:])
        self._beside = dict(list(self._beside.items())[-_MOST_KEPT:])
        by_owner = {_owner_of(pod): pod for pod in pods}
        old = {key for key in by_owner if key not in self._beside or self._beside[key][0] < oldest}
        due = [pod for pod in pods if self._is_new(pod) or (_owner_of(pod) in old and pod.claims)]
        effort.count_calls(sum(1 + len(pod.claims) for pod in due) + 2 * len(old))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_READING_SECONDS):
                await for_each(due, self._read_pod, _AT_ONCE)
                await for_each([by_owner[key] for key in old], self._read_beside, _AT_ONCE)

    def rows(self, pods: Sequence[Pod], *, is_for_a_tenant: bool) -> Steps[list[PendingRow]]:
        if not pods:
            return []
        fleet, cluster = (yield from self._fleet()), Transaction(self._placer, time.time())
        rows, answers = [], dict[str, Answer]()
        for seen in pods:
            about, gang = seen.metadata, self._placer.gangs.waiting_gang_of(seen.metadata.uid)
            row = PendingRow(about.namespace, about.name, about.creation_timestamp, "", "", None)
            if gang:
                row.name, row.members = gang.name.name, len(gang.pending)
            if details := self._details.get(about.uid):
                pod, wanted = details.pod, details.wanted
                if not gang:
                    row.reason = pod.refusal or pod.condition("PodScheduled").message
                    row.scheduler = pod.schedulers_words
                is_apart = gang or about.uid in cluster.unbound
                shape = about.uid if is_apart else repr((wanted, _rules_of(pod), _spelling_of(pod)))
                if shape not in answers:
                    subject = Subject(pod, wanted)
                    answer = answers[shape] = Answer.about(pod, wanted)
                    yield from self._judge(subject, gang, cluster, fleet, answer, is_for_a_tenant)
                row.why = copy.copy(answers[shape])
                row.why.node_request = Answer.about(pod, wanted).node_request
            rows.append(row)
        return rows

    def _is_new(self, pod: Pod) -> bool:
        known = self._details.get(pod.metadata.uid)
        return not known or known.version != pod.metadata.resource_version

    async def _read_pod(self, seen: Pod) -> None:
        about = seen.metadata
        with contextlib.suppress(ApiError):
            pod = await self._api.get(paths.pod(about.namespace, about.name), PodDetails)
            wanted = await wanted_or_cause(self._api, pod)
            self._details[about.uid] = _Details(about.resource_version, pod, wanted)

    async def _read_beside(self, pod: Pod) -> None:
        api, namespace, quotas = self._api, pod.metadata.namespace, list[CountedQuota]()
        with contextlib.suppress(ApiError):
            path = paths.namespaced(namespace, "limitranges")
            ranges = await list_all(api, path, LimitRange, FROM_CACHE)
            if pod.uses_claims:
                path = paths.namespaced(namespace, "resourcequotas")
                quotas = await list_all(api, path, CountedQuota, FROM_CACHE)
            old_pods = await old_pods_of(api, pod)
            self._beside[_owner_of(pod)] = _Beside(time.monotonic(), old_pods, ranges, quotas)

    def _fleet(self) -> Steps[Fleet]:
        """The ledger gives a node a new state at each change, so only those get a new view."""
        ledger, views = self._placer.ledger, {}
        for name, state in list(ledger.states().items()):
            inventory, known = ledger.inventories.get(name), self._views.get(name)
            if known and known[1] is state and known[2] is inventory:
                views[name] = known
            elif view := node_view_now(self._placer, (), name):
                views[name] = view, state, inventory
                self._likenesses.of(view)
                yield
        self._views = views
        return Fleet((view for view, _, _ in views.values()), self._likenesses)

    def _judge(
        self,
        subject: Subject,
        gang: Gang | None,
        cluster: Transaction,
        fleet: Fleet,
        answer: Answer,
        is_for_a_tenant: bool,
    ) -> Steps[None]:
        placer, about = self._placer, subject.pod.metadata
        pending = _pending(gang) if gang else None
        answer.gang = pending.status if pending else None
        if not subject.needs_room:
            return
        uids = cluster.unbound & (gang.pending.keys() if gang else {about.uid})
        nodes = sorted({room.node for room in map(cluster.ledger.assignment, uids) if room})
        held = list(filter(None, (node_view_now(placer, (), node) for node in nodes)))
        budgets = list(placer.evictions.budgets.values())
        cluster = cluster.fork() if uids or (budgets and is_for_a_tenant) else cluster
        if uids:
            own = pending.pending if pending else {about.name}
            fleet = fleet.with_views(without_holds(view, about.namespace, own) for view in held)
            answer.remarks.append(f"Room is reserved for it on {', '.join(nodes[:3])}")
        for uid in uids:
            cluster.release(uid)
        if budgets and is_for_a_tenant:
            budgets = [budget for budget in budgets if budget.metadata.namespace == about.namespace]
            cluster.budgets = Budgets(budgets)
        beside = self._beside.get(_owner_of(subject.pod)) or _Beside(0, {}, (), ())
        admission = Admission.of(self._ranges_in(about.namespace), beside.limit_ranges)
        forecast = Forecast(
            placer, cluster, fleet, NamespaceQuotas(beside.quotas), admission, budgets
        )
        forecast.left_to_outsiders = cluster.ledger.teams.left_to_outsiders()
        yield from judge(subject, pending, beside.old_pods, forecast, held, answer)


def _owner_of(pod: Pod) -> tuple[str, str]:
    controller = pod.metadata.controller
    alone = pod.metadata.uid if pod.uses_claims else ""
    return pod.metadata.namespace, controller.uid if controller else alone


def _pending(gang: Gang) -> PendingGang:
    found = PendingGang(GangStatus.of(gang), {m.pod.metadata.name for m in gang.pending.values()})
    if gang.size is None:
        remedy = "edit the PodGroup" if gang.group else "create the PodGroup"
        found.unknown = UnknownSize(gang.why_no_size, remedy)
    return found


def _rules_of(pod: PodDetails) -> object:
    spec = pod.spec
    where = NodeConstraints.of(pod).key, spec.affinity, spec.topology_spread_constraints
    needs = requests_of(pod), pod.host_ports, pod.volume_claims
    rank = spec.priority, spec.preemption_policy, priority_as_newcomer(pod), account_of(pod)
    return where, needs, pod.metadata.labels, _owner_of(pod), rank


def _spelling_of(pod: PodDetails) -> object:
    """Advice names a limit or an annotation, whichever the pod has."""
    return sorted(pod.metadata.annotations.keys() - {names.WOKEN}), [
        each.resources for each in pod.all_containers
    ]
