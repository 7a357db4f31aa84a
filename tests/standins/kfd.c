/* AMD's kernel driver and libdrm, beneath the real HIP and ROCr. It must be loaded before libc.
 * It counts the memory that they really take. No kernel runs: its packet only takes time. */
#include "machine.h"

#include <dirent.h>
#include <errno.h>
#include <linux/kfd_ioctl.h>
#include <pthread.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <time.h>

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
/* As host.py numbers them. */
enum { FIRST_GPU_ID = 4001, FIRST_MINOR = 128 };
enum { MAX_QUEUES = 256, PACKET_BYTES = 64, EXPORT_DMABUF = 0x24 };

struct buffer { int gpu; int64_t vram, offset, bytes; };

static struct queue {
    char *ring;
    uint64_t packets, gpu, units;
    _Atomic uint64_t *read, *written;
    int64_t busy_until;
} queues[MAX_QUEUES];

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t signalled = PTHREAD_COND_INITIALIZER;
static int kfd = -1, backing, has_processor;
static uint32_t last_mask[16];

static int64_t now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int fail(int error) { return errno = error, -1; }

/* One sparse file is the memory behind every device file. */
static int open_device(void) {
    open_machine();
    if (!backing && ftruncate(backing = memfd_create("gpu", MFD_CLOEXEC), 1ll << 46)) abort();
    return fcntl(backing, F_DUPFD_CLOEXEC, 0);
}

int drmOpenRender(int minor) {
    open_machine();
    return minor >= FIRST_MINOR && minor < FIRST_MINOR + machine->count ? open_device() : fail(ENOENT);
}

/* The topology lies beside this library. */
static const char *redirected(const char *path, char *to) {
    static const char topology[] = "/sys/devices/virtual/kfd/kfd/";
    if (strncmp(path, topology, strlen(topology))) return path;
    open_machine();
    sprintf(to, "%.*s/%s", (int)(strrchr(machine_path, '/') - machine_path), machine_path, path + strlen(topology));
    return to;
}

FILE *fopen(const char *path, const char *mode) { return NEXT(fopen)(redirected(path, (char[8192]){0}), mode); }
DIR *opendir(const char *path) { return NEXT(opendir)(redirected(path, (char[8192]){0})); }

int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int), minor;
    va_end(rest);
    if (!strcmp(path, "/dev/kfd")) return kfd = open_device();
    if (sscanf(path, "/dev/dri/renderD%d", &minor) == 1) return drmOpenRender(minor);
    return syscall(SYS_openat, AT_FDCWD, redirected(path, (char[8192]){0}), flags, mode);
}

int drmClose(int file) { return close(file); }
int drmCommandWriteRead(int file, unsigned long command, uint64_t *offset) { return *offset = 1ull << 44, 0; }
int amdgpu_device_initialize(int file, uint32_t *major, uint32_t *minor, intptr_t *device) { return *major = 3, *minor = 57, *device = dup(file), 0; }
int amdgpu_device_deinitialize(intptr_t device) { return close(device); }
int amdgpu_device_get_fd(intptr_t device) { return device; }
const char *amdgpu_get_marketing_name(intptr_t device) { return "AMD stand-in"; }
/* The revision and family of a Navi 31, by which ROCr lays out arrays. */
int amdgpu_query_gpu_info(intptr_t device, void *info) { return memcpy(info, (uint32_t[16]){0, 0, 1, 145}, 64), 0; }
int amdgpu_bo_import(intptr_t device, int type, uint32_t file, uint64_t *result) { return result[0] = 1, result[1] = 0; }
int amdgpu_bo_export(void *buffer, int type, uint32_t *handle) { return *handle = 1, 0; }
int amdgpu_bo_free(void *buffer) { return 0; }
int amdgpu_bo_va_op(void *buffer) { return 0; }
long mbind(void *address) { return 0; }

static int64_t free_on(int gpu, int exactly) { return machine->gpus[gpu].total - used_on(&machine->gpus[gpu], exactly); }

