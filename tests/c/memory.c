// Each allocation of the core and the transports fails in turn. The blocks check every result that
// is reported as a success, the network checks that messages pair up, and the sanitizers the rest.
#include "block.h"

#include "core/order.h"

static const fsdpc_spec specs[] = {
    {"weight", 2, {5, 3}, .master = FSDPC_F32, .trainable = true},
    {"by columns", 2, {2, 7}, .dim = 1, .master = FSDPC_BF16, .trainable = true},
};

typedef struct trial {
    int victim; // or -1 for all ranks
    bool retries;
    int failing;
    int allocations; // to fail in turn
} trial;

// The two blocks are alike in size, so only their values show if the ranks mix them up.
static fsdpc_status train(test_rank *self, block *a, block *b, fsdpc_error *error) {
    FSDPC_TRY(block_gather(a, error));
    FSDPC_TRY(block_gather(b, error));
    FSDPC_TRY(block_start_backward(b, false, error));
    FSDPC_TRY(block_backward(b, error));
    return count_ranks(self, error);
}

static fsdpc_status forget(block *a, block *b, fsdpc_error *error) {
    FSDPC_TRY(block_release(a, error));
    FSDPC_TRY(block_release(b, error));
    return block_zero_grad(b, error);
}

static void steps(test_rank *self) {
    trial *t = self->setup->argument;
    fsdpc_error error = {0};
    block a = {self, "a", specs, 2, .policy = {0}}, b = {self, "b", specs, 2, .policy = {0}};
    OK(block_shard(&a, &error));
    OK(block_shard(&b, &error));
    bool alike = t->victim < 0;
    heap = (test_heap){.failing = alike || t->victim == self->rank ? t->failing : 0};
    // A rank that goes on without the others can only be waited out.
    self->timeout = t->retries && !alike ? 0.01 : 60;

    int done = 0, failures = 0;
    for (int attempt = 0; attempt < 3 && done < 2; attempt++) {
        fsdpc_status status = train(self, &a, &b, &error);
        done += status == FSDPC_OK;
        // Across hosts the second step differs: most of it is predicted.
        if (!t->failing && self->rank == 0 && (done == 1 || self->setup->across_hosts))
            t->allocations = heap.count;
        failures += status == FSDPC_NO_MEMORY;
        CHECK(status != FSDPC_TIMEOUT || self->timeout < 1);
        bool goes_on = t->retries && (status == FSDPC_NO_MEMORY || status == FSDPC_MISMATCH);
        if ((status != FSDPC_OK && !goes_on) || forget(&a, &b, &error) != FSDPC_OK)
            break;
    }
    CHECK(failures == (heap.failing && heap.count >= heap.failing));
    check(!alike || done == 2, error.message, __FILE__, __LINE__);
    block_check_shards(&a);
    block_check_shards(&b);
    block_drop(&a);
    block_drop(&b);
}

static void fail_each_allocation_of_a_step(test_setup setup) {
    trial t = {.victim = -1};
    setup.argument = &t;
    run_ranks(setup, steps);
    CHECK(t.allocations > 10);
    for (t.failing = 1; t.failing <= t.allocations; t.failing++)
        for (int kind = 0; kind < (setup.world > 1 ? 3 : 1); kind++) {
            t.victim = kind == 0 ? -1 : t.failing % setup.world;
            t.retries = kind != 1;
            run_ranks(setup, steps);
        }
}

// ---- Outside a step. Each of these is repeated until its failing allocation is never reached.

typedef struct attempt {
    int failing;
    bool reached;
} attempt;

static void arm(test_rank *self) {
    heap = (test_heap){.failing = self->rank ? 0 : ((attempt *)self->setup->argument)->failing};
}

static void judge(test_rank *self, fsdpc_status status) {
    if (self->rank == 0) {
        bool reached = ((attempt *)self->setup->argument)->reached = heap.count >= heap.failing;
        CHECK(reached == (status == FSDPC_NO_MEMORY));
    }
    CHECK(status != FSDPC_TIMEOUT);
    heap.failing = 0;
}

