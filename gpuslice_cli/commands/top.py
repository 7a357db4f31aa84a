"""gpuslice top"""

import asyncio
import itertools
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec
import typer
from rich.live import Live
from rich.text import Text

from gpuslice.allocations.overview import NodeView
from gpuslice.gpus.readings import ContainerReading
from gpuslice.kube.client import Api
from gpuslice.objects.words import counted, mib
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.options import parse_seconds
from gpuslice_cli import kubectl
from gpuslice_cli.fleet.source import Source, remark_on_use
from gpuslice_cli.tables import Cell, lines_of, percent, print_table, remark, short_id
from gpuslice_cli.terminal import console, printable

_HEADING = (
    "NAMESPACE",
    "POD",
    "CONTAINER",
    "NODE",
    "GPU",
    "MEMORY",
    "USED",
    "SHARE",
    "LIMIT",
    "LOAD",
    "CORES",
    "",
)
_BAR = 16
# The pods change less often than their use, and cost more to list.
_ROUNDS_A_LIST = 5


class _Row(NamedTuple):
    node: str
    gpu: str
    reading: ContainerReading

    @property
    def fullness(self) -> float:
        return (self.reading.used_mib or 0) / max(
            self.reading.share_mib or self.reading.limit_mib, 1
        )


@kubectl.command
async def top(
    api: Api,
    named: kubectl.Nodes = None,
    once: Annotated[bool, typer.Option("--once", help="Print and end, as in a pipe.")] = False,
    interval: Annotated[
        float,
        typer.Option(parser=parse_seconds, metavar="SECONDS", help="The time between updates."),
    ] = 2,
    namespace: kubectl.Namespace = "",
    all_namespaces: kubectl.AllNamespaces = False,
    output: kubectl.Output = kubectl.Format.TEXT,
) -> None:
    """Watch each container's use against its share, the fullest first.

    A container is throttled when it uses all of its allocated compute and cannot get more. That is
    inferred from the measured load. The use comes from the agents, for at most 200 nodes at a time,
    so in a larger cluster name some nodes or a namespace.
    """
    view = _View(Source(api, "" if all_namespaces else namespace), named or [])
    await view.list_nodes()
    await view.read()
    if view.note and not view.rows:
        raise Failure(view.note)
    if output is kubectl.Format.JSON:
        items = [
            {"node": node, "gpu": gpu} | msgspec.to_builtins(each) for node, gpu, each in view.rows
        ]
        kubectl.print_json({"items": items})
    elif once or not console().is_terminal:
        if view.rows:
            print_table(view.table(), _HEADING[6:11])
        remark(view.note or ("" if view.rows else "No pod uses a GPU."))
    else:
        await _keep_showing(view, interval)


class _View:
    def __init__(self, source: Source, named: Sequence[str]) -> None:
        self._source, self._namespace, self._named = source, source.namespace, named
        self._nodes: list[NodeView] = []
        self.rows: list[_Row] = []
        self.note = ""

    async def list_nodes(self) -> None:
        fleet = await self._source.nodes()
        if missing := set(self._named) - {each.name for each in fleet}:
            raise Failure(f"there is no GPU node {min(missing)!r}")
        self._nodes = [
            node
            for node in fleet
            if (node.name in self._named or not self._named)
            and any(
                self._namespace in ("", t.namespace) for gpu in node.gpus for t in gpu.occupants
            )
        ]

    async def read(self) -> None:
        readings = await self._source.readings(self._nodes)
        rows = (
            _Row(node, gpu, each)
            for node, gpus in readings.items()
            for gpu, device in gpus.items()
            for each in device.containers
            if self._namespace in ("", each.namespace)
        )
        self.rows = sorted(rows, key=lambda row: (-row.fullness, row.reading.pod, row.gpu))
        self.note = remark_on_use(self._nodes, readings)

    def table(self, most: int | None = None) -> list[Sequence[Cell]]:
        rows = map(_cells, self.rows[:most])
        return [row[bool(self._namespace) :] for row in (_HEADING, *rows)]


def _cells(row: _Row) -> Sequence[Cell]:
    each = row.reading
    is_over = each.is_over_limit
    marks = ["spare"] if each.is_spare else []
    if is_over or each.is_bursting:
        marks.append("over its limit" if is_over else "bursting")
    if each.is_throttled:
        marks.append("throttled")
    if each.uses_little:
        marks.append("uses little")
    if each.is_idle:
        marks.append(each.idleness_in_words())
    filled = min(round(row.fullness * _BAR), _BAR)
    colour = "red" if is_over else "yellow" if each.is_bursting else "cyan"
    return [
        each.namespace,
        each.pod,
        each.container,
        row.node,
        short_id(row.gpu),
        ("█" * filled + "·" * (_BAR - filled), colour),
        *map(mib, (each.used_mib, each.share_mib, each.limit_mib)),
        *map(percent, (each.used_cores, each.cores or None)),
        (", ".join(marks), "red" if is_over else "yellow"),
    ]


async def _keep_showing(view: _View, interval: float) -> None:
    out = console()
    with Live(console=out, screen=True, auto_refresh=False) as live:
        for turn in itertools.count(1):
            fitting = max(out.height - 4, 1)
            shown = f", the {fitting} fullest shown" if len(view.rows) > fitting else ""
            title = (
                f"{counted(len(view.rows), 'share')}{shown}. Ctrl-C ends. {printable(view.note)}"
            )
            lines = "\n".join([title, "", *lines_of(view.table(fitting), _HEADING[6:11])])
            live.update(Text.from_ansi(lines, no_wrap=True, overflow="ellipsis"), refresh=True)
            await asyncio.sleep(interval)
            try:
                if turn % _ROUNDS_A_LIST == 0:
                    await view.list_nodes()
                await view.read()
            except Failure as error:
                view.note = f"Not up to date: {error}"
