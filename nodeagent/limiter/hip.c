#include "hip.h"

#include "charges.h"
#include "kfd.h"
#include "ledger.h"

void trim_hip(void) {
    void *pool;
    int device = current_device(HIP), mode = RELAXED;
    int (*swap_mode)(int *) = VENDOR(HIP, hipThreadExchangeStreamCaptureMode, int *);
    swap_mode(&mode);
    if (VENDOR(HIP, hipDeviceGetMemPool, void **, int)(&pool, device) == SUCCESS)
        VENDOR(HIP, hipMemPoolTrimTo, void *, size_t)(pool, 0);
    VENDOR(HIP, hipDeviceGraphMemTrim, int)(device);
    swap_mode(&mode);
}

/* Only HIP can set its last error. This call fails at once, and is allowed during a capture. */
int refuse_hip(void) {
    struct { struct placement placement; char rest[48]; } on_gpu = {{.type = 1, .location = 1}};
    VENDOR(HIP, hipMemCreate, void **, size_t, void *, uint64_t)(&(void *){0}, (size_t)1 << 60, &on_gpu, 0);
    return OUT_OF_MEMORY;
}

struct attempt {
    struct kfd_call call, *outer;
    bool has_trimmed;
    struct wait wait;
};

/* As on CUDA, the memory counts while it is waited for. */
static bool await_room_for(struct kfd_call *call, struct wait *wait) {
    if (!call->full_gpu) return false;
    adjust(call->full_gpu, call->failed_bytes);
    bool may_come = await_room(call->full_gpu, call->failed_bytes, wait);
    adjust(call->full_gpu, -call->failed_bytes);
    return may_come;
}

static bool should_retry(struct attempt *attempt) {
    struct kfd_call *call = &attempt->call;
    /* HIP's functions can call one another. Only the outermost tries again. */
    if (!call->failed_bytes || attempt->outer) return false;
    if (!attempt->has_trimmed) trim_hip();
    else if (!await_room_for(call, &attempt->wait)) return false;
    attempt->has_trimmed = true;
    call->failed_bytes = 0;
    /* HIP 7 would remember the failure after the next try has succeeded. */
    VENDOR(HIP, hipGetLastError, void)();
    return true;
}

/* For arrays, HIP has other names for a lack of memory. */
static int conclude(struct attempt *attempt, int result) {
    follow_kfd(attempt->outer);
    end_wait(&attempt->wait);
    if (attempt->outer) *attempt->outer = attempt->call;
    return result != SUCCESS && result != OUT_OF_MEMORY && attempt->call.failed_bytes ? refuse_hip() : result;
}

#define ATTEMPT(expression)                                    \
    ({                                                         \
        struct attempt attempt = {.call.is_allocation = true}; \
        attempt.outer = follow_kfd(&attempt.call);             \
        int result;                                            \
        do result = expression;                                \
        while (result != SUCCESS && should_retry(&attempt));   \
        conclude(&attempt, result);                            \
    })

#define ALLOCATES(name, arguments, ...) HOOK(HIP, name, 0, __VA_ARGS__) { return ATTEMPT(REAL(name) arguments); }

struct extent { size_t width, height, depth; };

ALLOCATES(hipMalloc, (to, bytes), void *to, size_t bytes)
ALLOCATES(hipExtMallocWithFlags, (to, bytes, flags), void *to, size_t bytes, unsigned flags)
ALLOCATES(hipMallocPitch, (to, pitch, width, rows), void *to, void *pitch, size_t width, size_t rows)
ALLOCATES(hipMemAllocPitch, (to, pitch, width, rows, element), void *to, void *pitch, size_t width, size_t rows,
          unsigned element)
ALLOCATES(hipMalloc3D, (to, extent), void *to, struct extent extent)
ALLOCATES(hipMemCreate, (to, bytes, place, flags), void *to, size_t bytes, void *place, uint64_t flags)
ALLOCATES(hipArrayCreate, (to, shape), void *to, void *shape)
ALLOCATES(hipArray3DCreate, (to, shape), void *to, void *shape)
ALLOCATES(hipMipmappedArrayCreate, (to, shape, levels), void *to, void *shape, unsigned levels)
ALLOCATES(hipMallocArray, (to, format, width, rows, flags), void *to, void *format, size_t width, size_t rows,
          unsigned flags)
ALLOCATES(hipMalloc3DArray, (to, format, extent, flags), void *to, void *format, struct extent extent, unsigned flags)
ALLOCATES(hipMallocMipmappedArray, (to, format, extent, levels, flags), void *to, void *format, struct extent extent,
          unsigned levels, unsigned flags)

/* A capture takes no memory yet, but programs expect the refusal there and not from the launch. */
static bool is_refused_in_capture(size_t bytes, void *stream) {
    struct gpu *gpu = current_gpu(HIP);
    if (!gpu || has_room(gpu, times(bytes, 1)) || !is_capturing(HIP, stream)) return false;
    trim_hip();
    return !has_room(gpu, times(bytes, 1));
}

HOOK(HIP, hipMallocAsync, 0, void **to, size_t bytes, void *stream) {
    return is_refused_in_capture(bytes, stream) ? refuse_hip() : ATTEMPT(REAL(hipMallocAsync)(to, bytes, stream));
}

HOOK(HIP, hipMallocFromPoolAsync, 0, void **to, size_t bytes, void *pool, void *stream) {
    if (is_refused_in_capture(bytes, stream)) return refuse_hip();
    return ATTEMPT(REAL(hipMallocFromPoolAsync)(to, bytes, pool, stream));
}

/* Managed memory moves to the GPU without a word to the runtime, so it counts in full. */
static struct charge charge_managed(size_t bytes) {
    struct gpu *gpu = current_gpu(HIP);
    if (gpu && !has_room(gpu, times(bytes, 1))) trim_hip();
    return (struct charge){POINTER, gpu, rounded_up(times(bytes, 1), 4096), gpu};
}

HOOK(HIP, hipMallocManaged, 0, void **to, size_t bytes, unsigned flags) {
    int result = ALLOCATE(charge_managed(bytes), *to, REAL(hipMallocManaged)(to, bytes, flags));
    return result == OUT_OF_MEMORY ? refuse_hip() : result;
}

HOOK(HIP, hipFree, 0, void *pointer) { return FREE(POINTER, pointer, REAL(hipFree)(pointer)); }

HOOK(HIP, hipFreeAsync, 0, void *pointer, void *stream) {
    return FREE(POINTER, pointer, REAL(hipFreeAsync)(pointer, stream));
}

HOOK(HIP, hipDeviceReset, 0, void) {
    int result = REAL(hipDeviceReset)();
    if (result == SUCCESS) drop_blocks_of(current_gpu(HIP));
    return result;
}
