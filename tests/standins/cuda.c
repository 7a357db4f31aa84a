/* libcuda.so.1. NVIDIA's header checks every signature and layout. A kernel is its length in ns. */
#define __CUDA_API_VERSION_INTERNAL
#include "engine.h"

#include <cuda.h>

struct CUctx_st { int device, retained; CUdeviceptr unused; };
static struct CUctx_st primaries[MAX_GPUS];
static __thread CUcontext current;

#define IN_CONTEXT if (!current) return CUDA_ERROR_INVALID_CONTEXT
#define ANSWER(to, value) return *(to) = (value), CUDA_SUCCESS
/* Two functions with two addresses, as in the real driver. */
#define TWINS(name, parameters, ...) \
    CUresult name parameters { __VA_ARGS__; } CUresult name##_ptsz parameters { __VA_ARGS__; }

static int device_in(const CUmemLocation *at) { return at->type == CU_MEM_LOCATION_TYPE_DEVICE ? at->id : -1; }
static int device_of(CUstream stream) { return (uintptr_t)stream > 2 ? ((struct stream *)stream)->gpu : current->device; }
static size_t element(CUarray_format format, unsigned channels) { return channels * (format == CU_AD_FORMAT_FLOAT ? 4 : 1); }

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *to) { ANSWER(to, CUDA_VERSION); }
CUresult cuDeviceGetCount(int *to) { ANSWER(to, machine->count); }
CUresult cuDeviceGet(CUdevice *to, int ordinal) { ANSWER(to, ordinal); }
CUresult cuDeviceTotalMem_v2(size_t *to, CUdevice device) { ANSWER(to, gpu_at(device)->total - gpu_at(device)->reserved); }

CUresult cuDeviceGetAttribute(int *to, CUdevice_attribute which, CUdevice device) {
    if (which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) ANSWER(to, gpu_at(device)->multiprocessors);
    if (which == CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR) ANSWER(to, 2048);
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetUuid_v2(CUuuid *to, CUdevice device) {
    const char *text = gpu_at(device)->uuid + strlen("GPU-");
    for (int at = 0; at < 16; at++, text += 2) sscanf(text += *text == '-', "%2hhx", &to->bytes[at]);
    return CUDA_SUCCESS;
}

static CUresult open_context(CUcontext context, CUdevice device) {
    void *own;
    context->device = device;
    return allocate(&own, device, gpu_at(device)->multiprocessors * (4 << 20), context);
}

CUresult cuCtxCreate_v2(CUcontext *to, unsigned flags, CUdevice device) { return open_context(*to = current = calloc(1, sizeof **to), device); }
CUresult cuCtxCreate_v3(CUcontext *to, CUexecAffinityParam *all, int count, unsigned flags, CUdevice device) { return cuCtxCreate_v2(to, flags, device); }
CUresult cuCtxCreate_v4(CUcontext *to, CUctxCreateParams *how, unsigned flags, CUdevice device) { return cuCtxCreate_v2(to, flags, device); }
CUresult cuCtxDestroy_v2(CUcontext context) { release_all_of(context); current = NULL; return free(context), CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { ANSWER(&current, context); }
CUresult cuCtxGetCurrent(CUcontext *to) { ANSWER(to, current); }
CUresult cuCtxGetDevice(CUdevice *to) { IN_CONTEXT; ANSWER(to, current->device); }

CUresult cuDevicePrimaryCtxRetain(CUcontext *to, CUdevice device) {
    *to = &primaries[device];
    return __atomic_fetch_add(&primaries[device].retained, 1, 5) ? CUDA_SUCCESS : open_context(*to, device);
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) { release_all_of(&primaries[device]); ANSWER(&primaries[device].retained, 0); }
CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) { return --primaries[device].retained ? CUDA_SUCCESS : cuDevicePrimaryCtxReset_v2(device); }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) { ANSWER(active, primaries[device].retained > 0); }

CUresult cuGLCtxCreate_v2(CUcontext *to, unsigned flags, CUdevice device) { return cuCtxCreate_v2(to, flags, device); }
CUresult cuGreenCtxCreate(CUgreenCtx *to, CUdevResourceDesc part, CUdevice device, unsigned flags) { return cuDevicePrimaryCtxRetain((CUcontext *)to, device); }
CUresult cuGreenCtxDestroy(CUgreenCtx context) { return cuDevicePrimaryCtxRelease_v2(((CUcontext)context)->device); }

