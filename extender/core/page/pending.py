"""The pending pods that ask for a GPU, from the extender's own watch."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from extender.core.page.query import Query, natural
from extender.core.placer import Placer
from gpuslice.model.pod import Pod
from gpuslice.model.request import Request, RequestError
from gpuslice.model.sizing import GpuKind
from gpuslice.model.teams import Demand


class PendingSummary(NamedTuple):
    pod: Pod
    # None for a pod on a claim, and for one whose request is unclear.
    request: Request | None
    demand: Demand
    # All that a search can find it by.
    text: str
    natural_name: str


_ORDERS: dict[str, Callable[[PendingSummary], Any]] = {
    "name": lambda each: each.natural_name,
    "priority": lambda each: -each.pod.spec.priority,
    "largest": lambda each: (-each.demand.memory_gpus, -each.demand.memory_mib),
}


class PendingSummaries:
    def __init__(self, placer: Placer, unbound: Mapping[str, Pod]) -> None:
        self._placer, self._unbound = placer, unbound
        self._known: dict[str, PendingSummary] = {}

    def read(self) -> Generator[None, None, list[PendingSummary]]:
        known = {}
        for uid, pod in list(self._unbound.items()):
            if (before := self._known.get(uid)) and before.pod is pod:
                known[uid] = before
            elif pod.has_slot or pod.spec.resource_claims:
                known[uid] = self._summary(pod)
                yield
        self._known = known
        return list(known.values())

    def _summary(self, pod: Pod) -> PendingSummary:
        about, request, demand = pod.metadata, None, Demand()
        queued = self._placer.waiting.get(about.uid)
        try:
            if queued and queued.pod.metadata.annotations == about.annotations:
                request = queued.request
            elif pod.has_slot:
                request = self._placer.request_of(pod)
        except RequestError:
            demand = Demand(unclear_pods=1)
        texts = [pod.full_name]
        if request:
            demand = Demand() if about.deletion_timestamp else Demand.of(pod, request)
            for each in request.containers:
                texts += each.selector.models + each.selector.model_parts
        return PendingSummary(pod, request, demand, "\n".join(texts), natural(pod.full_name))


def select_pending(
    pending: Iterable[PendingSummary], query: Query, kinds: Iterable[GpuKind]
) -> list[PendingSummary]:
    """With a model: those that could run on it. Unless asked otherwise, the oldest come first."""
    of_model = [each for each in kinds if each.model == query.model]
    found = [
        each
        for each in pending
        if query.namespace in ("", each.pod.metadata.namespace)
        and query.text in each.text
        and (not query.model or not each.request or _could_use(each.request, of_model))
    ]
    found.sort(key=lambda each: (each.pod.metadata.creation_timestamp or "", each.natural_name))
    if order := _ORDERS.get(query.pod_order):
        found.sort(key=order)
    return found[::-1] if query.pod_order == "newest" else found


def _could_use(request: Request, kinds: Sequence[GpuKind]) -> bool:
    return any(kind.suits(each.selector) for kind in kinds for each in request.containers)
