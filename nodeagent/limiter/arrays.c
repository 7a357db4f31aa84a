/* CUDA's arrays. No driver tells their size, so it is worked out; the agent measures the padding. */
#include "charges.h"

struct flat { size_t width, height; int format; unsigned channels; };
struct deep { size_t width, height, depth; int format; unsigned channels, flags; };
struct extent { size_t width, height, depth; };

static size_t size_of(struct extent extent, size_t element, unsigned flags, unsigned levels) {
    enum { LAYERED = 0x01, CUBEMAP = 0x04, SPARSE = 0x40, MAPPED_LATER = 0x80 };
    if (flags & (SPARSE | MAPPED_LATER)) return 0;
    size_t bytes = 0;
    for (unsigned level = 0; level < least(most(levels, 1), 32); level++) {
        size_t depth = flags & (LAYERED | CUBEMAP) ? extent.depth : extent.depth >> level;
        size_t area = times(extent.width >> level ?: 1, extent.height >> level ?: 1);
        bytes = times(bytes + times(times(area, depth ?: 1), element), 1);
    }
    return bytes;
}

static size_t deep_size(const struct deep *array, unsigned levels) {
    enum { UINT16 = 0x02, UINT32 = 0x03, INT16 = 0x09, INT32 = 0x0a, HALF = 0x10, FLOAT = 0x20 };
    if (!array) return 0;
    int format = array->format, channel = 1;
    if (format == UINT16 || format == INT16 || format == HALF) channel = 2;
    if (format == UINT32 || format == INT32 || format == FLOAT) channel = 4;
    struct extent extent = {array->width, array->height, array->depth};
    return size_of(extent, times(channel, array->channels), array->flags, levels);
}

static size_t flat_size(const struct flat *array) {
    return array ? deep_size(&(struct deep){array->width, array->height, 0, array->format, array->channels, 0}, 1) : 0;
}

/* Whole pages, or its part of a page that arrays of its size share. */
static struct charge charge_array(size_t bytes) {
    struct charge charge = charge_here(ARRAY, bytes);
    int64_t page = charge.gpu && bytes ? page_size() : 0;
    if (page) charge.bytes = charge.bytes > page ? rounded_up(charge.bytes, page) : page / (page / charge.bytes);
    return charge;
}

#define CREATE(name, since, bytes, arguments, ...) \
    HOOK(CUDA, name, since, void **to, __VA_ARGS__) { return ALLOCATE(charge_array(bytes), *to, REAL(name) arguments); }

CREATE(cuArrayCreate_v2, 3020, flat_size(array), (to, array), const struct flat *array)
CREATE(cuArray3DCreate_v2, 3020, deep_size(array, 1), (to, array), const struct deep *array)
CREATE(cuMipmappedArrayCreate, 5000, deep_size(array, levels), (to, array, levels), const struct deep *array, unsigned levels)

HOOK(CUDA, cuArrayDestroy, 2000, void *array) { return FREE(ARRAY, array, REAL(cuArrayDestroy)(array)); }
HOOK(CUDA, cuMipmappedArrayDestroy, 5000, void *array) { return FREE(ARRAY, array, REAL(cuMipmappedArrayDestroy)(array)); }
