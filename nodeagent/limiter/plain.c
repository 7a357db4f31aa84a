/* CUDA's plain, managed and pitched memory. Managed memory counts in full, wherever its pages lie. */
#include "charges.h"

/* The driver takes whole pages, and puts small allocations together. It tells afterwards what a
 * pointer lies in, and the charge then passes to that slab. */
static void *in_slab(struct charge *charge, void *pointer) {
    enum { MAPPING_SIZE = 18, MAPPING_BASE = 19 };
    int (*ask)(void *, int, void *) = VENDOR(CUDA, cuPointerGetAttribute, void *, int, void *);
    if (!charge->gpu) return pointer;
    uint64_t base, size, within_page = page_size() - 1;
    if (ask(&size, MAPPING_SIZE, pointer) || size < charge->bytes || ask(&base, MAPPING_BASE, pointer))
        base = (uintptr_t)pointer, size = charge->bytes;
    size = (size + (base & within_page) + within_page) & ~within_page;
    bool is_new;
    if (!(charge->block->within = share_slab(charge->gpu, (void *)(base & ~within_page), size, &is_new))) return pointer;
    adjust(charge->gpu, (is_new ? size : 0) - charge->bytes);
    charge->bytes = 0;
    return pointer;
}

#define PLAIN(bytes, call) ALLOCATE(charge_here(POINTER, bytes), in_slab(&charge, *to), call)

HOOK(CUDA, cuMemAlloc_v2, 3020, void **to, size_t bytes) { return PLAIN(bytes, REAL(cuMemAlloc_v2)(to, bytes)); }

HOOK(CUDA, cuMemAllocManaged, 6000, void **to, size_t bytes, unsigned flags) {
    return PLAIN(bytes, REAL(cuMemAllocManaged)(to, bytes, flags));
}

HOOK(CUDA, cuMemAllocPitch_v2, 3020, void **to, size_t *pitch, size_t width, size_t rows, unsigned element) {
    enum { PITCH_STEP = 512 };
    return PLAIN(times(rounded_up(times(width, 1), PITCH_STEP), rows), REAL(cuMemAllocPitch_v2)(to, pitch, width, rows, element));
}

HOOK(CUDA, cuMemFree_v2, 3020, void *pointer) { return FREE(POINTER, pointer, REAL(cuMemFree_v2)(pointer)); }

/* These take plain memory too. What comes from a pool stays charged to the pool. */
#define FREE_ASYNC(name) \
    HOOK(CUDA, name, 11020, void *pointer, void *stream) { return FREE(POINTER, pointer, REAL(name)(pointer, stream)); }

FREE_ASYNC(cuMemFreeAsync)
FREE_ASYNC(cuMemFreeAsync_ptsz)
