"""The nodes that one view shows, and the totals of all that match."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from extender.page.views.query import Query, natural
from extender.page.views.summaries import CLOSED, CONCERNS, GpuSummary, NodeSummary, Totals
from gpuslice.allocations.overview import GpuView, NodeView
from gpuslice.explain.quotas import NO_BOUNDS, Bounds

# What a person can take in, and a browser draw at once.
_GPUS_A_PAGE = 192
_NODES_A_PAGE = 48
_NODES_A_STEP = 32

# None if the node has gone meanwhile.
ViewOf = Callable[[str], NodeView | None]


class Selection(msgspec.Struct, rename="camel"):
    totals: Totals
    nodes: list[NodeView]
    page: int
    pages: int
    namespaces: list[str]
    models: list[str]


class _Match(NamedTuple):
    """A node, with the GPUs and holders that a view leaves of it."""

    node: NodeSummary
    gpus: Sequence[GpuSummary]

    @property
    def is_whole(self) -> bool:
        return self.gpus is self.node.gpus

    def totals(self) -> Totals:
        return self.node.totals if self.is_whole else Totals.of_node(self.gpus)

    def most_free(self) -> int:
        return self.node.most_free if self.is_whole else max(gpu.fits for gpu in self.gpus)

    def fullness(self) -> float:
        capacity = sum(gpu.gpu.memory_mib for gpu in self.gpus)
        return sum(gpu.allocated for gpu in self.gpus) / max(capacity, 1)

    def texts(self) -> list[str]:
        holders = (holder.text for gpu in self.gpus for holder in gpu.holders)
        return [self.node.name, *(gpu.text for gpu in self.gpus), *holders]


_ORDERS: dict[str, Callable[[_Match], float]] = {
    "free": _Match.most_free,
    "allocated": _Match.fullness,
}


def select_nodes(
    fleet: Sequence[NodeSummary], query: Query, view_of: ViewOf, bounds: Bounds = NO_BOUNDS
) -> Generator[None, None, Selection]:
    """Keeps a namespace's view to the GPUs on which it has a pod, and its totals to those pods.

    Its next pod may go to any GPU, so the largest request that fits is sought on the others too.
    """
    found, counted = list[_Match](), list[Totals]()
    ranked = list[tuple[tuple[float, int, bool, str], _Match]]()
    for number, node in enumerate(fleet):
        if not number % _NODES_A_STEP:
            yield
        if not (match := _found_on(node, query)):
            continue
        found.append(match)
        if query.namespace and not (match := _narrowed(match, lambda gpu: bool(gpu.holders))):
            continue
        counted.append(match.totals())
        if match := _in_need_of_attention(match, query.show):
            ranked.append((_rank(match, query), match))
    totals = Totals.sum_of(counted)
    yield
    totals.largest_fit = yield from _largest(found, "shares", view_of, bounds)
    totals.largest_fit_by_claim = yield from _largest(found, "dra", view_of, bounds)
    # No two ranks are equal, as each ends with the node's name.
    pages = _in_pages([match for _, match in sorted(ranked)])
    page, views = min(max(query.page, 1), len(pages)), []
    for node, gpus in pages[page - 1]:
        yield
        if view := view_of(node.name):
            ids = {gpu.gpu.id for gpu in gpus}
            kept = (gpu for gpu in view.laid_out().gpus if gpu.id in ids)
            views.append(replace(view, gpus=tuple(kept)))
    namespaces = set[str]().union(*(node.namespaces for node in fleet))
    models = set[str]().union(*(node.models for node in fleet))
    choices = (sorted(each, key=natural) for each in (namespaces, models))
    return Selection(totals, views, page, len(pages), *choices)


def _found_on(node: NodeSummary, query: Query) -> _Match | None:
    """Applies the model and the search, and leaves only the namespace's holders."""
    if query.words_missing_from(node.text):
        return None
    words = query.words_missing_from(node.name)
    if not (words or query.namespace) and (not query.model or node.models == {query.model}):
        return _Match(node, node.gpus)
    gpus = []
    for gpu in node.gpus:
        left = [word for word in words if word not in gpu.text]
        # Only among the namespace's own, or a tenant could spell out the others' names.
        holders = [holder for holder in gpu.holders if query.namespace in ("", holder.namespace)]
        for word in left:
            holders = [holder for holder in holders if word in holder.text]
        if query.model in ("", gpu.gpu.model) and (holders or not left):
            gpus.append(replace(gpu, holders=holders))
    return _Match(node, gpus) if gpus else None


def _narrowed(match: _Match, keeps: Callable[[GpuSummary], bool]) -> _Match | None:
    gpus = list(filter(keeps, match.gpus))
    return _Match(match.node, gpus) if gpus else None


def _in_need_of_attention(match: _Match, show: str) -> _Match | None:
    if show == CLOSED:
        return _narrowed(match, lambda gpu: gpu.is_closed)
    if show in CONCERNS:
        return _narrowed(
            match, lambda gpu: any(own[0] == show for h in gpu.holders for own in h.concerns)
        )
    return match


def _rank(match: _Match, query: Query) -> tuple[float, int, bool, str]:
    order = _ORDERS.get(query.node_order)
    return (
        -order(match) if order else 0,
        query.inexactness(*match.texts()) if query.text else 0,
        # A node that cannot be read is not left on a late page.
        bool(match.gpus),
        natural(match.node.name),
    )


def _largest(
    found: Sequence[_Match], mode: str, view_of: ViewOf, bounds: Bounds
) -> Generator[None, None, int]:
    """Begins with the emptiest nodes, so that few need a full view."""
    matches = [match for match in found if match.node.mode == mode]
    matches.sort(key=lambda match: -match.node.most_free)
    ceiling, best = _ceiling(matches, bounds) if mode == "shares" else None, 0
    for match in matches:
        if best >= match.node.most_free or best == ceiling:
            break
        if best < match.most_free() and (view := view_of(match.node.name)):
            ids = {gpu.gpu.id for gpu in match.gpus}
            sizes = (bounds.largest_on(view, gpu)[0] for gpu in view.gpus if gpu.id in ids)
            best = max(best, max(sizes, default=0))
        yield
    return best


def _ceiling(matches: Sequence[_Match], bounds: Bounds) -> int | None:
    """Returns what the bounds would allow if every GPU were empty."""
    if not (bounds.allowance.limits or bounds.ranges):
        return None
    kinds = {(own.gpu.model, own.gpu.memory_mib): own.gpu for m in matches for own in m.gpus}
    sound = (replace(gpu, healthy=True, cordoned=False, outside_mib=0) for gpu in kinds.values())
    empty = (GpuView(**asdict(gpu)) for gpu in sound)
    return max((bounds.largest_on(NodeView(""), gpu)[0] for gpu in empty), default=0)


def _in_pages(shown: Sequence[_Match]) -> list[list[_Match]]:
    pages, on_page = [list[_Match]()], 0
    for match in shown:
        if len(pages[-1]) == _NODES_A_PAGE or on_page >= _GPUS_A_PAGE:
            pages.append([])
            on_page = 0
        pages[-1].append(match)
        on_page += len(match.gpus)
    return pages