static int allocate(struct kfd_ioctl_alloc_memory_of_gpu_args *asked) {
    static int64_t end = 1 << 20;
    int gpu = asked->gpu_id - FIRST_GPU_ID;
    int64_t vram = asked->flags & KFD_IOC_ALLOC_MEM_FLAGS_VRAM ? asked->size : 0;
    if (vram && vram > free_on(gpu, 0) && vram > free_on(gpu, 1)) return fail(ENOMEM);
    struct buffer *buffer = malloc(sizeof *buffer);
    *buffer = (struct buffer){gpu, vram, end, asked->size};
    holder()->bytes[gpu] += vram;
    if (used_on(&machine->gpus[gpu], 0) > machine->gpus[gpu].peak && used_on(&machine->gpus[gpu], 1) > machine->gpus[gpu].peak)
        machine->gpus[gpu].peak = used_on(&machine->gpus[gpu], 1);
    asked->handle = (uintptr_t)buffer;
    asked->mmap_offset = end;
    end += (asked->size | 0xfffff) + 1;
    return 0;
}

static int release(struct buffer *buffer) {
    holder()->bytes[buffer->gpu] -= buffer->vram;
    fallocate(backing, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, buffer->offset, buffer->bytes);
    return free(buffer), 0;
}

/* A kernel takes 200 ns for each of its threads, spread over the units that the mask leaves. */
static int process_packet(struct queue *queue) {
    enum { INVALID = 1, DISPATCH = 2, GRID = 12, SIGNAL = 56, SIGNAL_VALUE = 8 };
    if (!queue->ring || *queue->read >= *queue->written) return 0;
    char *packet = queue->ring + *queue->read % queue->packets * PACKET_BYTES;
    int type = *(_Atomic uint8_t *)packet;
    if (type == INVALID) return 0;
    if (type == DISPATCH && !queue->busy_until) queue->busy_until = now(CLOCK_MONOTONIC) + 200ll * *(uint32_t *)(packet + GRID) / queue->units;
    if (now(CLOCK_MONOTONIC) < queue->busy_until) return 1;
    char *signal = *(char **)(packet + SIGNAL);
    queue->busy_until = 0;
    *(_Atomic uint16_t *)packet = INVALID;
    ++*queue->read;
    if (signal) --*(_Atomic int64_t *)(signal + SIGNAL_VALUE);
    pthread_cond_broadcast(&signalled);
    return 1;
}

/* A doorbell is a plain write to memory, so the queues are polled. */
static void *process_queues(void *unused) {
    for (int idle = 0;; usleep(idle < 200 ? 20 : 1000)) {
        pthread_mutex_lock(&mutex);
        idle += idle < 200;
        for (struct queue *queue = queues; queue < queues + MAX_QUEUES; queue++)
            while (process_packet(queue) && (idle = 0, !queue->busy_until)) {}
        pthread_mutex_unlock(&mutex);
    }
    return NULL;
}

static int create_queue(struct kfd_ioctl_create_queue_args *asked) {
    pthread_t processor;
    if (asked->queue_type != KFD_IOC_QUEUE_TYPE_COMPUTE_AQL) return fail(EINVAL);
    for (asked->queue_id = 0; queues[asked->queue_id].ring;) asked->queue_id++;
    asked->doorbell_offset = (1ull << 45) + asked->queue_id * 8;
    queues[asked->queue_id] = (struct queue){
        (char *)asked->ring_base_address, asked->ring_size / PACKET_BYTES, asked->gpu_id - FIRST_GPU_ID, 40,
        (void *)asked->read_pointer_address, (void *)asked->write_pointer_address};
    return has_processor++ ? 0 : pthread_create(&processor, NULL, process_queues, NULL);
}

static int set_mask(struct kfd_ioctl_set_cu_mask_args *asked) {
    struct queue *queue = &queues[asked->queue_id];
    memcpy(memset(last_mask, 0, sizeof last_mask), (void *)asked->cu_mask_ptr, asked->num_cu_mask / 8);
    queue->units = 0;
    for (int word = 0; word < 16; word++) queue->units += __builtin_popcount(last_mask[word]);
    return queue->units ? 0 : fail(EINVAL);
}

