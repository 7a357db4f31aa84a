#include "claims.h"

#include <stdlib.h>

#include "ledger.h"
#include "pools.h"

/* HIP's functions call one another. Only the outermost counts. */
PER_THREAD bool is_inside;

bool is_inside_claim(void) { return is_inside; }

int64_t times(size_t one, size_t other) {
    const size_t too_much = (size_t)1 << 60;
    size_t product;
    return __builtin_mul_overflow(one, other, &product) || product > too_much ? too_much : product;
}

struct claim claim_here(enum library library, enum kind kind, size_t bytes) {
    struct card *card = current_card(library);
    void *owner = card;
    if (card && library == CUDA) VENDOR(CUDA, cuCtxGetCurrent, void **)(&owner);
    return (struct claim){library, kind, card, times(bytes, 1), owner, NULL, 0};
}

bool open_claim(struct claim *claim) {
    if (is_inside || !claim->bytes) claim->card = NULL;
    if (!claim->card) return true;
    if (!(claim->block = malloc(sizeof *claim->block))) return false;
    is_inside = charge(claim->card, claim->bytes) || (trim_pools() && charge(claim->card, claim->bytes));
    if (!is_inside) free(claim->block);
    return is_inside;
}

bool await_room(struct claim *claim) {
    struct card *card = claim->card;
    if (!card || used_on(card) > card->allowance->share) return false;
    if (!claim->waiting_since) claim->waiting_since = now();
    if (now() - claim->waiting_since >= ADVICE(card, patience)) return false;
    card->account->starved_for = claim->bytes;
    card->account->starved_at = now();
    /* HIP would remember the failure after the next try has succeeded. */
    if (claim->library == HIP) VENDOR(HIP, hipGetLastError, void)();
    nap(50 * MILLISECOND);
    return true;
}

void close_claim(struct claim *claim, const void *key) {
    if (!claim->card) return;
    is_inside = false;
    if (claim->waiting_since) claim->card->account->starved_for = 0;
    *claim->block = (struct block){claim->kind, key, claim->card, claim->bytes, claim->owner, 1, NULL, NULL};
    (key ? keep_block : drop_block)(claim->block);
}
