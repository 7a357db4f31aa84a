"""One view of the page, for a program that has the nodes' full views at hand."""

from collections.abc import Sequence

from extender.core.gangs.planning import Counted
from extender.core.page.query import Query
from extender.core.page.selection import Selection, select_nodes
from extender.core.page.summaries import NodeSummary
from gpuslice.model.overview import NodeView


def select(
    fleet: Sequence[NodeView], namespace: str, model: str, name: str, page: int
) -> Selection:
    views = {node.name: node for node in fleet if node.is_listed}
    query = Query(namespace, model, name.strip().lower(), page=page)
    work = Counted(select_nodes([*map(NodeSummary.of_view, views.values())], query, views.get))
    list(work)
    assert work.result
    return work.result
