#include "fair_queue.h"

#include <stdlib.h>

#include "ledger.h"

#define LATELY SECOND
#define ABANDONED (30 * SECOND)
/* How far a container can fall behind. It bounds the wait of the others when that one wakes up. */
#define MOST_CREDIT (500 * MILLISECOND)
/* Low priority leaves the GPU alone for this long after others, who are not seen during a batch. */
#define DEFERENCE (5 * MILLISECOND)
/* A reserve is counted in the time that it took to fill. Long work can overdraw it. */
#define FULL_RESERVE SECOND
#define MOST_DEBT (2 * SECOND)
/* Work that overdraws it this far would outrun MOST_CREDIT if it went first between ordinary turns.
 * So those are charged to the reserve too, until the debt is paid. */
#define DEEP_DEBT (MOST_CREDIT / 2)
/* The neighbours' short batches are paid only from the part above this. */
#define KEPT_RESERVE (FULL_RESERVE / 2)

/* Also false for a time from before a reboot. */
static bool is_within(int64_t span, int64_t earlier, int64_t time) { return llabs(time - earlier) < span; }

static struct runner *own_runner(queue_entry *entry) {
    return &entry->runners[most(own_slot(), 0) % (priority_of(entry->container) == HIGH ? RUNNERS - 1 : RUNNERS)];
}

/* The reserve is stored as the time at which it was empty, or will be out of debt. */
static _Atomic int64_t *empty_at(queue_entry *entry) { return &entry->runners[RUNNERS - 1].seen_at; }

static int64_t reserve_since(int64_t empty, int64_t time) {
    return is_within(ABANDONED, empty, time) ? least(time - empty, FULL_RESERVE) : FULL_RESERVE;
}

static bool has_reserve(queue_entry *entry) { return priority_of(entry->container) == HIGH && entry->cores; }
static int64_t reserve_of(queue_entry *entry, int64_t time) { return has_reserve(entry) ? reserve_since(*empty_at(entry), time) : 0; }

static void spend_reserve(queue_entry *entry, int64_t time, int64_t cost) {
    int64_t empty = *empty_at(entry);
    while (!atomic_compare_exchange_weak(empty_at(entry), &empty, time + least(cost - reserve_since(empty, time), MOST_DEBT))) {}
}

static enum rank rank_of(queue_entry *entry, int64_t time) {
    return priority_of(entry->container) == LOW ? LAST : reserve_of(entry, time) > 0 ? FIRST : IN_TURN;
}

static int64_t furthest_on(struct gpu *gpu) {
    int64_t furthest = 0;
    for (queue_entry *entry = gpu->queue; entry < gpu->queue + QUEUE_ENTRIES && entry->container; entry++)
        furthest = most(furthest, entry->spent);
    return furthest;
}

static queue_entry *own_entry(struct gpu *gpu, int64_t time) {
    queue_entry *queue = gpu->queue;
    for (queue_entry *entry = queue; entry < queue + QUEUE_ENTRIES && entry->container; entry++)
        if (entry->container == gpu->allowance->container) return entry;
    for (queue_entry *entry = queue; entry < queue + QUEUE_ENTRIES; entry++) {
        int64_t last = entry->launched_at;
        if (last && is_within(ABANDONED, last, time)) continue;
        if (!atomic_compare_exchange_strong(&entry->launched_at, &last, time)) continue;
        entry->cores = gpu->allowance->cores;
        entry->spent = furthest_on(gpu);
        entry->runners[RUNNERS - 1].linger = 0;
        entry->container = gpu->allowance->container;
        return entry;
    }
    return NULL;
}

static int running_in(queue_entry *entry, int64_t time, struct runner *except) {
    int running = 0;
    for (struct runner *runner = entry->runners; runner < entry->runners + RUNNERS; runner++)
        running += runner != except && is_within(runner->linger, runner->seen_at, time);
    return running;
}

static bool was_just_seen(queue_entry *entry, int64_t time) {
    for (struct runner *runner = entry->runners; runner < entry->runners + RUNNERS; runner++)
        if (is_within(DEFERENCE, runner->seen_at, time)) return true;
    return false;
}

