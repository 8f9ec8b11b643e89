#include "core/comm.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/description.h"

typedef struct header {
    uint64_t sequence;
    uint64_t unit; // hash of its name
    uint32_t family, family_size, model, operation;
    uint64_t signature;
} header;

// What each rank says after a mismatch, ahead of its description.
typedef struct report {
    char place[240];
    int64_t description_bytes; // enough for the unit's, and for its model's
    int64_t units;
} report;

#define MAX_DESCRIPTION_BYTES ((int64_t)1 << 28)

const char *fsdpc_operation_name(fsdpc_operation operation) {
    static const char *const names[] = {
        [FSDPC_GATHER_FOR_FORWARD] = "gather for forward",
        [FSDPC_GATHER_FOR_BACKWARD] = "gather for backward",
        [FSDPC_GATHER_FOR_USER] = "gather for unshard()",
        [FSDPC_REDUCE] = "gradient reduction",
        [FSDPC_ALL_REDUCE] = "all-reduce",
    };
    return names[operation];
}

static fsdpc_status ask_host(fsdpc_comm *comm, fsdpc_lane lane, const void *mine, void *all,
                             int64_t bytes, fsdpc_error *error) {
    double began = fsdpc_now();
    fsdpc_status status = comm->host.exchange(comm->host.context, lane, mine, all, bytes, error);
    comm->waited += fsdpc_now() - began;
    return status;
}

static fsdpc_status exchange(fsdpc_comm *comm, const void *mine, void *all, int64_t bytes,
                             fsdpc_error *error) {
    if (comm->nearby)
        return comm->nearby->exchange(comm->nearby, mine, all, bytes, error);
    return ask_host(comm, FSDPC_HEADER_LANE, mine, all, bytes, error);
}

static bool same_request(const header *a, const header *b) {
    return a->sequence == b->sequence && a->unit == b->unit && a->operation == b->operation;
}

// A rank that has built more of a family than another, as by a trial, counts them differently.
// Nothing then says which of its models is which of the other's, so any may be.
static bool same_model(const header *a, const header *b) {
    return a->family == b->family && (a->model == b->model || a->family_size != b->family_size);
}

static bool same_place(const header *a, const header *b) {
    return same_request(a, b) && same_model(a, b);
}

