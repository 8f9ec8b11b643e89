// The step: what each event in a forward or a backward means for a model's buckets.
//
// The host reports events. This decides what is gathered, kept, freed and reduced, and in which
// order, and calls the host for all that needs tensors. A call to the host may report further
// events, or give a unit other members or another model, so nothing that an event has reached may
// be freed before it returns.
#pragma once

#include "core/bucket.h"
#include "core/order.h"

typedef struct fsdpc_member fsdpc_member;
typedef struct fsdpc_unit fsdpc_unit;
typedef struct fsdpc_model fsdpc_model;

typedef enum fsdpc_reshard {
    FSDPC_RESHARD_UNLESS_ROOT,
    FSDPC_RESHARD_ALWAYS,
    FSDPC_RESHARD_NEVER,
    FSDPC_RESHARD_TO_NEIGHBOURS,
} fsdpc_reshard;

typedef enum fsdpc_parting {
    FSDPC_FOR_GOOD,
    FSDPC_FOR_NOW,       // a graph may have saved the parameters, so they stay as they are
    FSDPC_TO_NEIGHBOURS, // the same, and the neighbours keep a share each
} fsdpc_parting;

// What a call of a unit has left behind. The middle two may be combined.
typedef enum fsdpc_outcome {
    FSDPC_NO_GRAPH = 0,     // no backward will come of it
    FSDPC_MARKED_GRAPH = 1, // its backward will announce itself
    FSDPC_HIDDEN_GRAPH = 2, // its backward may come unannounced
    FSDPC_RECOMPUTED = 4,   // a backward is about to use it
    FSDPC_RAISED = 8,       // no graph either, and it may have been cut short
} fsdpc_outcome;

// What a reduction takes.
typedef enum fsdpc_share {
    FSDPC_ARRIVED,    // the gradients that have arrived
    FSDPC_WITH_GRAPH, // the same, in a backward that builds a graph
    FSDPC_NOTHING,    // it serves other ranks
} fsdpc_share;

typedef struct fsdpc_units {
    fsdpc_unit **at;
    int count;
} fsdpc_units;

// The buckets of this rank that may be meant by another's request.
typedef struct fsdpc_search {
    const fsdpc_comm *comm;
    const fsdpc_request *request;
    fsdpc_model *asker; // the one that this rank is in
    int count, best;    // how many have the best claim, and how good that is
    fsdpc_unit *unit;
    fsdpc_member *member;
    fsdpc_bucket *bucket;
} fsdpc_search;

