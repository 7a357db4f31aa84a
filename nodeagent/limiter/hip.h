/* Gives HIP's callers a proper refusal. The memory itself is counted in kfd.c. */
#pragma once
#include "gpus.h"

/* Gives back what the current device's pool and its graphs keep idle. */
void trim_hip(void);
/* OUT_OF_MEMORY, which hipGetLastError then reports too. */
int refuse_hip(void);
