/* Linked against the driver. Besides the common orders:
 *
 *   kernels NS, graphs NS   launch work of that length, without pause and for ever
 *   old_kernels NS          the same through the three calls that came before cuLaunchKernel
 *   request N               N kernels of 1 ms, and a wait for the context
 *   waiters N               N times a kernel that waits, three others, and the one that it waits for:
 *                           the most times that the launching thread looked at a waiter
 *   time_launches N, time_allocations N   ns for each, the best of several tries
 */
#define TURNS 1000
#include "caller.h"

#include <cuda.h>
#include <nvml.h>
#include <time.h>

static void enter(void) {
    CUcontext context;
    cuInit(0);
    if (cuDevicePrimaryCtxRetain(&context, 0)) exit(2);
    cuCtxSetCurrent(context);
}

static int allocate(const char *kind, void **to, size_t bytes) {
    CUdeviceptr *pointer = (CUdeviceptr *)to;
    __typeof__(&cuMemAlloc) found = NULL;
    size_t pitch;
    CUmemAllocationProp on_gpu = {.location = {CU_MEM_LOCATION_TYPE_DEVICE}};
    if (IS("plain")) return cuMemAlloc(pointer, bytes);
    if (IS("managed")) return cuMemAllocManaged(pointer, bytes, CU_MEM_ATTACH_GLOBAL);
    if (IS("pitched")) return cuMemAllocPitch(pointer, &pitch, 1000, bytes / 1024, 4);
    if (IS("array")) return cuArrayCreate((CUarray *)to, &(CUDA_ARRAY_DESCRIPTOR){bytes / 4096, 1024, CU_AD_FORMAT_FLOAT, 1});
    if (IS("virtual")) return cuMemCreate(pointer, bytes, &on_gpu, 0);
    if (IS("async")) return cuMemAllocAsync(pointer, bytes, NULL);
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (IS("dlsym")) found = dlsym(driver, "cuMemAlloc_v2");
    if (IS("dlsym_default")) found = dlsym(RTLD_DEFAULT, "cuMemAlloc_v2");
    if (IS("dlsym_next")) found = dlsym(RTLD_NEXT, "cuMemAlloc_v2");
    if (IS("proc_address")) cuGetProcAddress("cuMemAlloc", (void **)&found, CUDA_VERSION, 0, NULL);
    if (IS("old_proc_address")) {
        /* As the runtime of CUDA 11 does: the look-up through itself. */
        CUresult (*look_up)(const char *, void *, int, cuuint64_t) = dlsym(driver, "cuGetProcAddress");
        look_up("cuGetProcAddress", &look_up, 11030, 0);
        look_up("cuMemAlloc", &found, 3020, 0);
    }
    /* A way round the limiter, as the driver's undocumented tables are. */
    if (IS("unseen")) return ((CUresult (*)(void *, size_t))dlsym(driver, "standin_allocate"))(to, bytes);
    return found(pointer, bytes);
}

static int release(const char *kind, void *pointer, size_t bytes) {
    if (IS("array")) return cuArrayDestroy(pointer);
    if (IS("virtual")) return cuMemRelease((uintptr_t)pointer);
    if (IS("async")) return cuMemFreeAsync((uintptr_t)pointer, NULL) ?: cuStreamSynchronize(NULL);
    return cuMemFree((uintptr_t)pointer);
}

/* NVML is reached as nvidia-smi does it. */
static void print_sizes(void) {
    size_t free, size, total;
    nvmlDevice_t device;
    nvmlMemory_v2_t memory = {.version = nvmlMemory_v2};
    void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    ((__typeof__(&nvmlInit))dlsym(nvml, "nvmlInit_v2"))();
    ((__typeof__(&nvmlDeviceGetHandleByIndex))dlsym(nvml, "nvmlDeviceGetHandleByIndex_v2"))(0, &device);
    ((__typeof__(&nvmlDeviceGetMemoryInfo_v2))dlsym(nvml, "nvmlDeviceGetMemoryInfo_v2"))(device, &memory);
    cuMemGetInfo(&free, &size);
    cuDeviceTotalMem(&total, 0);
    printf("%zu %zu %zu %llu", free / MIB, size / MIB, total / MIB, memory.total / MIB);
}

static void launch(long work, CUstream stream) { cuLaunchKernel((CUfunction)work, 188, 1, 1, 256, 1, 1, 0, stream, NULL, NULL); }

static void keep_busy(long work, int as_graphs) {
    CUstream stream;
    CUgraph graph;
    CUgraphExec ready;
    cuStreamCreate(&stream, 0);
    cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
    for (int each = 0; each < 100; each++) launch(work / 100, stream);
    printf("%d\n", cuStreamEndCapture(stream, &graph));
    fflush(stdout);
    cuGraphInstantiate(&ready, graph, 0);
    for (int turn = 1;; turn++) {
        if (as_graphs) cuGraphLaunch(ready, stream);
        else launch(work, stream);
        if (as_graphs) cuCtxSynchronize();
        else if (turn % 200 == 0) cuStreamSynchronize(stream);
    }
}

static void keep_busy_in_old_ways(CUfunction work) {
    puts("0");
    fflush(stdout);
    for (;;) cuLaunch(work), cuLaunchGrid(work, 1, 1), cuLaunchGridAsync(work, 1, 1, NULL);
}

static long launch_waiters(long count) {
    long (*stalls)(void) = dlsym(RTLD_DEFAULT, "standin_stalls"), most = 0;
    while (count-- && most < 1000) {
        long before = stalls();
        launch(-1, NULL);
        for (int each = 0; each < 3; each++) launch(100000, NULL);
        launch(-2, NULL);
        cuCtxSynchronize();
        if (stalls() - before > most) most = stalls() - before;
    }
    return most;
}

static double best_time(long count, int launches) {
    static CUdeviceptr pointers[1000];
    double best = 1e9;
    for (int tries = 0; tries < 5; tries++) {
        struct timespec from, to;
        clock_gettime(CLOCK_MONOTONIC, &from);
        for (long each = 0; each < count; each++) {
            CUdeviceptr *pointer = &pointers[each % 1000];
            if (launches) launch(0, NULL);
            else if ((*pointer && cuMemFree(*pointer)) || cuMemAlloc(pointer, MIB)) exit(3);
        }
        clock_gettime(CLOCK_MONOTONIC, &to);
        double each = ((to.tv_sec - from.tv_sec) * 1e9 + to.tv_nsec - from.tv_nsec) / count;
        if (each < best) best = each;
    }
    return best;
}

static int other_order(const char *kind, long number) {
    if (IS("kernels") || IS("graphs")) keep_busy(number, IS("graphs"));
    if (IS("old_kernels")) keep_busy_in_old_ways((CUfunction)number);
    if (IS("request")) {
        while (number--) launch(1000000, NULL);
        return printf("%d", cuCtxSynchronize());
    }
    if (IS("waiters")) return printf("%ld", launch_waiters(number));
    if (IS("time_launches") || IS("time_allocations")) return printf("%.1f", best_time(number, IS("time_launches")));
    return 0;
}
