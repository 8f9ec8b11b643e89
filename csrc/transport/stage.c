#include "transport/stage.h"

#include <stdlib.h>

// NCCL's fast path needs every rank's part aligned.
#define PART_ALIGNMENT 128

fsdpc_stage *fsdpc_stage_create(const fsdpc_plan *plan) {
    fsdpc_stage *stage = calloc(1, sizeof *stage + (size_t)plan->count * sizeof *stage->berths);
    if (stage)
        stage->plan = plan;
    return stage;
}

void fsdpc_stage_arrange(fsdpc_stage *stage) {
    const fsdpc_plan *plan = stage->plan;
    for (int i = 0; i < plan->count; i++) {
        fsdpc_berth *berth = &stage->berths[i];
        int64_t *used = &stage->sections[berth->section].part_bytes;
        berth->offset = *used;
        int64_t numel = fsdpc_shard_numel(&plan->params[i], 0),
                least = plan->params[i].spec.reserved;
        *used += fsdpc_round_up((numel > least ? numel : least) * berth->width, FSDPC_ALIGNMENT);
    }
    for (int s = 0; s < FSDPC_SECTIONS; s++) {
        fsdpc_section *section = &stage->sections[s];
        section->start = stage->bytes;
        section->part_bytes = fsdpc_round_up(section->part_bytes, PART_ALIGNMENT);
        stage->bytes += section->part_bytes * fsdpc_stage_parts(stage, s);
    }
}

int64_t fsdpc_stage_offset(const fsdpc_stage *stage, int index, int rank) {
    const fsdpc_berth *berth = &stage->berths[index];
    const fsdpc_section *section = &stage->sections[berth->section];
    int part = rank % fsdpc_stage_parts(stage, berth->section);
    return section->start + part * section->part_bytes + berth->offset;
}

// A block from `rank`'s part on. It runs over the ranks that hold as much as this one, or, for a
// parameter that is sharded on a later dimension, over this rank's slices.
static fsdpc_block block_at(const fsdpc_stage *stage, int index, int rank, int *ranks) {
    const fsdpc_param *param = &stage->plan->params[index];
    const fsdpc_berth *berth = &stage->berths[index];
    int64_t chunk = param->chunk * param->inner;
    fsdpc_extent extent = fsdpc_locate(param, rank, 0, 0, chunk);
    fsdpc_block block = {.index = index,
                         .count = extent.count,
                         .staged = fsdpc_stage_offset(stage, index, rank),
                         .in_full = extent.in_full};
    *ranks = 1;
    if (param->outer > 1) {
        block.rows = param->outer;
        block.staged_pitch = extent.count * berth->width;
        block.full_pitch = param->rows * param->inner;
        return block;
    }
    if (fsdpc_param_is_replicated(param))
        *ranks = stage->plan->world;
    else if (extent.count == chunk)
        *ranks = (int)(param->rows / param->chunk);
    block.rows = fsdpc_min(*ranks, fsdpc_stage_parts(stage, berth->section));
    block.staged_pitch = stage->sections[berth->section].part_bytes;
    block.full_pitch = fsdpc_param_is_replicated(param) ? 0 : chunk;
    return block;
}

fsdpc_block *fsdpc_stage_blocks(const fsdpc_stage *stage, int *count) {
    const fsdpc_plan *plan = stage->plan;
    size_t most = 1;
    for (int i = 0; i < plan->count; i++)
        most += plan->params[i].outer > 1 ? (size_t)plan->world : 2;
    fsdpc_block *blocks = malloc(most * sizeof *blocks);
    *count = 0;
    for (int i = 0; blocks && i < plan->count; i++)
        for (int rank = 0, ranks; stage->berths[i].width > 0 && rank < plan->world &&
                                  fsdpc_shard_numel(&plan->params[i], rank) > 0;
             rank += ranks)
            blocks[(*count)++] = block_at(stage, i, rank, &ranks);
    return blocks;
}

fsdpc_gap *fsdpc_stage_gaps(const fsdpc_stage *stage, int *count) {
    const fsdpc_plan *plan = stage->plan;
    fsdpc_gap *gaps = malloc((3 * (size_t)plan->count + 1) * sizeof *gaps);
    int64_t ends[FSDPC_SECTIONS]; // of the berth in hand, going backwards
    for (int s = 0; s < FSDPC_SECTIONS; s++)
        ends[s] = stage->sections[s].part_bytes;
    *count = 0;
    for (int i = plan->count - 1; gaps && i >= 0; i--) {
        const fsdpc_berth *berth = &stage->berths[i];
        if (berth->width == 0)
            continue;
        int64_t room = ends[berth->section] - berth->offset, before = -1;
        ends[berth->section] = berth->offset;
        for (int rank = 0; rank < fsdpc_stage_parts(stage, berth->section); rank++) {
            int64_t held = fsdpc_shard_numel(&plan->params[i], rank) * berth->width;
            if (held == before)
                gaps[*count - 1].rows++;
            else
                gaps[(*count)++] =
                    (fsdpc_gap){fsdpc_stage_offset(stage, i, rank) + held, room - held, 1,
                                stage->sections[berth->section].part_bytes};
            before = held;
        }
    }
    return gaps;
}
