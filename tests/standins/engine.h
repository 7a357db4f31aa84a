/* A GPU's compute, as the driver shares it out: equal time for each process that has work queued. */
#pragma once
#include "driver.h"

#include <stdbool.h>
#include <sys/file.h>
#include <time.h>

/* Adds work, in ns, and gives what this process still has queued. */
static int64_t queue_work(int device, int64_t work) {
    LOCKED;
    struct gpu *gpu = gpu_at(device);
    struct timespec time;
    holder()->gpu = index_of(device);
    flock(machine_file, LOCK_EX);
    clock_gettime(CLOCK_MONOTONIC, &time);
    int64_t now = time.tv_sec * 1000000000 + time.tv_nsec;
    for (int64_t left = now - gpu->worked_until;;) {
        struct holder *busy[MAX_HOLDERS];
        int count = 0;
        int64_t slice = left;
        for (struct holder *each = machine->holders; each < machine->holders + machine->holders_used; each++) {
            if (each->gpu != self->gpu || !each->queued) continue;
            busy[count++] = each;
            if (each->queued < slice) slice = each->queued;
        }
        if (!count || left < count) break;
        if (slice > left / count) slice = left / count;
        left -= slice * count;
        while (count--) busy[count]->queued -= slice, busy[count]->done += slice;
    }
    gpu->worked_until = now;
    int64_t queued = self->queued += work;
    flock(machine_file, LOCK_UN);
    return queued;
}

static int64_t work_done(int device, bool with_queued) {
    queue_work(device, 0);
    LOCKED;
    flock(machine_file, LOCK_EX);
    int64_t done = self->done + (with_queued ? self->queued : 0);
    flock(machine_file, LOCK_UN);
    return done;
}

/* Two kernels that take no time: one waits until the other has been launched. */
enum { WAITER = -1, RELEASER = -2 };
static _Atomic bool has_waiter;
/* How often this thread has looked at the waiter, and not launched what that waits for. */
static __thread long stalls;

static bool is_waiting(void) { return has_waiter && ++stalls; }

static void wait_until_queued(int device, int64_t most) {
    for (int64_t queued; (queued = queue_work(device, 0)) > most;) usleep((queued - most) / 1000);
}

/* The real queue also takes about a thousand launches before it blocks. */
static int run(int device, void *stream, int64_t work) {
    if (capture_of(stream)) return capture_of(stream)->work += work, OK;
    if (work < 0) has_waiter = work == WAITER;
    if (work > 0 && queue_work(device, work) > 1024 * work) wait_until_queued(device, 1024 * work);
    return OK;
}
