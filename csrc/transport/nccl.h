// The NCCL fabric. It queues on streams, with the communicator that its host lends or with its own.
//
// The host's is better: a second one would take several hundred MiB of the card, and NCCL orders
// only the collectives of one communicator, such as ours and SyncBatchNorm's, among each other.
#pragma once

#include "core/transport.h"
#include "transport/fabric.h"

// Collective. `device` is a CUDA device; it and `host` outlive the fabric. With `borrows`, each
// launch uses host->communicator, which must be of `library`. Fails on every rank with
// FSDPC_UNAVAILABLE if some rank cannot load `library`, or has a version that is too old.
fsdpc_status fsdpc_nccl_open(const fsdpc_device *device, const fsdpc_host *host,
                             const char *library, bool borrows, fsdpc_fabric **, fsdpc_error *);

// The host runs ahead of the card, so a process that ends at once can strand its peers. This waits
// for all launches, and fails with FSDPC_TIMEOUT after `seconds`.
fsdpc_status fsdpc_nccl_drain(fsdpc_fabric *, double seconds, fsdpc_error *);

// After this the fabric never touches its communicator, so the host may destroy one that it lent.
// With `finalize`, which is collective and must follow a drain, it destroys its own. Without, any
// thread may call it at any time.
fsdpc_status fsdpc_nccl_let_go(fsdpc_fabric *, bool finalize, fsdpc_error *);

// Loads `library` and gives its version as ncclGetVersion does, or says why it is unusable.
fsdpc_status fsdpc_nccl_version(const char *library, int *version, fsdpc_error *);
