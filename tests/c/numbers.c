// Whole steps on several ranks, over every transport.
#include "block.h"

#include <math.h>

#include "core/description.h"

// Each rank uses other parameters on each pass, and none uses the second.
static bool now_and_then(int rank, int pass, int parameter) {
    return parameter != 1 && (rank + parameter + pass) % 3 != 0;
}

static void accumulate_and_reduce(block b) {
    fsdpc_error error = {0};
    OK(block_shard(&b, &error));
    OK(block_gather(&b, &error));
    OK(block_start_backward(&b, false, &error));
    CHECK(!b.bucket.reduction.plan);
    FAILS(fsdpc_bucket_plan(&b.bucket, b.specs, 1, &error), FSDPC_BAD_USAGE, "unsynced");
    OK(block_backward(&b, &error));
    OK(block_backward(&b, &error));
    block_check_shards(&b);
    fsdpc_bucket_clear(&b.bucket); // the gradients outlive their bucket
    block_check_grads(&b);
    block_drop(&b);
}

static void steps(test_rank *self) {
    block b = {self, "block", awkward_specs, awkward_count, .policy = {0}};
    accumulate_and_reduce(b);
    b.policy = (fsdpc_policy){FSDPC_BF16, FSDPC_F32};
    b.uses = now_and_then;
    accumulate_and_reduce(b);
}

static void all_reduce(test_rank *self) {
    enum { COUNT = 400 };
    fsdpc_error error = {0};
    double values[COUNT], sums[COUNT];
    for (int k = 0; k < COUNT; k++) {
        values[k] = k % 9 + self->rank;
        sums[k] = k % 9 * self->world + self->world * (self->world - 1) / 2;
    }
    for (fsdpc_dtype dtype = FSDPC_F64; dtype <= FSDPC_C32; dtype++) {
        void *data = encode(values, COUNT, dtype);
        OK(fsdpc_comm_all_reduce(&self->comm, data, dtype, 0, &error));
        OK(fsdpc_comm_all_reduce(&self->comm, data, dtype, COUNT / fsdpc_dtype_parts(dtype),
                                 &error));
        check_values(data, dtype, sums, COUNT);
        free(data);
    }
    FAILS(fsdpc_comm_all_reduce(&self->comm, values, FSDPC_I64, 1, &error), FSDPC_BAD_ARGUMENT,
          "cannot sum int64");
}

static double near_the_largest_half(int rank, int pass, int64_t index) {
    (void)rank, (void)pass;
    return index % 2 ? 49152 : -49152;
}

static void halves_do_not_overflow_where_their_mean_fits(test_rank *self) {
    fsdpc_error error = {0};
    block b = {self, "block", awkward_specs, awkward_count, .policy = {FSDPC_F16, FSDPC_F16}};
    b.divisor = self->world;
    b.gradient_at = near_the_largest_half;
    OK(block_shard(&b, &error));
    OK(block_backward(&b, &error));
    block_drop(&b);
}

// Few of these sums are exact, and some are infinite or NaN.
static double noise(int rank, int pass, int64_t index) {
    uint64_t bits = fsdpc_mix(fsdpc_mix(rank, pass), index);
    return ldexp((double)(int32_t)bits, (int)(bits >> 32) % 21 - 34);
}

// Leaves a digest of this rank's results in the setup's argument.
static void reduce_noise(test_rank *self) {
    uint64_t *digest = (uint64_t *)self->setup->argument + self->rank;
    for (fsdpc_dtype reduce = FSDPC_NO_DTYPE; reduce <= FSDPC_F16; reduce++) {
        fsdpc_error error = {0};
        block b = {self, "block", awkward_specs, awkward_count, .policy = {FSDPC_BF16, reduce},
                   3,    noise,   now_and_then};
        OK(block_shard(&b, &error));
        for (int pass = 0; pass < 2; pass++) {
            OK(block_start_backward(&b, true, &error));
            OK(block_finish_backward(&b, &error));
        }
        for (int i = 0; i < b.count; i++)
            for (int64_t k = 0; b.homes[i] && k < block_shard_bytes(&b, i); k++)
                *digest = fsdpc_mix(*digest, ((const uint8_t *)b.grads[i].data)[k]);
        block_drop(&b);
    }
}

static void an_all_to_all_gives_the_bits_of_shared_memory(int world) {
    uint64_t shared[MAX_WORLD] = {0}, staged[MAX_WORLD] = {0};
    run_ranks((test_setup){world, SHM, .slot_bytes = 1024, .argument = shared}, reduce_noise);
    run_ranks((test_setup){world, ALL_TO_ALL, true, .argument = staged}, reduce_noise);
    CHECK(shared[0] != 0 && memcmp(shared, staged, sizeof shared) == 0);
}

static void everything(test_rank *self) {
    steps(self);
    all_reduce(self);
    halves_do_not_overflow_where_their_mean_fits(self);
}

void test_numbers(void) {
    static const int64_t slots[] = {320, 1 << 16, 0};
    for (int world = 1; world <= 5; world++) {
        run_on_every_transport((test_setup){world, .slot_bytes = 1024}, everything);
        for (int i = 0; i < LENGTH(slots); i++)
            run_ranks((test_setup){world, .slot_bytes = slots[i]}, everything);
        run_ranks((test_setup){world, .in_place = true, .slot_bytes = 320}, everything);
        an_all_to_all_gives_the_bits_of_shared_memory(world);
    }
}
