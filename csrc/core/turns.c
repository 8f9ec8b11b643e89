// Ranks that do different work: how one waits for its turn, serves the others, and leaves a pass.
//
// A rank that has left a pass may block in a collective of the script's own, where it cannot serve.
// So each pass ends in a fence, and the fence of a backward with sync waits for every rank's.
#include "core/turns.h"

// ---- Finding what another rank means

static fsdpc_bucket *bucket_for(const fsdpc_member *member, const fsdpc_search *search) {
    fsdpc_bucket *bucket =
        fsdpc_is_gather(search->request->operation) ? member->gatherer : member->reducer;
    if (bucket->comm != search->comm && search->request->operation == FSDPC_REDUCE)
        bucket = bucket->replicas;
    return bucket && bucket->comm == search->comm ? bucket : NULL;
}

// Where ranks have built unequally many of a family, a model that has never run may be a spare.
enum { NO_CLAIM, LIKELY, CERTAIN };

static int claim_of(const fsdpc_unit *unit, const fsdpc_bucket *bucket,
                    const fsdpc_search *search) {
    const fsdpc_request *request = search->request;
    fsdpc_request own = fsdpc_request_for(&bucket->subject, request->operation, request->phase);
    own.part = request->part;
    if (!fsdpc_same_bucket(&own, request))
        return NO_CLAIM;
    if (!request->family_size || own.family_size == request->family_size)
        return CERTAIN;
    return unit->model == search->asker || own.age ? LIKELY : NO_CLAIM;
}

void fsdpc_search_in(fsdpc_units units, fsdpc_search *search) {
    uint32_t part = search->request->part;
    EACH_UNIT (unit, units) {
        fsdpc_member *member = part < (uint32_t)unit->count ? unit->members[part] : NULL;
        fsdpc_bucket *bucket = member ? bucket_for(member, search) : NULL;
        int claim = bucket ? claim_of(unit, bucket, search) : NO_CLAIM;
        if (claim > search->best)
            *search = (fsdpc_search){search->comm, search->request, search->asker, 1, claim,
                                     unit,         member,          bucket};
        else if (claim && claim == search->best)
            search->count++;
    }
}

// ---- Serving

static void label(const fsdpc_unit *unit, const fsdpc_member *member) {
    uint32_t part = 0;
    while (part < (uint32_t)unit->count && unit->members[part] != member)
        part++;
    fsdpc_subject *subjects[] = {&member->gatherer->subject, &member->reducer->subject};
    for (int i = 0; i < 2; i++) {
        subjects[i]->place = (uint32_t)unit->number;
        subjects[i]->part = part;
        subjects[i]->steps = unit->steps;
        subjects[i]->undone = unit->undone;
    }
}

static fsdpc_status find_server(fsdpc_search *found, fsdpc_event *event) {
    fsdpc_model *asker = found->asker;
    const fsdpc_search fresh = *found;
    fsdpc_search_in(asker->units, found);
    if (found->best != CERTAIN) {
        *found = fresh;
        FSDPC_TRY(event->host->search(asker, found));
    }
    if (found->count != 1)
        return FSDPC_OK;
    fsdpc_unit *unit = found->unit;
    FSDPC_TRY(event->host->volunteer(asker, unit, found->request));
    *found = fresh;
    fsdpc_search_in((fsdpc_units){&unit, 1}, found);
    return FSDPC_OK;
}

// A bucket that is in use has caught up already, and must not be disturbed.
static fsdpc_status get_ready(const fsdpc_search *found, bool is_asking, fsdpc_event *event) {
    fsdpc_member *member = found->member;
    bool is_gathering = fsdpc_bucket_is_gathering(member->gatherer);
    bool follows = !is_asking && !is_gathering && !fsdpc_bucket_is_reducing(member->reducer) &&
                   member->face != FSDPC_SHOWN && !found->unit->suspended;
    if (follows && member->face != FSDPC_SHARDS) // a loan goes on while its copy is good
        FSDPC_TRY(event->host->peek(member, &follows));
    if (follows)
        FSDPC_TRY(fsdpc_follow_shards(member, event));
    label(found->unit, member);
    if (fsdpc_is_gather(found->request->operation))
        return event->host->offer(member, !is_gathering);
    return found->bucket == member->reducer
               ? FSDPC_OK
               : fsdpc_bucket_brief_replicas(member->reducer, &event->error);
}

