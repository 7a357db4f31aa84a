"""The report as a table, as JSON and as CSV."""

import csv
import re
import sys

from gpuslice.objects.durations import written_duration
from gpuslice.objects.words import counted, first_few
from gpuslice_cli.kubectl import print_json
from gpuslice_cli.report.hours import Hours, Report
from gpuslice_cli.tables import print_table, remark

_FIGURES = tuple(f"{name}GpuHours" for name in Hours._fields)
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# What a spreadsheet could take for a formula, a number, a date or a truth value.
_NOT_PLAIN_TEXT = re.compile(rf"[^a-z]|(true|false)$|({_MONTHS})[a-z]*[-. /]?[0-9]", re.I)


def print_as_table(report: Report) -> None:
    columns = (report.grouping.label,) if report.grouping.label else report.grouping.columns
    figures = [name.upper() for name in Hours._fields]
    rows = [
        [*(each or "(none)" for each in row), *(f"{each:.2f}" for each in hours)]
        for row, hours in report.rows.items()
    ]
    if rows:
        print_table([[*map(str.upper, columns), "MODEL", *figures], *rows], figures)
        print(f"\nGPU-hours from {report.start:%F %R} to {report.end:%F %R} UTC.", flush=True)
    else:
        print("No GPU was allocated in that time.", flush=True)
    _name_what_is_missing(report)


def print_as_json(report: Report, by: str) -> None:
    columns = (*report.grouping.columns, "model", *_FIGURES)
    print_json(
        {
            "start": report.start,
            "end": report.end,
            "by": by,
            "items": [
                dict(zip(columns, (*row, *(round(each, 6) for each in hours)), strict=True))
                for row, hours in report.rows.items()
            ],
            "gaps": report.gaps,
            "gpusOfUnknownSize": report.gpus_of_unknown_size,
        }
    )


def print_as_csv(report: Report) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow((*report.grouping.columns, "model", *_FIGURES))
    for row, hours in report.rows.items():
        writer.writerow((*map(as_text, row), *(f"{each:.6f}" for each in hours)))
    sys.stdout.flush()
    _name_what_is_missing(report)


def as_text(cell: str) -> str:
    return f"'{cell}" if _NOT_PLAIN_TEXT.match(cell) else cell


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
