"""gpuslice report over a month of history, on a real Prometheus."""

import contextlib
import functools
import itertools
import json
import os
import random
import re
import resource
import subprocess
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.spread import TURNS, spread
from gpuslice.runtime.options import DAY
from gpuslice.runtime.program import command, run
from gpuslice_cli.localcluster.processes import Ports, python_module
from gpuslice_cli.report.queries import BORROWED, CAPACITY, CORES, HELD, INFO, LOAD, MEMORY, WEIGHT
from tests.prometheus import HOUR, backfill, prometheus, record

_BLOCK_SECONDS = 54 * 3600
_PER_GPU, _PER_NODE, _TEAMS = 4, 32, 50
_GPU_BYTES = 80 << 30
_BORROWED_PART = 0.25
# Every agent restarts, and every workload gets a new pod, this often.
_AGENT_SECONDS, _POD_SECONDS = 10 * DAY, 7 * DAY
# Prometheus would merge the backfilled blocks, and that would count as the report's CPU time.
_UNMERGED = "--storage.tsdb.max-block-duration=2h"


class History:
    """Each workload has a quarter of a GPU, and is busy for some hours of every day."""

    def __init__(self, workloads: int, days: int, interval: int, end: int) -> None:
        self.start, self.end = end - days * DAY, end
        self.times = range(self.start + interval // 2, end, interval)
        chance = random.Random(1)
        # The time of day at which it starts to work, for how long, and its pod's age.
        self._habits = [
            (chance.randrange(DAY), chance.randrange(DAY), chance.randrange(_POD_SECONDS))
            for _ in range(workloads)
        ]
        self.samples = Counter[str]()

    async def write(self, folder: Path) -> None:
        for _, times in itertools.groupby(self.times, lambda at: at // _BLOCK_SECONDS):
            await backfill(folder, self._lines(list(times)))

    def _lines(self, times: list[int]) -> Iterator[str]:
        for number in range(_TEAMS):
            team = f'namespace="n{number}",department="d{number % 3}"'
            yield self._constant(WEIGHT, team, 1, times)
            yield self._constant(HELD, f'{team},model="H100"', 0.02, times)
            yield self._constant(BORROWED, f'{team},model="H100"', 0.02 * _BORROWED_PART, times)
        for number, habit in enumerate(self._habits):
            place = f'node="node-{number // _PER_NODE}",gpu="{number // _PER_GPU}"'
            lives: dict[tuple[int, int], list[int]] = {}
            for at in times:
                life = at // _AGENT_SECONDS, (at + habit[2]) // _POD_SECONDS
                lives.setdefault(life, []).append(at)
            for (agent, pod), own in lives.items():
                gpu = f'{place},instance="{agent}"'
                user = f'{gpu},namespace="n{number % _TEAMS}",pod="w{number}-{pod}",container="a"'
                yield self._constant(MEMORY, user, _GPU_BYTES // _PER_GPU, own)
                yield self._constant(CORES, user, 0.2, own)
                name = f"{LOAD}{{{user}}}"
                self.samples[name] += len(own)
                yield "".join([f"{name} {self._load(number, at)} {at}\n" for at in own])
                if number % _PER_GPU == 0:
                    yield self._constant(INFO, f'{gpu},model="H100"', 1, own)
                    yield self._constant(CAPACITY, place, _GPU_BYTES, own)

    @functools.cached_property
    def hours(self) -> dict[str, dict[str, float]]:
        return {f"w{number}": self._hours(number) for number in range(len(self._habits))}

    def _hours(self, number: int) -> dict[str, float]:
        loads = [self._load(number, at) for at in self.times]
        each = self.times.step / 3600
        return {
            "allocatedGpuHours": len(loads) * each / _PER_GPU,
            "usedGpuHours": sum(loads) * each,
            "idleGpuHours": loads.count(0) * each / _PER_GPU,
            "borrowedGpuHours": len(loads) * each / _PER_GPU * _BORROWED_PART,
        }

    def _load(self, number: int, at: int) -> float:
        start, length, _ = self._habits[number]
        return (1 + (at * 7 + number) % 23) / 100 if (at - start) % DAY < length else 0

    def _constant(self, metric: str, labels: str, value: float, times: list[int]) -> str:
        name = f"{metric}{{{labels}}}"
        self.samples[name] += len(times)
        return f"{name} {value} " + f"\n{name} {value} ".join(map(str, times)) + "\n"


def _clocks(url: str) -> tuple[float, float, float]:
    """Returns the time, and the CPU seconds of Prometheus and of the commands that have ended."""
    with urllib.request.urlopen(f"{url}/metrics") as response:
        (server,) = re.findall(rb"\nprocess_cpu_seconds_total (\S+)", response.read())
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.monotonic(), float(server), children.ru_utime + children.ru_stime


def time_report(url: str, history: History, title: str, turns: int) -> None:
    first, last = (datetime.fromtimestamp(at, UTC) for at in (history.start, history.end))
    words = f"--prometheus={url}", f"--from={first}", f"--to={last}", "--by=workload", "-ojson"
    program, taken = list(map(str, python_module("gpuslice_cli", "report", *words))), []
    for _ in range(turns):
        before = _clocks(url)
        answer = subprocess.run(program, check=True, stdout=subprocess.PIPE).stdout
        taken.append([now - then for now, then in zip(_clocks(url), before, strict=True)])
    wall, server, own = map(spread, zip(*taken, strict=True))
    print(f"{title}: {wall} s, with a load of {os.getloadavg()[0]:.1f} on the machine")
    print(f"CPU seconds: {server} of Prometheus, and {own} of the command")
    rows = {row["workload"]: row for row in json.loads(answer)["items"]}
    known = history.hours
    for figure in known["w0"]:
        errors = [rows[name][figure] - own[figure] for name, own in known.items()]
        total, largest = sum(own[figure] for own in known.values()), max(map(abs, errors))
        print(
            f"{figure}: {sum(errors) / total:+.3%} in all; "
            f"a workload is off by at most {largest:.2f} GPU-hours",
            flush=True,
        )


async def _measure(workloads: int, days: int, interval: int, folder: Path) -> None:
    history, started = History(workloads, days, interval, int(time.time())), time.monotonic()
    await history.write(folder)
    print(
        f"{workloads} workloads, {days} days, a sample every {interval} s: "
        f"{len(history.samples)} series and {history.samples.total()} samples, "
        f"written in {time.monotonic() - started:.0f} s",
        flush=True,
    )
    with contextlib.closing(Ports()) as ports:
        async with prometheus(folder, ports.take(), {}, _UNMERGED) as server:
            time_report(server.url, history, "without the rules", TURNS)
            first = history.start - history.start % (6 * HOUR) + 1000
            await record(folder, server, first, history.end, every=6 * HOUR)
        async with prometheus(folder, ports.take(), {}, _UNMERGED) as server:
            time_report(server.url, history, "with the rules", TURNS)


def main(
    workloads: Annotated[int, typer.Option(min=1)] = 1000,
    days: Annotated[int, typer.Option(min=1)] = 30,
    interval: Annotated[int, typer.Option(min=1, help="Seconds between samples.")] = 30,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run(_measure(workloads, days, interval, Path(folder)), stopped_status=130)


if __name__ == "__main__":
    command(main)()
