"""The part of the fleet that one view of the web page shows, and the totals of all of it."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from gpuslice.model.overview import GpuView, NodeView

# What a person can take in, and a browser draw at once.
_GPUS_A_PAGE = 192
_NODES_A_PAGE = 48


class Totals(msgspec.Struct, rename="camel"):
    nodes: int = 0
    cards: int = 0
    closed: int = 0
    capacity: int = 0
    booked: int = 0
    largest_fit: int = 0


class Selection(msgspec.Struct, rename="camel"):
    totals: Totals
    nodes: list[NodeView]
    page: int
    pages: int
    namespaces: list[str]
    models: list[str]


def select(
    fleet: Sequence[NodeView], namespace: str, model: str, name: str, page: int
) -> Selection:
    """With a namespace: the GPUs on which it has a pod, and only its allocations in the total."""

    def is_shown(gpu: GpuView) -> bool:
        is_used = not namespace or any(each.namespace == namespace for each in gpu.tenants)
        return is_used and model in ("", gpu.model)

    fleet = [node.laid_out() for node in fleet]
    totals, on_page = Totals(), 0
    pages: list[list[tuple[NodeView, list[GpuView]]]] = [[]]
    for node in fleet:
        gpus = list(filter(is_shown, node.cards))
        if not gpus or name.strip().lower() not in node.name:
            continue
        if len(pages[-1]) == _NODES_A_PAGE or on_page >= _GPUS_A_PAGE:
            pages.append([])
            on_page = 0
        pages[-1].append((node, gpus))
        on_page += len(gpus)
        _add(totals, node, gpus, namespace)
    page = min(max(page, 1), len(pages))
    every_gpu = [gpu for node in fleet for gpu in node.cards]
    return Selection(
        totals,
        [replace(node, cards=tuple(gpus)) for node, gpus in pages[page - 1]],
        page,
        len(pages),
        sorted({each.namespace for gpu in every_gpu for each in gpu.tenants}),
        sorted({gpu.model for gpu in every_gpu}),
    )


def _add(totals: Totals, node: NodeView, gpus: Sequence[GpuView], namespace: str) -> None:
    totals.nodes += 1
    totals.cards += len(gpus)
    for gpu in gpus:
        totals.capacity += gpu.memory_mib
        totals.booked += sum(t.memory_mib for t in gpu.tenants if namespace in ("", t.namespace))
        if node.state_of(gpu):
            totals.closed += 1
        elif node.mode == "shares" and gpu.memory_mib > totals.largest_fit:
            totals.largest_fit = max(totals.largest_fit, node.largest_on(gpu)[0])
