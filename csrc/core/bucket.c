// A bucket's gathers and reductions. bucket_setup.c has what comes before.
#include "core/bucket.h"

#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/description.h"

static fsdpc_status describe(fsdpc_bucket *bucket, fsdpc_error *error) {
    fsdpc_subject *subject = &bucket->subject;
    if (!subject->description) {
        const char *own = bucket->transport ? bucket->transport->name : NULL;
        char *text = fsdpc_describe(bucket->plan, bucket->divisor, own);
        if (!(subject->description = text))
            return fsdpc_no_memory(error);
        subject->signature = fsdpc_hash(text);
        // Ranks may set a factor for their last microbatch while others are at an earlier one.
        char *factor = strrchr(text, '\t');
        *factor = '\0';
        subject->gather_signature = fsdpc_hash(text);
        *factor = '\t';
        subject->is_tiny = true;
        for (int i = 0; i < bucket->plan->count; i++)
            subject->is_tiny &=
                !fsdpc_shard_numel(&bucket->plan->params[i], bucket->plan->world - 1);
    }
    return FSDPC_OK;
}

static fsdpc_status agree(fsdpc_bucket *bucket, fsdpc_operation operation, fsdpc_error *error) {
    FSDPC_TRY(describe(bucket, error));
    return fsdpc_agree(bucket->comm, &bucket->subject, operation, error);
}

static void drop(fsdpc_buffer **buffer) {
    fsdpc_buffer_release(*buffer);
    *buffer = NULL;
}

// ---- Counting

static double waited_so_far(const fsdpc_bucket *bucket) {
    const fsdpc_transport *own = fsdpc_bucket_transport(bucket), *nearby = bucket->comm->nearby;
    return bucket->comm->waited + (own ? own->waited : 0) +
           (nearby && nearby != own ? nearby->waited : 0);
}

// Like FSDPC_TRY, and the call's time goes on the bucket's account.
#define TRY_TIMED(bucket, call)                                                                    \
    do {                                                                                           \
        double began_ = fsdpc_now(), waited_ = waited_so_far(bucket);                              \
        fsdpc_status timed_ = (call);                                                              \
        (bucket)->counters.seconds += fsdpc_now() - began_;                                        \
        (bucket)->counters.waited += waited_so_far(bucket) - waited_;                              \
        FSDPC_TRY(timed_);                                                                         \
    } while (0)

static int64_t others_numel(const fsdpc_plan *plan, int index) {
    const fsdpc_param *param = &plan->params[index];
    if (plan->world > 1 && fsdpc_param_is_replicated(param))
        return fsdpc_param_numel(param);
    return fsdpc_param_numel(param) - fsdpc_shard_numel(param, plan->rank);
}

static void count_gather(fsdpc_counters *counters, const fsdpc_plan *plan) {
    counters->gathers++;
    for (int i = 0; i < plan->count; i++)
        counters->gathered_bytes +=
            others_numel(plan, i) * fsdpc_dtype_size(plan->params[i].compute);
}

static void count_reduction(fsdpc_counters *counters, const fsdpc_reduction *job, bool as_arrived) {
    const fsdpc_plan *plan = job->plan;
    counters->reductions++;
    for (int i = 0; i < plan->count; i++) {
        fsdpc_dtype wire =
            as_arrived ? fsdpc_wire_dtype(job, plan->rank, i) : plan->params[i].reduce;
        if (job->gradients[i].expected)
            counters->reduced_bytes += others_numel(plan, i) * fsdpc_dtype_size(wire);
    }
}

// ---- Taking turns

fsdpc_status fsdpc_bucket_vote(fsdpc_bucket *bucket, fsdpc_turn *turn, fsdpc_error *error) {
    if (turn->server)
        FSDPC_TRY(describe(
            (fsdpc_bucket *)(void *)((char *)turn->server - offsetof(fsdpc_bucket, subject)),
            error));
    if (turn->operation != FSDPC_FENCE)
        FSDPC_TRY(describe(bucket, error));
    turn->subject = &bucket->subject;
    TRY_TIMED(bucket, fsdpc_vote(bucket->comm, turn, error));
    return FSDPC_OK;
}

