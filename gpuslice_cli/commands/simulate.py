"""gpuslice simulate"""

import os
import re
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from gpuslice.simulation.job import POLICIES, Mode, SimulationConfig
from gpuslice_cli.localcluster.processes import python_module

_HIGHEST_LOAD = 10


def _parse_load(text: str) -> float:
    if written := re.fullmatch(r"\s*([0-9]*[.,]?[0-9]+)\s*(%?)\s*", str(text)):
        load = float(written[1].replace(",", ".")) / (100 if written[2] else 1)
        if 0.01 <= load <= _HIGHEST_LOAD:
            return load
    raise typer.BadParameter(f"{text!r} is not from 0.01 to {_HIGHEST_LOAD}; write 1.3 or 130%")


def _policies(written: list[str]) -> list[str]:
    by_letters = {policy.replace("-", ""): policy for policy in POLICIES}
    chosen = []
    for word in ",".join(written).split(","):
        if (letters := re.sub(r"[\s_-]", "", word.lower())) not in by_letters:
            message = f"{word!r} is none of {', '.join(POLICIES)}"
            raise typer.BadParameter(message, param_hint="--policy")
        chosen.append(by_letters[letters])
    return list(dict.fromkeys(chosen))


def simulate(
    nodes: Annotated[
        Path,
        typer.Option(
            metavar="CSV", help="Columns sn, cpu_milli, memory_mib, gpu, model, gpu_memory_mib."
        ),
    ],
    pods: Annotated[
        Path,
        typer.Option(
            metavar="CSV",
            help="Columns name, cpu_milli, memory_mib, num_gpu, and gpu_milli or gpu_memory_mib.",
        ),
    ],
    load: Annotated[
        float,
        typer.Option(
            parser=_parse_load,
            metavar="X",
            help="Copy or drop pods until they ask for this part of all GPUs.",
        ),
    ] = 1.3,
    seed: Annotated[
        int, typer.Option(min=0, metavar="N", help="The seed for shuffling the pods.")
    ] = 42,
    policy: Annotated[
        list[str] | None,
        typer.Option(metavar="P", help=f"{', '.join(POLICIES)}; several compare. Default: packed."),
    ] = None,
    departures: Annotated[
        bool, typer.Option("--departures", help="At that load, go on replacing pods at random.")
    ] = False,
    timeline: Annotated[
        bool, typer.Option("--timeline", help="Follow creation_time and deletion_time instead.")
    ] = False,
    json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each policy.")
    ] = False,
    placements: Annotated[
        Path | None, typer.Option(metavar="CSV", help="Write where each pod went.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="SVG", help="Draw allocation against load.")
    ] = None,
) -> None:
    """Replay a list of pods offline, through the extender's own placement code.

    The nodes file needs the columns sn (the name), cpu_milli, memory_mib and gpu (the number of
    GPUs). It may have model, and gpu_memory_mib if the GPUs differ in size.

    The pods file needs name, cpu_milli, memory_mib, num_gpu, and either gpu_milli (thousandths of
    each GPU) or gpu_memory_mib. It may have gpu_spec (the allowed models, joined by |), gpu_cores
    (in percent), and creation_time and deletion_time (in seconds).

    The files are UTF-8 of at most 64 MiB, with commas, semicolons or tabs. A run has at most
    2,000,000 pods, and each gets one attempt at placement.
    """
    policies = _policies(policy or ["packed"])
    if departures and timeline:
        raise typer.BadParameter("choose --departures or --timeline")
    if placements and len(policies) > 1:
        raise typer.BadParameter("--placements takes one policy at a time")
    if plot and plot.suffix.lower() != ".svg":
        raise typer.BadParameter("the plot is an SVG; name it FILE.svg", param_hint="--plot")
    files = [each.resolve() for each in (nodes, pods, placements, plot) if each]
    for output in filter(None, (placements, plot)):
        if files.count(output.resolve()) > 1:
            raise typer.BadParameter(f"{output} is named twice, and would be overwritten")
        if not output.parent.is_dir():
            raise typer.BadParameter(f"there is no folder {output.parent}")
    mode: Mode = "departures" if departures else "timeline" if timeline else "fill"
    outputs = str(placements or ""), str(plot or "")
    order = SimulationConfig(str(nodes), str(pods), load, seed, policies, mode, json, *outputs)
    command = python_module("extender.simulation", msgspec.json.encode(order).decode())
    os.execv(str(command[0]), list(map(str, command)))
