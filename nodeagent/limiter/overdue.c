#define _GNU_SOURCE
#include "overdue.h"

#include <pthread.h>
#include <signal.h>
#include <string.h>

#include "fair_queue.h"
#include "loader.h"

static struct watch {
    _Atomic bool is_locked, is_open;
    _Atomic unsigned closings;
    _Atomic int64_t launched_at;
    bool has_thread;
    void *kernel, *stream;
    /* Events behind that kernel, and behind the latest launch. */
    void *first, *last;
} watches[MAX_GPUS];

AFTER_FORK {
    for (int at = 0; at < gpu_count; at++) memset(&watches[at], 0, sizeof *watches);
}

/* A launch gives up after a moment, since the holder may be blocked by a kernel that waits for it. */
static bool lock(struct watch *watch, int64_t patience) {
    for (int64_t since = 0; atomic_exchange(&watch->is_locked, true); nap(MILLISECOND / 50))
        if (now() - (since = since ?: now()) > patience) return false;
    return true;
}

static bool is_pending(void *event) {
    int mode = RELAXED;
    swap_capture_mode(&mode);
    int result = VENDOR(CUDA, cuEventQuery, void *)(event);
    swap_capture_mode(&mode);
    return result == NOT_READY;
}

static int record(void *event, void *stream) { return VENDOR(CUDA, cuEventRecord, void *, void *)(event, stream); }

static void close_watch(struct watch *watch) {
    if (watch->first) VENDOR(CUDA, cuEventDestroy_v2, void *)(watch->first);
    if (watch->last) VENDOR(CUDA, cuEventDestroy_v2, void *)(watch->last);
    watch->first = watch->last = NULL;
    watch->is_open = false;
    watch->closings++;
}

static bool is_still_running(void *gpu) {
    struct watch *watch = &watches[(struct gpu *)gpu - gpus];
    /* Quick kernels would otherwise need a new thread each, and would wait for the lock. */
    if (now() - watch->launched_at < MILLISECOND / 2) return true;
    lock(watch, FOREVER);
    bool is_running = watch->is_open && look_at(gpu, now()).is_contended && (is_pending(watch->last) || is_pending(watch->first));
    if (!is_running) close_watch(watch), watch->has_thread = false;
    watch->is_locked = false;
    return is_running;
}

static void *keep_account(void *gpu) {
    account_while(gpu, is_still_running, gpu, FOREVER, 0);
    return NULL;
}

/* Before glibc 2.34, only the driver may have loaded libpthread. */
bool start_thread(void *(*run)(void *), struct gpu *gpu) {
    static int (*_Atomic create)(pthread_t *, pthread_attr_t *, void *(*)(void *), void *);
    if (!create) create = LOADER(dlsym)(RTLD_DEFAULT, "pthread_create") ?: (void *)VENDOR(CUDA, pthread_create, void);
    pthread_attr_t detached;
    sigset_t all, before;
    pthread_attr_init(&detached);
    pthread_attr_setdetachstate(&detached, PTHREAD_CREATE_DETACHED);
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &before);
    int error = create(&(pthread_t){0}, &detached, run, gpu);
    sigprocmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&detached);
    return !error;
}

static bool open_watch(struct gpu *gpu, struct watch *watch) {
    enum { NO_TIMING = 2 };
    int (*create)(void **, unsigned) = VENDOR(CUDA, cuEventCreate, void **, unsigned);
    bool has_events = !create(&watch->first, NO_TIMING) && !create(&watch->last, NO_TIMING);
    /* The thread may be slow to start. */
    if (has_events) note_running(gpu, now(), LONGEST_SILENCE);
    if (has_events && !watch->has_thread) watch->has_thread = start_thread(keep_account, gpu);
    if (has_events && watch->has_thread) watch->is_open = true;
    else close_watch(watch);
    return watch->is_open;
}

void watch_overdue(struct gpu *gpu, void *kernel, void *stream) {
    struct watch *watch = &watches[gpu - gpus];
    if (!lock(watch, MILLISECOND)) return;
    close_watch(watch);
    watch->kernel = kernel;
    watch->stream = stream;
    if (open_watch(gpu, watch) && record(watch->first, stream)) close_watch(watch);
    watch->is_locked = false;
}

enum overdue check_overdue(struct gpu *gpu, void *kernel, void *stream) {
    struct watch *watch = &watches[gpu - gpus];
    if (!watch->is_open) return NOT_OVERDUE;
    if (!lock(watch, MILLISECOND)) return OVERDUE;
    enum overdue state = NOT_OVERDUE;
    if (watch->is_open && is_pending(watch->first)) state = watch->kernel == kernel && watch->stream == stream ? REPEATED : OVERDUE;
    watch->is_locked = false;
    return state;
}

void watch_launch(struct gpu *gpu, void *stream) {
    struct watch *watch = &watches[gpu - gpus];
    if (!lock(watch, MILLISECOND)) return;
    watch->launched_at = now();
    if (watch->is_open || open_watch(gpu, watch)) record(watch->last, stream);
    watch->is_locked = false;
}

bool is_watching(struct gpu *gpu) { return gpu && watches[gpu - gpus].is_open; }

bool await_overdue(struct gpu *gpu, int64_t patience) {
    struct watch *watch = &watches[gpu - gpus];
    /* Another thread may open it again at once. */
    unsigned closings = watch->closings;
    for (int64_t since = now(), waited; watch->is_open && watch->closings == closings; nap(least(waited / 128, MILLISECOND / 4)))
        if ((waited = now() - since) > patience) return false;
    return true;
}

void forget_overdue(void) {
    for (struct watch *watch = watches; watch < watches + gpu_count; watch++) {
        lock(watch, FOREVER);
        close_watch(watch);
        watch->is_locked = false;
    }
}
