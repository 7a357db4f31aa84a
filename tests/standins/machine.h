/* The stand-in drivers' common state: a file beside the library, which tests change as they go. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_CARDS = 16, MAX_LINKS = 4, MAX_XIDS = 64 };

/* machine.py has the same layout. */
struct card {
    char uuid[96], name[96];
    int64_t bus, minor, total, reserved, used, load, celsius, milliwatts;
    int64_t error, hangs, crashes, unified, mig, ecc_errors, recovery_action;
    /* The bus of the card at the far end, -1 for a switch, 0 for none. */
    int64_t links[MAX_LINKS];
};

struct machine {
    char version[32];
    int64_t error, count, xid_count;
    struct { int64_t card, xid; } xids[MAX_XIDS];
    struct card cards[MAX_CARDS];
};

static struct machine *machine;
static int machine_file;

static void open_machine(void) {
    Dl_info library;
    char path[4096];
    if (machine) return;
    dladdr((void *)open_machine, &library);
    int folder = strrchr(library.dli_fname, '/') - library.dli_fname;
    snprintf(path, sizeof path, "%.*s/standin-machine", folder, library.dli_fname);
    machine_file = open(path, O_RDWR | O_CLOEXEC);
    machine = mmap(NULL, sizeof *machine, PROT_READ | PROT_WRITE, MAP_SHARED, machine_file, 0);
    if (machine == MAP_FAILED) {
        perror(path);
        abort();
    }
}
