#include "block.h"

#include "cpu/cpu.h"

const fsdpc_spec awkward_specs[] = {
    {"even", 2, {12, 33}, .master = FSDPC_F32, .trainable = true},
    {"ragged", 2, {5, 71}, .master = FSDPC_BF16, .trainable = true},
    {"one row", 2, {1, 300}, .master = FSDPC_F64, .trainable = true},
    {"empty", 2, {0, 3}, .master = FSDPC_F32, .trainable = true},
    {"scalar", 0, {0}, .master = FSDPC_F16, .trainable = true},
    {"by columns", 3, {3, 7, 9}, .dim = 1, .master = FSDPC_F32, .trainable = true},
    {"by the last", 3, {2, 5, 2}, .dim = 2, .master = FSDPC_F16, .trainable = true},
    {"one slice", 2, {1, 7}, .dim = 1, .master = FSDPC_F32, .trainable = true},
    {"no slices", 2, {0, 7}, .dim = 1, .master = FSDPC_F32, .trainable = true},
    {"empty rows", 2, {4, 0}, .master = FSDPC_F32, .trainable = true},
    {"norm", 1, {6}, .master = FSDPC_F32, .compute = FSDPC_F64, .trainable = true},
    {"complex", 1, {43}, .master = FSDPC_C64, .trainable = true},
    {"complex by columns", 2, {3, 5}, .dim = 1, .master = FSDPC_C128, .trainable = true},
    {"complex scalar", 0, {0}, .master = FSDPC_C32, .trainable = true},
    {"frozen", 1, {9}, .master = FSDPC_F32},
    {"counts", 2, {7, 3}, .master = FSDPC_I64},
    {"mask", 2, {3, 11}, .dim = 1, .master = FSDPC_U8},
    {"step", 0, {0}, .master = FSDPC_I32},
};
const int awkward_count = LENGTH(awkward_specs);

static fsdpc_comm *comm_of(const block *b) { return b->comm ? b->comm : &b->rank->comm; }

// ---- Values

static fsdpc_dtype part_of(fsdpc_dtype dtype) {
    return fsdpc_dtypes[dtype].part ? fsdpc_dtypes[dtype].part : FSDPC_U8;
}

void *encode(const double *values, int64_t count, fsdpc_dtype dtype) {
    const fsdpc_device *device;
    fsdpc_error error = {0};
    fsdpc_dtype part = part_of(dtype);
    uint8_t *data = take(count * fsdpc_dtype_size(part));
    fsdpc_copy copy = {data, values, part, FSDPC_F64, count, .repeat = {0}};
    OK(fsdpc_cpu_device("reference", &device, &error));
    if (part != FSDPC_U8)
        OK(device->pack(device, &copy, 1, &error));
    for (int64_t k = 0; part == FSDPC_U8 && k < count; k++)
        data[k] = (uint8_t)(int)values[k];
    return data;
}

void check_values(const void *data, fsdpc_dtype dtype, const double *expected, int64_t count) {
    void *encoded = encode(expected, count, dtype);
    CHECK(count == 0 || memcmp(data, encoded, count * fsdpc_dtype_size(part_of(dtype))) == 0);
    free(encoded);
}

// How many values make up the dimensions from `first` on.
static int64_t count_values(const fsdpc_spec *spec, int first) {
    int64_t count = fsdpc_dtype_size(spec->master) / fsdpc_dtype_size(part_of(spec->master));
    for (int d = first; d < spec->ndim; d++)
        count *= spec->shape[d];
    return count;
}

// Keeps this rank's share, picked element by element, unlike the plan. Returns its length.
static int64_t keep_share(const block *b, int i, double *values) {
    const fsdpc_spec *spec = &b->specs[i];
    const fsdpc_host *host = &comm_of(b)->host;
    int64_t rows = spec->shape[spec->dim], chunk = (rows + host->world - 1) / host->world;
    int64_t all = count_values(spec, 0), inner = count_values(spec, spec->dim + 1), count = 0;
    for (int64_t k = 0; k < all; k++)
        if (!spec->ndim || k / inner % rows / chunk == host->rank)
            values[count++] = values[k];
    return count;
}

static double *weights(const block *b, int i) {
    int64_t count = count_values(&b->specs[i], 0);
    double *values = take(count * sizeof *values);
    for (int64_t k = 0; k < count; k++)
        values[k] = (double)((k * 7 + i + b->name[0] + b->version) % 251 - 125);
    return values;
}

