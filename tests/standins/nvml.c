/* libnvidia-ml.so.1. NVIDIA's header checks every signature and gives the versioned names. */
#include "machine.h"

#include <nvml.h>
#include <signal.h>

static int64_t next_xid;
static int listening[MAX_GPUS];

static nvmlReturn_t trouble(volatile struct gpu *gpu) {
    while (gpu->hangs) usleep(10000);
    if (gpu->crashes) raise(SIGSEGV);
    return machine->error ? machine->error : gpu->error;
}

#define GPU                                   \
    struct gpu *gpu = (struct gpu *)device; \
    nvmlReturn_t error = trouble(gpu);        \
    if (error) return error

#define ANSWER(to, value) \
    do { *(to) = (value); return NVML_SUCCESS; } while (0)

static nvmlReturn_t text(char *to, unsigned size, const char *from) {
    return (unsigned)snprintf(to, size, "%s", from) < size ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

static nvmlReturn_t describe_bus(nvmlPciInfo_t *pci, unsigned bus) {
    *pci = (nvmlPciInfo_t){.bus = bus};
    snprintf(pci->busId, sizeof pci->busId, "00000000:%02X:00.0", bus);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    open_machine();
    while (machine->starts_slowly) usleep(10000);
    return machine->error;
}

nvmlReturn_t nvmlInit(void) { return nvmlInitWithFlags(0); }
nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }
const char *nvmlErrorString(nvmlReturn_t error) { return "an error of the stand-in"; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *to, unsigned size) { return text(to, size, machine->version); }
nvmlReturn_t nvmlDeviceGetCount(unsigned *count) { *count = machine->count; return machine->error; }

nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned index, nvmlDevice_t *device) {
    if (index >= machine->count) return NVML_ERROR_INVALID_ARGUMENT;
    *device = (nvmlDevice_t)&machine->gpus[index];
    return trouble(&machine->gpus[index]);
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
    for (int index = 0; index < machine->count; index++)
        if (!strcmp(uuid, machine->gpus[index].uuid)) return nvmlDeviceGetHandleByIndex(index, device);
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *to) { GPU; ANSWER(to, gpu - machine->gpus); }
nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *to, unsigned size) { GPU; return text(to, size, gpu->uuid); }
nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *to, unsigned size) { GPU; return text(to, size, gpu->name); }
nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned *to) { GPU; ANSWER(to, gpu->minor); }
nvmlReturn_t nvmlDeviceGetPciInfo(nvmlDevice_t device, nvmlPciInfo_t *to) { GPU; return describe_bus(to, gpu->bus); }
nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t device, unsigned *to) { GPU; ANSWER(to, gpu->parent > 0); }
nvmlReturn_t nvmlDeviceGetArchitecture(nvmlDevice_t device, nvmlDeviceArchitecture_t *to) { GPU; ANSWER(to, NVML_DEVICE_ARCH_HOPPER); }
nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t device, nvmlComputeMode_t *to) { GPU; ANSWER(to, gpu->compute_mode); }
nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned *to) { GPU; ANSWER(to, gpu->milliwatts); }

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor, unsigned *to) {
    GPU;
    ANSWER(to, gpu->celsius);
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *to) {
    GPU;
    if (gpu->mig || gpu->parent) return NVML_ERROR_NOT_SUPPORTED;
    ANSWER(to, (nvmlUtilization_t){.gpu = gpu->load});
}

nvmlReturn_t nvmlDeviceGetEncoderUtilization(nvmlDevice_t device, unsigned *to, unsigned *period) { GPU; ANSWER(to, gpu->encoder_load); }
nvmlReturn_t nvmlDeviceGetDecoderUtilization(nvmlDevice_t device, unsigned *to, unsigned *period) { GPU; ANSWER(to, gpu->decoder_load); }

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *to) {
    GPU;
    if (to->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    if (gpu->unified) return NVML_ERROR_NOT_SUPPORTED;
    if (gpu->mig) return NVML_ERROR_NO_PERMISSION;
    to->total = gpu->total;
    to->reserved = gpu->reserved;
    to->used = used_on(gpu, 1);
    ANSWER(&to->free, to->total - to->reserved - to->used);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *to) {
    GPU;
    if (gpu->unified) return NVML_ERROR_NOT_SUPPORTED;
    to->total = gpu->total;
    to->used = gpu->reserved + used_on(gpu, 1);
    ANSWER(&to->free, to->total - to->used);
}

static nvmlReturn_t list_processes(struct gpu *gpu, unsigned *count, nvmlProcessInfo_t *to) {
    if (gpu->hides_processes) return NVML_ERROR_NO_PERMISSION;
    unsigned found = 0, room = *count;
    for (int holder = 0, pid; holder < machine->holders_used; holder++) {
        int64_t bytes = machine->holders[holder].bytes[gpu - machine->gpus];
        if (bytes && (pid = pid_of(holder)) > 0 && found++ < room)
            to[found - 1] = (nvmlProcessInfo_t){.pid = pid, .usedGpuMemory = gpu->misreported_bytes ?: bytes};
    }
    *count = found;
    return found > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *to) {
    GPU;
    return list_processes(gpu, count, to);
}

/* A process that also draws is in both lists, with the same memory. */
nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *to) {
    GPU;
    return list_processes(gpu, count, to);
}