// Sets the turn's server, if this rank can run the errand. `member` is the one that it asks for.
static fsdpc_status seek(const fsdpc_member *member, fsdpc_turn *turn, fsdpc_search *found,
                         fsdpc_event *event) {
    FSDPC_TRY(find_server(found, event));
    if (found->count != 1)
        return FSDPC_OK;
    const fsdpc_schedule *schedule = &found->comm->schedule;
    // The schedule is out of date if the user has since told the unit to hold its gradients.
    if (turn->errand.operation == FSDPC_REDUCE && fsdpc_schedule_next(schedule) &&
        found->unit->model == found->asker &&
        fsdpc_phase_of_member(found->member) < turn->errand.phase)
        return FSDPC_OK;
    bool is_asking = found->member == member && turn->operation != FSDPC_FENCE;
    fsdpc_status status = get_ready(found, is_asking, event);
    if (status == FSDPC_OK)
        turn->server = &found->bucket->subject;
    // No rank may want a scheduled launch, as of a model that has been put away.
    bool is_excused =
        status == FSDPC_HOST && fsdpc_schedule_next(schedule) && event->host->forgive();
    return is_excused ? FSDPC_OK : status;
}

static fsdpc_status await_grant(fsdpc_unit *unit, fsdpc_member *member, fsdpc_bucket *bucket,
                                fsdpc_turn turn, fsdpc_event *event) {
    const fsdpc_step_host *host = event->host;
    fsdpc_comm *comm = bucket->comm;
    fsdpc_search found = {0};
    turn.serves = true;
    for (;;) {
        FSDPC_TRY(host->vote(member, bucket, &turn));
        fsdpc_operation errand = turn.errand.operation;
        if (turn.verdict == FSDPC_GRANTED)
            return FSDPC_OK;
        if (turn.verdict == FSDPC_SOUGHT) {
            found = (fsdpc_search){comm, &turn.errand, .asker = unit->model};
            FSDPC_TRY(seek(member, &turn, &found, event));
            continue;
        }
        fsdpc_status status =
            fsdpc_is_gather(errand)
                ? host->serve_gather(found.member, errand)
                : fsdpc_serve_reduction(found.unit, found.member, found.bucket, event);
        fsdpc_forgo(comm, &found.bucket->subject, errand);
        FSDPC_TRY(status);
    }
}

fsdpc_status fsdpc_take_turn(fsdpc_unit *unit, fsdpc_member *member, fsdpc_bucket *bucket,
                             fsdpc_turn turn, fsdpc_event *event) {
    label(unit, member);
    if (!bucket->comm->serves)
        return FSDPC_OK;
    if (bucket == member->reducer->replicas)
        FSDPC_TRY(fsdpc_bucket_brief_replicas(member->reducer, &event->error));
    else if (turn.operation != FSDPC_GATHER_FOR_USER)
        member->voted_in = unit->model->passes + 1;
    return await_grant(unit, member, bucket, turn, event);
}

// ---- Fences

fsdpc_phase fsdpc_phase_of_member(const fsdpc_member *member) {
    const fsdpc_bucket *bucket = member->reducer;
    if (!fsdpc_bucket_would_launch(bucket))
        return FSDPC_IN_BACKWARD;
    return bucket->replicas && !bucket->settings.all_reduce ? FSDPC_IN_PARTIAL : FSDPC_IN_SYNC;
}

static fsdpc_phase phase_of_units(fsdpc_units units) {
    fsdpc_phase phase = FSDPC_IN_BACKWARD;
    EACH_UNIT (unit, units) {
        EACH_MEMBER (member, unit)
            if (fsdpc_phase_of_member(member) > phase)
                phase = fsdpc_phase_of_member(member);
        if (phase == FSDPC_IN_SYNC)
            break;
    }
    return phase;
}

// Gives the bucket on whose comm a member calls for a fence, or NULL.
typedef fsdpc_bucket *choice(const fsdpc_unit *, const fsdpc_member *);

static fsdpc_bucket *if_voted(const fsdpc_unit *unit, const fsdpc_member *member) {
    return member->voted_in == unit->model->passes + 1 ? member->gatherer : NULL;
}

static fsdpc_bucket *if_connected(const fsdpc_unit *unit, const fsdpc_member *member) {
    (void)unit;
    return member->connected ? member->gatherer : NULL;
}

static fsdpc_bucket *if_syncing(const fsdpc_unit *unit, const fsdpc_member *member) {
    return fsdpc_phase_of_member(member) >= FSDPC_IN_PARTIAL ? if_connected(unit, member) : NULL;
}

static fsdpc_bucket *if_with_neighbours(const fsdpc_unit *unit, const fsdpc_member *member) {
    return member->gatherer->neighbours ? if_connected(unit, member) : NULL;
}

static fsdpc_bucket *replicas_if_connected(const fsdpc_unit *unit, const fsdpc_member *member) {
    return if_connected(unit, member) ? member->reducer->replicas : NULL;
}

static fsdpc_bucket *replicas_if_syncing(const fsdpc_unit *unit, const fsdpc_member *member) {
    return fsdpc_phase_of_member(member) == FSDPC_IN_SYNC ? replicas_if_connected(unit, member)
                                                          : NULL;
}

