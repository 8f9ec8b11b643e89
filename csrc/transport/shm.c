#include "transport/shm.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "transport/rounds.h"
#include "transport/stores.h"
#include "transport/worker.h"

// Small enough that peers read a slot from cache, large enough that meetings cost little.
#define SLOT_BYTES ((int64_t)1 << 20)

#define BATCH 32

// The topics of rounds. That of an exchange is its size.
enum { GATHER = -1, REDUCTION = -2, ALL_REDUCE = -3 };

typedef struct shm {
    fsdpc_transport table;
    const fsdpc_device *device; // and the host of the rounds: the worker's while there is one
    fsdpc_rounds rounds;
    int rank, world;
    fsdpc_stores gather_stores, reduction_stores;
    bool streams_to_slot; // in this round
    // The gather in the background. Everything else waits for it, so jobs still run in order.
    struct {
        const fsdpc_device *lone, *callers_device;
        const fsdpc_host *callers_host;
        int64_t least_bytes;
        uintptr_t started; // how many so far, which serves as each one's flight
        fsdpc_gather job;
        char label[160];
        fsdpc_worker worker;
    } ahead;
    // Work for the device, saved up so that its threads can share many small pieces.
    int copy_count, sum_count;
    fsdpc_copy copies[BATCH];
    fsdpc_sum sums[BATCH];
    fsdpc_term terms[]; // one for each rank in each of the sums
} shm;

static fsdpc_status flush(shm *self, fsdpc_error *error) {
    int copies = self->copy_count, sums = self->sum_count;
    self->copy_count = self->sum_count = 0;
    if (copies)
        FSDPC_TRY(self->device->pack(self->device, self->copies, copies, error));
    return sums ? self->device->sum(self->device, self->sums, sums, error) : FSDPC_OK;
}

static fsdpc_status queue_copy(shm *self, fsdpc_copy copy, fsdpc_error *error) {
    self->copies[self->copy_count++] = copy;
    return self->copy_count == BATCH ? flush(self, error) : FSDPC_OK;
}

// ---- Cutting a bucket into rounds

// Part of one parameter's chunk, and its place in a slot. All ranks cut a job alike.
typedef struct piece {
    int index;
    const fsdpc_param *param;
    int64_t outer, start, count; // as fsdpc_locate takes them
    int64_t offset, end;         // bytes
} piece;

typedef struct stream stream;
typedef fsdpc_status piece_work(shm *, const stream *, const piece *, fsdpc_error *);

// How one kind of job passes through the window.
struct stream {
    const fsdpc_plan *plan;
    const void *job;
    int64_t capacity; // bytes per round
    // Bytes per element of a parameter, or 0 to leave it out.
    int64_t (*width)(const struct stream *, int index);
    fsdpc_stores *stores;
    piece_work *publish, *collect; // before the meeting, and after it
};

// Moves to the piece after `p`. Returns false if the round is full, or the job complete.
static bool next_piece(const stream *s, piece *p) {
    p->start += p->count;
    p->count = 0;
    p->offset = p->end;
    for (; p->index < s->plan->count; p->index++, p->outer = p->start = 0) {
        p->param = &s->plan->params[p->index];
        int64_t width = s->width(s, p->index), length = p->param->chunk * p->param->inner;
        if (p->start == length) {
            p->outer++;
            p->start = 0;
        }
        if (width == 0 || length == 0 || p->outer >= p->param->outer)
            continue;
        p->count = fsdpc_min(length - p->start, (s->capacity - p->offset) / width);
        p->end = p->offset + fsdpc_round_up(p->count * width, FSDPC_ALIGNMENT);
        return p->count > 0;
    }
    return false;
}

// Does one kind of work on each piece of the round that begins at `first`.
static fsdpc_status each_piece(shm *self, const stream *s, piece first, piece_work *work,
                               fsdpc_error *error) {
    for (piece p = first; next_piece(s, &p);)
        FSDPC_TRY(work(self, s, &p, error));
    return flush(self, error);
}

static fsdpc_status run(shm *self, int64_t topic, const stream *s, fsdpc_error *error) {
    for (piece first = {0}, next; first.index < s->plan->count; first = next, first.end = 0) {
        for (next = first; next_piece(s, &next);)
            continue;
        double began = fsdpc_now();
        self->streams_to_slot = fsdpc_stores_choose(s->stores, next.offset);
        FSDPC_TRY(each_piece(self, s, first, s->publish, error));
        fsdpc_stores_learn(s->stores, self->streams_to_slot, next.offset, fsdpc_now() - began);
        FSDPC_TRY(fsdpc_rounds_meet(&self->rounds, topic, error));
        FSDPC_TRY(each_piece(self, s, first, s->collect, error));
    }
    return FSDPC_OK;
}

