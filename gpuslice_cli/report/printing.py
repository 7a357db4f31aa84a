"""The report as a table, as JSON and as CSV."""

import csv
import re
import sys
from collections.abc import Iterator

from gpuslice.objects.durations import written_duration
from gpuslice.objects.words import counted, first_few
from gpuslice_cli.kubectl import print_json
from gpuslice_cli.report.hours import Hours, Report
from gpuslice_cli.report.prices import Prices
from gpuslice_cli.tables import print_table, remark

_FIGURES = tuple(f"{name}GpuHours" for name in Hours._fields)
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# What a spreadsheet could take for a formula, a number, a date or a truth value.
_NOT_PLAIN_TEXT = re.compile(rf"[^a-z]|(true|false)$|({_MONTHS})[a-z]*[-. /]?[0-9]", re.I)


def print_as_table(report: Report, prices: Prices | None) -> None:
    columns = (report.grouping.label,) if report.grouping.label else report.grouping.columns
    figures = [name.upper() for name in _names(Hours._fields, prices)]
    # A few minutes would otherwise show as nothing but zeros.
    form = ".4f" if all(hours.allocated < 0.1 for hours in report.rows.values()) else ".2f"
    rows = [
        [
            *(each or "(none)" for each in row),
            *("-" if n is None else format(n, form) for n in numbers),
        ]
        for row, numbers in _figures(report, prices)
    ]
    if rows:
        print_table([[*map(str.upper, columns), "MODEL", *figures], *rows], figures)
        print(f"\nGPU-hours from {report.start:%F %R} to {report.end:%F %R} UTC.", flush=True)
    else:
        print("No GPU was allocated in that time.", flush=True)
    _name_what_is_missing(report)


def print_as_json(report: Report, prices: Prices | None, by: str) -> None:
    columns = (*report.grouping.columns, "model", *_names(_FIGURES, prices))
    print_json(
        {
            "start": report.start,
            "end": report.end,
            "by": by,
            "items": [
                dict(zip(columns, (*row, *(n and round(n, 6) for n in numbers)), strict=True))
                for row, numbers in _figures(report, prices)
            ],
            "gaps": report.gaps,
            "gpusOfUnknownSize": report.gpus_of_unknown_size,
            "gpuHoursWithoutTeams": round(report.hours_without_teams, 6),
        }
    )


def print_as_csv(report: Report, prices: Prices | None) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow((*report.grouping.columns, "model", *_names(_FIGURES, prices)))
    for row, numbers in _figures(report, prices):
        writer.writerow((*map(as_text, row), *("" if n is None else f"{n:.6f}" for n in numbers)))
    sys.stdout.flush()
    _name_what_is_missing(report)


def as_text(cell: str) -> str:
    return f"'{cell}" if _NOT_PLAIN_TEXT.match(cell) else cell


def _names(figures: tuple[str, ...], prices: Prices | None) -> tuple[str, ...]:
    return (*figures, "cost") if prices is not None else figures


def _figures(
    report: Report, prices: Prices | None
) -> Iterator[tuple[tuple[str, ...], tuple[float | None, ...]]]:
    for row, hours in report.rows.items():
        if prices is None:
            yield row, hours
        else:
            yield row, (*hours, (price := prices.get(row[-1])) and price * hours.allocated)


def _name_what_is_missing(report: Report) -> None:
    for gap in report.gaps:
        length = written_duration((gap.end - gap.start).total_seconds())
        remark(
            f"Gap: no data from {first_few(gap.nodes) or 'any node'} for {length}, "
            f"from {gap.start:%F %T} to {gap.end:%F %T} UTC. That time is not counted."
        )
    if unknown := report.gpus_of_unknown_size:
        remark(
            f"Gap: the memory of {counted(len(unknown), 'GPU')} is unknown ({first_few(unknown)}), "
            "so only allocated cores count there. Does Prometheus scrape the extender?"
        )
    if hours := round(report.hours_without_teams, 2):
        remark(
            f"Gap: the extender's metrics of teams are missing for {hours:.2f} GPU-hours. "
            "Those have no department, and do not count as borrowed."
        )
