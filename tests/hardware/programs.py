"""Programs for a real GPU. Each prints one line of JSON for its test."""

import json
import os
import sys
import time

MIB = 1 << 20
STEP_MIB = 128


def say(**facts):
    print(json.dumps(facts), flush=True)


def fill(allocate, size, *refusals):
    """Takes memory until it is refused, and keeps it while the test looks from outside."""
    held = []
    try:
        # Twice the limit, so that a limiter that fails does not empty the GPU.
        while len(held) * STEP_MIB * MIB < 2 * min(size, 8000 * MIB):
            held.append(allocate(STEP_MIB * MIB))
    except refusals:
        pass
    say(size=size // MIB, got=len(held) * STEP_MIB)
    sys.stdin.read()
    os._exit(0)


def fill_torch():
    import torch

    def allocate(size):
        return torch.ones(size, dtype=torch.uint8, device="cuda")

    (torch.ones(512, 512, device="cuda") @ torch.ones(512, 512, device="cuda")).sum().item()
    size = torch.cuda.get_device_properties(0).total_memory
    assert torch.cuda.mem_get_info()[1] == size
    fill(allocate, size, RuntimeError)


def fill_torch_graphs():
    import torch

    # PyTorch aborts if it frees the memory of a graph whose launch was refused.
    captured = []

    def allocate(size):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = torch.ones(size, dtype=torch.uint8, device="cuda")
        captured.append((graph, result))
        graph.replay()
        torch.cuda.synchronize()

    fill(allocate, torch.cuda.mem_get_info()[1], RuntimeError)


def fill_jax():
    import jax

    def allocate(size):
        return jax.numpy.ones(size, "uint8").block_until_ready()

    # JAX takes three quarters of what it finds.
    fill(allocate, jax.devices("gpu")[0].memory_stats()["bytes_limit"] * 4 // 3, Exception)


def fill_cupy():
    import cupy

    size = cupy.cuda.Device().mem_info[1]
    fill(lambda size: cupy.zeros(size, "uint8"), size, cupy.cuda.memory.OutOfMemoryError)


def train():
    """For each line of input, the seconds that a step takes."""
    import torch

    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(32, 256, 512, device="cuda")
    for _ in sys.stdin:
        start = time.perf_counter()
        for _ in range(20):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        torch.cuda.synchronize()
        say(seconds=(time.perf_counter() - start) / 20)


def multiply(as_graph):
    """For each line of input, the products a second over that many seconds."""
    import torch

    one, other, result = (torch.randn(4096, 4096, device="cuda") for _ in range(3))

    def ten():
        for _ in range(10):
            torch.mm(one, other, out=result)

    ten()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ten()
    for line in sys.stdin:
        start, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < float(line):
            (graph.replay if as_graph else ten)()
            torch.cuda.synchronize()
            count += 10
        say(rate=count / seconds)


WAITING_KERNELS = """
extern "C" __global__ void wait_for(volatile int *flag, int value) { while (*flag < value); }
extern "C" __global__ void set(volatile int *flag, int value) { *flag = value; }
"""


def wait_for_a_later_launch():
    """For each line of input, the seconds that a kernel and the one that it waits for take."""
    import cupy

    module, flag = cupy.RawModule(code=WAITING_KERNELS), cupy.zeros(1, "int32")
    kernels = [module.get_function(name) for name in ("wait_for", "set")]
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in kernels]
    for value, _ in enumerate(sys.stdin):
        cupy.cuda.runtime.deviceSynchronize()
        start = time.perf_counter()
        for kernel, stream in zip(kernels, streams, strict=True):
            kernel((1,), (1,), (flag, cupy.int32(value)), stream=stream)
        cupy.cuda.runtime.deviceSynchronize()
        say(seconds=time.perf_counter() - start)
