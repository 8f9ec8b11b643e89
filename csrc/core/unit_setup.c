// Setting a unit up: its name, plan and shards. unit.c has what happens in a step.
#include "core/unit.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

void fsdpc_unit_init(fsdpc_unit *unit, fsdpc_group *group, fsdpc_policy policy) {
    *unit = (fsdpc_unit){
        .group = group,
        .policy = policy,
        .settings = {.reshard_after_backward = true,
                     .sync = true,
                     .all_reduce = true,
                     .root = true},
        .divisor = group->host.world,
        .predivided = 1,
    };
}

static void drop_description(fsdpc_unit *unit) {
    free((char *)unit->subject.description);
    unit->subject.description = NULL;
}

static void destroy_helper(fsdpc_unit *helper) {
    if (helper)
        fsdpc_unit_clear(helper);
    free(helper);
}

void fsdpc_unit_clear(fsdpc_unit *unit) {
    fsdpc_error ignored;
    fsdpc_unit_release(unit, &ignored);
    fsdpc_unit_reset(unit, false, &ignored);
    destroy_helper(unit->replicas);
    destroy_helper(unit->neighbours);
    if (unit->transport)
        unit->transport->close(unit->transport);
    drop_description(unit);
    free((char *)unit->subject.name);
    fsdpc_gradients_destroy(unit->gradients);
    fsdpc_plan_destroy(unit->plan);
    fsdpc_buffer_release(unit->shards);
    *unit = (fsdpc_unit){0};
}

static fsdpc_status add_helper(fsdpc_unit **helper, fsdpc_group *group, fsdpc_policy policy,
                               fsdpc_error *error) {
    if (!group)
        return FSDPC_OK;
    if (!(*helper = malloc(sizeof **helper)))
        return fsdpc_no_memory(error);
    fsdpc_unit_init(*helper, group, policy);
    return FSDPC_OK;
}

fsdpc_status fsdpc_unit_extend(fsdpc_unit *unit, fsdpc_group *replicas, fsdpc_group *neighbours,
                               fsdpc_error *error) {
    if (neighbours && unit->group->host.world % neighbours->host.world != 0)
        return fsdpc_fail(error, FSDPC_BAD_ARGUMENT, "the neighbours must divide the shard group");
    unit->divisor *= replicas ? replicas->host.world : 1;
    FSDPC_TRY(add_helper(&unit->replicas, replicas, unit->policy, error));
    return add_helper(&unit->neighbours, neighbours, (fsdpc_policy){0}, error);
}

fsdpc_status fsdpc_unit_set_name(fsdpc_unit *unit, const char *name, uint32_t model,
                                 fsdpc_error *error) {
    if (unit->replicas)
        FSDPC_TRY(fsdpc_unit_set_name(unit->replicas, name, model, error));
    if (unit->neighbours)
        FSDPC_TRY(fsdpc_unit_set_name(unit->neighbours, name, model, error));
    char *copy = strdup(name);
    if (!copy)
        return fsdpc_no_memory(error);
    free((char *)unit->subject.name);
    unit->subject.name = copy;
    unit->subject.model = model;
    return FSDPC_OK;
}

fsdpc_status fsdpc_unit_set_divisor(fsdpc_unit *unit, double divisor, fsdpc_error *error) {
    if (!(divisor > 0 && isfinite(divisor)))
        return fsdpc_fail(error, FSDPC_BAD_ARGUMENT,
                          "the gradient divide factor must be positive and finite, not %g",
                          divisor);
    if (divisor != unit->divisor)
        drop_description(unit);
    unit->divisor = divisor;
    return FSDPC_OK;
}

static fsdpc_status check_no_reduction(fsdpc_unit *unit, fsdpc_error *error) {
    if (unit->reduction.plan || fsdpc_unit_last_stage(unit)->reduction.plan)
        return fsdpc_fail(error, FSDPC_BAD_USAGE, "%s is still open", unit->reduction_label);
    return FSDPC_OK;
}

