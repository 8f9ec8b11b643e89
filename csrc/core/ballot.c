#include "core/ballot.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/description.h"

// What each rank says after a mismatch, ahead of its description.
typedef struct report {
    char place[240];
    int64_t description_bytes; // enough for the unit's, and for its model's
    int64_t units;
} report;

#define MAX_DESCRIPTION_BYTES ((int64_t)1 << 28)

#define STEP_ADVICE                                                                                \
    "so a gather would mix old and new weights. A rank that skips a batch must still run a "       \
    "backward, as on loss * 0, and step; or let all ranks agree to skip it"

// Names each place once, with the first rank that is there.
static fsdpc_status explain_places(const fsdpc_host *host, const fsdpc_ballot *ballots,
                                   report *reports, fsdpc_error *error) {
    char places[800] = "";
    for (int r = 0; r < host->world; r++) {
        int first = 0;
        while (!fsdpc_same_place(&ballots[first], &ballots[r]))
            first++;
        if (first < r)
            continue;
        size_t used = strlen(places);
        snprintf(places + used, sizeof places - used, "%srank %d is at %.*s", r ? ", " : "",
                 host->job_ranks[r], (int)sizeof reports[r].place, reports[r].place);
    }
    return fsdpc_fail(error, FSDPC_MISMATCH,
                      "the ranks have diverged: %s; every rank must shard the same units, and join "
                      "in any call that needs them all",
                      places);
}

static fsdpc_status explain_settings(fsdpc_comm *comm, const char *name, const char *description,
                                     const report *reports, int other, fsdpc_error *error) {
    const fsdpc_host *host = &comm->host;
    int64_t bytes = 1;
    for (int r = 0; r < host->world; r++)
        if (reports[r].description_bytes > bytes)
            bytes = fsdpc_min(reports[r].description_bytes, MAX_DESCRIPTION_BYTES);
    char *all = calloc((size_t)host->world + 1, (size_t)bytes);
    if (!all)
        return fsdpc_no_memory(error);
    char *mine = all + host->world * bytes;
    snprintf(mine, (size_t)bytes, "%s", description);
    fsdpc_status status = fsdpc_comm_exchange(comm, mine, all, bytes, error);
    if (status == FSDPC_OK) {
        all[bytes - 1] = all[(other + 1) * bytes - 1] = '\0';
        status = fsdpc_explain_difference(all, host->job_ranks[0], all + other * bytes,
                                          host->job_ranks[other], error);
    }
    free(all);
    return fsdpc_at(error, status, "%s", name);
}

fsdpc_status fsdpc_explain(fsdpc_comm *comm, const fsdpc_subject *subject,
                           const fsdpc_ballot *ballots, int other, fsdpc_error *error) {
    const fsdpc_host *host = &comm->host;
    const char *own = subject->description ? subject->description : "";
    const char *whole = subject->family.description ? subject->family.description : "";
    size_t longer = strlen(own) > strlen(whole) ? strlen(own) : strlen(whole);
    report mine = {.description_bytes = (int64_t)longer + 1, .units = subject->units};
    snprintf(mine.place, sizeof mine.place, "the %s of %s (model %" PRIu32 ")",
             fsdpc_request_name(&ballots[host->rank].request), subject->name, subject->model);
    report *reports = malloc((size_t)host->world * sizeof *reports);
    if (!reports)
        return fsdpc_no_memory(error);
    fsdpc_status status = fsdpc_comm_exchange(comm, &mine, reports, sizeof mine, error);
    fsdpc_at(error, status, "%s: no answer from the other ranks", subject->name);
    if (status == FSDPC_OK) {
        const fsdpc_request *a = &ballots[0].request, *b = &ballots[other].request;
        bool same = ballots[0].sequence == ballots[other].sequence && a->unit == b->unit &&
                    (a->operation == b->operation || fsdpc_same_job(a, b));
        if (same && a->signature != b->signature)
            status = explain_settings(comm, subject->name, own, reports, other, error);
        else if (same && a->family != b->family)
            status = explain_settings(comm, "the ranks are in different models", whole, reports,
                                      other, error);
        else
            status = explain_places(host, ballots, reports, error);
    }
    if (status == FSDPC_MISMATCH && reports[0].units && reports[other].units &&
        reports[0].units != reports[other].units)
        fsdpc_at(error, status,
                 "the number of units is %" PRId64 " on rank %d but %" PRId64 " on rank %d",
                 reports[0].units, host->job_ranks[0], reports[other].units,
                 host->job_ranks[other]);
    free(reports);
    return status;
}

