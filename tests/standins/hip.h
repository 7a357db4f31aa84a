/* AMD's header, and what ROCm 6 added to it. */
#pragma once
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

#if HIP_VERSION_MAJOR < 6
typedef struct {
    char name[256];
    hipUUID uuid;
    char luid[8];
    unsigned luidDeviceNodeMask;
    size_t totalGlobalMem;
} hipDeviceProp_tR0600;
hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600 *, int);
hipError_t hipGetProcAddress(const char *, void **, int, uint64_t, int *);
#endif
