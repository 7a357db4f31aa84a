#include "blocks.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "ledger.h"

enum { BITS = 16 };
static struct block *buckets[1 << BITS];
static size_t count;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

AFTER_FORK {
    if (count) memset(buckets, 0, sizeof buckets);
    count = 0;
    pthread_mutex_init(&mutex, NULL);
}

static struct block **bucket_of(const void *key) {
    return &buckets[(uintptr_t)key * UINT64_C(0x9e3779b97f4a7c15) >> (64 - BITS)];
}

static struct block **link_to(enum kind kind, const void *key) {
    struct block **link = bucket_of(key);
    while (*link && ((*link)->key != key || (*link)->kind != kind)) link = &(*link)->next;
    return link;
}

static struct block *unlink_at(struct block **link) {
    struct block *block = *link;
    if (block) *link = block->next, count--;
    return block;
}

static void link_in(struct block *block) {
    count++;
    block->next = *bucket_of(block->key);
    *bucket_of(block->key) = block;
}

struct block *new_block(enum kind kind, const void *key, struct gpu *gpu, int64_t bytes) {
    struct block *block = malloc(sizeof *block);
    if (block) *block = (struct block){kind, key, gpu, bytes, .references = 1};
    return block;
}

void keep_block(struct block *block) {
    pthread_mutex_lock(&mutex);
    link_in(block);
    pthread_mutex_unlock(&mutex);
}

void keep_holder(enum kind kind, const void *key, int64_t bytes, struct block *memory) {
    struct block *holder = new_block(kind, key, NULL, bytes);
    if (!holder) return drop_block(memory);
    holder->within = memory;
    keep_block(holder);
}

struct block *take_block(enum kind kind, const void *key) {
    pthread_mutex_lock(&mutex);
    struct block *block = unlink_at(link_to(kind, key));
    pthread_mutex_unlock(&mutex);
    return block;
}

struct block *share_block(enum kind kind, const void *key) {
    pthread_mutex_lock(&mutex);
    struct block *block = *link_to(kind, key);
    if (block) block->references++;
    pthread_mutex_unlock(&mutex);
    return block;
}

/* The driver may have freed another slab at that address a moment ago, so the size must match too. */
struct block *share_slab(struct gpu *gpu, const void *base, int64_t bytes, bool *is_new) {
    pthread_mutex_lock(&mutex);
    struct block *slab = *bucket_of(base);
    while (slab && (slab->kind != SLAB || slab->key != base || slab->bytes != bytes || slab->gpu != gpu)) slab = slab->next;
    *is_new = !slab;
    if (slab) slab->references++;
    else if ((slab = new_block(SLAB, base, gpu, bytes))) link_in(slab);
    pthread_mutex_unlock(&mutex);
    return slab;
}

static bool drop_reference(struct block *block) {
    if (block->kind != SLAB) return !--block->references;
    pthread_mutex_lock(&mutex);
    bool was_last = !--block->references;
    struct block **link = bucket_of(block->key);
    while (was_last && *link != block) link = &(*link)->next;
    if (was_last) unlink_at(link);
    pthread_mutex_unlock(&mutex);
    return was_last;
}

void drop_block(struct block *block) {
    if (!block || !drop_reference(block)) return;
    if (block->gpu) adjust(block->gpu, -block->bytes);
    drop_block(block->within);
    free(block);
}

void drop_blocks_of(const void *owner) {
    struct block *taken = NULL, *block;
    pthread_mutex_lock(&mutex);
    for (size_t bucket = 0; owner && count && bucket < 1 << BITS; bucket++) {
        for (struct block **link = &buckets[bucket]; (block = *link);) {
            if (block->owner == owner) unlink_at(link)->next = taken, taken = block;
            else link = &block->next;
        }
    }
    pthread_mutex_unlock(&mutex);
    while ((block = taken)) taken = block->next, drop_block(block);
}

int freed(struct block *block, int result) {
    if (result == SUCCESS) drop_block(block);
    else if (block) keep_block(block);
    return result;
}
