/* Work that has outlasted the wait for it. Its last kernel may be long, or may be waiting for a later
 * launch, and nothing tells which. So launches go on, and a thread of ours keeps the account.
 *
 * A kernel does not wait for its own next launch, whereas a loop of long kernels soon comes back
 * to the same one. That is where the program is made to wait. */
#pragma once
#include "gpus.h"

enum overdue { NOT_OVERDUE, OVERDUE, REPEATED };

/* After the launch of that kernel or graph. */
void watch_overdue(struct gpu *, void *kernel, void *stream);
/* Before a launch: whether overdue work is running, and whether it ends with this very kernel. */
enum overdue check_overdue(struct gpu *, void *kernel, void *stream);
/* After any other launch that is not waited for: it counts as running until it ends. */
void watch_launch(struct gpu *, void *stream);
bool is_watching(struct gpu *);
/* False if the work is still running after that time. */
bool await_overdue(struct gpu *, int64_t patience);
/* Before a context ends, which takes its events along. */
void forget_overdue(void);

/* The thread takes none of the program's signals. */
bool start_thread(void *(*run)(void *), struct gpu *);
