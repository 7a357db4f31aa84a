"""gpuslice report"""

import enum
import time
from typing import Annotated

import typer

from gpuslice.kube.client import Api
from gpuslice.runtime.program import run
from gpuslice_cli import kubectl
from gpuslice_cli.prometheus import Ask, Since, Where, at_url, find_prometheus, is_url
from gpuslice_cli.report import printing
from gpuslice_cli.report.grouping import parse_by
from gpuslice_cli.report.hours import read_report
from gpuslice_cli.report.queries import Periods


class Format(enum.StrEnum):
    TEXT = "text"
    JSON = "json"
    CSV = "csv"


def report(
    prometheus: Where = "",
    since: Since = "30d",  # type: ignore[assignment]
    by: Annotated[
        str,
        typer.Option(parser=parse_by, metavar="GROUP", help="namespace, workload or label:KEY."),
    ] = "namespace",
    namespace: Annotated[str, typer.Option("--namespace", "-n", help="Default: all.")] = "",
    all_namespaces: kubectl.AllNamespaces = False,
    output: Annotated[Format, typer.Option("--output", "-o", case_sensitive=False)] = Format.TEXT,
    kubeconfig: kubectl.Kubeconfig = None,
    context: kubectl.Context = None,
) -> None:
    """Show the GPU-hours that were allocated, used and idle."""

    async def show(ask: Ask) -> None:
        periods = Periods.until(int(time.time()), since)
        found = await read_report(ask, periods, by, "" if all_namespaces else namespace.strip())
        if output is Format.JSON:
            printing.print_as_json(found, by)
        elif output is Format.CSV:
            printing.print_as_csv(found)
        else:
            printing.print_as_table(found)

    async def through_cluster(api: Api, _: str) -> None:
        await show(await find_prometheus(api, prometheus))

    if is_url(prometheus):
        run(show(at_url(prometheus)), stopped_status=130)
    else:
        kubectl.with_cluster(kubeconfig, context, through_cluster)
