// What a bucket's collectives have cost this rank so far. Times are the host's.
#pragma once

#include <stdint.h>
#include <time.h>

typedef struct fsdpc_counters {
    int64_t gathers, reductions;
    int64_t gathered_bytes; // of the other ranks' rows
    int64_t reduced_bytes;  // of this rank's gradients for the other ranks' rows
    double seconds, waited; // the second is the part of the first that went to waiting for others
} fsdpc_counters;

static inline double fsdpc_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}
