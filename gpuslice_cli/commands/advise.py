"""gpuslice advise"""

from typing import Annotated

import typer

from gpuslice.kube.client import Api
from gpuslice.objects.words import counted, mib
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.options import parse_seconds, parse_time
from gpuslice_cli import kubectl
from gpuslice_cli.advice import history, resizing
from gpuslice_cli.advice.applying import apply_advice
from gpuslice_cli.prometheus import Where, find_prometheus
from gpuslice_cli.tables import Cell, print_table, remark

_HEADING = ("NAMESPACE", "WORKLOAD", "CONTAINER", "PODS", "ALLOCATED", "PEAK", "GPUMEM", "WHY")


@kubectl.command
async def advise(
    api: Api,
    prometheus: Where = "",
    since: Annotated[
        int, typer.Option(parser=parse_time, metavar="TIME", help="How far to look back.")
    ] = "7d",  # type: ignore[assignment]
    min_history: Annotated[
        int, typer.Option(parser=parse_time, metavar="TIME", help="Pass over younger workloads.")
    ] = "1h",  # type: ignore[assignment]
    namespace: kubectl.Namespace = "",
    all_namespaces: kubectl.AllNamespaces = False,
    output: kubectl.Output = kubectl.Format.TEXT,
    applies: Annotated[
        bool, typer.Option("--apply", help="Then resize the running pods to that.")
    ] = False,
    timeout: Annotated[
        float,
        typer.Option(
            parser=parse_seconds, metavar="SECONDS", help="How long --apply waits for them."
        ),
    ] = 60,
) -> int:
    """Suggest a gpumem for workloads that allocate far too much, or keep hitting their limit."""
    only = "" if all_namespaces else namespace
    ask = await find_prometheus(api, prometheus)
    least_seconds = min(min_history, since / 2)
    past = await history.read_history(ask, only, since, least_seconds)
    if not past.past and not past.running:
        within = f" in the namespace {only}; try -A" if only else "; does it scrape the agents?"
        raise Failure(f"Prometheus knows of no container with a GPU{within}")
    advice = resizing.advise(past, least_seconds)
    if output is kubectl.Format.JSON:
        kubectl.print_json(advice)
    else:
        _show(advice, bool(only))
    return await apply_advice(api, advice, past.running, timeout) if applies else 0


def _show(advice: resizing.Advice, in_one_namespace: bool) -> None:
    if advice.items:
        rows = (_HEADING, *map(_row, advice.items))
        print_table((row[in_one_namespace:] for row in rows), _HEADING[3:7])
        freed = advice.cards_freed
        effect = f"free {counted(freed, 'GPU')}" if freed >= 0 else f"take {-freed} more"
        print(f"\nWith the pods packed afresh, that would {effect}.")
    else:
        print(f"Nothing to resize among {counted(advice.workloads_judged, 'workload')}.")
    if young := advice.workloads_too_young:
        remark(
            f"Passed over for too short a history (--min-history): {counted(young, 'workload')}."
        )


def _row(each: resizing.Suggestion) -> tuple[Cell, ...]:
    cause: Cell = (
        f"peaks at {each.peak_mib / each.share_mib:.0%} of its share" if each.share_mib else ""
    )
    if each.finding == "at-limit":
        cause = f"at its limit {each.at_limit_ratio:.0%} of the time", "yellow"
    amounts = mib(each.share_mib), mib(each.peak_mib), (mib(each.suggested_mib), "green")
    return each.namespace, each.workload, each.container, str(each.pods), *amounts, cause