// ---- Gathering

static bool starts_gathers(const fsdpc_bucket *bucket) {
    return bucket && fsdpc_bucket_transport(bucket) && fsdpc_bucket_transport(bucket)->start_gather;
}

bool fsdpc_bucket_overlaps(const fsdpc_bucket *bucket) {
    return starts_gathers(bucket) || starts_gathers(bucket->neighbours);
}

bool fsdpc_bucket_is_gathering(const fsdpc_bucket *bucket) {
    return bucket->gather.plan || (bucket->neighbours && bucket->neighbours->gather.plan);
}

fsdpc_bucket *fsdpc_bucket_gatherer(fsdpc_bucket *bucket, fsdpc_operation purpose) {
    fsdpc_bucket *neighbours = bucket->neighbours;
    bool have_shares =
        neighbours && neighbours->shards && bucket->shared_at == bucket->comm->upsets;
    return have_shares && purpose == FSDPC_GATHER_FOR_BACKWARD ? neighbours : bucket;
}

bool fsdpc_bucket_gathers_in_place(fsdpc_bucket *bucket, fsdpc_operation purpose) {
    const fsdpc_bucket *gatherer = fsdpc_bucket_gatherer(bucket, purpose);
    const fsdpc_transport *transport = fsdpc_bucket_transport(gatherer);
    return transport && fsdpc_gathers_in_place(transport, gatherer->plan);
}

// Fills in the job, whose label has room for its text.
static fsdpc_status launch_gather(fsdpc_bucket *bucket, fsdpc_operation purpose, fsdpc_gather *job,
                                  char label[static FSDPC_LABEL], fsdpc_error *error) {
    if (!bucket->shards)
        return fsdpc_fail(error, FSDPC_BAD_USAGE, "%s has no shards", bucket->subject.name);
    FSDPC_TRY(agree(bucket, purpose, error));
    fsdpc_transport *transport = fsdpc_bucket_transport(bucket);
    snprintf(label, FSDPC_LABEL, "%s: %s", bucket->subject.name, fsdpc_operation_name(purpose));
    job->plan = bucket->plan;
    job->shards = bucket->shards->memory.data;
    job->label = label;
    if (transport->start_gather) {
        fsdpc_status status = transport->start_gather(transport, job, error);
        FSDPC_TRY(fsdpc_at(error, fsdpc_settle(bucket->comm, status), "%s", label));
    }
    count_gather(&bucket->counters, bucket->plan);
    return FSDPC_OK;
}

static fsdpc_status start_gather(fsdpc_bucket *bucket, fsdpc_operation purpose, void *gathered,
                                 bool ahead, fsdpc_error *error) {
    if (fsdpc_bucket_is_gathering(bucket) || bucket->plan->count == 0)
        return FSDPC_OK;
    bucket->gathered = false;
    fsdpc_bucket *gatherer = fsdpc_bucket_gatherer(bucket, purpose);
    fsdpc_gather job = {.gathered = gathered, .ahead = ahead || purpose == FSDPC_GATHER_FOR_USER};
    TRY_TIMED(gatherer, launch_gather(gatherer, purpose, &job, gatherer->gather_label, error));
    gatherer->gather = job;
    return FSDPC_OK;
}

fsdpc_status fsdpc_bucket_start_gather(fsdpc_bucket *bucket, fsdpc_operation purpose,
                                       void *gathered, fsdpc_error *error) {
    return start_gather(bucket, purpose, gathered, false, error);
}

fsdpc_status fsdpc_bucket_prefetch(fsdpc_bucket *bucket, fsdpc_operation purpose, void *gathered,
                                   bool ahead, fsdpc_error *error) {
    const fsdpc_transport *transport =
        fsdpc_bucket_transport(fsdpc_bucket_gatherer(bucket, purpose));
    return transport && !transport->start_gather
               ? FSDPC_OK
               : start_gather(bucket, purpose, gathered, ahead, error);
}

