// A unit's life, from top to bottom: its copy, the gathers ahead of it, its forward, its reductions
// and its backward.
#include "core/step.h"

#include <stdlib.h>
#include <string.h>

#include "core/turns.h"

enum { FORWARD, BACKWARD };

// For an FSDPC_LIST. APPEND returns from its caller if memory runs out.
#define APPEND(list, item, event)                                                                  \
    do {                                                                                           \
        if ((list).count == (list).capacity) {                                                     \
            int capacity_ = 2 * (list).capacity + 4;                                               \
            void *at_ = realloc((list).at, (size_t)capacity_ * sizeof *(list).at);                 \
            if (!at_)                                                                              \
                return fsdpc_no_memory(&(event)->error);                                           \
            (list).at = at_;                                                                       \
            (list).capacity = capacity_;                                                           \
        }                                                                                          \
        (list).at[(list).count++] = (item);                                                        \
    } while (0)
#define REMOVE(list, index)                                                                        \
    memmove(&(list).at[index], &(list).at[(index) + 1],                                            \
            (size_t)(--(list).count - (index)) * sizeof *(list).at)

void fsdpc_unit_join(fsdpc_unit *unit, fsdpc_model *model, int number) {
    fsdpc_unit_clear(unit);
    unit->model = model;
    unit->number = number;
}

void fsdpc_unit_clear(fsdpc_unit *unit) {
    fsdpc_order_clear(&unit->orders[FORWARD]);
    fsdpc_order_clear(&unit->orders[BACKWARD]);
}

void fsdpc_model_clear(fsdpc_model *model) {
    free(model->prefetched.at);
    free(model->visits.at);
    free(model->first.at);
    free(model->second.at);
    free(model->early.at);
    *model = (fsdpc_model){0};
}

// ---- A bucket's copy

static bool is_gathering(const fsdpc_member *member) {
    return fsdpc_bucket_is_gathering(member->gatherer);
}

static bool overlaps(const fsdpc_member *member) { return fsdpc_bucket_overlaps(member->gatherer); }

static bool is_shown(const fsdpc_member *member) { return member->face == FSDPC_SHOWN; }

bool fsdpc_is_trainable(const fsdpc_member *member) {
    const fsdpc_plan *plan = member->reducer->plan;
    for (int i = 0; i < plan->count; i++)
        if (plan->params[i].spec.trainable)
            return true;
    return false;
}

static bool any(const fsdpc_unit *unit, bool (*is)(const fsdpc_member *)) {
    EACH_MEMBER (member, unit)
        if (is(member))
            return true;
    return false;
}

static bool is_hidden(const fsdpc_member *member) { return !is_shown(member); }

static bool is_missing(const fsdpc_member *member) {
    return !is_shown(member) || !member->gatherer->gathered;
}

static bool has_copy(const fsdpc_member *member) {
    return member->gatherer->gathered || is_gathering(member);
}

bool fsdpc_has_copy(const fsdpc_unit *unit) { return any(unit, has_copy); }

static bool needs_gather(const fsdpc_member *member, fsdpc_operation purpose) {
    // A copy that merely waits for its backward is stale if the shards were written since.
    const fsdpc_bucket *bucket = member->gatherer;
    return !bucket->gathered || (purpose != FSDPC_GATHER_FOR_BACKWARD && !bucket->holds.kept);
}

static fsdpc_status recall(fsdpc_member *member, fsdpc_event *event) {
    return member->face == FSDPC_SHARDS ? FSDPC_OK : event->host->recall(member);
}

fsdpc_status fsdpc_follow_shards(fsdpc_member *member, fsdpc_event *event) {
    bool written;
    FSDPC_TRY(recall(member, event));
    FSDPC_TRY(event->host->refresh(member, &written));
    if (written) {
        member->gatherer->subject.written = true;
        member->swapped = member->awaits_backward;
        if (is_gathering(member))
            FSDPC_TRY(event->host->release(member, FSDPC_FOR_NOW));
        fsdpc_bucket_outdate(member->gatherer);
    }
    return FSDPC_OK;
}

fsdpc_status fsdpc_catch_up(fsdpc_member *member, fsdpc_operation purpose, fsdpc_event *event) {
    FSDPC_TRY(fsdpc_follow_shards(member, event));
    return event->host->offer(member, needs_gather(member, purpose) && !is_gathering(member));
}

fsdpc_status fsdpc_drop_copy(fsdpc_member *member, bool until_backward, fsdpc_event *event) {
    FSDPC_TRY(recall(member, event));
    member->awaits_backward = member->swapped = false;
    bool shares = member->reshard_after_forward == FSDPC_RESHARD_TO_NEIGHBOURS;
    return event->host->release(member, !until_backward ? FSDPC_FOR_GOOD
                                        : shares        ? FSDPC_TO_NEIGHBOURS
                                                        : FSDPC_FOR_NOW);
}

