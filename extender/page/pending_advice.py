"""What gpuslice why would say of each pending pod that the page lists."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import msgspec

from extender.page.view_cache import Effort
from extender.page.views.selection import ViewOf
from extender.page.views.summaries import NodeSummary
from gpuslice.allocations.overview import NodeView
from gpuslice.explain.answer import Answer
from gpuslice.explain.explanation import Explanation, Inquiry, nearest_explanation
from gpuslice.explain.gangs import GangStatus, lack_of_a_domain, lack_of_members
from gpuslice.explain.trial import Trial
from gpuslice.explain.wanted import Wanted, wanted_or_cause
from gpuslice.gpus.request import Request
from gpuslice.gpus.sizing import GpuKind
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects.node_rules import NodeConstraints
from gpuslice.objects.pod import Pod
from gpuslice.objects.pod_details import PodDetails
from gpuslice.objects.resources import requests_of
from gpuslice.requests import reasons
from gpuslice.requests.gangs import gang_of
from gpuslice.runtime.program import for_each
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.gangs import Gang
from gpuslice.scheduling.transaction import Snapshot
from gpuslice.scheduling.workloads import workload_of
from gpuslice.teams.accounts import account_of

# A small fleet is weighed whole. Of a larger one, the emptiest nodes that the pod could go to.
_SMALL_FLEET = 20
_MOST_NODES = 8
# And some that it could not, so that a selector or a taint is named as the cause.
_OTHER_NODES = 2
_AT_ONCE = 16
_READING_SECONDS = 2
# A pod's claims can change while the pod does not.
_CLAIM_SECONDS = 10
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


class _Details(NamedTuple):
    version: str
    read_at: float
    pod: PodDetails
    wanted: Wanted


class PodReader:
    """The watch decodes too little of a pod, so each that is shown is read once a version."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self.by_uid: dict[str, _Details] = {}

    async def read(self, pods: Iterable[Pod], effort: Effort) -> None:
        self.by_uid = dict(list(self.by_uid.items())[-_MOST_KEPT:])
        due = list(filter(self._is_due, pods))
        effort.count_calls(sum(1 + len(pod.claims) for pod in due))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_READING_SECONDS):
                await for_each(due, self._read, _AT_ONCE)

    def _is_due(self, pod: Pod) -> bool:
        known = self.by_uid.get(pod.metadata.uid)
        if not known or known.version != pod.metadata.resource_version:
            return True
        return not pod.has_slot and time.monotonic() > known.read_at + _CLAIM_SECONDS

    async def _read(self, seen: Pod) -> None:
        about = seen.metadata
        try:
            pod = await self._api.get(paths.pod(about.namespace, about.name), PodDetails)
        except ApiError:
            return
        wanted = await wanted_or_cause(self._api, pod)
        self.by_uid[about.uid] = _Details(about.resource_version, time.monotonic(), pod, wanted)


