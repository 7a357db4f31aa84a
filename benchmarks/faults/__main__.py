"""The long fault run."""

import math
import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.faults.rounds import fault_run
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.program import LogLevel, command, run, start_logging

_PODS_A_ROUND = 125


async def _report(pods: int, seed: int) -> None:
    folder = Path(tempfile.mkdtemp(prefix="gpuslice-"))
    print(f"Logs are in {folder}, and stay there if something is found")
    checker = await fault_run(folder, seed, math.ceil(pods / _PODS_A_ROUND), _PODS_A_ROUND)
    print(
        f"{len(checker.placed)} pods placed, {len(checker.preempted)} evicted, "
        f"{checker.reclaimed} of them for a guarantee; {len(checker.gangs.bound)} gangs bound; "
        f"{checker.reservations} reservations, of at most {checker.most_reserved} GPUs at once; "
        f"{len(checker.resized)} resizes; {len(checker.instances)} MIG placements used; "
        f"{checker.moved} moves; {checker.nodes_asked_for} requests for a node checked; "
        f"{checker.rule_cases} cases of affinity and host ports; "
        f"{len(checker.nominated)} pods nominated; "
        f"{checker.moments} moments checked; {len(checker.findings)} findings"
    )
    if checker.findings:
        raise Failure("\n".join(sorted(checker.findings)))
    shutil.rmtree(folder)


def main(pods: Annotated[int, typer.Option(min=1)] = 10_000, seed: int = 1) -> None:
    # The simulated agents would complain of every node that is taken away.
    start_logging(LogLevel.ERROR)
    run(_report(pods, seed), stopped_status=130)


if __name__ == "__main__":
    command(main)()