fsdpc_status fsdpc_reshard_unit(fsdpc_unit *unit, fsdpc_event *event) {
    unit->asked = false;
    if (event->in_backward && unit->expecting) // that may yet read the copy
        return FSDPC_OK;
    EACH_MEMBER (member, unit)
        FSDPC_TRY(fsdpc_drop_copy(member, false, event));
    return FSDPC_OK;
}

// When the result of a gather is needed.
typedef enum urgency { AHEAD, SOON, NOW } urgency;

// Starts a gather unless one is open, and waits for it if it is needed now. The memory comes before
// the vote, so that a rank which lacks it has promised nothing.
static fsdpc_status launch_gather(fsdpc_unit *unit, fsdpc_member *member, fsdpc_operation purpose,
                                  urgency when, fsdpc_event *event) {
    const fsdpc_step_host *host = event->host;
    fsdpc_bucket *bucket = member->gatherer;
    if (when == NOW || fsdpc_bucket_gathers_in_place(bucket, purpose))
        FSDPC_TRY(host->allocate(member));
    bool starts = !is_gathering(member) && bucket->plan->count &&
                  fsdpc_bucket_gatherer(bucket, purpose) == bucket &&
                  (when == NOW || fsdpc_bucket_transport(bucket)->start_gather);
    fsdpc_turn turn = {.operation = purpose,
                       .evaluates = purpose == FSDPC_GATHER_FOR_FORWARD && !unit->model->training};
    if (purpose == FSDPC_GATHER_FOR_BACKWARD) {
        turn.phase = unit->model->phase ? unit->model->phase : FSDPC_IN_BACKWARD;
        turn.ahead = when == AHEAD;
    }
    if (starts)
        FSDPC_TRY(fsdpc_take_turn(unit, member, bucket, turn, event));
    fsdpc_status status = when == NOW ? host->gather(member, purpose)
                                      : host->prefetch(member, purpose, when == AHEAD);
    fsdpc_forgo(bucket->comm, &bucket->subject, purpose);
    return status;
}

// Starts a gather that compute can overlap.
static fsdpc_status start_gather(fsdpc_unit *unit, fsdpc_member *member, fsdpc_operation purpose,
                                 urgency when, fsdpc_event *event) {
    if (!overlaps(member) || is_gathering(member) || !needs_gather(member, purpose))
        return FSDPC_OK;
    FSDPC_TRY(fsdpc_catch_up(member, purpose, event));
    return launch_gather(unit, member, purpose, when, event);
}

// ---- Prefetching: each unit starts the gather of the one that came next in the last such pass.
// A pass is known by its direction and its first unit. With a loss in chunks, the head's backwards
// then do not displace the model's.

static fsdpc_status prefetch(fsdpc_unit *unit, fsdpc_operation purpose, fsdpc_unit *asker,
                             fsdpc_event *event) {
    if (unit->asked || unit->calls || unit->suspended ||
        (purpose == FSDPC_GATHER_FOR_BACKWARD && !unit->gathers_in_backward))
        return FSDPC_OK;
    EACH_MEMBER (member, unit)
        if (!member->gatherer->gathered) {
            APPEND(asker->model->prefetched, unit, event);
            FSDPC_TRY(start_gather(unit, member, purpose, AHEAD, event));
        }
    return FSDPC_OK;
}

static fsdpc_status cancel_prefetch(fsdpc_unit *unit, fsdpc_event *event) {
    EACH_MEMBER (member, unit)
        if (is_gathering(member) && !unit->asked)
            FSDPC_TRY(fsdpc_drop_copy(member, false, event));
    return FSDPC_OK;
}

// After a failure, which stays the one to report.
static void close_gathers(fsdpc_unit *unit, fsdpc_event *event) {
    EACH_MEMBER (member, unit)
        if (is_gathering(member) && !unit->asked)
            event->host->release(member, FSDPC_FOR_GOOD);
}

// Comes before the unit's own gather, so that a wrong guess has given its memory back.
static fsdpc_status check_guess(fsdpc_unit *unit, fsdpc_event *event) {
    fsdpc_unit *guess = unit->model->guess;
    bool is_wrong = guess && guess != unit;
    if (is_wrong && !any(unit, overlaps)) // a forward's order leaves such units out
        return FSDPC_OK;
    unit->model->guess = NULL;
    return is_wrong ? cancel_prefetch(guess, event) : FSDPC_OK;
}

static bool may_guess_in_forward(const fsdpc_unit *unit, const fsdpc_unit *next) {
    // A frozen unit may be a moving average, which forward updates before it calls it.
    bool is_average = any(unit, fsdpc_is_trainable) && !any(next, fsdpc_is_trainable);
    return !is_average && next->guessed && next->count && next->members[0]->guessed;
}

