#define _GNU_SOURCE
#include "loader.h"

#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

#include "symbols.h"

#ifdef __aarch64__
#define OLDEST_GLIBC "GLIBC_2.17"
#else
#define OLDEST_GLIBC "GLIBC_2.2.5"
#endif

/* Before glibc 2.34, dlvsym is there only if the program links libdl. Those versions have the other two. */
#pragma weak dlvsym
extern void *__libc_dlopen_mode(const char *, int) __attribute__((weak));
extern void *__libc_dlsym(void *, const char *) __attribute__((weak));

bool has_libdl(void) { return dlvsym; }

static void *nothing(void) { return NULL; }

UNCHECKED void *loader_function(const char *name) {
    if (dlvsym) return dlvsym(RTLD_NEXT, name, OLDEST_GLIBC) ?: nothing;
    void *libdl = __libc_dlopen_mode("libdl.so.2", RTLD_LAZY);
    return (libdl ? __libc_dlsym(libdl, name) : NULL) ?: nothing;
}

/* ASan ends a program in which another library comes before its own. This one replaces nothing of ASan's. */
UNCHECKED EXPORTED const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

struct search {
    const char *prefix;
    int to_skip;
    char *path;
};

/* It only copies the name, since dlopen in here could deadlock with another thread's. */
static int match_file(struct dl_phdr_info *file, size_t size, void *data) {
    struct search *search = data;
    const char *slash = strrchr(file->dlpi_name, '/');
    if (!slash || strncmp(slash + 1, search->prefix, strlen(search->prefix)) || search->to_skip--) return 0;
    snprintf(search->path, PATH_MAX, "%s", file->dlpi_name);
    return 1;
}

void *open_loaded(const char *prefix) {
    char path[PATH_MAX];
    if (!dl_iterate_phdr(match_file, &(struct search){prefix, 0, path})) return NULL;
    return LOADER(dlopen)(path, RTLD_LAZY | RTLD_NOLOAD);
}

void *defined_by(const char *path, const char *name, void *except) {
    void *handle = LOADER(dlopen)(path, RTLD_LAZY | RTLD_NOLOAD);
    void *found = handle ? LOADER(dlsym)(handle, name) : NULL;
    /* Otherwise the handle stays open, so that the address stays valid. */
    if (found == except) found = NULL;
    if (handle && !found) LOADER(dlclose)(handle);
    return found;
}

void *defined_later(const char *name, void *except) {
    char path[PATH_MAX];
    Dl_info own;
    void *found = NULL;
    bool is_later = false;
    if (!LOADER(dladdr)(except, &own)) return NULL;
    for (int index = 0; !found && dl_iterate_phdr(match_file, &(struct search){"", index, path}); index++) {
        if (is_later) found = defined_by(path, name, except);
        is_later |= !strcmp(path, own.dli_fname);
    }
    return found;
}
