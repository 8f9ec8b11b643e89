// Setting a bucket up: its name, plan and shards. bucket.c has its gathers and reductions.
#include "core/bucket.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

void fsdpc_bucket_init(fsdpc_bucket *bucket, fsdpc_comm *comm, fsdpc_policy policy) {
    *bucket = (fsdpc_bucket){
        .comm = comm,
        .policy = policy,
        .settings = {.sync = true, .all_reduce = true, .root = true},
        .divisor = comm->host.world,
        .predivided = 1,
    };
}

static void drop_description(fsdpc_bucket *bucket) {
    free((char *)bucket->subject.description);
    bucket->subject.description = NULL;
}

static void destroy_helper(fsdpc_bucket *helper) {
    if (helper)
        fsdpc_bucket_clear(helper);
    free(helper);
}

void fsdpc_bucket_clear(fsdpc_bucket *bucket) {
    fsdpc_error ignored;
    fsdpc_bucket_release(bucket, &ignored);
    fsdpc_bucket_reset(bucket, false, &ignored);
    if (bucket->subject.signature && !bucket->plan->replicated)
        atomic_store(&bucket->comm->has_lost, true);
    destroy_helper(bucket->replicas);
    destroy_helper(bucket->neighbours);
    if (bucket->transport)
        bucket->transport->close(bucket->transport);
    drop_description(bucket);
    free((char *)bucket->subject.name);
    fsdpc_gradients_destroy(bucket->gradients);
    fsdpc_plan_destroy(bucket->plan);
    fsdpc_buffer_release(bucket->shards);
    *bucket = (fsdpc_bucket){0};
}

static fsdpc_status add_helper(fsdpc_bucket **helper, fsdpc_comm *comm, fsdpc_policy policy,
                               fsdpc_error *error) {
    if (!comm)
        return FSDPC_OK;
    if (!(*helper = malloc(sizeof **helper)))
        return fsdpc_no_memory(error);
    fsdpc_bucket_init(*helper, comm, policy);
    return FSDPC_OK;
}

fsdpc_status fsdpc_bucket_extend(fsdpc_bucket *bucket, fsdpc_comm *replicas, fsdpc_comm *neighbours,
                                 fsdpc_error *error) {
    if (neighbours && bucket->comm->host.world % neighbours->host.world != 0)
        return fsdpc_fail(error, FSDPC_BAD_ARGUMENT, "the neighbours must divide the shard group");
    bucket->divisor *= replicas ? replicas->host.world : 1;
    FSDPC_TRY(add_helper(&bucket->replicas, replicas, bucket->policy, error));
    return add_helper(&bucket->neighbours, neighbours, (fsdpc_policy){0}, error);
}

fsdpc_status fsdpc_bucket_set_name(fsdpc_bucket *bucket, const char *name, uint32_t model,
                                   fsdpc_error *error) {
    if (bucket->replicas)
        FSDPC_TRY(fsdpc_bucket_set_name(bucket->replicas, name, model, error));
    if (bucket->neighbours)
        FSDPC_TRY(fsdpc_bucket_set_name(bucket->neighbours, name, model, error));
    char *copy = strdup(name);
    if (!copy)
        return fsdpc_no_memory(error);
    free((char *)bucket->subject.name);
    bucket->subject.name = copy;
    bucket->subject.model = model;
    return FSDPC_OK;
}

fsdpc_status fsdpc_bucket_set_divisor(fsdpc_bucket *bucket, double divisor, fsdpc_error *error) {
    if (!(divisor > 0 && isfinite(divisor)))
        return fsdpc_fail(error, FSDPC_BAD_ARGUMENT,
                          "the gradient divide factor must be positive and finite, not %g",
                          divisor);
    if (divisor != bucket->divisor)
        drop_description(bucket);
    bucket->divisor = divisor;
    return FSDPC_OK;
}

static fsdpc_status check_no_reduction(fsdpc_bucket *bucket, fsdpc_error *error) {
    if (bucket->reduction.plan || fsdpc_bucket_last_stage(bucket)->reduction.plan)
        return fsdpc_fail(error, FSDPC_BAD_USAGE, "%s is still open", bucket->reduction_label);
    return FSDPC_OK;
}

fsdpc_status fsdpc_bucket_set_transport(fsdpc_bucket *bucket, fsdpc_transport *transport,
                                        fsdpc_error *error) {
    fsdpc_status status = check_no_reduction(bucket, error);
    if (status == FSDPC_OK && bucket->gather.plan)
        status = fsdpc_bucket_release(bucket, error);
    fsdpc_transport *unused = status == FSDPC_OK ? bucket->transport : transport;
    if (unused)
        unused->close(unused);
    if (status == FSDPC_OK)
        bucket->transport = transport;
    drop_description(bucket);
    return status;
}

static bool same_shard(const fsdpc_param *a, const fsdpc_param *b) {
    return a->outer == b->outer && a->rows == b->rows && a->inner == b->inner &&
           a->spec.ndim == b->spec.ndim && a->spec.master == b->spec.master;
}

// Whether the flat buffer, and the unsynced sums, mean the same under the new plan.
static bool keeps_shards(const fsdpc_plan *old, const fsdpc_plan *plan) {
    bool same = old && old->count == plan->count;
    for (int i = 0; same && i < plan->count; i++)
        same = same_shard(&old->params[i], &plan->params[i]);
    return same;
}

static bool keeps_unsynced(const fsdpc_plan *old, const fsdpc_plan *plan) {
    bool same = keeps_shards(old, plan);
    for (int i = 0; same && i < plan->count; i++)
        same = old->params[i].reduce == plan->params[i].reduce;
    return same;
}

