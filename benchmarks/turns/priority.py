"""A server with 30 cores beside a batch job with 70, at high and at normal compute priority."""

import argparse
import contextlib
import json
import math
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.spread import TURNS, ratios, spread
from benchmarks.turns.gpu import first_gpu
from tests.limiter.container import Container, build

SERVER_CORES, JOB_CORES = 30, 70
_MEMORY_MIB = 4000
_PRIORITIES = "high", "normal"
_CASES = "3:0.1:0.1", "3:0.1:1", "10:0.1:0.1", "10:1:1", "10:1:5", "30:1:5", "30:1:20"


class Case(NamedTuple):
    """Times are milliseconds."""

    request: float
    server_kernel: float
    job_kernel: float
    # Between requests, on average. By default the server stays well within its cores.
    pause: float = 0


class Bench:
    """Each measurement starts new programs on a GPU that has no history of turns."""

    def __init__(self, gpu: str, environment: Mapping[str, str]) -> None:
        self._gpu, self._environment = gpu, environment
        self._whole_rates: dict[float, float] = {}
        with self._starter() as start:
            self._turns_per_ms = float(start(None, 0, "calibrate").answer())

    @contextlib.contextmanager
    def _starter(self) -> Iterator[Any]:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

            def start(priority: str | None, cores: int, *call: object) -> Any:
                """With no priority, the program runs without the limiter."""
                terms = _MEMORY_MIB, None, cores, self._environment, priority or "normal"
                container = stack.enter_context(
                    Container(Path(folder), build(), [self._gpu], *terms)
                )
                if not priority:
                    container.environment = dict(self._environment)
                return container.python("benchmarks.turns.programs", *call)

            yield start

    def _turns(self, milliseconds: float) -> int:
        return round(milliseconds * self._turns_per_ms)

    def _job(self, start: Any, priority: str | None, cores: int, kernel: float) -> Any:
        job = start(priority, cores, "work", self._turns(kernel), kernel)
        job.answer()
        return job

    def _server(self, start: Any, priority: str | None, case: Case, requests: int) -> Any:
        work = self._turns(case.server_kernel), round(case.request / case.server_kernel)
        pause = case.pause or 4 * case.request + 10
        server = start(priority, SERVER_CORES, "serve", *work, pause, requests)
        server.answer()
        return server

    def _whole_rate(self, kernel: float) -> float:
        if kernel not in self._whole_rates:
            with self._starter() as start:
                job = self._job(start, None, 0, kernel)
                self._whole_rates[kernel] = max(_rate_over(job, 0.5) for _ in range(3))
        return self._whole_rates[kernel]

    def alone(self, case: Case, requests: int) -> float:
        """Returns the server's p99 with neither a neighbour nor the limiter."""
        with self._starter() as start:
            return _p99(self._server(start, None, case, requests))

    def beside(self, case: Case, priority: str, requests: int) -> tuple[float, float]:
        """Returns the server's p99, and the percentage of the GPU that the job gets meanwhile."""
        whole = self._whole_rate(case.job_kernel)
        with self._starter() as start:
            server = self._server(start, priority, case, requests)
            job = self._job(start, "normal", JOB_CORES, case.job_kernel)
            job.ask("")
            return _p99(server), 100 * float(job.ask("")) / whole

    def flooded(self, case: Case, priority: str, seconds: float) -> float:
        """Returns the percentage of the GPU that the job gets while the server never pauses."""
        whole = self._whole_rate(case.job_kernel)
        with self._starter() as start:
            job = self._job(start, "normal", JOB_CORES, case.job_kernel)
            self._job(start, priority, SERVER_CORES, case.server_kernel)
            # The server first spends the reserve that it starts with.
            _rate_over(job, 1)
            return 100 * _rate_over(job, seconds) / whole


def _rate_over(job: Any, seconds: float) -> float:
    job.ask("")
    time.sleep(seconds)
    return float(job.ask(""))


def _p99(server: Any) -> float:
    times: list[float] = sorted(json.loads(server.ask("")))
    return times[math.ceil(0.99 * len(times)) - 1]


def _report(bench: Bench, case: Case, rounds: int, requests: int, seconds: float) -> None:
    alone: list[float] = []
    figures: dict[str, list[tuple[float, ...]]] = {priority: [] for priority in _PRIORITIES}
    for _ in range(rounds):
        alone.append(bench.alone(case, requests))
        for priority, rows in figures.items():
            served = bench.beside(case, priority, requests)
            rows.append((*served, bench.flooded(case, priority, seconds)))
    print(
        f"Requests of {case.request:g} ms in kernels of {case.server_kernel:g} ms, beside kernels "
        f"of {case.job_kernel:g} ms. The p99 alone is {spread(alone)} ms."
    )
    for priority, rows in figures.items():
        p99s, beside, flooded = zip(*rows, strict=True)
        print(
            f"  {priority}: p99 {spread(ratios(p99s, alone))} times that. The job gets "
            f"{spread(beside, 1)}% of the GPU, and {spread(flooded, 1)}% in a flood.",
            flush=True,
        )


def _stand_in(folder: Path) -> Bench:
    # A machine with a real GPU may lack the packages that this needs.
    from tests.standins.host import StandInHost

    host = StandInHost(folder)
    gpu = host.install_nvidia().add()
    print("A stand-in GPU")
    return Bench(gpu.id, {"LD_LIBRARY_PATH": str(host.libraries)})


def _real() -> Bench:
    gpu, model, driver = first_gpu()
    print(f"{model}, driver {driver}")
    return Bench(gpu, os.environ | {"CUDA_VISIBLE_DEVICES": gpu})


def benchmark(
    cases: Sequence[str], stand_in: bool, rounds: int, requests: int, seconds: float
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        bench = _stand_in(Path(folder)) if stand_in else _real()
        for case in cases:
            _report(bench, Case(*map(float, case.split(":"))), rounds, requests, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", default=_CASES, help="REQUEST:ITS_KERNEL:JOBS_KERNEL[:PAUSE], in ms"
    )
    parser.add_argument("--stand-in", action="store_true", help="instead of the first real GPU")
    parser.add_argument("--rounds", type=int, default=TURNS)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=4, help="of each flood")
    benchmark(**vars(parser.parse_args()))