/* Plain memory comes in pages of 2 MiB, and allocations of up to half a page share one. */
enum { PAGE = 2 << 20, SLAB_SHIFT = 40, FIRST_SLAB = 1 << 16, MAX_SLABS = 1 << 14 };
static struct memory *slabs[MAX_SLABS];
static struct memory **slab_at(CUdeviceptr pointer) { return pointer >> SLAB_SHIFT >= FIRST_SLAB ? &slabs[(pointer >> SLAB_SHIFT) - FIRST_SLAB] : NULL; }

static CUresult in_slab(CUdeviceptr *to, size_t bytes) {
    static unsigned next;
    LOCKED;
    bool is_small = bytes <= PAGE / 2;
    if (!to || bytes >> 60) return to ? NO_MEMORY : INVALID;
    struct memory **open = slab_at(current->unused);
    if (is_small && open && *open && (current->unused & (2 * PAGE - 1)) + bytes <= PAGE && (*open)->is_shared && (*open)->owner == current) {
        (*open)->references++;
        *to = current->unused;
    } else {
        size_t size = (bytes + PAGE - 1) / PAGE * PAGE;
        if (take(current->device, size)) return NO_MEMORY;
        while (slabs[++next % MAX_SLABS]) {}
        struct memory **slab = &slabs[next % MAX_SLABS];
        *slab = record(current->device, size, NULL, current);
        (*slab)->listed = slab;
        (*slab)->is_shared = is_small;
        *to = (CUdeviceptr)(FIRST_SLAB + next % MAX_SLABS) << SLAB_SHIFT;
    }
    if (is_small) current->unused = *to + (bytes + 511) / 512 * 512;
    return OK;
}

static struct memory *memory_at(CUdeviceptr pointer) { return slab_at(pointer) ? *slab_at(pointer) : (void *)pointer; }