static fsdpc_status look_ahead(fsdpc_unit *unit, int direction, fsdpc_event *event) {
    fsdpc_model *model = unit->model;
    fsdpc_operation purpose = direction ? FSDPC_GATHER_FOR_BACKWARD : FSDPC_GATHER_FOR_FORWARD;
    if (direction == BACKWARD && !model->backward_lead)
        model->backward_lead = unit;
    fsdpc_unit *lead = direction == BACKWARD ? model->backward_lead : model->lead;
    int next = -1;
    // A unit that is kept gathered may run on some ranks only, so it must not sway the guesses.
    if (lead && (direction == BACKWARD || any(unit, is_gathering))) {
        FSDPC_TRY(fsdpc_order_visit(&lead->orders[direction], unit->number, &next, &event->error));
        model->forward_gathers |= direction == FORWARD;
    }
    EACH_UNIT (chosen, unit->ahead[direction])
        FSDPC_TRY(prefetch(chosen, purpose, unit, event));
    if (unit->ahead[direction].count || next < 0 || next >= model->units.count)
        return FSDPC_OK;
    fsdpc_unit *guess = model->units.at[next];
    if (direction == FORWARD && !may_guess_in_forward(unit, guess))
        return FSDPC_OK;
    model->guess = guess;
    return prefetch(guess, purpose, unit, event);
}

// The shards may change after a pass, so no gather may stay open.
static fsdpc_status end_pass(fsdpc_model *model, fsdpc_unit *lead, int direction,
                             fsdpc_event *event) {
    if (lead && (direction == BACKWARD || model->forward_gathers))
        fsdpc_order_end_pass(&lead->orders[direction]);
    if (direction == BACKWARD)
        model->backward_lead = NULL;
    else if (lead)
        model->forward_gathers = false;
    model->guess = NULL;
    while (model->prefetched.count)
        FSDPC_TRY(cancel_prefetch(model->prefetched.at[--model->prefetched.count], event));
    return FSDPC_OK;
}

// ---- A unit's copy

// Gives the modules their gathered parameters. The unit's forward may look ahead meanwhile.
static fsdpc_status gather_member(fsdpc_unit *unit, fsdpc_member *member, fsdpc_operation purpose,
                                  bool looks_ahead, fsdpc_event *event) {
    const fsdpc_step_host *host = event->host;
    FSDPC_TRY(fsdpc_catch_up(member, purpose, event));
    bool fresh = needs_gather(member, purpose), differs;
    if (looks_ahead && fresh && overlaps(member))
        FSDPC_TRY(launch_gather(unit, member, purpose, SOON, event));
    if (looks_ahead && (!fresh || is_gathering(member)))
        FSDPC_TRY(look_ahead(unit, FORWARD, event));
    if (fresh)
        FSDPC_TRY(launch_gather(unit, member, purpose, NOW, event));
    FSDPC_TRY(host->compare(member, &differs));
    if (!differs)
        return host->show(member, purpose, fresh);
    fsdpc_bucket_outdate(member->gatherer);
    return gather_member(unit, member, purpose, false, event);
}

static fsdpc_status gather_members(fsdpc_unit *unit, fsdpc_operation purpose, bool looks_ahead,
                                   fsdpc_event *event) {
    if (unit->count > 1)
        EACH_MEMBER (member, unit)
            FSDPC_TRY(start_gather(unit, member, purpose, SOON, event));
    for (int i = 0; i < unit->count; i++)
        FSDPC_TRY(gather_member(unit, unit->members[i], purpose,
                                looks_ahead && i == unit->count - 1, event));
    return FSDPC_OK;
}

static fsdpc_status gather(fsdpc_unit *unit, fsdpc_operation purpose, bool looks_ahead,
                           fsdpc_event *event) {
    if (unit->suspended)
        return fsdpc_fail(&event->error, FSDPC_BAD_USAGE,
                          "%s is inside fsdpc.gathered; run its backward outside",
                          unit->count ? unit->members[0]->gatherer->subject.name : "a unit");
    fsdpc_status status = gather_members(unit, purpose, looks_ahead, event);
    if (status != FSDPC_OK) {
        close_gathers(unit, event);
    } else if (unit->asked) {
        EACH_MEMBER (member, unit)
            member->gatherer->holds.kept = member->due = true;
        unit->asked = false;
    }
    return status;
}

static fsdpc_status gather_for_backward(fsdpc_unit *unit, fsdpc_event *event) {
    return any(unit, is_missing) ? gather(unit, FSDPC_GATHER_FOR_BACKWARD, false, event) : FSDPC_OK;
}

// What stays gathered after the unit's own use of it is lent.
static fsdpc_status lend(fsdpc_member *member, fsdpc_event *event) {
    return is_shown(member) ? event->host->lend(member, false) : FSDPC_OK;
}

fsdpc_status fsdpc_start_unshard(fsdpc_unit *unit, fsdpc_event *event) {
    if (unit->suspended)
        return FSDPC_OK;
    FSDPC_TRY(event->host->prepare(unit, FSDPC_GATHER_FOR_USER));
    unit->asked = true;
    EACH_MEMBER (member, unit) {
        if (!overlaps(member))
            return fsdpc_finish_unshard(unit, event);
        FSDPC_TRY(start_gather(unit, member, FSDPC_GATHER_FOR_USER, SOON, event));
    }
    return FSDPC_OK;
}

