/* Linked against the real HIP. Besides the common orders:
 *
 *   reset, last_error, launch, destroy_pool
 *   launches       one in every 10 ms, for ever
 *   looping SIZE   a graph that allocates and frees that much four times, launched twice
 *   mask DEVICE    the first 32 compute units that a new stream on that device may use
 */
#define TURNS 50
#include "caller.h"

#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

/* Debian's header is that of ROCm 5.7. */
typedef struct { char before[288]; size_t totalGlobalMem; char after[2048]; } hipDeviceProp_tR0600;
hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600 *, int);
hipError_t hipGetProcAddress(const char *, void **, int, uint64_t, int *);
uint32_t standin_mask(void);

static const hipMemLocation gpu = {hipMemLocationTypeDevice, 0};
static hipMemPool_t own_pool;

static void enter(void) { hipSetDevice(0); }

static int launch(hipGraph_t graph, int times) {
    hipGraphExec_t ready;
    int error = hipGraphInstantiateWithFlags(&ready, graph, 0);
    while (!error && times--) error = hipGraphLaunch(ready, NULL) ?: hipStreamSynchronize(NULL);
    return error;
}

static int in_built_graph(void **to, size_t bytes) {
    hipGraph_t graph;
    hipGraphNode_t node;
    hipMemAllocNodeParams asked = {{hipMemAllocationTypePinned, .location = gpu}, .bytesize = bytes};
    hipGraphCreate(&graph, 0);
    return hipGraphAddMemAllocNode(&node, graph, NULL, 0, &asked) ?: (*to = asked.dptr, launch(graph, 1));
}

static int in_captured_graph(void **to, size_t bytes, int loops) {
    static hipStream_t stream;
    hipGraph_t graph;
    if (!stream) hipStreamCreate(&stream);
    hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal);
    int error = hipMallocAsync(to, bytes, stream), noted = hipPeekAtLastError();
    for (int turn = 1; !error && turn <= loops; turn++)
        error = hipFreeAsync(*to, stream) ?: turn < loops ? hipMallocAsync(to, bytes, stream) : 0;
    int ended = hipStreamEndCapture(stream, &graph);
    hipStreamDestroy(stream);
    stream = NULL;
    return ended ?: error ? noted : launch(graph, loops ? 2 : 1);
}

static size_t in_pages(size_t bytes) { return (bytes + 4095) & ~4095ul; }

static int allocate(const char *kind, void **to, size_t bytes) {
    size_t pitch, rows = bytes / 1024 ?: 1, elements = bytes / 16 ?: 1, width = elements < 16384 ? elements : 16384;
    hipChannelFormatDesc bits = {32, 32, 32, 32, hipChannelFormatKindFloat};
    hipExtent extent = {512, 256, bytes / (2 * MIB) ?: 1};
    hipPitchedPtr pitched = {0};
    __typeof__(&hipMalloc) found = NULL;
    if (IS("plain")) return hipMalloc(to, bytes);
    if (IS("flagged")) return hipExtMallocWithFlags(to, bytes, 0);
    if (IS("managed")) return hipMallocManaged(to, bytes, hipMemAttachGlobal);
    if (IS("pitched")) return hipMallocPitch(to, &pitch, 1000, rows);
    if (IS("pitched_elements")) return hipMemAllocPitch(to, &pitch, 1000, rows, 4);
    if (IS("pitched_3d")) return hipMalloc3D(&pitched, (hipExtent){1000, 1, rows}) ?: (*to = pitched.ptr, 0);
    if (IS("array")) return hipMallocArray((void *)to, &bits, width, elements / width, 0);
    if (IS("array_3d")) return hipMalloc3DArray((void *)to, &bits, extent, 0);
    if (IS("described")) return hipArrayCreate((void *)to, &(HIP_ARRAY_DESCRIPTOR){width, elements / width, HIP_AD_FORMAT_FLOAT, 4});
    if (IS("described_3d")) return hipArray3DCreate((void *)to, &(HIP_ARRAY3D_DESCRIPTOR){512, 256, extent.depth, HIP_AD_FORMAT_FLOAT, 4});
    if (IS("virtual")) return hipMemCreate((void *)to, in_pages(bytes), &(hipMemAllocationProp){hipMemAllocationTypePinned, .location = gpu}, 0);
    if (IS("async")) return hipMallocAsync(to, bytes, NULL);
    if (IS("graph")) return in_built_graph(to, bytes);
    if (IS("captured")) return in_captured_graph(to, bytes, 0);
    if (IS("mapped")) {
        hipMemGenericAllocationHandle_t handle;
        return allocate("virtual", (void *)&handle, bytes) ?: hipMemAddressReserve(to, in_pages(bytes), 0, NULL, 0)
            ?: hipMemMap(*to, in_pages(bytes), 0, handle, 0) ?: hipMemRelease(handle);
    }
    if (IS("pool")) {
        if (!own_pool) hipMemPoolCreate(&own_pool, &(hipMemPoolProps){hipMemAllocationTypePinned, .location = gpu});
        return hipMallocFromPoolAsync(to, bytes, own_pool, NULL);
    }
    if (IS("dlsym")) found = dlsym(dlopen("libamdhip64.so.6", RTLD_NOW), "hipMalloc");
    if (IS("proc_address")) hipGetProcAddress("hipMalloc", (void **)&found, 603, 0, NULL);
    return found(to, bytes);
}

static int release(const char *kind, void *pointer, size_t bytes) {
    if (strstr(kind, "array")) return hipFreeArray(pointer);
    if (strstr(kind, "described")) return hipArrayDestroy(pointer);
    if (IS("virtual")) return hipMemRelease(pointer);
    if (IS("mapped")) return hipMemUnmap(pointer, in_pages(bytes));
    if (IS("async") || IS("pool")) return hipFreeAsync(pointer, NULL) ?: hipDeviceSynchronize();
    if (IS("graph") || IS("captured")) return hipFreeAsync(pointer, NULL) ?: hipDeviceSynchronize() ?: hipDeviceGraphMemTrim(0);
    return hipFree(pointer);
}

static void print_sizes(void) {
    size_t free, size, total;
    hipDeviceProp_t old;
    hipDeviceProp_tR0600 new;
    hipMemGetInfo(&free, &size);
    hipDeviceTotalMem(&total, 0);
    hipGetDeviceProperties(&old, 0);
    hipGetDevicePropertiesR0600(&new, 0);
    printf("%zu %zu %zu %zu %zu", free / MIB, size / MIB, total / MIB, old.totalGlobalMem / MIB, new.totalGlobalMem / MIB);
}

static int other_order(const char *kind, long number) {
    hipStream_t stream;
    hipGraph_t graph;
    if (IS("reset")) return own_pool = NULL, count = 0, printf("%d", hipDeviceReset());
    if (IS("destroy_pool")) return printf("%d", own_pool ? hipMemPoolDestroy(own_pool) : 0), own_pool = NULL, 1;
    if (IS("looping")) return printf("%d", in_captured_graph(&(void *){0}, number * unit, 4));
    if (IS("launch")) return printf("%d", hipGraphCreate(&graph, 0) ?: launch(graph, 1));
    while (IS("launches")) hipGraphCreate(&graph, 0), launch(graph, 1), usleep(10000);
    if (IS("mask")) return hipSetDevice(number), hipStreamCreate(&stream), printf("%x", standin_mask());
    return IS("last_error") && printf("%d", hipGetLastError());
}
