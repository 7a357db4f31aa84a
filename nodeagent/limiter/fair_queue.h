/* Fair queuing between the containers on one GPU, through a file that they all map.
 *
 * The driver gives equal turns to the processes that have work queued. So a process that is
 * waiting for the GPU is charged its part of that time, over its container's weight. A container
 * that is ahead holds its launches back, but only while one that is behind is waiting.
 *
 * Rank comes before that. A container of high priority goes first while it has a reserve, which
 * holds what its cores give it in a second and refills at that rate. One of low priority goes last. */
#pragma once
#include "gpus.h"

enum rank { LAST, IN_TURN, FIRST };

struct view {
    /* Null if every entry is in use. */
    queue_entry *own;
    enum rank rank;
    /* Whether a neighbour has launched lately and one of the two has cores, or either has low priority. */
    bool is_contended;
    bool must_wait;
    /* A neighbour that could go first at any moment, and can pay for short batches meanwhile. */
    queue_entry *server;
    /* Its own weight, and that of a container that asked for no cores. */
    int weight, spare_weight, others_running;
};

/* Also tells the neighbours that this container wants the GPU. */
struct view look_at(struct gpu *, int64_t time);
/* Charges this process up to that time, and counts it as running for a while longer. */
void note_running(struct gpu *, int64_t time, int64_t linger);
/* The GPU has stood idle since then after a short batch, and must not do so at this container's cost. */
void charge_server(queue_entry *server, int64_t since, int64_t time);

#define SHORTEST_BATCH (2 * MILLISECOND)
/* How long a process that waits for its work counts as running without being seen. */
#define LONGEST_SILENCE (20 * MILLISECOND)

struct ending {
    /* When the work probably ended, and how long the process counts as running after that. */
    int64_t at, linger;
    bool is_overdue;
};

/* Waits while work is running, and charges this process for that time. `usual` is how long such work takes. */
struct ending account_while(struct gpu *, bool (*is_running)(void *), void *work, int64_t patience, int64_t usual);
