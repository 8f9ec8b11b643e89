// Random passes through a random toy. Forward writes a tape, which backward plays from its end, as
// autograd would. Each use of a unit checks its copy.
#pragma once

#include "host.h"

typedef struct node {
    enum { INPUT, USE, HIDDEN_USE, OUTPUT, CHECKPOINT, REENTRANT_CHECKPOINT } kind;
    fsdpc_visit visit;
    int64_t time;
    uint64_t dice; // with which a checkpoint's calls come out the same again
} node;

// What the user knows of a unit, without looking at the step.
typedef struct account {
    int parent;
    fsdpc_visit visit;
    int modules_called; // in that visit, as bits
    int hidden_graphs;
    bool ran; // in this forward
} account;

typedef struct run {
    toy toy;
    uint64_t dice, own_dice; // ranks whose first are the same take the same route
    account accounts[MOST_UNITS];
    node tape[1024];
    int length;
    int64_t clock;
    bool plain;       // each unit is called once, and in the ordinary way
    bool interrupted; // a failure skips the hooks, as Ctrl-C does
    bool untidy;      // a forward that failed may have left copies
} run;

// The setup's seed decides the model, which is the same on all ranks. With TOY_MESHES, it also
// picks a mesh for each member.
run *run_create(test_rank *, bool plain, toy_mesh);
void run_destroy(run *);

int roll(uint64_t *dice, int sides);
bool one_in(run *, int odds); // never, in a plain run
toy_unit *any_unit(run *);
account *account_of(run *, const toy_unit *);

// Checks the unit's copy. With FSDPC_SHARDS, its modules may hold anything.
void compute(toy_unit *, fsdpc_face);

// It also begins a new count of the hooks' runs.
void check_nothing_is_open(toy *);

// Units are skipped, repeated, reordered and checkpointed as the dice fall.
fsdpc_status run_forward(run *, bool records);

void set_sync(toy *, bool sync, bool all_reduce);
fsdpc_status run_backward(run *, bool spent);

// Reduces what backwards without sync have left, as before an optimizer's step.
fsdpc_status run_sync(toy *);