struct view look_at(struct gpu *gpu, int64_t time) {
    struct view view = {.own = own_entry(gpu, time)};
    if (!view.own) return view;
    view.own->launched_at = time;
    int64_t cores = gpu->allowance->cores, allocated = 0, best_efforts = !cores;
    /* The share may have been resized. */
    if (view.own->cores != cores) view.own->cores = cores;
    view.rank = rank_of(view.own, time);
    /* Even alone, so that whoever comes finds little of its work queued. */
    view.is_contended = view.rank == LAST;
    for (queue_entry *entry = gpu->queue; entry < gpu->queue + QUEUE_ENTRIES && entry->container; entry++) {
        if (entry->container == view.own->container || !is_within(LATELY, entry->launched_at, time)) continue;
        int running = running_in(entry, time, NULL);
        enum rank rank = rank_of(entry, time);
        /* Those of low priority divide the GPU only among themselves. */
        if ((rank == LAST) == (view.rank == LAST)) allocated += entry->cores, best_efforts += !entry->cores;
        view.is_contended |= cores || entry->cores || rank == LAST;
        /* One that has just gone first finds the others held back, and must not take their turn too. */
        bool is_waiting = running || (has_reserve(view.own) && view.rank == IN_TURN && is_within(SHORTEST_BATCH, entry->launched_at, time));
        if (rank == view.rank) view.must_wait |= is_waiting && entry->spent < view.own->spent;
        if (rank > view.rank) view.must_wait |= running || (view.rank == LAST && was_just_seen(entry, time));
        if (reserve_of(entry, time) > (view.server ? reserve_of(view.server, time) : KEPT_RESERVE)) view.server = entry;
        view.others_running += running;
    }
    /* Those that allocated nothing divide what is left. */
    view.spare_weight = most((100 - allocated - cores) / most(best_efforts, 1), 1);
    view.weight = cores ?: view.spare_weight;
    return view;
}

void note_running(struct gpu *gpu, int64_t time, int64_t linger) {
    struct view view = look_at(gpu, time);
    if (!view.own) return;
    struct runner *runner = own_runner(view.own);
    int64_t since = time - atomic_exchange(&runner->seen_at, time);
    int64_t ran = most(least(since, atomic_exchange(&runner->linger, linger)), 0);
    int running = 1 + view.others_running + running_in(view.own, time, runner);
    int64_t cost = ran * 100 / view.weight / running;
    view.own->spent += most(cost, furthest_on(gpu) - MOST_CREDIT - view.own->spent);
    int64_t reserve = reserve_of(view.own, time);
    gpu->is_overdrawn = reserve < (gpu->is_overdrawn ? 0 : -DEEP_DEBT);
    if (reserve > 0 || gpu->went_first || gpu->is_overdrawn) spend_reserve(view.own, time, cost);
}

void charge_server(queue_entry *server, int64_t since, int64_t time) {
    spend_reserve(server, time, least(time - since, LONGEST_SILENCE) * 100 / most(server->cores, 1));
}

/* Corrects the charges for a time in which this process counted as running but had no work queued. */
static void note_idle(struct gpu *gpu, int64_t from, int64_t to) {
    note_running(gpu, from, 0);
    struct view view = look_at(gpu, to);
    if (!view.others_running || to <= from) return;
    /* The neighbours divided that time by one process too many. */
    int running = view.others_running + running_in(view.own, to, own_runner(view.own));
    int64_t unpaid = (to - from) / running / (running + 1);
    for (queue_entry *entry = gpu->queue; entry < gpu->queue + QUEUE_ENTRIES && entry->container; entry++)
        if (entry != view.own) entry->spent += unpaid * running_in(entry, to, NULL) * 100 / (entry->cores ?: view.spare_weight);
}

struct ending account_while(struct gpu *gpu, bool (*is_running)(void *), void *work, int64_t patience, int64_t usual) {
    int64_t since = now(), busy_at = since, waited = 0;
    while (is_running(work)) {
        note_running(gpu, busy_at = since + waited, LONGEST_SILENCE);
        if (waited >= patience) return (struct ending){busy_at, SHORTEST_BATCH, true};
        if (waited > MILLISECOND / 20) nap(least(waited / 32, MILLISECOND));
        waited = now() - since;
    }
    /* On a busy CPU the last two queries can be many milliseconds apart, and the stream was empty
     * for part of that time. On average the work ended halfway, or after half a batch if sooner.
     * Work that went first has kept the neighbours out until now, so it gets no such correction. */
    int64_t noticed_at = now();
    int64_t ended_at = busy_at + least(noticed_at - busy_at, most(usual, SHORTEST_BATCH)) / 2;
    if (waited && !gpu->went_first) note_idle(gpu, ended_at, least(noticed_at, busy_at + LONGEST_SILENCE));
    /* One that had to wait is about to launch more. One that did not is not short of the GPU. */
    int64_t linger = least(waited, SHORTEST_BATCH);
    note_running(gpu, noticed_at, linger);
    return (struct ending){ended_at, linger, false};
}
