// What step.c and turns.c share. The first decides what this rank wants; the second waits for that
// to be granted, and serves the other ranks meanwhile.
#pragma once

#include "core/step.h"

// The host may change an array during a loop, so each turn reads it afresh.
#define EACH(type, name, array, count)                                                             \
    for (int name##_i = 0, name##_once; (name##_once = name##_i < (count)); name##_i++)            \
        for (type *name = (array)[name##_i]; name##_once; name##_once = 0)
#define EACH_MEMBER(member, unit) EACH(fsdpc_member, member, (unit)->members, (unit)->count)
#define EACH_UNIT(unit, units) EACH(fsdpc_unit, unit, (units).at, (units).count)

// ---- turns.c

// Returns when the bucket, which is one of the member's, has been granted the collective.
fsdpc_status fsdpc_take_turn(fsdpc_unit *, fsdpc_member *, fsdpc_bucket *, fsdpc_turn,
                             fsdpc_event *);

// That of a backward which reduces the member, with the present settings.
fsdpc_phase fsdpc_phase_of_member(const fsdpc_member *);

// The fence at the end of a forward. It is left out if this rank has asked for nothing.
fsdpc_status fsdpc_fence_forward(fsdpc_model *, bool raised, fsdpc_event *);

// Comes at the start of a backward. It tells the ranks whether they can gather from neighbours.
fsdpc_status fsdpc_open_backward(fsdpc_model *, fsdpc_event *);

// ---- step.c

bool fsdpc_is_trainable(const fsdpc_member *);

// As fsdpc_catch_up, but it offers nothing to a gather.
fsdpc_status fsdpc_follow_shards(fsdpc_member *, fsdpc_event *);

// Launches a granted reduction, of either stage, that this rank has not asked for.
fsdpc_status fsdpc_serve_reduction(fsdpc_unit *, fsdpc_member *, fsdpc_bucket *, fsdpc_event *);

fsdpc_status fsdpc_end_first_stages(fsdpc_model *, fsdpc_event *);