fsdpc_status fsdpc_check_past(const fsdpc_comm *comm, const fsdpc_ballot *ballots,
                              fsdpc_error *error) {
    const int *ranks = comm->host.job_ranks;
    for (int r = 1; r < comm->host.world; r++) {
        bool dropped_out = ballots[r].flags & FSDPC_DROPPED_OUT;
        if ((ballots[0].flags ^ ballots[r].flags) & FSDPC_DROPPED_OUT)
            return fsdpc_fail(error, FSDPC_MISMATCH,
                              "a backward has failed on rank %d but not on rank %d, after some "
                              "gradients were reduced; call zero_grad() on every rank, and run the "
                              "step again",
                              ranks[dropped_out ? r : 0], ranks[dropped_out ? 0 : r]);
        const fsdpc_unchecked *a = &ballots[0].unchecked, *b = &ballots[r].unchecked;
        if (a->steps != b->steps && a->fresh_steps != b->fresh_steps)
            return fsdpc_fail(
                error, FSDPC_MISMATCH,
                "ranks %d and %d have taken different numbers of optimizer steps, " STEP_ADVICE,
                ranks[0], ranks[r]);
    }
    return FSDPC_OK;
}

fsdpc_status fsdpc_check_bucket(fsdpc_comm *comm, const fsdpc_subject *subject,
                                const fsdpc_ballot *ballots, fsdpc_error *error) {
    const int *ranks = comm->host.job_ranks;
    for (int r = 1; r < comm->host.world; r++)
        if (ballots[0].request.signature != ballots[r].request.signature)
            return fsdpc_explain(comm, subject, ballots, r, error);
    for (int r = 1; r < comm->host.world; r++)
        if (ballots[0].steps != ballots[r].steps &&
            ballots[0].fresh_steps != ballots[r].fresh_steps)
            return fsdpc_fail(error, FSDPC_MISMATCH,
                              "%s: the number of optimizer steps is %" PRIu32
                              " on rank %d but %" PRIu32 " on rank %d, " STEP_ADVICE,
                              subject->name, ballots[0].steps, ranks[0], ballots[r].steps,
                              ranks[r]);
    return FSDPC_OK;
}

fsdpc_status fsdpc_check_writes(fsdpc_comm *comm, const char *name, const fsdpc_ballot *ballots,
                                bool same_job, bool is_upset, fsdpc_error *error) {
    for (int r = 1; r < comm->host.world; r++) {
        uint32_t differences = same_job ? ballots[0].flags ^ ballots[r].flags : 0;
        comm->is_lopsided |= (same_job && ballots[0].writes != ballots[r].writes) ||
                             ballots[0].unchecked.writes != ballots[r].unchecked.writes;
        is_upset |= differences & FSDPC_EVALUATES;
    }
    if (!comm->is_lopsided || !is_upset)
        return FSDPC_OK;
    return fsdpc_fail(error, FSDPC_MISMATCH,
                      "%s: some ranks have changed the model's weights while others still use the "
                      "old ones. Put work that only some ranks do inside fsdpc.join, and change "
                      "weights on every rank, after it",
                      name);
}

fsdpc_status fsdpc_check_batches(const fsdpc_comm *comm, const fsdpc_ballot *ballots,
                                 fsdpc_error *error) {
    int fewest = 0;
    for (int r = 1; r < comm->host.world; r++)
        if (ballots[r].forwards < ballots[fewest].forwards)
            fewest = r;
    for (int r = 0; r < comm->host.world; r++)
        if (ballots[r].flags & FSDPC_DISCARDED && ballots[r].forwards > ballots[fewest].forwards)
            return fsdpc_fail(error, FSDPC_MISMATCH,
                              "rank %d has skipped a batch after its forward, and rank %d has not, "
                              "so they would take different numbers of optimizer steps. Run that "
                              "backward on loss * 0, or let all ranks agree to skip it. A forward "
                              "that needs no backward belongs under torch.no_grad()",
                              comm->host.job_ranks[r], comm->host.job_ranks[fewest]);
    return FSDPC_OK;
}

fsdpc_status fsdpc_check_joined(const fsdpc_comm *comm, const fsdpc_ballot *ballots, int winner,
                                fsdpc_error *error) {
    fsdpc_phase phase = ballots[winner].request.phase;
    bool reduces = phase == FSDPC_IN_PARTIAL || phase == FSDPC_IN_SYNC;
    for (int r = 0; reduces && r < comm->host.world; r++)
        if (ballots[r].request.phase == FSDPC_JOINED)
            return fsdpc_fail(error, FSDPC_MISMATCH,
                              "rank %d is syncing gradients, but rank %d has reached the end of "
                              "fsdpc.join and would not step its shards. Give every rank equally "
                              "many batches; or accumulate inside the block, with "
                              "set_requires_gradient_sync(False), and step after it",
                              comm->host.job_ranks[winner], comm->host.job_ranks[r]);
    return FSDPC_OK;
}
