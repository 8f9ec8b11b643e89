#include "transport/worker.h"

#include <math.h>
#include <unistd.h>

#define POLL_NANOSECONDS 50000000

static fsdpc_status poll_caller(void *context, double *timeout, fsdpc_error *error) {
    fsdpc_worker *worker = context;
    *timeout = atomic_load(&worker->timeout);
    return atomic_load(&worker->interrupted) ? fsdpc_fail(error, FSDPC_HOST, "interrupted")
                                             : FSDPC_OK;
}

static void *run(void *argument) {
    fsdpc_worker *worker = argument;
    worker->status = worker->job(worker->argument, &worker->error);
    return NULL;
}

bool fsdpc_worker_start(fsdpc_worker *worker, const fsdpc_host *host,
                        fsdpc_status (*job)(void *, fsdpc_error *), void *argument) {
    worker->host = (fsdpc_host){host->rank, host->world, host->job_ranks, .context = worker,
                                .poll = poll_caller};
    worker->job = job;
    worker->argument = argument;
    atomic_store(&worker->timeout, INFINITY);
    atomic_store(&worker->interrupted, false);
    worker->process = pthread_create(&worker->thread, NULL, run, worker) == 0 ? getpid() : 0;
    return worker->process != 0;
}

static bool ends_soon(fsdpc_worker *worker) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += POLL_NANOSECONDS;
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    return pthread_timedjoin_np(worker->thread, NULL, &until) == 0;
}

fsdpc_status fsdpc_worker_join(fsdpc_worker *worker, const fsdpc_host *host, fsdpc_error *error) {
    bool running = worker->process && worker->process == getpid(); // a fork has no such thread
    worker->process = 0;
    if (!running)
        return FSDPC_OK;
    fsdpc_status status = FSDPC_OK;
    while (host && status == FSDPC_OK) {
        if (ends_soon(worker)) {
            if (worker->status != FSDPC_OK)
                *error = worker->error;
            return worker->status;
        }
        double timeout;
        if ((status = host->poll(host->context, &timeout, error)) == FSDPC_OK)
            atomic_store(&worker->timeout, timeout);
    }
    atomic_store(&worker->interrupted, true);
    pthread_join(worker->thread, NULL);
    return status;
}
