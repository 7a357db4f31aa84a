/* What this process holds, by the pointer or handle that frees it. */
#pragma once
#include "gpus.h"

/* A SLAB is what the driver really took for a pointer, and may have put others in. */
enum kind { POINTER, SLAB, ARRAY, HANDLE, MAPPING, CONTEXT, BUFFER, NEW_GRAPH, GRAPH };

struct block {
    enum kind kind;
    const void *key;
    /* Null if the bytes are not charged. */
    struct gpu *gpu;
    int64_t bytes;
    /* The context that takes it along when it ends. */
    const void *owner;
    _Atomic int references;
    /* The slab, pool or handle that it keeps alive. */
    struct block *within;
    struct block *next;
};

/* With one reference, and not yet kept. Null if the host has no memory. */
struct block *new_block(enum kind, const void *key, struct gpu *, int64_t bytes);
void keep_block(struct block *);
/* Keeps a block that is not charged itself, but takes over a reference to `memory`, if any. */
void keep_holder(enum kind, const void *key, int64_t bytes, struct block *memory);
/* Taken out before the driver frees it, since another thread can be given the same key at once. */
struct block *take_block(enum kind, const void *key);
/* Adds a reference and leaves the block where it is. */
struct block *share_block(enum kind, const void *key);
/* The same for a slab, which is made if it is new. It goes with its last reference. */
struct block *share_slab(struct gpu *, const void *base, int64_t bytes, bool *is_new);
/* Refunds it when the last reference goes. */
void drop_block(struct block *);
void drop_blocks_of(const void *owner);

/* Ends a call that frees: the block is gone, unless that failed. */
int freed(struct block *, int result);
#define FREE(kind, key, call) ({ struct block *taken = take_block(kind, key); freed(taken, call); })