fsdpc_status fsdpc_finish_unshard(fsdpc_unit *unit, fsdpc_event *event) {
    if (!unit->asked)
        return FSDPC_OK;
    FSDPC_TRY(gather(unit, FSDPC_GATHER_FOR_USER, false, event));
    if (!unit->visited && !fsdpc_is_in_backward(unit))
        EACH_MEMBER (member, unit)
            FSDPC_TRY(event->host->lend(member, true));
    return FSDPC_OK;
}

// ---- Forward

static bool would_lead(const fsdpc_unit *unit, const fsdpc_event *event) {
    return !unit->suspended && !event->in_backward && !unit->model->lead;
}

fsdpc_status fsdpc_approach(fsdpc_unit *unit, fsdpc_event *event) {
    return would_lead(unit, event) ? event->host->prepare(unit, FSDPC_GATHER_FOR_FORWARD)
                                   : FSDPC_OK;
}

static fsdpc_status gather_for_call(fsdpc_unit *unit, bool first, fsdpc_event *event) {
    if (event->in_backward) // activation checkpointing
        return fsdpc_reach_use(unit, event);
    if (!first && !any(unit, is_hidden))
        return FSDPC_OK;
    if (!unit->model->serial)
        FSDPC_TRY(check_guess(unit, event));
    return gather(unit, FSDPC_GATHER_FOR_FORWARD, !unit->model->serial, event);
}

fsdpc_status fsdpc_enter_forward(fsdpc_unit *unit, fsdpc_entry *entry, fsdpc_event *event) {
    fsdpc_model *model = unit->model;
    bool leads = would_lead(unit, event), first = !unit->visited;
    if (leads) {
        model->lead = unit;
        model->training = event->records;
        model->led_visits = 0;
    }
    *entry = 0;
    if (unit->calls++ || unit->suspended) {
        fsdpc_operation purpose =
            event->in_backward ? FSDPC_GATHER_FOR_BACKWARD : FSDPC_GATHER_FOR_FORWARD;
        return !unit->suspended && any(unit, is_hidden) ? gather(unit, purpose, false, event)
                                                        : FSDPC_OK;
    }
    *entry = FSDPC_VISITS | (first ? FSDPC_FIRST : 0) | (leads ? FSDPC_LEADS : 0);
    if (first) {
        unit->visited = true;
        unit->outcome = FSDPC_NO_GRAPH;
        unit->uncalled = unit->modules;
        memset(unit->called, 0, (size_t)unit->modules * sizeof *unit->called);
    }
    fsdpc_status status = gather_for_call(unit, first, event);
    model->led_visits += first && status == FSDPC_OK;
    for (int module = 0; first && status != FSDPC_OK && module < unit->modules; module++)
        fsdpc_pass_over(unit, module); // so that another try is a visit of its own
    return status;
}

void fsdpc_pass_over(fsdpc_unit *unit, int module) {
    if (module >= 0 && module < unit->modules && !unit->called[module]) {
        unit->called[module] = true;
        unit->uncalled--;
    }
}

bool fsdpc_stays_gathered(const fsdpc_unit *unit, const fsdpc_member *member) {
    // The root's backward comes first, so releasing it would only gather it again at once.
    return member->reshard_after_forward == FSDPC_RESHARD_NEVER ||
           (member->reshard_after_forward == FSDPC_RESHARD_UNLESS_ROOT && unit->root);
}

static fsdpc_status end_visit(fsdpc_unit *unit, fsdpc_event *event) {
    fsdpc_outcome outcome = unit->outcome;
    unit->visited = false;
    if (unit->uncalled && unit->modules > 1 && outcome == FSDPC_MARKED_GRAPH)
        outcome |= FSDPC_HIDDEN_GRAPH; // the parent may have read the other modules' weights
    bool has_graph = outcome != FSDPC_NO_GRAPH, recomputed = outcome == FSDPC_RECOMPUTED;
    EACH_MEMBER (member, unit) {
        fsdpc_holds *holds = &member->gatherer->holds;
        bool stays = fsdpc_stays_gathered(unit, member);
        // Under a reentrant checkpoint, a forward without a graph has a backward all the same.
        member->uses += !recomputed && (has_graph || unit->model->training);
        // A unit that backward need not gather may be reached on some ranks only; all must reduce.
        member->due |= has_graph && (stays || outcome != FSDPC_MARKED_GRAPH);
        holds->pins += (outcome & FSDPC_HIDDEN_GRAPH) != 0;
        holds->awaited |= stays && outcome & FSDPC_MARKED_GRAPH;
        holds->kept |=
            member->reshard_after_forward == FSDPC_RESHARD_NEVER && member->gatherer->gathered;
        if (recomputed)
            continue;
        if (!stays && !holds->pins) {
            FSDPC_TRY(fsdpc_drop_copy(member, has_graph, event));
        } else {
            member->awaits_backward |= has_graph && is_shown(member);
            FSDPC_TRY(lend(member, event));
        }
    }
    return FSDPC_OK;
}

