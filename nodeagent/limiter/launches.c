/* Paces NVIDIA's launches while the GPU is contended.
 *
 * A launch only queues work, so holding it back achieves nothing unless the queue is short. Launches
 * therefore go in batches of a few milliseconds: wait for a turn, launch, wait for the stream.
 *
 * A batch that goes first is long enough for a whole request, so that the program seldom waits here.
 * The watch of overdue.c keeps its account. */
#define _GNU_SOURCE
#include "fair_queue.h"
#include "graphs.h"
#include "ledger.h"
#include "overdue.h"
#include "pool_sizes.h"

#define LONGEST_BATCH (8 * MILLISECOND)
/* A request that goes first still shares the GPU with the batch that it finds there. */
#define LONGEST_BESIDE_SERVER MILLISECOND
#define LONGEST_FIRST (24 * MILLISECOND)
/* After this wait a batch is overdue. It is all that a kernel loses which waits for a later launch. */
#define PATIENCE (10 * MILLISECOND)
#define LONGEST_HOLD (2 * SECOND)
#define LONGEST_WAIT (5 * SECOND)
/* Each wait for overdue work that times out is a strike for this long. */
#define STRIKE (600 * SECOND)
enum { MOST_LAUNCHES = 128, MOST_STRIKES = 3 };

PER_THREAD struct {
    /* On the coarse clock, which costs a few ns to read. */
    int64_t look_again_at;
    int64_t began_at, took, linger, longest;
    int size, left;
    /* Whether this launch goes ahead behind overdue work, as a batch of one. */
    bool is_behind;
    bool goes_first;
    /* The neighbour for whose sake it is short. */
    queue_entry *server;
} batch;
static _Atomic int64_t contended_until, strikes_until;

/* By a hash of each kernel or graph. Until one is known to be quick it ends its batch, so that
 * the one at fault is known if the batch is overdue. A higher number counts the launches after
 * which it is not waited for at all. */
enum { UNKNOWN, QUICK, SLOW = 16 };
static _Atomic unsigned char *verdict_on(void *kernel) {
    static _Atomic unsigned char verdicts[1 << 16];
    return &verdicts[(uintptr_t)kernel * UINT64_C(0x9e3779b97f4a7c15) >> 48];
}

static struct gpu *paced_gpu(void) {
    struct gpu *gpu = current_gpu(CUDA);
    return gpu && gpu->queue ? gpu : NULL;
}

static struct view hold(struct gpu *gpu, int64_t since) {
    struct view view;
    note_running(gpu, since, 0);
    do nap(MILLISECOND / 4);
    while ((view = look_at(gpu, now())).must_wait && now() - since < LONGEST_HOLD);
    note_running(gpu, now(), batch.linger);
    return view;
}

/* Keeps the neighbours' batches short between requests, until the process ends or is paused. */
static void *keep_seat(void *gpu) {
    for (;; nap(SECOND / 4)) look_at(gpu, now());
    return NULL;
}

static _Atomic bool keeps_seat[MAX_GPUS];

AFTER_FORK {
    for (int at = 0; at < gpu_count; at++) keeps_seat[at] = false;
}

static bool must_go_ahead(struct gpu *gpu, void *kernel, void *stream) {
    enum overdue state = check_overdue(gpu, kernel, stream);
    if (state != REPEATED) return state == OVERDUE;
    if (is_capturing(CUDA, stream) || strikes_until - now() > MOST_STRIKES * STRIKE) return true;
    if (await_overdue(gpu, LONGEST_WAIT)) return false;
    strikes_until = most(strikes_until, now()) + STRIKE;
    return true;
}

static void begin_batch(struct gpu *gpu, struct view view) {
    gpu->went_first = batch.goes_first = view.rank == FIRST;
    batch.server = batch.goes_first ? NULL : view.server;
    int64_t longest = batch.goes_first ? LONGEST_FIRST : batch.server ? LONGEST_BESIDE_SERVER : LONGEST_BATCH;
    if (longest < batch.longest) batch.size = batch.size * longest / batch.longest;
    batch.longest = longest;
    batch.began_at = now();
    batch.left = batch.size = most(batch.size, 1);
    batch.look_again_at = read_clock(CLOCK_MONOTONIC_COARSE) + LONGEST_BATCH;
}

static void await_turn(int64_t tick, void *kernel, void *stream) {
    struct gpu *gpu = paced_gpu();
    int64_t asked_at = now();
    if (gpu) note_use(gpu, tick);
    struct view view = gpu ? look_at(gpu, asked_at) : (struct view){0};
    if (view.rank == FIRST && !atomic_exchange(&keeps_seat[gpu - gpus], true)) start_thread(keep_seat, gpu);
    if (!view.is_contended) {
        /* A thread can go from GPU to GPU. */
        if (asked_at > contended_until) batch.look_again_at = tick + 1;
        return;
    }
    contended_until = asked_at + SECOND;
    batch.left = batch.is_behind = must_go_ahead(gpu, kernel, stream);
    if (batch.is_behind) return;
    view = look_at(gpu, asked_at = now());
    begin_batch(gpu, view.must_wait ? hold(gpu, asked_at) : view);
}

static bool has_work(void *stream) { return VENDOR(CUDA, cuStreamQuery, void *)(stream) == NOT_READY; }

static struct ending drain(struct gpu *gpu, void *stream, int64_t patience) {
    int mode = RELAXED;
    swap_capture_mode(&mode);
    struct ending ending = account_while(gpu, has_work, stream, patience, batch.took);
    swap_capture_mode(&mode);
    batch.linger = ending.linger;
    return ending;
}