int64_t block_shard_bytes(const block *b, int i) {
    return fsdpc_shard_numel(&b->bucket.plan->params[i], comm_of(b)->host.rank) *
           fsdpc_dtype_size(b->specs[i].master);
}

static double small_integer(int rank, int pass, int64_t index) {
    return (double)((index + 3 * rank + 5 * pass) % 7 + 1);
}

static bool always(int rank, int pass, int parameter) {
    (void)rank, (void)pass, (void)parameter;
    return true;
}

static bool has_gradient(const block *b, int rank, int pass, int i) {
    return b->specs[i].trainable && b->uses(rank, pass, i);
}

// ---- Shards

fsdpc_status block_shard(block *b, fsdpc_error *error) {
    CHECK(b->count <= MOST_PARAMS);
    b->divisor = b->divisor ? b->divisor : 4;
    b->gradient_at = b->gradient_at ? b->gradient_at : small_integer;
    b->uses = b->uses ? b->uses : always;
    fsdpc_bucket_init(&b->bucket, comm_of(b), b->policy);
    FSDPC_TRY(fsdpc_bucket_extend(&b->bucket, b->replicas, b->neighbours, error));
    FSDPC_TRY(fsdpc_bucket_set_name(&b->bucket, b->name, 1, error));
    FSDPC_TRY(fsdpc_bucket_set_divisor(&b->bucket, b->divisor, error));
    FSDPC_TRY(fsdpc_bucket_plan(&b->bucket, b->specs, b->count, error));

    const void *shards[MOST_PARAMS];
    for (int i = 0; i < b->count; i++) {
        double *values = weights(b, i);
        shards[i] = encode(values, keep_share(b, i, values), b->specs[i].master);
        free(values);
    }
    fsdpc_status status = fsdpc_bucket_adopt(&b->bucket, shards, error);
    for (int i = 0; i < b->count; i++)
        free((void *)shards[i]);
    if (status == FSDPC_OK)
        block_check_shards(b);
    return status;
}

void block_check_shards(const block *b) {
    const void *shards[MOST_PARAMS];
    for (int i = 0; i < b->count; i++) {
        double *values = weights(b, i);
        shards[i] = fsdpc_buffer_at(b->bucket.shards, b->bucket.plan->params[i].shard_offset);
        check_values(shards[i], b->specs[i].master, values, keep_share(b, i, values));
        free(values);
    }
    CHECK(fsdpc_bucket_holds(&b->bucket, shards));
}

void block_write_shards(block *b) {
    for (int i = 0; i < b->count; i++) {
        double *values = weights(b, i);
        void *shard = encode(values, keep_share(b, i, values), b->specs[i].master);
        memcpy(fsdpc_buffer_at(b->bucket.shards, b->bucket.plan->params[i].shard_offset), shard,
               block_shard_bytes(b, i));
        free(shard);
        free(values);
    }
}

static void drop_arrived(block *b) {
    for (int i = 0; i < b->count; i++) {
        free(b->arrived[i]);
        b->arrived[i] = NULL;
    }
}

static void drop_grads(block *b) {
    drop_arrived(b);
    for (int i = 0; i < b->count; i++) {
        fsdpc_buffer_release(b->homes[i]);
        b->homes[i] = NULL;
        b->grads[i] = (fsdpc_term){0};
    }
    b->passes = 0;
}

void block_drop(block *b) {
    fsdpc_bucket_clear(&b->bucket);
    drop_grads(b);
    free(b->gathered);
    b->gathered = NULL;
}

// ---- Gather

static char *room(block *b) {
    if (!b->gathered)
        b->gathered = take(b->bucket.plan->gathered_bytes);
    return memset(b->gathered, 0x5a, b->bucket.plan->gathered_bytes);
}

fsdpc_status block_start_gather(block *b, fsdpc_error *error) {
    bool in_place = b->rank->comm.transport->gathers_in_place;
    char *gathered = in_place && !b->bucket.gather.plan ? room(b) : NULL;
    return fsdpc_bucket_start_gather(&b->bucket, FSDPC_GATHER_FOR_FORWARD, gathered, error);
}

fsdpc_status block_finish_gather(block *b, fsdpc_error *error) {
    bool in_place = b->rank->comm.transport->gathers_in_place;
    FSDPC_TRY(fsdpc_bucket_finish_gather(&b->bucket, in_place ? b->gathered : room(b), error));
    block_check_copy(b);
    return FSDPC_OK;
}

