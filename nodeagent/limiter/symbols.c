/* Gives out the wrappers to programs that look for a function by name. */
#define _GNU_SOURCE
#include "symbols.h"

#include <stdint.h>
#include <string.h>

#include "loader.h"

extern struct symbol *__start_hooks[] __attribute__((visibility("hidden")));
extern struct symbol *__stop_hooks[] __attribute__((visibility("hidden")));
#define EACH_HOOK(hook) for (struct symbol **at = __start_hooks, *hook; at < __stop_hooks && (hook = *at); at++)

/* By file name, since Python wheels bring copies of HIP under names of their own. */
static void *handle_of(enum library library) {
    static const char *const files[] = {"libcuda.so", "libamdhip64", "libnvidia-ml.so", "libhsa-runtime64"};
    static void *_Atomic handles[4];
    if (!handles[library]) handles[library] = open_loaded(files[library]);
    return handles[library];
}

int missing(void) { return NOT_FOUND; }

/* What the vendor's library has, or `missing`. It may yet be loaded. */
static void *in_driver(struct symbol *symbol) {
    void *real = symbol->real, *handle = real ? NULL : handle_of(symbol->library);
    if (!handle) return real ?: missing;
    real = LOADER(dlsym)(handle, symbol->name);
    /* The program must not find an error of ours. */
    LOADER(dlerror)();
    return symbol->real = real ?: missing;
}

void *find_real(struct symbol *symbol) {
    void *real = in_driver(symbol);
    if (real != missing || !symbol->wrapper) return real;
    /* The wrapper may hide a stub, or a function that loads the driver when it is first called. */
    if (!symbol->hidden) {
        symbol->hidden = LOADER(dlsym)(RTLD_NEXT, symbol->name) ?: defined_later(symbol->name, symbol->wrapper);
        LOADER(dlerror)();
    }
    return symbol->hidden ?: missing;
}

static struct symbol *hook_named(const char *name) {
    EACH_HOOK(hook) if (!strcmp(hook->name, name)) return hook;
    return NULL;
}

/* What RTLD_DEFAULT also covers for a caller that was opened with RTLD_LOCAL. */
static void *in_scope_of(void *caller, struct symbol *hook) {
    Dl_info file;
    return LOADER(dladdr)(caller, &file) ? defined_by(file.dli_fname, hook->name, hook->wrapper) : NULL;
}

/* Finds what the caller would find without this library. Only the vendor's own function is replaced:
 * one of the same name in another library, such as a loader or a profiler, is left alone. */
__attribute__((noinline)) static void *look_up(void *handle, struct symbol *hook, void *caller) {
    void *real = in_driver(hook), *found = LOADER(dlsym)(handle, hook->name);
    if (found == hook->wrapper) {
        void *local = handle == RTLD_DEFAULT ? in_scope_of(caller, hook) : NULL;
        /* Last, so that dlerror tells of this call. */
        found = LOADER(dlsym)(RTLD_NEXT, hook->name) ?: local;
        if (found) LOADER(dlerror)();
    }
    return found == real ? hook->wrapper : found;
}

/* glibc judges RTLD_NEXT and RTLD_DEFAULT by the return address, so this must end in a jump. */
UNCHECKED EXPORTED void *dlsym(void *handle, const char *name) {
    bool may_be_ours = (name[0] == 'c' && name[1] == 'u') || (name[0] == 'n' && name[1] == 'v') ||
                       (name[0] == 'h' && (name[1] == 'i' || name[1] == 's')) ||
                       (name[0] == '_' && name[1] == 'Z' && name[2] == '2');
    struct symbol *hook = may_be_ours ? hook_named(name) : NULL;
    /* RTLD_NEXT may lead to the wrapper, unless that would have nothing to call. */
    if (hook && (handle != RTLD_NEXT || find_real(hook) == missing))
        return look_up(handle, hook, __builtin_return_address(0));
    return LOADER(dlsym)(handle, name);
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
        if (!strncmp(hook->name, name, length) && found == in_driver(hook)) return hook->wrapper;
    }
    EACH_HOOK(hook) {
        if (strcspn(hook->name, "_") != length || strncmp(hook->name, name, length)) continue;
        if (hook->library != CUDA || hook->since > version || in_driver(hook) == missing) continue;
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
