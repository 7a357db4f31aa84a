"""What the limiter adds to a launch and to an allocation, over a stand-in driver."""

import statistics
import tempfile
from pathlib import Path
from typing import Any

from gpuslice.runtime.program import command
from tests.limiter.environment import LimiterEnv

_TURNS = 9
_SIBLINGS = 32


def _compare(label: str, order: str, free: Any, limited: Any) -> None:
    turns = [(float(free.ask(order)), float(limited.ask(order))) for _ in range(_TURNS)]
    without, with_it = (statistics.median(each) for each in zip(*turns, strict=True))
    print(f"{label}: {without:.0f} ns without, {with_it:.0f} with, {with_it - without:.0f} added")


def benchmark() -> None:
    with tempfile.TemporaryDirectory() as name, LimiterEnv(Path(name)) as env:
        container = env.container(cores=30)
        free, limited = env.start_unlimited(), env.start(container)
        _compare("A launch", "time_launches 2000000", free, limited)
        _compare("An allocation and its free", "time_allocations 100000", free, limited)
        for _ in range(_SIBLINGS):
            env.start(container).ask("plain 1")
        container.advise(unseen=1 << 20)
        _compare(f"The same beside {_SIBLINGS} processes", "time_allocations 100000", free, limited)


if __name__ == "__main__":
    command(benchmark)()
