/* A createContainer hook that lets an image's own /etc/ld.so.preload count.
 *
 * The agent mounts its list over that file. If the image has entries there, this adds ours to them,
 * in the container's own layer, and takes the mount away. After any failure the mount stays.
 *
 * The runtime runs this as root on the host, so it uses no C library and follows none of the
 * image's links. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stddef.h>
#include <sys/stat.h>
#include <sys/syscall.h>

enum { OPEN_TREE = 428, MOUNT_SETATTR = 442, AS_COPY = 1, READ_ONLY = 1, DETACH = 2, NO_LINK = 8 };
static const char preload[] = "ld.so.preload";
static char state[1 << 20], config[8 << 20], ours[512];

static long call(long number, long a, long b, long c, long d, long e) {
#if defined __x86_64__
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8) : "rcx", "r11", "memory");
    return number;
#elif defined __aarch64__
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4) : "memory");
    return x0;
#else
#error "only x86-64 and arm64 are supported"
#endif
}

static long open_in(long folder, const char *name, long flags) {
    return call(SYS_openat, folder, (long)name, flags, 0, 0);
}

/* Leaves a zero after the text. */
static long read_all(long file, char *to, long room) {
    long length = 0;
    for (long more; (more = call(SYS_read, file, (long)to + length, room - 1 - length, 0, 0)) > 0;) length += more;
    return length;
}

static char *skip_space(char *text) {
    while (*text && *text <= ' ') text++;
    return text;
}

/* Finds the first such key whose value opens with that character, and returns what follows it.
 * Inside a JSON string every quote is escaped, so no tenant's text can pass for a key. */
static char *value_of(char *text, const char *quoted_key, char opening) {
    for (; text && *text; text++) {
        char *at = text;
        const char *letter = quoted_key;
        while (*letter && *at == *letter) at++, letter++;
        if (!*letter && *(at = skip_space(at)) == ':' && *(at = skip_space(at + 1)) == opening) return at + 1;
    }
    return NULL;
}

static char *string_of(char *text, const char *quoted_key) {
    char *start = value_of(text, quoted_key, '"'), *end = start;
    while (end && *end && *end != '"') end++;
    if (end) *end = 0;
    return start;
}

static int look_at(long folder, const char *name, struct statx *found) {
    return call(SYS_statx, folder, (long)name, AT_SYMLINK_NOFOLLOW, STATX_BASIC_STATS, (long)found) == 0;
}

/* Tells whether a mount lies on that name. Fills in what is beneath it. */
static int is_covered(long seen_in, long bare_in, const char *name, struct statx *bare) {
    static struct statx seen;
    return !look_at(seen_in, name, &seen) || !look_at(bare_in, name, bare) || seen.stx_ino != bare->stx_ino ||
           seen.stx_dev_major != bare->stx_dev_major || seen.stx_dev_minor != bare->stx_dev_minor;
}

static void merge(void) {
    static struct statx beneath, file;
    read_all(0, state, sizeof state);
    long bundle = open_in(AT_FDCWD, string_of(state, "\"bundle\""), O_PATH);
    read_all(open_in(bundle, "config.json", O_RDONLY), config, sizeof config);
    long root = open_in(bundle, string_of(value_of(config, "\"root\"", '{'), "\"path\""), O_PATH);
    /* The same folder without the mounts on it. */
    long bare_root = call(OPEN_TREE, root, (long)".", AS_COPY, 0, 0);
    /* Beneath a volume on /etc, the image's list would not count anyway. */
    if (is_covered(root, bare_root, "etc", &beneath)) return;
    long etc = open_in(root, "etc", O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
    long bare_etc = open_in(bare_root, "etc", O_PATH | O_DIRECTORY | O_NOFOLLOW);
    if (!is_covered(etc, bare_etc, preload, &file)) return;
    /* A list that only root can read would leave other users without the limiter. */
    if (!S_ISREG(file.stx_mode) || !file.stx_size || !(file.stx_mode & S_IROTH)) return;
    ours[0] = '\n';
    long length = 1 + read_all(open_in(etc, preload, O_RDONLY | O_NOFOLLOW), ours + 1, sizeof ours - 1);
    /* crun has already made a read-only root so. This changes only our copy. */
    static const long long writable[4] = {0, READ_ONLY};
    call(MOUNT_SETATTR, bare_root, (long)"", AT_EMPTY_PATH, (long)writable, sizeof writable);
    long list = open_in(bare_etc, preload, O_WRONLY | O_APPEND | O_NOFOLLOW);
    if (length > 1 && call(SYS_write, list, (long)ours, length, 0, 0) == length && !call(SYS_fchdir, etc, 0, 0, 0, 0))
        call(SYS_umount2, (long)preload, DETACH | NO_LINK, 0, 0, 0);
}

/* The entry point. Any other status would keep the container from starting. */
#ifdef __x86_64__
__attribute__((force_align_arg_pointer))
#endif
void run_hook(void) {
    merge();
    call(SYS_exit, 0, 0, 0, 0, 0);
}