static fsdpc_status gather_for_others(fsdpc_bucket *bucket, fsdpc_operation purpose,
                                      fsdpc_error *error) {
    fsdpc_transport *transport = fsdpc_bucket_transport(bucket);
    fsdpc_buffer *scratch = NULL;
    if (fsdpc_gathers_in_place(transport, bucket->plan))
        FSDPC_TRY(fsdpc_buffer_create(bucket->comm->device, bucket->plan->gathered_bytes, &scratch,
                                      error));
    char label[FSDPC_LABEL];
    fsdpc_gather job = {.gathered = scratch ? scratch->memory.data : NULL};
    fsdpc_status status = launch_gather(bucket, purpose, &job, label, error);
    if (status == FSDPC_OK)
        status =
            fsdpc_at(error,
                     transport->start_gather ? transport->cancel(transport, job.flight, error)
                                             : transport->finish_gather(transport, &job, error),
                     "%s", label);
    fsdpc_buffer_release(scratch);
    return status;
}

fsdpc_status fsdpc_bucket_serve_gather(fsdpc_bucket *bucket, fsdpc_operation purpose,
                                       fsdpc_error *error) {
    TRY_TIMED(bucket, gather_for_others(bucket, purpose, error));
    if (bucket->settings.transient && !bucket->gather.plan)
        drop(&bucket->shards);
    return FSDPC_OK;
}

fsdpc_status fsdpc_bucket_finish_gather(fsdpc_bucket *bucket, void *gathered, fsdpc_error *error) {
    if (bucket->plan->count > 0) {
        fsdpc_bucket *gatherer =
            bucket->gather.plan || !bucket->neighbours ? bucket : bucket->neighbours;
        fsdpc_transport *transport = fsdpc_bucket_transport(gatherer);
        fsdpc_gather job = gatherer->gather;
        if (!job.plan || (job.gathered && job.gathered != gathered))
            return fsdpc_fail(error, FSDPC_BAD_USAGE, "%s has no open gather into this memory",
                              bucket->subject.name);
        gatherer->gather.plan = NULL;
        job.gathered = gathered;
        TRY_TIMED(gatherer, fsdpc_at(error, transport->finish_gather(transport, &job, error), "%s",
                                     job.label));
    }
    if (bucket->neighbours)
        drop(&bucket->neighbours->shards);
    if (bucket->settings.transient)
        drop(&bucket->shards);
    bucket->gathered = true;
    return FSDPC_OK;
}

void fsdpc_bucket_outdate(fsdpc_bucket *bucket) {
    bucket->gathered = false;
    if (bucket->neighbours)
        drop(&bucket->neighbours->shards);
}

fsdpc_status fsdpc_bucket_release_to_neighbours(fsdpc_bucket *bucket, const void *gathered,
                                                fsdpc_error *error) {
    fsdpc_bucket *neighbours = bucket->neighbours;
    bool shares = neighbours && bucket->gathered && !bucket->comm->unease;
    bucket->shared_at = bucket->comm->upsets;
    FSDPC_TRY(fsdpc_bucket_release(bucket, error));
    if (!shares)
        return FSDPC_OK;
    FSDPC_TRY(fsdpc_bucket_plan_helpers(bucket, error));
    const fsdpc_plan *plan = neighbours->plan;
    const void *share =
        (const char *)gathered + fsdpc_locate(&plan->params[0], plan->rank, 0, 0, 0).in_full;
    return fsdpc_bucket_adopt(neighbours, &share, error);
}

// ---- Reducing

static const fsdpc_reduction *open_stage(const fsdpc_bucket *bucket) {
    return bucket->reduction.plan || !bucket->replicas ? &bucket->reduction
                                                       : &bucket->replicas->reduction;
}

bool fsdpc_bucket_is_reducing(const fsdpc_bucket *bucket) { return open_stage(bucket)->plan; }

