/* The container's GPUs. */
#pragma once
#include <time.h>

#include "formats.h"
#include "symbols.h"

#define MILLISECOND INT64_C(1000000)
#define SECOND (1000 * MILLISECOND)
#define FOREVER INT64_MAX

struct gpu {
    const struct allowance *allowance;
    struct account *account;
    /* Null where launches are not paced. */
    queue_entry *queue;
    /* Whether this process's latest batch was launched on the container's reserve. */
    _Atomic bool went_first;
    /* Whether it has found that reserve deep in a debt which is not yet paid. */
    _Atomic bool is_overdrawn;
};

extern struct gpu gpus[MAX_GPUS];
extern int gpu_count, ledger_file;

/* Each gives null for a GPU that has no limit. */
struct gpu *gpu_named(const char *name);
struct gpu *gpu_of(enum library, int device);
struct gpu *current_gpu(enum library);
int current_device(enum library);

/* Where CUDA and HIP say that memory should lie. */
struct placement {
    int type, handle_types, location, id;
};
int device_at(const struct placement *);

struct allocation_node {
    struct placement placement;
    char rest_of_the_pool[72];
    void *access;
    size_t access_count, bytes;
    void *pointer;
};

/* Between two calls of this, questions to CUDA cannot spoil a graph capture in any thread. */
enum { RELAXED = 2 };
void swap_capture_mode(int *mode);
bool is_capturing(enum library, void *stream);

/* Begins what a file does in a forked child, which holds none of its parent's memory or locks.
 * pthread_atfork is in a static part of glibc, which the library does not link. */
extern int __register_atfork(void (*)(void), void (*)(void), void (*child)(void), void *);
#define AFTER_FORK                                                                                                   \
    static void after_fork(void);                                                                                    \
    __attribute__((constructor)) static void expect_forks(void) { __register_atfork(NULL, NULL, after_fork, NULL); } \
    static void after_fork(void)

/* strtoull by its old name. Newer headers ask for one that an old glibc lacks. */
extern unsigned long long number_at(const char *text, char **end, int base) __asm__("strtoull");

static inline int64_t read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static inline int64_t now(void) { return read_clock(CLOCK_MONOTONIC); }
static inline void nap(int64_t time) { nanosleep(&(struct timespec){0, time}, NULL); }
static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t rounded_up(int64_t bytes, int64_t step) { return (bytes + step - 1) / step * step; }

/* The product, or more than any GPU has. */
static inline int64_t times(size_t one, size_t other) {
    const size_t too_much = (size_t)1 << 60;
    size_t product;
    return __builtin_mul_overflow(one, other, &product) || product > too_much ? too_much : product;
}

/* One of the figures that the agent renews, or 0. */
#define ADVICE(gpu, field) \
    ((gpu)->allowance->field && now() < (gpu)->allowance->fresh_until ? (gpu)->allowance->field : 0)
