#include "core/schedule.h"

#include <stdlib.h>

#include "core/description.h"

// Beyond these, ranks just vote.
enum { MOST_PASSES = 1024, MOST_LAUNCHES = 1 << 16, MOST_PATIENCE = 32 };

// It leaves out the model's number, which ranks may count differently.
static uint64_t hash_of(const fsdpc_request *request) {
    uint64_t kind = fsdpc_is_gather(request->operation) ? 0 : request->operation;
    return fsdpc_mix(
        fsdpc_mix(request->unit, request->signature),
        fsdpc_mix((uint64_t)request->family << 32 | request->part, kind << 16 | request->phase));
}

static uint64_t key_of(const fsdpc_schedule *self, const fsdpc_request *first) {
    return fsdpc_mix(fsdpc_mix(self->before, first->model), hash_of(first));
}

static fsdpc_pass *find(const fsdpc_schedule *self, uint64_t key) {
    for (int i = 0; i < self->count; i++)
        if (self->known[i].key == key)
            return &self->known[i];
    return NULL;
}

static fsdpc_pass *find_steady(const fsdpc_schedule *self, uint64_t key) {
    fsdpc_pass *pass = find(self, key);
    return pass && pass->count > 1 && pass->repeats >= pass->patience ? pass : NULL;
}

// ---- Recording

static bool moves_a_bucket(const fsdpc_request *request) {
    return request->operation <= FSDPC_REDUCE;
}

static bool begins_a_pass(const fsdpc_pass *now, const fsdpc_request *request) {
    if (now->count == 0 || request->operation == FSDPC_FENCE)
        return true;
    const fsdpc_request *first = &now->launches[0];
    // A model without a root has no fences in forward, but a loop comes back to its first unit.
    if (request->phase == FSDPC_IN_FORWARD && fsdpc_same_job(first, request))
        return true;
    return moves_a_bucket(request) && (!moves_a_bucket(first) || first->phase != request->phase);
}

static bool same_models(const fsdpc_pass *a, const fsdpc_pass *b) {
    for (int i = 0; i < a->count; i++)
        if (a->launches[i].model != b->launches[i].model)
            return false;
    return true;
}

static fsdpc_status end_pass(fsdpc_schedule *self, fsdpc_error *error) {
    fsdpc_pass *now = &self->now, *pass = now->count ? find(self, now->key) : NULL;
    if (!pass && now->count > 1 && !self->is_uneven) {
        for (bool is_full = self->count == MOST_PASSES; is_full && self->count;)
            free(self->known[--self->count].launches);
        if (self->count == self->capacity) {
            int capacity = 2 * self->capacity + 8;
            fsdpc_pass *known = realloc(self->known, (size_t)capacity * sizeof *known);
            if (!known)
                return fsdpc_no_memory(error);
            self->known = known;
            self->capacity = capacity;
        }
        *(pass = &self->known[self->count++]) = (fsdpc_pass){.key = now->key, .patience = 1};
    }
    self->before = self->is_uneven ? 0 : now->digest;
    if (pass && self->is_uneven) {
        pass->repeats = 0;
    } else if (pass && pass->digest == now->digest && pass->count == now->count &&
               same_models(pass, now)) {
        pass->repeats += pass->repeats < pass->patience;
    } else if (pass) {
        fsdpc_pass old = *pass;
        *pass = *now;
        pass->repeats = 0;
        pass->patience = old.patience;
        *now = old;
    }
    now->count = 0;
    self->is_uneven = false;
    return FSDPC_OK;
}

static fsdpc_status reserve(fsdpc_pass *pass, int count, fsdpc_error *error) {
    if (count <= pass->capacity)
        return FSDPC_OK;
    fsdpc_request *launches = realloc(pass->launches, 2 * (size_t)count * sizeof *launches);
    if (!launches)
        return fsdpc_no_memory(error);
    pass->launches = launches;
    pass->capacity = 2 * count;
    return FSDPC_OK;
}

static void record(fsdpc_schedule *self, const fsdpc_request *request) {
    fsdpc_pass *now = &self->now;
    if (!request || now->count == MOST_LAUNCHES) {
        self->is_uneven = true;
        return;
    }
    if (now->count == 0) {
        now->key = key_of(self, request);
        now->digest = 0;
    }
    now->digest = fsdpc_mix(now->digest, hash_of(request)) | 1;
    now->launches[now->count] = *request;
    now->launches[now->count++].family_size = 0; // the model is this rank's own
}

fsdpc_status fsdpc_schedule_offer(fsdpc_schedule *self, const fsdpc_request *request,
                                  uint64_t *offer, fsdpc_error *error) {
    self->cursor = 0;
    const fsdpc_pass *steady = NULL;
    if (begins_a_pass(&self->now, request)) {
        FSDPC_TRY(end_pass(self, error));
        steady = find_steady(self, key_of(self, request));
    }
    *offer = steady ? steady->digest : 0;
    return reserve(&self->now, steady ? steady->count : self->now.count + 1, error);
}

void fsdpc_schedule_note(fsdpc_schedule *self, const fsdpc_request *agreed, bool same_offers) {
    record(self, agreed);
    const fsdpc_pass *steady = agreed && same_offers ? find(self, self->now.key) : NULL;
    if (steady) {
        self->followed = (int)(steady - self->known);
        self->cursor = 1;
    }
}

// ---- Following

const fsdpc_request *fsdpc_schedule_next(const fsdpc_schedule *self) {
    const fsdpc_pass *pass = self->cursor ? &self->known[self->followed] : NULL;
    return pass && self->cursor < pass->count ? &pass->launches[self->cursor] : NULL;
}

void fsdpc_schedule_advance(fsdpc_schedule *self, const fsdpc_request *wanted) {
    fsdpc_pass *pass = &self->known[self->followed];
    // No rank may have wanted it. A pass that keeps changing must not keep costing such launches.
    if (!wanted && !self->is_uneven && pass->patience < MOST_PATIENCE)
        pass->patience *= 2;
    record(self, wanted);
    self->cursor++;
}

void fsdpc_schedule_distrust(fsdpc_schedule *self) {
    for (int i = 0; i < self->count; i++)
        self->known[i].repeats = 0;
    self->is_uneven = true;
}

void fsdpc_schedule_clear(fsdpc_schedule *self) {
    for (int i = 0; i < self->count; i++)
        free(self->known[i].launches);
    free(self->known);
    free(self->now.launches);
    *self = (fsdpc_schedule){0};
}
