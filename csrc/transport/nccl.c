#include "transport/nccl.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "cuda/device.h"
#include "transport/nccl_watchdog.h"

typedef struct nccl {
    fsdpc_fabric table;
    const fsdpc_card *card;
    const fsdpc_host *host;
    fsdpc_nccl_api api;
    fsdpc_nccl_comm own; // NULL if it borrows
    fsdpc_watchdog *watchdog;
    atomic_bool has_let_go;
} nccl;

#define DESTROYED "the mesh's process group has been destroyed"

#define NCCL(self, error, function, ...)                                                           \
    fsdpc_nccl_check(&(self)->api, (self)->api.function(__VA_ARGS__), #function, error)

// A communicator may be non-blocking, by its owner's choice or by NCCL_COMM_BLOCKING=0. A call on
// it has then happened only when this returns. The watchdog limits the wait.
static fsdpc_status complete(const nccl *self, fsdpc_nccl_comm comm, fsdpc_nccl_result result,
                             const char *call, fsdpc_error *error) {
    for (; result == FSDPC_ncclInProgress; sched_yield()) {
        if (self->has_let_go)
            return fsdpc_fail(error, FSDPC_BAD_USAGE, DESTROYED);
        FSDPC_TRY(NCCL(self, error, ncclCommGetAsyncError, comm, &result));
    }
    return fsdpc_nccl_check(&self->api, result, call, error);
}

// ---- Launching

static unsigned nccl_type(fsdpc_dtype dtype) {
    return dtype == FSDPC_F64    ? FSDPC_ncclFloat64
           : dtype == FSDPC_F32  ? FSDPC_ncclFloat32
           : dtype == FSDPC_BF16 ? FSDPC_ncclBfloat16
           : dtype == FSDPC_F16  ? FSDPC_ncclFloat16
                                 : FSDPC_ncclUint8;
}

// NCCL works in place when the smaller buffer is this rank's part of the larger. Only ncclSum: its
// average rounds the factor to the buffer's type.
static fsdpc_nccl_result enqueue(const nccl *self, const fsdpc_collective *c, fsdpc_nccl_comm comm,
                                 fsdpc_cu_stream stream) {
    size_t count = (size_t)c->count;
    unsigned type = nccl_type(c->dtype);
    char *mine = fsdpc_own_sum(c, self->host->rank);
    if (c->pattern == FSDPC_PATTERN_ALL_GATHER)
        return self->api.ncclAllGather(mine, c->data, count, type, comm, stream);
    if (c->pattern == FSDPC_PATTERN_REDUCE_SCATTER)
        return self->api.ncclReduceScatter(c->data, mine, count, type, FSDPC_ncclSum, comm, stream);
    return self->api.ncclAllReduce(c->data, mine, count, type, FSDPC_ncclSum, comm, stream);
}

static bool is_failure(fsdpc_nccl_result result) {
    return result != FSDPC_ncclSuccess && result != FSDPC_ncclInProgress;
}

// A group must be ended also after a failure, or it would swallow this thread's later calls.
static fsdpc_status enqueue_all(const nccl *self, const fsdpc_collective *collectives, int count,
                                fsdpc_nccl_comm comm, fsdpc_cu_stream stream, fsdpc_error *error) {
    FSDPC_TRY(fsdpc_nccl_check(&self->api, self->api.ncclGroupStart(), "ncclGroupStart", error));
    fsdpc_nccl_result result = FSDPC_ncclSuccess;
    for (int i = 0; !is_failure(result) && i < count; i++)
        result = enqueue(self, &collectives[i], comm, stream);
    fsdpc_nccl_result ended = self->api.ncclGroupEnd();
    return complete(self, comm, is_failure(result) ? result : ended, "NCCL's launch", error);
}

static fsdpc_status launch_watched(nccl *self, const fsdpc_collective *collectives, int count,
                                   fsdpc_nccl_comm comm, fsdpc_cu_stream stream, const char *label,
                                   fsdpc_error *error) {
    fsdpc_watch *watch;
    fsdpc_cu_event done = NULL;
    FSDPC_TRY(fsdpc_watch_begin(self->watchdog, comm, label, self->host->timeout, &watch, error));
    fsdpc_status status = enqueue_all(self, collectives, count, comm, stream, error);
    if (status == FSDPC_OK)
        status = fsdpc_card_mark(self->card, stream, &done, error);
    fsdpc_watch_until(self->watchdog, watch, done);
    return status;
}

static fsdpc_status launch(fsdpc_fabric *table, const fsdpc_device *on,
                           const fsdpc_collective *collectives, int count, const char *label,
                           void **work, fsdpc_error *error) {
    (void)work;
    nccl *self = (nccl *)table;
    fsdpc_nccl_comm comm = self->own ? self->own : self->host->communicator;
    if (self->has_let_go || !comm)
        return fsdpc_fail(error, FSDPC_BAD_USAGE, DESTROYED);
    void *stream;
    FSDPC_TRY(on->stream(on, &stream, error));
    FSDPC_TRY(fsdpc_card_enter(self->card, error));
    fsdpc_status status = launch_watched(self, collectives, count, comm, stream, label, error);
    return fsdpc_card_leave(self->card, status, error);
}

// ---- A communicator of our own

// Runs a call that waits for the other ranks, under the watchdog. The context tells NCCL our card.
static fsdpc_status meet(nccl *self, const char *label,
                         fsdpc_status (*call)(nccl *, const fsdpc_nccl_id *, fsdpc_error *),
                         const fsdpc_nccl_id *id, fsdpc_error *error) {
    fsdpc_watch *watch;
    FSDPC_TRY(fsdpc_card_enter(self->card, error));
    fsdpc_status status =
        fsdpc_watch_begin(self->watchdog, NULL, label, self->host->timeout, &watch, error);
    if (status == FSDPC_OK) {
        status = call(self, id, error);
        fsdpc_watch_until(self->watchdog, watch, NULL);
    }
    return fsdpc_card_leave(self->card, status, error);
}

// On a non-blocking communicator, these two calls may claim success before they have ended.
static fsdpc_status complete_meeting(const nccl *self, fsdpc_nccl_result result, const char *call,
                                     fsdpc_error *error) {
    return complete(self, self->own, is_failure(result) ? result : FSDPC_ncclInProgress, call,
                    error);
}

static fsdpc_status create(nccl *self, const fsdpc_nccl_id *id, fsdpc_error *error) {
    fsdpc_nccl_result result =
        self->api.ncclCommInitRank(&self->own, self->host->world, *id, self->host->rank);
    return complete_meeting(self, result, "ncclCommInitRank", error);
}

static fsdpc_status destroy(nccl *self, const fsdpc_nccl_id *id, fsdpc_error *error) {
    (void)id;
    fsdpc_nccl_result result = self->api.ncclCommFinalize(self->own);
    FSDPC_TRY(complete_meeting(self, result, "ncclCommFinalize", error));
    return NCCL(self, error, ncclCommDestroy, self->own);
}

// ---- Ending

fsdpc_status fsdpc_nccl_drain(fsdpc_fabric *table, double seconds, fsdpc_error *error) {
    const nccl *self = (nccl *)table;
    if (self->has_let_go || fsdpc_card_is_inherited(self->card))
        return FSDPC_OK;
    char label[FSDPC_WATCH_LABEL];
    for (double began = fsdpc_now(), unused; fsdpc_watchdog_is_busy(self->watchdog, label);) {
        if (fsdpc_now() - began > seconds)
            return fsdpc_fail(error, FSDPC_TIMEOUT, "%s has not ended after %g s", label, seconds);
        nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL);
        FSDPC_TRY(self->host->poll(self->host->context, &unused, error));
    }
    return FSDPC_OK;
}

