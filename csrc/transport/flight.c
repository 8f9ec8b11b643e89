#include "transport/flight.h"

#include <stdlib.h>

fsdpc_status fsdpc_flight_create(fsdpc_staged *transport, const fsdpc_plan *plan,
                                 fsdpc_flight **created, fsdpc_error *error) {
    const fsdpc_device *device = transport->device;
    fsdpc_flight *f = *created = calloc(1, sizeof *f);
    if (!f)
        return fsdpc_no_memory(error);
    f->transport = transport;
    f->on = device;
    if (plan && !(f->stage = fsdpc_stage_create(plan)))
        return fsdpc_no_memory(error);
    return device->stream ? device->stream(device, &f->stream, error) : FSDPC_OK;
}

fsdpc_status fsdpc_flight_branch(fsdpc_flight *f, fsdpc_side side, fsdpc_error *error) {
    const fsdpc_device *device = f->transport->device;
    return f->transport->fabric->wait ? FSDPC_OK : device->branch(device, side, &f->on, error);
}

fsdpc_status fsdpc_flight_launch(fsdpc_flight *f, const fsdpc_collective *collectives, int count,
                                 const char *label, fsdpc_error *error) {
    fsdpc_fabric *fabric = f->transport->fabric;
    if (count > 0) {
        FSDPC_TRY(fabric->launch(fabric, f->on, collectives, count, label, &f->work, error));
        f->awaits_fabric = fabric->wait != NULL;
    }
    return FSDPC_OK;
}

int fsdpc_flight_section(const fsdpc_flight *f, int section, fsdpc_pattern pattern,
                         fsdpc_collective *collective) {
    const fsdpc_section *s = &f->stage->sections[section];
    fsdpc_dtype dtype = fsdpc_section_dtype(section);
    *collective = (fsdpc_collective){
        .pattern = fsdpc_stage_parts(f->stage, section) == 1 ? FSDPC_PATTERN_ALL_REDUCE : pattern,
        .dtype = dtype,
        .count = s->part_bytes / fsdpc_dtype_size(dtype),
        .data = fsdpc_buffer_at(f->buffer, s->start),
        .owner = f->buffer};
    return s->part_bytes > 0;
}

// Ends the flight's work on its side stream, if it is on one.
static fsdpc_status mark(fsdpc_flight *f, fsdpc_error *error) {
    const fsdpc_device *side = f->on;
    f->on = f->transport->device;
    return side == f->on ? FSDPC_OK : side->mark(side, &f->done, error);
}

fsdpc_status fsdpc_flight_hand_over(fsdpc_flight *f, void **job, fsdpc_status status,
                                    fsdpc_error *error) {
    if (status == FSDPC_OK)
        status = mark(f, error);
    if (status != FSDPC_OK)
        return fsdpc_flight_retire(f, status, error);
    *job = f;
    return FSDPC_OK;
}

fsdpc_status fsdpc_flight_arrive(fsdpc_flight *f, fsdpc_error *error) {
    fsdpc_staged *transport = f->transport;
    FSDPC_TRY(mark(f, error));
    double began = fsdpc_now();
    fsdpc_status status = FSDPC_OK;
    if (f->done)
        status = transport->device->await(transport->device, f->done, error);
    else if (f->awaits_fabric)
        status = transport->fabric->wait(transport->fabric, f->work, error);
    transport->table.waited += fsdpc_now() - began;
    f->done = NULL;
    f->awaits_fabric = false;
    return status;
}

fsdpc_status fsdpc_flight_retire(fsdpc_flight *f, fsdpc_status status, fsdpc_error *error) {
    if (!f)
        return status;
    const fsdpc_device *device = f->transport->device;
    fsdpc_error later;
    fsdpc_error *report = status == FSDPC_OK ? error : &later;
    fsdpc_status ended = fsdpc_flight_arrive(f, report);
    if (ended == FSDPC_OK && device->follow)
        ended = device->follow(device, f->stream, report);
    fsdpc_buffer_release(f->results);
    fsdpc_buffer_release(f->buffer);
    free(f->stage);
    free(f);
    return status == FSDPC_OK ? ended : status;
}
