// A worker: one job that runs on a thread of its own, while its caller computes.
//
// The job never calls into the real host, whose locks the caller may hold. It gets a stand-in, and
// the caller passes on the timeout and any interrupt once it waits for the job.
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "core/transport.h"

// All zeros is a worker that is not running.
typedef struct fsdpc_worker {
    fsdpc_host host; // the stand-in
    fsdpc_status (*job)(void *argument, fsdpc_error *);
    void *argument;
    pid_t process; // that it runs in, or 0
    pthread_t thread;
    _Atomic double timeout;
    atomic_bool interrupted;
    fsdpc_status status;
    fsdpc_error error;
} fsdpc_worker;

// Returns false, having done nothing, if there is no thread to be had.
bool fsdpc_worker_start(fsdpc_worker *, const fsdpc_host *,
                        fsdpc_status (*job)(void *, fsdpc_error *), void *argument);

// Waits until the job, if there is one, has ended, and returns its outcome. Without a host it
// interrupts the job's waits.
fsdpc_status fsdpc_worker_join(fsdpc_worker *, const fsdpc_host *, fsdpc_error *);
