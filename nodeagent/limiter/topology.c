#include "topology.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static FILE *open_in_node(int number, const char *name) {
    char path[96];
    snprintf(path, sizeof path, "/sys/devices/virtual/kfd/kfd/topology/nodes/%d/%s", number, name);
    return fopen(path, "re");
}

bool read_node(int number, struct node *node) {
    char line[96];
    *node = (struct node){0};
    FILE *file = open_in_node(number, "gpu_id");
    if (!file) return errno == EPERM;
    if (fgets(line, sizeof line, file)) node->gpu_id = number_at(line, NULL, 10);
    fclose(file);
    if (!(file = open_in_node(number, "properties"))) return true;
#define FIELD(name) if (!strncmp(line, #name " ", sizeof #name)) node->name = number_at(line + sizeof #name, NULL, 10)
    while (fgets(line, sizeof line, file)) {
        FIELD(domain);
        FIELD(location_id);
        FIELD(drm_render_minor);
        FIELD(unique_id);
    }
    fclose(file);
    return true;
}

/* It is named by its PCI address, with the partition as the function. */
static struct gpu *gpu_at(const struct node *node) {
    char name[64];
    unsigned at = node->location_id;
    snprintf(name, sizeof name, "%04" PRIx64 ":%02x:%02x.%u", node->domain, at >> 8, at >> 3 & 0x1f, at & 7);
    return gpu_named(name);
}

struct gpu *gpu_with_id(uint32_t gpu_id) {
    /* Each is an id, and in the low half the GPU's position from 1, or 0 if it has no limit. */
    static _Atomic uint64_t known[MAX_GPUS];
    int at = 0;
    uint64_t entry;
    for (; at < MAX_GPUS - 1 && (entry = known[at]); at++)
        if (entry >> 32 == gpu_id) return (uint32_t)entry ? &gpus[(uint32_t)entry - 1] : NULL;
    struct node node;
    for (int number = 0; gpu_id && read_node(number, &node); number++) {
        if (node.gpu_id != gpu_id) continue;
        struct gpu *gpu = gpu_at(&node);
        known[at] = (uint64_t)gpu_id << 32 | (gpu ? gpu - gpus + 1 : 0);
        return gpu;
    }
    return NULL;
}