bool fsdpc_bucket_is_in_flight(const fsdpc_bucket *bucket) {
    return open_stage(bucket)->plan && open_stage(bucket)->flight;
}

bool fsdpc_bucket_holds_unsynced(const fsdpc_bucket *bucket) {
    return (bucket->gradients && bucket->gradients->unsynced) ||
           (bucket->replicas && fsdpc_bucket_holds_unsynced(bucket->replicas));
}

void fsdpc_bucket_drop_unsynced(fsdpc_bucket *bucket, int index) {
    if (bucket->gradients && index < bucket->gradients->count)
        fsdpc_gradients_drop_one(bucket->gradients, index);
    if (bucket->replicas)
        fsdpc_bucket_drop_unsynced(bucket->replicas, index);
}

bool fsdpc_bucket_would_sync(const fsdpc_bucket *bucket) {
    const fsdpc_gradients *later = bucket->replicas ? bucket->replicas->gradients : NULL;
    bool unsynced =
        bucket->gradients->unsynced || (later && later->unsynced && bucket->settings.all_reduce);
    return unsynced && bucket->settings.sync;
}

bool fsdpc_bucket_would_launch(const fsdpc_bucket *bucket) {
    for (int i = 0; bucket->settings.sync && i < bucket->plan->count; i++)
        if (bucket->plan->params[i].spec.trainable || bucket->gradients->tallies[i].owed)
            return true;
    return false;
}

// The factor is applied in the last stage. An earlier one divides only to keep fp16 in range, and
// by a power of two, which the last one can undo exactly.
static double stage_divisor(const fsdpc_bucket *bucket) {
    if (!bucket->replicas)
        return bucket->divisor / bucket->predivided;
    for (int i = 0; i < bucket->plan->count; i++)
        if (fsdpc_dtypes[bucket->plan->params[i].reduce].part == FSDPC_F16)
            return fsdpc_headroom(bucket->plan->world);
    return 1;
}

static fsdpc_status launch_reduction(fsdpc_bucket *bucket, fsdpc_error *error) {
    const fsdpc_plan *plan = bucket->plan;
    fsdpc_gradients *gradients = bucket->gradients;
    fsdpc_transport *transport = fsdpc_bucket_transport(bucket);
    fsdpc_need need = transport->reads_dtypes    ? FSDPC_EVERY_RANK
                      : bucket->settings.listens ? FSDPC_THIS_RANK
                                                 : FSDPC_NOT_THIS_RANK;
    FSDPC_TRY(
        fsdpc_gradients_share(gradients, plan, bucket->comm, need, bucket->counters.waited, error));
    fsdpc_reduction job = {.plan = plan,
                           .gradients = gradients->entries,
                           .dtypes = gradients->dtypes,
                           .divisor = stage_divisor(bucket),
                           .label = bucket->reduction_label,
                           .carried = bucket->inherited,
                           .unfinished = bucket->replicas || bucket->settings.unfinished};
    // Every rank knows if none has a gradient. A later stage may still bring some.
    bool any = job.unfinished;
    for (int i = 0; i < plan->count; i++)
        any |= gradients->entries[i].reduced;
    if (!any) {
        fsdpc_gradients_drop_unsynced(gradients);
        return FSDPC_OK;
    }
    if (transport->start_reduction) {
        FSDPC_TRY(transport->start_reduction(transport, &job, error));
        fsdpc_gradients_drop_unsynced(gradients);
    }
    bucket->reduction = job;
    count_reduction(&bucket->counters, &job,
                    transport->reads_dtypes && !(plan->replicated && transport->start_reduction));
    return FSDPC_OK;
}