// A rank that raises before its last unit leaves the others waiting, as it would with any sharding.
// It does not serve them first: they may be stuck in another group, and its error must come out.
static fsdpc_status await_forwards(fsdpc_model *model, fsdpc_unit *lead, bool raised,
                                   fsdpc_event *event) {
    int usual = lead->led_visits ? lead->led_visits : model->units.count;
    if (!raised)
        lead->led_visits = model->led_visits;
    return lead->encloses && (!raised || model->led_visits >= usual)
               ? fsdpc_fence_forward(model, raised, event)
               : FSDPC_OK;
}

static fsdpc_status end_forward(fsdpc_model *model, fsdpc_unit *lead, bool raised,
                                fsdpc_event *event) {
    bool has_graph = lead->outcome != FSDPC_NO_GRAPH;
    if (lead->root && model->training && lead->count && lead->members[0]->reducer->settings.sync) {
        model->forwards++;
        model->unreached += lead->outcome == FSDPC_MARKED_GRAPH;
    }
    for (int i = model->unfinished ? model->units.count : 0; i-- > 0;) {
        fsdpc_unit *unit = model->units.at[i];
        if (unit->visited && !unit->calls)
            FSDPC_TRY(end_visit(unit, event));
    }
    model->unfinished = false;
    FSDPC_TRY(end_pass(model, lead, FORWARD, event));
    FSDPC_TRY(await_forwards(model, lead, raised, event));
    return has_graph ? FSDPC_OK : event->host->conclude(model);
}

fsdpc_status fsdpc_leave_forward(fsdpc_unit *unit, int module, fsdpc_outcome outcome,
                                 fsdpc_event *event) {
    fsdpc_model *model = unit->model;
    if (!unit->calls)
        return FSDPC_OK;
    unit->outcome |= outcome & ~FSDPC_RAISED;
    if (--unit->calls || unit->suspended)
        return FSDPC_OK;
    if (event->in_backward)
        unit->outcome = FSDPC_RECOMPUTED;
    // A reentrant checkpoint will recompute each module of a list as a visit of its own.
    if (unit->modules > 1 && !event->records && !event->in_backward && model->training)
        EACH_MEMBER (member, unit)
            member->uses++;
    fsdpc_pass_over(unit, module);
    fsdpc_status status = FSDPC_OK;
    if (unit->uncalled && module >= 0 && !event->in_backward)
        model->unfinished = true;
    else if (unit->visited)
        status = end_visit(unit, event);
    if (model->lead != unit || event->in_backward)
        return status;
    model->lead = NULL;
    if (status == FSDPC_OK)
        status = end_forward(model, unit, outcome & FSDPC_RAISED, event);
    model->passes++;
    while (model->prefetched.count) // only after a failure
        close_gathers(model->prefetched.at[--model->prefetched.count], event);
    return status;
}

fsdpc_status fsdpc_forget_calls(fsdpc_model *model, fsdpc_event *event) {
    model->lead = NULL;
    model->passes++;
    EACH_UNIT (unit, model->units) {
        unit->calls = 0;
        unit->visited = false;
    }
    return end_pass(model, NULL, FORWARD, event);
}

void fsdpc_resume(fsdpc_unit *unit) {
    unit->suspended = false;
    unit->calls = 0;
}

// ---- Reductions: they start as backward leaves a unit, and finish late. Each holds a buffer.
// Only a granted reduction, or the fence, moves the queue on. So the ranks that share a bucket's
// rows run its second stage, and the user's hooks, at one point, whatever each of them has asked
// for.

static bool is_reducing(const fsdpc_member *member) {
    return fsdpc_bucket_is_reducing(member->reducer);
}

// The shards' hooks run once in a backward, after every rank's last reduction.
static fsdpc_status heed(fsdpc_flying it, const fsdpc_bucket *stage, fsdpc_event *event) {
    if (stage->gradients->more && !it.member->early) {
        it.member->early = true;
        APPEND(it.unit->model->early, it.member, event);
    }
    return FSDPC_OK;
}

static fsdpc_status pass_to_replicas(fsdpc_flying it, fsdpc_event *event) {
    fsdpc_bucket *bucket = it.member->reducer, *replicas = bucket->replicas;
    fsdpc_turn turn = {.operation = FSDPC_REDUCE, .phase = FSDPC_IN_SYNC};
    if (bucket->passes_on)
        FSDPC_TRY(fsdpc_take_turn(it.unit, it.member, replicas, turn, event));
    it.unit->model->unsynced |= !bucket->passes_on;
    fsdpc_status status = event->host->start_replicas(it.member, false);
    fsdpc_forgo(replicas->comm, &replicas->subject, FSDPC_REDUCE);
    return status == FSDPC_OK ? heed(it, replicas, event) : status;
}

static fsdpc_status advance(fsdpc_flying it, fsdpc_event *event) {
    fsdpc_member *member = it.member;
    bool is_first = member->reducer->replicas && member->reducer->reduction.plan;
    FSDPC_TRY(is_first ? pass_to_replicas(it, event) : event->host->deliver(member));
    return is_reducing(member) || member->early ? FSDPC_OK : event->host->run_hooks(member);
}

