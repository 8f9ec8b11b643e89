#include "transport/errand.h"

#include <math.h>
#include <unistd.h>

#define POLL_NANOSECONDS 50000000

static fsdpc_status poll_caller(void *context, double *timeout, fsdpc_error *error) {
    fsdpc_errand *errand = context;
    *timeout = atomic_load(&errand->timeout);
    return atomic_load(&errand->interrupted) ? fsdpc_fail(error, FSDPC_HOST, "interrupted")
                                             : FSDPC_OK;
}

static void *run(void *argument) {
    fsdpc_errand *errand = argument;
    errand->status = errand->job(errand->argument, &errand->error);
    return NULL;
}

bool fsdpc_errand_start(fsdpc_errand *errand, const fsdpc_host *host,
                        fsdpc_status (*job)(void *, fsdpc_error *), void *argument) {
    errand->host = (fsdpc_host){host->rank, host->world, host->job_ranks, .context = errand,
                                .poll = poll_caller};
    errand->job = job;
    errand->argument = argument;
    atomic_store(&errand->timeout, INFINITY);
    atomic_store(&errand->interrupted, false);
    errand->process = pthread_create(&errand->thread, NULL, run, errand) == 0 ? getpid() : 0;
    return errand->process != 0;
}

static bool ends_soon(fsdpc_errand *errand) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += POLL_NANOSECONDS;
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    return pthread_timedjoin_np(errand->thread, NULL, &until) == 0;
}

fsdpc_status fsdpc_errand_join(fsdpc_errand *errand, const fsdpc_host *host, fsdpc_error *error) {
    bool running = errand->process && errand->process == getpid(); // a fork has no such thread
    errand->process = 0;
    if (!running)
        return FSDPC_OK;
    fsdpc_status status = FSDPC_OK;
    while (host && status == FSDPC_OK) {
        if (ends_soon(errand)) {
            if (errand->status != FSDPC_OK)
                *error = errand->error;
            return errand->status;
        }
        double timeout;
        if ((status = host->poll(host->context, &timeout, error)) == FSDPC_OK)
            atomic_store(&errand->timeout, timeout);
    }
    atomic_store(&errand->interrupted, true);
    pthread_join(errand->thread, NULL);
    return status;
}
