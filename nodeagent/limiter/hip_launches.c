/* HIP's launches. They are not paced, but tell the agent that the container is not idle.
 *
 * A graph allocates as its nodes run, and HIP runs the later ones even if that failed. So a graph
 * that cannot fit is refused before it starts. */
#include <stdlib.h>

#include "blocks.h"
#include "hip.h"
#include "kfd.h"
#include "ledger.h"

static void note_launch(void) {
    PER_THREAD int64_t noted_at;
    int64_t tick = read_clock(CLOCK_MONOTONIC_COARSE);
    if (tick == noted_at) return;
    noted_at = tick;
    struct gpu *gpu = current_gpu(HIP);
    if (gpu) note_use(gpu, tick);
}

#define LAUNCHES(name, arguments, ...) \
    HOOK(HIP, name, 0, __VA_ARGS__) {  \
        note_launch();                 \
        return REAL(name) arguments;   \
    }

struct dimensions { unsigned x, y, z; };
#define SHORT void *kernel, struct dimensions grid, struct dimensions block, void *args, size_t shared, void *stream
#define SHORTLY kernel, grid, block, args, shared, stream
#define LONG void *kernel, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz, size_t shared, \
             void *stream, void *args
#define AT_LENGTH kernel, x, y, z, bx, by, bz, shared, stream, args
#define TIMED(name) \
    LAUNCHES(name, (AT_LENGTH, extra, start, stop, flags), LONG, void *extra, void *start, void *stop, unsigned flags)

LAUNCHES(hipLaunchKernel, (SHORTLY), SHORT)
LAUNCHES(hipLaunchKernel_spt, (SHORTLY), SHORT)
LAUNCHES(hipLaunchCooperativeKernel, (SHORTLY), SHORT)
LAUNCHES(hipLaunchCooperativeKernel_spt, (SHORTLY), SHORT)
LAUNCHES(hipExtLaunchKernel, (SHORTLY, start, stop, flags), SHORT, void *start, void *stop, int flags)
LAUNCHES(hipModuleLaunchKernel, (AT_LENGTH, extra), LONG, void *extra)
LAUNCHES(hipModuleLaunchCooperativeKernel, (AT_LENGTH), LONG)
LAUNCHES(hipLaunchKernelExC, (how, kernel, args), void *how, void *kernel, void *args)
LAUNCHES(hipDrvLaunchKernelEx, (how, kernel, args, extra), void *how, void *kernel, void *args, void *extra)
TIMED(hipExtModuleLaunchKernel)
TIMED(_Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j)

/* The most that a graph's allocations hold at once. HIP lists the nodes in an order that they can run in. */
static int64_t peak_of(void *graph) {
    enum { ALLOCATION = 10, RELEASE = 11 };
    int (*list)(void *, void **, size_t *) = VENDOR(HIP, hipGraphGetNodes, void *, void **, size_t *);
    size_t count = 0, live = 0;
    int64_t held = 0, peak = 0;
    list(graph, NULL, &count);
    void **nodes = calloc(count, sizeof *nodes);
    struct allocation_node *allocations = calloc(count, sizeof *allocations);
    if (!count || !nodes || !allocations || list(graph, nodes, &count)) count = 0;
    for (size_t at = 0; at < count; at++) {
        int type = 0;
        void *pointer = NULL;
        VENDOR(HIP, hipGraphNodeGetType, void *, int *)(nodes[at], &type);
        if (type == ALLOCATION && !VENDOR(HIP, hipGraphMemAllocNodeGetParams, void *, void *)(nodes[at], &allocations[live]))
            peak = most(peak, held = times(held + times(allocations[live++].bytes, 1), 1));
        if (type == RELEASE) VENDOR(HIP, hipGraphMemFreeNodeGetParams, void *, void **)(nodes[at], &pointer);
        for (size_t each = 0; pointer && each < live; each++) {
            if (allocations[each].pointer != pointer) continue;
            held -= times(allocations[each].bytes, 1);
            allocations[each] = allocations[--live];
        }
    }
    free(nodes);
    free(allocations);
    return peak;
}

static int instantiated(int result, void **ready, void *graph) {
    int64_t peak = result == SUCCESS && current_gpu(HIP) ? peak_of(graph) : 0;
    if (peak) keep_holder(NEW_GRAPH, *ready, peak, NULL);
    return result;
}

#define INSTANTIATES(name, arguments, ...) \
    HOOK(HIP, name, 0, void **to, void *graph, __VA_ARGS__) { return instantiated(REAL(name) arguments, to, graph); }

INSTANTIATES(hipGraphInstantiate, (to, graph, node, log, size), void *node, void *log, size_t size)
INSTANTIATES(hipGraphInstantiateWithFlags, (to, graph, flags), uint64_t flags)
INSTANTIATES(hipGraphInstantiateWithParams, (to, graph, how), void *how)

static struct block *take_graph(void *ready) { return take_block(NEW_GRAPH, ready) ?: take_block(GRAPH, ready); }

HOOK(HIP, hipGraphExecDestroy, 0, void *ready) {
    struct block *graph = take_graph(ready);
    return freed(graph, REAL(hipGraphExecDestroy)(ready));
}

/* It can use what graphs have reserved. Of that, the part in use may be its own once it has run. */
static bool fits(struct gpu *gpu, const struct block *graph) {
    enum { USED = 0, RESERVED = 2 };
    int (*ask)(int, int, int64_t *) = VENDOR(HIP, hipDeviceGetGraphMemAttribute, int, int, int64_t *);
    int64_t reserved = 0, used = 0;
    ask(current_device(HIP), RESERVED, &reserved);
    if (graph->kind == NEW_GRAPH) ask(current_device(HIP), USED, &used);
    return graph->bytes <= reserved - used || has_room(gpu, graph->bytes - (reserved - used));
}

static bool admit(void *ready) {
    struct block *graph = take_graph(ready);
    if (!graph) return true;
    struct gpu *gpu = current_gpu(HIP);
    bool is_admitted = !gpu || fits(gpu, graph) || (trim_hip(), fits(gpu, graph));
    if (is_admitted) graph->kind = GRAPH;
    keep_block(graph);
    return is_admitted;
}

static int launch_graph(int (*real)(void *, void *), void *ready, void *stream) {
    note_launch();
    if (!admit(ready)) return refuse_hip();
    struct kfd_call call = {0}, *outer = follow_kfd(&call);
    int result = real(ready, stream);
    follow_kfd(outer);
    return call.failed_bytes ? refuse_hip() : result;
}

HOOK(HIP, hipGraphLaunch, 0, void *ready, void *stream) { return launch_graph(REAL(hipGraphLaunch), ready, stream); }
HOOK(HIP, hipGraphLaunch_spt, 0, void *ready, void *stream) { return launch_graph(REAL(hipGraphLaunch_spt), ready, stream); }
