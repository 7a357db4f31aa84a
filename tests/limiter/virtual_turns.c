/* The fair queue with no GPU, at the times that a test states. */
#include "fair_queue.c"

static int slot;
int own_slot(void) { return slot; }

struct gpu *open_gpu(const struct allowance *allowance, queue_entry *queue) {
    struct gpu *gpu = malloc(sizeof *gpu);
    *gpu = (struct gpu){allowance, NULL, queue};
    return gpu;
}

bool is_paced(struct gpu *gpu, int64_t time) { return look_at(gpu, time).is_contended; }
bool has_server(struct gpu *gpu, int64_t time) { return look_at(gpu, time).server; }

void rest(struct gpu *gpu, int process, int64_t time) {
    slot = process;
    note_running(gpu, time, 0);
}

/* Ends one batch, and tells whether the next may begin. */
bool take_turn(struct gpu *gpu, int process, int64_t time) {
    rest(gpu, process, time);
    struct view view = look_at(gpu, time);
    if (view.must_wait) return false;
    gpu->went_first = view.rank == FIRST;
    note_running(gpu, time, LONGEST_SILENCE);
    return true;
}

void go_on(struct gpu *gpu, int process, int64_t time) {
    slot = process;
    note_running(gpu, time, LONGEST_SILENCE);
}

void stand_idle(struct gpu *gpu, int64_t since, int64_t time) { charge_server(look_at(gpu, time).server, since, time); }
