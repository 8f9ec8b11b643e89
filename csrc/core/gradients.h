// A bucket's gradients on their way to a reduction: their dtypes, their sums over microbatches
// without sync, and the places for their results.
#pragma once

#include "core/buffer.h"
#include "core/comm.h"

// What is kept for each parameter from one backward to the next.
typedef struct fsdpc_tally {
    fsdpc_buffer *sum; // of the unsynced gradients, whole and in the reduce dtype; or NULL
    bool owed;         // it was trainable in a backward without sync, so some rank may have a sum
    uint32_t arrivals; // a bit for each dtype that its gradient has had
} fsdpc_tally;

typedef struct fsdpc_gradients {
    int count;
    bool unsynced; // some parameter is owed
    fsdpc_tally *tallies;
    fsdpc_gradient *entries; // of the latest backward
    uint8_t *dtypes;         // [rank][parameter], with room for the messages that bring them
    double *waits;           // what each rank last said of its waiting
    bool knows_waits;
    // This rank may yet ask for another reduction in this backward. Once the ranks have shared
    // their dtypes: any may, for all that this one knows.
    bool more;
} fsdpc_gradients;

// NULL if out of memory. Destroying NULL does nothing.
fsdpc_gradients *fsdpc_gradients_create(int count, int world);
void fsdpc_gradients_destroy(fsdpc_gradients *);

// Checks a backward's gradients, and makes them the entries.
fsdpc_status fsdpc_gradients_take(fsdpc_gradients *, const fsdpc_plan *, const fsdpc_term *arrived,
                                  fsdpc_error *);

// Makes the results of an earlier stage, which ran under `plan`, the entries. With NULL,
// there are none.
void fsdpc_gradients_inherit(fsdpc_gradients *, const fsdpc_gradients *earlier, const fsdpc_plan *);

// Whether any rank may have a gradient. All ranks answer alike.
bool fsdpc_gradients_are_expected(const fsdpc_gradients *);

// Adds the entries to the unsynced sums, and puts each sum in its entry's place. Only with `keep`
// does it start new sums: a syncing backward lets the transport read such gradients as they are.
fsdpc_status fsdpc_gradients_accumulate(fsdpc_gradients *, const fsdpc_plan *, const fsdpc_device *,
                                        bool keep, fsdpc_error *);
void fsdpc_gradients_drop_unsynced(fsdpc_gradients *);
void fsdpc_gradients_drop_one(fsdpc_gradients *, int index);

// Collective. Learns which parameters have a gradient on some rank and, if needed, in which dtypes.
// The ranks also tell each other how long they have `waited`, which shows the slowest.
fsdpc_status fsdpc_gradients_share(fsdpc_gradients *, const fsdpc_plan *, fsdpc_comm *, fsdpc_need,
                                   double waited, fsdpc_error *);

// Gives each of those a place for its result: `earlier[i]` if that has a dtype, or else in
// `*fresh`. `earlier` may be NULL.
fsdpc_status fsdpc_place_results(const fsdpc_reduction *, const fsdpc_device *,
                                 const fsdpc_term *earlier, fsdpc_buffer **fresh, fsdpc_error *);

// For results that were placed and written early: adds each to `earlier[i]`, if that has a dtype,
// which then is its place.
fsdpc_status fsdpc_join_results(const fsdpc_reduction *, const fsdpc_device *,
                                const fsdpc_term *earlier, fsdpc_error *);