class Adviser:
    """For one view."""

    def __init__(
        self, placer: Placer, fleet: Sequence[NodeSummary], view_of: ViewOf, reader: PodReader
    ) -> None:
        self._placer, self._fleet, self._view_of, self._reader = placer, fleet, view_of, reader
        self._explained: dict[str, Explanation] = {}
        self._domains: dict[Gang, Explanation | None] = {}

    def rows(self, pods: Sequence[Pod]) -> Generator[None, None, list[PendingRow]]:
        rows = []
        if pods:
            self._fleet = sorted(
                self._fleet, key=lambda n: (-n.most_free, n.allocated - n.capacity)
            )
        for seen in pods:
            about = seen.metadata
            row = PendingRow(about.namespace, about.name, about.creation_timestamp, "", "", None)
            if details := self._reader.by_uid.get(about.uid):
                pod = details.pod
                row.reason = pod.refusal or pod.condition("PodScheduled").message
                row.scheduler = pod.schedulers_words
                row.why = yield from self._answer(pod, details.wanted)
            rows.append(row)
        return rows

    def _answer(self, pod: PodDetails, wanted: Wanted) -> Generator[None, None, Answer]:
        answer, placer = Answer.about(pod, wanted), self._placer
        if kept := placer.ledger.assignment(pod.metadata.uid):
            answer.remarks.append(f"Room is reserved for it on {kept.node}")
            return answer
        if wanted.request and not wanted.missing:
            shape = repr((wanted, _rules_of(pod), _spelling_of(pod), bool(pod.refusal)))
            if shape not in self._explained:
                self._explained[shape] = yield from self._explain(pod, wanted)
            answer.take(self._explained[shape])
            if len(self._fleet) > _SMALL_FLEET:
                answer.remarks.append(
                    "Only the emptiest nodes were weighed; gpuslice why weighs all"
                )
        if gang := placer.gangs.waiting_gang_of(pod.metadata.uid):
            status = GangStatus.of(gang)
            answer.gang, answer.changes = status, []
            if gang.is_complete:
                text = f"its gang {status.name} does not fit as a whole"
                answer.blame(
                    Explanation.of("gang", text, "make room for all of its members at once")
                )
                if gang not in self._domains:
                    self._domains[gang] = lack_of_a_domain(self._cluster, workload_of(placer, gang))
                if cause := self._domains[gang]:
                    answer.blame(cause)
            elif gang.size:
                answer.blame(lack_of_members(status, pod.metadata))
            else:
                remedy = "edit the PodGroup" if gang.group else "create the PodGroup"
                answer.blame(Explanation.of("gang", gang.why_no_size, remedy))
        elif answer.fits_on and reasons.RESERVED in pod.refusal:
            answer.blame(Explanation.of("reservation", reasons.RESERVED))
        return answer

    def _explain(self, pod: PodDetails, wanted: Wanted) -> Generator[None, None, Explanation]:
        views = list[NodeView]()
        for name in [wanted.node] if wanted.node else self._likeliest(pod, wanted):
            views += filter(None, [self._view_of(name)])
            yield
        inquiries = []
        for request in wanted.requests:
            inquiries.append(Inquiry(pod, request, wanted.mode, views))
            yield
        return nearest_explanation(inquiries, Trial(self._cluster, pod, wanted))

    @functools.cached_property
    def _cluster(self) -> Snapshot:
        return Snapshot(self._placer)

    def _likeliest(self, pod: PodDetails, wanted: Wanted) -> list[str]:
        fleet, facts, constraints = self._fleet, self._placer.facts, NodeConstraints.of(pod)
        if len(fleet) <= _SMALL_FLEET:
            return sorted(each.name for each in fleet)
        models = _models_for(wanted.requests, self._placer.ledger.kinds)

        def suited(*, of_any_model: bool = False) -> Iterator[str]:
            of_mode = (each for each in fleet if each.mode == wanted.mode)
            return (n.name for n in of_mode if of_any_model or not models.isdisjoint(n.models))

        admitting = (
            name
            for name in suited()
            if name in facts.limits
            and constraints.admit(name, facts.labels[name], facts.limits[name])
        )
        others = (islice(each, _OTHER_NODES) for each in (suited(), suited(of_any_model=True)))
        return sorted(set(islice(admitting, _MOST_NODES)).union(*others))


def _models_for(requests: Iterable[Request], kinds: Iterable[GpuKind]) -> set[str]:
    selectors = [each.selector for request in requests for each in request.containers]
    return {kind.model for kind in kinds if any(map(kind.suits, selectors))}


def _rules_of(pod: PodDetails) -> object:
    spec = pod.spec
    where = NodeConstraints.of(pod).key, spec.affinity, spec.topology_spread_constraints
    needs = requests_of(pod), pod.host_ports, pod.volume_claims
    return where, needs, pod.metadata.labels, gang_of(pod.metadata), spec.priority, account_of(pod)


def _spelling_of(pod: PodDetails) -> object:
    """Advice names a limit or an annotation, whichever the pod has."""
    return sorted(pod.metadata.annotations), [each.resources for each in pod.all_containers]
