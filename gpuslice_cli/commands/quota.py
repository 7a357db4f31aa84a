"""gpuslice quota"""

from collections.abc import Iterator, Sequence

from gpuslice.kube.client import Api
from gpuslice.objects.words import counted, mib
from gpuslice.teams.demand import Demand
from gpuslice.teams.guarantees import in_words
from gpuslice.teams.standing import Team
from gpuslice_cli import kubectl
from gpuslice_cli.fleet.source import Source
from gpuslice_cli.fleet.teams import read_standings
from gpuslice_cli.tables import Cell, print_table, remark

_AMOUNTS = "GUARANTEE", "CEILING", "ALLOCATED", "BORROWED", "PENDING", "FAIR SHARE", "WEIGHT"


@kubectl.command
async def quota(
    api: Api,
    namespace: kubectl.Namespace = "",
    all_namespaces: kubectl.AllNamespaces = False,
    output: kubectl.Output = kubectl.Format.TEXT,
) -> None:
    """Show each team's guarantee, ceiling and fair share, beside what it has and waits for.

    Teams are indented beneath their department, whose amounts include theirs. CEILING is the
    smallest limit on all of a namespace's shares. BORROWED is what it has above its guarantee. FAIR
    SHARE is one part of the fleet written in both amounts, and a team has reached it when either
    amount has. Claims are not counted.
    """
    teams = (await read_standings(Source(api, "" if all_namespaces else namespace))).teams
    if output is kubectl.Format.JSON:
        kubectl.print_json({"items": teams})
    elif not teams:
        remark("No namespace has a GPU quota, or asks for a share.")
    else:
        rows = [row for team in teams for row in _rows(team)]
        print_table([("NAMESPACE", "AMOUNT", *_AMOUNTS), *rows], _AMOUNTS)
        for text in _remarks(teams):
            remark(text)


def _rows(team: Team) -> Iterator[list[Cell]]:
    name, fair = "  " * team.depth + team.namespace, team.fair_share
    amounts = team.guarantee, team.ceiling, team.allocated, team.borrowed
    weight = "-" if team.weight is None else f"{team.weight:g}"
    memory = [*(mib(own.memory_mib) for own in amounts), pending_memory(team.pending)]
    yield [name, "memory", *memory, mib(fair.memory_mib), weight]
    cores = [*(own.cores for own in amounts), team.pending.cores, fair.cores]
    yield [name, "cores", *("-" if number is None else str(number) for number in cores), weight]


def pending_memory(demand: Demand) -> str:
    if not (gpus := demand.memory_gpus):
        return mib(demand.memory_mib)
    whole = "1 GPU" if gpus == 1 else f"{gpus:g} GPUs"
    return f"{mib(demand.memory_mib)} + {whole}" if demand.memory_mib else whole


def _remarks(teams: Sequence[Team]) -> Iterator[str]:
    for team in teams:
        if team.problem:
            yield f"{team.namespace} {team.problem}"
        if team.parent and not team.depth:
            yield f"{team.namespace} belongs to the department {team.parent}."
        for model, own in team.model_guarantees.items():
            stated = enumerate((own.memory_mib, own.cores))
            amounts = " and ".join(in_words(amount, n) for amount, n in stated if n is not None)
            yield f"{team.namespace} is guaranteed {amounts} on the model {model}."
        if team.other_limits:
            yield f"{team.namespace} also has {', '.join(map(str, team.other_limits))}."
        if count := team.pending.unclear_pods:
            yield f"{team.namespace} has {counted(count, 'pending pod')} with an unclear request."
    if any(team.pending.memory_gpus for team in teams):
        yield "Memory that is asked for in percent or whole GPUs has no size until it is placed."
