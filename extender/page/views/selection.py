"""The nodes that one view shows, and the totals of all that match."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from extender.page.views.query import Query, natural
from extender.page.views.summaries import Holder, NodeSummary
from gpuslice.allocations.overview import GpuView, NodeView
from gpuslice.explain.bounds import NO_BOUNDS, Bounds
from gpuslice.gpus.inventory import Gpu

# What a person can take in, and a browser draw at once.
_GPUS_A_PAGE = 192
_NODES_A_PAGE = 48

# None if the node has gone meanwhile.
ViewOf = Callable[[str], NodeView | None]


class Totals(msgspec.Struct, rename="camel"):
    nodes: int = 0
    cards: int = 0
    closed: int = 0
    capacity: int = 0
    booked: int = 0
    largest_fit: int = 0
    largest_fit_by_claim: int = 0


class Selection(msgspec.Struct, rename="camel"):
    totals: Totals
    nodes: list[NodeView]
    page: int
    pages: int
    namespaces: list[str]
    models: list[str]


class _Match(NamedTuple):
    node: NodeSummary
    gpus: Sequence[Gpu]


_ORDERS: dict[str, Callable[[_Match], float]] = {
    "free": lambda each: -each.node.most_free,
    "allocated": lambda each: -each.node.allocated / max(each.node.capacity, 1),
}


def select_nodes(
    fleet: Sequence[NodeSummary], query: Query, view_of: ViewOf, bounds: Bounds = NO_BOUNDS
) -> Generator[None, None, Selection]:
    """With a namespace: the GPUs on which it has a pod, and only its allocations in the total.

    Its next pod may go to any GPU, so the largest request that fits is sought on the others too.
    """
    totals, found, shown = Totals(), list[_Match](), list[_Match]()
    for number, node in enumerate(fleet):
        if (gpus := _found_on(node, query)) is not None:
            found.append(match := _Match(node, gpus))
            if own := _counted(match, query, totals):
                shown.append(own)
        if not number % 64:
            yield
    totals.largest_fit = yield from _largest(found, "shares", view_of, bounds)
    totals.largest_fit_by_claim = yield from _largest(found, "dra", view_of, bounds)
    # A node that cannot be read is not left on a late page.
    shown.sort(key=lambda each: (bool(each.gpus), natural(each.node.name)))
    yield
    if order := _ORDERS.get(query.node_order):
        shown.sort(key=order)
    pages = _in_pages(shown)
    page, views = min(max(query.page, 1), len(pages)), []
    for node, gpus in pages[page - 1]:
        if view := view_of(node.name):
            ids = {gpu.id for gpu in gpus}
            kept = (gpu for gpu in view.laid_out().cards if gpu.id in ids)
            views.append(replace(view, cards=tuple(kept)))
        yield
    namespaces = set[str]().union(*(node.namespaces for node in fleet))
    models = set[str]().union(*(node.models for node in fleet))
    choices = (sorted(each, key=natural) for each in (namespaces, models))
    return Selection(totals, views, page, len(pages), *choices)


def _found_on(node: NodeSummary, query: Query) -> Sequence[Gpu] | None:
    """By the model and the search. None if the node does not match."""
    gpus, text = node.gpus, query.text
    if query.model and node.models != {query.model}:
        gpus = [gpu for gpu in gpus if gpu.model == query.model]
    if text in node.name:
        return gpus if gpus or not query.model else None
    if text not in node.text:
        return None
    # Only among the namespace's own, or a tenant could spell out the others' names.
    return [
        gpu for gpu in gpus if text in gpu.model.lower() or _shown_holders(node, gpu, query)
    ] or None


def _counted(match: _Match, query: Query, totals: Totals) -> _Match | None:
    """Adds what the view shows of it to the totals, and gives that part."""
    node, gpus = match
    if query.namespace and query.namespace not in node.namespaces:
        return None
    if not query.namespace and gpus is node.gpus:
        capacity, allocated, closed = node.capacity, node.allocated, node.closed_gpus
    else:
        holders = [(gpu, _shown_holders(node, gpu, query)) for gpu in gpus]
        if not (gpus := [gpu for gpu, own in holders if own or not query.namespace]):
            return None
        capacity = sum(gpu.memory_mib for gpu in gpus)
        allocated = sum(mib for _, own in holders for _, _, mib in own)
        closed = sum(node.is_closed or not gpu.is_open for gpu in gpus)
    totals.nodes += 1
    totals.cards += len(gpus)
    totals.capacity += capacity
    totals.booked += allocated
    totals.closed += closed
    return _Match(node, gpus)


def _shown_holders(node: NodeSummary, gpu: Gpu, query: Query) -> list[Holder]:
    namespace, text = query.namespace, "" if query.finds(node.name, gpu.model) else query.text
    holders = node.holders.get(gpu.id, ())
    return [each for each in holders if namespace in ("", each[0]) and text in each[1]]


def _largest(
    found: Sequence[_Match], mode: str, view_of: ViewOf, bounds: Bounds
) -> Generator[None, None, int]:
    """The emptiest nodes come first, so that few need a full view."""
    matches = sorted((each for each in found if each.node.mode == mode), key=_ORDERS["free"])
    ceiling, best = _ceiling(matches, bounds) if mode == "shares" else None, 0
    for node, gpus in matches:
        if best >= node.most_free or best == ceiling:
            break
        if view := view_of(node.name):
            ids = {gpu.id for gpu in gpus}
            sizes = (bounds.largest_on(view, gpu)[0] for gpu in view.cards if gpu.id in ids)
            best = max(best, max(sizes, default=0))
        yield
    return best


def _ceiling(matches: Sequence[_Match], bounds: Bounds) -> int | None:
    """What the bounds would allow if every GPU were empty."""
    if not (bounds.allowance.limits or bounds.ranges):
        return None
    kinds = {(gpu.model, gpu.memory_mib): gpu for each in matches for gpu in each.node.gpus}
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
