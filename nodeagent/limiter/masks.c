/* HSA_CU_MASK numbers the container's GPUs, but ROCr reads it in the order of ROCR_VISIBLE_DEVICES.
 * So the variable is renumbered for as long as ROCr starts. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "topology.h"

/* The position, among the GPUs that this process can open, of the one whose UUID begins so, or -1. */
static int position_of_uuid(const char *start) {
    struct node node;
    char text[64];
    for (int number = 0, position = 0; read_node(number, &node); number++) {
        snprintf(text, sizeof text, "/dev/dri/renderD%" PRIu64, node.drm_render_minor);
        int file = node.gpu_id ? open(text, O_RDWR | O_CLOEXEC) : -1;
        if (file < 0) continue;
        close(file);
        snprintf(text, sizeof text, "GPU-%016" PRIx64, node.unique_id);
        if (!strncasecmp(text, start, strcspn(start, ", \t"))) return position;
        position++;
    }
    return -1;
}

/* What follows "POSITION:" in the masks, or null. */
static const char *units_of(int position, const char *masks) {
    char start[16];
    int length = snprintf(start, sizeof start, "%d:", position);
    for (const char *mask = masks; mask; mask = strchr(mask, ';')) {
        mask += *mask == ';';
        if (!strncmp(mask, start, length)) return mask + length;
    }
    return NULL;
}

static void renumber(const char *masks, const char *visible, FILE *to) {
    const char *separator = "";
    for (int rank = 0; visible; visible = strchr(visible, ','), rank++) {
        visible += strspn(visible, ", \t");
        bool is_uuid = *visible == 'G' || *visible == 'g';
        const char *units = units_of(is_uuid ? position_of_uuid(visible) : (int)number_at(visible, NULL, 0), masks);
        if (!units) continue;
        fprintf(to, "%s%d:%.*s", separator, rank, (int)strcspn(units, ";"), units);
        separator = ";";
    }
}

HOOK(HSA, hsa_init, 0, void) {
    char *masks = getenv("HSA_CU_MASK"), *visible = getenv("ROCR_VISIBLE_DEVICES"), *renumbered = NULL;
    size_t size;
    FILE *text = masks && visible ? open_memstream(&renumbered, &size) : NULL;
    if (!text) return REAL(hsa_init)();
    renumber(masks, visible, text);
    fclose(text);
    /* glibc never frees a value, and replacing one does not disturb the threads that read others. */
    setenv("HSA_CU_MASK", renumbered, 1);
    int result = REAL(hsa_init)();
    setenv("HSA_CU_MASK", masks, 1);
    free(renumbered);
    return result;
}