// Reduces, or keeps, the gradients that have been taken.
static fsdpc_status send_or_keep(fsdpc_bucket *bucket, bool sync, fsdpc_error *error) {
    const char *name = bucket->subject.name;
    fsdpc_gradients *gradients = bucket->gradients;
    fsdpc_status status = FSDPC_OK;
    // This can fail, so it comes before a vote of its own, after which the peers expect the dtypes.
    if (!sync || gradients->unsynced)
        status =
            fsdpc_gradients_accumulate(gradients, bucket->plan, bucket->comm->device, !sync, error);
    if (status != FSDPC_OK || !sync)
        return fsdpc_at(error, status, "%s", name);
    FSDPC_TRY(agree(bucket, FSDPC_REDUCE, error));
    snprintf(bucket->reduction_label, sizeof bucket->reduction_label, "%s: %s%s", name,
             fsdpc_operation_name(FSDPC_REDUCE),
             bucket->plan->replicated ? " over the replicas" : "");
    status = fsdpc_settle(bucket->comm, launch_reduction(bucket, error));
    return fsdpc_at(error, status, "%s", bucket->reduction_label);
}

static fsdpc_status start_stage(fsdpc_bucket *bucket, bool sync, fsdpc_error *error) {
    TRY_TIMED(bucket, send_or_keep(bucket, sync, error));
    return FSDPC_OK;
}

fsdpc_status fsdpc_bucket_start_reduction(fsdpc_bucket *bucket, const fsdpc_term *arrived,
                                          fsdpc_error *error) {
    if (fsdpc_bucket_is_reducing(bucket))
        return fsdpc_fail(error, FSDPC_BAD_USAGE, "%s is still open", bucket->reduction_label);
    fsdpc_status status = fsdpc_gradients_take(bucket->gradients, bucket->plan, arrived, error);
    if (status != FSDPC_OK || !fsdpc_gradients_are_expected(bucket->gradients))
        return fsdpc_at(error, status, "%s", bucket->subject.name);
    // All ranks that share the rows must treat the results alike, whichever of them has asked.
    bool granted = bucket->subject.granted[0];
    bucket->passes_on =
        granted ? bucket->subject.phase == FSDPC_IN_SYNC : bucket->settings.all_reduce;
    return start_stage(bucket, granted || bucket->settings.sync, error);
}

static fsdpc_status collect(fsdpc_bucket *bucket, const fsdpc_term *earlier, fsdpc_buffer **fresh,
                            fsdpc_error *error) {
    fsdpc_transport *transport = fsdpc_bucket_transport(bucket);
    fsdpc_reduction job = bucket->reduction;
    *fresh = NULL;
    if (!job.plan)
        return fsdpc_fail(error, FSDPC_BAD_USAGE, "%s has no open reduction", bucket->subject.name);
    const fsdpc_device *device = bucket->comm->device;
    fsdpc_status status = FSDPC_OK;
    earlier = job.unfinished ? NULL : earlier;
    if (job.results)
        *fresh = fsdpc_buffer_retain(job.results);
    else
        status = fsdpc_place_results(&job, device, earlier, fresh, error);
    if (status == FSDPC_OK) {
        bucket->reduction.plan = NULL;
        status = transport->finish_reduction(transport, &job, error);
    }
    if (status == FSDPC_OK && job.results && earlier)
        status = fsdpc_join_results(&job, device, earlier, error);
    if (status == FSDPC_OK)
        fsdpc_gradients_drop_unsynced(bucket->gradients);
    return fsdpc_at(error, status, "%s", job.label);
}

static fsdpc_status finish_stage(fsdpc_bucket *bucket, const fsdpc_term *earlier,
                                 fsdpc_buffer **fresh, fsdpc_error *error) {
    TRY_TIMED(bucket, collect(bucket, earlier, fresh, error));
    return FSDPC_OK;
}

fsdpc_status fsdpc_bucket_brief_replicas(fsdpc_bucket *bucket, fsdpc_error *error) {
    fsdpc_bucket *replicas = bucket->replicas;
    FSDPC_TRY(fsdpc_bucket_plan_helpers(bucket, error));
    // The ranks that share the rows have a comm of replicas each. If one followed a schedule while
    // another voted, they could launch in different orders, and wait for each other in a circle.
    if (bucket->comm->any_has_lost)
        atomic_store(&replicas->comm->has_lost, true);
    bucket->comm->any_has_lost = false;
    replicas->predivided = stage_divisor(bucket);
    replicas->settings.unfinished = bucket->settings.unfinished;
    replicas->settings.listens = bucket->settings.listens;
    replicas->subject.place = bucket->subject.place;
    replicas->subject.part = bucket->subject.part;
    replicas->subject.steps = bucket->subject.steps;
    replicas->subject.undone = bucket->subject.undone;
    return fsdpc_bucket_set_divisor(replicas, bucket->divisor, error);
}

