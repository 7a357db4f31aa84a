"""What NVIDIA's own Python bindings should find in a container of 4000 MiB. Each runs in one."""

import ctypes
import threading

import pynvml
from cuda.bindings import driver as cu

MIB = 1 << 20
REFUSED = cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
DEVICE = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
HOST = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_HOST_NUMA


def ok(answer):
    assert answer[0] == cu.CUresult.CUDA_SUCCESS, answer[0]
    return answer[1] if len(answer) > 1 else None


def enter():
    ok(cu.cuInit(0))
    ok(cu.cuCtxSetCurrent(ok(cu.cuDevicePrimaryCtxRetain(0))))


def free_mib():
    return ok(cu.cuMemGetInfo()) / MIB


def at(properties, location=DEVICE):
    properties.location.type, properties.location.id = location, 0
    return properties


def sizes():
    enter()
    ok(cu.cuMemAlloc(1000 * MIB))
    assert cu.cuMemGetInfo()[1:] == (3000 * MIB, 4000 * MIB)
    assert ok(cu.cuDeviceTotalMem(0)) == 4000 * MIB
    pynvml.nvmlInit()
    ours, other = map(pynvml.nvmlDeviceGetHandleByIndex, (0, 1))
    for version in (None, pynvml.nvmlMemory_v2):
        memory = pynvml.nvmlDeviceGetMemoryInfo(ours, version)
        assert (memory.total, memory.used, memory.free) == (4000 * MIB, 1000 * MIB, 3000 * MIB)
        assert pynvml.nvmlDeviceGetMemoryInfo(other, version).total == 24000 * MIB


def plain_memory():
    enter()
    for allocate, undo in (
        (lambda mib: cu.cuMemAlloc(mib * MIB), cu.cuMemFree),
        (lambda mib: cu.cuMemAlloc(mib * MIB), lambda pointer: cu.cuMemFreeAsync(pointer, 0)),
        (lambda mib: cu.cuMemAllocManaged(mib * MIB, 1), cu.cuMemFree),
        (lambda mib: cu.cuMemAllocPitch(600, mib * 1024, 4), cu.cuMemFree),
    ):
        pointer = ok(allocate(3000))
        assert (free_mib(), allocate(1001)[0]) == (1000, REFUSED)
        ok(undo(pointer))
        assert free_mib() == 4000


def arrays():
    enter()
    deep = cu.CUDA_ARRAY3D_DESCRIPTOR()
    deep.Width, deep.Height, deep.Depth, deep.NumChannels = 1024, 1024, 128, 4
    deep.Format = cu.CUarray_format.CU_AD_FORMAT_FLOAT
    array = ok(cu.cuArray3DCreate(deep))
    assert (free_mib(), cu.cuMipmappedArrayCreate(deep, 3)[0]) == (4000 - 2048, REFUSED)
    ok(cu.cuArrayDestroy(array))
    levels = ok(cu.cuMipmappedArrayCreate(deep, 3))
    assert free_mib() == 4000 - 2048 - 256 - 32
    ok(cu.cuMipmappedArrayDestroy(levels))
    deep.Flags = cu.CUDA_ARRAY3D_SPARSE
    ok(cu.cuArray3DCreate(deep))
    assert free_mib() == 4000


def virtual_memory():
    enter()
    size, base = 1000 * MIB, 1 << 40
    handles = [ok(cu.cuMemCreate(size, at(cu.CUmemAllocationProp()), 0)) for _ in range(3)]
    for number, handle in enumerate(handles):
        ok(cu.cuMemMap(base + number * size, size, 0, handle, 0))
        ok(cu.cuMemRelease(handle))
    assert free_mib() == 1000
    again = ok(cu.cuMemRetainAllocationHandle(base + size))
    ok(cu.cuMemUnmap(base, 3 * size))
    assert free_mib() == 3000
    ok(cu.cuMemRelease(again))
    ok(cu.cuMemCreate(9000 * MIB, at(cu.CUmemAllocationProp(), HOST), 0))
    assert free_mib() == 4000


