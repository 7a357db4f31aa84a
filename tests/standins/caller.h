/* A GPU program that takes orders, one on each line, and answers each on one line. Sizes are MiB.
 *
 *   KIND SIZE    allocates in that way: the error code
 *   fill_KIND SIZE   does so until that fails, but no more than 4000 times: how often, and the code
 *   unit BYTES   changes the unit of sizes
 *   free N       undoes the last allocation, or the one that is N before it
 *   sizes        free memory, then the GPU's size as each call gives it
 *   fork SIZE    a child allocates and ends: its error code
 *   churn SEED   8 threads allocate and free at random: the number of surprises, and of refusals
 */
#pragma once
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define IS(name) (!strcmp(kind, name))

static struct held { char kind[32]; void *pointer; size_t bytes; } held[1 << 14];
static size_t count, unit = MIB;

static void enter(void);
static int allocate(const char *kind, void **to, size_t bytes);
static int release(const char *kind, void *pointer, size_t bytes);
static void print_sizes(void);
static int other_order(const char *kind, long number);

static _Atomic int surprises, refusals;

static void note_surprise(const char *call, const char *kind, int error) {
    surprises += error != 0;
    if (error) fprintf(stderr, "%s of %s failed with %d\n", call, kind, error);
}

static void *churn(void *start) {
    static const char *const kinds[] = {"plain", "managed", "pitched", "array", "virtual", "async"};
    unsigned seed = (uintptr_t)start;
    struct held held[4] = {0};
    enter();
    for (int turn = 0; turn < TURNS + 4; turn++) {
        struct held *slot = &held[turn % 4];
        if (slot->pointer) note_surprise("release", slot->kind, release(slot->kind, slot->pointer, 0));
        strcpy(slot->kind, kinds[rand_r(&seed) % 6]);
        int error = turn < TURNS ? allocate(slot->kind, &slot->pointer, (1 + rand_r(&seed) % 1500) * unit) : 2;
        if (error) slot->pointer = NULL;
        if (error != 2) note_surprise("allocation", slot->kind, error);
        refusals += error && turn < TURNS;
    }
    return NULL;
}

static int hold(const char *kind, size_t bytes) {
    int error = allocate(kind, &held[count].pointer, held[count].bytes = bytes);
    if (!error) strcpy(held[count++].kind, kind);
    return error;
}

static void obey(const char *kind, long number) {
    if (IS("sizes")) {
        print_sizes();
    } else if (IS("unit")) {
        printf("%zu", unit = number);
    } else if (IS("free")) {
        struct held *slot = &held[--count - number];
        printf("%d", release(slot->kind, slot->pointer, slot->bytes));
        memmove(slot, slot + 1, number * sizeof *slot);
    } else if (!strncmp(kind, "fill_", 5)) {
        int times = 0, error = 0;
        while (times < 4000 && !(error = hold(kind + 5, number * unit))) times++;
        printf("%d %d", times, error);
    } else if (IS("fork")) {
        int status;
        if (!fork()) _exit(hold("plain", number * unit));
        wait(&status);
        printf("%d", WIFEXITED(status) ? WEXITSTATUS(status) : -1);
    } else if (IS("churn")) {
        pthread_t threads[8];
        for (uintptr_t each = 0; each < 8; each++) pthread_create(&threads[each], NULL, churn, (void *)(number * 8 + each));
        for (int each = 0; each < 8; each++) pthread_join(threads[each], NULL);
        printf("%d %d", surprises, refusals);
    } else if (!other_order(kind, number)) {
        printf("%d", hold(kind, number * unit));
    }
}

int main(void) {
    enter();
    for (char line[256], kind[32]; fgets(line, sizeof line, stdin);) {
        long number = 0;
        if (sscanf(line, "%31s %ld", kind, &number) < 1) continue;
        obey(kind, number);
        puts("");
        fflush(stdout);
    }
}
