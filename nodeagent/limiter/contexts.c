/* CUDA's contexts. One takes hundreds of MiB that no call shows, and frees its memory when it ends. */
#include "charges.h"
#include "overdue.h"

static void *_Atomic primaries[MAX_GPUS];

/* An estimate: a stack and as much again for every thread that the GPU can run at once. */
static struct charge charge_context(int device) {
    enum { MULTIPROCESSORS = 16, THREADS_ON_EACH = 39, BYTES_PER_THREAD = 2048 };
    int (*ask)(int *, int, int) = VENDOR(CUDA, cuDeviceGetAttribute, int *, int, int);
    int multiprocessors = 0, threads = 0;
    ask(&multiprocessors, MULTIPROCESSORS, device);
    ask(&threads, THREADS_ON_EACH, device);
    int64_t bytes = times(times(multiprocessors, threads), BYTES_PER_THREAD);
    return (struct charge){CONTEXT, gpu_of(CUDA, device), bytes};
}

#define CREATE(call) ALLOCATE(charge_context(device), (charge.owner = *to), call)

HOOK(CUDA, cuCtxCreate_v2, 3020, void **to, unsigned flags, int device) {
    return CREATE(REAL(cuCtxCreate_v2)(to, flags, device));
}

HOOK(CUDA, cuCtxCreate_v3, 11040, void **to, void *affinities, int count, unsigned flags, int device) {
    return CREATE(REAL(cuCtxCreate_v3)(to, affinities, count, flags, device));
}

HOOK(CUDA, cuCtxCreate_v4, 12050, void **to, void *parameters, unsigned flags, int device) {
    return CREATE(REAL(cuCtxCreate_v4)(to, parameters, flags, device));
}

HOOK(CUDA, cuGLCtxCreate_v2, 3020, void **to, unsigned flags, int device) {
    return CREATE(REAL(cuGLCtxCreate_v2)(to, flags, device));
}

HOOK(CUDA, cuCtxDestroy_v2, 4000, void *context) {
    forget_overdue();
    int result = REAL(cuCtxDestroy_v2)(context);
    if (result == SUCCESS) drop_blocks_of(context);
    return result;
}

static bool is_active(int device) {
    unsigned flags;
    int active = 0;
    VENDOR(CUDA, cuDevicePrimaryCtxGetState, int, unsigned *, int *)(device, &flags, &active);
    return active;
}

/* Of several threads that all found it inactive, the first pays. */
static const void *unless_known(struct charge *charge, int device, void *context) {
    return charge->owner = atomic_exchange(&primaries[device], context) ? NULL : context;
}

HOOK(CUDA, cuDevicePrimaryCtxRetain, 7000, void **to, int device) {
    int (*real)(void **, int) = REAL(cuDevicePrimaryCtxRetain);
    if (!gpu_of(CUDA, device) || primaries[device]) return real(to, device);
    return ALLOCATE(charge_context(device), unless_known(&charge, device, *to), real(to, device));
}

#define END_PRIMARY(name, since, has_ended)                            \
    HOOK(CUDA, name, since, int device) {                              \
        forget_overdue();                                              \
        int result = REAL(name)(device);                               \
        if (result == SUCCESS && gpu_of(CUDA, device) && (has_ended))  \
            drop_blocks_of(atomic_exchange(&primaries[device], NULL)); \
        return result;                                                 \
    }

END_PRIMARY(cuDevicePrimaryCtxRelease, 7000, !is_active(device))
END_PRIMARY(cuDevicePrimaryCtxRelease_v2, 11000, !is_active(device))
END_PRIMARY(cuDevicePrimaryCtxReset, 7000, true)
END_PRIMARY(cuDevicePrimaryCtxReset_v2, 11000, true)

/* A green context is a part of the primary one, which it retains. */
HOOK(CUDA, cuGreenCtxCreate, 12040, void **to, void *resources, int device, unsigned flags) {
    void *primary;
    if (!gpu_of(CUDA, device)) return REAL(cuGreenCtxCreate)(to, resources, device, flags);
    int result = cuDevicePrimaryCtxRetain(&primary, device);
    if (result != SUCCESS) return result;
    result = REAL(cuGreenCtxCreate)(to, resources, device, flags);
    cuDevicePrimaryCtxRelease_v2(device);
    return result;
}

HOOK(CUDA, cuGreenCtxDestroy, 12040, void *context) {
    forget_overdue();
    int result = REAL(cuGreenCtxDestroy)(context);
    for (int device = 0; result == SUCCESS && device < MAX_GPUS; device++)
        if (primaries[device] && !is_active(device)) drop_blocks_of(atomic_exchange(&primaries[device], NULL));
    return result;
}