def virtual_memory_with_no_context():
    answers = []

    def allocate():
        answers.append(cu.cuMemAlloc(MIB)[0])
        answers.extend(cu.cuMemCreate(3000 * MIB, at(cu.CUmemAllocationProp()), 0)[0] for _ in "ab")

    ok(cu.cuInit(0))
    (thread := threading.Thread(target=allocate)).start()
    thread.join()
    assert answers == [cu.CUresult.CUDA_ERROR_INVALID_CONTEXT, 0, REFUSED]


def pools():
    enter()
    default = ok(cu.cuDeviceGetDefaultMemPool(0))
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    ok(cu.cuMemPoolSetAttribute(default, threshold, cu.cuuint64_t(1 << 60)))
    for allocate in (cu.cuMemAllocAsync, lambda n, s: cu.cuMemAllocFromPoolAsync(n, default, s)):
        ok(cu.cuMemFreeAsync(ok(allocate(3200 * MIB, 0)), 0))
        ok(cu.cuStreamSynchronize(0))
        assert free_mib() == 800
        assert allocate(4001 * MIB, 0)[0] == REFUSED
    # What a pool keeps idle gives way.
    ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocAsync(3200 * MIB, 0)), 0))
    pointer = ok(cu.cuMemAlloc(3990 * MIB))
    # It would fit, but the pool grows by 32 MiB.
    assert (cu.cuMemAllocAsync(MIB, 0)[0], free_mib()) == (REFUSED, 10)
    ok(cu.cuMemFree(pointer))

    own, on_host = (
        ok(cu.cuMemPoolCreate(at(cu.CUmemPoolProps(), each))) for each in (DEVICE, HOST)
    )
    ok(cu.cuMemAllocFromPoolAsync(9000 * MIB, on_host, 0))
    ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocFromPoolAsync(3200 * MIB, own, 0)), 0))
    assert free_mib() == 800
    ok(cu.cuMemPoolTrimTo(own, 1600 * MIB))
    assert free_mib() == 2400
    ok(cu.cuMemPoolDestroy(own))
    assert free_mib() == 4000


def destroyed_pools():
    enter()
    pool = ok(cu.cuMemPoolCreate(at(cu.CUmemPoolProps())))
    first, second, idle = (ok(cu.cuMemAllocFromPoolAsync(1024 * MIB, pool, 0)) for _ in range(3))
    ok(cu.cuMemFreeAsync(idle, 0))
    ok(cu.cuMemPoolDestroy(pool))
    assert (free_mib(), cu.cuMemAlloc(2000 * MIB)[0]) == (4000 - 2048, REFUSED)
    ok(cu.cuMemFreeAsync(first, 0))
    assert free_mib() == 4000 - 2048
    ok(cu.cuMemFree(second))
    assert free_mib() == 4000


