/* Finds this container's files. With a share they lie beside the library. The containers of a
 * claim all have the same mounts, so there each looks for a folder of its own. */
#define _GNU_SOURCE
#include "folder.h"

#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "formats.h"
#include "loader.h"

enum { UID_LENGTH = 36, QUIET_TURNS = 250, PAUSE_US = 20000 };

/* The kubelet mounts every container's termination log from pods/UID/containers/NAME/. */
static int append_own_name(char *end, size_t room) {
    static const char middle[] = "/containers/";
    FILE *mounts = fopen("/proc/self/mountinfo", "re");
    char line[1024];
    int found = 0;
    while (mounts && !found && fgets(line, sizeof line, mounts)) {
        for (char *at = line; !found && (at = strstr(at, middle)); at++) {
            if (at - line <= UID_LENGTH) continue;
            char *uid = at - UID_LENGTH, *name = at + strlen(middle);
            if ((found = uid[-1] == '/' && strspn(uid, "0123456789abcdef-") == UID_LENGTH))
                snprintf(end, room, "/%.*s/%.*s", UID_LENGTH, uid, (int)strcspn(name, "/ "), name);
        }
    }
    if (mounts) fclose(mounts);
    return found;
}

/* The ledger is a link into a tmpfs that only this container has, so the agent cannot create it. */
static bool has_files(char *folder, int length, size_t room) {
    snprintf(folder + length, room - length, "/limits");
    if (access(folder, F_OK)) return false;
    snprintf(folder + length, room - length, "/ledger");
    int ledger = open(folder, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (ledger < 0) return false;
    fchmod(ledger, 0666);
    bool is_made = ftruncate(ledger, MAX_GPUS * sizeof(struct account)) == 0;
    close(ledger);
    return is_made;
}

void find_folder(char *to, size_t room) {
    Dl_info library;
    LOADER(dladdr)((void *)find_folder, &library);
    int beside = strrchr(library.dli_fname, '/') - library.dli_fname;
    int length = snprintf(to, room, "%.*s/containers", beside, library.dli_fname);
    if (access(to, F_OK) || !append_own_name(to + length, room - length)) {
        to[beside] = 0;
        return;
    }
    /* A pod that joins a prepared claim starts without a word to the agent, which may be away. */
    length = strlen(to);
    for (int turn = 0; !has_files(to, length, room); turn++) {
        if (turn == QUIET_TURNS) fputs("gpuslice: waiting for the node's agent to write this container's limits\n", stderr);
        usleep(PAUSE_US);
    }
    to[length] = 0;
}