// A model with more comms than this has no fence on the others.
enum { MOST_COMMS = 16 };

typedef struct fence {
    fsdpc_turn turn;
    bool is_wary; // of a comm whose last failure may have ended the others' waits too
    const fsdpc_comm *passed[MOST_COMMS];
    int count;
} fence;

static fence fence_of(fsdpc_phase phase) {
    return (fence){.turn = {.operation = FSDPC_FENCE, .phase = phase}};
}

// Passes it once on each comm that is chosen.
static fsdpc_status pass(fence *f, fsdpc_units units, choice *choose, fsdpc_event *event) {
    EACH_UNIT (unit, units)
        EACH_MEMBER (member, unit) {
            fsdpc_bucket *bucket = choose(unit, member);
            bool is_new = bucket && bucket->comm->serves && f->count < MOST_COMMS &&
                          !(f->is_wary && (bucket->comm->refused || bucket->comm->out_of_step));
            for (int i = 0; is_new && i < f->count; i++)
                is_new = f->passed[i] != bucket->comm;
            if (!is_new)
                continue;
            f->passed[f->count++] = bucket->comm;
            FSDPC_TRY(await_grant(unit, member, bucket, f->turn, event));
        }
    return FSDPC_OK;
}

fsdpc_status fsdpc_fence_forward(fsdpc_model *model, bool raised, fsdpc_event *event) {
    fence f = fence_of(FSDPC_IN_FORWARD);
    f.is_wary = raised;
    return pass(&f, model->units, if_voted, event);
}

fsdpc_status fsdpc_await_forward(fsdpc_unit *unit, fsdpc_member *member, fsdpc_event *event) {
    return member->gatherer->comm->serves
               ? await_grant(unit, member, member->gatherer, fence_of(FSDPC_IN_FORWARD).turn, event)
               : FSDPC_OK;
}

fsdpc_status fsdpc_open_backward(fsdpc_model *model, fsdpc_event *event) {
    fence f = fence_of(FSDPC_IN_FORWARD);
    f.turn.coming = model->phase =
        model->is_selective ? FSDPC_IN_BACKWARD : phase_of_units(model->units);
    return pass(&f, model->units, if_with_neighbours, event);
}

static bool are_selective(fsdpc_units units) {
    EACH_UNIT (unit, units)
        if (!unit->model->is_selective)
            return false;
    return true;
}

// That of a backward which may have brought the parameters gradients.
static fence fence_of_step(fsdpc_units units) {
    fence f = fence_of(phase_of_units(units));
    EACH_UNIT (unit, units) {
        fsdpc_model *model = unit->model;
        if (model->phase > f.turn.phase)
            f.turn.phase = model->phase;
        EACH_MEMBER (member, unit) {
            member->behind =
                fsdpc_is_trainable(member) && fsdpc_phase_of_member(member) != FSDPC_IN_SYNC;
            model->unsynced |= member->behind;
        }
    }
    EACH_UNIT (unit, units)
        if (unit->root && f.turn.phase == FSDPC_IN_SYNC) {
            fsdpc_model *model = unit->model;
            f.turn.forwards += (uint32_t)model->forwards;
            f.turn.discarded |= model->unreached && model->forwards > 1;
            model->forwards = model->unreached = 0;
        }
    return f;
}

fsdpc_status fsdpc_await_shards(fsdpc_units units, fsdpc_event *event) {
    bool is_step = !are_selective(units);
    fence f = is_step ? fence_of_step(units) : fence_of(FSDPC_IN_BACKWARD);
    FSDPC_TRY(pass(&f, units, if_voted, event));
    if (is_step && f.count == 0) // this rank has reached nothing that trains, but others may have
        FSDPC_TRY(pass(&f, units, if_syncing, event));
    EACH_UNIT (unit, units) {
        unit->model->phase = FSDPC_IN_FORWARD;
        unit->model->passes++;
    }
    return FSDPC_OK;
}

fsdpc_status fsdpc_await_replicas(fsdpc_units units, fsdpc_event *event) {
    EACH_UNIT (unit, units)
        FSDPC_TRY(fsdpc_end_first_stages(unit->model, event));
    fence f = fence_of(FSDPC_IN_SYNC);
    FSDPC_TRY(are_selective(units) ? FSDPC_OK : pass(&f, units, replicas_if_syncing, event));
    EACH_UNIT (unit, units)
        unit->model->is_selective = false;
    return FSDPC_OK;
}

fsdpc_status fsdpc_await_join(fsdpc_units units, fsdpc_event *event) {
    fence f = fence_of(FSDPC_JOINED);
    FSDPC_TRY(pass(&f, units, if_connected, event));
    return pass(&f, units, replicas_if_connected, event);
}