CUresult cuPointerGetAttribute(void *to, CUpointer_attribute which, CUdeviceptr pointer) {
    if (which == CU_POINTER_ATTRIBUTE_MAPPING_SIZE) ANSWER((size_t *)to, memory_at(pointer)->bytes);
    if (which == CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR) ANSWER((CUdeviceptr *)to, pointer >> SLAB_SHIFT << SLAB_SHIFT);
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemGetAllocationGranularity(size_t *to, const CUmemAllocationProp *as, CUmemAllocationGranularity_flags flags) { ANSWER(to, PAGE); }
CUresult cuMemGetInfo_v2(size_t *free, size_t *size) { IN_CONTEXT; *free = free_on(current->device, 1); return cuDeviceTotalMem_v2(size, current->device); }
CUresult cuMemAlloc_v2(CUdeviceptr *to, size_t bytes) { IN_CONTEXT; return in_slab(to, bytes); }
CUresult cuMemAllocManaged(CUdeviceptr *to, size_t bytes, unsigned flags) { return cuMemAlloc_v2(to, bytes); }
CUresult cuMemFree_v2(CUdeviceptr pointer) { IN_CONTEXT; return pointer & 1 ? release_from_graph((void *)(pointer - 1)) : release(memory_at(pointer)); }

CUresult cuMemAllocPitch_v2(CUdeviceptr *to, size_t *pitch, size_t width, size_t rows, unsigned element) {
    *pitch = (width + 511) / 512 * 512;
    return cuMemAlloc_v2(to, *pitch * rows);
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *to, const CUDA_ARRAY3D_DESCRIPTOR *as, unsigned levels) {
    size_t bytes = levels_size(as->Width, as->Height, as->Depth, element(as->Format, as->NumChannels), levels);
    return as->Flags & CUDA_ARRAY3D_SPARSE ? allocate(to, -1, 0, current) : cuMemAlloc_v2((CUdeviceptr *)to, bytes);
}

CUresult cuArray3DCreate_v2(CUarray *to, const CUDA_ARRAY3D_DESCRIPTOR *as) { return cuMipmappedArrayCreate((void *)to, as, 1); }
CUresult cuArrayCreate_v2(CUarray *to, const CUDA_ARRAY_DESCRIPTOR *as) { return cuMemAlloc_v2((void *)to, as->Width * as->Height * element(as->Format, as->NumChannels)); }
CUresult cuArrayDestroy(CUarray array) { return release(memory_at((uintptr_t)array)); }
CUresult cuMipmappedArrayDestroy(CUmipmappedArray array) { return release(memory_at((uintptr_t)array)); }

CUresult cuMemCreate(CUmemGenericAllocationHandle *to, size_t bytes, const CUmemAllocationProp *as, unsigned long long flags) { return allocate(to, device_in(&as->location), bytes, NULL); }
CUresult cuMemAddressReserve(CUdeviceptr *to, size_t bytes, size_t alignment, CUdeviceptr at, unsigned long long flags) { static _Atomic CUdeviceptr end = 1ull << 44; ANSWER(to, (end += bytes) - bytes); }
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return release((void *)handle); }
CUresult cuMemMap(CUdeviceptr at, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) { return map((void *)at, bytes, (void *)handle); }
CUresult cuMemUnmap(CUdeviceptr at, size_t bytes) { return unmap((char *)at, bytes); }
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *to, void *at) { return retain(to, at); }

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *to, CUdevice device) { *to = (void *)&default_pools[device]; return check_for_capture(); }
CUresult cuDeviceGetMemPool(CUmemoryPool *to, CUdevice device) { return cuDeviceGetDefaultMemPool(to, device); }
CUresult cuMemPoolCreate(CUmemoryPool *to, const CUmemPoolProps *as) { return create_pool(to, device_in(&as->location)); }
CUresult cuMemPoolDestroy(CUmemoryPool pool) { return destroy_pool(pool); }
CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t kept) { return trim(pool, kept); }
CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute which, void *value) { ANSWER(&((struct pool *)pool)->kept, *(int64_t *)value); }
CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute which, void *to) { return tell(to, pool, which == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, which == CU_MEMPOOL_ATTR_USED_MEM_CURRENT); }
TWINS(cuMemAllocAsync, (CUdeviceptr *to, size_t bytes, CUstream stream), return from_pool(to, bytes, &default_pools[device_of(stream)], stream))
TWINS(cuMemAllocFromPoolAsync, (CUdeviceptr *to, size_t bytes, CUmemoryPool pool, CUstream stream), return from_pool(to, bytes, pool, stream))
TWINS(cuMemFreeAsync, (CUdeviceptr pointer, CUstream stream), return capture_of(stream) ? (capture_of(stream)->frees = 1, OK) : cuMemFree_v2(pointer))

CUresult cuStreamCreate(CUstream *to, unsigned flags) { IN_CONTEXT; return create_stream(to, current->device); }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) { return swap_mode(mode); }
CUresult cuCtxSynchronize(void) { wait_until_queued(current->device, 0); return shrink_pools(); }
TWINS(cuStreamGetDevice, (CUstream stream, CUdevice *to), ANSWER(to, device_of(stream)))
TWINS(cuStreamSynchronize, (CUstream stream), return check_for_capture() ?: cuCtxSynchronize())
TWINS(cuStreamQuery, (CUstream stream), return check_for_capture() ?: queue_work(device_of(stream), 0) || is_waiting() ? CUDA_ERROR_NOT_READY : OK)
TWINS(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus *to), ANSWER(to, capture_of(stream) != NULL))
TWINS(cuStreamBeginCapture_v2, (CUstream stream, CUstreamCaptureMode mode), return begin_capture(stream))
TWINS(cuStreamEndCapture, (CUstream stream, CUgraph *to), return end_capture(stream, to))

/* An event is the work that its process will have done by then. */
struct CUevent_st { int device; int64_t done_at; bool is_behind_waiter; };
CUresult cuEventCreate(CUevent *to, unsigned flags) { IN_CONTEXT; ANSWER(to, calloc(1, sizeof **to)); }
CUresult cuEventDestroy_v2(CUevent event) { return free(event), CUDA_SUCCESS; }
CUresult cuEventQuery(CUevent event) { return check_for_capture() ?: work_done(event->device, 0) < event->done_at || (event->is_behind_waiter && is_waiting()) ? CUDA_ERROR_NOT_READY : OK; }
CUresult cuEventRecord(CUevent event, CUstream stream) { ANSWER(event, ((struct CUevent_st){device_of(stream), work_done(device_of(stream), 1), is_waiting()})); }
long standin_stalls(void) { return stalls; }