/* The GPU's load, divided among its processes. */
nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device, nvmlProcessUtilizationSample_t *to,
                                             unsigned *count, unsigned long long since) {
    GPU;
    if (gpu->mig || gpu->parent) return NVML_ERROR_NOT_SUPPORTED;
    nvmlProcessInfo_t all[MAX_HOLDERS];
    unsigned found = MAX_HOLDERS, room = *count;
    if (list_processes(gpu, &found, all) || !found || !(gpu->load || gpu->encoder_load || gpu->decoder_load)) return NVML_ERROR_NOT_FOUND;
    if ((*count = found) > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned each = 0; each < found; each++)
        to[each] = (nvmlProcessUtilizationSample_t){all[each].pid, since + 1, gpu->load / found, 0, gpu->encoder_load, gpu->decoder_load};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryLimits_v1(nvmlDevice_t device, nvmlGetMemoryLimits_v1_t *limits) {
    GPU;
    if (!gpu->takes_limits) return NVML_ERROR_NOT_SUPPORTED;
    return access(limits->nameSpace, F_OK) ? NVML_ERROR_OPERATING_SYSTEM : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceSetMemoryLimits_v1(nvmlDevice_t device, nvmlSetMemoryLimits_v1_t *limits) {
    GPU;
    if (gpu->takes_limits != 1) return gpu->takes_limits ? NVML_ERROR_NO_PERMISSION : NVML_ERROR_NOT_SUPPORTED;
    if (limits->softLimit > limits->hardLimit || limits->hardLimit > gpu->total) return NVML_ERROR_INVALID_ARGUMENT;
    if (access(limits->nameSpace, F_OK)) return NVML_ERROR_OPERATING_SYSTEM;
    text(gpu->limited_cgroup, sizeof gpu->limited_cgroup, limits->nameSpace);
    gpu->soft_limit = limits->softLimit;
    ANSWER(&gpu->hard_limit, limits->hardLimit);
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    GPU;
    if (!gpu->mig) return NVML_ERROR_NOT_SUPPORTED;
    *pending = 1;
    ANSWER(current, 1);
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *to) { GPU; ANSWER(to, gpu->mig ? 7 : 0); }
nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t device, unsigned *to) { GPU; ANSWER(to, gpu->gpu_instance); }
nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t device, unsigned *to) { GPU; ANSWER(to, gpu->compute_instance); }

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned slot, nvmlDevice_t *to) {
    GPU;
    gpu->listings += !slot;
    for (struct gpu *each = machine->gpus; each < machine->gpus + MAX_GPUS; each++)
        if (each->parent == gpu - machine->gpus + 1 && each->slot == slot && !each->lacks_compute)
            ANSWER(to, (nvmlDevice_t)each);
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetAttributes(nvmlDevice_t device, nvmlDeviceAttributes_t *to) {
    GPU;
    if (!gpu->parent) return NVML_ERROR_NOT_SUPPORTED;
    *to = (nvmlDeviceAttributes_t){.gpuInstanceSliceCount = gpu->slices, .memorySizeMB = gpu->total >> 20};
    ANSWER(&to->computeInstanceSliceCount, gpu->slices);
}

#include "nvml_mig.h"

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t counter, unsigned long long *to) {
    GPU;
    /* Corrected and lifetime counts are never zero here, since they must not matter. */
    ANSWER(to, type == NVML_MEMORY_ERROR_TYPE_UNCORRECTED && counter == NVML_VOLATILE_ECC ? gpu->ecc_errors : 7);
}

/* Rows that have been remapped, or soon will be, must not matter. */
nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    GPU;
    *corrected = *uncorrected = *pending = 1;
    ANSWER(failed, gpu->remapping_failed);
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfo(nvmlDevice_t device, nvmlGpuFabricInfo_t *to) {
    GPU;
    int state = gpu->fabric_status ? NVML_GPU_FABRIC_STATE_COMPLETED : gpu->fabric_state;
    ANSWER(to, ((nvmlGpuFabricInfo_t){.status = gpu->fabric_status, .state = state}));
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *values) {
    GPU;
    for (int each = 0; each < count; each++) {
        int known = values[each].fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
        values[each].nvmlReturn = known ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
        values[each].value.uiVal = gpu->recovery_action;
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, nvmlEnableState_t *to) {
    GPU;
    if (link >= MAX_LINKS) return NVML_ERROR_INVALID_ARGUMENT;
    if (!gpu->links[link]) return NVML_ERROR_NOT_SUPPORTED;
    ANSWER(to, NVML_FEATURE_ENABLED);
}

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned link, nvmlIntNvLinkDeviceType_t *to) {
    GPU;
    ANSWER(to, gpu->links[link] < 0 ? NVML_NVLINK_DEVICE_TYPE_SWITCH : NVML_NVLINK_DEVICE_TYPE_GPU);
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo(nvmlDevice_t device, unsigned link, nvmlPciInfo_t *to) {
    GPU;
    return gpu->links[link] < 0 ? NVML_ERROR_NOT_SUPPORTED : describe_bus(to, gpu->links[link]);
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *to) {
    next_xid = machine->xid_count;
    ANSWER(to, (nvmlEventSet_t)listening);
}

nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t device, unsigned long long *to) {
    GPU;
    ANSWER(to, nvmlEventTypeXidCriticalError);
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set) {
    GPU;
    if (types != nvmlEventTypeXidCriticalError) return NVML_ERROR_NOT_SUPPORTED;
    ANSWER(&listening[gpu - machine->gpus], 1);
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *to, unsigned milliseconds) {
    while (next_xid < machine->xid_count) {
        int at = next_xid++ % MAX_XIDS, gpu = machine->xids[at].gpu;
        if (!listening[gpu]) continue;
        to->device = (nvmlDevice_t)&machine->gpus[gpu];
        to->eventType = nvmlEventTypeXidCriticalError;
        ANSWER(&to->eventData, machine->xids[at].xid);
    }
    return NVML_ERROR_TIMEOUT;
}