// A rank that fails inside a collective cannot get back in step with the others.
static fsdpc_status conclude(shm *self, fsdpc_status status) {
    self->table.waited += self->rounds.waited;
    self->rounds.waited = 0;
    if (status != FSDPC_OK)
        fsdpc_rounds_abandon(&self->rounds);
    return status;
}

// Comes before any use of the rounds on the caller's thread.
static fsdpc_status take_turn(shm *self, fsdpc_error *error) {
    if (self->ahead.worker.process) {
        double began = fsdpc_now();
        fsdpc_status status =
            fsdpc_worker_join(&self->ahead.worker, self->ahead.callers_host, error);
        self->device = self->ahead.callers_device;
        self->rounds.host = self->ahead.callers_host;
        self->rounds.waited = fsdpc_now() - began;
        FSDPC_TRY(fsdpc_at(error, conclude(self, status), "awaiting %s", self->ahead.label));
    }
    return fsdpc_rounds_check(&self->rounds, error);
}

static fsdpc_extent locate(const piece *p, int rank) {
    return fsdpc_locate(p->param, rank, p->outer, p->start, p->count);
}

// ---- Gather: a slot holds the rank's rows in the compute dtype

static int64_t gather_width(const stream *s, int index) {
    return fsdpc_dtype_size(s->plan->params[index].compute);
}

// From this rank's shard, in the compute dtype.
static fsdpc_copy cast_of(const shm *self, const stream *s, const piece *p) {
    const fsdpc_gather *job = s->job;
    const fsdpc_param *param = p->param;
    fsdpc_extent mine = locate(p, self->rank);
    return (fsdpc_copy){
        .from = fsdpc_element(job->shards + param->shard_offset, param->spec.master, mine.in_shard),
        .to_dtype = param->compute,
        .from_dtype = param->spec.master,
        .count = mine.count};
}

static fsdpc_status queue_into_place(shm *self, const stream *s, const piece *p, int owner,
                                     fsdpc_copy copy, fsdpc_error *error) {
    char *whole = ((const fsdpc_gather *)s->job)->gathered + p->param->gathered_offset;
    copy.to = fsdpc_element(whole, copy.to_dtype, locate(p, owner).in_full);
    copy.streaming = s->plan->gathered_bytes > FSDPC_CACHED_BYTES;
    return queue_copy(self, copy, error);
}

// One pass over the shard fills both the slot and this rank's own rows of the gathered copy.
static fsdpc_status publish_shard(shm *self, const stream *s, const piece *p, fsdpc_error *error) {
    if (fsdpc_param_is_replicated(p->param) && self->rank != 0)
        return FSDPC_OK;
    fsdpc_copy copy = cast_of(self, s, p);
    if (!((const fsdpc_gather *)s->job)->gathered) {
        copy.to = fsdpc_rounds_outbox(&self->rounds) + p->offset;
        copy.streaming = self->streams_to_slot;
        return queue_copy(self, copy, error);
    }
    copy.twin = fsdpc_rounds_outbox(&self->rounds) + p->offset;
    copy.twin_streaming = self->streams_to_slot;
    return queue_into_place(self, s, p, self->rank, copy, error);
}

static fsdpc_status collect_shards(shm *self, const stream *s, const piece *p, fsdpc_error *error) {
    int owners = fsdpc_param_is_replicated(p->param) ? 1 : self->world; // all use rank 0's copy
    for (int r = 0; r < owners && ((const fsdpc_gather *)s->job)->gathered; r++) {
        fsdpc_copy copy = {.from = fsdpc_rounds_inbox(&self->rounds, r) + p->offset,
                           .to_dtype = p->param->compute,
                           .from_dtype = p->param->compute,
                           .count = locate(p, r).count};
        if (r != self->rank)
            FSDPC_TRY(queue_into_place(self, s, p, r, copy, error));
    }
    return FSDPC_OK;
}

static fsdpc_status run_gather(shm *self, const fsdpc_gather *job, fsdpc_error *error) {
    stream s = {
        job->plan,     job,           self->rounds.slot_bytes, gather_width, &self->gather_stores,
        publish_shard, collect_shards};
    return run(self, GATHER, &s, error);
}

static fsdpc_status gather(fsdpc_transport *table, const fsdpc_gather *job, fsdpc_error *error) {
    shm *self = (shm *)table;
    FSDPC_TRY(take_turn(self, error));
    return conclude(self, run_gather(self, job, error));
}

// ---- The same, beside the caller's compute

static fsdpc_status gather_ahead(void *context, fsdpc_error *error) {
    shm *self = context;
    return run_gather(self, &self->ahead.job, error);
}

