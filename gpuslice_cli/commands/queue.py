"""gpuslice queue"""

import time

from gpuslice.kube.client import Api
from gpuslice.objects.durations import written_duration
from gpuslice.objects.words import counted
from gpuslice.scheduling.state.pending import unix_time_of
from gpuslice.teams.standing import Turn
from gpuslice_cli import kubectl
from gpuslice_cli.commands.quota import pending_memory
from gpuslice_cli.fleet.source import Source
from gpuslice_cli.fleet.teams import read_queue
from gpuslice_cli.tables import Cell, print_table, remark

_NUMBERS = "PRIORITY", "MEMORY", "CORES", "AGE"


@kubectl.command
async def queue(
    api: Api,
    namespace: kubectl.Namespace = "",
    all_namespaces: kubectl.AllNamespaces = False,
    output: kubectl.Output = kubectl.Format.TEXT,
) -> None:
    """List the pending pods and gangs in their order of service.

    The places are the order in which they would get room if each fitted in its turn and no pod
    ended. A pod that fits can pass one that does not. A pod that is not in line, such as one with a
    scheduling gate, has a dash.

    While no extender is up, queue and quota assume the default order and half-life.
    """
    only = "" if all_namespaces else namespace
    found = await read_queue(Source(api, only))
    if output is kubectl.Format.JSON:
        kubectl.print_json(found)
        return
    if found.items:
        heading = "PLACE", "NAMESPACE", "NAME", *_NUMBERS, "NOTE"
        print_table([heading, *map(_row, found.items)], _NUMBERS)
    else:
        remark(f"No pod in {only} waits for a GPU." if only else "No pod waits for a GPU.")
    if others := found.length - sum(turn.place is not None for turn in found.items):
        remark(f"Other namespaces have {counted(others, 'place')} in the line.")


def _row(turn: Turn) -> list[Cell]:
    name = f"{turn.name} (gang of {len(turn.pods)})" if turn.is_gang else turn.name
    age = max(time.time() - unix_time_of(turn.created), 1)
    return [
        str(turn.place or "-"),
        turn.namespace,
        name,
        str(turn.priority),
        pending_memory(turn.asks),
        str(turn.asks.cores),
        written_duration(age if age < 60 else age - age % 60),
        turn.note,
    ]
