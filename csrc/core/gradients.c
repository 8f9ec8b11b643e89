#include "core/gradients.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(FSDPC_DTYPE_COUNT <= 32, "a tally has one bit for each dtype");

// calloc that does not return NULL for an empty array.
static void *new_array(int64_t count, size_t size) { return calloc((size_t)count + 1, size); }

fsdpc_gradients *fsdpc_gradients_create(int count, int world) {
    fsdpc_gradients *self = calloc(1, sizeof *self);
    if (self && (self->tallies = new_array(count, sizeof *self->tallies)) &&
        (self->entries = new_array(count, sizeof *self->entries)) &&
        (self->waits = new_array(world, sizeof *self->waits)) &&
        (self->dtypes = new_array(world + 1, (size_t)count + 1 + sizeof(double)))) {
        self->count = count;
        return self;
    }
    fsdpc_gradients_destroy(self);
    return NULL;
}

void fsdpc_gradients_destroy(fsdpc_gradients *self) {
    if (!self)
        return;
    fsdpc_gradients_drop_unsynced(self);
    free(self->tallies);
    free(self->entries);
    free(self->waits);
    free(self->dtypes);
    free(self);
}

fsdpc_status fsdpc_gradients_take(fsdpc_gradients *self, const fsdpc_plan *plan,
                                  const fsdpc_term *arrived, fsdpc_error *error) {
    for (int i = 0; i < plan->count; i++) {
        const fsdpc_param *param = &plan->params[i];
        fsdpc_tally *tally = &self->tallies[i];
        fsdpc_dtype dtype = arrived[i].dtype;
        bool expected = param->spec.trainable || tally->owed;
        if (dtype && !expected)
            return fsdpc_fail(error, FSDPC_BAD_USAGE,
                              "%s has a gradient, but was frozen when it was gathered; change "
                              "requires_grad outside forward",
                              param->spec.name);
        if (dtype && !fsdpc_dtype_casts(dtype, param->reduce))
            return fsdpc_fail(error, FSDPC_BAD_ARGUMENT, "%s is %s, but its gradient is %s",
                              param->spec.name, fsdpc_dtype_name(param->compute),
                              fsdpc_dtype_name(dtype));
        self->entries[i] =
            (fsdpc_gradient){.expected = expected, .full = arrived[i].data, .dtype = dtype};
        tally->arrivals |= 1u << dtype;
    }
    return FSDPC_OK;
}

void fsdpc_gradients_inherit(fsdpc_gradients *self, const fsdpc_gradients *earlier,
                             const fsdpc_plan *plan) {
    self->more = !earlier || earlier->more;
    for (int i = 0; i < plan->count; i++) {
        const fsdpc_gradient none = {.expected = plan->params[i].spec.trainable};
        const fsdpc_gradient *result = earlier ? &earlier->entries[i] : &none;
        self->entries[i] =
            (fsdpc_gradient){.expected = result->expected || self->tallies[i].owed,
                             .full = result->shard,
                             .dtype = result->reduced ? plan->params[i].reduce : FSDPC_NO_DTYPE};
    }
}

bool fsdpc_gradients_are_expected(const fsdpc_gradients *self) {
    for (int i = 0; i < self->count; i++)
        if (self->entries[i].expected)
            return true;
    return false;
}

fsdpc_status fsdpc_gradients_accumulate(fsdpc_gradients *self, const fsdpc_plan *plan,
                                        const fsdpc_device *device, bool keep, fsdpc_error *error) {
    fsdpc_sum *sums = new_array(plan->count, sizeof *sums);
    fsdpc_term *terms = new_array(plan->count, sizeof *terms);
    fsdpc_buffer **started = new_array(plan->count, sizeof *started);
    fsdpc_status status = sums && terms && started ? FSDPC_OK : fsdpc_no_memory(error);
    int count = 0;
    for (int i = 0; status == FSDPC_OK && i < plan->count; i++) {
        fsdpc_gradient *entry = &self->entries[i];
        fsdpc_dtype reduce = plan->params[i].reduce;
        int64_t numel = fsdpc_param_numel(&plan->params[i]);
        fsdpc_buffer *so_far = self->tallies[i].sum;
        if (entry->dtype && !so_far && keep)
            status =
                fsdpc_buffer_create(device, numel * fsdpc_dtype_size(reduce), &started[i], error);
        fsdpc_buffer *sum = so_far ? so_far : started[i];
        if (!sum)
            continue;
        terms[i] = (fsdpc_term){entry->full, entry->dtype};
        if (entry->dtype)
            sums[count++] = (fsdpc_sum){sum->memory.data, &terms[i], 1,     reduce,       reduce,
                                        sum == so_far,    1,         numel, .repeat = {0}};
        entry->full = sum->memory.data;
        entry->dtype = reduce;
    }
    if (status == FSDPC_OK)
        status = device->sum(device, sums, count, error);
    for (int i = 0; started && i < plan->count; i++) {
        if (status != FSDPC_OK)
            fsdpc_buffer_release(started[i]);
        else if (started[i])
            self->tallies[i].sum = started[i];
        self->tallies[i].owed |= keep && self->entries[i].expected;
    }
    self->unsynced |= keep;
    free(started);
    free(terms);
    free(sums);
    return status;
}

