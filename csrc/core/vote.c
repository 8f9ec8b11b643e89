#include "core/vote.h"

#include <stdlib.h>

#include "core/ballot.h"
#include "core/description.h"

static fsdpc_ballot ballot_for(const fsdpc_subject *subject, fsdpc_request request) {
    fsdpc_ballot ballot = {.request = request};
    if (!subject->is_tiny) {
        ballot.steps = subject->steps;
        ballot.fresh_steps = subject->steps - subject->undone;
        if (fsdpc_is_gather(request.operation) && subject->written)
            ballot.writes = 1 + (subject->steps == subject->steps_at_gather ? subject->writes : 0);
    }
    return ballot;
}

static void grant(fsdpc_comm *comm, fsdpc_subject *subject, const fsdpc_request *request) {
    bool gathers = fsdpc_is_gather(request->operation);
    subject->granted[gathers] = true;
    subject->age++;
    if (gathers) {
        subject->written = false;
        subject->writes = 0;
        subject->steps_at_gather = subject->steps;
    } else if (request->operation == FSDPC_REDUCE) {
        subject->phase = request->phase;
        comm->reducing |= request->phase != FSDPC_IN_FORWARD; // which no step has asked for
    }
    comm->sequence++;
}

// ---- Following a schedule

// Takes part in the scheduled launch, if it is one of this subject as that is now.
static bool follow(fsdpc_comm *comm, fsdpc_subject *subject, const fsdpc_request *mine,
                   bool wanted) {
    const fsdpc_request *next = fsdpc_schedule_next(&comm->schedule);
    if (!fsdpc_same_job(next, mine) || next->signature != mine->signature ||
        (next->operation == FSDPC_REDUCE && next->phase != mine->phase))
        return false;
    fsdpc_ballot unsent = ballot_for(subject, *mine);
    fsdpc_unchecked *sums = &comm->unchecked;
    *sums = (fsdpc_unchecked){fsdpc_mix(sums->steps, unsent.steps),
                              fsdpc_mix(sums->fresh_steps, unsent.fresh_steps),
                              fsdpc_mix(sums->writes, unsent.writes)};
    grant(comm, subject, next);
    wanted &= next->phase == mine->phase;
    comm->news |= wanted ? 0 : FSDPC_STRAYED;
    fsdpc_schedule_advance(&comm->schedule, wanted ? mine : NULL);
    return true;
}

// ---- Voting

static fsdpc_status cast(fsdpc_comm *comm, const char *name, fsdpc_ballot mine, fsdpc_ballot *all,
                         fsdpc_error *error) {
    mine.sequence = comm->sequence;
    fsdpc_status status = fsdpc_comm_exchange(comm, &mine, all, sizeof mine, error);
    if (!comm->nearby)
        fsdpc_at(error, status, "no answer from the other ranks");
    for (int r = 0; status == FSDPC_OK && r < comm->host.world; r++)
        if ((all[r].flags ^ mine.flags) & FSDPC_CONFIRMS)
            status = fsdpc_fail(error, FSDPC_PEER,
                                "out of step with rank %d: one of the two has failed to serve the "
                                "other; see its output for the cause",
                                comm->host.job_ranks[r]);
    return fsdpc_at(error, status, "%s: %s", name, fsdpc_request_name(&mine.request));
}

// The first rank that wants something else than rank 0, or 0.
static int find_dissent(const fsdpc_comm *comm) {
    const fsdpc_ballot *all = comm->ballots;
    for (int r = 1; r < comm->host.world; r++)
        if (!fsdpc_same_place(&all[0], &all[r]))
            return r;
    return 0;
}

// The second round, for the errand. `subject` is this rank's bucket in it, if it has one.
static fsdpc_status confirm(fsdpc_comm *comm, const fsdpc_turn *turn, fsdpc_subject *subject,
                            fsdpc_error *error) {
    const fsdpc_request *errand = &turn->errand;
    fsdpc_ballot mine = {*errand, .flags = FSDPC_LACKS};
    if (subject)
        mine = ballot_for(subject, fsdpc_request_for(subject, errand->operation, errand->phase));
    mine.flags |= FSDPC_CONFIRMS;
    fsdpc_ballot *all = comm->ballots + comm->host.world;
    FSDPC_TRY(cast(comm, (subject ? subject : turn->subject)->name, mine, all, error));
    for (int r = 0; r < comm->host.world; r++)
        if (all[r].flags & FSDPC_LACKS)
            return fsdpc_explain(comm, turn->subject, comm->ballots, find_dissent(comm), error);
    FSDPC_TRY(fsdpc_check_bucket(comm, subject, all, error));
    FSDPC_TRY(fsdpc_check_writes(comm, subject->name, all, true, true, error));
    grant(comm, subject, errand);
    return FSDPC_OK;
}