// Names each place once, with the first rank that is there.
static fsdpc_status explain_places(const fsdpc_host *host, const header *headers, report *reports,
                                   fsdpc_error *error) {
    char places[800] = "";
    for (int r = 0; r < host->world; r++) {
        int first = 0;
        while (!same_place(&headers[first], &headers[r]))
            first++;
        if (first < r)
            continue;
        size_t used = strlen(places);
        snprintf(places + used, sizeof places - used, "%srank %d is at %.*s", r ? ", " : "",
                 host->job_ranks[r], (int)sizeof reports[r].place, reports[r].place);
    }
    return fsdpc_fail(error, FSDPC_MISMATCH,
                      "the ranks have diverged: %s; every rank must shard the same units, and call "
                      "them in the same order",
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
    fsdpc_status status = exchange(comm, mine, all, bytes, error);
    if (status == FSDPC_OK) {
        all[bytes - 1] = all[(other + 1) * bytes - 1] = '\0';
        status = fsdpc_explain_difference(all, host->job_ranks[0], all + other * bytes,
                                          host->job_ranks[other], error);
    }
    free(all);
    return fsdpc_at(error, status, "%s", name);
}

// Every rank has seen the same headers, so all take the same path through the exchanges here.
static fsdpc_status explain(fsdpc_comm *comm, const fsdpc_subject *subject,
                            fsdpc_operation operation, const header *headers, int other,
                            fsdpc_error *error) {
    const fsdpc_host *host = &comm->host;
    const char *whole = subject->family.description ? subject->family.description : "";
    size_t own_bytes = strlen(subject->description), whole_bytes = strlen(whole);
    size_t longer = own_bytes > whole_bytes ? own_bytes : whole_bytes;
    report mine = {.description_bytes = (int64_t)longer + 1, .units = subject->units};
    snprintf(mine.place, sizeof mine.place, "%s%sthe %s of %s (model %" PRIu32 ")",
             subject->asker ? subject->asker : "", subject->asker ? ", prefetching by " : "",
             fsdpc_operation_name(operation), subject->name, subject->model);
    report *reports = malloc((size_t)host->world * sizeof *reports);
    if (!reports)
        return fsdpc_no_memory(error);
    fsdpc_status status = exchange(comm, &mine, reports, sizeof mine, error);
    if (status == FSDPC_OK) {
        bool same = same_request(&headers[0], &headers[other]);
        if (same && headers[0].signature != headers[other].signature)
            status =
                explain_settings(comm, subject->name, subject->description, reports, other, error);
        else if (same && headers[0].family != headers[other].family)
            status = explain_settings(comm, "the ranks are in different models", whole, reports,
                                      other, error);
        else
            status = explain_places(host, headers, reports, error);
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

static fsdpc_status compare(fsdpc_comm *comm, const fsdpc_subject *subject, const header *mine,
                            fsdpc_error *error) {
    header *headers = malloc((size_t)comm->host.world * sizeof *headers);
    if (!headers)
        return fsdpc_no_memory(error);
    fsdpc_status status = exchange(comm, mine, headers, sizeof *mine, error);
    if (!comm->nearby)
        fsdpc_at(
            error, status,
            "no answer from the other ranks, which may be at another unit or have other settings");
    fsdpc_at(error, status, "%s: %s", subject->name, fsdpc_operation_name(mine->operation));
    for (int r = 0; status == FSDPC_OK && r < comm->host.world; r++)
        comm->out_of_step |= headers[r].sequence != mine->sequence;
    for (int r = 1; status == FSDPC_OK && r < comm->host.world; r++)
        if (!same_place(&headers[0], &headers[r]) || headers[0].signature != headers[r].signature)
            status = explain(comm, subject, mine->operation, headers, r, error);
    comm->out_of_step |= status != FSDPC_OK && status != FSDPC_MISMATCH;
    free(headers);
    return status;
}

fsdpc_status fsdpc_comm_agree(fsdpc_comm *comm, const fsdpc_subject *subject,
                              fsdpc_operation operation, fsdpc_error *error) {
    if (!comm->transport)
        return fsdpc_fail(error, FSDPC_BAD_USAGE, "%s: its group is not connected", subject->name);
    if (comm->out_of_step)
        return fsdpc_fail(error, FSDPC_BAD_USAGE, "%s: %s", subject->name, FSDPC_OUT_OF_STEP);
    uint64_t place = fsdpc_hash(subject->name);
    if (subject->asker)
        place = fsdpc_mix(place, fsdpc_hash(subject->asker));
    const fsdpc_family *family = &subject->family;
    header mine = {.sequence = comm->sequence,
                   .unit = place,
                   .family = family->signature,
                   .family_size = family->size ? *family->size : 0,
                   .model = subject->model,
                   .operation = operation,
                   .signature = subject->signature};
    // It leaves out the family's size, which one rank may change alone.
    uint64_t launch = fsdpc_mix(fsdpc_mix(mine.unit, mine.signature),
                                fsdpc_mix((uint64_t)mine.family << 32 | mine.model, operation));
    if (comm->nearby || !fsdpc_history_predicts(&comm->history, launch))
        FSDPC_TRY(compare(comm, subject, &mine, error));
    if (!comm->nearby)
        FSDPC_TRY(fsdpc_history_add(&comm->history, launch, error));
    comm->sequence++;
    return FSDPC_OK;
}

fsdpc_status fsdpc_comm_settle(fsdpc_comm *comm, fsdpc_status launch) {
    if (launch == FSDPC_NO_MEMORY || launch == FSDPC_NO_DEVICE_MEMORY ||
        launch == FSDPC_UNSUPPORTED || launch == FSDPC_DECLINED) {
        comm->sequence--;
        fsdpc_history_clear(&comm->history); // so that this rank asks before it launches again
    } else if (launch != FSDPC_OK) {
        comm->out_of_step = true;
    }
    return launch;
}

fsdpc_status fsdpc_comm_share_dtypes(fsdpc_comm *comm, const uint8_t *mine, uint8_t *all, int count,
                                     bool needed, fsdpc_error *error) {
    const fsdpc_host *host = &comm->host;
    if (comm->nearby)
        return exchange(comm, mine, all, count, error);
    for (int r = 0; !needed && r < host->world; r++)
        memcpy(all + (int64_t)r * count, mine, (size_t)count);
    return ask_host(comm, FSDPC_GRADIENT_LANE, mine, needed ? all : NULL, count, error);
}

fsdpc_status fsdpc_comm_all_reduce(fsdpc_comm *comm, void *data, fsdpc_dtype dtype, int64_t count,
                                   fsdpc_error *error) {
    if (fsdpc_dtype_parts(dtype) == 0)
        return fsdpc_fail(error, FSDPC_BAD_ARGUMENT, "cannot sum %s values",
                          fsdpc_dtype_name(dtype));
    char description[96];
    snprintf(description, sizeof description, "the dtype\t%s\nthe size\t%" PRId64 "\n",
             fsdpc_dtype_name(dtype), count);
    fsdpc_subject subject = {
        .name = "a tensor", .description = description, .signature = fsdpc_hash(description)};
    FSDPC_TRY(fsdpc_comm_agree(comm, &subject, FSDPC_ALL_REDUCE, error));
    fsdpc_transport *transport = comm->transport;
    return fsdpc_comm_settle(comm, transport->all_reduce(transport, data, dtype, count, error));
}

void fsdpc_comm_close(fsdpc_comm *comm) {
    if (comm->transport && comm->transport != comm->nearby)
        comm->transport->close(comm->transport);
    if (comm->nearby)
        comm->nearby->close(comm->nearby);
    comm->transport = comm->nearby = NULL;
    fsdpc_history_clear(&comm->history);
}