static fsdpc_status start_gather(fsdpc_transport *table, fsdpc_gather *job, fsdpc_error *error) {
    shm *self = (shm *)table;
    FSDPC_TRY(take_turn(self, error));
    job->flight = (void *)++self->ahead.started;
    if ((job->ahead ? job->plan->gathered_bytes : 0) >= self->ahead.least_bytes) {
        self->ahead.job = *job;
        snprintf(self->ahead.label, sizeof self->ahead.label, "%s", job->label);
        self->device = self->ahead.lone;
        self->rounds.host = &self->ahead.worker.host;
        if (fsdpc_worker_start(&self->ahead.worker, self->ahead.callers_host, gather_ahead, self))
            return FSDPC_OK;
        self->device = self->ahead.callers_device;
        self->rounds.host = self->ahead.callers_host;
    }
    return gather(table, job, error);
}

// An earlier gather had ended well when the next one started.
static fsdpc_status await(fsdpc_transport *table, void *flight, fsdpc_error *error) {
    shm *self = (shm *)table;
    return (uintptr_t)flight == self->ahead.started ? take_turn(self, error) : FSDPC_OK;
}

static fsdpc_status cancel(fsdpc_transport *table, void *flight, fsdpc_error *error) {
    return ((shm *)table)->ahead.worker.process ? await(table, flight, error) : FSDPC_OK;
}

static fsdpc_status finish_gather(fsdpc_transport *table, const fsdpc_gather *job,
                                  fsdpc_error *error) {
    return await(table, job->flight, error);
}

void fsdpc_shm_overlap(fsdpc_transport *table, const fsdpc_device *lone, int64_t least_bytes) {
    shm *self = (shm *)table;
    self->ahead.lone = lone;
    self->ahead.callers_device = self->device;
    self->ahead.callers_host = self->rounds.host;
    self->ahead.least_bytes = least_bytes;
    table->gathers_in_place = true;
    table->start_gather = start_gather;
    table->finish_gather = finish_gather;
    table->cancel = cancel;
}

// ---- Reduction: a slot holds one segment for each peer, with that peer's rows of the gradients.
// Replicas all want the same rows, and share one segment.

static int64_t reduction_width(const stream *s, int index) {
    return fsdpc_wire_width(s->job, index);
}

static int64_t segment_offset(const stream *s, const piece *p, int sender, int receiver) {
    return (s->plan->replicated ? 0 : receiver - (receiver > sender)) * s->capacity + p->offset;
}

static fsdpc_status publish_gradient(shm *self, const stream *s, const piece *p,
                                     fsdpc_error *error) {
    const fsdpc_gradient *mine = &((const fsdpc_reduction *)s->job)->gradients[p->index];
    for (int r = 0; mine->dtype && r < self->world; r++) {
        if (r == self->rank)
            continue;
        fsdpc_extent theirs = locate(p, r);
        fsdpc_copy copy = {fsdpc_rounds_outbox(&self->rounds) + segment_offset(s, p, self->rank, r),
                           fsdpc_element(mine->full, mine->dtype, theirs.in_full),
                           fsdpc_wire_dtype(s->job, self->rank, p->index),
                           mine->dtype,
                           .count = theirs.count,
                           .streaming = self->streams_to_slot};
        FSDPC_TRY(queue_copy(self, copy, error));
        if (s->plan->replicated)
            break;
    }
    return FSDPC_OK;
}

static fsdpc_status sum_gradients(shm *self, const stream *s, const piece *p, fsdpc_error *error) {
    const fsdpc_reduction *job = s->job;
    const fsdpc_gradient *mine = &job->gradients[p->index];
    fsdpc_extent rows = locate(p, self->rank);
    if (rows.count == 0)
        return FSDPC_OK;
    fsdpc_term *terms = &self->terms[self->sum_count * self->world];
    int count = 0;
    for (int r = 0; r < self->world; r++) {
        fsdpc_dtype wire = fsdpc_wire_dtype(s->job, r, p->index);
        if (wire && r == self->rank)
            terms[count++] =
                (fsdpc_term){fsdpc_element(mine->full, mine->dtype, rows.in_full), mine->dtype};
        else if (wire)
            terms[count++] = (fsdpc_term){
                fsdpc_rounds_inbox(&self->rounds, r) + segment_offset(s, p, r, self->rank), wire};
    }
    fsdpc_sum sum = fsdpc_result_sum(job, p->index, terms, count);
    sum.to = fsdpc_element(sum.to, sum.to_dtype, rows.in_shard);
    sum.count = rows.count;
    self->sums[self->sum_count++] = sum;
    return self->sum_count == BATCH ? flush(self, error) : FSDPC_OK;
}

