/* The stand-in drivers' common state: a file beside the library, which tests change as they go. */
#pragma once
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_GPUS = 16, MAX_LINKS = 4, MAX_XIDS = 64, MAX_HOLDERS = 128 };

/* machine.py has the same layout. */
struct gpu {
    char uuid[96], name[96];
    int64_t bus, minor, total, reserved, used, load, celsius, milliwatts;
    int64_t error, hangs, crashes, unified, mig, ecc_errors, recovery_action;
    /* The bus of the GPU at the far end, -1 for a switch, 0 for none. */
    int64_t links[MAX_LINKS];
    int64_t multiprocessors, hides_processes;
    /* Whether the driver takes limits for cgroups, and the last one that it was given. */
    int64_t takes_limits, soft_limit, hard_limit;
    char limited_cgroup[512];
    int64_t worked_until;
    /* A MIG instance is a GPU past `count` that names its parent, from 1, and its slot there. */
    int64_t parent, slot, gpu_instance, compute_instance, slices;
    /* If not 0, what NVML says that each process holds. */
    int64_t misreported_bytes;
    int64_t compute_mode;
    /* An instance's profile id and memory slices, and whether it has no compute instance. */
    int64_t profile, start, width, lacks_compute;
    /* How many instances NVML has created on a GPU, and on an instance, which of them it is. */
    int64_t serial;
    /* What creating a compute instance answers. -1 kills the next process that tries. */
    int64_t compute_error;
    /* The most that AMD's kernel driver has given out at once. */
    int64_t peak;
    int64_t remapping_failed, fabric_state, fabric_status, encoder_load, decoder_load;
    /* How often its MIG devices have been listed, and how long it takes to destroy one. */
    int64_t listings, destruction_ms;
};

/* A process that uses GPUs. It is alive while that byte of the file is locked. Work is in ns. */
struct holder {
    _Atomic int64_t bytes[MAX_GPUS];
    int64_t gpu, queued, done;
};

struct machine {
    char version[32];
    int64_t error, count, xid_count;
    struct { int64_t gpu, xid; } xids[MAX_XIDS];
    struct gpu gpus[MAX_GPUS];
    _Atomic int64_t holders_used;
    struct holder holders[MAX_HOLDERS];
    /* nvmlInit waits while this is set. */
    volatile int64_t starts_slowly;
};

static struct machine *machine;
static struct holder *self;
static int machine_file;
static char machine_path[4096];

static void open_machine(void) {
    Dl_info library;
    char *path = machine_path;
    if (machine) return;
    dladdr((void *)open_machine, &library);
    int folder = strrchr(library.dli_fname, '/') - library.dli_fname;
    snprintf(path, sizeof machine_path, "%.*s/standin-machine", folder, library.dli_fname);
    machine_file = open(path, O_RDWR | O_CLOEXEC);
    machine = mmap(NULL, sizeof *machine, PROT_READ | PROT_WRITE, MAP_SHARED, machine_file, 0);
    if (machine == MAP_FAILED) {
        perror(path);
        abort();
    }
}

/* As the caller's namespace numbers it; 0 if that cannot see it, and -1 if there is none. */
static inline int pid_of(int holder) {
    struct flock byte = {.l_type = F_WRLCK, .l_start = holder, .l_len = 1};
    return fcntl(machine_file, F_OFD_GETLK, &byte) || byte.l_type == F_UNLCK ? -1 : byte.l_pid;
}

static inline struct holder *holder(void) {
    for (int index = 0; !self; index++) {
        if (fcntl(machine_file, F_SETLK, &(struct flock){.l_type = F_WRLCK, .l_start = index, .l_len = 1})) continue;
        self = memset(&machine->holders[index], 0, sizeof *self);
        for (int64_t used; (used = machine->holders_used) <= index;)
            __atomic_compare_exchange_n((int64_t *)&machine->holders_used, &used, index + 1, 0, 5, 5);
    }
    return self;
}

static inline int64_t used_on(struct gpu *gpu, int check_for_dead) {
    int64_t used = gpu->used;
    for (int holder = 0; holder < machine->holders_used; holder++) {
        int64_t bytes = machine->holders[holder].bytes[gpu - machine->gpus];
        if (bytes && (!check_for_dead || pid_of(holder) >= 0)) used += bytes;
    }
    return used;
}
