#include "transport/staged.h"

#include <stdlib.h>

#include "transport/flight.h"

static fsdpc_status cancel(fsdpc_transport *table, void *flight, fsdpc_error *error) {
    (void)table;
    return fsdpc_flight_retire(flight, FSDPC_OK, error);
}

// Through a buffer of our own, which a collective that has failed may go on writing to.
static fsdpc_status sum_in_flight(fsdpc_flight *f, void *data, fsdpc_dtype dtype, int64_t count,
                                  fsdpc_error *error) {
    const fsdpc_device *device = f->on;
    FSDPC_TRY(fsdpc_buffer_create(device, count * fsdpc_dtype_size(dtype), &f->buffer, error));
    void *copy = f->buffer->memory.data;
    fsdpc_copy in = {copy, data, dtype, dtype, count, .repeat = {0}},
               out = {data, copy, dtype, dtype, count, .repeat = {0}};
    fsdpc_collective sum = {.pattern = FSDPC_PATTERN_ALL_REDUCE,
                            .dtype = fsdpc_dtypes[dtype].part,
                            .count = count * fsdpc_dtype_parts(dtype),
                            .data = copy,
                            .owner = f->buffer};
    FSDPC_TRY(device->pack(device, &in, 1, error));
    FSDPC_TRY(fsdpc_flight_branch(f, FSDPC_SHARDS_SIDE, error));
    FSDPC_TRY(fsdpc_flight_launch(f, &sum, count > 0, "all-reduce", error));
    FSDPC_TRY(fsdpc_flight_arrive(f, error));
    return device->pack(device, &out, 1, error);
}

static fsdpc_status all_reduce(fsdpc_transport *table, void *data, fsdpc_dtype dtype, int64_t count,
                               fsdpc_error *error) {
    fsdpc_flight *f;
    fsdpc_status status = fsdpc_flight_create((fsdpc_staged *)table, NULL, &f, error);
    if (status == FSDPC_OK)
        status = sum_in_flight(f, data, dtype, count, error);
    return fsdpc_flight_retire(f, status, error);
}

static void close_staged(fsdpc_transport *table) {
    ((fsdpc_staged *)table)->fabric->close(((fsdpc_staged *)table)->fabric);
    free(table);
}

const fsdpc_fabric *fsdpc_staged_fabric(const fsdpc_transport *table) {
    return table && table->close == close_staged ? ((const fsdpc_staged *)table)->fabric : NULL;
}

fsdpc_status fsdpc_staged_open(const fsdpc_device *device, int world, fsdpc_fabric *fabric,
                               bool in_place, fsdpc_transport **opened, fsdpc_error *error) {
    fsdpc_staged *self = malloc(sizeof *self);
    if (!self) {
        fabric->close(fabric);
        return fsdpc_no_memory(error);
    }
    fsdpc_transport table = {.name = fabric->name,
                             .reads_dtypes = world <= device->max_terms,
                             .gathers_in_place = in_place,
                             .delivers_early = !fabric->wait,
                             .start_gather = fsdpc_staged_start_gather,
                             .finish_gather = fsdpc_staged_finish_gather,
                             .start_reduction = fsdpc_staged_start_reduction,
                             .finish_reduction = fsdpc_staged_finish_reduction,
                             .cancel = cancel,
                             .all_reduce = all_reduce,
                             .close = close_staged};
    *self = (fsdpc_staged){table, device, fabric};
    *opened = &self->table;
    return FSDPC_OK;
}
