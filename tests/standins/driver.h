/* The CUDA stand-in's memory, pools, graphs and captures.
 * A handle, or a pointer from a pool, is the address of its record, so freed ones soon come back. */
#pragma once
#include "machine.h"

#include <pthread.h>

enum { OK, INVALID, NO_MEMORY, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED };
enum { POOL_STEP = 32 << 20, MAX_MAPPINGS = 256 };

struct pool { int gpu; int64_t reserved, used, kept, is_destroyed; struct pool *next; };
struct memory {
    int gpu, references;
    int64_t bytes;
    struct pool *pool;
    void *owner;
    struct memory *next, **link;
    /* Of a slab: its place in the table, and whether it is for small allocations. */
    struct memory **listed;
    int is_shared;
};
/* Unless it frees its allocation itself, that is held from its launch on. The pointer is its address and 1. */
struct graph { int gpu, frees, is_held; int64_t bytes, work; };
struct stream { int gpu; struct graph *capture; };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void unlock(int *unused) { pthread_mutex_unlock(&mutex); }
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&mutex)

static struct memory *memories;
static struct pool *pools, default_pools[MAX_GPUS], graph_pools[MAX_GPUS];
static struct { char *at; size_t bytes; struct memory *memory; } mappings[MAX_MAPPINGS];
static _Atomic int captures, is_capture_spoilt;
static __thread int capture_mode;
static int first_gpu;

static void after_fork(void) { self = NULL; memories = NULL; pthread_mutex_init(&mutex, NULL); }

__attribute__((constructor)) static void start(void) {
    open_machine();
    pthread_atfork(NULL, NULL, after_fork);
    /* As CUDA_VISIBLE_DEVICES does, this gives the GPUs other numbers. */
    first_gpu = atoi(getenv("STANDIN_FIRST_GPU") ?: "0");
    /* In a container, the GPU that it was given comes first. */
    for (int gpu = 0; gpu < machine->count && getpid() == 1; gpu++) {
        char file[32];
        snprintf(file, sizeof file, "/dev/nvidia%d", (int)machine->gpus[gpu].minor);
        if (!access(file, F_OK)) first_gpu = gpu;
    }
    for (int gpu = 0; gpu < MAX_GPUS; gpu++) default_pools[gpu].gpu = graph_pools[gpu].gpu = gpu;
}

static int index_of(int device) { return (device + first_gpu) % machine->count; }
static struct gpu *gpu_at(int device) { return &machine->gpus[index_of(device)]; }

static int64_t free_on(int device, int exactly) {
    return gpu_at(device)->total - gpu_at(device)->reserved - used_on(gpu_at(device), exactly);
}

/* Less than 0 gives back. Device -1 is the host. */
static int take(int device, int64_t bytes) {
    if (device < 0) return OK;
    if (bytes > 0 && bytes > free_on(device, 0) && bytes > free_on(device, 1)) return NO_MEMORY;
    holder()->bytes[index_of(device)] += bytes;
    return OK;
}

static void *record(int device, int64_t bytes, struct pool *pool, void *owner) {
    struct memory *memory = malloc(sizeof *memory);
    *memory = (struct memory){device, 1, bytes, pool, owner, memories, &memories};
    if (memories) memories->link = &memory->next;
    return memories = memory;
}

static int allocate(void *to, int device, size_t bytes, void *owner) {
    LOCKED;
    if (!to) return INVALID;
    if (bytes >> 60 || take(device, bytes)) return NO_MEMORY;
    *(void **)to = record(device, bytes, NULL, owner);
    return OK;
}

static int resize(struct pool *, int64_t bytes);

static void drop(struct memory *memory) {
    if (!memory || --memory->references) return;
    if (memory->pool) memory->pool->used -= memory->bytes;
    else take(memory->gpu, -memory->bytes);
    if (memory->pool && memory->pool->is_destroyed && !memory->pool->used) resize(memory->pool, 0);
    if (memory->listed) *memory->listed = NULL;
    if ((*memory->link = memory->next)) memory->next->link = memory->link;
    free(memory);
}

static int release(void *memory) { LOCKED; return drop(memory), OK; }

static void release_all_of(void *owner) {
    LOCKED;
    for (struct memory *memory = memories, *next; memory; memory = next) {
        next = memory->next;
        if (memory->owner == owner) memory->references = 1, drop(memory);
    }
}

static size_t levels_size(size_t width, size_t height, size_t depth, size_t element, unsigned levels) {
    size_t bytes = (width ?: 1) * (height ?: 1) * (depth ?: 1) * element;
    return levels > 1 ? bytes + levels_size(width / 2, height / 2, depth / 2, element, levels - 1) : bytes;
}

static int map(void *at, size_t bytes, void *handle) {
    LOCKED;
    int each = 0;
    while (mappings[each].at) each++;
    mappings[each] = (__typeof__(*mappings)){at, bytes, handle};
    return mappings[each].memory->references++, OK;
}

