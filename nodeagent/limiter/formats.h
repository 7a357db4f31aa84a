/* The files of a container. formats.py has the same layouts.
 * Containers outlive an upgrade of the agent, so these never change. Times are CLOCK_MONOTONIC ns. */
#pragma once
#include <stdatomic.h>
#include <stdint.h>

enum { MAX_GPUS = 256, SLOTS = 1024, MAX_PROCESSES = SLOTS - 1, QUEUE_ENTRIES = 128, RUNNERS = 16 };

/* A container's number is random but for its top two bits, which hold its compute priority. */
enum priority { NORMAL, HIGH, LOW };
static inline enum priority priority_of(int64_t container) { return (uint64_t)container >> 62; }

/* "limits": one for each GPU. Only the agent writes it. */
struct allowance {
    /* NVIDIA's UUID, or AMD's PCI address with the partition as its function. */
    char name[96];
    int64_t container, share, limit, cores;
    /* The rest is void once the agent stops renewing it. */
    _Atomic int64_t fresh_until;
    /* Memory that the agent measures and the ledger lacks, such as modules. */
    _Atomic int64_t unseen;
    /* The part of the limit that it cannot burst into now. */
    _Atomic int64_t withheld;
    /* How long an eviction may take to free memory. */
    _Atomic int64_t patience;
};

/* "ledger": one for each GPU, shared by the container's processes. */
struct account {
    _Atomic int64_t refunds, starved_at, starved_for, slots_used;
    /* A process owns a slot for as long as it holds the lock on that byte of the file.
     * The last is no process's: it holds the time of the container's last launch. */
    _Atomic int64_t bytes[SLOTS];
};

/* "seats-N": that GPU's fair queue, shared by all containers on it. Each has one entry. */
typedef struct seat {
    _Atomic int64_t container, cores, launched_at;
    /* Its time on the GPU, divided by its weight. */
    _Atomic int64_t spent;
    /* A process counts as running for `linger` after it was last seen waiting for the GPU.
     * The last is no process's if the priority is high: it never lingers, and holds the reserve. */
    struct runner { _Atomic int64_t seen_at, linger; } runners[RUNNERS];
} queue_entry;