// What the first round's ballots come to.
typedef struct tally {
    int winner, dissent;
    uint32_t flags;   // of any rank
    bool same_offers; // and there are some
    bool even;        // all ranks are at the same point of the same phase
    bool upset;       // they are not, or one has strayed from the schedule
} tally;

static tally count(fsdpc_comm *comm) {
    const fsdpc_ballot *all = comm->ballots;
    int dissent = find_dissent(comm);
    tally t = {.dissent = dissent, .same_offers = all[0].offer != 0, .even = !dissent};
    for (int r = 0; r < comm->host.world; r++) {
        const fsdpc_request *request = &all[r].request;
        if (fsdpc_precedes(request, &all[t.winner].request))
            t.winner = r;
        t.flags |= all[r].flags;
        t.same_offers &= all[r].offer == all[0].offer;
        t.even &= request->phase == all[0].request.phase &&
                  (request->operation != FSDPC_FENCE || request->place == all[0].request.place);
        comm->out_of_step |= all[r].sequence != comm->sequence;
    }
    t.upset = !t.even || t.flags & FSDPC_STRAYED;
    if (t.upset) {
        comm->upsets++;
        comm->unease = 2; // this step, and the next, in which each rank prefetches by its own order
    }
    return t;
}

static fsdpc_status decide(fsdpc_comm *comm, fsdpc_turn *turn, const fsdpc_request *mine, tally t,
                           fsdpc_error *error) {
    const fsdpc_ballot *all = comm->ballots;
    int dissent = t.dissent;
    if (!comm->out_of_step)
        FSDPC_TRY(fsdpc_check_past(comm, all, error));
    if (comm->out_of_step || (dissent && t.flags & FSDPC_RIGID))
        return fsdpc_explain(comm, turn->subject, all, dissent, error);
    FSDPC_TRY(fsdpc_check_joined(comm, all, t.winner, error));

    const fsdpc_request *winner = &all[t.winner].request;
    bool is_mine = !dissent || fsdpc_same_job(winner, mine);
    turn->errand = *winner;
    if (!dissent && winner->operation != FSDPC_FENCE)
        FSDPC_TRY(fsdpc_check_bucket(comm, turn->subject, all, error));
    FSDPC_TRY(fsdpc_check_writes(comm, turn->subject->name, all, !dissent, t.upset, error));
    // From here on, no rank can be ahead of another.
    bool is_meeting = winner->operation == FSDPC_ALL_REDUCE ||
                      (winner->operation == FSDPC_FENCE && winner->phase >= FSDPC_IN_SYNC);
    comm->is_lopsided &= !(t.even && is_meeting);
    if (winner->operation == FSDPC_FENCE) {
        if (!dissent)
            FSDPC_TRY(fsdpc_check_batches(comm, all, error));
        if (t.even && winner->phase == FSDPC_IN_SYNC && comm->reducing && comm->unease)
            comm->unease--;
        comm->reducing &= winner->phase < FSDPC_IN_PARTIAL;
    } else if (!dissent) {
        grant(comm, turn->subject, winner);
    } else if (is_mine) {
        FSDPC_TRY(confirm(comm, turn, turn->subject, error));
    } else {
        turn->verdict = FSDPC_SOUGHT;
    }
    if (is_mine)
        turn->verdict = FSDPC_GRANTED;
    return FSDPC_OK;
}

// Any failure in a round but a mismatch, which all ranks see, may have left some rank behind.
static fsdpc_status conclude(fsdpc_comm *comm, fsdpc_status status) {
    comm->out_of_step |= status != FSDPC_OK && status != FSDPC_MISMATCH;
    if ((comm->refused = status != FSDPC_OK)) {
        comm->reducing = comm->is_lopsided = false;
        fsdpc_schedule_clear(&comm->schedule);
    }
    return status;
}

