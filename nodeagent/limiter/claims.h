/* The way of every allocation: charge, call the driver, then keep or refund. */
#pragma once
#include "blocks.h"

struct claim {
    enum library library;
    enum kind kind;
    struct card *card;
    int64_t bytes;
    const void *owner;
    struct block *block;
    int64_t waiting_since;
};

/* On the calling thread's card, and owned by its context. */
struct claim claim_here(enum library, enum kind, size_t bytes);
bool open_claim(struct claim *);
bool is_inside_claim(void);
/* After the driver's own refusal: whether to ask again, since a borrower may be evicted. */
bool await_room(struct claim *);
/* With no key, it is refunded. */
void close_claim(struct claim *, const void *key);

/* The product, or more than any card has. */
int64_t times(size_t, size_t);

/* `key` is read only after `call` has succeeded. */
#define ALLOCATE(new_claim, key, call)                                \
    ({                                                                \
        struct claim claim = new_claim;                               \
        int result = OUT_OF_MEMORY;                                   \
        if (open_claim(&claim)) {                                     \
            do result = call;                                         \
            while (result == OUT_OF_MEMORY && await_room(&claim));    \
            close_claim(&claim, result == SUCCESS ? key : NULL);      \
        }                                                             \
        result;                                                       \
    })
