#include "transport/nccl_watchdog.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "core/counters.h"

#define PERIOD_NS 100000000

struct fsdpc_watch {
    fsdpc_watch *next;
    fsdpc_nccl_comm comm;
    double began, seconds;
    bool launched; // the NCCL calls have returned
    fsdpc_cu_event event;
    char label[FSDPC_WATCH_LABEL];
};

// The thread frees it, so it has its own copies of all that it needs.
struct fsdpc_watchdog {
    fsdpc_card card;
    fsdpc_nccl_api api;
    int rank;
    atomic_bool stopped;
    bool may_ask;
    pthread_mutex_t asking; // guards that, and is held while the thread asks NCCL
    // Guards the list and each `launched`. It is never held during a call to CUDA or NCCL.
    pthread_mutex_t lock;
    fsdpc_watch *oldest, **end;
};

// Once exit() has begun, NCCL's own state may be gone.
static atomic_bool exiting;

static void note_exit(void) { exiting = true; }

static void watch_for_exit(void) { atexit(note_exit); }

// ---- The thread

// Without stdio's locks or exit handlers, either of which could wait for a thread that is stuck.
static _Noreturn void end_job(const fsdpc_watchdog *self, const fsdpc_watch *watch,
                              const fsdpc_error *error) {
    dprintf(STDERR_FILENO, "fsdpc: rank %d: %s: %s\nfsdpc: ending the process\n", self->rank,
            watch->label, error->message);
    _exit(EXIT_FAILURE);
}

static bool has_happened(const fsdpc_watchdog *self, const fsdpc_watch *watch) {
    const fsdpc_driver *driver = &self->card.driver;
    fsdpc_cu_result result = watch->event ? driver->cuEventQuery(watch->event) : FSDPC_CUDA_SUCCESS;
    if (result == FSDPC_CUDA_ERROR_NOT_READY)
        return false;
    bool shut_down = exiting || result == FSDPC_CUDA_ERROR_DEINITIALIZED ||
                     result == FSDPC_CUDA_ERROR_CONTEXT_IS_DESTROYED;
    fsdpc_error error;
    if (!shut_down && fsdpc_driver_check(driver, result, "work on the GPU", &error) != FSDPC_OK)
        end_job(self, watch, &error);
    return true;
}

static void check_communicator(fsdpc_watchdog *self, const fsdpc_watch *watch) {
    fsdpc_nccl_result asked = FSDPC_ncclSuccess, state = FSDPC_ncclSuccess;
    pthread_mutex_lock(&self->asking);
    if (watch->comm && self->may_ask && !exiting)
        asked = self->api.ncclCommGetAsyncError(watch->comm, &state);
    pthread_mutex_unlock(&self->asking);
    fsdpc_nccl_result result = asked ? asked : state;
    fsdpc_error error;
    if (result != FSDPC_ncclInProgress &&
        fsdpc_nccl_check(&self->api, result, "NCCL", &error) != FSDPC_OK)
        end_job(self, watch, &error);
}

static void check_time(const fsdpc_watchdog *self, const fsdpc_watch *watch, double time) {
    if (time - watch->began <= watch->seconds)
        return;
    fsdpc_error error;
    fsdpc_fail(&error, FSDPC_TIMEOUT,
               "timed out after %g s, the process group's timeout; another rank has died, is stuck "
               "or is at another collective",
               watch->seconds);
    end_job(self, watch, &error);
}

// Drops the work that has finished, and checks the oldest that has not. False if none is left.
static bool patrol(fsdpc_watchdog *self) {
    for (;;) {
        double time = fsdpc_now(); // before the query, in case the process is suspended in between
        pthread_mutex_lock(&self->lock);
        fsdpc_watch *watch = self->oldest;
        bool launched = watch && watch->launched;
        pthread_mutex_unlock(&self->lock);
        if (!watch)
            return false;
        bool finished = launched && has_happened(self, watch);
        if (!finished) {
            check_communicator(self, watch);
            check_time(self, watch, time);
            return true;
        }
        pthread_mutex_lock(&self->lock);
        if (!(self->oldest = watch->next))
            self->end = &self->oldest;
        pthread_mutex_unlock(&self->lock);
        if (watch->event)
            fsdpc_card_recycle(&self->card, watch->event);
        free(watch);
    }
}

