// A unit's step, from top to bottom. unit_setup.c has what comes before.
#include "core/unit.h"

#include <stdio.h>
#include <stdlib.h>

#include "core/description.h"

static fsdpc_status agree(fsdpc_unit *unit, fsdpc_operation operation, fsdpc_error *error) {
    fsdpc_subject *subject = &unit->subject;
    if (!subject->description) {
        const char *own = unit->transport ? unit->transport->name : NULL;
        if (!(subject->description = fsdpc_describe(unit->plan, unit->divisor, own)))
            return fsdpc_no_memory(error);
        subject->signature = fsdpc_hash(subject->description);
    }
    return fsdpc_group_agree(unit->group, subject, operation, error);
}

static void drop(fsdpc_buffer **buffer) {
    fsdpc_buffer_release(*buffer);
    *buffer = NULL;
}

// ---- Counting

static double waited_so_far(const fsdpc_unit *unit) {
    const fsdpc_transport *own = fsdpc_unit_transport(unit), *nearby = unit->group->nearby;
    return unit->group->waited + (own ? own->waited : 0) +
           (nearby && nearby != own ? nearby->waited : 0);
}

// Like FSDPC_TRY, and the call's time goes on the unit's account.
#define TRY_TIMED(unit, call)                                                                      \
    do {                                                                                           \
        double began_ = fsdpc_now(), waited_ = waited_so_far(unit);                                \
        fsdpc_status timed_ = (call);                                                              \
        (unit)->counters.seconds += fsdpc_now() - began_;                                          \
        (unit)->counters.waited += waited_so_far(unit) - waited_;                                  \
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

// ---- Forward

bool fsdpc_unit_needs_gather(const fsdpc_unit *unit, fsdpc_operation purpose) {
    // A copy that merely waits for its backward is stale if the shards were written since.
    return !unit->gathered || (purpose != FSDPC_GATHER_FOR_BACKWARD && !unit->kept);
}

bool fsdpc_unit_is_gathering(const fsdpc_unit *unit) {
    return unit->gather.plan || (unit->neighbours && unit->neighbours->gather.plan);
}

fsdpc_unit *fsdpc_unit_gatherer(fsdpc_unit *unit, fsdpc_operation purpose) {
    fsdpc_unit *neighbours = unit->neighbours;
    return neighbours && neighbours->shards && purpose == FSDPC_GATHER_FOR_BACKWARD ? neighbours
                                                                                    : unit;
}

static fsdpc_status launch_gather(fsdpc_unit *unit, fsdpc_operation purpose, void *gathered,
                                  fsdpc_error *error) {
    if (!unit->shards)
        return fsdpc_fail(error, FSDPC_BAD_USAGE, "%s has no shards", unit->subject.name);
    FSDPC_TRY(agree(unit, purpose, error));
    fsdpc_transport *transport = fsdpc_unit_transport(unit);
    snprintf(unit->gather_label, sizeof unit->gather_label, "%s: %s", unit->subject.name,
             fsdpc_operation_name(purpose));
    fsdpc_gather job = {unit->plan, unit->shards->memory.data,
                        gathered,   unit->gather_label,
                        NULL,       unit->subject.asker || purpose == FSDPC_GATHER_FOR_USER};
    if (transport->start_gather) {
        fsdpc_status status = transport->start_gather(transport, &job, error);
        FSDPC_TRY(fsdpc_at(error, fsdpc_group_settle(unit->group, status), "%s", job.label));
    }
    unit->gather = job;
    count_gather(&unit->counters, unit->plan);
    return FSDPC_OK;
}

fsdpc_status fsdpc_unit_start_gather(fsdpc_unit *unit, fsdpc_operation purpose, void *gathered,
                                     fsdpc_error *error) {
    if (fsdpc_unit_is_gathering(unit) || unit->plan->count == 0)
        return FSDPC_OK;
    unit->gathered = false;
    fsdpc_unit *gatherer = fsdpc_unit_gatherer(unit, purpose);
    TRY_TIMED(gatherer, launch_gather(gatherer, purpose, gathered, error));
    return FSDPC_OK;
}

fsdpc_status fsdpc_unit_prefetch(fsdpc_unit *unit, fsdpc_operation purpose, void *gathered,
                                 const char *asker, fsdpc_error *error) {
    fsdpc_unit *gatherer = fsdpc_unit_gatherer(unit, purpose);
    const fsdpc_transport *transport = fsdpc_unit_transport(gatherer);
    if (transport && !transport->start_gather)
        return FSDPC_OK;
    gatherer->subject.asker = asker;
    fsdpc_status status = fsdpc_unit_start_gather(unit, purpose, gathered, error);
    gatherer->subject.asker = NULL;
    return status;
}

fsdpc_status fsdpc_unit_finish_gather(fsdpc_unit *unit, void *gathered, fsdpc_error *error) {
    if (unit->plan->count > 0) {
        fsdpc_unit *gatherer = unit->gather.plan || !unit->neighbours ? unit : unit->neighbours;
        fsdpc_transport *transport = fsdpc_unit_transport(gatherer);
        fsdpc_gather job = gatherer->gather;
        if (!job.plan || (job.gathered && job.gathered != gathered))
            return fsdpc_fail(error, FSDPC_BAD_USAGE, "%s has no open gather into this memory",
                              unit->subject.name);
        gatherer->gather.plan = NULL;
        job.gathered = gathered;
        TRY_TIMED(gatherer, fsdpc_at(error, transport->finish_gather(transport, &job, error), "%s",
                                     job.label));
    }
    if (unit->neighbours)
        drop(&unit->neighbours->shards);
    if (unit->settings.transient)
        drop(&unit->shards);
    unit->gathered = true;
    return FSDPC_OK;
}

void fsdpc_unit_keep(fsdpc_unit *unit) { unit->kept = unit->due = true; }

void fsdpc_unit_outdate(fsdpc_unit *unit) {
    unit->gathered = false;
    if (unit->neighbours)
        drop(&unit->neighbours->shards);
}

bool fsdpc_unit_end_forward(fsdpc_unit *unit, fsdpc_forward forward) {
    fsdpc_reshard reshard = unit->settings.reshard_after_forward;
    // The root's backward comes first, so releasing it would only gather it again at once.
    bool stays = reshard == FSDPC_RESHARD_NEVER ||
                 (reshard == FSDPC_RESHARD_UNLESS_ROOT && unit->settings.root);
    unit->pins += (forward & FSDPC_HIDDEN_GRAPH) != 0;
    unit->awaited |= stays && forward & FSDPC_MARKED_GRAPH;
    // A unit that backward need not gather may be reached on some ranks only, and all must reduce.
    unit->due |= forward != FSDPC_NO_GRAPH && (stays || forward != FSDPC_MARKED_GRAPH);
    unit->kept |= reshard == FSDPC_RESHARD_NEVER && unit->gathered;
    return !stays && !unit->pins && forward != FSDPC_RECOMPUTED;
}

fsdpc_status fsdpc_unit_release_until_backward(fsdpc_unit *unit, const void *gathered,
                                               fsdpc_error *error) {
    fsdpc_unit *neighbours = unit->neighbours;
    bool shares = neighbours && unit->gathered &&
                  unit->settings.reshard_after_forward == FSDPC_RESHARD_TO_NEIGHBOURS;
    FSDPC_TRY(fsdpc_unit_release(unit, error));
    if (!shares)
        return FSDPC_OK;
    FSDPC_TRY(fsdpc_unit_plan_helpers(unit, error));
    const fsdpc_plan *plan = neighbours->plan;
    const void *share =
        (const char *)gathered + fsdpc_locate(&plan->params[0], plan->rank, 0, 0, 0).in_full;
    return fsdpc_unit_adopt(neighbours, &share, error);
}

// ---- Backward

void fsdpc_unit_begin_backward(fsdpc_unit *unit) {
    unit->due = true;
    unit->awaited = false;
}

void fsdpc_unit_expect_gradients(fsdpc_unit *unit) { unit->due = true; }

bool fsdpc_unit_holds_unsynced(const fsdpc_unit *unit) {
    return (unit->gradients && unit->gradients->unsynced) ||
           (unit->replicas && fsdpc_unit_holds_unsynced(unit->replicas));
}

void fsdpc_unit_drop_unsynced(fsdpc_unit *unit, int index) {
    if (unit->gradients && index < unit->gradients->count)
        fsdpc_gradients_drop_one(unit->gradients, index);
    if (unit->replicas)
        fsdpc_unit_drop_unsynced(unit->replicas, index);
}

bool fsdpc_unit_owes_reduction(const fsdpc_unit *unit) {
    const fsdpc_gradients *later = unit->replicas ? unit->replicas->gradients : NULL;
    bool unsynced =
        unit->gradients->unsynced || (later && later->unsynced && unit->settings.all_reduce);
    return unit->due || (unsynced && unit->settings.sync);
}

// The factor is applied in the last stage. An earlier one divides only to keep fp16 in range, and
// by a power of two, which the last one can undo exactly.
static double stage_divisor(const fsdpc_unit *unit) {
    if (!unit->replicas)
        return unit->divisor / unit->predivided;
    for (int i = 0; i < unit->plan->count; i++)
        if (fsdpc_dtypes[unit->plan->params[i].reduce].part == FSDPC_F16)
            return fsdpc_headroom(unit->plan->world);
    return 1;
}

static fsdpc_status launch_reduction(fsdpc_unit *unit, fsdpc_error *error) {
    const fsdpc_plan *plan = unit->plan;
    fsdpc_gradients *gradients = unit->gradients;
    fsdpc_transport *transport = fsdpc_unit_transport(unit);
    FSDPC_TRY(fsdpc_gradients_share(gradients, plan, unit->group, transport->reads_dtypes,
                                    unit->counters.waited, error));
    fsdpc_reduction job = {.plan = plan,
                           .gradients = gradients->entries,
                           .dtypes = gradients->dtypes,
                           .divisor = stage_divisor(unit),
                           .label = unit->reduction_label,
                           .carried = unit->inherited,
                           .unfinished = unit->replicas || unit->settings.unfinished};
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
    unit->reduction = job;
    count_reduction(&unit->counters, &job,
                    transport->reads_dtypes && !(plan->replicated && transport->start_reduction));
    return FSDPC_OK;
}

// Reduces, or keeps, the gradients that have been taken.
static fsdpc_status send_or_keep(fsdpc_unit *unit, bool sync, fsdpc_error *error) {
    const char *name = unit->subject.name;
    fsdpc_gradients *gradients = unit->gradients;
    fsdpc_status status = FSDPC_OK;
    // This can fail, so it comes before the header, after which the peers expect the dtypes.
    if (!sync || gradients->unsynced)
        status =
            fsdpc_gradients_accumulate(gradients, unit->plan, unit->group->device, !sync, error);
    if (status != FSDPC_OK || !sync)
        return fsdpc_at(error, status, "%s", name);
    FSDPC_TRY(agree(unit, FSDPC_REDUCE, error));
    snprintf(unit->reduction_label, sizeof unit->reduction_label, "%s: %s%s", name,
             fsdpc_operation_name(FSDPC_REDUCE),
             unit->plan->replicated ? " over the replicas" : "");
    status = fsdpc_group_settle(unit->group, launch_reduction(unit, error));
    return fsdpc_at(error, status, "%s", unit->reduction_label);
}

static fsdpc_status start_stage(fsdpc_unit *unit, bool sync, fsdpc_error *error) {
    TRY_TIMED(unit, send_or_keep(unit, sync, error));
    return FSDPC_OK;
}

fsdpc_status fsdpc_unit_start_reduction(fsdpc_unit *unit, const fsdpc_term *arrived,
                                        fsdpc_error *error) {
    if (unit->reduction.plan || fsdpc_unit_last_stage(unit)->reduction.plan)
        return fsdpc_fail(error, FSDPC_BAD_USAGE, "%s is still open", unit->reduction_label);
    fsdpc_status status = fsdpc_gradients_take(unit->gradients, unit->plan, arrived, error);
    if (status != FSDPC_OK || !fsdpc_gradients_are_expected(unit->gradients))
        return fsdpc_at(error, status, "%s", unit->subject.name);
    return start_stage(unit, unit->settings.sync, error);
}

static fsdpc_status collect(fsdpc_unit *unit, const fsdpc_term *earlier, fsdpc_buffer **fresh,
                            fsdpc_error *error) {
    fsdpc_transport *transport = fsdpc_unit_transport(unit);
    fsdpc_reduction job = unit->reduction;
    *fresh = NULL;
    if (!job.plan)
        return fsdpc_fail(error, FSDPC_BAD_USAGE, "%s has no open reduction", unit->subject.name);
    const fsdpc_device *device = unit->group->device;
    fsdpc_status status = FSDPC_OK;
    earlier = job.unfinished ? NULL : earlier;
    if (job.results)
        *fresh = fsdpc_buffer_retain(job.results);
    else
        status = fsdpc_place_results(&job, device, earlier, fresh, error);
    if (status == FSDPC_OK) {
        unit->reduction.plan = NULL;
        status = transport->finish_reduction(transport, &job, error);
    }
    if (status == FSDPC_OK && job.results && earlier)
        status = fsdpc_join_results(&job, device, earlier, error);
    if (status == FSDPC_OK)
        fsdpc_gradients_drop_unsynced(unit->gradients);
    return fsdpc_at(error, status, "%s", job.label);
}

static fsdpc_status finish_stage(fsdpc_unit *unit, const fsdpc_term *earlier, fsdpc_buffer **fresh,
                                 fsdpc_error *error) {
    TRY_TIMED(unit, collect(unit, earlier, fresh, error));
    return FSDPC_OK;
}

fsdpc_status fsdpc_unit_pass_to_replicas(fsdpc_unit *unit, fsdpc_error *error) {
    fsdpc_unit *replicas = unit->replicas;
    if (!replicas || !unit->reduction.plan)
        return FSDPC_OK;
    FSDPC_TRY(fsdpc_unit_plan_helpers(unit, error));
    FSDPC_TRY(fsdpc_unit_set_divisor(replicas, unit->divisor, error));
    replicas->predivided = unit->reduction.divisor;
    replicas->settings.unfinished = unit->settings.unfinished;
    fsdpc_status status = finish_stage(unit, NULL, &unit->carried, error);
    if (status == FSDPC_OK) {
        fsdpc_gradients_inherit(replicas->gradients, unit->gradients, unit->plan);
        replicas->inherited = fsdpc_unit_transport(unit)->delivers_early ? unit->carried : NULL;
        status = start_stage(replicas, unit->settings.all_reduce, error);
        replicas->inherited = NULL;
    }
    if (!replicas->reduction.plan || fsdpc_unit_transport(replicas)->start_reduction)
        drop(&unit->carried);
    return status;
}

fsdpc_status fsdpc_unit_finish_reduction(fsdpc_unit *unit, const fsdpc_term *earlier,
                                         fsdpc_buffer **fresh, fsdpc_error *error) {
    fsdpc_unit *last = fsdpc_unit_last_stage(unit);
    fsdpc_status status = finish_stage(last, earlier, fresh, error);
    if (!last->reduction.plan)
        drop(&unit->carried);
    return status;
}

bool fsdpc_unit_end_backward(fsdpc_unit *unit, bool create_graph, bool spent) {
    // The graph that such a backward builds reads the parameters, and enters the unit unannounced.
    if (create_graph) {
        unit->pins += unit->gathered && !unit->pins;
        return false;
    }
    unit->due = false;
    unit->pins -= spent && unit->pins;
    unit->kept |= !unit->settings.reshard_after_backward && unit->gathered;
    return unit->settings.reshard_after_backward && !unit->pins && !unit->awaited;
}

// ---- Letting go

// Ends an open job without its result. `plan` is the job's, by which it counts as open.
static fsdpc_status cancel(fsdpc_unit *unit, const fsdpc_plan **plan, void *flight,
                           const char *label, fsdpc_error *error) {
    bool open = *plan != NULL;
    *plan = NULL;
    if (!open || !flight)
        return FSDPC_OK;
    fsdpc_transport *transport = fsdpc_unit_transport(unit);
    return fsdpc_at(error, transport->cancel(transport, flight, error), "%s", label);
}

fsdpc_status fsdpc_unit_release(fsdpc_unit *unit, fsdpc_error *error) {
    unit->gathered = unit->kept = unit->awaited = false;
    unit->pins = 0;
    // An open gather may be reading the shards, so it ends first.
    fsdpc_unit *neighbours = unit->neighbours;
    fsdpc_status status =
        neighbours && !unit->gather.plan
            ? fsdpc_unit_release(neighbours, error)
            : cancel(unit, &unit->gather.plan, unit->gather.flight, unit->gather_label, error);
    if (unit->settings.transient)
        drop(&unit->shards);
    if (neighbours)
        drop(&neighbours->shards);
    return status;
}

fsdpc_status fsdpc_unit_reset(fsdpc_unit *unit, bool also_unsynced, fsdpc_error *error) {
    unit->due = false;
    drop(&unit->carried);
    if (also_unsynced && unit->gradients)
        fsdpc_gradients_drop_unsynced(unit->gradients);
    if (unit->replicas)
        FSDPC_TRY(fsdpc_unit_reset(unit->replicas, also_unsynced, error));
    return cancel(unit, &unit->reduction.plan, unit->reduction.flight, unit->reduction_label,
                  error);
}
