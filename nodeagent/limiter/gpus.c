/* Opens the container's files when a GPU is first used, so no variable is needed. */
#define _GNU_SOURCE
#include "gpus.h"
#include "folder.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct gpu gpus[MAX_GPUS];
int gpu_count, ledger_file;
static char folder[PATH_MAX - 32];

/* Gives how many items the file holds, or -1. It stays open only if `file` asks for that. */
static int map_own(const char *name, int protection, size_t item, void *to, int *file) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    int opened = open(path, O_CLOEXEC | (protection & PROT_WRITE ? O_RDWR : O_RDONLY));
    if (opened < 0) return -1;
    off_t size = lseek(opened, 0, SEEK_END);
    void *content = mmap(NULL, size, protection, MAP_SHARED, opened, 0);
    if (file) *file = opened;
    else close(opened);
    memcpy(to, &content, sizeof content);
    return content == MAP_FAILED && size ? -1 : size / (off_t)item;
}

static void open_gpus(void) {
    struct allowance *allowances = NULL;
    struct account *accounts = NULL;
    find_folder(folder, sizeof folder);
    int count = map_own("limits", PROT_READ, sizeof *allowances, &allowances, NULL);
    /* A claim's container that has whole GPUs. */
    if (!count) return;
    int kept = map_own("ledger", PROT_READ | PROT_WRITE, sizeof *accounts, &accounts, &ledger_file);
    if (count < 0 || kept < count) {
        fputs("gpuslice: the limiter cannot open its files, and limits nothing\n", stderr);
        return;
    }
    for (gpu_count = 0; gpu_count < least(count, MAX_GPUS); gpu_count++) {
        char name[32];
        queue_entry *queue;
        snprintf(name, sizeof name, "seats-%d", gpu_count);
        if (map_own(name, PROT_READ | PROT_WRITE, sizeof *queue, &queue, NULL) < QUEUE_ENTRIES) queue = NULL;
        gpus[gpu_count] = (struct gpu){&allowances[gpu_count], &accounts[gpu_count], queue};
    }
}

/* pthread_once is not in libc before glibc 2.34. The state names the process that is opening the
 * files, so that a child that is forked meanwhile does not wait for it. */
static void open_once(void) {
    enum { DONE = -1 };
    static _Atomic int state;
    for (int seen; (seen = state) != DONE;) {
        if (seen == getpid()) {
            nap(MILLISECOND);
        } else if (atomic_compare_exchange_strong(&state, &seen, getpid())) {
            open_gpus();
            state = DONE;
        }
    }
}

struct gpu *gpu_named(const char *name) {
    open_once();
    for (struct gpu *gpu = gpus; gpu < gpus + gpu_count; gpu++)
        if (strcasestr(gpu->allowance->name, name)) return gpu;
    return NULL;
}

/* Numbers will not do: CUDA_VISIBLE_DEVICES and its kin change them from process to process. */
static int identify(enum library library, int device, struct gpu **gpu) {
    char name[64], *end = name;
    if (library == HIP) {
        int error = VENDOR(HIP, hipDeviceGetPCIBusId, char *, int, int)(name, sizeof name, device);
        if (error || (*gpu = gpu_named(name))) return error;
        /* Older ROCm leaves out the partition. */
        name[strcspn(name, ".")] = 0;
    } else {
        unsigned char uuid[16];
        int error = VENDOR(CUDA, cuDeviceGetUuid_v2, unsigned char *, int)(uuid, device);
        if (error) return error;
        for (int at = 0; at < 16; at++)
            end += sprintf(end, at >= 4 && at <= 10 && at % 2 == 0 ? "-%02x" : "%02x", uuid[at]);
    }
    *gpu = gpu_named(name);
    return SUCCESS;
}

struct gpu *gpu_of(enum library library, int device) {
    static struct gpu unlimited, *_Atomic known[2][MAX_GPUS];
    if (device < 0 || device >= MAX_GPUS) return NULL;
    struct gpu *gpu = known[library][device];
    if (!gpu && identify(library, device, &gpu) == SUCCESS)
        known[library][device] = gpu ? gpu : &unlimited;
    return gpu == &unlimited ? NULL : gpu;
}

int current_device(enum library library) {
    int device;
    return PAIR(library, cuCtxGetDevice, hipGetDevice, int *)(&device) == SUCCESS ? device : -1;
}

struct gpu *current_gpu(enum library library) { return gpu_of(library, current_device(library)); }

int device_at(const struct placement *placement) {
    enum { DEVICE = 1, PART_OF_DEVICE = 6 };
    if (placement && placement->location == PART_OF_DEVICE) return placement->id & 0xff;
    return placement && placement->location == DEVICE ? placement->id : -1;
}

void swap_capture_mode(int *mode) { VENDOR(CUDA, cuThreadExchangeStreamCaptureMode, int *)(mode); }

bool is_capturing(enum library library, void *stream) {
    int status = 0;
    PAIR(library, cuStreamIsCapturing, hipStreamIsCapturing, void *, int *)(stream, &status);
    return status;
}
