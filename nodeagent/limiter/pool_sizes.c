#include "pool_sizes.h"

#include <pthread.h>
#include <stdlib.h>

#include "ledger.h"

enum { GRAPHS_RESERVED = 2, POOL_RESERVED = 5 };

struct pool {
    int device;
    void *handle;
    struct block *memory;
    struct pool *_Atomic next;
};

static struct pool *_Atomic pools;
/* Keeps a pool from being destroyed while the driver is asked about it. Those calls never block. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

AFTER_FORK {
    pools = NULL;
    pthread_mutex_init(&mutex, NULL);
}

static struct pool *_Atomic *link_to(void *handle, int device) {
    struct pool *_Atomic *link = &pools, *pool;
    while ((pool = *link) && (pool->handle != handle || (!handle && pool->device != device))) link = &pool->next;
    return link;
}

static struct pool *add(void *handle, int device, struct gpu *gpu) {
    struct pool *pool = malloc(sizeof *pool);
    struct block *memory = pool ? new_block(HANDLE, handle, gpu, 0) : NULL;
    if (!memory) return free(pool), NULL;
    *pool = (struct pool){device, handle, memory, pools};
    return pools = pool;
}

struct gpu *enlist_pool(void *handle, int device, int64_t *charged) {
    struct gpu *gpu = gpu_of(CUDA, device);
    pthread_mutex_lock(&mutex);
    struct pool *pool = *link_to(handle, device);
    if (!pool && gpu) pool = add(handle, device, gpu);
    gpu = pool ? pool->memory->gpu : NULL;
    if (charged) *charged = pool ? pool->memory->bytes : 0;
    pthread_mutex_unlock(&mutex);
    return gpu;
}

void hold_pool(void *handle, void *pointer) {
    pthread_mutex_lock(&mutex);
    struct pool *pool = *link_to(handle, -1);
    struct block *memory = pool ? pool->memory : NULL;
    if (memory) memory->references++;
    pthread_mutex_unlock(&mutex);
    if (memory) keep_holder(POINTER, pointer, 0, memory);
}

static bool settle(struct pool *pool, bool trim) {
    struct block *memory = pool->memory;
    int64_t size = memory->bytes;
    int mode = RELAXED;
    swap_capture_mode(&mode);
    if (pool->handle) {
        if (trim) VENDOR(CUDA, cuMemPoolTrimTo, void *, size_t)(pool->handle, 0);
        VENDOR(CUDA, cuMemPoolGetAttribute, void *, int, void *)(pool->handle, POOL_RESERVED, &size);
    } else {
        if (trim) VENDOR(CUDA, cuDeviceGraphMemTrim, int)(pool->device);
        VENDOR(CUDA, cuDeviceGetGraphMemAttribute, int, int, void *)(pool->device, GRAPHS_RESERVED, &size);
    }
    swap_capture_mode(&mode);
    int64_t growth = size - memory->bytes;
    memory->bytes = size;
    adjust(memory->gpu, growth);
    return growth > 0 && !has_room(memory->gpu, 0);
}

static bool settle_all(bool trim) {
    if (!pools) return false;
    bool too_large = false;
    pthread_mutex_lock(&mutex);
    for (struct pool *pool = pools; pool; pool = pool->next) too_large |= settle(pool, trim);
    pthread_mutex_unlock(&mutex);
    return too_large;
}

bool settle_pools(void) { return settle_all(false); }

bool trim_pools(void) {
    settle_all(true);
    return pools;
}

void trim_after(void *stream) {
    int mode = RELAXED;
    swap_capture_mode(&mode);
    VENDOR(CUDA, cuStreamSynchronize, void *)(stream);
    swap_capture_mode(&mode);
    trim_pools();
}

void unlist_pool(void *handle) {
    pthread_mutex_lock(&mutex);
    struct pool *_Atomic *link = link_to(handle, -1), *pool = *link;
    if (pool) {
        settle(pool, true);
        *link = pool->next;
        drop_block(pool->memory);
        free(pool);
    }
    pthread_mutex_unlock(&mutex);
}