fsdpc_status fsdpc_bucket_serve_replicas(fsdpc_bucket *bucket, fsdpc_error *error) {
    fsdpc_gradients_inherit(bucket->replicas->gradients, NULL, bucket->plan);
    return start_stage(bucket->replicas, true, error);
}

fsdpc_status fsdpc_bucket_pass_to_replicas(fsdpc_bucket *bucket, fsdpc_error *error) {
    fsdpc_bucket *replicas = bucket->replicas;
    if (!replicas || !bucket->reduction.plan)
        return FSDPC_OK;
    FSDPC_TRY(fsdpc_bucket_brief_replicas(bucket, error));
    fsdpc_status status = finish_stage(bucket, NULL, &bucket->carried, error);
    if (status == FSDPC_OK) {
        fsdpc_gradients_inherit(replicas->gradients, bucket->gradients, bucket->plan);
        replicas->inherited =
            fsdpc_bucket_transport(bucket)->delivers_early ? bucket->carried : NULL;
        status = start_stage(replicas, bucket->passes_on, error);
        replicas->inherited = NULL;
    }
    if (!replicas->reduction.plan || fsdpc_bucket_transport(replicas)->start_reduction)
        drop(&bucket->carried);
    return status;
}

fsdpc_status fsdpc_bucket_finish_reduction(fsdpc_bucket *bucket, const fsdpc_term *earlier,
                                           fsdpc_buffer **fresh, fsdpc_error *error) {
    fsdpc_bucket *last = fsdpc_bucket_last_stage(bucket);
    fsdpc_status status = finish_stage(last, earlier, fresh, error);
    if (!last->reduction.plan)
        drop(&bucket->carried);
    return status;
}

// ---- Letting go

// Ends an open job without its result. `plan` is the job's, by which it counts as open.
static fsdpc_status cancel(fsdpc_bucket *bucket, const fsdpc_plan **plan, void *flight,
                           const char *label, fsdpc_error *error) {
    bool open = *plan != NULL;
    *plan = NULL;
    if (!open || !flight)
        return FSDPC_OK;
    fsdpc_transport *transport = fsdpc_bucket_transport(bucket);
    return fsdpc_at(error, transport->cancel(transport, flight, error), "%s", label);
}

fsdpc_status fsdpc_bucket_release(fsdpc_bucket *bucket, fsdpc_error *error) {
    bucket->gathered = false;
    bucket->holds = (fsdpc_holds){0};
    // An open gather may be reading the shards, so it ends first.
    fsdpc_bucket *neighbours = bucket->neighbours;
    fsdpc_status status = neighbours && !bucket->gather.plan
                              ? fsdpc_bucket_release(neighbours, error)
                              : cancel(bucket, &bucket->gather.plan, bucket->gather.flight,
                                       bucket->gather_label, error);
    if (bucket->settings.transient)
        drop(&bucket->shards);
    if (neighbours)
        drop(&neighbours->shards);
    return status;
}

fsdpc_status fsdpc_bucket_reset(fsdpc_bucket *bucket, bool also_unsynced, fsdpc_error *error) {
    drop(&bucket->carried);
    if (also_unsynced && bucket->gradients)
        fsdpc_gradients_drop_unsynced(bucket->gradients);
    if (bucket->replicas)
        FSDPC_TRY(fsdpc_bucket_reset(bucket->replicas, also_unsynced, error));
    return cancel(bucket, &bucket->reduction.plan, bucket->reduction.flight,
                  bucket->reduction_label, error);
}
