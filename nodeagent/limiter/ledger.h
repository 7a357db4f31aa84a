/* What the container's processes hold on each GPU. No process ever waits for another. */
#pragma once
#include "gpus.h"

/* False if that would pass the limit by more than the overdraft. */
bool try_charge(struct gpu *, int64_t bytes, int64_t overdraft);
/* For memory that is taken already. Less than 0 is a refund. */
void adjust(struct gpu *, int64_t bytes);
/* None of these three counts what dead processes held. */
bool has_room(struct gpu *, int64_t bytes);
int64_t used_on(struct gpu *);
/* No more than the GPU has, except that the rest of the share can be taken back from those that burst. */
int64_t free_on(struct gpu *, int64_t really_free);
/* This process's place in the ledger, or -1 if all are taken. */
int own_slot(void);
/* Tells the agent that the container is not idle. Unlike a seat, no neighbour can forge this. */
static inline void note_use(struct gpu *gpu, int64_t time) { gpu->account->bytes[MAX_PROCESSES] = time; }

struct wait { struct gpu *gpu; int64_t since; };
/* After the driver's own refusal on that GPU, if any: whether to ask again, since a pod that bursts may be evicted. */
bool await_room(struct gpu *, int64_t bytes, struct wait *);
void end_wait(struct wait *);
