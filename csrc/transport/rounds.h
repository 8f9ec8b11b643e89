// Rounds: how ranks pass data through a window.
//
// In each round a rank fills its own slot, meets the others, and reads their slots. It has two
// slots and alternates between them. That makes one meeting per round enough: a peer that has
// arrived at round n has finished reading round n - 1, whose slot round n + 1 will overwrite.
#pragma once

#include <sys/types.h>

#include "transport/window.h"

typedef struct fsdpc_rounds {
    const fsdpc_host *host; // borrowed
    fsdpc_window window;    // owned
    int64_t slot_bytes;
    uint32_t round; // meetings so far; it wraps around
    pid_t pid;
    double waited; // seconds, in all meetings
    bool broken;   // a round was abandoned, so the ranks are out of step for good
} fsdpc_rounds;

int64_t fsdpc_rounds_window_bytes(int world, int64_t slot_bytes);

void fsdpc_rounds_join(fsdpc_rounds *, const fsdpc_host *, fsdpc_window, int64_t slot_bytes);

// Tells the peers, and closes the window. They can still read what this rank has published.
void fsdpc_rounds_leave(fsdpc_rounds *);

// Fails if this process may not fill a slot: after a failure, or in a forked child.
fsdpc_status fsdpc_rounds_check(const fsdpc_rounds *, fsdpc_error *);

// This rank's slot, to fill before the next meeting.
char *fsdpc_rounds_outbox(const fsdpc_rounds *);

// Publishes the outbox and waits for every peer's. Ends early for a timeout, a peer that is gone,
// or an interrupt from the host. `topic` says what kind of data the outbox holds. If the ranks'
// topics differ, all fail, so none ever takes a peer's ballot for its payload.
fsdpc_status fsdpc_rounds_meet(fsdpc_rounds *, int64_t topic, fsdpc_error *);

// What a rank published at the last meeting. It stays valid until this rank's next one.
const char *fsdpc_rounds_inbox(const fsdpc_rounds *, int rank);

// Gives up in the middle of a collective, so that the peers stop waiting for this rank.
void fsdpc_rounds_abandon(fsdpc_rounds *);