static void clear_sum(fsdpc_tally *tally) {
    fsdpc_buffer_release(tally->sum);
    tally->sum = NULL;
    tally->owed = false;
}

void fsdpc_gradients_drop_unsynced(fsdpc_gradients *self) {
    for (int i = 0; i < self->count; i++)
        clear_sum(&self->tallies[i]);
    self->unsynced = false;
}

void fsdpc_gradients_drop_one(fsdpc_gradients *self, int index) {
    clear_sum(&self->tallies[index]);
    // From the next one on, since parameters are usually dropped in order.
    self->unsynced = false;
    for (int i = 1; !self->unsynced && i < self->count; i++)
        self->unsynced = self->tallies[(index + i) % self->count].owed;
}

fsdpc_status fsdpc_gradients_share(fsdpc_gradients *self, const fsdpc_plan *plan, fsdpc_comm *comm,
                                   fsdpc_need needed, double waited, fsdpc_error *error) {
    int64_t bytes = plan->count + (int64_t)sizeof waited + 1;
    uint8_t *mine = self->dtypes + plan->world * bytes;
    memcpy(mine + plan->count, &waited, sizeof waited);
    mine[bytes - 1] = self->more;
    for (int i = 0; i < plan->count; i++) {
        mine[i] = (uint8_t)self->entries[i].dtype;
        if (!needed && self->entries[i].expected && !mine[i])
            needed = FSDPC_THIS_RANK;
    }
    FSDPC_TRY(fsdpc_comm_share_dtypes(comm, mine, self->dtypes, (int)bytes, needed, error));
    self->knows_waits = needed || comm->nearby;
    self->more |= !self->knows_waits;
    for (int r = 0; r < plan->world; r++) {
        const uint8_t *message = self->dtypes + r * bytes;
        memcpy(&self->waits[r], message + plan->count, sizeof waited);
        self->more |= message[bytes - 1];
        memmove(self->dtypes + (int64_t)r * plan->count, message, (size_t)plan->count);
    }
    for (int r = 0; r < plan->world; r++)
        for (int i = 0; i < plan->count; i++) {
            uint8_t dtype = self->dtypes[(int64_t)r * plan->count + i];
            if (dtype && (dtype >= FSDPC_DTYPE_COUNT || !self->entries[i].expected ||
                          !fsdpc_dtype_casts(dtype, plan->params[i].reduce)))
                return fsdpc_fail(error, FSDPC_PEER, "rank %d has an impossible gradient for %s",
                                  comm->host.job_ranks[r], plan->params[i].spec.name);
            self->entries[i].reduced |= dtype != FSDPC_NO_DTYPE;
        }
    return FSDPC_OK;
}

static int64_t result_room(const fsdpc_reduction *job, int index) {
    int64_t numel = fsdpc_shard_numel(&job->plan->params[index], job->plan->rank);
    return fsdpc_round_up(numel * fsdpc_dtype_size(fsdpc_result_dtype(job, index)),
                          FSDPC_ALIGNMENT);
}

fsdpc_status fsdpc_place_results(const fsdpc_reduction *job, const fsdpc_device *device,
                                 const fsdpc_term *earlier, fsdpc_buffer **fresh,
                                 fsdpc_error *error) {
    int64_t bytes = 0;
    for (int i = 0; i < job->plan->count; i++) {
        fsdpc_gradient *entry = &job->gradients[i];
        entry->accumulate = earlier && earlier[i].dtype;
        entry->shard = entry->accumulate ? (void *)earlier[i].data : NULL;
        if (entry->reduced && !entry->accumulate)
            bytes += result_room(job, i);
    }
    FSDPC_TRY(fsdpc_buffer_create_for_results(device, bytes, fresh, error));
    int64_t offset = 0;
    for (int i = 0; i < job->plan->count; i++)
        if (job->gradients[i].reduced && !job->gradients[i].accumulate) {
            job->gradients[i].shard = fsdpc_buffer_at(*fresh, offset);
            offset += result_room(job, i);
        }
    return FSDPC_OK;
}

fsdpc_status fsdpc_join_results(const fsdpc_reduction *job, const fsdpc_device *device,
                                const fsdpc_term *earlier, fsdpc_error *error) {
    fsdpc_sum *sums = new_array(job->plan->count, sizeof *sums);
    fsdpc_term *terms = sums ? new_array(job->plan->count, sizeof *terms) : NULL;
    int count = 0;
    for (int i = 0; terms && i < job->plan->count; i++) {
        fsdpc_gradient *entry = &job->gradients[i];
        if (!entry->reduced || !earlier[i].dtype)
            continue;
        terms[i] = (fsdpc_term){entry->shard, fsdpc_result_dtype(job, i)};
        entry->shard = (void *)earlier[i].data;
        entry->accumulate = true;
        sums[count] = fsdpc_result_sum(job, i, &terms[i], 1);
        sums[count].reduce = terms[i].dtype;
        sums[count++].divisor = 1;
    }
    fsdpc_status status = !terms  ? fsdpc_no_memory(error)
                          : count ? device->sum(device, sums, count, error)
                                  : FSDPC_OK;
    free(terms);
    free(sums);
    return status;
}
