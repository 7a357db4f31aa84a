"""Two programs on the first GPU: as the driver shares it, and with 30 and 70 cores.

It runs in a Python that has PyTorch.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.turns.gpu import first_gpu
from benchmarks.turns.loads import KINDS
from tests.limiter.container import Container, build

_PAIRS = (
    *("large:large", "graph:large", "streams:large", "queued:large", "large:small"),
    *("training:training", "large:training", "large:serving"),
)
_MEMORY_MIB = 12000


def _step_seconds(programs: Sequence[Any], kinds: Sequence[str], seconds: float) -> list[float]:
    for program, kind in zip(programs, kinds, strict=True):
        program.tell(f"{kind} {seconds}")
    return [float(program.answer()) for program in programs]


def _start(stack: contextlib.ExitStack, gpu: str) -> list[Any]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    environment, programs = os.environ | {"CUDA_VISIBLE_DEVICES": gpu}, []
    for cores in (0, 0, 30, 70):
        container = Container(folder, build(), [gpu], _MEMORY_MIB, None, cores, environment)
        if not cores:
            container.environment = environment
        programs.append(stack.enter_context(container).python("benchmarks.turns.loads", "work"))
    return programs


def benchmark(pairs: Sequence[str], rounds: int, seconds: float) -> None:
    gpu, model, driver = first_gpu()
    print(f"{model}, driver {driver}. Speeds are percent of that alone and without the limiter.")
    with contextlib.ExitStack() as stack:
        programs = _start(stack, gpu)
        _step_seconds(programs, ["large"] * 4, 0.1)
        alone = {kind: _step_seconds(programs[:1], [kind], 0.7)[0] for kind in KINDS}
        print("A step alone, in ms:", *(f"{kind} {alone[kind] * 1000:.1f}" for kind in KINDS))
        for kinds in (each.split(":") for each in pairs):
            turns = [
                [
                    *_step_seconds(programs[:2], kinds, seconds),
                    *_step_seconds(programs[2:], kinds, seconds),
                ]
                for _ in range(rounds)
            ]
            speeds = [
                f"{100 * alone[kind] / statistics.median(times):.0f}"
                for kind, times in zip(kinds * 2, zip(*turns, strict=True), strict=True)
            ]
            print("{} and {}: driver {} and {}, limiter {} and {}".format(*kinds, *speeds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", default=_PAIRS, help=f"two of {', '.join(KINDS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    benchmark(**vars(parser.parse_args()))
