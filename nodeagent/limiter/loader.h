/* Reaches the dynamic loader without linking libdl, which a minimal image lacks. */
#pragma once
#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>

/* Sanitizers call into this library before they are ready. */
#define UNCHECKED __attribute__((no_sanitize("address", "thread", "undefined")))

/* Whether the loader's functions are there without loading anything. */
bool has_libdl(void);
/* Never null: with no libdl at all, every answer is null. */
void *loader_function(const char *name);

/* glibc's own dlsym, dlopen or the like. */
#define LOADER(name)                                      \
    ({                                                    \
        static void *_Atomic function;                    \
        if (!function) function = loader_function(#name); \
        (__typeof__(&name))function;                      \
    })

/* A handle of the first loaded library whose file name begins so, or null. */
void *open_loaded(const char *prefix);
/* What that file or its dependencies define under the name, unless that is `except`. */
void *defined_by(const char *path, const char *name, void *except);
/* The same for any library that was loaded after this one, even with RTLD_LOCAL. One that came
 * before may be the caller, which has passed the call on. */
void *defined_later(const char *name, void *except);
