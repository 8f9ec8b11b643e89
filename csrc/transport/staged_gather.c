// The staged transport's gather: cast this rank's shards, all-gather them, and copy into place what
// did not arrive there.
#include "transport/flight.h"

#include <stdlib.h>

// Whether all of the job is queued at its start, which leaves the finish only a wait.
static bool is_direct(const fsdpc_flight *f) {
    return fsdpc_gathers_in_place(&f->transport->table, f->stage->plan);
}

static bool unpacks_at_start(const fsdpc_flight *f) {
    return is_direct(f) && !f->transport->fabric->wait;
}

static fsdpc_status pack_and_launch(fsdpc_flight *f, const fsdpc_gather *job, fsdpc_copy *copies,
                                    fsdpc_collective *collectives, fsdpc_error *error) {
    const fsdpc_plan *plan = job->plan;
    for (int i = 0; i < plan->count; i++)
        if (!is_direct(f) || !plan->params[i].direct)
            f->stage->berths[i].width = fsdpc_dtype_size(plan->params[i].compute);
    fsdpc_stage_arrange(f->stage);
    FSDPC_TRY(fsdpc_buffer_create(f->on, f->stage->bytes, &f->buffer, error));

    int count = fsdpc_flight_section(f, 0, FSDPC_PATTERN_ALL_GATHER, collectives);
    for (int i = 0; i < plan->count; i++) {
        const fsdpc_param *param = &plan->params[i];
        copies[i] = (fsdpc_copy){
            .to = fsdpc_buffer_at(f->buffer, fsdpc_stage_offset(f->stage, i, plan->rank)),
            .from = job->shards + param->shard_offset,
            .to_dtype = param->compute,
            .from_dtype = param->spec.master,
            .count = fsdpc_shard_numel(param, plan->rank)};
        if (f->stage->berths[i].width == 0) {
            char *whole = job->gathered + param->gathered_offset;
            copies[i].to = whole + plan->rank * fsdpc_chunk_bytes(param);
            collectives[count++] = (fsdpc_collective){.pattern = FSDPC_PATTERN_ALL_GATHER,
                                                      .dtype = FSDPC_U8,
                                                      .count = fsdpc_chunk_bytes(param),
                                                      .data = whole};
        }
    }
    FSDPC_TRY(fsdpc_flight_branch(f, FSDPC_SHARDS_SIDE, error));
    FSDPC_TRY(f->on->pack(f->on, copies, plan->count, error));
    return fsdpc_flight_launch(f, collectives, count, job->label, error);
}

static fsdpc_status unpack(const fsdpc_flight *f, const fsdpc_gather *job, fsdpc_error *error) {
    int count;
    fsdpc_block *blocks = fsdpc_stage_blocks(f->stage, &count);
    fsdpc_copy *copies = blocks ? calloc((size_t)count + 1, sizeof *copies) : NULL;
    for (int b = 0; copies && b < count; b++) {
        const fsdpc_block *block = &blocks[b];
        const fsdpc_param *param = &job->plan->params[block->index];
        fsdpc_dtype dtype = param->compute;
        int64_t rows = fsdpc_param_is_replicated(param) ? 1 : block->rows; // all use rank 0's copy
        copies[b] = (fsdpc_copy){
            .to = fsdpc_element(job->gathered + param->gathered_offset, dtype, block->in_full),
            .from = fsdpc_buffer_at(f->buffer, block->staged),
            .to_dtype = dtype,
            .from_dtype = dtype,
            .count = block->count,
            .streaming = job->plan->gathered_bytes > FSDPC_CACHED_BYTES,
            .repeat = {rows, block->full_pitch * fsdpc_dtype_size(dtype), block->staged_pitch}};
    }
    fsdpc_status status =
        copies ? f->on->pack(f->on, copies, count, error) : fsdpc_no_memory(error);
    free(copies);
    free(blocks);
    return status;
}

fsdpc_status fsdpc_staged_start_gather(fsdpc_transport *table, fsdpc_gather *job,
                                       fsdpc_error *error) {
    fsdpc_flight *f;
    fsdpc_status status = fsdpc_flight_create((fsdpc_staged *)table, job->plan, &f, error);
    fsdpc_copy *copies = calloc((size_t)job->plan->count, sizeof *copies);
    fsdpc_collective *collectives = calloc((size_t)job->plan->count + 1, sizeof *collectives);
    if (status == FSDPC_OK)
        status = copies && collectives ? pack_and_launch(f, job, copies, collectives, error)
                                       : fsdpc_no_memory(error);
    if (status == FSDPC_OK && unpacks_at_start(f))
        status = unpack(f, job, error);
    free(collectives);
    free(copies);
    return fsdpc_flight_hand_over(f, &job->flight, status, error);
}

fsdpc_status fsdpc_staged_finish_gather(fsdpc_transport *table, const fsdpc_gather *job,
                                        fsdpc_error *error) {
    (void)table;
    fsdpc_flight *f = job->flight;
    fsdpc_status status = fsdpc_flight_arrive(f, error);
    if (status == FSDPC_OK && !unpacks_at_start(f))
        status = unpack(f, job, error);
    return fsdpc_flight_retire(f, status, error);
}
