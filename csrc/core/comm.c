#include "core/comm.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/description.h"
#include "core/vote.h"

static fsdpc_status ask_host(fsdpc_comm *comm, fsdpc_lane lane, const void *mine, void *all,
                             int64_t bytes, fsdpc_error *error) {
    double began = fsdpc_now();
    fsdpc_status status = comm->host.exchange(comm->host.context, lane, mine, all, bytes, error);
    comm->waited += fsdpc_now() - began;
    return status;
}

fsdpc_status fsdpc_comm_exchange(fsdpc_comm *comm, const void *mine, void *all, int64_t bytes,
                                 fsdpc_error *error) {
    if (comm->nearby)
        return comm->nearby->exchange(comm->nearby, mine, all, bytes, error);
    return ask_host(comm, FSDPC_VOTE_LANE, mine, all, bytes, error);
}

fsdpc_status fsdpc_comm_share_dtypes(fsdpc_comm *comm, const uint8_t *mine, uint8_t *all, int count,
                                     fsdpc_need needed, fsdpc_error *error) {
    const fsdpc_host *host = &comm->host;
    if (comm->nearby)
        return fsdpc_comm_exchange(comm, mine, all, count, error);
    for (int r = 0; !needed && r < host->world; r++)
        memcpy(all + (int64_t)r * count, mine, (size_t)count);
    fsdpc_lane lane = needed == FSDPC_EVERY_RANK ? FSDPC_DTYPE_LANE : FSDPC_GRADIENT_LANE;
    return ask_host(comm, lane, mine, needed ? all : NULL, count, error);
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
    FSDPC_TRY(fsdpc_agree(comm, &subject, FSDPC_ALL_REDUCE, error));
    fsdpc_transport *transport = comm->transport;
    return fsdpc_settle(comm, transport->all_reduce(transport, data, dtype, count, error));
}

void fsdpc_comm_close(fsdpc_comm *comm) {
    if (comm->transport && comm->transport != comm->nearby)
        comm->transport->close(comm->transport);
    if (comm->nearby)
        comm->nearby->close(comm->nearby);
    comm->transport = comm->nearby = NULL;
    fsdpc_schedule_clear(&comm->schedule);
    free(comm->ballots);
    comm->ballots = NULL;
}
