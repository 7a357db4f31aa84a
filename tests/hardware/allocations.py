"""Fills a real GPU with one kind of memory after another, through NVIDIA's own bindings."""

import functools
import math
import sys
import threading

from cuda.bindings import driver as cu

from tests.hardware.programs import MIB, say

STEP = 64 * MIB
REFUSED = cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY


def ok(answer):
    if answer[0] == REFUSED:
        raise MemoryError
    assert answer[0] == cu.CUresult.CUDA_SUCCESS, answer[0]
    return answer[1] if len(answer) > 1 else None


def on_the_gpu(properties):
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    return properties


def pinned(properties):
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    return on_the_gpu(properties)


@functools.cache
def stream():
    return ok(cu.cuStreamCreate(0))


# Each of these takes some memory, and gives its size and the calls that free it.
def plain(size=STEP):
    pointer = ok(cu.cuMemAlloc(size))
    return size, lambda: ok(cu.cuMemFree(pointer))


def just_over_a_page():
    return plain(2 * MIB + 4096)


def just_over_half_a_page():
    return plain(MIB + 4096)


def a_third_of_a_page():
    return plain(700 * 1024)


def managed():
    pointer = ok(cu.cuMemAllocManaged(STEP, 1))
    ok(cu.cuMemsetD8(pointer, 1, STEP))
    return STEP, lambda: ok(cu.cuMemFree(pointer))


def odd_managed():
    pointer = ok(cu.cuMemAllocManaged(size := MIB + 4096, 1))
    ok(cu.cuMemsetD8(pointer, 1, size))
    return size, lambda: ok(cu.cuMemFree(pointer))


def pitched():
    pointer = ok(cu.cuMemAllocPitch(600, STEP // 1024, 4))
    return STEP, lambda: ok(cu.cuMemFree(pointer))


def array(extent=(512, 512, 16)):
    shape = cu.CUDA_ARRAY3D_DESCRIPTOR()
    shape.Width, shape.Height, shape.Depth, shape.NumChannels = *extent, 4
    shape.Format = cu.CUarray_format.CU_AD_FORMAT_FLOAT
    made = ok(cu.cuArray3DCreate(shape))
    return 16 * math.prod(extent), lambda: ok(cu.cuArrayDestroy(made))


def odd_array():
    return array((65, 65, 17))


def virtual():
    properties = on_the_gpu(cu.CUmemAllocationProp())
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    handle = ok(cu.cuMemCreate(STEP, properties, 0))
    address = ok(cu.cuMemAddressReserve(STEP, 0, 0, 0))
    ok(cu.cuMemMap(address, STEP, 0, handle, 0))
    ok(cu.cuMemRelease(handle))
    return STEP, lambda: ok(cu.cuMemUnmap(address, STEP))


def default_pool():
    pointer = ok(cu.cuMemAllocAsync(STEP, stream()))
    return STEP, lambda: ok(cu.cuMemFreeAsync(pointer, stream()))


@functools.cache
def _pool():
    return ok(cu.cuMemPoolCreate(pinned(cu.CUmemPoolProps())))


def own_pool():
    pointer = ok(cu.cuMemAllocFromPoolAsync(STEP, _pool(), stream()))
    return STEP, lambda: ok(cu.cuMemFreeAsync(pointer, stream()))


def destroyed_pool():
    pool = ok(cu.cuMemPoolCreate(pinned(cu.CUmemPoolProps())))
    try:
        pointer = ok(cu.cuMemAllocFromPoolAsync(STEP, pool, stream()))
    finally:
        ok(cu.cuMemPoolDestroy(pool))
    return STEP, lambda: ok(cu.cuMemFreeAsync(pointer, stream()))


def graph():
    node = cu.CUDA_MEM_ALLOC_NODE_PARAMS()
    pinned(node.poolProps)
    node.bytesize = STEP
    ok(cu.cuGraphAddMemAllocNode(built := ok(cu.cuGraphCreate(0)), None, 0, node))
    ok(cu.cuGraphLaunch(ready := ok(cu.cuGraphInstantiate(built, 0)), stream()))

    def free():
        ok(cu.cuMemFree(node.dptr))
        ok(cu.cuGraphExecDestroy(ready))
        ok(cu.cuGraphDestroy(built))

    return STEP, free


def context():
    primary = ok(cu.cuCtxGetCurrent())
    made = ok(cu.cuCtxCreate(None, 0, 0))
    ok(cu.cuCtxSetCurrent(primary))

    def free():
        ok(cu.cuCtxDestroy(made))
        ok(cu.cuCtxSetCurrent(primary))

    return 0, free


def refusals_beside_a_capture():
    """Prints what a graph's launch answers at the limit, and then another thread's capture."""
    ok(cu.cuInit(0))
    ok(cu.cuCtxSetCurrent(primary := ok(cu.cuDevicePrimaryCtxRetain(0))))
    capturing, codes = ok(cu.cuStreamCreate(1)), []
    node = cu.CUDA_MEM_ALLOC_NODE_PARAMS()
    pinned(node.poolProps)
    node.bytesize = STEP
    ok(cu.cuGraphAddMemAllocNode(built := ok(cu.cuGraphCreate(0)), None, 0, node))
    ready, other = ok(cu.cuGraphInstantiate(built, 0)), stream()
    plain(ok(cu.cuMemGetInfo()) - 10 * MIB)

    def allocate():
        ok(cu.cuCtxSetCurrent(primary))
        codes.append(cu.cuGraphLaunch(ready, other)[0])

    ok(cu.cuStreamBeginCapture(capturing, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    (thread := threading.Thread(target=allocate)).start()
    thread.join()
    say(codes=[*map(int, codes), int(cu.cuStreamEndCapture(capturing)[0])])


def last_error(limit_mib):
    from cuda.bindings import runtime

    say(codes=[int(runtime.cudaMalloc(limit_mib * MIB)[0]), int(runtime.cudaGetLastError()[0])])


def fill(kind, limit_mib):
    """After each line of input it goes on: it starts, fills its limit, and frees all again."""
    ok(cu.cuInit(0))
    ok(cu.cuCtxSetCurrent(ok(cu.cuDevicePrimaryCtxRetain(0))))
    say()
    held = []
    for _ in sys.stdin:
        if held:
            while held:
                held.pop()[1]()
            ok(cu.cuCtxSynchronize())
            ok(cu.cuDeviceGraphMemTrim(0))
        else:
            _take(globals()[kind], held, limit_mib * MIB)
            ok(cu.cuCtxSynchronize())
        say(got=sum(size for size, _ in held) // MIB)


def _take(allocate, held, limit):
    # A limiter that fails must not empty the GPU.
    taken = 0
    try:
        while taken < 2 * limit:
            held.append(allocate())
            taken += held[-1][0] or 512 * MIB
    except MemoryError:
        pass
