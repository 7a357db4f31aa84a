/* The way of every allocation: charge, call the driver, then keep or refund. */
#pragma once
#include "blocks.h"
#include "ledger.h"

struct charge {
    enum kind kind;
    struct gpu *gpu;
    int64_t bytes;
    const void *owner;
    struct block *block;
    struct wait wait;
};

/* On the GPU of the calling thread's CUDA context, and owned by that. */
struct charge charge_here(enum kind, size_t bytes);
/* The step in which CUDA takes memory, a power of two. It needs a context. */
int64_t page_size(void);
bool open_charge(struct charge *);
bool is_inside_charge(void);
/* With no key, it is refunded. */
void close_charge(struct charge *, const void *key);

/* `key` is read only after `call` has succeeded. */
#define ALLOCATE(new_charge, key, call)                                                            \
    ({                                                                                             \
        struct charge charge = new_charge;                                                         \
        int result = OUT_OF_MEMORY;                                                                \
        if (open_charge(&charge)) {                                                                \
            do result = call;                                                                      \
            while (result == OUT_OF_MEMORY && await_room(charge.gpu, charge.bytes, &charge.wait)); \
            close_charge(&charge, result == SUCCESS ? key : NULL);                                 \
        }                                                                                          \
        result;                                                                                    \
    })