/* For the tests: the first 32 units of the mask that was set last. */
uint32_t standin_mask(void) { return last_mask[0]; }

static int list_apertures(struct kfd_ioctl_get_process_apertures_new_args *asked) {
    struct kfd_process_device_apertures *each = (void *)asked->kfd_process_device_apertures_ptr;
    asked->num_of_nodes = machine->count;
    for (int gpu = 0; each && gpu < machine->count; gpu++)
        each[gpu] = (__typeof__(*each)){1ull << 48, (1ull << 48) + UINT32_MAX, 2ull << 48, (2ull << 48) + UINT32_MAX, 1 << 16, (1ull << 47) - 1, FIRST_GPU_ID + gpu};
    return 0;
}

/* ROCr looks at its signals again after every wait, so any of them may end this one. */
static int wait_for_events(struct kfd_ioctl_wait_events_args *asked) {
    int64_t until = now(CLOCK_REALTIME) + 5000000;
    pthread_cond_timedwait(&signalled, &mutex, &(struct timespec){until / 1000000000, until % 1000000000});
    return asked->wait_result = KFD_IOC_WAIT_RESULT_TIMEOUT, 0;
}

static int answer(unsigned long request, void *arguments) {
    static uint32_t events;
#define AS(name) ((struct kfd_ioctl_##name##_args *)arguments)
#define IS(name) case _IOC_NR(AMDKFD_IOC_##name)
    switch (_IOC_NR(request)) {
    IS(GET_VERSION): return *AS(get_version) = (struct kfd_ioctl_get_version_args){1, 16}, 0;
    IS(GET_PROCESS_APERTURES_NEW): return list_apertures(arguments);
    IS(ALLOC_MEMORY_OF_GPU): return allocate(arguments);
    IS(FREE_MEMORY_OF_GPU): return release((void *)AS(free_memory_of_gpu)->handle);
    IS(MAP_MEMORY_TO_GPU):
    IS(UNMAP_MEMORY_FROM_GPU): return AS(map_memory_to_gpu)->n_success = AS(map_memory_to_gpu)->n_devices, 0;
    IS(AVAILABLE_MEMORY): return AS(get_available_memory)->available = free_on(AS(get_available_memory)->gpu_id - FIRST_GPU_ID, 1), 0;
    IS(CREATE_QUEUE): return create_queue(arguments);
    IS(DESTROY_QUEUE): return queues[AS(destroy_queue)->queue_id].ring = NULL, 0;
    IS(SET_CU_MASK): return set_mask(arguments);
    IS(SET_EVENT): return pthread_cond_broadcast(&signalled);
    IS(WAIT_EVENTS): return wait_for_events(arguments);
    IS(SET_XNACK_MODE): return AS(set_xnack_mode)->xnack_enabled = AS(set_xnack_mode)->xnack_enabled > 0, 0;
    IS(CREATE_EVENT):
        AS(create_event)->event_id = AS(create_event)->event_slot_index = 1 + events++ % 4095;
        return AS(create_event)->event_page_offset = 4096, 0;
    IS(GET_CLOCK_COUNTERS): {
        uint64_t time = now(CLOCK_MONOTONIC);
        return *AS(get_clock_counters) = (struct kfd_ioctl_get_clock_counters_args){time, time, time, 1000000000}, 0;
    }
    /* It is newer than Debian 12's header. The file comes after a handle and flags. */
    case EXPORT_DMABUF: return ((uint32_t *)arguments)[3] = open_device(), 0;
    }
    return 0;
}

int ioctl(int file, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *arguments = va_arg(rest, void *);
    va_end(rest);
    if (file != kfd) return syscall(SYS_ioctl, file, request, arguments);
    pthread_mutex_lock(&mutex);
    int result = answer(request, arguments);
    pthread_mutex_unlock(&mutex);
    return result;
}
