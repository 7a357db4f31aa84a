"""gpuslice report over a month of history, on a real Prometheus."""

import contextlib
import json
import os
import random
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.spread import TURNS, spread
from gpuslice.runtime.options import DAY
from gpuslice.runtime.program import command, run
from gpuslice_cli.localcluster.processes import Ports, python_module
from gpuslice_cli.report.queries import CAPACITY, CORES, INFO, LOAD, MEMORY
from tests.prometheus import backfill, prometheus

_BLOCK_SECONDS = 54 * 3600
_PER_GPU, _PER_NODE = 4, 32
_GPU_BYTES = 80 << 30
# Every agent restarts, and every workload gets a new pod, this often.
_AGENT_SECONDS, _POD_SECONDS = 10 * DAY, 7 * DAY


class History:
    """Each workload has a quarter of a GPU, and is busy for some hours of every day."""

    def __init__(self, workloads: int, days: int, interval: int) -> None:
        self.end = int(time.time())
        self.times = range(self.end - days * DAY + interval // 2, self.end, interval)
        chance = random.Random(1)
        # The time of day at which it starts to work, for how long, and its pod's age.
        self._habits = [
            (chance.randrange(DAY), chance.randrange(DAY), chance.randrange(_POD_SECONDS))
            for _ in range(workloads)
        ]
        self.samples = Counter[str]()

    def lines(self, times: list[int]) -> Iterator[str]:
        for number, habit in enumerate(self._habits):
            place = f'node="node-{number // _PER_NODE}",gpu="{number // _PER_GPU}"'
            lives: dict[tuple[int, int], list[int]] = {}
            for at in times:
                life = at // _AGENT_SECONDS, (at + habit[2]) // _POD_SECONDS
                lives.setdefault(life, []).append(at)
            for (agent, pod), own in lives.items():
                gpu = f'{place},instance="{agent}"'
                user = f'{gpu},namespace="n{number % 50}",pod="w{number}-{pod}",container="a"'
                yield self._series(MEMORY, user, dict.fromkeys(own, _GPU_BYTES // _PER_GPU))
                yield self._series(CORES, user, dict.fromkeys(own, 0.2))
                yield self._series(LOAD, user, {at: self._load(number, at) for at in own})
                if number % _PER_GPU == 0:
                    yield self._series(INFO, f'{gpu},model="H100"', dict.fromkeys(own, 1))
                    yield self._series(CAPACITY, place, dict.fromkeys(own, _GPU_BYTES))

    def hours(self, number: int) -> dict[str, float]:
        loads = [self._load(number, at) for at in self.times]
        each = self.times.step / 3600
        return {
            "allocatedGpuHours": len(loads) * each / _PER_GPU,
            "usedGpuHours": sum(loads) * each,
            "idleGpuHours": loads.count(0) * each / _PER_GPU,
        }

    def _load(self, number: int, at: int) -> float:
        start, length, _ = self._habits[number]
        return (1 + (at * 7 + number) % 23) / 100 if (at - start) % DAY < length else 0

    def _series(self, metric: str, labels: str, values: dict[int, float]) -> str:
        name = f"{metric}{{{labels}}}"
        self.samples[name] += len(values)
        return "".join([f"{name} {value} {at}\n" for at, value in values.items()])


async def _measure(workloads: int, days: int, interval: int, folder: Path) -> None:
    history, started = History(workloads, days, interval), time.monotonic()
    blocks: dict[int, list[int]] = {}
    for at in history.times:
        blocks.setdefault(at // _BLOCK_SECONDS, []).append(at)
    for times in blocks.values():
        await backfill(folder, history.lines(times))
    print(
        f"{workloads} workloads, {days} days, a sample every {interval} s: "
        f"{len(history.samples)} series and {history.samples.total()} samples, "
        f"written in {time.monotonic() - started:.0f} s",
        flush=True,
    )
    with contextlib.closing(Ports()) as ports:
        async with prometheus(folder, ports.take(), {}) as server:
            seconds = []
            for _ in range(TURNS):
                since = int(time.time()) - history.end + days * DAY
                words = f"--prometheus={server.url}", f"--since={since}s", "--by=workload", "-ojson"
                program = list(map(str, python_module("gpuslice_cli", "report", *words)))
                started = time.monotonic()
                answer = subprocess.run(program, check=True, stdout=subprocess.PIPE).stdout
                seconds.append(time.monotonic() - started)
    print(f"report: {spread(seconds)} s, with a load of {os.getloadavg()[0]:.1f} on the machine")
    rows = {row["workload"]: row for row in json.loads(answer)["items"]}
    known = {f"w{number}": history.hours(number) for number in range(workloads)}
    for figure in known["w0"]:
        errors = [rows[name][figure] - own[figure] for name, own in known.items()]
        total, largest = sum(own[figure] for own in known.values()), max(map(abs, errors))
        print(
            f"{figure}: {sum(errors) / total:+.3%} in all; "
            f"a workload is off by at most {largest:.2f} of the {days * 24 / _PER_GPU:.0f} it had"
        )


def main(
    workloads: Annotated[int, typer.Option(min=1)] = 1000,
    days: Annotated[int, typer.Option(min=1)] = 30,
    interval: Annotated[int, typer.Option(min=1, help="Seconds between samples.")] = 300,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run(_measure(workloads, days, interval, Path(folder)), stopped_status=130)


if __name__ == "__main__":
    command(main)()