fsdpc_status fsdpc_nccl_let_go(fsdpc_fabric *table, bool finalize, fsdpc_error *error) {
    nccl *self = (nccl *)table;
    if (self->has_let_go || fsdpc_card_is_inherited(self->card))
        return FSDPC_OK;
    fsdpc_status status = FSDPC_OK;
    if (finalize && self->own)
        status = meet(self, "destroying the NCCL communicator", destroy, NULL, error);
    self->has_let_go = true;
    fsdpc_watchdog_stop_asking(self->watchdog);
    return status;
}

// It finalizes nothing, since that waits for the other ranks, and a garbage collector, which can be
// the caller, runs at another time on each.
static void close_nccl(fsdpc_fabric *table) {
    nccl *self = (nccl *)table;
    if (self->watchdog && !fsdpc_card_is_inherited(self->card))
        fsdpc_watchdog_stop(self->watchdog);
    free(self);
}

// ---- Opening

// What each rank tells the others before any of them enters ncclCommInitRank, which waits for all.
typedef struct offer {
    bool ready;
    char reason[383]; // if it is not
    fsdpc_nccl_id id; // rank 0's is used
} offer;

// All that can fail on one rank alone. `id` may be NULL.
static fsdpc_status prepare(nccl *self, const char *library, fsdpc_nccl_id *id,
                            fsdpc_error *error) {
    const fsdpc_host *host = self->host;
    int version;
    FSDPC_TRY(fsdpc_nccl_load(library, &self->api, &version, error));
    if (id) {
        FSDPC_TRY(fsdpc_card_enter(self->card, error));
        fsdpc_status status = NCCL(self, error, ncclGetUniqueId, id);
        FSDPC_TRY(fsdpc_card_leave(self->card, status, error));
    }
    return fsdpc_watchdog_start(self->card, &self->api, host->job_ranks[host->rank],
                                &self->watchdog, error);
}

