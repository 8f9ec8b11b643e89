// The C tests' harness: checks, ranks as threads of one process, and allocations that fail.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/bucket.h"

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)

// Both need an fsdpc_error called `error` in scope.
#define OK(call) check((call) == FSDPC_OK, error.message, __FILE__, __LINE__)
#define FAILS(call, status, text)                                                                  \
    check((call) == (status) && strstr(error.message, text), error.message, __FILE__, __LINE__)

void check(bool ok, const char *text, const char *file, int line);

// ---- Ranks

enum { MAX_WORLD = 8 };

// All but the first are the staged transport, or in a world of one the transport for that.
typedef enum test_carrier {
    SHM,
    ALL_TO_ALL,     // on the CPU device
    REDUCE_SCATTER, // on a device whose sums take one term, as a GPU's do
} test_carrier;

typedef struct test_setup {
    int world;
    test_carrier carrier;
    bool across_hosts; // headers go through the host, and not through shared memory
    bool in_place;     // which over shared memory means on a thread
    // With this the ranks share one mapping, which the thread sanitizer needs to see their races.
    // With 0 they meet as processes do, each with its own.
    int64_t slot_bytes;
    // If set, only rank 1 runs. Its peers send whatever it sends, after this has changed it.
    void (*tamper)(int channel, uint8_t *message, int64_t bytes);
    int columns; // if set, the ranks form a mesh, whose rows and columns are groups too
    void *argument;
    int seed; // of a random test, which a failed check then names
} test_setup;

typedef struct test_rank {
    int rank, world;
    const test_setup *setup;
    fsdpc_comm comm;
    double timeout;
    bool interrupted;                     // makes the next long wait end as Ctrl-C would
    bool refuses;                         // makes the fabric fail its launches
    int questions;                        // messages on the host's header lane
    int answers;                          // waits on its gradient lane
    int launches, collectives, in_flight; // of the fabric
    struct test_rank *row, *column;       // the same rank in those groups, on a mesh
    struct test_job *job;
    struct test_network *network;
} test_rank;

// Runs `body` on connected ranks, which errors call 10, 11 and so on.
void run_ranks(test_setup, void (*body)(test_rank *));

// Runs it once for each carrier, on one host and across hosts. It takes the rest from `setup`.
void run_on_every_transport(test_setup, void (*body)(test_rank *));

// Drops the rank's comm, and connects a new one.
fsdpc_status reconnect(test_rank *, fsdpc_error *);

// Waits for all ranks, without the transport.
void wait_for_all(test_rank *);

// Sums a one from each rank, and checks the result.
fsdpc_status count_ranks(test_rank *, fsdpc_error *);

// ---- Memory

// What the core's allocations do on this thread. All zeros lets them succeed.
typedef struct test_heap {
    int count;      // so far
    int failing;    // the one with this number fails; the first is 1
    size_t largest; // larger ones fail
} test_heap;

extern _Thread_local test_heap heap;

// The tests' own allocations, which neither count nor fail.
void *take(int64_t bytes);
void *duplicate(const void *data, int64_t bytes);

void test_plan(void);
void test_kernels(void);
void test_numbers(void);
void test_step(void);
void test_uneven(void);
void test_order(void);
void test_faults(void);
void test_schedule(void);
void test_staged(void);
void test_memory(void);
void test_fuzz(void);
