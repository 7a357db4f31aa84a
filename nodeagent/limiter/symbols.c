/* Gives out the wrappers to programs that look for a function by name. */
#define _GNU_SOURCE
#include "symbols.h"

#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <string.h>

#ifdef __aarch64__
#define OLDEST_GLIBC "GLIBC_2.17"
#else
#define OLDEST_GLIBC "GLIBC_2.2.5"
#endif

/* Sanitizers call dlsym before they are ready. */
#define UNCHECKED __attribute__((no_sanitize("address", "thread", "undefined")))

extern struct symbol *__start_hooks[] __attribute__((visibility("hidden")));
extern struct symbol *__stop_hooks[] __attribute__((visibility("hidden")));
#define EACH_HOOK(hook) for (struct symbol **at = __start_hooks, *hook; at < __stop_hooks && (hook = *at); at++)

typedef void *lookup(void *, const char *);

UNCHECKED static lookup *real_dlsym(void) {
    static lookup *_Atomic found;
    if (!found) found = (lookup *)dlvsym(RTLD_NEXT, "dlsym", OLDEST_GLIBC);
    return found;
}

struct search {
    const char *prefix, *path;
};

static int match_file(struct dl_phdr_info *file, size_t size, void *data) {
    struct search *search = data;
    const char *slash = strrchr(file->dlpi_name, '/');
    if (!slash || strncmp(slash + 1, search->prefix, strlen(search->prefix))) return 0;
    search->path = file->dlpi_name;
    return 1;
}

/* By file name, since Python wheels bring copies of HIP under names of their own. */
static void *handle_of(enum library library) {
    static const char *const files[] = {"libcuda.so", "libamdhip64", "libnvidia-ml.so"};
    static void *_Atomic handles[3];
    struct search search = {files[library], NULL};
    if (!handles[library] && dl_iterate_phdr(match_file, &search))
        handles[library] = dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD);
    return handles[library];
}

static int missing(void) { return NOT_FOUND; }

void *find_real(struct symbol *symbol) {
    void *handle = handle_of(symbol->library);
    if (!handle) return missing;
    void *real = real_dlsym()(handle, symbol->name);
    /* The program must not find an error of ours. */
    dlerror();
    return symbol->real = real ? real : missing;
}

static struct symbol *hook_named(const char *name) {
    EACH_HOOK(hook) if (!strcmp(hook->name, name)) return hook;
    return NULL;
}

/* A function of the same name in another library, such as a loader or a profiler, is left alone. */
__attribute__((noinline)) static void *look_up(void *handle, struct symbol *hook) {
    void *real = real_of(hook), *found = real_dlsym()(handle, hook->name);
    if (found == hook->wrapper && real == missing) found = real_dlsym()(RTLD_NEXT, hook->name);
    /* Not a tail call, so that the line above means the library after this one. */
    __asm__ volatile("" ::: "memory");
    return found == real ? hook->wrapper : found;
}

/* glibc judges RTLD_NEXT and RTLD_DEFAULT by the return address, so this must end in a jump. */
UNCHECKED EXPORTED void *dlsym(void *handle, const char *name) {
    bool may_be_ours = (name[0] == 'c' && name[1] == 'u') || (name[0] == 'h' && name[1] == 'i') ||
                       (name[0] == 'n' && name[1] == 'v');
    struct symbol *hook = may_be_ours && handle != RTLD_NEXT ? hook_named(name) : NULL;
    if (hook) return look_up(handle, hook);
    return real_dlsym()(handle, name);
}

/* What the driver gives for the version and kind of stream that this wrapper was written for. */
static void *as_known(struct symbol *hook, const char *name) {
    enum { LEGACY_STREAM = 1, PER_THREAD_STREAM = 2 };
    uint64_t flags = strstr(hook->name, "_ptsz") ? PER_THREAD_STREAM : LEGACY_STREAM;
    void *known = NULL;
    VENDOR(CUDA, cuGetProcAddress, const char *, void **, int, uint64_t)(name, &known, hook->since, flags);
    return known;
}

/* One name can mean several signatures, some yet to come, so it is the address that decides. */
static void *wrapper_for(void *found, const char *name, int version) {
    size_t length = strlen(name);
    EACH_HOOK(hook) {
        if (!strncmp(hook->name, name, length) && found == real_of(hook)) return hook->wrapper;
    }
    EACH_HOOK(hook) {
        if (strcspn(hook->name, "_") != length || strncmp(hook->name, name, length)) continue;
        if (hook->library != CUDA || hook->since > version || real_of(hook) == missing) continue;
        if (found == as_known(hook, name)) return hook->wrapper;
    }
    return found;
}

static int wrap(int result, const char *name, void **found, int version) {
    if (result == SUCCESS && *found) *found = wrapper_for(*found, name, version);
    return result;
}

HOOK(CUDA, cuGetProcAddress, 11030, const char *name, void **to, int version, uint64_t flags) {
    return wrap(REAL(cuGetProcAddress)(name, to, version, flags), name, to, version);
}

HOOK(CUDA, cuGetProcAddress_v2, 12000, const char *name, void **to, int version, uint64_t flags, int *status) {
    return wrap(REAL(cuGetProcAddress_v2)(name, to, version, flags, status), name, to, version);
}

HOOK(HIP, hipGetProcAddress, 0, const char *name, void **to, int version, uint64_t flags, int *status) {
    return wrap(REAL(hipGetProcAddress)(name, to, version, flags, status), name, to, 0);
}
