#include "transport/stores.h"

#include <math.h>

// A smaller write is over too soon to time, or to matter.
#define LEAST_BYTES ((int64_t)64 << 10)
// One write in so many goes the way that seems worse.
#define TRIAL_EVERY 16
// The writer does not see that streaming also makes a near peer read from memory.
#define READERS_LOSS 1.2

bool fsdpc_stores_choose(fsdpc_stores *stores, int64_t bytes) {
    if (bytes < LEAST_BYTES)
        return false;
    bool better = stores->cost[true] * READERS_LOSS < stores->cost[false];
    return ++stores->writes % TRIAL_EVERY == 0 ? !better : better;
}

void fsdpc_stores_learn(fsdpc_stores *stores, bool streamed, int64_t bytes, double seconds) {
    if (bytes < LEAST_BYTES)
        return;
    // A write that was interrupted says little, so good news counts for more than bad.
    double *cost = &stores->cost[streamed], now = seconds / (double)bytes;
    *cost = *cost == 0 ? now : now < *cost ? (*cost + now) / 2 : fmin(now, *cost * 1.1);
}
