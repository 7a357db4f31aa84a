/* The container's cards. */
#pragma once
#include <time.h>

#include "formats.h"
#include "symbols.h"

#define MILLISECOND INT64_C(1000000)
#define SECOND (1000 * MILLISECOND)

struct card {
    const struct allowance *allowance;
    struct account *account;
    /* Null where launches are not paced. */
    struct seat *seats;
};

extern struct card cards[MAX_CARDS];
extern int card_count, ledger_file;

/* Each gives null for a card that has no limit. */
struct card *card_named(const char *name);
struct card *card_of(enum library, int device);
struct card *current_card(enum library);
int current_device(enum library);

/* Where CUDA and HIP say that memory should lie. */
struct placement {
    int type, handle_types, location, id;
};
int device_at(const struct placement *);

/* Between two calls of this, questions to the driver cannot spoil a graph capture in any thread. */
enum { RELAXED = 2 };
void swap_capture_mode(enum library, int *mode);
bool is_capturing(enum library, void *stream);

/* A forked child holds none of its parent's memory. */
void forget_slot(void), forget_blocks(void), forget_pools(void);

static inline int64_t read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static inline int64_t now(void) { return read_clock(CLOCK_MONOTONIC); }
static inline void nap(int64_t time) { nanosleep(&(struct timespec){0, time}, NULL); }
static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

/* One of the figures that the agent renews, or 0. */
#define ADVICE(card, field) \
    ((card)->allowance->field && now() < (card)->allowance->fresh_until ? (card)->allowance->field : 0)
