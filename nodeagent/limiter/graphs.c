#include "graphs.h"

#include "ledger.h"
#include "pool_sizes.h"

struct any_node {
    int type, reserved[3];
    struct allocation_node allocation;
};

/* Most programs' graphs allocate nothing, and then cost nothing more to launch. */
static _Atomic bool graphs_allocate;

/* False if the allocation can never fit. */
static bool plan_for_graph(int device, size_t bytes) {
    struct gpu *gpu = enlist_pool(NULL, device, NULL);
    if (gpu) graphs_allocate = true;
    return !gpu || times(bytes, 1) <= gpu->allowance->limit;
}

bool capture_for_graph(size_t bytes) {
    struct gpu *gpu = current_gpu(CUDA);
    if (!plan_for_graph(current_device(CUDA), bytes)) return false;
    return !gpu || has_room(gpu, times(bytes, 1)) || (trim_pools() && has_room(gpu, times(bytes, 1)));
}

int admit_graph(void *graph, void *stream) {
    if (!graphs_allocate || is_capturing(CUDA, stream)) return SUCCESS;
    /* At first, the idle memory of other pools and graphs may be all that is in the way. */
    for (int tries = 0; tries < 2; tries++) {
        VENDOR(CUDA, cuGraphUpload, void *, void *)(graph, stream);
        if (!settle_pools()) return SUCCESS;
        trim_after(stream);
    }
    return OUT_OF_MEMORY;
}

int graph_launched(int result) {
    if (graphs_allocate) settle_pools();
    return result;
}

static bool may_add(const struct allocation_node *node) {
    return !node || plan_for_graph(device_at(&node->placement), node->bytes);
}

static bool may_add_any(const struct any_node *node) {
    enum { ALLOCATION = 10 };
    return !node || node->type != ALLOCATION || may_add(&node->allocation);
}

#define ADD_NODE(name, since, check)                                                        \
    HOOK(CUDA, name, since, void *to, void *graph, void *after, size_t count, void *node) { \
        return check(node) ? REAL(name)(to, graph, after, count, node) : OUT_OF_MEMORY;     \
    }

ADD_NODE(cuGraphAddMemAllocNode, 11040, may_add)
ADD_NODE(cuGraphAddNode, 12020, may_add_any)

#define ADD_NODE_WITH_EDGES(name, since)                                                                 \
    HOOK(CUDA, name, since, void *to, void *graph, void *after, void *edges, size_t count, void *node) { \
        return may_add_any(node) ? REAL(name)(to, graph, after, edges, count, node) : OUT_OF_MEMORY;     \
    }

ADD_NODE_WITH_EDGES(cuGraphAddNode_v2, 12030)
ADD_NODE_WITH_EDGES(cuGraphAddNode_v3, 13040)

#define WITH_GRAPH(name, since, meaning)                                                         \
    HOOK(CUDA, name, since, void *graph, void *stream) {                                         \
        return admit_graph(graph, meaning(stream)) ?: graph_launched(REAL(name)(graph, stream)); \
    }

WITH_GRAPH(cuGraphUpload, 11010, )
WITH_GRAPH(cuGraphUpload_ptsz, 11010, per_thread)