static fsdpc_status finish(fsdpc_flying it, fsdpc_event *event) {
    while (is_reducing(it.member))
        FSDPC_TRY(advance(it, event));
    return FSDPC_OK;
}

// Goes through the stages that would not run by themselves.
static fsdpc_status take_off(fsdpc_flying it, fsdpc_event *event) {
    while (is_reducing(it.member) && !fsdpc_bucket_is_in_flight(it.member->reducer))
        FSDPC_TRY(advance(it, event));
    return FSDPC_OK;
}

// Ends the first stage of the oldest unit's reductions.
static fsdpc_status retire(fsdpc_model *model, fsdpc_event *event) {
    for (int64_t turn = model->first.at[0].turn;
         model->first.count && model->first.at[0].turn == turn;) {
        fsdpc_flying it = model->first.at[0];
        REMOVE(model->first, 0);
        if (it.member->reducer->reduction.plan)
            FSDPC_TRY(advance(it, event));
        FSDPC_TRY(take_off(it, event));
        if (is_reducing(it.member))
            APPEND(model->second, it, event);
    }
    return FSDPC_OK;
}

fsdpc_status fsdpc_end_first_stages(fsdpc_model *model, fsdpc_event *event) {
    while (model->first.count)
        FSDPC_TRY(retire(model, event));
    return FSDPC_OK;
}

static int count_turns(const fsdpc_model *model) {
    int count = 0;
    for (int i = 0; i < model->first.count; i++)
        count += i == 0 || model->first.at[i].turn != model->first.at[i - 1].turn;
    return count;
}

static bool is_partial(const fsdpc_bucket *bucket) {
    return bucket->replicas && !bucket->passes_on;
}

// Gives a reduction its turn: that of the unit's bucket before, or a new one.
static fsdpc_status make_room(fsdpc_flying *it, fsdpc_event *event) {
    fsdpc_model *model = it->unit->model;
    // The rank that asked for these may have ended them at a fence which this one did not pass.
    while (it->member->reducer->subject.phase == FSDPC_IN_SYNC && model->first.count &&
           is_partial(model->first.at[0].member->reducer))
        FSDPC_TRY(retire(model, event));
    const fsdpc_flying *last = model->first.count ? &model->first.at[model->first.count - 1] : NULL;
    if (last && last->unit == it->unit &&
        last->member->reducer->subject.part < it->member->reducer->subject.part) {
        it->turn = last->turn;
        return FSDPC_OK;
    }
    while (model->first.count && count_turns(model) >= model->limit)
        FSDPC_TRY(retire(model, event));
    it->turn = model->turns++;
    return FSDPC_OK;
}

static fsdpc_status launch_reduction(fsdpc_flying it, fsdpc_share share, bool is_collective,
                                     fsdpc_event *event) {
    fsdpc_member *member = it.member;
    if (is_collective)
        FSDPC_TRY(make_room(&it, event));
    FSDPC_TRY(finish(it, event)); // that of an earlier use in this backward
    member->early = false;
    member->reducer->gradients->more = share == FSDPC_NOTHING || member->uses != 0;
    FSDPC_TRY(event->host->start_reduction(member, share));
    FSDPC_TRY(heed(it, member->reducer, event));
    FSDPC_TRY(take_off(it, event));
    if (member->reducer->reduction.plan)
        APPEND(it.unit->model->first, it, event);
    else if (is_reducing(member))
        APPEND(it.unit->model->second, it, event);
    return FSDPC_OK;
}

fsdpc_status fsdpc_serve_reduction(fsdpc_unit *unit, fsdpc_member *member, fsdpc_bucket *stage,
                                   fsdpc_event *event) {
    fsdpc_flying it = {unit, .member = member};
    if (stage == member->reducer)
        return launch_reduction(it, FSDPC_NOTHING, true, event);
    if (stage->reduction.plan)
        FSDPC_TRY(advance(it, event));
    FSDPC_TRY(event->host->start_replicas(member, true));
    FSDPC_TRY(heed(it, stage, event));
    return stage->reduction.plan ? event->host->deliver(member) : FSDPC_OK;
}

// Starts those of the members that are `owing`.
static fsdpc_status start_reductions(fsdpc_unit *unit, fsdpc_event *event) {
    fsdpc_model *model = unit->model;
    fsdpc_share share = event->in_backward && event->records ? FSDPC_WITH_GRAPH : FSDPC_ARRIVED;
    EACH_MEMBER (member, unit) {
        if (!member->owing)
            continue;
        member->owing = false;
        if (!member->connected)
            FSDPC_TRY(event->host->connect(member));
        fsdpc_bucket *bucket = member->reducer;
        fsdpc_phase phase = fsdpc_phase_of_member(member);
        bool is_collective = phase >= FSDPC_IN_PARTIAL;
        if (is_collective && model->is_selective) {
            bool found;
            FSDPC_TRY(event->host->has_gradients(member, &found));
            if ((model->is_selective = !found))
                continue;
        }
        model->unsynced |= !bucket->settings.sync;
        if (is_collective) {
            model->phase = phase > model->phase ? phase : model->phase;
            fsdpc_turn turn = {.operation = FSDPC_REDUCE, .phase = phase};
            FSDPC_TRY(fsdpc_take_turn(unit, member, bucket, turn, event));
        }
        fsdpc_status status =
            launch_reduction((fsdpc_flying){unit, .member = member}, share, is_collective, event);
        fsdpc_forgo(bucket->comm, &bucket->subject, FSDPC_REDUCE);
        FSDPC_TRY(status);
    }
    return FSDPC_OK;
}

