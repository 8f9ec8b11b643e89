#include "core/plan.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/device.h"

// Far beyond any memory, and small enough that no offset derived from a plan overflows.
#define MAX_NUMEL ((int64_t)1 << 56)

// Below this many bytes per rank, a collective of its own costs a parameter more than its copy.
#define DIRECT_BYTES ((int64_t)256 << 10)

// A prefetch that unpacks at once holds its staging buffer beside its gathered copy. It may do so
// while that buffer is this small, or a quarter of the copy at most.
#define SMALL_STAGE_BYTES ((int64_t)16 << 20)

static fsdpc_status choose_dtypes(fsdpc_param *param, fsdpc_policy policy, fsdpc_error *error) {
    const fsdpc_spec *spec = &param->spec;
    fsdpc_dtype asked = spec->compute ? spec->compute : policy.param;
    param->compute = spec->master;
    param->reduce = param->grad = spec->grad ? spec->grad : spec->master;
    if (spec->master == FSDPC_NO_DTYPE)
        return fsdpc_fail(error, FSDPC_BAD_ARGUMENT, "it has no dtype");
    if (asked && !fsdpc_dtype_is_real(asked))
        return fsdpc_fail(error, FSDPC_UNSUPPORTED, "cannot compute in %s",
                          fsdpc_dtype_name(asked));
    if (param->grad != spec->master && !fsdpc_dtype_casts(spec->master, param->grad))
        return fsdpc_fail(error, FSDPC_UNSUPPORTED, "it is %s, so its grad_dtype cannot be %s",
                          fsdpc_dtype_name(spec->master), fsdpc_dtype_name(param->grad));

    if (fsdpc_dtype_is_real(spec->master)) {
        param->compute = asked ? asked : spec->master;
        param->reduce = policy.reduce ? policy.reduce : param->grad;
    } else if (spec->master == FSDPC_F8_E4M3FN || spec->master == FSDPC_F8_E5M2) {
        // The policy covers every floating-point parameter, so leaving these alone would be wrong.
        if (asked || spec->trainable)
            return fsdpc_fail(error, FSDPC_UNSUPPORTED,
                              "a %s parameter can be neither cast nor trained; freeze it in a unit "
                              "without param_dtype, or pass it in ignored_params",
                              fsdpc_dtype_name(spec->master));
    }
    return FSDPC_OK;
}

static fsdpc_status choose_rows(fsdpc_param *param, int world, fsdpc_error *error) {
    const fsdpc_spec *spec = &param->spec;
    if (spec->ndim < 0 || spec->ndim > FSDPC_MAX_DIMS)
        return fsdpc_fail(error, FSDPC_UNSUPPORTED, "it has %d dimensions, and the limit is %d",
                          spec->ndim, FSDPC_MAX_DIMS);
    if (spec->dim < FSDPC_REPLICATED || (spec->dim > 0 && spec->dim >= spec->ndim))
        return fsdpc_fail(error, FSDPC_BAD_ARGUMENT, "it has no dimension %d to shard", spec->dim);

    param->outer = param->rows = param->inner = 1;
    int64_t bound = 1; // of every partial product, which a size of zero would hide
    for (int d = 0; d < spec->ndim; d++) {
        int64_t size = spec->shape[d];
        if (size < 0 || __builtin_mul_overflow(bound, size ? size : 1, &bound) || bound > MAX_NUMEL)
            return fsdpc_fail(error, FSDPC_BAD_ARGUMENT, "its size %" PRId64 " is out of range",
                              size);
        *(d < spec->dim ? &param->outer : d == spec->dim ? &param->rows : &param->inner) *= size;
    }
    param->chunk = (param->rows + world - 1) / world;
    return FSDPC_OK;
}

// Returns the bytes that it takes in the gathered copy. The last ranks' chunks may be short, so on
// a GPU a direct parameter is followed by room for the rows that they lack, if those are few.
static int64_t choose_room(fsdpc_param *param, const fsdpc_plan *plan) {
    int64_t rows = param->chunk * plan->world, lacking = rows - param->rows;
    bool pads = plan->on_gpu && !param->spec.tight && lacking <= param->rows / 8;
    param->direct = param->outer == 1 && !fsdpc_param_is_replicated(param) &&
                    (lacking == 0 || pads) && fsdpc_chunk_bytes(param) >= DIRECT_BYTES &&
                    fsdpc_chunk_bytes(param) % 16 == 0;
    int64_t numel = param->direct ? rows * param->inner : fsdpc_param_numel(param);
    return fsdpc_round_up(numel * fsdpc_dtype_size(param->compute),
                          plan->on_gpu ? FSDPC_GPU_ALIGNMENT : FSDPC_ALIGNMENT);
}