static fsdpc_status agree(nccl *self, const char *library, bool borrows, offer *offers,
                          fsdpc_error *error) {
    const fsdpc_host *host = self->host;
    offer mine = {0};
    mine.ready = prepare(self, library, borrows || host->rank ? NULL : &mine.id, error) == FSDPC_OK;
    if (!mine.ready)
        snprintf(mine.reason, sizeof mine.reason, "%.*s", (int)sizeof mine.reason - 1,
                 error->message);
    FSDPC_TRY(host->exchange(host->context, FSDPC_SETUP_LANE, &mine, offers, sizeof mine, error));
    for (int r = 0; r < host->world; r++)
        if (!offers[r].ready)
            return fsdpc_fail(error, FSDPC_UNAVAILABLE, "rank %d cannot use NCCL: %.*s",
                              host->job_ranks[r], (int)sizeof mine.reason, offers[r].reason);
    return FSDPC_OK;
}

fsdpc_status fsdpc_nccl_open(const fsdpc_device *device, const fsdpc_host *host,
                             const char *library, bool borrows, fsdpc_fabric **opened,
                             fsdpc_error *error) {
    FSDPC_TRY(fsdpc_card_check_process(fsdpc_cuda_card(device), error));
    nccl *self = malloc(sizeof *self);
    if (!self)
        return fsdpc_no_memory(error);
    *self = (nccl){.table = {.name = "nccl", .launch = launch, .close = close_nccl},
                   .card = fsdpc_cuda_card(device),
                   .host = host};
    offer *offers = calloc((size_t)host->world, sizeof *offers);
    fsdpc_status status =
        offers ? agree(self, library, borrows, offers, error) : fsdpc_no_memory(error);
    if (status == FSDPC_OK && !borrows) {
        status = meet(self, "creating the NCCL communicator", create, &offers[0].id, error);
        fsdpc_at(error, status,
                 "cannot create an NCCL communicator (each rank needs a GPU of its own; "
                 "FSDPC_TRANSPORT=c10d uses the process group instead)");
    }
    free(offers);
    if (status == FSDPC_OK)
        *opened = &self->table;
    else
        close_nccl(&self->table);
    return status;
}

fsdpc_status fsdpc_nccl_version(const char *library, int *version, fsdpc_error *error) {
    fsdpc_nccl_api api;
    return fsdpc_nccl_load(library, &api, version, error);
}