static bool is_unsynced(const fsdpc_member *member) {
    return fsdpc_bucket_holds_unsynced(member->reducer);
}

static bool is_behind(const fsdpc_member *member) { return member->behind; }

fsdpc_status fsdpc_sync(fsdpc_unit *unit, fsdpc_event *event) {
    EACH_MEMBER (member, unit)
        if ((member->owing = is_unsynced(member)))
            member->uses = 0;
    return start_reductions(unit, event);
}

fsdpc_status fsdpc_finish_reductions(fsdpc_model *model, fsdpc_event *event) {
    FSDPC_TRY(fsdpc_end_first_stages(model, event));
    while (model->second.count) {
        fsdpc_flying it = model->second.at[0];
        REMOVE(model->second, 0);
        FSDPC_TRY(finish(it, event));
    }
    while (model->early.count) {
        fsdpc_member *member = model->early.at[0];
        REMOVE(model->early, 0);
        member->early = false;
        FSDPC_TRY(event->host->run_hooks(member));
    }
    bool unsynced = false;
    if (model->unsynced)
        EACH_UNIT (unit, model->units)
            unsynced |= any(unit, is_unsynced) || any(unit, is_behind);
    model->unsynced = unsynced;
    return FSDPC_OK;
}

void fsdpc_fall_behind(fsdpc_model *model) {
    EACH_UNIT (unit, model->units)
        EACH_MEMBER (member, unit)
            model->unsynced |= member->behind = fsdpc_is_trainable(member);
}

// ---- Backward

// How far a backward is done with a unit.
typedef enum progress {
    PAUSED, // with one visit, but the copy may still be read
    PASSED, // with one visit
    ENDED,
    SPENT, // and its graph is freed
} progress;

static fsdpc_status leave_backward(fsdpc_unit *unit, progress how_far, fsdpc_event *event) {
    unit->expecting = false;
    // The parameters go first, to make room for the reduction's buffer.
    EACH_MEMBER (member, unit) {
        fsdpc_bucket *bucket = member->gatherer;
        fsdpc_holds *holds = &bucket->holds;
        member->owing = member->due || fsdpc_bucket_would_sync(member->reducer);
        member->uses = how_far >= ENDED ? 0 : member->uses - 1;
        member->due = (member->due && event->records) || (member->uses != 0 && unit->hooked);
        if (event->records) { // that graph reads the parameters, and enters the unit unannounced
            holds->pins += bucket->gathered && !holds->pins;
        } else {
            holds->pins -= how_far == SPENT && holds->pins;
            holds->kept |= !unit->reshard_after_backward && bucket->gathered;
        }
        if (how_far == PAUSED || unit->calls || unit->halved || !bucket->gathered)
            continue;
        if (unit->reshard_after_backward && !holds->pins && !holds->awaited) {
            FSDPC_TRY(fsdpc_drop_copy(member, false, event));
        } else if (how_far >= ENDED) {
            member->awaits_backward = member->swapped = false;
            FSDPC_TRY(lend(member, event));
        }
    }
    return start_reductions(unit, event);
}

static int find_visit(const fsdpc_model *model, int64_t began) {
    for (int i = 0; i < model->visits.count; i++)
        if (model->visits.at[i].began == began)
            return i;
    return -1;
}

// Backward is at a node made at `time`, so it is done with all visits that began later. Their
// inputs' marks normally say so, but a rank may have ignored an input that others used.
static fsdpc_status pass_newer_visits(fsdpc_unit *unit, int64_t time, fsdpc_event *event) {
    for (fsdpc_model *model = unit->model;;) {
        int newest = -1;
        for (int i = 0; i < model->visits.count; i++)
            if (model->visits.at[i].began > (newest < 0 ? time : model->visits.at[newest].began))
                newest = i;
        if (newest < 0)
            return FSDPC_OK;
        fsdpc_visit visit = model->visits.at[newest];
        REMOVE(model->visits, newest);
        if (visit.inputs || visit.unit != unit)
            FSDPC_TRY(leave_backward(visit.unit, visit.inputs ? PASSED : PAUSED, event));
    }
}

static fsdpc_status enter_backward(fsdpc_model *model, fsdpc_event *event) {
    FSDPC_TRY(event->host->join(model));
    return model->phase == FSDPC_IN_FORWARD ? fsdpc_open_backward(model, event) : FSDPC_OK;
}