void block_check_copy(const block *b) {
    for (int i = 0; i < b->count; i++) {
        const fsdpc_param *param = &b->bucket.plan->params[i];
        double *values = weights(b, i);
        check_values(b->gathered + param->gathered_offset, param->compute, values,
                     count_values(&b->specs[i], 0));
        free(values);
    }
}

fsdpc_status block_gather(block *b, fsdpc_error *error) {
    FSDPC_TRY(block_start_gather(b, error));
    return block_finish_gather(b, error);
}

fsdpc_status block_release(block *b, fsdpc_error *error) {
    fsdpc_status status = fsdpc_bucket_release(&b->bucket, error);
    free(b->gathered);
    b->gathered = NULL;
    return status;
}

// ---- Backward

fsdpc_status block_start_backward(block *b, bool sync, fsdpc_error *error) {
    int rank = b->rank->rank, pass = b->passes++;
    fsdpc_term terms[MOST_PARAMS] = {0};
    drop_arrived(b); // the last ones may have ended in the replicas' unsynced sums
    for (int i = 0; i < b->count; i++) {
        if (!has_gradient(b, rank, pass, i))
            continue;
        int64_t count = count_values(&b->specs[i], 0);
        double *values = take(count * sizeof *values);
        for (int64_t k = 0; k < count; k++)
            values[k] = b->gradient_at(rank, pass, k);
        int turn = rank + i + pass;
        terms[i].dtype = fsdpc_dtype_parts(b->specs[i].master) == 2 ? FSDPC_C128 + turn % 3
                                                                    : FSDPC_F64 + turn % 4;
        terms[i].data = b->arrived[i] = encode(values, count, terms[i].dtype);
        free(values);
    }
    b->bucket.settings.sync = sync;
    fsdpc_status status = fsdpc_bucket_start_reduction(&b->bucket, terms, error);
    if (!b->bucket.reduction.plan || comm_of(b)->transport->start_reduction)
        drop_arrived(b);
    return status;
}

fsdpc_status block_finish_backward(block *b, fsdpc_error *error) {
    fsdpc_buffer *fresh;
    fsdpc_status status = fsdpc_bucket_finish_reduction(&b->bucket, b->grads, &fresh, error);
    for (int i = 0; status == FSDPC_OK && i < b->count; i++) {
        const fsdpc_gradient *entry = &fsdpc_bucket_last_stage(&b->bucket)->gradients->entries[i];
        if (entry->reduced && !b->homes[i]) {
            b->grads[i] = (fsdpc_term){entry->shard, b->specs[i].master};
            b->homes[i] = fsdpc_buffer_retain(fresh);
        }
    }
    fsdpc_buffer_release(fresh);
    if (!b->bucket.reduction.plan)
        drop_arrived(b);
    return status;
}

void block_check_uneven_grads(const block *b, const int *passes) {
    for (int i = 0; i < b->count; i++) {
        int64_t count = count_values(&b->specs[i], 0);
        double *values = memset(take(count * sizeof *values), 0, count * sizeof *values);
        bool used = false;
        for (int r = 0; r < b->rank->world; r++)
            for (int pass = 0; pass < passes[r]; pass++) {
                bool has = has_gradient(b, r, pass, i);
                used |= has;
                for (int64_t k = 0; has && k < count; k++)
                    values[k] += b->gradient_at(r, pass, k) / b->divisor;
            }
        CHECK(used == (b->homes[i] != NULL));
        if (used)
            check_values(b->grads[i].data, b->specs[i].master, values, keep_share(b, i, values));
        free(values);
    }
}

void block_check_grads(const block *b) {
    int passes[MAX_WORLD];
    for (int r = 0; r < b->rank->world; r++)
        passes[r] = b->passes;
    block_check_uneven_grads(b, passes);
}

fsdpc_status block_backward(block *b, fsdpc_error *error) {
    FSDPC_TRY(block_start_backward(b, true, error));
    FSDPC_TRY(block_finish_backward(b, error));
    block_check_grads(b);
    return FSDPC_OK;
}

fsdpc_status block_zero_grad(block *b, fsdpc_error *error) {
    fsdpc_status status = fsdpc_bucket_reset(&b->bucket, true, error);
    drop_grads(b);
    return status;
}

fsdpc_status block_step(block *b, fsdpc_error *error) {
    FSDPC_TRY(block_gather(b, error));
    FSDPC_TRY(block_release(b, error));
    FSDPC_TRY(block_backward(b, error));
    return block_zero_grad(b, error);
}
