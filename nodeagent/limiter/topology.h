/* The GPUs that AMD's kernel driver lists. */
#pragma once
#include "gpus.h"

struct node { uint64_t gpu_id, domain, location_id, drm_render_minor, unique_id; };

/* False past the last one. A CPU, and a GPU that the container may not use, have a gpu_id of 0. */
bool read_node(int number, struct node *);
/* Null for a GPU that has no limit. */
struct gpu *gpu_with_id(uint32_t gpu_id);
