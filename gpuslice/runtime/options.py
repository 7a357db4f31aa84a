"""Kinds of value on the services' command lines."""

import contextlib
import functools
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from gpuslice.objects import names
from gpuslice.objects.durations import parse_duration
from gpuslice.objects.units import MILLION, Memory, parse_memory
from gpuslice.objects.vendors import NVIDIA
from gpuslice.requests.conventions import Conventions
from gpuslice.runtime.program import LogLevel

DAY = 24 * 3600
SPARE_WINDOW_SECONDS = 600
# A larger number is more likely meant as MiB.
_MOST_REPLICAS = 100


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


def parse_conventions(
    *,
    sidecars: Iterable[str] = (),
    schedulers: Iterable[str] = (),
    aliases: Iterable[str] = (),
    time_slicing: Iterable[str] = (),
) -> Conventions:
    """Takes what was given for each of the extender's options."""
    renamed, slices = parse_aliases(aliases), dict(map(_time_slice, _items(time_slicing, False)))
    if names.SHARED_GPU in slices:
        renamed[names.SHARED_GPU] = NVIDIA.count
    for resource in slices:
        if renamed.get(resource, resource) not in names.COUNT_LIMITS:
            counts = ", ".join((names.SHARED_GPU, *names.COUNT_LIMITS))
            message = f"{resource!r} is not one of {counts}, nor an alias of one"
            raise typer.BadParameter(message, param_hint="--time-slicing")
    return Conventions(
        parse_patterns("--sidecar-containers", sidecars),
        parse_patterns("--take-over-schedulers", schedulers),
        renamed,
        slices,
    )


def _time_slice(item: str) -> tuple[str, str]:
    resource, _, size = map(str.strip, item.partition("="))
    if size.isdecimal() and len(size) < 9 and 0 < int(size) <= _MOST_REPLICAS:
        return resource, str(Memory(millionths=MILLION // int(size)))
    with contextlib.suppress(ValueError):
        if not size.isdecimal() and parse_memory(size):
            return resource, size
    raise typer.BadParameter(
        f"{item!r} must end in = and 1 to {_MOST_REPLICAS} replicas, or a size with its unit, "
        f"as in {NVIDIA.count}=4 or {NVIDIA.count}=4Gi",
        param_hint="--time-slicing",
    )


def _items(texts: Iterable[str], lower: bool = True) -> tuple[str, ...]:
    items = (item.strip() for text in texts for item in text.split(","))
    return tuple(dict.fromkeys(item.lower() if lower else item for item in items if item))


name_option = functools.partial(typer.Option, parser=parse_name, metavar="NAME")
seconds_option = functools.partial(typer.Option, parser=parse_seconds, metavar="N")
seconds_or_never_option = functools.partial(seconds_option, parser=parse_seconds_or_never)

Logging = Annotated[LogLevel, typer.Option(case_sensitive=False, help="How much to log.")]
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
    seconds_or_never_option(
        help="How long a share is measured before spare pods may use it. 0: take no spare pods."
    ),
]