static fsdpc_status reduce(fsdpc_transport *table, const fsdpc_reduction *job, fsdpc_error *error) {
    shm *self = (shm *)table;
    int peers = self->world > 1 && !job->plan->replicated ? self->world - 1 : 1;
    int64_t segment = self->rounds.slot_bytes / peers / FSDPC_ALIGNMENT * FSDPC_ALIGNMENT;
    stream s = {job->plan,        job,          segment, reduction_width, &self->reduction_stores,
                publish_gradient, sum_gradients};
    FSDPC_TRY(take_turn(self, error));
    return conclude(self, run(self, REDUCTION, &s, error));
}

// ---- Small collectives

static fsdpc_status share(shm *self, int64_t topic, const void *data, int64_t bytes,
                          fsdpc_error *error) {
    FSDPC_TRY(take_turn(self, error));
    memcpy(fsdpc_rounds_outbox(&self->rounds), data, (size_t)bytes);
    return conclude(self, fsdpc_rounds_meet(&self->rounds, topic, error));
}

static fsdpc_status exchange(fsdpc_transport *table, const void *mine, void *all, int64_t bytes,
                             fsdpc_error *error) {
    shm *self = (shm *)table;
    for (int64_t done = 0; done < bytes; done += self->rounds.slot_bytes) {
        int64_t part = fsdpc_min(bytes - done, self->rounds.slot_bytes);
        FSDPC_TRY(share(self, bytes, (const char *)mine + done, part, error));
        for (int r = 0; r < self->world; r++)
            memcpy((char *)all + r * bytes + done, fsdpc_rounds_inbox(&self->rounds, r),
                   (size_t)part);
    }
    return FSDPC_OK;
}

static fsdpc_status all_reduce(fsdpc_transport *table, void *data, fsdpc_dtype dtype, int64_t count,
                               fsdpc_error *error) {
    shm *self = (shm *)table;
    int64_t most = self->rounds.slot_bytes / fsdpc_dtype_size(dtype);
    for (int64_t done = 0; done < count; done += most) {
        fsdpc_sum sum = {
            fsdpc_element(data, dtype, done),      self->terms, self->world, dtype, dtype, false, 1,
            .count = fsdpc_min(count - done, most)};
        FSDPC_TRY(share(self, ALL_REDUCE, sum.to, sum.count * fsdpc_dtype_size(dtype), error));
        for (int r = 0; r < self->world; r++)
            self->terms[r] = (fsdpc_term){fsdpc_rounds_inbox(&self->rounds, r), dtype};
        FSDPC_TRY(conclude(self, self->device->sum(self->device, &sum, 1, error)));
    }
    return FSDPC_OK;
}

// ---- Opening and closing

static void close_shm(fsdpc_transport *table) {
    shm *self = (shm *)table;
    fsdpc_error ignored;
    fsdpc_worker_join(&self->ahead.worker, NULL, &ignored);
    fsdpc_rounds_leave(&self->rounds);
    free(table);
}

fsdpc_status fsdpc_shm_attach(const fsdpc_device *device, const fsdpc_host *host,
                              fsdpc_window window, int64_t slot_bytes, fsdpc_transport **opened,
                              fsdpc_error *error) {
    fsdpc_rounds rounds;
    fsdpc_rounds_join(&rounds, host, window, slot_bytes);
    shm *self = malloc(sizeof *self + (size_t)host->world * BATCH * sizeof *self->terms);
    if (!self) {
        fsdpc_rounds_abandon(&rounds);
        fsdpc_rounds_leave(&rounds);
        return fsdpc_no_memory(error);
    }
    fsdpc_transport table = {.name = "shm",
                             .reads_dtypes = true,
                             .exchange = exchange,
                             .finish_gather = gather,
                             .finish_reduction = reduce,
                             .all_reduce = all_reduce,
                             .close = close_shm};
    *self = (shm){table, device, rounds, .rank = host->rank, .world = host->world};
    *opened = &self->table;
    return FSDPC_OK;
}

fsdpc_status fsdpc_shm_open(const fsdpc_device *device, const fsdpc_host *host,
                            fsdpc_transport **opened, fsdpc_error *error) {
    if (host->world > device->max_terms)
        return fsdpc_fail(error, FSDPC_UNAVAILABLE, "shared memory serves at most %d ranks",
                          device->max_terms);
    fsdpc_window window;
    int64_t bytes = fsdpc_rounds_window_bytes(host->world, SLOT_BYTES);
    FSDPC_TRY(fsdpc_window_open(host, bytes, &window, error));
    return fsdpc_shm_attach(device, host, window, SLOT_BYTES, opened, error);
}