// What needs torch. A host keeps the cause of its own failures.
typedef struct fsdpc_step_host {
    // Catches up with the user's changes, and connects. Says whether any shard was written.
    fsdpc_status (*refresh)(fsdpc_member *, bool *written);
    // Only says whether any shard was written, and only connects.
    fsdpc_status (*peek)(fsdpc_member *, bool *written);
    fsdpc_status (*connect)(fsdpc_member *);
    // Builds the parameters to gather into. If a gather is `starting`, gives it what it reads.
    fsdpc_status (*offer)(fsdpc_member *, bool starting);
    // Gives the copy its memory.
    fsdpc_status (*allocate)(fsdpc_member *);
    // These call the function of bucket.h. The second also waits.
    fsdpc_status (*prefetch)(fsdpc_member *, fsdpc_operation purpose, bool ahead);
    fsdpc_status (*gather)(fsdpc_member *, fsdpc_operation purpose);
    // Says whether the shards differ from the copy, by writes that only their values show.
    fsdpc_status (*compare)(fsdpc_member *, bool *differ);
    // These three put the copy, or the shards, into the modules, and set `face`.
    fsdpc_status (*show)(fsdpc_member *, fsdpc_operation purpose, bool fresh);
    fsdpc_status (*lend)(fsdpc_member *, bool openly);
    fsdpc_status (*recall)(fsdpc_member *);
    // Releases the bucket, and frees the copy. It is also called after a failure.
    fsdpc_status (*release)(fsdpc_member *, fsdpc_parting);
    // Says whether any gradient has arrived.
    fsdpc_status (*has_gradients)(fsdpc_member *, bool *found);
    // Hands the bucket its gradients.
    fsdpc_status (*start_reduction)(fsdpc_member *, fsdpc_share);
    // Waits for the first stage, and starts the second; or serves that alone.
    fsdpc_status (*start_replicas)(fsdpc_member *, bool serves);
    // Waits for the last stage, and delivers the results.
    fsdpc_status (*deliver)(fsdpc_member *);
    // Runs the hooks of the shards that have been given a gradient since the last call.
    fsdpc_status (*run_hooks)(fsdpc_member *);
    // Resets the bucket, and drops the gradients that have arrived.
    fsdpc_status (*discard)(fsdpc_member *, bool also_unsynced);

    // These two call the function of bucket.h. `bucket` is one of the member's.
    fsdpc_status (*vote)(fsdpc_member *, fsdpc_bucket *bucket, fsdpc_turn *);
    fsdpc_status (*serve_gather)(fsdpc_member *, fsdpc_operation purpose);
    // Calls fsdpc_search_in for the units of all its models.
    fsdpc_status (*search)(fsdpc_model *, fsdpc_search *);
    // Comes before a unit serves while `asker` waits. It may give the unit another model.
    fsdpc_status (*volunteer)(fsdpc_model *asker, fsdpc_unit *, const fsdpc_request *);
    // Forgets the cause of its last failure, unless that was an interrupt. Says whether it has.
    bool (*forgive)(void);

    // Comes before a forward that this unit leads, or before the user gathers it.
    fsdpc_status (*prepare)(fsdpc_unit *, fsdpc_operation purpose);
    // Comes after a forward that has left no graph.
    fsdpc_status (*conclude)(fsdpc_model *);
    // Has the running backward report its end, once.
    fsdpc_status (*join)(fsdpc_model *);
} fsdpc_step_host;

// The circumstances of an event, and the message if the step itself fails.
typedef struct fsdpc_event {
    const fsdpc_step_host *host;
    bool in_backward;
    bool records; // autograd does, so a backward builds a graph
    fsdpc_error error;
} fsdpc_event;

// What a bucket's modules hold.
typedef enum fsdpc_face {
    FSDPC_SHARDS,
    FSDPC_SHOWN,       // the copy, for the unit's own forward or backward
    FSDPC_LENT,        // the shards, but as attributes the copy, which has outlasted that
    FSDPC_LENT_OPENLY, // the copy, because the user has asked for it
} fsdpc_face;

// In the three structures below, the host sets the first part and the step the second. All zeros is
// where that begins.

// A bucket's part in its unit's step.
struct fsdpc_member {
    fsdpc_bucket *gatherer, *reducer; // mostly the same
    fsdpc_reshard reshard_after_forward;
    fsdpc_face face;
    bool connected;
    bool guessed; // a forward prefetches it without being told to

    bool awaits_backward; // the copy has stayed since a forward with a graph
    bool swapped;         // it has had other values since that forward
    bool due;             // a backward may yet bring gradients
    bool owing;           // it is about to start a reduction
    bool early;       // the last one that it started may not be every rank's last of its backward
    bool behind;      // some rank may hold gradients that no reduction has taken
    int64_t voted_in; // the last pass of its model in which it has asked for a collective
    int uses;         // that backward has yet to pass. Below 0, as in a retained graph, unknown.
};

struct fsdpc_unit {
    fsdpc_model *model;
    int number; // in that
    fsdpc_member **members;
    int count;
    fsdpc_units ahead[2]; // what the user wants prefetched in its forward, and in its backward
    int modules;
    bool *called; // room for a flag for each module
    bool root;
    bool encloses;          // other units
    uint32_t steps, undone; // as in a subject
    bool reshard_after_backward, gathers_in_backward;
    bool guessed;   // as for a member
    bool hooked;    // the user's hook must see the sum of a backward's reductions
    bool suspended; // its modules are plain ones for now

