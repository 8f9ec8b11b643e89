// Where a bucket's parameters lie in a staging buffer.
//
// The buffer has a section for each dtype that a collective must tell apart. A section has one part
// for each rank, and a part has room for a whole chunk of each of the section's parameters. A
// common section, for an all-reduce, has one part in all, as has every section of a replicated
// plan. So the buffer of a bucket's replicas is laid out as one rank's parts of the bucket's own.
#pragma once

#include "core/device.h"
#include "core/plan.h"

// Bytes, the four real dtypes, and those again as common sections.
enum { FSDPC_COMMON = FSDPC_F16, FSDPC_SECTIONS = FSDPC_COMMON + FSDPC_F16 + 1 };

static inline bool fsdpc_section_is_common(int section) { return section > FSDPC_COMMON; }

static inline fsdpc_dtype fsdpc_section_dtype(int section) {
    return section ? (fsdpc_dtype)(section - fsdpc_section_is_common(section) * FSDPC_COMMON)
                   : FSDPC_U8;
}

typedef struct fsdpc_section {
    int64_t start, part_bytes;
} fsdpc_section;

typedef struct fsdpc_berth {
    int64_t width; // bytes per element, or 0 if the parameter is left out
    int section;
    int64_t offset; // within a part
} fsdpc_berth;

typedef struct fsdpc_stage {
    const fsdpc_plan *plan;
    fsdpc_section sections[FSDPC_SECTIONS];
    int64_t bytes;
    fsdpc_berth berths[];
} fsdpc_stage;

// The caller sets each berth's width and section, calls fsdpc_stage_arrange, and later free().
fsdpc_stage *fsdpc_stage_create(const fsdpc_plan *);
void fsdpc_stage_arrange(fsdpc_stage *);

static inline int fsdpc_stage_parts(const fsdpc_stage *stage, int section) {
    return fsdpc_section_is_common(section) || stage->plan->replicated ? 1 : stage->plan->world;
}

// Where a rank's shard of a parameter begins. It lies there as it does in the flat buffer.
int64_t fsdpc_stage_offset(const fsdpc_stage *, int index, int rank);

// Equal runs of a whole parameter, and their places in the buffer.
typedef struct fsdpc_block {
    int index;
    int64_t rows, count;
    int64_t staged, staged_pitch; // bytes
    int64_t in_full, full_pitch;  // elements
} fsdpc_block;

// The blocks that tie every rank's part to the whole parameters, for free(); NULL if out of memory.
// For a parameter sharded on its first dimension there are two at most, however many ranks there
// are.
fsdpc_block *fsdpc_stage_blocks(const fsdpc_stage *, int *count);

// Equal stretches of the buffer, in consecutive parts, that no block covers.
typedef struct fsdpc_gap {
    int64_t staged, bytes, rows, pitch;
} fsdpc_gap;

// All of them, for free(); NULL if out of memory. A parameter has three at most.
fsdpc_gap *fsdpc_stage_gaps(const fsdpc_stage *, int *count);