static void end_batch(void *kernel, void *stream) {
    struct gpu *gpu = paced_gpu();
    bool was_full = !batch.left;
    batch.left = batch.look_again_at = 0;
    if (!gpu || is_capturing(CUDA, stream)) return;
    if (batch.is_behind) return watch_launch(gpu, stream);
    int verdict = *verdict_on(kernel);
    struct ending ending = drain(gpu, stream, verdict > QUICK ? 0 : batch.goes_first ? LONGEST_FIRST + PATIENCE : PATIENCE);
    if (ending.is_overdue) {
        *verdict_on(kernel) = verdict == UNKNOWN ? SLOW : verdict > QUICK + 1 ? verdict - 1 : UNKNOWN;
        if (verdict <= QUICK) batch.size /= 2;
        return watch_overdue(gpu, kernel, stream);
    }
    *verdict_on(kernel) = QUICK;
    if (batch.server) charge_server(batch.server, ending.at, now());
    batch.took = ending.at - batch.began_at;
    int64_t shortest = batch.longest == LONGEST_BATCH ? SHORTEST_BATCH : batch.longest / 2;
    if (was_full && batch.took < shortest) batch.size = least(batch.size * 2, MOST_LAUNCHES);
    if (batch.took > batch.longest) batch.size = batch.size * batch.longest / batch.took;
}

/* The program's own wait in the middle of a batch is time on the GPU too. */
static void before_synchronize(void *stream) {
    struct gpu *gpu = batch.left && !batch.goes_first ? paced_gpu() : NULL;
    if (gpu && !is_capturing(CUDA, stream)) drain(gpu, stream, LONGEST_WAIT);
}

static inline void before_launch(void *kernel, void *stream) {
    int64_t tick = read_clock(CLOCK_MONOTONIC_COARSE);
    if (tick < batch.look_again_at) return;
    /* The last request has ended, and its batch with it. */
    if (batch.left && batch.goes_first && !is_watching(paced_gpu())) batch.left = 0;
    if (batch.left) batch.left = 1;
    else await_turn(tick, kernel, stream);
}

static void after_launch(void *kernel, void *stream) {
    if (!--batch.left || *verdict_on(kernel) != QUICK) return end_batch(kernel, stream);
    struct gpu *gpu = batch.goes_first ? paced_gpu() : NULL;
    if (gpu && !is_capturing(CUDA, stream)) watch_launch(gpu, stream);
}

#define PACED(kernel, stream, call)                   \
    ({                                                \
        before_launch(kernel, stream);                \
        int result = call;                            \
        if (batch.left) after_launch(kernel, stream); \
        result;                                       \
    })

struct launch { unsigned grid[3], block[3], shared; void *stream; };

#define SHAPE unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz, unsigned shared
#define SHAPED x, y, z, bx, by, bz, shared

#define LAUNCHES(suffix, first_version, meaning)                                                                           \
    HOOK(CUDA, cuLaunchKernel##suffix, first_version, void *kernel, SHAPE, void *stream, void *args, void *extra) {        \
        return PACED(kernel, meaning(stream), REAL(cuLaunchKernel##suffix)(kernel, SHAPED, stream, args, extra));          \
    }                                                                                                                      \
    HOOK(CUDA, cuLaunchCooperativeKernel##suffix, 9000, void *kernel, SHAPE, void *stream, void *args) {                   \
        return PACED(kernel, meaning(stream), REAL(cuLaunchCooperativeKernel##suffix)(kernel, SHAPED, stream, args));      \
    }                                                                                                                      \
    HOOK(CUDA, cuLaunchKernelEx##suffix, 11060, const struct launch *how, void *kernel, void *args, void *extra) {         \
        return PACED(kernel, meaning(how ? how->stream : NULL), REAL(cuLaunchKernelEx##suffix)(how, kernel, args, extra)); \
    }                                                                                                                      \
    HOOK(CUDA, cuGraphLaunch##suffix, 10000, void *graph, void *stream) {                                                  \
        return admit_graph(graph, meaning(stream))                                                                         \
            ?: graph_launched(PACED(graph, meaning(stream), REAL(cuGraphLaunch##suffix)(graph, stream)));                  \
    }

LAUNCHES(, 4000, )
LAUNCHES(_ptsz, 7000, per_thread)

HOOK(CUDA, cuLaunch, 2000, void *kernel) { return PACED(kernel, NULL, REAL(cuLaunch)(kernel)); }
HOOK(CUDA, cuLaunchGrid, 2000, void *kernel, int x, int y) { return PACED(kernel, NULL, REAL(cuLaunchGrid)(kernel, x, y)); }

HOOK(CUDA, cuLaunchGridAsync, 2000, void *kernel, int x, int y, void *stream) {
    return PACED(kernel, stream, REAL(cuLaunchGridAsync)(kernel, x, y, stream));
}

/* A pool can shrink in these, as in the other waits, which pools.c wraps. */
#define SYNCHRONIZE(name, since, meaning)    \
    HOOK(CUDA, name, since, void *stream) {  \
        before_synchronize(meaning(stream)); \
        int result = REAL(name)(stream);     \
        settle_pools();                      \
        return result;                       \
    }

SYNCHRONIZE(cuStreamSynchronize, 2000, )
SYNCHRONIZE(cuStreamSynchronize_ptsz, 7000, per_thread)
