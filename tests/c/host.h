// A host for core/step.h without torch: a toy model on blocks, which keeps its own account of what
// the step has done, and checks each call as it comes.
#pragma once

#include "block.h"
#include "core/step.h"

enum { MOST_UNITS = 5, MOST_MEMBERS = 2, MOST_MODULES = 2 };

// Each of the three structures begins with the step's, so a cast leads back to it.
typedef struct toy_member {
    fsdpc_member step;
    struct toy *toy;
    block block;
    char name[2];
    int stored;                    // the version that the shards have
    bool written, written_quietly; // since the last refresh; since the last gather began
    bool arrived;                  // a gradient, which no reduction has taken
    bool promised_more;            // its last reduction was said not to be the last
    bool squeezed_in;              // its last reduction was served while the toy was passing on
    bool hooks_due;
    int hook_runs; // in this backward
} toy_member;

typedef struct toy_unit {
    fsdpc_unit step;
    toy_member members[MOST_MEMBERS];
    fsdpc_member *member_list[MOST_MEMBERS];
    fsdpc_unit *ahead[2][MOST_UNITS];
    bool called[MOST_MODULES];
} toy_unit;

typedef struct toy {
    fsdpc_model step;
    test_rank *rank;
    fsdpc_comm alone;
    fsdpc_event event;
    toy_unit units[MOST_UNITS];
    fsdpc_unit *unit_list[MOST_UNITS];
    int countdown;    // to the call that fails; with 0 none does
    int late_gathers; // that no prefetch had started
    int served_gathers, served_reductions;
    // The last vote was for a second stage. Its first still counts towards the limit, so one that
    // is served on the same comm meanwhile comes on top.
    bool passing_on;
    bool joined; // the running backward will report its end
} toy;

#define EACH_MEMBER(member, unit)                                                                  \
    for (toy_member *member = (unit)->members; member < (unit)->members + (unit)->step.count;      \
         member++)
#define EACH_UNIT(unit, toy)                                                                       \
    for (toy_unit *unit = (toy)->units; unit < (toy)->units + (toy)->step.units.count; unit++)

typedef enum toy_mesh {
    // The ranks make up one dimension of a mesh, so any other has a size of one.
    SHARDED,
    WITH_ONE_REPLICA,
    REPLICATED,
    TOY_MESHES,
    HYBRID, // sharded along the rows of the setup's mesh, and replicated along its columns
} toy_mesh;

// The first unit is the root. Settings start as fully_shard's defaults.
void toy_init(toy *, test_rank *);
toy_unit *toy_add_unit(toy *, int modules);
toy_member *toy_add_member(toy_unit *, toy_mesh, fsdpc_reshard);
void toy_clear(toy *);

// Needs a toy called `t` in scope.
#define STEP(call) check((call) == FSDPC_OK, t->event.error.message, __FILE__, __LINE__)

// Sets the circumstances of the events that follow.
fsdpc_event *during(toy *, bool in_backward, bool records);

// Passes the fences of a backward or a sync, and waits for its reductions.
fsdpc_status toy_finish(toy *);
fsdpc_status toy_end_backward(toy *, bool spent);

// Changes the weights. A quiet write shows only in their values.
void toy_write(toy_member *, bool quietly);
