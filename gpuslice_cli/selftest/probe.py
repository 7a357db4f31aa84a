"""What each of the two pods runs: it fills its limit, works until it is told to stop, and reports.

The pod gets this file's text as its command, so it must run alone in any Python from 3.8 on.
"""

from __future__ import annotations

import ctypes
import json
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

STEP_MIB = 32
# Drivers round this size up the most.
_ODD_BYTES = (1 << 20) + 4096
# Where the pod has the node's folder with ROCm.
NODE_ROCM = "/node-rocm"
_LAUNCHES = 16
_SAMPLE_SECONDS = 0.25
# The kubelet keeps 4096 bytes of the report.
_SAMPLES = 150

# Each kernel does a fixed amount of arithmetic. The store keeps the compiler from dropping it.
PTX = """
.version 6.0
.target sm_50
.address_size 64
.visible .global .f32 result;
.visible .entry work()
{
    .reg .f32 x;
    .reg .u32 turns;
    .reg .pred again;
    mov.u32 turns, %tid.x;
    cvt.rn.f32.u32 x, turns;
    mov.u32 turns, 200000;
LOOP:
    fma.rn.f32 x, x, 0f3F7FBE77, 0f3F800000;
    sub.u32 turns, turns, 1;
    setp.ne.u32 again, turns, 0;
    @again bra LOOP;
    st.global.f32 [result], x;
    ret;
}
"""
HIP_SOURCE = """
__device__ float result;
extern "C" __global__ void work() {
    float x = threadIdx.x;
    for (int turn = 0; turn < 20000; turn++) x = x * 0.999f + 1;
    if (x < 0) result = x;
}
"""


class Refused(Exception):
    def __init__(self, name: str, code: int) -> None:
        super().__init__(f"{name} answered {code}")
        self.code = code


class NoHip(Exception):
    pass


def call(library: ctypes.CDLL, name: str, *arguments: object) -> None:
    if code := getattr(library, name)(*arguments):
        raise Refused(name, code)


def find_hip() -> str:
    """The image's own copy comes before the node's."""
    places = [(each, "") for each in os.environ.get("LD_LIBRARY_PATH", "").split(":")]
    places += [("/opt", "rocm*/lib/"), ("/usr", "lib*/"), ("/usr/lib", "*-linux-gnu/")]
    places += [(each, within) for each in sys.path for within in ("torch/lib/", "_rocm*/lib/")]
    for folder, within in [*places, (NODE_ROCM, "lib/"), (NODE_ROCM, "rocm*/lib/")]:
        if folder and (found := sorted(Path(folder).glob(f"{within}libamdhip64.so*"))):
            return str(found[-1])
    raise NoHip


def compile_for_amd(hip: str, *options: bytes) -> bytes:
    """With no options, it compiles for the current GPU."""
    compiler = ctypes.CDLL(str(max(Path(hip).parent.glob("libhiprtc.so*"), default=hip)))
    program, size = c_void_p(), c_size_t()
    call(
        compiler, "hiprtcCreateProgram", byref(program), HIP_SOURCE.encode(), b"work", 0, None, None
    )
    call(
        compiler, "hiprtcCompileProgram", program, len(options), (c_char_p * len(options))(*options)
    )
    call(compiler, "hiprtcGetCodeSize", program, byref(size))
    call(compiler, "hiprtcGetCode", program, code := ctypes.create_string_buffer(size.value))
    return code.raw


def _take(allocate: Callable[[], c_void_p], most: int) -> tuple[list[c_void_p], int]:
    """Allocates until that fails, but no more often than that. Gives the error's code, or 0."""
    held: list[c_void_p] = []
    try:
        while len(held) < most:
            held.append(allocate())
    except Refused as refusal:
        return held, refusal.code
    return held, 0


def _on_the_gpu() -> ctypes.Array[c_uint64]:
    """Returns the parameters of an allocation node, which begin with those of a pool."""
    pinned = device = 1
    return (c_uint64 * 15)(pinned, device)


