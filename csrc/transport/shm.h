// The shared-memory transport, for CPU ranks on one host.
//
// A bucket streams through a small window in rounds. Each rank casts straight into the slot that
// its peers read, and sums straight from theirs, so no whole bucket is ever staged.
#pragma once

#include "transport/window.h"

// Collective. Fails on every rank with FSDPC_UNAVAILABLE if they cannot all share memory.
// `device` is a CPU device. It and `host` outlive the transport.
fsdpc_status fsdpc_shm_open(const fsdpc_device *device, const fsdpc_host *host, fsdpc_transport **,
                            fsdpc_error *);

// The same on a window that the ranks have already, which it takes over. `slot_bytes` is a multiple
// of FSDPC_ALIGNMENT, and at least one of those per rank.
fsdpc_status fsdpc_shm_attach(const fsdpc_device *, const fsdpc_host *, fsdpc_window,
                              int64_t slot_bytes, fsdpc_transport **, fsdpc_error *);

// From now on a gather starts ahead of its finish, and a prefetch of at least `least_bytes` runs
// on a thread of its own, on `lone`: a CPU device without workers. With 0, every gather does. All
// ranks must do this alike.
void fsdpc_shm_overlap(fsdpc_transport *, const fsdpc_device *lone, int64_t least_bytes);
