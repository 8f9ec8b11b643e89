// Whether to hand data to the other ranks through the caches, or through memory.
//
// Cores that share a cache do best with ordinary stores. Between cores that do not, as on different
// chiplets or sockets, overwriting a line that a peer has read costs twice a streaming store. The
// scheduler, or a hypervisor, may move the ranks at any time, so a writer keeps timing both ways.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// All zeros is a route that knows nothing yet.
typedef struct fsdpc_stores {
    double cost[2]; // recent seconds per byte, of ordinary and of streaming stores
    unsigned writes;
} fsdpc_stores;

// Whether the next write should stream.
bool fsdpc_stores_choose(fsdpc_stores *, int64_t bytes);

void fsdpc_stores_learn(fsdpc_stores *, bool streamed, int64_t bytes, double seconds);