class Gpu:
    def __init__(self, vendor: str) -> None:
        self._is_amd = vendor == "amd"
        self._path = find_hip() if self._is_amd else "libcuda.so.1"
        self._library = ctypes.CDLL(self._path)
        self._kernel, context = c_void_p(), c_void_p()
        self._call("cuInit", "hipInit", 0)
        if not self._is_amd:
            call(self._library, "cuDevicePrimaryCtxRetain", byref(context), 0)
            call(self._library, "cuCtxSetCurrent", context)

    def _call(self, in_cuda: str, in_hip: str, *arguments: object) -> None:
        call(self._library, in_hip if self._is_amd else in_cuda, *arguments)

    def memory(self) -> dict[str, Any]:
        free, size, total = c_size_t(), c_size_t(), c_size_t()
        self._call("cuMemGetInfo_v2", "hipMemGetInfo", byref(free), byref(size))
        self._call("cuDeviceTotalMem_v2", "hipDeviceTotalMem", byref(total), 0)
        return {"sizes": [size.value >> 20, total.value >> 20], "free": free.value >> 20}

    def _allocate(self, size: int) -> c_void_p:
        self._call("cuMemAlloc_v2", "hipMalloc", byref(pointer := c_void_p()), c_size_t(size))
        return pointer

    def _plain(self) -> c_void_p:
        pointer = self._allocate(STEP_MIB << 20)
        self._call("cuMemsetD8_v2", "hipMemsetD8", pointer, 1, c_size_t(STEP_MIB << 20))
        return pointer

    def _in_a_destroyed_pool(self) -> c_void_p:
        pool, pointer = c_void_p(), c_void_p()
        self._call("cuMemPoolCreate", "hipMemPoolCreate", byref(pool), _on_the_gpu())
        try:
            asked = byref(pointer), c_size_t(STEP_MIB << 20), pool, None
            self._call("cuMemAllocFromPoolAsync", "hipMallocFromPoolAsync", *asked)
        finally:
            self._call("cuMemPoolDestroy", "hipMemPoolDestroy", pool)
        return pointer

    def _in_a_graph(self) -> c_void_p:
        graph, ready, node = c_void_p(), c_void_p(), _on_the_gpu()
        node[13] = STEP_MIB << 20
        for name, *arguments in (
            ("GraphCreate", byref(graph), 0),
            ("GraphAddMemAllocNode", byref(c_void_p()), graph, None, c_size_t(0), node),
            ("GraphInstantiateWithFlags", byref(ready), graph, c_uint64(0)),
            ("GraphLaunch", ready, None),
        ):
            self._call(f"cu{name}", f"hip{name}", *arguments)
        return c_void_p(node[14])

    def _synchronize(self) -> None:
        self._call("cuStreamSynchronize", "hipStreamSynchronize", None)

    def _free(self, held: list[c_void_p], kept: int = 0) -> None:
        self._synchronize()
        while len(held) > kept:
            self._call("cuMemFree_v2", "hipFree", held.pop())

    def try_kinds(self, limit_mib: int) -> dict[str, tuple[int, int]]:
        """Returns by kind of memory the MiB that it got and the code of the refusal."""
        results = {}
        for kind, allocate in (("pools", self._in_a_destroyed_pool), ("graphs", self._in_a_graph)):
            held, refusal = _take(allocate, limit_mib // STEP_MIB + 1)
            results[kind] = len(held) * STEP_MIB, refusal
            self._free(held)
        if results["graphs"][0]:
            self._call("cuDeviceGraphMemTrim", "hipDeviceGraphMemTrim", 0)
        return results

    def fill(self, limit_mib: int) -> dict[str, Any]:
        held, refusal = _take(self._plain, limit_mib // STEP_MIB + 1)
        got = len(held) * STEP_MIB
        # What is past the limit may be a neighbour's.
        self._free(held, len(held) // 2 if refusal else limit_mib // STEP_MIB // 4)
        # Only the agent's measurement can show what these really take.
        odd, _ = _take(lambda: self._allocate(_ODD_BYTES), got // 2 if refusal else 0)
        return {"got": got, "held": len(held) * STEP_MIB, "odd": len(odd), "refusal": refusal}

    def load_kernel(self) -> None:
        self._code = compile_for_amd(self._path) if self._is_amd else PTX.encode()
        self._call("cuModuleLoadData", "hipModuleLoadData", byref(module := c_void_p()), self._code)
        self._call(
            "cuModuleGetFunction", "hipModuleGetFunction", byref(self._kernel), module, b"work"
        )

    def work(self) -> None:
        # NVIDIA's GPUs are shared by time. AMD's are shared by compute units, so all must be busy.
        blocks, threads = (4096, 256) if self._is_amd else (16, 32)
        launch = self._kernel, blocks, 1, 1, threads, 1, 1, 0, None, None, None
        for _ in range(_LAUNCHES):
            self._call("cuLaunchKernel", "hipModuleLaunchKernel", *launch)
        self._synchronize()


def _is_told(stop_file: Path) -> bool:
    return bool(stop_file.read_text())


def _work_until_told(gpu: Gpu, stop_file: Path) -> list[tuple[int, int]]:
    """Returns the latest samples of the node's clock, in ms, and of the work done by then."""
    samples: deque[tuple[int, int]] = deque(maxlen=_SAMPLES)
    done = 0
    while not _is_told(stop_file):
        until = time.monotonic() + _SAMPLE_SECONDS
        while time.monotonic() < until:
            gpu.work()
            done += 1
        samples.append((int(time.monotonic() * 1000), done))
    return list(samples)


def _run(report: dict[str, Any], vendor: str, limit: int, computes: bool, stop_file: Path) -> None:
    gpu = Gpu(vendor)
    try:
        # A kernel needs memory of its own, so it comes first.
        if computes:
            gpu.load_kernel()
            gpu.work()
    except (Refused, OSError, AttributeError) as error:
        report["kernel_error"], computes = str(error)[:500], False
    report.update(gpu.memory())
    report["kinds"] = gpu.try_kinds(limit)
    report.update(gpu.fill(limit))
    print("holding", flush=True)
    if computes:
        report["progress"] = _work_until_told(gpu, stop_file)
    while not _is_told(stop_file):
        time.sleep(_SAMPLE_SECONDS)


def main(vendor: str, limit_mib: str, cores: str, stop_file: str, report_file: str) -> None:
    report: dict[str, Any] = {"has_limiter": "libgpuslice" in Path("/proc/self/maps").read_text()}
    try:
        _run(report, vendor, int(limit_mib), int(cores) > 0, Path(stop_file))
    except NoHip:
        report["lacks_hip"] = True
    except (Refused, OSError, AttributeError) as error:
        report["error"] = str(error)[:500]
    Path(report_file).write_text(json.dumps(report, separators=(",", ":")))


if __name__ == "__main__":
    main(*sys.argv[1:])
