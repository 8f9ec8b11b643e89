// The window: memory that all ranks of a comm map.
//
// It is an anonymous file that rank 0 hands out over a Unix socket, to peers of the same user that
// know a random token. So it has no name for others to open, is outside the quota of /dev/shm, and
// vanishes with the last rank however that rank ends.
#pragma once

#include "core/transport.h"

typedef struct fsdpc_window {
    char *base; // starts as zeros
    int64_t bytes;
    int fd; // -1 if the memory is not the window's own
} fsdpc_window;

// Collective; it waits only in host->exchange. If any rank cannot map the window, all fail with
// FSDPC_UNAVAILABLE and that rank's reason.
fsdpc_status fsdpc_window_open(const fsdpc_host *, int64_t bytes, fsdpc_window *, fsdpc_error *);
void fsdpc_window_close(fsdpc_window *);

// A rank shows that it lives by a lock on the file. The kernel drops the lock when the process
// ends, and unlike a socket it is not kept alive by forked children. Returns whether it was taken.
bool fsdpc_window_hold(const fsdpc_window *, int rank);

// Whether another process holds that rank's lock.
bool fsdpc_window_is_held(const fsdpc_window *, int rank);