def refusals_beside_a_capture():
    enter()
    capturing, stream = (ok(cu.cuStreamCreate(0)) for _ in range(2))
    node = cu.CUDA_MEM_ALLOC_NODE_PARAMS()
    at(node.poolProps)
    node.bytesize = 100 * MIB
    ok(cu.cuGraphAddMemAllocNode(graph := ok(cu.cuGraphCreate(0)), None, 0, node))
    ready = ok(cu.cuGraphInstantiate(graph, 0))
    ok(cu.cuMemAlloc(3990 * MIB))
    ok(cu.cuStreamBeginCapture(capturing, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    assert [cu.cuMemAllocAsync(MIB, stream)[0], cu.cuGraphLaunch(ready, stream)[0]] == [REFUSED] * 2
    ok(cu.cuStreamEndCapture(capturing))


def graphs():
    enter()
    stream = ok(cu.cuStreamCreate(0))

    def captured(mib):
        ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
        pointer = ok(cu.cuMemAllocAsync(mib * MIB, stream))
        # Whatever the limiter asks the driver here must not spoil the capture.
        free_mib()
        return ok(cu.cuStreamEndCapture(stream)), pointer

    def built(mib):
        node = cu.CUDA_MEM_ALLOC_NODE_PARAMS()
        at(node.poolProps)
        node.bytesize = mib * MIB
        ok(cu.cuGraphAddMemAllocNode(graph := ok(cu.cuGraphCreate(0)), None, 0, node))
        return graph, node.dptr

    def built_generally(mib):
        node = cu.CUgraphNodeParams()
        node.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEM_ALLOC
        at(node.alloc.poolProps)
        node.alloc.bytesize = mib * MIB
        ok(cu.cuGraphAddNode(graph := ok(cu.cuGraphCreate(0)), None, None, 0, node))
        return graph, node.alloc.dptr

    make = {each.__name__: each for each in (captured, built, built_generally)}[input()]
    graph, its_memory = make(3200)
    ready = ok(cu.cuGraphInstantiate(graph, 0))
    for start in (cu.cuGraphLaunch, cu.cuGraphUpload):
        pointer = ok(cu.cuMemAlloc(1000 * MIB))
        assert (start(ready, stream)[0], free_mib()) == (REFUSED, 3000)
        ok(cu.cuMemFree(pointer))
        ok(start(ready, stream))
        assert free_mib() == 800
        if start is cu.cuGraphLaunch:
            ok(cu.cuMemFree(its_memory))
        ok(cu.cuDeviceGraphMemTrim(0))
        assert free_mib() == 4000


def contexts():
    """On a GPU of 132 multiprocessors."""
    enter()
    enter()
    ok(cu.cuMemAlloc(1000 * MIB))
    assert free_mib() == 3000 - 528
    other = ok(cu.cuCtxCreate(None, 0, 0))
    ok(cu.cuMemAlloc(1500 * MIB))
    assert cu.cuCtxCreate(None, 0, 0)[0] == REFUSED
    ok(cu.cuCtxDestroy(other))
    enter()
    for _ in range(2):
        ok(cu.cuDevicePrimaryCtxRelease(0))
        assert free_mib() == 3000 - 528
    ok(cu.cuDevicePrimaryCtxRelease(0))
    enter()
    ok(cu.cuMemAlloc((4000 - 528) * MIB))
    ok(cu.cuDevicePrimaryCtxReset(0))
    enter()
    assert free_mib() == 4000 - 528


def other_contexts():
    """On the same GPU."""
    driver, made = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    pynvml.nvmlInit()

    def used_mib():
        return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used / MIB

    first, second = (ok(cu.cuGreenCtxCreate(0, 0, 1)) for _ in range(2))
    ok(cu.cuGreenCtxDestroy(first))
    assert used_mib() == 528
    ok(cu.cuGreenCtxDestroy(second))
    assert used_mib() == 0
    assert (driver.cuGLCtxCreate_v2(ctypes.byref(made), 0, 0), used_mib()) == (0, 528)
    ok(cu.cuMemAlloc(3000 * MIB))
    assert (cu.cuGreenCtxCreate(0, 0, 1)[0], used_mib()) == (REFUSED, 3528)


def refusal_in_a_capture():
    enter()
    stream = ok(cu.cuStreamCreate(0))
    ok(cu.cuMemAlloc(3000 * MIB))
    ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    assert cu.cuMemAllocAsync(1001 * MIB, stream)[0] == REFUSED
    ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocAsync(992 * MIB, stream)), stream))
    ok(cu.cuGraphLaunch(ok(cu.cuGraphInstantiate(ok(cu.cuStreamEndCapture(stream)), 0)), stream))
    # The memory of a graph that has ended can be used again.
    ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    ok(cu.cuMemAllocAsync(992 * MIB, stream))
    ok(cu.cuStreamEndCapture(stream))


def unified_memory():
    pynvml.nvmlInit()
    memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0))
    assert (memory.total, memory.free) == (4000 * MIB, 4000 * MIB)


def signatures_to_come():
    """A function that the limiter does not know stays the driver's own."""
    address = ok(cu.cuGetProcAddress(b"cuMemAlloc", 99000, 0))
    assert ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(address)(1234) == 1234
    assert not ok(cu.cuGetProcAddress(b"", 12000, 0))
