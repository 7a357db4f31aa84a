/* CUDA's virtual memory. It needs no context, and is free once it is both released and unmapped. */
#include "charges.h"

HOOK(CUDA, cuMemCreate, 10020, void **to, size_t bytes, const struct placement *at, uint64_t flags) {
    struct charge whole = {HANDLE, gpu_of(CUDA, device_at(at)), times(bytes, 1)};
    return ALLOCATE(whole, *to, REAL(cuMemCreate)(to, bytes, at, flags));
}

HOOK(CUDA, cuMemRelease, 10020, void *handle) { return FREE(HANDLE, handle, REAL(cuMemRelease)(handle)); }

/* Memory that is imported or the host's has no block. */
HOOK(CUDA, cuMemMap, 10020, void *address, size_t bytes, size_t offset, void *handle, uint64_t flags) {
    int result = REAL(cuMemMap)(address, bytes, offset, handle, flags);
    if (result == SUCCESS) keep_holder(MAPPING, address, bytes, share_block(HANDLE, handle));
    return result;
}

/* A handle that was released, and is found again by its mapping, is as alive as that mapping. */
HOOK(CUDA, cuMemRetainAllocationHandle, 11000, void **handle, void *address) {
    int result = REAL(cuMemRetainAllocationHandle)(handle, address);
    if (result != SUCCESS) return result;
    struct block *memory = share_block(HANDLE, *handle) ?: share_block(MAPPING, address);
    if (memory) keep_holder(HANDLE, *handle, 0, memory);
    return result;
}

/* One call can undo many mappings that lie end to end. */
HOOK(CUDA, cuMemUnmap, 10020, char *address, size_t bytes) {
    struct block *taken = NULL, *mapping;
    for (size_t at = 0; at < bytes && (mapping = take_block(MAPPING, address + at)); at += mapping->bytes) {
        mapping->next = taken;
        taken = mapping;
    }
    int result = REAL(cuMemUnmap)(address, bytes);
    while ((mapping = taken)) {
        taken = mapping->next;
        freed(mapping, result);
    }
    return result;
}
