"""Carries out an Order of gpuslice simulate."""

import csv
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from extender.memory import keep_freed_memory
from extender.simulation.experiment import SIZES, Result, run
from extender.simulation.plot import draw
from extender.simulation.replay import Placement
from gpuslice.runtime.errors import Failure
from gpuslice.simulation.job import SimulationConfig
from gpuslice.simulation.trace import TraceNode, TracePod, read_rows, warn_of_unknown_models


def _write_placements(path: Path, placements: Sequence[Placement]) -> None:
    columns = ["pod", "node", "gpus", "gpu_milli", "cpu_milli", "memory_mib", "gpu_spec"]
    if any(each.pod.gpu_memory_mib for each in placements):
        columns.append("gpu_memory_mib")
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(
            [
                pod.name,
                node,
                "|".join(map(str, gpus)),
                pod.gpu_milli,
                pod.cpu_milli,
                pod.memory_mib,
                "|".join(pod.models),
                pod.gpu_memory_mib,
            ][: len(columns)]
            for pod, node, gpus in placements
        )


def _summary(results: Sequence[Result]) -> Table:
    first = results[0]
    table = Table(f"{first.gpus} GPUs, {first.pods} pods", box=None, pad_edge=False)
    for result in results:
        table.add_column(result.policy, justify="right")
    for load in first.allocated_percent:
        figures = (f"{each.allocated_percent[load]:.2f}%" for each in results)
        table.add_row(f"Allocated at {load}% load", *figures)
    if first.steady_allocated_percent is not None:
        figures = (f"{each.steady_allocated_percent:.2f}%" for each in results)
        table.add_row("Allocated as pods come and go", *figures)
    table.add_row("Most allocated", *(f"{each.peak_allocated_percent:.2f}%" for each in results))
    table.add_row("Most GPUs in use", *(str(each.peak_gpus_in_use) for each in results))
    table.add_row("Pods that failed", *(str(each.failed) for each in results))
    for size in filter(first.failed_percent.__contains__, SIZES):
        figures = (f"{each.failed_percent[size]:.1f}%" for each in results)
        table.add_row(f"  of size {size}" if size != SIZES[0] else "  with no GPU", *figures)
    return table


def _simulate(order: SimulationConfig) -> None:
    nodes, pods = read_rows(Path(order.nodes), TraceNode), read_rows(Path(order.pods), TracePod)
    warn_of_unknown_models(nodes, pods)
    results = []
    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bars:
        for policy in order.policies:
            bar = bars.add_task(policy, total=1)
            result, placements = run(
                *(nodes, pods, policy),
                load=order.load,
                seed=order.seed,
                mode=order.mode,
                progress=lambda done, bar=bar: bars.update(bar, completed=done),  # type: ignore[misc]
            )
            results.append(result)
    if order.as_json:
        sys.stdout.buffer.write(msgspec.json.Encoder().encode_lines(results))
    else:
        Console(highlight=False).print(_summary(results))
    try:
        if order.placements:
            _write_placements(Path(order.placements), placements)
        if order.plot:
            Path(order.plot).write_text(draw({each.policy: each.curve for each in results}))
    except OSError as error:
        raise Failure(f"cannot write {error.filename}: {error.strerror}") from None


if __name__ == "__main__":
    keep_freed_memory()
    try:
        _simulate(msgspec.json.decode(sys.argv[1], type=SimulationConfig))
    except Failure as failure:
        sys.exit(f"error: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
