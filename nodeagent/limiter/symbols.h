/* Stands in for a vendor's functions, and reaches the real ones. No vendor header is needed. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

enum library { CUDA, HIP, NVML, HSA };
/* The same in CUDA and HIP. */
enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NOT_FOUND = 500, NOT_READY = 600 };

struct symbol {
    enum library library;
    const char *name;
    void *wrapper;
    /* The CUDA version that brought this signature. */
    int since;
    /* The vendor's function, and the one that the wrapper hides where the vendor has none. */
    void *_Atomic real, *_Atomic hidden;
};

/* Stands for a function that no library has. It answers NOT_FOUND. */
int missing(void);
/* Never null. */
void *find_real(struct symbol *);

static inline void *real_of(struct symbol *symbol) {
    void *real = symbol->real;
    return real && real != missing ? real : find_real(symbol);
}

#define EXPORTED __attribute__((visibility("default")))
/* The library is preloaded, so it may use the fastest kind. */
#define PER_THREAD static __thread __attribute__((tls_model("initial-exec")))

/* Begins the definition of a wrapper, in which REAL(name) is the vendor's function. */
#define HOOK(library, name, since, ...)                                                           \
    EXPORTED int name(__VA_ARGS__);                                                               \
    static struct symbol symbol_##name = {library, #name, name, since, NULL};                     \
    static struct symbol *listed_##name __attribute__((section("hooks"), used)) = &symbol_##name; \
    int name(__VA_ARGS__)
#define REAL(name) ((__typeof__(&name))real_of(&symbol_##name))

/* Any function of a vendor's, given its parameter types. */
#define VENDOR(library, name, ...)                                     \
    ({                                                                 \
        static struct symbol wanted = {library, #name, NULL, 0, NULL}; \
        (int (*)(__VA_ARGS__))real_of(&wanted);                        \
    })
/* One that CUDA and HIP both have. */
#define PAIR(library, in_cuda, in_hip, ...) \
    ((library) == CUDA ? VENDOR(CUDA, in_cuda, __VA_ARGS__) : VENDOR(HIP, in_hip, __VA_ARGS__))

/* To a function with the suffix _ptsz or _spt, no stream means the thread's own. */
static inline void *per_thread(void *stream) { return stream ? stream : (void *)2; }