static bool is_mostly_staged(const fsdpc_plan *plan) {
    int64_t staged = 0;
    for (int i = 0; i < plan->count; i++)
        if (!plan->params[i].direct)
            staged +=
                fsdpc_param_numel(&plan->params[i]) * fsdpc_dtype_size(plan->params[i].compute);
    return staged > SMALL_STAGE_BYTES && staged > plan->gathered_bytes / 4;
}

static fsdpc_status add_param(fsdpc_plan *plan, const fsdpc_spec *spec, fsdpc_error *error) {
    fsdpc_param *param = &plan->params[plan->count];
    param->spec = *spec;
    if (!(param->spec.name = strdup(spec->name)))
        return fsdpc_no_memory(error);
    plan->count++;
    FSDPC_TRY(choose_dtypes(param, plan->policy, error));
    FSDPC_TRY(choose_rows(param, plan->world, error));

    param->shard_offset = plan->shard_bytes;
    param->gathered_offset = plan->gathered_bytes;
    plan->shard_bytes += fsdpc_shard_room(param, plan->rank);
    plan->gathered_bytes += choose_room(param, plan);
    if (plan->shard_bytes > MAX_NUMEL || plan->gathered_bytes > MAX_NUMEL)
        return fsdpc_fail(error, FSDPC_BAD_ARGUMENT, "it makes the unit too large to address");
    return FSDPC_OK;
}

fsdpc_status fsdpc_plan_create(const fsdpc_spec *specs, int count, fsdpc_policy policy, int rank,
                               int world, bool on_gpu, fsdpc_plan **created, fsdpc_error *error) {
    if (policy.reduce && !fsdpc_dtype_is_real(policy.reduce))
        return fsdpc_fail(error, FSDPC_UNSUPPORTED, "cannot reduce in %s",
                          fsdpc_dtype_name(policy.reduce));
    fsdpc_plan *plan = calloc(1, sizeof *plan + (size_t)count * sizeof *plan->params);
    if (!plan)
        return fsdpc_no_memory(error);
    plan->policy = policy;
    plan->rank = rank;
    plan->world = world;
    plan->on_gpu = on_gpu;
    plan->replicated = count > 0;
    for (int i = 0; i < count; i++) {
        plan->replicated &= specs[i].dim == FSDPC_REPLICATED;
        fsdpc_status status = add_param(plan, &specs[i], error);
        if (status != FSDPC_OK) {
            fsdpc_plan_destroy(plan);
            return fsdpc_at(error, status, "parameter %s", specs[i].name);
        }
    }
    plan->mostly_staged = on_gpu && is_mostly_staged(plan);
    *created = plan;
    return FSDPC_OK;
}

void fsdpc_plan_destroy(fsdpc_plan *plan) {
    for (int i = 0; plan && i < plan->count; i++)
        free((char *)plan->params[i].spec.name);
    free(plan);
}

static int64_t first_row(const fsdpc_param *param, int rank) {
    return fsdpc_param_is_replicated(param) ? 0 : fsdpc_min(rank * param->chunk, param->rows);
}

static int64_t shard_rows(const fsdpc_param *param, int rank) {
    return fsdpc_min(param->chunk, param->rows - first_row(param, rank));
}

int64_t fsdpc_shard_numel(const fsdpc_param *param, int rank) {
    return param->outer * shard_rows(param, rank) * param->inner;
}

void fsdpc_shard_shape(const fsdpc_param *param, int rank, int64_t shape[FSDPC_MAX_DIMS]) {
    for (int d = 0; d < param->spec.ndim; d++)
        shape[d] = d == param->spec.dim ? shard_rows(param, rank) : param->spec.shape[d];
}

int64_t fsdpc_shard_room(const fsdpc_param *param, int rank) {
    return fsdpc_round_up(fsdpc_shard_numel(param, rank) * fsdpc_dtype_size(param->spec.master),
                          FSDPC_ALIGNMENT);
}

fsdpc_extent fsdpc_locate(const fsdpc_param *param, int rank, int64_t outer, int64_t start,
                          int64_t count) {
    int64_t held = shard_rows(param, rank) * param->inner;
    start = fsdpc_min(start, held);
    return (fsdpc_extent){
        .in_shard = outer * held + start,
        .in_full = (outer * param->rows + first_row(param, rank)) * param->inner + start,
        .count = fsdpc_min(count, held - start),
    };
}

const char *fsdpc_format_shape(const int64_t *shape, int ndim, char text[FSDPC_SHAPE_TEXT]) {
    char *end = text + sprintf(text, "(");
    for (int d = 0; d < ndim && d < FSDPC_MAX_DIMS; d++)
        end += sprintf(end, d ? ", %" PRId64 : "%" PRId64, shape[d]);
    strcpy(end, ndim == 1 ? ",)" : ")");
    return text;
}
