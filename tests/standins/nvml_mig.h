/* The calls of nvml.c that create and destroy MIG instances, with the rules of an H100 80 GB.
 * A GPU instance has at most one compute instance, and both handles are its `struct gpu`. */

static const struct profile {
    unsigned constant, id, slices, width, starts, mib;
    const char *name;
} profiles[] = {
    {NVML_GPU_INSTANCE_PROFILE_1_SLICE, 19, 1, 1, 0x7f, 9984, "MIG 1g.10gb"},
    {NVML_GPU_INSTANCE_PROFILE_1_SLICE_REV1, 20, 1, 1, 0x7f, 9984, "MIG 1g.10gb+me"},
    {NVML_GPU_INSTANCE_PROFILE_1_SLICE_REV2, 15, 1, 2, 0x55, 20096, "MIG 1g.20gb"},
    {NVML_GPU_INSTANCE_PROFILE_2_SLICE, 14, 2, 2, 0x15, 20096, "MIG 2g.20gb"},
    {NVML_GPU_INSTANCE_PROFILE_3_SLICE, 9, 3, 4, 0x11, 40448, "MIG 3g.40gb"},
    {NVML_GPU_INSTANCE_PROFILE_4_SLICE, 5, 4, 4, 0x01, 40448, "MIG 4g.40gb"},
    {NVML_GPU_INSTANCE_PROFILE_7_SLICE, 0, 7, 8, 0x01, 80896, "MIG 7g.80gb"},
};
/* By a compute profile's constant. Its id is another number, so that a mix-up shows. */
static const unsigned compute_slices[] = {1, 2, 3, 4, 7};
enum { FIRST_COMPUTE_ID = 100 };

#define EACH_PROFILE(each) \
    for (const struct profile *each = profiles; each < profiles + sizeof profiles / sizeof *profiles; each++)

#define EACH_INSTANCE(each)                                                       \
    for (struct gpu *each = machine->gpus; each < machine->gpus + MAX_GPUS; each++) \
        if (each->parent == gpu - machine->gpus + 1)

#define MIG_GPU \
    GPU;        \
    if (!gpu->mig) return NVML_ERROR_NOT_SUPPORTED

#define INSTANCE                                                       \
    struct gpu *instance = (struct gpu *)handle;                       \
    if (instance->parent <= 0) return NVML_ERROR_INVALID_ARGUMENT;     \
    nvmlDevice_t device = (nvmlDevice_t)&machine->gpus[instance->parent - 1]; \
    MIG_GPU

