"""A server and a batch job, which need only a CUDA driver. Each answers with a line of JSON."""

import ctypes
import json
import random
import select
import sys
import time

from gpuslice_cli.selftest.probe import PTX, call

_PTX_TURNS = 200000
# A batch job queues this much work before it waits, as a training step does.
_STEP_MS = 100


class Kernel:
    """The self-test's kernel, with that many turns of its loop."""

    def __init__(self, turns: int) -> None:
        self._cuda = cuda = ctypes.CDLL("libcuda.so.1")
        context, module, self._function = (ctypes.c_void_p() for _ in range(3))
        call(cuda, "cuInit", 0)
        call(cuda, "cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        call(cuda, "cuCtxSetCurrent", context)
        text = PTX.replace(str(_PTX_TURNS), str(turns)).encode()
        call(cuda, "cuModuleLoadData", ctypes.byref(module), text)
        call(cuda, "cuModuleGetFunction", ctypes.byref(self._function), module, b"work")
        self.run(1)

    def run(self, launches: int) -> float:
        """Returns the milliseconds until that many launches have ended."""
        start, shape = time.perf_counter(), (16, 1, 1, 32, 1, 1, 0)
        for _ in range(launches):
            call(self._cuda, "cuLaunchKernel", self._function, *shape, None, None, None)
        # Unlike a wait for a stream, this one tells the limiter nothing.
        call(self._cuda, "cuCtxSynchronize")
        return (time.perf_counter() - start) * 1000


def _say(answer: object) -> None:
    print(json.dumps(answer), flush=True)


def calibrate() -> None:
    """Says how many turns of the loop take a millisecond."""
    kernel = Kernel(_PTX_TURNS)
    _say(_PTX_TURNS * 100 / min(kernel.run(100) for _ in range(5)))


def serve(turns: int, launches: int, pause_ms: float, requests: int) -> None:
    """Waits for a line, and says how many milliseconds each request took."""
    kernel, chance, times = Kernel(turns), random.Random(0), []
    _say("ready")
    input()
    for _ in range(requests):
        time.sleep(pause_ms * chance.uniform(0.5, 1.5) / 1000)
        times.append(kernel.run(launches))
    _say(times)


def work(turns: int, kernel_ms: float) -> None:
    """Never pauses. For each line, says how many launches a second it has made since the last."""
    kernel, launches = Kernel(turns), max(round(_STEP_MS / kernel_ms), 1)
    _say("ready")
    while True:
        start, done = time.perf_counter(), 0
        while not done or not select.select([sys.stdin], [], [], 0)[0]:
            kernel.run(launches)
            done += launches
        input()
        _say(done / (time.perf_counter() - start))