static fsdpc_status renew_gradients(fsdpc_bucket *bucket, const fsdpc_plan *plan,
                                    fsdpc_error *error) {
    const fsdpc_gradients *later = fsdpc_bucket_last_stage(bucket)->gradients;
    if ((bucket->gradients && bucket->gradients->unsynced) || (later && later->unsynced))
        return fsdpc_fail(error, FSDPC_BAD_USAGE,
                          "its parameters changed shape or dtype while it holds unsynced "
                          "gradients; sync them first, or call reset_iter_state()");
    fsdpc_gradients *gradients = fsdpc_gradients_create(plan->count, plan->world);
    if (!gradients)
        return fsdpc_no_memory(error);
    fsdpc_gradients_destroy(bucket->gradients);
    bucket->gradients = gradients;
    return FSDPC_OK;
}

fsdpc_status fsdpc_bucket_plan(fsdpc_bucket *bucket, const fsdpc_spec *specs, int count,
                               fsdpc_error *error) {
    FSDPC_TRY(check_no_reduction(bucket, error));
    FSDPC_TRY(fsdpc_bucket_release(bucket, error));
    const fsdpc_host *host = &bucket->comm->host;
    fsdpc_plan *plan = NULL;
    fsdpc_status status = fsdpc_plan_create(specs, count, bucket->policy, host->rank, host->world,
                                            bucket->comm->device->stream != NULL, &plan, error);
    if (status == FSDPC_OK && !keeps_unsynced(bucket->plan, plan))
        status = renew_gradients(bucket, plan, error);
    if (status != FSDPC_OK) {
        fsdpc_plan_destroy(plan);
        return fsdpc_at(error, status, "%s", bucket->subject.name);
    }
    if (!keeps_shards(bucket->plan, plan)) {
        fsdpc_buffer_release(bucket->shards);
        bucket->shards = NULL;
    }
    fsdpc_plan_destroy(bucket->plan);
    bucket->plan = plan;
    bucket->helpers_planned = false;
    drop_description(bucket);
    return FSDPC_OK;
}

static fsdpc_status plan_replicas(fsdpc_bucket *bucket, fsdpc_error *error) {
    const fsdpc_plan *plan = bucket->plan;
    fsdpc_spec *specs = calloc((size_t)plan->count + 1, sizeof *specs);
    if (!specs)
        return fsdpc_no_memory(error);
    for (int i = 0; i < plan->count; i++) {
        specs[i] = plan->params[i].spec;
        specs[i].dim = FSDPC_REPLICATED;
        specs[i].reserved = fsdpc_shard_numel(&plan->params[i], 0); // as in the first stage
        fsdpc_shard_shape(&plan->params[i], plan->rank, specs[i].shape);
    }
    fsdpc_status status = fsdpc_bucket_plan(bucket->replicas, specs, plan->count, error);
    free(specs);
    return status;
}

fsdpc_status fsdpc_bucket_plan_helpers(fsdpc_bucket *bucket, fsdpc_error *error) {
    if (bucket->helpers_planned)
        return FSDPC_OK;
    fsdpc_spec bytes = {.name = "the gathered copy",
                        .ndim = 1,
                        .shape = {bucket->plan->gathered_bytes},
                        .master = FSDPC_U8,
                        .tight = true};
    if (bucket->neighbours)
        FSDPC_TRY(fsdpc_bucket_plan(bucket->neighbours, &bytes, 1, error));
    if (bucket->replicas)
        FSDPC_TRY(plan_replicas(bucket, error));
    bucket->helpers_planned = true;
    return FSDPC_OK;
}

fsdpc_status fsdpc_bucket_adopt(fsdpc_bucket *bucket, const void *const *shards,
                                fsdpc_error *error) {
    const fsdpc_plan *plan = bucket->plan;
    const fsdpc_device *device = bucket->comm->device;
    if (!bucket->settings.transient || fsdpc_bucket_is_gathering(bucket))
        FSDPC_TRY(fsdpc_bucket_release(bucket, error));
    fsdpc_buffer *buffer = NULL;
    fsdpc_copy *copies = calloc((size_t)plan->count + 1, sizeof *copies);
    fsdpc_status status = copies ? fsdpc_buffer_create(device, plan->shard_bytes, &buffer, error)
                                 : fsdpc_no_memory(error);
    if (status != FSDPC_OK)
        goto done;
    for (int i = 0; i < plan->count; i++) {
        const fsdpc_param *param = &plan->params[i];
        copies[i] = (fsdpc_copy){fsdpc_buffer_at(buffer, param->shard_offset),
                                 shards[i],
                                 param->spec.master,
                                 param->spec.master,
                                 fsdpc_shard_numel(param, plan->rank),
                                 .repeat = {0}};
    }
    if ((status = device->pack(device, copies, plan->count, error)) != FSDPC_OK)
        goto done;
    fsdpc_buffer_release(bucket->shards);
    bucket->shards = fsdpc_buffer_retain(buffer);
done:
    fsdpc_buffer_release(buffer);
    free(copies);
    return fsdpc_at(error, status, "%s", bucket->subject.name);
}

bool fsdpc_bucket_holds(const fsdpc_bucket *bucket, const void *const *shards) {
    const fsdpc_plan *plan = bucket->plan;
    bool holds = bucket->shards != NULL;
    for (int i = 0; holds && i < plan->count; i++)
        holds = shards[i] == fsdpc_buffer_at(bucket->shards, plan->params[i].shard_offset) ||
                fsdpc_shard_numel(&plan->params[i], plan->rank) == 0;
    return holds;
}