void fsdpc_begin_backward(fsdpc_unit *unit) {
    EACH_MEMBER (member, unit) {
        member->due = true;
        member->gatherer->holds.awaited = false;
    }
}

fsdpc_status fsdpc_reach_output(fsdpc_visit visit, int64_t time, fsdpc_event *event) {
    fsdpc_unit *unit = visit.unit;
    fsdpc_model *model = unit->model;
    FSDPC_TRY(enter_backward(model, event));
    FSDPC_TRY(pass_newer_visits(unit, time, event));
    fsdpc_begin_backward(unit);
    unit->expecting = true;
    bool first = find_visit(model, visit.began) < 0, looks_ahead = first && !model->serial;
    if (first)
        APPEND(model->visits, visit, event);
    model->unreached -= first && unit->root && model->unreached;
    if (looks_ahead)
        FSDPC_TRY(check_guess(unit, event));
    if (unit->gathers_in_backward)
        FSDPC_TRY(gather_for_backward(unit, event));
    return looks_ahead ? look_ahead(unit, BACKWARD, event) : FSDPC_OK;
}

fsdpc_status fsdpc_reach_parameter(fsdpc_unit *unit, fsdpc_event *event) {
    FSDPC_TRY(enter_backward(unit->model, event));
    EACH_MEMBER (member, unit)
        member->due = true;
    unit->expecting = true;
    return FSDPC_OK;
}

fsdpc_status fsdpc_reach_use(fsdpc_unit *unit, fsdpc_event *event) {
    FSDPC_TRY(fsdpc_reach_parameter(unit, event));
    return gather_for_backward(unit, event);
}

fsdpc_status fsdpc_reach_input(fsdpc_visit visit, fsdpc_event *event) {
    fsdpc_model *model = visit.unit->model;
    if (find_visit(model, visit.began) < 0)
        return FSDPC_OK;
    FSDPC_TRY(fsdpc_reach_parameter(visit.unit, event));
    FSDPC_TRY(pass_newer_visits(visit.unit, visit.began, event));
    int index = find_visit(model, visit.began);
    if (index >= 0)
        REMOVE(model->visits, index);
    return leave_backward(visit.unit, PASSED, event);
}

bool fsdpc_is_in_backward(const fsdpc_unit *unit) {
    for (int i = 0; i < unit->model->visits.count; i++)
        if (unit->model->visits.at[i].unit == unit)
            return true;
    return false;
}

fsdpc_status fsdpc_begin_half(fsdpc_unit *unit, fsdpc_event *event) {
    FSDPC_TRY(gather_for_backward(unit, event));
    unit->halved = true;
    return FSDPC_OK;
}

fsdpc_status fsdpc_end_half(fsdpc_unit *unit, bool completed, fsdpc_event *event) {
    unit->halved = false;
    if (!completed)
        return FSDPC_OK;
    EACH_MEMBER (member, unit)
        member->owing = true;
    FSDPC_TRY(start_reductions(unit, event));
    EACH_MEMBER (member, unit)
        FSDPC_TRY(lend(member, event));
    return FSDPC_OK;
}

static bool may_overlap(const fsdpc_member *member) {
    return overlaps(member) || !member->connected;
}

fsdpc_status fsdpc_end_backward(fsdpc_model *model, fsdpc_units units, bool spent,
                                fsdpc_event *event) {
    model->visits.count = 0;
    FSDPC_TRY(end_pass(model, model->backward_lead, BACKWARD, event));
    model->serial = true;
    EACH_UNIT (unit, model->units)
        model->serial &= !any(unit, may_overlap);
    // It is backward's usual order, so that it also fits a rank that has reduced some already.
    for (int i = units.count; i-- > 0;)
        FSDPC_TRY(leave_backward(units.at[i], spent ? SPENT : ENDED, event));
    return FSDPC_OK;
}

fsdpc_status fsdpc_abandon(fsdpc_model *model, fsdpc_units units, bool also_unsynced, bool alone,
                           fsdpc_event *event) {
    model->visits.count = 0;
    model->phase = FSDPC_IN_FORWARD;
    model->passes++;
    model->is_selective = false;
    model->forwards = model->unreached = 0;
    if (!alone)
        model->first.count = model->second.count = model->early.count = 0;
    FSDPC_TRY(end_pass(model, model->backward_lead, BACKWARD, event));
    EACH_UNIT (unit, units) {
        unit->expecting = false;
        EACH_MEMBER (member, unit) {
            member->due = member->owing = member->early = false;
            member->behind &= !also_unsynced;
            member->uses = 0;
            fsdpc_drop_out(member->reducer->comm);
            if (member->reducer->replicas)
                fsdpc_drop_out(member->reducer->replicas->comm);
            FSDPC_TRY(event->host->discard(member, also_unsynced));
        }
        if (!unit->calls)
            FSDPC_TRY(fsdpc_reshard_unit(unit, event));
    }
    return FSDPC_OK;
}
