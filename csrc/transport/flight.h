// What the staged transport's gathers and reductions share: a job between its start and its finish.
#pragma once

#include "core/transport.h"
#include "transport/fabric.h"
#include "transport/stage.h"

typedef struct fsdpc_staged {
    fsdpc_transport table;
    const fsdpc_device *device;
    fsdpc_fabric *fabric;
} fsdpc_staged;

// Its buffers come from the stream that is current at its start. The allocator may hand them out
// again there the moment they are freed, so they are held until that stream has waited.
typedef struct fsdpc_flight {
    fsdpc_staged *transport;
    fsdpc_stage *stage;
    fsdpc_buffer *buffer, *results; // either may be NULL
    void *stream;
    const fsdpc_device *on; // queues its next kernels: the device, or after a branch a side of it
    void *work;             // the fabric's, if `awaits_fabric`
    bool awaits_fabric;
    void *done; // the event that follows its work on the side stream, or NULL
} fsdpc_flight;

// `plan` may be NULL, for a flight without a stage. `*flight` is set also after a failure, for
// fsdpc_flight_hand_over or fsdpc_flight_retire.
fsdpc_status fsdpc_flight_create(fsdpc_staged *, const fsdpc_plan *, fsdpc_flight **,
                                 fsdpc_error *);

// If the fabric queues on streams, moves the flight to a side stream, behind all that the current
// one has been given so far. So it comes after the flight's allocations.
fsdpc_status fsdpc_flight_branch(fsdpc_flight *, fsdpc_side, fsdpc_error *);

// Does nothing without collectives.
fsdpc_status fsdpc_flight_launch(fsdpc_flight *, const fsdpc_collective *, int count,
                                 const char *label, fsdpc_error *);

// The collective on one section of the buffer. Returns how many that makes: 0 if it is unused.
int fsdpc_flight_section(const fsdpc_flight *, int section, fsdpc_pattern, fsdpc_collective *);

// Ends a start that went as `status` says: gives the flight to `*job`, or frees it after a failure.
fsdpc_status fsdpc_flight_hand_over(fsdpc_flight *, void **job, fsdpc_status status, fsdpc_error *);

// Makes the current stream, or the caller, wait for the flight, and brings it back to that stream.
fsdpc_status fsdpc_flight_arrive(fsdpc_flight *, fsdpc_error *);

// Frees a flight, once it has arrived. Returns `status` if that is a failure.
fsdpc_status fsdpc_flight_retire(fsdpc_flight *, fsdpc_status status, fsdpc_error *);

// ---- staged_gather.c and staged_reduction.c, for the transport's table

fsdpc_status fsdpc_staged_start_gather(fsdpc_transport *, fsdpc_gather *, fsdpc_error *);
fsdpc_status fsdpc_staged_finish_gather(fsdpc_transport *, const fsdpc_gather *, fsdpc_error *);
fsdpc_status fsdpc_staged_start_reduction(fsdpc_transport *, fsdpc_reduction *, fsdpc_error *);
fsdpc_status fsdpc_staged_finish_reduction(fsdpc_transport *, const fsdpc_reduction *,
                                           fsdpc_error *);
