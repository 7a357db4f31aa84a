"""The pending pods that ask for a GPU, from the extender's own watch."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from extender.page.views.query import Query, natural
from gpuslice.gpus.request import Request, RequestError
from gpuslice.gpus.sizing import GpuKind
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.requests.gangs import gang_of
from gpuslice.scheduling.placer import Placer
from gpuslice.teams.demand import Demand

_Asks = tuple[Request | None, Demand]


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
        # Reading a request is what takes the time. A backlog is mostly replicas, and a new version
        # of a pod seldom asks for something else.
        self._by_shape: dict[bytes, _Asks] = {}

    def read(self) -> Generator[None, None, list[PendingSummary]]:
        known = {}
        if len(self._by_shape) > 2 * len(self._unbound):
            self._by_shape = {}
        for uid, pod in list(self._unbound.items()):
            if (before := self._known.get(uid)) and before.pod is pod:
                known[uid] = before
            elif pod.has_slot or pod.uses_claims:
                if (shape := _shape_of(pod)) not in self._by_shape:
                    self._by_shape[shape] = self._asks_of(pod)
                known[uid] = _summary(pod, *self._by_shape[shape])
                yield
        self._known = known
        return list(known.values())

    def _asks_of(self, pod: Pod) -> _Asks:
        queued = self._placer.waiting.get(pod.metadata.uid)
        try:
            if queued and queued.pod.metadata.annotations == pod.metadata.annotations:
                request: Request | None = queued.request
            else:
                request = self._placer.request_of(pod) if pod.has_slot else None
        except RequestError:
            return None, Demand(unclear_pods=1)
        return request, Demand.of(pod, request) if request else Demand()


def _shape_of(pod: Pod) -> bytes:
    own = [(c.name, c.restart_policy, c.resources.limits) for c in pod.all_containers]
    annotations = pod.metadata.annotations | {names.WOKEN: "", names.NOMINATED: ""}
    return msgspec.json.encode((annotations, own, len(pod.spec.containers)))


def _summary(pod: Pod, request: Request | None, demand: Demand) -> PendingSummary:
    name, gang = pod.full_name, gang_of(pod.metadata)
    texts = [gang.name] if gang else []
    for each in request.containers if request else ():
        texts += each.selector.models + each.selector.model_parts
    demand = Demand() if pod.metadata.deletion_timestamp else demand
    return PendingSummary(pod, request, demand, "\n".join([name, *texts]), natural(name))


def select_pending(
    pending: Iterable[PendingSummary], query: Query, placer: Placer
) -> list[PendingSummary]:
    """A model selects the pods that could run on it. By default, the oldest come first.

    Of a gang that waits as a whole, the oldest member stands for all.
    """
    of_model = [each for each in placer.ledger.kinds if each.model == query.model]
    found = [
        each
        for each in pending
        if query.namespace in ("", each.pod.metadata.namespace)
        and query.finds(each.text)
        and (not query.model or could_use(each.request, of_model))
    ]
    found.sort(key=lambda each: (each.pod.metadata.creation_timestamp or "", each.natural_name))
    firsts: dict[object, PendingSummary] = {}
    for summary in found:
        uid = summary.pod.metadata.uid
        firsts.setdefault(placer.gangs.waiting_gang_of(uid) or uid, summary)
    found = list(firsts.values())
    if order := _ORDERS.get(query.pod_order):
        found.sort(key=order)
    if query.pod_order == "newest":
        found.reverse()
    return sorted(found, key=lambda each: query.inexactness(each.text)) if query.text else found


def could_use(request: Request | None, kinds: Sequence[GpuKind]) -> bool:
    """What a claim could use is not known."""
    return not request or any(k.suits(each.selector) for k in kinds for each in request.containers)
