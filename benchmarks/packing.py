"""How tightly each policy packs Alibaba's trace, offline."""

import os
import statistics
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import typer

from extender.memory import keep_freed_memory
from extender.simulation.experiment import SIZES, Result, run
from extender.simulation.plot import draw
from gpuslice.runtime.program import command
from gpuslice.simulation.job import Mode
from gpuslice.simulation.trace import TraceNode, TracePod, read_rows

VARIANTS = ("default", "gpushare100", "multigpu50", "gpuspec33", "cpu250")
_FIRST_SEED = 42


class Trial(NamedTuple):
    traces: Path
    variant: str
    policy: str
    seed: int
    nodes: int | None = None
    mode: Mode = "fill"
    load: float = 1.3
    has_own_cores: bool = False


def outcome(trial: Trial) -> Result:
    nodes = read_rows(trial.traces / "openb_node_list_gpu_node.csv", TraceNode)
    pods = read_rows(trial.traces / f"openb_pod_list_{trial.variant}.csv", TracePod)
    chance = np.random.default_rng(trial.seed)
    if trial.nodes:
        nodes = [nodes[each] for each in chance.choice(len(nodes), trial.nodes, replace=False)]
    if trial.has_own_cores:
        parts = [pod.cores for pod in pods if 0 < pod.gpu_milli < 1000]
        drawn = chance.choice(parts, len(pods)).tolist()
        pods = [
            msgspec.structs.replace(pod, gpu_cores=cores) if 0 < pod.gpu_milli < 1000 else pod
            for pod, cores in zip(pods, drawn, strict=True)
        ]
    return run(nodes, pods, trial.policy, load=trial.load, seed=trial.seed, mode=trial.mode)[0]


def _mean(figures: Iterable[float | None]) -> str:
    return f"{statistics.mean(each or 0 for each in figures):6.2f}"


def _paper(
    pool: ProcessPoolExecutor, traces: Path, policies: Sequence[str], seeds: range
) -> dict[str, dict[int, float]]:
    """Gives the default trace's mean curves."""
    print(f"Allocated at 100% and 130% load; failed by 100% load, of sizes {', '.join(SIZES)}")
    curves = {}
    for variant in VARIANTS:
        for policy in policies:
            results = list(pool.map(outcome, (Trial(traces, variant, policy, n) for n in seeds)))
            allocated = (
                _mean(each.allocated_percent[at] for each in results) for at in ("100", "130")
            )
            failed = (_mean(each.failed_percent.get(size) for each in results) for size in SIZES)
            print(f"{variant:12}{policy:9}", *allocated, " |", *failed, flush=True)
            if variant == "default":
                curves[policy] = {
                    at: statistics.mean(each.curve[at] for each in results) for at in range(1, 131)
                }
    return curves


def _other_settings(pool: ProcessPoolExecutor, traces: Path, seeds: range) -> None:
    base, many = Trial(traces, "default", "", 0), range(seeds.start, seeds.start + 10 * len(seeds))
    for label, trial, numbers in (
        (
            "Departures, 100 nodes, 100% load",
            base._replace(nodes=100, mode="departures", load=1),
            seeds,
        ),
        (
            "Cores drawn apart from memory, 300 nodes",
            base._replace(nodes=300, has_own_cores=True),
            seeds,
        ),
        ("4 nodes", base._replace(nodes=4), many),
    ):
        figures = []
        for policy in ("packed", "binpack"):
            results = pool.map(outcome, (trial._replace(policy=policy, seed=n) for n in numbers))
            mean = _mean(r.steady_allocated_percent or r.allocated_percent["130"] for r in results)
            figures.append(f"{policy} {mean}")
        print(f"{label:42}", *figures, flush=True)


def main(
    traces: Annotated[Path, typer.Argument(help="The folder with the trace's CSV files.")],
    seeds: Annotated[int, typer.Option(min=1)] = 10,
    policy: Annotated[
        list[str] | None, typer.Option(help="Default: packed, fgd, best-fit.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="An SVG of the default trace.")] = None,
    only: Annotated[str, typer.Option(help="paper or others.")] = "",
) -> None:
    numbers = range(_FIRST_SEED, _FIRST_SEED + seeds)
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), initializer=keep_freed_memory) as pool:
        if only != "others":
            curves = _paper(pool, traces, policy or ["packed", "fgd", "best-fit"], numbers)
            if plot:
                plot.write_text(draw(curves))
        if only != "paper":
            _other_settings(pool, traces, numbers)


if __name__ == "__main__":
    command(main)()
