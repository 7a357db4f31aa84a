"""The command that runs all cases."""

from typing import Annotated

import typer

from benchmarks.fleet import ExtenderOptions
from benchmarks.spread import TURNS
from benchmarks.worst_pods.cases import CASES
from benchmarks.worst_pods.turns import measure
from gpuslice.runtime.program import command, run


def main(
    options: ExtenderOptions = None,
    nodes: Annotated[int, typer.Option(min=1, help="Of 8 GPUs each.")] = 300,
    turns: Annotated[int, typer.Option(min=1)] = TURNS,
    only: Annotated[str, typer.Option(help="The cases whose label has this text.")] = "",
) -> None:
    if not (cases := [case for case in CASES if only in case.label]):
        raise typer.BadParameter(f"no case has {only!r} in its label", param_hint="--only")
    run(measure(nodes, turns, cases, options or ()), stopped_status=130)


if __name__ == "__main__":
    command(main)()
