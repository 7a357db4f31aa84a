"""Node-hours with moves, without them, and at the least."""

from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.node_hours.days import Trial, outcome
from benchmarks.spread import spread
from gpuslice.runtime.program import command


def main(
    traces: Annotated[Path, typer.Argument(help="The folder of Alibaba's trace.")],
    seeds: int = 3,
    nodes: int = Trial._field_defaults["nodes"],
    hours: int = Trial._field_defaults["hours"],
) -> None:
    with ProcessPoolExecutor() as workers:
        runs = {
            label: workers.map(
                outcome, [Trial(traces, seed, has_moves, nodes, hours) for seed in range(seeds)]
            )
            for label, has_moves in (("with moves", True), ("without moves", False))
        }
        for label, run in runs.items():
            own = list(run)
            print(
                f"{label}: {spread((each.node_hours for each in own), 0)} node-hours, "
                f"{spread((each.node_hours / each.bound for each in own), 3)} times the bound of "
                f"{spread((each.bound for each in own), 0)}; "
                f"{spread(each.moves / each.arrivals for each in own)} moves for each pod; "
                f"pending for {spread(100 * each.pending for each in own)}% of their time"
            )


if __name__ == "__main__":
    command(main)()
