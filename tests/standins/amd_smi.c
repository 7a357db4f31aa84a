/* libamd_smi.so for one GPU, whose NAME, VRAM and RENDER minor are given to the compiler. */
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

static int the_gpu;

int amdsmi_init(uint64_t flags) {
    if (!strcmp(NAME, "crash")) raise(SIGSEGV);
    if (!strcmp(NAME, "hang")) sleep(60);
    return strcmp(NAME, "no driver") ? 0 : 34;
}

int amdsmi_get_socket_handles(uint32_t *count, void **handles) {
    if (handles) *handles = &the_gpu;
    *count = 1;
    return 0;
}

int amdsmi_get_processor_handles(void *socket, uint32_t *count, void **handles) {
    return amdsmi_get_socket_handles(count, handles);
}

/* The next two fill the first field of a larger structure. */
int amdsmi_get_gpu_enumeration_info(void *gpu, uint32_t *render) { *render = RENDER; return 0; }
int amdsmi_get_gpu_asic_info(void *gpu, char *name) { strcpy(name, NAME); return 0; }

int amdsmi_get_gpu_memory_total(void *gpu, int pool, uint64_t *size) {
    *size = VRAM;
    return VRAM ? 0 : 2;
}

/* The linker gives it the name of every other function that the Python package binds. */
int unsupported(void) { return 2; }