CUresult cuGraphCreate(CUgraph *to, unsigned flags) { return create_graph(to); }
CUresult cuGraphInstantiateWithFlags(CUgraphExec *to, CUgraph graph, unsigned long long flags) { ANSWER(to, (CUgraphExec)graph); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return CUDA_SUCCESS; }
CUresult cuGraphDestroy(CUgraph graph) { return CUDA_SUCCESS; }
CUresult cuDeviceGraphMemTrim(CUdevice device) { return trim(&graph_pools[device], 0); }
CUresult cuDeviceGetGraphMemAttribute(CUdevice device, CUgraphMem_attribute which, void *to) { return tell(to, &graph_pools[device], which == CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, 0); }

CUresult cuGraphAddMemAllocNode(CUgraphNode *to, CUgraph graph, const CUgraphNode *after, size_t count, CUDA_MEM_ALLOC_NODE_PARAMS *as) {
    as->dptr = (CUdeviceptr)graph + 1;
    return plan(graph, device_in(&as->poolProps.location), as->bytesize);
}

CUresult cuGraphAddNode_v2(CUgraphNode *to, CUgraph graph, const CUgraphNode *after, const CUgraphEdgeData *edges, size_t count, CUgraphNodeParams *as) {
    as->alloc.dptr = (CUdeviceptr)graph + 1;
    return plan(graph, device_in(&as->alloc.poolProps.location), as->alloc.bytesize);
}

#define SHAPE unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz, unsigned shared
#define RUN(stream, work) IN_CONTEXT; return run(current->device, stream, (intptr_t)(work))
TWINS(cuGraphUpload, (CUgraphExec graph, CUstream stream), return upload(graph, 0))
TWINS(cuGraphLaunch, (CUgraphExec graph, CUstream stream), if (upload(graph, 1)) return CUDA_ERROR_OUT_OF_MEMORY; RUN(stream, ((struct graph *)graph)->work))
TWINS(cuLaunchKernel, (CUfunction kernel, SHAPE, CUstream stream, void **arguments, void **extra), RUN(stream, kernel))
TWINS(cuLaunchCooperativeKernel, (CUfunction kernel, SHAPE, CUstream stream, void **arguments), RUN(stream, kernel))
TWINS(cuLaunchKernelEx, (const CUlaunchConfig *how, CUfunction kernel, void **arguments, void **extra), RUN(how->hStream, kernel))

CUresult cuModuleLoadData(CUmodule *to, const void *text) { IN_CONTEXT; ANSWER(to, (CUmodule)strdup(text)); }

/* A turn of the self-test's loop takes 2.5 ns. */
CUresult cuModuleGetFunction(CUfunction *to, CUmodule text, const char *name) {
    const char *loop = strstr((char *)text, "mov.u32 turns, ");
    long turns = 200000;
    while (loop && sscanf(loop, "mov.u32 turns, %ld", &turns) < 1) loop = strstr(loop + 1, "mov.u32 turns, ");
    *to = (CUfunction)(turns * 5 / 2);
    return strstr((char *)text, name) ? OK : CUDA_ERROR_NOT_FOUND;
}

CUresult cuMemsetD8_v2(CUdeviceptr at, unsigned char value, size_t bytes) { return bytes > memory_at(at)->bytes ? INVALID : OK; }
CUresult cuLaunch(CUfunction kernel) { RUN(NULL, kernel); }
CUresult cuLaunchGrid(CUfunction kernel, int x, int y) { RUN(NULL, kernel); }
CUresult cuLaunchGridAsync(CUfunction kernel, int x, int y, CUstream stream) { RUN(stream, kernel); }

CUresult standin_allocate(CUdeviceptr *to, size_t bytes) { return cuMemAlloc_v2(to, bytes); }

/* Nothing promises that cuGetProcAddress gives the exported function, or a signature of today's. */
static CUresult unexported_alloc(CUdeviceptr *to, size_t bytes) { return cuMemAlloc_v2(to, bytes); }
static CUresult future_alloc(int number) { return number; }