    int calls; // that are open, one inside the other
    // A visit is one use of the unit. For a list of modules, it spans a call of each.
    bool visited;
    int uncalled;
    fsdpc_outcome outcome;
    bool asked;            // the user has asked for the copy, and has yet to wait for it
    bool expecting;        // the running backward knows that it must reduce the unit
    bool halved;           // see fsdpc_begin_half
    int led_visits;        // in the last forward that it has led to the end
    fsdpc_order orders[2]; // of the forwards that it leads, and of the backwards
};

typedef struct fsdpc_visit {
    fsdpc_unit *unit;
    int64_t began; // on a clock that ticks for every visit and mark
    bool inputs;   // any of them needs a gradient
    void *token;   // the host's
} fsdpc_visit;

// An array that grows.
#define FSDPC_LIST(type)                                                                           \
    struct {                                                                                       \
        type *at;                                                                                  \
        int count, capacity;                                                                       \
    }

typedef struct fsdpc_flying {
    fsdpc_unit *unit;
    fsdpc_member *member;
    int64_t turn; // the members that start together share it
} fsdpc_flying;

struct fsdpc_model {
    fsdpc_units units; // each parent before its children
    int limit;         // how many units' reductions may be in their first stage

    // The running backward is for chosen tensors only, and so far no parameter was among them. The
    // host sets this as it joins. Such a backward is no step's, and any rank may run it alone.
    bool is_selective;
    // The root's forwards with autograd and sync, since the last such backward; and those
    // unreached.
    int forwards, unreached;

    fsdpc_unit *lead;  // whose call is the outermost of the running forward
    bool training;     // the last forward began with autograd recording
    bool unfinished;   // a visit to a list of modules may be open between two of them
    bool unsynced;     // a bucket may hold gradients that no reduction has taken
    int64_t passes;    // that have ended
    int led_visits;    // in the running forward
    fsdpc_phase phase; // of the running backward, once it has reached the model

    bool serial; // no gather can run beside compute, so none is started early
    bool forward_gathers;
    fsdpc_unit *backward_lead, *guess;
    FSDPC_LIST(fsdpc_unit *) prefetched;

    FSDPC_LIST(fsdpc_visit) visits; // that backward is in
    int64_t turns;
    FSDPC_LIST(fsdpc_flying) first;   // reductions among the shards
    FSDPC_LIST(fsdpc_flying) second;  // over the replicas; they may last until backward ends
    FSDPC_LIST(fsdpc_member *) early; // whose hooks wait for that
};

// Gives a unit its place in a model, and forgets what it has learnt in another.
void fsdpc_unit_join(fsdpc_unit *, fsdpc_model *, int number);
void fsdpc_unit_clear(fsdpc_unit *);
void fsdpc_model_clear(fsdpc_model *);

// ---- Outside a pass

// Lets the host catch up with one bucket's shards, as before a gather.
fsdpc_status fsdpc_catch_up(fsdpc_member *, fsdpc_operation purpose, fsdpc_event *);

// Gives up one bucket's copy, or all of a unit's.
fsdpc_status fsdpc_drop_copy(fsdpc_member *, bool until_backward, fsdpc_event *);
fsdpc_status fsdpc_reshard_unit(fsdpc_unit *, fsdpc_event *);

// The user asks for the copy, and then waits for it.
fsdpc_status fsdpc_start_unshard(fsdpc_unit *, fsdpc_event *);
fsdpc_status fsdpc_finish_unshard(fsdpc_unit *, fsdpc_event *);

// Whether any of its buckets is gathered, or being gathered.
bool fsdpc_has_copy(const fsdpc_unit *);

// Whether the unit stays gathered from a forward until its backward.
bool fsdpc_stays_gathered(const fsdpc_unit *, const fsdpc_member *);

// ---- Ranks that do different work. Any event that communicates may serve other ranks meanwhile.

void fsdpc_search_in(fsdpc_units, fsdpc_search *);

