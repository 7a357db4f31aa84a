"""Kinds of value on the services' command lines."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from gpuslice.objects import names
from gpuslice.objects.durations import parse_duration

DAY = 24 * 3600
SPARE_WINDOW_SECONDS = 600


def parse_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.:-]{0,251}[a-z0-9])?", text.strip()):
        raise typer.BadParameter(f"{text!r} is not a name such as gpuslice-system")
    return text.strip()


def parse_seconds(text: str) -> float:
    seconds = float(text) if re.fullmatch(r"\s*[0-9]+(\.[0-9]+)?\s*", str(text)) else math.nan
    if not 0 < seconds <= 3650 * DAY:
        raise typer.BadParameter(f"{text!r} is not a number of seconds above 0, such as 30")
    return seconds


def parse_seconds_or_never(text: str) -> float:
    return 0 if re.fullmatch(r"\s*0+(\.0+)?\s*", str(text)) else parse_seconds(text)


def parse_time(text: str) -> int:
    try:
        return parse_duration(str(text))
    except ValueError as cause:
        raise typer.BadParameter(f"{text!r} {cause}") from None


def parse_patterns(option: str, texts: Iterable[str]) -> tuple[str, ...]:
    """Names, in which * stands for any text."""
    patterns = _items(texts)
    for pattern in patterns:
        if not re.fullmatch(r"[a-z0-9.*-]{1,253}", pattern):
            message = f"{pattern!r} is not a name or a pattern such as my-*"
            raise typer.BadParameter(message, param_hint=option)
    return patterns


def parse_aliases(texts: Iterable[str]) -> dict[str, str]:
    aliases: dict[str, str] = {}
    for item in _items(texts, lower=False):
        alias, _, resource = map(str.strip, item.partition("="))
        if not re.fullmatch(r"[a-z0-9.-]+/[A-Za-z0-9._-]+", alias):
            fault = "is not NAME=RESOURCE, such as nvidia.com/vgpu=nvidia.com/gpu"
        elif resource not in names.LIMIT_AMOUNTS:
            fault = f"must end in = and one of {', '.join(names.LIMIT_AMOUNTS)}"
        elif alias in names.MOVABLE or aliases.setdefault(alias, resource) != resource:
            fault = "renames a resource that has a meaning already"
        else:
            continue
        raise typer.BadParameter(f"{item!r} {fault}", param_hint="--resource-aliases")
    return aliases


def _items(texts: Iterable[str], lower: bool = True) -> tuple[str, ...]:
    items = (item.strip() for text in texts for item in text.split(","))
    return tuple(dict.fromkeys(item.lower() if lower else item for item in items if item))


MetricsConfig = Annotated[
    Path | None,
    typer.Option(
        help="A YAML file with the keys metrics and podLabels, as in the chart.", dir_okay=False
    ),
]
HamiMetrics = Annotated[
    bool,
    typer.Option(
        envvar="GPUSLICE_HAMI_METRICS", help="Also export the metrics of HAMi's dashboard."
    ),
]
OpenMetrics = Annotated[
    bool, typer.Option(help="Serve the metrics, the page and the measured use to anyone.")
]
SpareWindow = Annotated[
    float,
    typer.Option(
        parser=parse_seconds_or_never,
        metavar="N",
        help="How long a share is measured before spare pods may use it. 0: take no spare pods.",
    ),
]