static void *run(void *argument) {
    fsdpc_watchdog *self = argument;
    const fsdpc_driver *driver = &self->card.driver;
    // In the default mode, a query from here would spoil a CUDA graph that the user is capturing.
    // If either call fails, so does the first query, which reports it.
    unsigned mode = FSDPC_CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    driver->cuCtxPushCurrent_v2(self->card.context);
    driver->cuThreadExchangeStreamCaptureMode(&mode);
    for (bool last = false, busy = true; !last || busy;) {
        nanosleep(&(struct timespec){.tv_nsec = PERIOD_NS}, NULL);
        last = self->stopped;
        busy = patrol(self);
    }
    fsdpc_cu_context popped;
    if (!exiting)
        driver->cuCtxPopCurrent_v2(&popped);
    pthread_mutex_destroy(&self->asking);
    pthread_mutex_destroy(&self->lock);
    free(self);
    return NULL;
}

// ---- The launcher's side

fsdpc_status fsdpc_watchdog_start(const fsdpc_card *card, const fsdpc_nccl_api *api, int rank,
                                  fsdpc_watchdog **started, fsdpc_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_for_exit);
    fsdpc_watchdog *self = malloc(sizeof *self);
    if (!self)
        return fsdpc_no_memory(error);
    *self = (fsdpc_watchdog){
        .card = *card, .api = *api, .rank = rank, .may_ask = true, .end = &self->oldest};
    pthread_mutex_init(&self->asking, NULL);
    pthread_mutex_init(&self->lock, NULL);

    // The thread inherits the mask, and so leaves signals to those that can act on them.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int failure = pthread_create(&thread, NULL, run, self);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure) {
        free(self);
        return fsdpc_fail(error, FSDPC_SYSTEM, "cannot start a thread: %s", strerror(failure));
    }
    pthread_setname_np(thread, "fsdpc-watchdog");
    pthread_detach(thread);
    *started = self;
    return FSDPC_OK;
}

void fsdpc_watchdog_stop_asking(fsdpc_watchdog *self) {
    pthread_mutex_lock(&self->asking);
    self->may_ask = false;
    pthread_mutex_unlock(&self->asking);
}

void fsdpc_watchdog_stop(fsdpc_watchdog *self) {
    fsdpc_watchdog_stop_asking(self);
    self->stopped = true;
}

bool fsdpc_watchdog_is_busy(fsdpc_watchdog *self, char label[FSDPC_WATCH_LABEL]) {
    pthread_mutex_lock(&self->lock);
    bool busy = self->oldest != NULL;
    if (busy)
        strcpy(label, self->oldest->label);
    pthread_mutex_unlock(&self->lock);
    return busy;
}

fsdpc_status fsdpc_watch_begin(fsdpc_watchdog *self, fsdpc_nccl_comm comm, const char *label,
                               double seconds, fsdpc_watch **begun, fsdpc_error *error) {
    fsdpc_watch *watch = malloc(sizeof *watch);
    if (!watch)
        return fsdpc_no_memory(error);
    *watch = (fsdpc_watch){.comm = comm, .began = fsdpc_now(), .seconds = seconds};
    snprintf(watch->label, sizeof watch->label, "%s", label);
    pthread_mutex_lock(&self->lock);
    *self->end = watch;
    self->end = &watch->next;
    pthread_mutex_unlock(&self->lock);
    *begun = watch;
    return FSDPC_OK;
}

void fsdpc_watch_until(fsdpc_watchdog *self, fsdpc_watch *watch, fsdpc_cu_event event) {
    pthread_mutex_lock(&self->lock);
    watch->event = event;
    watch->launched = true;
    pthread_mutex_unlock(&self->lock);
}
