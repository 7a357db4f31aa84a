/* Turns GPUSLICE_DEFAULT_NAME=VALUE into NAME=VALUE in a process that has no NAME.
 *
 * Whatever the agent sets would replace the image's ENV, which it cannot see. The entries are
 * changed in place, since a Go program reads them from its stack and would miss a setenv. */
#include <stddef.h>

static const char prefix[] = "GPUSLICE_DEFAULT_";

static char *after_prefix(char *entry) {
    for (const char *letter = prefix; *letter; letter++)
        if (*entry++ != *letter) return NULL;
    return entry;
}

static int is_set(char **variables, const char *entry) {
    for (; *variables; variables++)
        for (const char *one = *variables, *other = entry; *one && *one == *other; one++, other++)
            if (*one == '=') return 1;
    return 0;
}

__attribute__((constructor)) static void set_defaults(int count, char **words, char **variables) {
    for (char **each = variables; each && *each; each++) {
        char *entry = after_prefix(*each);
        if (entry && !is_set(variables, entry)) *each = entry;
    }
}

/* ASan ends a program in which another library comes before its own. */
__attribute__((visibility("default"))) const char *__asan_default_options(void) {
    return "verify_asan_link_order=0";
}
