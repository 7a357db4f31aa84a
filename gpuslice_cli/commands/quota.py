"""gpuslice quota"""

from collections.abc import Iterator, Sequence

from gpuslice.kube.client import Api
from gpuslice.objects.words import counted, mib
from gpuslice.teams.quota import MEMORY, meaning_of
from gpuslice.teams.standing import Demand, OtherLimit, Team
from gpuslice_cli import kubectl
from gpuslice_cli.fleet.teams import read_team, read_teams
from gpuslice_cli.tables import Cell, print_table, remark

_HEADING = ("NAMESPACE", "AMOUNT", "GUARANTEE", "CEILING", "ALLOCATED", "BORROWED", "PENDING")


@kubectl.command
async def quota(
    api: Api,
    namespace: kubectl.Namespace = "",
    all_namespaces: kubectl.AllNamespaces = False,
    output: kubectl.Output = kubectl.Format.TEXT,
) -> None:
    """Show each namespace's guarantee, ceiling, allocation, borrowing and pending demand."""
    teams = (
        await read_teams(api, namespace) if all_namespaces else [await read_team(api, namespace)]
    )
    if output is kubectl.Format.JSON:
        kubectl.print_json({"items": teams})
    elif not teams:
        remark("No namespace has a GPU quota, or asks for a share.")
    else:
        print_table([_HEADING, *(row for each in teams for row in _rows(each))], _HEADING[2:])
        for text in _remarks(teams):
            remark(text)


def _rows(team: Team) -> Iterator[list[Cell]]:
    amounts, demand = (team.guarantee, team.ceiling, team.allocated, team.borrowed), team.pending
    memory = [mib(each.memory_mib) for each in amounts]
    yield [team.namespace, "memory", *memory, _pending_memory(demand) if demand else "?"]
    cores = ["-" if each.cores is None else str(each.cores) for each in amounts]
    yield [team.namespace, "cores", *cores, str(demand.cores) if demand else "?"]


def _pending_memory(demand: Demand) -> str:
    if not (gpus := demand.memory_gpus):
        return mib(demand.memory_mib)
    return f"{mib(demand.memory_mib)} + " * bool(demand.memory_mib) + (
        f"{gpus:g} GPU{'s' * (gpus != 1)}"
    )


def _remarks(teams: Sequence[Team]) -> Iterator[str]:
    for team in teams:
        if team.problem:
            yield f"{team.namespace} has no guarantee, since {team.problem}"
        if team.other_limits:
            yield f"{team.namespace} also has {', '.join(map(_described, team.other_limits))}."
        if team.pending and (count := team.pending.unclear_pods):
            yield f"{team.namespace} has {counted(count, 'pending pod')} with an unclear request."
    if any(team.pending and team.pending.memory_gpus for team in teams):
        yield "Memory that is asked for in percent or whole GPUs has no size until it is placed."
    if not all(team.pending for team in teams):
        yield "Pending demand is unknown where you may not list pods."


def _described(limit: OtherLimit) -> str:
    is_memory = (meaning := meaning_of(limit.key)) and meaning[1] == MEMORY
    most = mib(limit.most) if is_memory else limit.most
    return f"{limit.key}: {most}" + " for some pods" * limit.scoped + f" in {limit.quota}"