#define ONE(name) {#name, 0, name, name}
#define TWO(name) {#name, 0, name, name##_ptsz}
#define SINCE(version, name, function) {#name, version, function, function}
static const struct { const char *name; int since; void *legacy, *per_thread; } functions[] = {
    SINCE(99000, cuMemAlloc, future_alloc), SINCE(3020, cuMemAlloc, unexported_alloc),
    SINCE(12000, cuGetProcAddress, cuGetProcAddress_v2), SINCE(11030, cuGetProcAddress, cuGetProcAddress),
    SINCE(12050, cuCtxCreate, cuCtxCreate_v4), SINCE(11040, cuCtxCreate, cuCtxCreate_v3), SINCE(3020, cuCtxCreate, cuCtxCreate_v2),
    SINCE(13000, cuCtxGetDevice, NULL), SINCE(13000, cuCtxSynchronize, NULL), SINCE(13040, cuGraphAddNode, NULL),
    SINCE(12030, cuGraphAddNode, cuGraphAddNode_v2), SINCE(11040, cuDeviceGetUuid, cuDeviceGetUuid_v2),
    SINCE(3020, cuDeviceTotalMem, cuDeviceTotalMem_v2), SINCE(4000, cuCtxDestroy, cuCtxDestroy_v2),
    SINCE(11000, cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset_v2), SINCE(11000, cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2),
    SINCE(3020, cuMemGetInfo, cuMemGetInfo_v2), SINCE(3020, cuMemFree, cuMemFree_v2), SINCE(3020, cuMemAllocPitch, cuMemAllocPitch_v2),
    SINCE(3020, cuArrayCreate, cuArrayCreate_v2), SINCE(3020, cuArray3DCreate, cuArray3DCreate_v2),
    {"cuStreamBeginCapture", 10010, cuStreamBeginCapture_v2, cuStreamBeginCapture_v2_ptsz},
    ONE(cuInit), ONE(cuDriverGetVersion), ONE(cuDeviceGetCount), ONE(cuDeviceGet), ONE(cuDeviceGetAttribute),
    ONE(cuCtxSetCurrent), ONE(cuCtxGetCurrent), ONE(cuCtxGetDevice), ONE(cuCtxSynchronize), ONE(cuDevicePrimaryCtxRetain),
    ONE(cuGreenCtxCreate), ONE(cuGreenCtxDestroy), ONE(cuMemAddressReserve), SINCE(3020, cuMemsetD8, cuMemsetD8_v2),
    ONE(cuMemAllocManaged), ONE(cuMipmappedArrayCreate), ONE(cuArrayDestroy), ONE(cuMipmappedArrayDestroy),
    ONE(cuMemCreate), ONE(cuMemRelease), ONE(cuMemMap), ONE(cuMemUnmap), ONE(cuMemRetainAllocationHandle),
    ONE(cuDeviceGetDefaultMemPool), ONE(cuMemPoolCreate), ONE(cuMemPoolDestroy), ONE(cuMemPoolTrimTo), ONE(cuMemPoolSetAttribute),
    ONE(cuGraphExecDestroy), ONE(cuGraphDestroy), ONE(cuStreamCreate), ONE(cuGraphCreate), ONE(cuGraphInstantiateWithFlags), ONE(cuDeviceGraphMemTrim), ONE(cuGraphAddMemAllocNode),
    TWO(cuMemAllocAsync), TWO(cuMemAllocFromPoolAsync), TWO(cuMemFreeAsync), TWO(cuStreamSynchronize), TWO(cuStreamEndCapture),
    TWO(cuGraphUpload), TWO(cuGraphLaunch), TWO(cuLaunchKernel), TWO(cuLaunchCooperativeKernel), TWO(cuLaunchKernelEx),
};

CUresult cuGetProcAddress_v2(const char *name, void **to, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *status) {
    *to = NULL;
    for (size_t at = 0; at < sizeof functions / sizeof *functions; at++) {
        if (strcmp(functions[at].name, name) || version < functions[at].since) continue;
        *to = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM ? functions[at].per_thread : functions[at].legacy;
        break;
    }
    if (status) *status = *to ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *name, void **to, int version, cuuint64_t flags) {
    return cuGetProcAddress_v2(name, to, version, flags, NULL) ?: *to ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
