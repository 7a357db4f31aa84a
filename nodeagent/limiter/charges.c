#include "charges.h"

#include <stdlib.h>

#include "pool_sizes.h"

/* A stub that loads the driver calls the wrapper again. Only the outermost call counts. */
PER_THREAD bool is_inside;

bool is_inside_charge(void) { return is_inside; }

struct charge charge_here(enum kind kind, size_t bytes) {
    struct gpu *gpu = current_gpu(CUDA);
    void *context = NULL;
    if (gpu) VENDOR(CUDA, cuCtxGetCurrent, void **)(&context);
    return (struct charge){kind, gpu, times(bytes, 1), context};
}

int64_t page_size(void) {
    static _Atomic int64_t known;
    if (known) return known;
    struct { struct placement placement; char rest[16]; } on_gpu = {{1, 0, 1, current_device(CUDA)}};
    int64_t size = 1;
    VENDOR(CUDA, cuMemGetAllocationGranularity, int64_t *, void *, int)(&size, &on_gpu, 0);
    return known = size;
}

bool open_charge(struct charge *charge) {
    if (is_inside || !charge->bytes) charge->gpu = NULL;
    if (!charge->gpu) return true;
    if (!(charge->block = new_block(charge->kind, NULL, charge->gpu, 0))) return false;
    is_inside = try_charge(charge->gpu, charge->bytes, 0) || (trim_pools() && try_charge(charge->gpu, charge->bytes, 0));
    if (!is_inside) free(charge->block);
    return is_inside;
}

void close_charge(struct charge *charge, const void *key) {
    if (!charge->gpu) return;
    is_inside = false;
    end_wait(&charge->wait);
    charge->block->key = key;
    charge->block->bytes = charge->bytes;
    charge->block->owner = charge->owner;
    (key ? keep_block : drop_block)(charge->block);
}
