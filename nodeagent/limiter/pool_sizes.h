/* CUDA's pools keep the memory that is freed, so what counts is their size, which the driver tells.
 * The memory of a device's graphs is one more pool, with no handle. */
#pragma once
#include "blocks.h"

/* Brings the ledger up to date. True if a pool has grown past the limit. */
bool settle_pools(void);
/* Gives idle memory back to the driver. False if there is no pool. */
bool trim_pools(void);
/* The same, once that stream has finished with what it frees. */
void trim_after(void *stream);

/* Its GPU, or null. One that is not listed yet is taken to lie on that device, unless that is -1. */
struct gpu *enlist_pool(void *handle, int device, int64_t *charged);
/* A destroyed pool keeps its memory until its last allocation is freed, so each of them holds it. */
void hold_pool(void *handle, void *pointer);
/* Call it before the driver destroys the pool, since no thread may ask about that afterwards. */
void unlist_pool(void *handle);
