/* CUDA's calls that create pools, allocate from them, and let them shrink. */
#include "charges.h"
#include "graphs.h"
#include "pool_sizes.h"

enum { POOL_USED = 7 };

/* The device whose default pool that is, or -1. Every other pool was seen when it was created. */
static int device_with_default(void *handle) {
    int count = 0, mode = RELAXED;
    swap_capture_mode(&mode);
    VENDOR(CUDA, cuDeviceGetCount, int *)(&count);
    for (void *other = NULL; count--;) {
        VENDOR(CUDA, cuDeviceGetDefaultMemPool, void **, int)(&other, count);
        if (other == handle) break;
    }
    swap_capture_mode(&mode);
    return count;
}

HOOK(CUDA, cuMemPoolCreate, 11020, void **to, const struct placement *at) {
    int result = REAL(cuMemPoolCreate)(to, at);
    if (result == SUCCESS) enlist_pool(*to, device_at(at), NULL);
    return result;
}

/* The driver refuses to destroy a default pool. */
HOOK(CUDA, cuMemPoolDestroy, 11020, void *handle) {
    if (handle && device_with_default(handle) < 0) unlist_pool(handle);
    return REAL(cuMemPoolDestroy)(handle);
}

static int device_of_stream(void *stream) {
    int device;
    return VENDOR(CUDA, cuStreamGetDevice, void *, int *)(stream, &device) == SUCCESS ? device : current_device(CUDA);
}

/* For as much as the pool will have to grow, at the least. No handle means the stream's pool. */
static struct charge charge_growth(size_t bytes, void **handle, void *stream) {
    int64_t size = 0, used = 0;
    int mode = RELAXED;
    swap_capture_mode(&mode);
    if (!*handle) VENDOR(CUDA, cuDeviceGetMemPool, void **, int)(handle, device_of_stream(stream));
    struct gpu *gpu = *handle ? enlist_pool(*handle, -1, &size) : NULL;
    if (*handle && !gpu) gpu = enlist_pool(*handle, device_with_default(*handle), &size);
    if (gpu) VENDOR(CUDA, cuMemPoolGetAttribute, void *, int, void *)(*handle, POOL_USED, &used);
    swap_capture_mode(&mode);
    return (struct charge){POINTER, gpu, most(times(bytes, 1) - most(size - used, 0), 0)};
}

/* A pool grows in steps, and by more if its idle memory lies in pieces. */
static int checked(int result, void **pointer, void *handle, void *stream) {
    bool is_too_large = settle_pools();
    if (result != SUCCESS) return result;
    if (!is_too_large) {
        if (*pointer) hold_pool(handle, *pointer);
        return SUCCESS;
    }
    int mode = RELAXED;
    swap_capture_mode(&mode);
    VENDOR(CUDA, cuMemFreeAsync, void *, void *)(*pointer, stream);
    swap_capture_mode(&mode);
    trim_after(stream);
    *pointer = NULL;
    return OUT_OF_MEMORY;
}

#define FROM_POOL(pool, stream, call)                                                       \
    if (is_inside_charge()) return call;                                                    \
    if (is_capturing(CUDA, stream)) return capture_for_graph(bytes) ? call : OUT_OF_MEMORY; \
    void *handle = pool;                                                                    \
    int outcome = ALLOCATE(charge_growth(bytes, &handle, stream), NULL, call);              \
    return checked(outcome, to, handle, stream)

#define ASYNC(from_current, from_given, meaning)                                       \
    HOOK(CUDA, from_current, 11020, void **to, size_t bytes, void *stream) {           \
        FROM_POOL(NULL, meaning(stream), REAL(from_current)(to, bytes, stream));       \
    }                                                                                  \
    HOOK(CUDA, from_given, 11020, void **to, size_t bytes, void *pool, void *stream) { \
        FROM_POOL(pool, meaning(stream), REAL(from_given)(to, bytes, pool, stream));   \
    }

ASYNC(cuMemAllocAsync, cuMemAllocFromPoolAsync, )
ASYNC(cuMemAllocAsync_ptsz, cuMemAllocFromPoolAsync_ptsz, per_thread)

/* Calls in which a pool can shrink. The container's other processes should see that at once. */
#define SHRINKS(name, since, arguments, ...) \
    HOOK(CUDA, name, since, __VA_ARGS__) {   \
        int result = REAL(name) arguments;   \
        settle_pools();                      \
        return result;                       \
    }

SHRINKS(cuCtxSynchronize, 2000, (), void)
SHRINKS(cuCtxSynchronize_v2, 13000, (context), void *context)
SHRINKS(cuEventSynchronize, 2000, (event), void *event)
SHRINKS(cuMemPoolTrimTo, 11020, (pool, kept), void *pool, size_t kept)
SHRINKS(cuDeviceGraphMemTrim, 11040, (device), int device)