static void fail_each_allocation(test_setup setup, void (*body)(test_rank *)) {
    attempt a = {.reached = true};
    setup.argument = &a;
    while (a.reached) {
        a.failing++;
        run_ranks(setup, body);
    }
    CHECK(a.failing > 1);
}

static void connecting(test_rank *self) {
    fsdpc_error error = {0};
    arm(self);
    fsdpc_status status = reconnect(self, &error);
    judge(self, status == FSDPC_OK ? count_ranks(self, &error) : status);
}

static void sharding(test_rank *self) {
    fsdpc_error error = {0};
    block b = {self, "b", specs, 2, .policy = {0}};
    arm(self);
    judge(self, block_shard(&b, &error));
    block_drop(&b);
}

static void changing_a_bucket(test_rank *self) {
    fsdpc_error error = {0};
    block b = {self, "b", specs, 2, .policy = {0}};
    OK(block_shard(&b, &error));
    const void *shards[2];
    for (int i = 0; i < 2; i++)
        shards[i] = fsdpc_buffer_at(b.bucket.shards, b.bucket.plan->params[i].shard_offset);
    arm(self);
    fsdpc_status status = fsdpc_bucket_adopt(&b.bucket, shards, &error);
    if (status == FSDPC_OK)
        status = fsdpc_bucket_plan(&b.bucket, specs, 1, &error);
    judge(self, status);
    if (status != FSDPC_OK)
        OK(block_step(&b, &error));
    block_drop(&b);
}

// Rank 0 may fail while the ranks tell each other what differs. Then it tries to go on.
static void disagreeing(test_rank *self) {
    fsdpc_error error = {0};
    block b = {self, "b", specs, 2, .policy = {.reduce = self->rank ? FSDPC_F64 : FSDPC_F32}};
    OK(block_shard(&b, &error));
    arm(self);
    fsdpc_status status = block_gather(&b, &error);
    CHECK(status != FSDPC_OK);
    judge(self, status);
    CHECK(count_ranks(self, &error) != FSDPC_TIMEOUT);
    block_drop(&b);
}

// Rank 0 shrugs off a prefetch that fails, so its next header matches that of peers who launched
// it.
static void prefetching(test_rank *self) {
    fsdpc_error error = {0};
    block a = {self, "a", specs, 2, .policy = {0}}, b = {self, "b", specs, 2, .policy = {0}};
    OK(block_shard(&a, &error));
    OK(block_shard(&b, &error));
    arm(self);
    fsdpc_status status = block_start_gather(&a, &error);
    judge(self, status);
    if (status != FSDPC_MISMATCH)
        CHECK(block_gather(&b, &error) != FSDPC_TIMEOUT);
    block_drop(&a);
    block_drop(&b);
}

static void visiting(test_rank *self) {
    fsdpc_error error = {0};
    fsdpc_order order = {0};
    fsdpc_status status = FSDPC_OK;
    arm(self);
    for (int bucket = 0, next; status == FSDPC_OK && bucket < 40; bucket++)
        status = fsdpc_order_visit(&order, bucket, &next, &error);
    judge(self, status);
    fsdpc_order_clear(&order);
}

void test_memory(void) {
    static const test_setup setups[] = {
        {1, .carrier = ALL_TO_ALL},
        {2, SHM, .slot_bytes = 256},
        {2, ALL_TO_ALL, .across_hosts = true},
        {2, REDUCE_SCATTER, .slot_bytes = 256},
        {2, REDUCE_SCATTER, .across_hosts = true},
    };
    for (int i = 0; i < LENGTH(setups); i++) {
        test_setup setup = setups[i];
        fail_each_allocation_of_a_step(setup);
        if (setup.world > 1)
            fail_each_allocation(setup, disagreeing);
        if (setup.world > 1 && setup.carrier != SHM)
            fail_each_allocation(setup, prefetching);
        setup.slot_bytes = 0;
        fail_each_allocation(setup, connecting);
    }
    fail_each_allocation(setups[0], sharding);
    fail_each_allocation(setups[0], changing_a_bucket);
    fail_each_allocation(setups[0], visiting);
}
