/* Counts AMD's memory where ROCr takes it from the kernel driver. That is after all rounding and
 * caching, and whichever of HIP's calls asked for it. */
#pragma once
#include "gpus.h"

/* What became of the requests that a thread made during one of the program's calls. */
struct kfd_call {
    /* Other requests are the runtime's own, for code and queues, and may overdraw the limit a little. */
    bool is_allocation;
    /* The size of the last one that failed, unless it has succeeded since. */
    int64_t failed_bytes;
    /* Its GPU, if it was the kernel that had no room. */
    struct gpu *full_gpu;
};

/* Follows this thread's requests there, or nowhere. Gives the earlier place. */
struct kfd_call *follow_kfd(struct kfd_call *);