// Collective. Serves until no rank wants a gather for forward, as before a collective of the
// host's.
fsdpc_status fsdpc_await_forward(fsdpc_unit *, fsdpc_member *, fsdpc_event *);

// Collective. Serves until every rank is here.
fsdpc_status fsdpc_await_join(fsdpc_units, fsdpc_event *);

// ---- Forward

// What a call is. Without any of these, it is inside another of the unit, or that is suspended.
typedef enum fsdpc_entry {
    FSDPC_VISITS = 1, // it is part of a visit
    FSDPC_FIRST = 2,  // which it begins
    FSDPC_LEADS = 4,  // it also begins the model's forward
} fsdpc_entry;

// Comes before each call is counted, and may give the unit another model.
fsdpc_status fsdpc_approach(fsdpc_unit *, fsdpc_event *);

// The call is open even if this fails, so fsdpc_leave_forward must follow.
fsdpc_status fsdpc_enter_forward(fsdpc_unit *, fsdpc_entry *, fsdpc_event *);

// The open visit need not wait for a call of this module.
void fsdpc_pass_over(fsdpc_unit *, int module);

// `module` numbers the one that was called. With -1, the call was a visit by itself.
fsdpc_status fsdpc_leave_forward(fsdpc_unit *, int module, fsdpc_outcome, fsdpc_event *);

// The open calls will never be left, as after Ctrl-C.
fsdpc_status fsdpc_forget_calls(fsdpc_model *, fsdpc_event *);

// Ends a suspension, with the calls that it has left open.
void fsdpc_resume(fsdpc_unit *);

// ---- Backward

// Backward is at an output of a visit, which was marked at `time`; or at an input.
fsdpc_status fsdpc_reach_output(fsdpc_visit, int64_t time, fsdpc_event *);
fsdpc_status fsdpc_reach_input(fsdpc_visit, fsdpc_event *);

// It has reached a parameter by a way that passes no mark; or a use of one, which reads the copy.
fsdpc_status fsdpc_reach_parameter(fsdpc_unit *, fsdpc_event *);
fsdpc_status fsdpc_reach_use(fsdpc_unit *, fsdpc_event *);

// Makes the end of a backward reduce the unit, though none may have reached it.
void fsdpc_begin_backward(fsdpc_unit *);

bool fsdpc_is_in_backward(const fsdpc_unit *);

// Around a pipeline's backward for the inputs or for the weights alone, which has no sync. It looks
// the parameters up in the modules, and adds to their gradients by hand.
fsdpc_status fsdpc_begin_half(fsdpc_unit *, fsdpc_event *);
fsdpc_status fsdpc_end_half(fsdpc_unit *, bool completed, fsdpc_event *);

// Starts the reductions that these units still owe. With `spent`, the backward has freed its graph.
fsdpc_status fsdpc_end_backward(fsdpc_model *, fsdpc_units, bool spent, fsdpc_event *);

// Starts the reduction of what backwards without sync have left.
fsdpc_status fsdpc_sync(fsdpc_unit *, fsdpc_event *);

// Collective. Serves until no rank wants anything more in the backward of these units, which may be
// of several models. Reductions that are served stay open, also in other models.
fsdpc_status fsdpc_await_shards(fsdpc_units, fsdpc_event *);

// Collective, and follows that: ends the first stages, and then does the same for the second ones.
// `units` has every model that has reduced or served, in an order that is alike on all ranks.
fsdpc_status fsdpc_await_replicas(fsdpc_units, fsdpc_event *);

// Waits for every open reduction, and runs the hooks that are left.
fsdpc_status fsdpc_finish_reductions(fsdpc_model *, fsdpc_event *);

// Some rank has had a backward without sync, which this one may have had no part in.
void fsdpc_fall_behind(fsdpc_model *);

// Forgets a backward that failed, in these units. With `alone`, other units' reductions stay open.
fsdpc_status fsdpc_abandon(fsdpc_model *, fsdpc_units, bool also_unsynced, bool alone,
                           fsdpc_event *);