static const struct profile *profile_of(unsigned id) {
    EACH_PROFILE(each) if (each->id == id) return each;
    return NULL;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfoV(nvmlDevice_t device, unsigned constant, nvmlGpuInstanceProfileInfo_v2_t *to) {
    MIG_GPU;
    if (to->version != nvmlGpuInstanceProfileInfo_v2) return NVML_ERROR_INVALID_ARGUMENT;
    EACH_PROFILE(each) if (each->constant == constant) {
        to->id = each->id;
        to->sliceCount = each->slices;
        to->instanceCount = __builtin_popcount(each->starts);
        to->memorySizeMB = each->mib;
        return text(to->name, sizeof to->name, each->name);
    }
    return constant < NVML_GPU_INSTANCE_PROFILE_COUNT ? NVML_ERROR_NOT_SUPPORTED : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetGpuInstancePossiblePlacements_v2(nvmlDevice_t device, unsigned id, nvmlGpuInstancePlacement_t *to, unsigned *count) {
    MIG_GPU;
    const struct profile *profile = profile_of(id);
    if (!profile) return NVML_ERROR_INVALID_ARGUMENT;
    *count = 0;
    for (unsigned start = 0; start < 8; start++)
        if (profile->starts >> start & 1 && ++*count && to) *to++ = (nvmlGpuInstancePlacement_t){start, profile->width};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstances(nvmlDevice_t device, unsigned id, nvmlGpuInstance_t *to, unsigned *count) {
    MIG_GPU;
    if (!profile_of(id)) return NVML_ERROR_INVALID_ARGUMENT;
    *count = 0;
    EACH_INSTANCE(each) if (each->profile == id) to[(*count)++] = (nvmlGpuInstance_t)each;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceById(nvmlDevice_t device, unsigned id, nvmlGpuInstance_t *to) {
    MIG_GPU;
    EACH_INSTANCE(each) if (each->gpu_instance == id) ANSWER(to, (nvmlGpuInstance_t)each);
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t handle, nvmlGpuInstanceInfo_t *to) {
    INSTANCE;
    *to = (nvmlGpuInstanceInfo_t){device, instance->gpu_instance, instance->profile, {instance->start, instance->width}};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceCreateGpuInstanceWithPlacement(nvmlDevice_t device, unsigned id, const nvmlGpuInstancePlacement_t *place, nvmlGpuInstance_t *to) {
    MIG_GPU;
    const struct profile *profile = profile_of(id);
    if (!profile || place->size != profile->width || place->start > 7 || !(profile->starts >> place->start & 1))
        return NVML_ERROR_INVALID_ARGUMENT;
    unsigned numbers = 1, slots = 0;
    EACH_INSTANCE(each) {
        if (each->start < place->start + place->size && place->start < each->start + each->width)
            return NVML_ERROR_INSUFFICIENT_RESOURCES;
        numbers |= 1 << each->gpu_instance;
        slots |= 1 << each->slot;
    }
    for (struct gpu *made = machine->gpus + MAX_GPUS - 1; made >= machine->gpus + machine->count; made--) {
        if (!__sync_bool_compare_and_swap(&made->parent, 0, -1)) continue;
        *made = (struct gpu){
            .parent = -1, .minor = gpu->minor, .total = (int64_t)profile->mib << 20, .slices = profile->slices,
            .gpu_instance = __builtin_ctz(~numbers), .slot = __builtin_ctz(~slots), .lacks_compute = 1,
            .profile = id, .start = place->start, .width = place->size, .serial = ++gpu->serial,
        };
        /* As the real one, it follows from the ids, so a later instance can get the same. */
        snprintf(made->uuid, sizeof made->uuid, "MIG-%04x%04x-5ca1-ab1e-0000-00000000d1ce", (unsigned)gpu->bus, (unsigned)made->gpu_instance);
        snprintf(made->name, sizeof made->name, "%.64s %.16s", gpu->name, profile->name);
        __atomic_store_n(&made->parent, gpu - machine->gpus + 1, __ATOMIC_SEQ_CST);
        ANSWER(to, (nvmlGpuInstance_t)made);
    }
    return NVML_ERROR_MEMORY;
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceProfileInfoV(nvmlGpuInstance_t handle, unsigned constant, unsigned engines, nvmlComputeInstanceProfileInfo_v2_t *to) {
    INSTANCE;
    if (to->version != nvmlComputeInstanceProfileInfo_v2 || engines != NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED)
        return NVML_ERROR_INVALID_ARGUMENT;
    if (constant > NVML_COMPUTE_INSTANCE_PROFILE_7_SLICE || compute_slices[constant] > profile_of(instance->profile)->slices)
        return NVML_ERROR_NOT_SUPPORTED;
    to->sliceCount = compute_slices[constant];
    ANSWER(&to->id, FIRST_COMPUTE_ID + constant);
}

nvmlReturn_t nvmlGpuInstanceCreateComputeInstance(nvmlGpuInstance_t handle, unsigned id, nvmlComputeInstance_t *to) {
    INSTANCE;
    if (gpu->compute_error < 0) {
        gpu->compute_error = 0;
        raise(SIGKILL);
    }
    if (gpu->compute_error) return gpu->compute_error;
    if (id - FIRST_COMPUTE_ID > NVML_COMPUTE_INSTANCE_PROFILE_7_SLICE) return NVML_ERROR_INVALID_ARGUMENT;
    if (!instance->lacks_compute || compute_slices[id - FIRST_COMPUTE_ID] > profile_of(instance->profile)->slices)
        return NVML_ERROR_INSUFFICIENT_RESOURCES;
    instance->slices = compute_slices[id - FIRST_COMPUTE_ID];
    instance->lacks_compute = 0;
    ANSWER(to, (nvmlComputeInstance_t)instance);
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceById(nvmlGpuInstance_t handle, unsigned id, nvmlComputeInstance_t *to) {
    INSTANCE;
    if (instance->lacks_compute || id != instance->compute_instance) return NVML_ERROR_NOT_FOUND;
    ANSWER(to, (nvmlComputeInstance_t)instance);
}

nvmlReturn_t nvmlComputeInstanceDestroy(nvmlComputeInstance_t handle) {
    INSTANCE;
    if (instance->lacks_compute) return NVML_ERROR_INVALID_ARGUMENT;
    if (used_on(instance, 1)) return NVML_ERROR_IN_USE;
    ANSWER(&instance->lacks_compute, 1);
}

nvmlReturn_t nvmlGpuInstanceDestroy(nvmlGpuInstance_t handle) {
    INSTANCE;
    if (!instance->lacks_compute) return NVML_ERROR_IN_USE;
    usleep(gpu->destruction_ms * 1000);
    ANSWER(&instance->parent, 0);
}
