"""gpuslice report"""

import enum
import time
from typing import Annotated

import typer

from gpuslice.kube.client import Api
from gpuslice.runtime.options import parse_time
from gpuslice.runtime.program import run
from gpuslice_cli import kubectl
from gpuslice_cli.prometheus import Ask, Where, at_url, find_prometheus, is_url
from gpuslice_cli.report import printing
from gpuslice_cli.report.dates import time_to_report
from gpuslice_cli.report.grouping import parse_by
from gpuslice_cli.report.hours import read_report
from gpuslice_cli.report.prices import parse_prices, prices_for
from gpuslice_cli.report.queries import Periods


class Format(enum.StrEnum):
    TEXT = "text"
    JSON = "json"
    CSV = "csv"


def report(
    prometheus: Where = "",
    since: Annotated[
        int | None,
        typer.Option(parser=parse_time, metavar="TIME", help="How far to look back. Default: 30d."),
    ] = None,
    month: Annotated[
        str | None,
        typer.Option("--month", metavar="MONTH", help="Such as 2026-09 or last, in UTC."),
    ] = None,
    first: Annotated[
        str | None, typer.Option("--from", metavar="DATE", help="The first day, in UTC.")
    ] = None,
    last: Annotated[
        str | None, typer.Option("--to", metavar="DATE", help="The last day, which counts too.")
    ] = None,
    by: Annotated[
        str,
        typer.Option(
            parser=parse_by, metavar="GROUP", help="namespace, department, workload or label:KEY."
        ),
    ] = "namespace",
    price: Annotated[
        list[str] | None,
        typer.Option(metavar="[MODEL=]PRICE", help="Of an allocated GPU-hour. Can be repeated."),
    ] = None,
    namespace: Annotated[str, typer.Option("--namespace", "-n", help="Default: all.")] = "",
    all_namespaces: kubectl.AllNamespaces = False,
    output: Annotated[Format, typer.Option("--output", "-o", case_sensitive=False)] = Format.TEXT,
    kubeconfig: kubectl.Kubeconfig = None,
    context: kubectl.Context = None,
) -> None:
    """Show the GPU-hours that were allocated, used, idle and borrowed."""
    stated = parse_prices(price or ())
    # Bad dates are refused at once. The time is taken again, as Prometheus may keep us waiting.
    time_to_report(int(time.time()), since, month, first, last)

    async def show(ask: Ask) -> None:
        periods = Periods.between(*time_to_report(int(time.time()), since, month, first, last))
        found = await read_report(ask, periods, by, "" if all_namespaces else namespace.strip())
        prices = prices_for({row[-1] for row in found.rows}, stated) if stated else None
        if output is Format.JSON:
            printing.print_as_json(found, prices, by)
        elif output is Format.CSV:
            printing.print_as_csv(found, prices)
        else:
            printing.print_as_table(found, prices)

    async def through_cluster(api: Api, _: str) -> None:
        await show(await find_prometheus(api, prometheus))

    if is_url(prometheus):
        run(show(at_url(prometheus)), stopped_status=130)
    else:
        kubectl.with_cluster(kubeconfig, context, through_cluster)
