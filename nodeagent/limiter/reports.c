/* Shows the limit as the GPU's size. */
#include "ledger.h"
#include "pool_sizes.h"

static void report_size(struct gpu *gpu, size_t *size) {
    if (gpu && size) *size = gpu->allowance->limit;
}

HOOK(CUDA, cuMemGetInfo_v2, 3020, size_t *free, size_t *size) {
    int result = REAL(cuMemGetInfo_v2)(free, size);
    struct gpu *gpu = result ? NULL : current_gpu(CUDA);
    settle_pools();
    if (gpu && free) *free = free_on(gpu, *free);
    report_size(gpu, size);
    return result;
}

/* HIP has the free memory from kfd.c, and adds what ROCr keeps in its cache. */
HOOK(HIP, hipMemGetInfo, 0, size_t *free, size_t *size) {
    int result = REAL(hipMemGetInfo)(free, size);
    struct gpu *gpu = result ? NULL : current_gpu(HIP);
    if (gpu && free) *free = least(*free, gpu->allowance->limit);
    report_size(gpu, size);
    return result;
}

/* For calls that fill something in which the size lies at that offset. */
#define TELLS_SIZE(library, name, offset)                                           \
    HOOK(library, name, 3020, char *to, int device) {                               \
        int result = REAL(name)(to, device);                                        \
        if (!result) report_size(gpu_of(library, device), (size_t *)(to + offset)); \
        return result;                                                              \
    }

TELLS_SIZE(CUDA, cuDeviceTotalMem_v2, 0)
TELLS_SIZE(HIP, hipDeviceTotalMem, 0)
TELLS_SIZE(HIP, hipGetDeviceProperties, 256)
TELLS_SIZE(HIP, hipGetDevicePropertiesR0000, 256)
TELLS_SIZE(HIP, hipGetDevicePropertiesR0600, 288)

/* These two are what nvidia-smi shows. A GPU with unified memory has no answer of its own. */
static int report_to_nvml(int result, void *device, uint64_t *size, uint64_t *reserved, uint64_t *free, uint64_t *used) {
    enum { NOT_SUPPORTED = 3 };
    char uuid[96];
    if (result != SUCCESS && result != NOT_SUPPORTED) return result;
    if (VENDOR(NVML, nvmlDeviceGetUUID, void *, char *, unsigned)(device, uuid, sizeof uuid)) return result;
    struct gpu *gpu = gpu_named(uuid);
    if (!gpu) return result;
    settle_pools();
    *size = gpu->allowance->limit;
    *free = free_on(gpu, result == SUCCESS ? *free : *size);
    *used = least(used_on(gpu), *size);
    if (reserved) *reserved = most(*size - *free - *used, 0);
    return SUCCESS;
}

struct memory { uint64_t size, free, used; };
struct memory_v2 { unsigned version; uint64_t size, reserved, free, used; };

HOOK(NVML, nvmlDeviceGetMemoryInfo, 0, void *device, struct memory *to) {
    int result = REAL(nvmlDeviceGetMemoryInfo)(device, to);
    return to ? report_to_nvml(result, device, &to->size, NULL, &to->free, &to->used) : result;
}

HOOK(NVML, nvmlDeviceGetMemoryInfo_v2, 0, void *device, struct memory_v2 *to) {
    int result = REAL(nvmlDeviceGetMemoryInfo_v2)(device, to);
    return to ? report_to_nvml(result, device, &to->size, &to->reserved, &to->free, &to->used) : result;
}
