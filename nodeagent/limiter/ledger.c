#define _GNU_SOURCE
#include "ledger.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

static _Atomic int slot = -1;
/* File locks belong to the whole process, so its threads take turns. */
static pthread_mutex_t locking = PTHREAD_MUTEX_INITIALIZER;

AFTER_FORK {
    slot = -1;
    pthread_mutex_init(&locking, NULL);
}

/* The kernel drops such a lock at exit, kill and exec, and does not pass it on in fork. */
static bool set_lock(int index, short type) {
    struct flock byte = {.l_type = type, .l_whence = SEEK_SET, .l_start = index, .l_len = 1};
    return fcntl(ledger_file, F_SETLK, &byte) == 0;
}

static void clear(struct account *account, int index) {
    if (atomic_exchange(&account->bytes[index], 0)) account->refunds++;
}

static void take_slot(int index) {
    for (struct gpu *gpu = gpus; gpu < gpus + gpu_count; gpu++) {
        clear(gpu->account, index);
        int64_t used = gpu->account->slots_used;
        while (used <= index && !atomic_compare_exchange_weak(&gpu->account->slots_used, &used, index + 1)) {}
    }
    slot = index;
}

int own_slot(void) {
    if (slot >= 0) return slot;
    pthread_mutex_lock(&locking);
    for (int index = 0; slot < 0 && index < MAX_PROCESSES; index++)
        if (set_lock(index, F_WRLCK)) take_slot(index);
    pthread_mutex_unlock(&locking);
    return slot;
}

static int slots_on(struct gpu *gpu) { return least(gpu->account->slots_used, MAX_PROCESSES); }

/* Gives back what dead processes held. */
static void sweep(struct gpu *gpu) {
    pthread_mutex_lock(&locking);
    for (int index = 0; index < slots_on(gpu); index++) {
        if (index == slot || !gpu->account->bytes[index] || !set_lock(index, F_WRLCK)) continue;
        clear(gpu->account, index);
        set_lock(index, F_UNLCK);
    }
    pthread_mutex_unlock(&locking);
}

static int64_t counted_on(struct gpu *gpu) {
    int64_t used = ADVICE(gpu, unseen);
    for (int index = slots_on(gpu); index--;) used += gpu->account->bytes[index];
    return used;
}

static int64_t room_on(struct gpu *gpu) { return gpu->allowance->limit - ADVICE(gpu, withheld) - counted_on(gpu); }

bool has_room(struct gpu *gpu, int64_t bytes) { return bytes <= room_on(gpu) || (sweep(gpu), bytes <= room_on(gpu)); }

int64_t used_on(struct gpu *gpu) {
    sweep(gpu);
    return counted_on(gpu);
}

int64_t free_on(struct gpu *gpu, int64_t really_free) {
    int64_t used = used_on(gpu), owed = ADVICE(gpu, patience) ? gpu->allowance->share - used : 0;
    return most(least(room_on(gpu), most(really_free, owed)), 0);
}

/* Adds first and checks afterwards, so that of two who race for the last room at most one wins. */
bool try_charge(struct gpu *gpu, int64_t bytes, int64_t overdraft) {
    if (own_slot() < 0) return false;
    for (_Atomic int64_t *own = &gpu->account->bytes[slot]; has_room(gpu, bytes - overdraft); sched_yield()) {
        *own += bytes;
        if (room_on(gpu) >= -overdraft) return true;
        *own -= bytes;
    }
    return false;
}

void adjust(struct gpu *gpu, int64_t bytes) {
    if (!bytes || own_slot() < 0) return;
    gpu->account->bytes[slot] += bytes;
    if (bytes < 0) gpu->account->refunds++;
}

bool await_room(struct gpu *gpu, int64_t bytes, struct wait *wait) {
    if (!gpu || used_on(gpu) > gpu->allowance->share) return false;
    if (!wait->gpu) *wait = (struct wait){gpu, now()};
    if (now() - wait->since >= ADVICE(gpu, patience)) return false;
    gpu->account->starved_for = bytes;
    gpu->account->starved_at = now();
    nap(50 * MILLISECOND);
    return true;
}

void end_wait(struct wait *wait) {
    if (wait->gpu) wait->gpu->account->starved_for = 0;
}
