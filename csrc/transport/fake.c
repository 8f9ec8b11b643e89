#include "transport/fake.h"

#include <stdlib.h>

typedef struct fake {
    fsdpc_fabric table;
    const fsdpc_host *host;
} fake;

// Parts are multiples of 16 bytes.
static fsdpc_sum zeros(char *data, int64_t bytes) {
    return (fsdpc_sum){.to = data,
                       .to_dtype = FSDPC_F32,
                       .reduce = FSDPC_F32,
                       .divisor = 1,
                       .count = bytes / fsdpc_dtype_size(FSDPC_F32)};
}

// One kernel stands for them all, as one of NCCL's would.
static fsdpc_status launch(fsdpc_fabric *table, const fsdpc_device *on,
                           const fsdpc_collective *collectives, int count, const char *label,
                           void **work, fsdpc_error *error) {
    (void)label, (void)work;
    int rank = ((fake *)table)->host->rank, later = ((fake *)table)->host->world - rank - 1;
    fsdpc_sum *sums = calloc(2 * (size_t)count, sizeof *sums);
    fsdpc_term *terms = sums ? calloc((size_t)count, sizeof *terms) : NULL;
    int used = 0;
    for (int i = 0; terms && i < count; i++) {
        const fsdpc_collective *c = &collectives[i];
        terms[i] = (fsdpc_term){fsdpc_own_term(c, rank), c->dtype};
        if (c->pattern == FSDPC_PATTERN_ALL_GATHER) {
            sums[used++] = zeros(c->data, rank * c->count);
            sums[used++] = zeros(fsdpc_own_term(c, rank + 1), later * c->count);
        } else if (fsdpc_own_sum(c, rank) != terms[i].data) {
            sums[used++] = (fsdpc_sum){c->received, &terms[i], 1,        c->dtype,     c->dtype,
                                       false,       1,         c->count, .repeat = {0}};
        }
    }
    fsdpc_status status = terms ? on->sum(on, sums, used, error) : fsdpc_no_memory(error);
    free(terms);
    free(sums);
    return status;
}

static void close_fake(fsdpc_fabric *table) { free(table); }

fsdpc_status fsdpc_fake_open(const fsdpc_host *host, fsdpc_fabric **opened, fsdpc_error *error) {
    fake *self = malloc(sizeof *self);
    if (!self)
        return fsdpc_no_memory(error);
    *self = (fake){{.name = "fake", .launch = launch, .close = close_fake}, host};
    *opened = &self->table;
    return FSDPC_OK;
}