static int unmap(char *at, size_t bytes) {
    LOCKED;
    for (int each = 0; each < MAX_MAPPINGS; each++)
        if (mappings[each].at >= at && mappings[each].at < at + bytes) drop(mappings[each].memory), mappings[each].at = 0;
    return OK;
}

static int retain(void *to, char *at) {
    LOCKED;
    for (int each = 0; each < MAX_MAPPINGS; each++)
        if (mappings[each].at == at) return (*(struct memory **)to = mappings[each].memory)->references++, OK;
    return INVALID;
}

/* The real drivers spoil every capture in the process for such a call. */
static int check_for_capture(void) {
    if (!captures || capture_mode == 2) return OK;
    is_capture_spoilt = 1;
    return CAPTURE_UNSUPPORTED;
}

static int swap_mode(void *mode) {
    int before = capture_mode;
    capture_mode = *(int *)mode;
    return *(int *)mode = before, OK;
}

static struct graph *capture_of(void *stream) { return (uintptr_t)stream > 2 ? ((struct stream *)stream)->capture : NULL; }

static int create_stream(void *to, int device) {
    return (*(struct stream **)to = calloc(1, sizeof(struct stream)))->gpu = device, OK;
}

static int create_graph(void *to) { return *(void **)to = calloc(1, sizeof(struct graph)), OK; }
static int begin_capture(void *stream) { captures++; return create_graph(&((struct stream *)stream)->capture); }

static int end_capture(void *stream, void *to) {
    *(void **)to = capture_of(stream);
    ((struct stream *)stream)->capture = NULL;
    captures--;
    return is_capture_spoilt ? CAPTURE_INVALIDATED : OK;
}

static int plan(void *graph, int device, size_t bytes) {
    ((struct graph *)graph)->gpu = device;
    return ((struct graph *)graph)->bytes += bytes, OK;
}

static int resize(struct pool *pool, int64_t bytes) {
    bytes = (bytes + POOL_STEP - 1) / POOL_STEP * POOL_STEP;
    return take(pool->gpu, bytes - pool->reserved) ?: (pool->reserved = bytes, OK);
}

static int upload(void *exec, int launches) {
    LOCKED;
    struct graph *graph = exec;
    struct pool *pool = &graph_pools[graph->gpu];
    int64_t needed = pool->used + (graph->is_held ? 0 : graph->bytes);
    if (needed > pool->reserved && resize(pool, needed)) return NO_MEMORY;
    if (launches && !graph->frees) graph->is_held = 1, pool->used = needed;
    return OK;
}

static int release_from_graph(struct graph *graph) {
    LOCKED;
    graph_pools[graph->gpu].used -= graph->is_held * graph->bytes;
    return graph->is_held = 0;
}

static int from_pool(void *to, size_t bytes, void *handle, void *stream) {
    LOCKED;
    struct pool *pool = handle;
    if (capture_of(stream)) return *(char **)to = (char *)capture_of(stream) + 1, plan(capture_of(stream), pool->gpu, bytes);
    if (bytes >> 60 || (pool->used + bytes > pool->reserved && resize(pool, pool->used + bytes))) return NO_MEMORY;
    pool->used += bytes;
    return *(void **)to = record(pool->gpu, bytes, pool, NULL), OK;
}

static void shrink(struct pool *pool, int64_t kept) {
    if (kept < pool->reserved) resize(pool, pool->used > kept ? pool->used : kept);
}

/* A real driver would read freed memory. */
static void must_exist(struct pool *pool) {
    for (int gpu = 0; gpu < MAX_GPUS; gpu++)
        if (pool == &default_pools[gpu] || pool == &graph_pools[gpu]) return;
    for (struct pool *each = pools; each; each = each->next)
        if (each == pool) return;
    abort();
}

static int trim(void *pool, size_t kept) { LOCKED; must_exist(pool); return check_for_capture() ?: (shrink(pool, kept), OK); }

static int shrink_pools(void) {
    LOCKED;
    for (int gpu = 0; gpu < machine->count; gpu++) shrink(&default_pools[gpu], default_pools[gpu].kept);
    for (struct pool *pool = pools; pool; pool = pool->next) shrink(pool, pool->kept);
    return OK;
}

static int create_pool(void *to, int device) {
    LOCKED;
    struct pool *pool = malloc(sizeof *pool);
    *pool = (struct pool){.gpu = device, .next = pools};
    return *(void **)to = pools = pool, OK;
}

static int destroy_pool(void *handle) {
    LOCKED;
    struct pool **link = &pools;
    while (*link != handle) link = &(*link)->next;
    /* Its memory stays until its last allocation is freed. */
    if (!(*link)->used) resize(*link, 0);
    (*link)->is_destroyed = 1;
    *link = (*link)->next;
    return OK;
}

static int tell(void *to, void *handle, int wants_reserved, int wants_used) {
    LOCKED;
    struct pool *pool = handle;
    must_exist(pool);
    if (!wants_reserved && !wants_used) return INVALID;
    return check_for_capture() ?: (*(int64_t *)to = wants_reserved ? pool->reserved : pool->used, OK);
}