static fsdpc_status ask(fsdpc_comm *comm, fsdpc_turn *turn, const fsdpc_request *mine,
                        fsdpc_error *error) {
    size_t bytes = 2 * (size_t)comm->host.world * sizeof *comm->ballots;
    if (!comm->ballots && !(comm->ballots = malloc(bytes)))
        return fsdpc_no_memory(error);
    if (atomic_load(&comm->has_lost) && atomic_exchange(&comm->has_lost, false)) {
        fsdpc_schedule_distrust(&comm->schedule);
        comm->news |= FSDPC_LOST;
    }
    bool records = !comm->nearby && !comm->always_votes;
    fsdpc_ballot ballot = ballot_for(turn->subject, *mine);
    ballot.unchecked = comm->unchecked;
    ballot.forwards = turn->forwards;
    ballot.flags |= comm->news | (turn->serves ? 0 : FSDPC_RIGID) |
                    (turn->evaluates ? FSDPC_EVALUATES : 0) |
                    (turn->discarded ? FSDPC_DISCARDED : 0);
    if (records)
        FSDPC_TRY(fsdpc_schedule_offer(&comm->schedule, mine, &ballot.offer, error));
    comm->unchecked = (fsdpc_unchecked){0};
    comm->news = 0;
    FSDPC_TRY(conclude(comm, cast(comm, turn->subject->name, ballot, comm->ballots, error)));
    tally t = count(comm);
    comm->any_has_lost |= t.flags & FSDPC_LOST;
    if (records)
        fsdpc_schedule_note(&comm->schedule, t.even ? mine : NULL, t.same_offers);
    return conclude(comm, decide(comm, turn, mine, t, error));
}

fsdpc_status fsdpc_vote(fsdpc_comm *comm, fsdpc_turn *turn, fsdpc_error *error) {
    fsdpc_subject *subject = turn->subject, *server = turn->server;
    if (!comm->transport)
        return fsdpc_fail(error, FSDPC_BAD_USAGE, "%s: its group is not connected", subject->name);
    if (comm->out_of_step)
        return fsdpc_fail(error, FSDPC_BAD_USAGE, "%s: %s", subject->name, FSDPC_OUT_OF_STEP);
    fsdpc_request mine = fsdpc_request_for(subject, turn->operation, turn->phase);
    mine.place = turn->ahead ? UINT32_MAX : mine.place + turn->coming;
    const fsdpc_request *next = fsdpc_schedule_next(&comm->schedule);
    bool has_sought = turn->verdict == FSDPC_SOUGHT;
    turn->verdict = FSDPC_UNDECIDED;
    turn->server = NULL;

    if (has_sought && !next) {
        FSDPC_TRY(conclude(comm, confirm(comm, turn, server, error)));
        turn->verdict = FSDPC_SERVING;
    } else if (has_sought && server) {
        fsdpc_request served = fsdpc_request_for(server, next->operation, next->phase);
        if (follow(comm, server, &served, false))
            turn->verdict = FSDPC_SERVING;
    } else if (!has_sought && next && fsdpc_same_job(next, &mine)) {
        if (follow(comm, subject, &mine, true))
            turn->verdict = FSDPC_GRANTED;
    } else if (!has_sought && next && turn->serves && next->operation != FSDPC_ALL_REDUCE) {
        turn->errand = *next;
        turn->verdict = FSDPC_SOUGHT;
    }
    while (turn->verdict == FSDPC_UNDECIDED)
        FSDPC_TRY(ask(comm, turn, &mine, error));
    return FSDPC_OK;
}

// ---- Launching

fsdpc_status fsdpc_agree(fsdpc_comm *comm, fsdpc_subject *subject, fsdpc_operation operation,
                         fsdpc_error *error) {
    bool *granted = &subject->granted[fsdpc_is_gather(operation)];
    if (!*granted)
        FSDPC_TRY(fsdpc_vote(comm, &(fsdpc_turn){subject, .operation = operation}, error));
    *granted = false;
    return FSDPC_OK;
}

fsdpc_status fsdpc_settle(fsdpc_comm *comm, fsdpc_status launch) {
    if (launch == FSDPC_NO_MEMORY || launch == FSDPC_NO_DEVICE_MEMORY ||
        launch == FSDPC_UNSUPPORTED || launch == FSDPC_DECLINED) {
        comm->sequence--;
        comm->refused = true; // the others may be in the collective, so no fence must wait for them
        fsdpc_schedule_clear(&comm->schedule); // so that this rank asks before it launches again
    } else if (launch != FSDPC_OK) {
        comm->out_of_step = true;
    }
    return launch;
}

void fsdpc_forgo(fsdpc_comm *comm, fsdpc_subject *subject, fsdpc_operation operation) {
    bool *granted = &subject->granted[fsdpc_is_gather(operation)];
    if (*granted)
        fsdpc_settle(comm, FSDPC_DECLINED);
    *granted = false;
}

void fsdpc_drop_out(fsdpc_comm *comm) {
    const fsdpc_request *next = fsdpc_schedule_next(&comm->schedule);
    if (comm->reducing)
        comm->news |= FSDPC_DROPPED_OUT;
    if (next && next->phase >= FSDPC_IN_PARTIAL) // it must not serve reductions outside a backward
        fsdpc_schedule_clear(&comm->schedule);
    comm->reducing = false;
}
