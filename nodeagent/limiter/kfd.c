#define _GNU_SOURCE
#include "kfd.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "blocks.h"
#include "ledger.h"
#include "loader.h"
#include "topology.h"

#define OVERDRAFT (INT64_C(64) << 20)

/* From the kernel's kfd_ioctl.h. */
#define ALLOCATE_MEMORY 0xc0284b16
#define FREE_MEMORY 0x40084b17
#define AVAILABLE_MEMORY 0xc0104b23
enum { VRAM = 1 };
struct allocation { uint64_t address, bytes; void *handle; uint64_t offset; uint32_t gpu_id, flags; };
struct available { uint64_t bytes; uint32_t gpu_id; };

PER_THREAD struct kfd_call *followed;
static int (*next_ioctl)(int, unsigned long, void *);

struct kfd_call *follow_kfd(struct kfd_call *call) {
    struct kfd_call *earlier = followed;
    followed = call;
    return earlier;
}

/* At the start, since a signal handler may be the first to call ioctl. Another library that wraps
 * it would have brought libdl along. */
__attribute__((constructor)) static void find_next_ioctl(void) {
    if (has_libdl()) next_ioctl = LOADER(dlsym)(RTLD_NEXT, "ioctl");
}

UNCHECKED static int pass_on(int file, unsigned long request, void *arguments) {
    return next_ioctl ? next_ioctl(file, request, arguments) : syscall(SYS_ioctl, file, request, arguments);
}

static int allocate(int file, struct allocation *asked) {
    struct gpu *gpu = asked->flags & VRAM ? gpu_with_id(asked->gpu_id) : NULL;
    struct kfd_call *call = followed ?: &(struct kfd_call){0};
    /* HIP would put an array that has been refused into the host's memory. */
    if (!gpu && call->is_allocation && call->failed_bytes) return errno = ENOMEM, -1;
    if (!gpu) return pass_on(file, ALLOCATE_MEMORY, asked);
    int64_t bytes = times(asked->bytes, 1);
    struct block *block = new_block(BUFFER, NULL, gpu, bytes);
    bool is_charged = block && try_charge(gpu, bytes, call->is_allocation ? 0 : OVERDRAFT);
    int result = is_charged ? pass_on(file, ALLOCATE_MEMORY, asked) : -1, error = is_charged ? errno : ENOMEM;
    if (result == 0) {
        block->key = asked->handle;
        keep_block(block);
        /* After a failure, ROCr empties its cache and asks again. */
        if (call->failed_bytes == bytes) call->failed_bytes = 0;
        return 0;
    }
    if (is_charged) drop_block(block);
    else free(block);
    if (error == ENOMEM) call->failed_bytes = bytes, call->full_gpu = is_charged ? gpu : NULL;
    errno = error;
    return result;
}

/* ROCr sets 140 MiB aside for kernels' stacks, unless it hears here that memory is short. */
static int report_available(int file, struct available *answer) {
    int result = pass_on(file, AVAILABLE_MEMORY, answer);
    struct gpu *gpu = result ? NULL : gpu_with_id(answer->gpu_id);
    if (gpu) answer->bytes = free_on(gpu, answer->bytes);
    return result;
}

UNCHECKED EXPORTED int ioctl(int file, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *arguments = va_arg(rest, void *);
    va_end(rest);
    switch (arguments ? (uint32_t)request : 0) {
    case ALLOCATE_MEMORY: return allocate(file, arguments);
    case FREE_MEMORY: return FREE(BUFFER, *(void **)arguments, pass_on(file, request, arguments));
    case AVAILABLE_MEMORY: return report_available(file, arguments);
    default: return pass_on(file, request, arguments);
    }
}