fsdpc_status fsdpc_unit_set_transport(fsdpc_unit *unit, fsdpc_transport *transport,
                                      fsdpc_error *error) {
    fsdpc_status status = check_no_reduction(unit, error);
    if (status == FSDPC_OK && unit->gather.plan)
        status = fsdpc_unit_release(unit, error);
    fsdpc_transport *unused = status == FSDPC_OK ? unit->transport : transport;
    if (unused)
        unused->close(unused);
    if (status == FSDPC_OK)
        unit->transport = transport;
    drop_description(unit);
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

static fsdpc_status renew_gradients(fsdpc_unit *unit, const fsdpc_plan *plan, fsdpc_error *error) {
    const fsdpc_gradients *later = fsdpc_unit_last_stage(unit)->gradients;
    if ((unit->gradients && unit->gradients->unsynced) || (later && later->unsynced))
        return fsdpc_fail(error, FSDPC_BAD_USAGE,
                          "its parameters changed shape or dtype while it holds unsynced "
                          "gradients; sync them first, or call reset_iter_state()");
    fsdpc_gradients *gradients = fsdpc_gradients_create(plan->count, plan->world);
    if (!gradients)
        return fsdpc_no_memory(error);
    fsdpc_gradients_destroy(unit->gradients);
    unit->gradients = gradients;
    return FSDPC_OK;
}

fsdpc_status fsdpc_unit_plan(fsdpc_unit *unit, const fsdpc_spec *specs, int count,
                             fsdpc_error *error) {
    FSDPC_TRY(check_no_reduction(unit, error));
    FSDPC_TRY(fsdpc_unit_release(unit, error));
    const fsdpc_host *host = &unit->group->host;
    fsdpc_plan *plan = NULL;
    fsdpc_status status = fsdpc_plan_create(specs, count, unit->policy, host->rank, host->world,
                                            unit->group->device->stream != NULL, &plan, error);
    if (status == FSDPC_OK && !keeps_unsynced(unit->plan, plan))
        status = renew_gradients(unit, plan, error);
    if (status != FSDPC_OK) {
        fsdpc_plan_destroy(plan);
        return fsdpc_at(error, status, "%s", unit->subject.name);
    }
    if (!keeps_shards(unit->plan, plan)) {
        fsdpc_buffer_release(unit->shards);
        unit->shards = NULL;
    }
    fsdpc_plan_destroy(unit->plan);
    unit->plan = plan;
    unit->helpers_planned = false;
    drop_description(unit);
    return FSDPC_OK;
}

static fsdpc_status plan_replicas(fsdpc_unit *unit, fsdpc_error *error) {
    const fsdpc_plan *plan = unit->plan;
    fsdpc_spec *specs = calloc((size_t)plan->count + 1, sizeof *specs);
    if (!specs)
        return fsdpc_no_memory(error);
    for (int i = 0; i < plan->count; i++) {
        specs[i] = plan->params[i].spec;
        specs[i].dim = FSDPC_REPLICATED;
        specs[i].reserved = fsdpc_shard_numel(&plan->params[i], 0); // as in the first stage
        fsdpc_shard_shape(&plan->params[i], plan->rank, specs[i].shape);
    }
    fsdpc_status status = fsdpc_unit_plan(unit->replicas, specs, plan->count, error);
    free(specs);
    return status;
}

fsdpc_status fsdpc_unit_plan_helpers(fsdpc_unit *unit, fsdpc_error *error) {
    if (unit->helpers_planned)
        return FSDPC_OK;
    fsdpc_spec bytes = {.name = "the gathered copy",
                        .ndim = 1,
                        .shape = {unit->plan->gathered_bytes},
                        .master = FSDPC_U8,
                        .tight = true};
    if (unit->neighbours)
        FSDPC_TRY(fsdpc_unit_plan(unit->neighbours, &bytes, 1, error));
    if (unit->replicas)
        FSDPC_TRY(plan_replicas(unit, error));
    unit->helpers_planned = true;
    return FSDPC_OK;
}

fsdpc_status fsdpc_unit_adopt(fsdpc_unit *unit, const void *const *shards, fsdpc_error *error) {
    const fsdpc_plan *plan = unit->plan;
    const fsdpc_device *device = unit->group->device;
    if (!unit->settings.transient || fsdpc_unit_is_gathering(unit))
        FSDPC_TRY(fsdpc_unit_release(unit, error));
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
    fsdpc_buffer_release(unit->shards);
    unit->shards = fsdpc_buffer_retain(buffer);
done:
    fsdpc_buffer_release(buffer);
    free(copies);
    return fsdpc_at(error, status, "%s", unit->subject.name);
}

bool fsdpc_unit_holds(const fsdpc_unit *unit, const void *const *shards) {
    const fsdpc_plan *plan = unit->plan;
    bool holds = unit->shards != NULL;
    for (int i = 0; holds && i < plan->count; i++)
        holds = shards[i] == fsdpc_buffer_at(unit->shards, plan->params[i].shard_offset) ||
                fsdpc_shard_numel(&plan->params[i], plan->rank) == 0;
    return holds;
}
