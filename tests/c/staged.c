// Jobs that stay open: overlap, cancelling, and gathers in place.
#include "block.h"

static block awkward(test_rank *self, const char *name) {
    fsdpc_error error = {0};
    block b = {self, name, awkward_specs, awkward_count, .policy = {FSDPC_BF16, FSDPC_F32}};
    OK(block_shard(&b, &error));
    return b;
}

static void jobs_overlap_and_finish_in_any_order(test_rank *self) {
    fsdpc_error error = {0};
    block a = awkward(self, "a"), b = awkward(self, "b");
    OK(block_start_gather(&a, &error));
    OK(block_start_backward(&b, true, &error));
    OK(block_start_gather(&b, &error));
    OK(block_start_gather(&a, &error)); // it is open already
    OK(block_start_backward(&a, true, &error));
    CHECK(self->launches == 4 && self->in_flight == 4);
    FAILS(fsdpc_bucket_plan(&a.bucket, a.specs, a.count, &error), FSDPC_BAD_USAGE,
          "a: gradient reduction is still open");
    OK(count_ranks(self, &error));
    OK(block_finish_backward(&a, &error));
    OK(block_finish_gather(&b, &error));
    OK(block_finish_gather(&a, &error));
    OK(block_finish_backward(&b, &error));
    block_check_grads(&a);
    block_check_grads(&b);
    FAILS(block_finish_gather(&a, &error), FSDPC_BAD_USAGE, "a has no open gather");
    FAILS(block_finish_backward(&a, &error), FSDPC_BAD_USAGE, "a has no open reduction");
    block_drop(&a);
    block_drop(&b);
}

static void all_ranks_may_cancel_a_job(test_rank *self) {
    fsdpc_error error = {0};
    block b = awkward(self, "b");
    OK(block_start_gather(&b, &error));
    OK(block_release(&b, &error));
    OK(block_start_backward(&b, true, &error));
    OK(block_zero_grad(&b, &error));
    CHECK(self->in_flight == 0);
    OK(block_step(&b, &error));
    OK(block_start_gather(&b, &error));
    OK(fsdpc_bucket_plan(&b.bucket, b.specs, b.count, &error)); // the open gather had the old plan
    CHECK(self->in_flight == 0);
    OK(block_start_backward(&b, true, &error));
    block_drop(&b);
    OK(count_ranks(self, &error));
}

static void one_rank_may_cancel_what_it_has_launched(test_rank *self) {
    fsdpc_error error = {0};
    block b = awkward(self, "b");
    OK(block_start_gather(&b, &error));
    OK(self->rank == 1 ? block_release(&b, &error) : block_finish_gather(&b, &error));
    OK(block_start_backward(&b, true, &error));
    OK(self->rank == 1 ? block_zero_grad(&b, &error) : block_finish_backward(&b, &error));
    if (self->rank != 1)
        block_check_grads(&b);
    OK(count_ranks(self, &error));
    block_drop(&b);
}

// Nobody knows how much of it has gone out.
static void a_launch_that_fails_ends_the_comm(test_rank *self) {
    fsdpc_error error = {0};
    block b = awkward(self, "b");
    self->refuses = true;
    FAILS(block_start_gather(&b, &error), FSDPC_SYSTEM, "b: gather for forward: refused");
    self->refuses = false;
    FAILS(block_start_gather(&b, &error), FSDPC_BAD_USAGE, "an earlier collective");
    block_check_shards(&b);
    block_drop(&b);
}

static void only_large_even_parameters_are_gathered_in_place(test_rank *self) {
    enum { ROW = 1 << 15 }; // the least that qualifies, in fp64
    fsdpc_error error = {0};
    int world = self->world;
    fsdpc_spec specs[] = {
        {"large", 2, {world, ROW}, .master = FSDPC_BF16},
        {"small", 1, {world}, .master = FSDPC_F32},
        {"uneven", 2, {world + 1, ROW / 2}, .master = FSDPC_F32},
        {"unaligned", 2, {world, ROW + 1}, .master = FSDPC_F32},
        {"by columns", 3, {2, world, ROW}, .dim = 1, .master = FSDPC_F32},
        {"also large", 1, {world * (ROW + 2)}, .master = FSDPC_F64},
    };
    block mixed = {self, "mixed", specs, LENGTH(specs), .policy = {FSDPC_F64, FSDPC_NO_DTYPE}};
    block lone = mixed;
    lone.count = 1;
    OK(block_shard(&mixed, &error));
    OK(block_shard(&lone, &error));
    OK(block_gather(&mixed, &error));
    CHECK(self->launches == 1 && self->collectives == 3);
    OK(block_start_gather(&lone, &error));
    CHECK(self->launches == 2 && self->collectives == 4); // nothing is left to pack
    FAILS(fsdpc_bucket_finish_gather(&lone.bucket, mixed.gathered, &error), FSDPC_BAD_USAGE,
          "no open gather into this memory");
    OK(block_finish_gather(&lone, &error));
    OK(block_start_gather(&lone, &error));
    OK(block_release(&lone, &error)); // must wait before the memory goes
    block_drop(&mixed);
    block_drop(&lone);
}

static bool never(int rank, int pass, int parameter) {
    (void)rank, (void)pass, (void)parameter;
    return false;
}

static void a_job_may_have_nothing_to_move(test_rank *self) {
    fsdpc_error error = {0};
    fsdpc_spec spec = {"empty", 1, {0}, .master = FSDPC_F32, .trainable = true};
    block empty = {self, "empty", &spec, 1, .policy = {0}}, unused = awkward(self, "unused");
    OK(block_shard(&empty, &error));
    OK(block_step(&empty, &error));
    CHECK(self->launches == 0);
    unused.uses = never;
    OK(block_start_backward(&unused, true, &error));
    CHECK(self->launches == 0 && !unused.bucket.reduction.plan);
    block_drop(&empty);
    block_drop(&unused);
}

void test_staged(void) {
    for (int world = 1; world <= 3; world++) {
        test_setup setup = {world, .slot_bytes = 1024};
        run_on_every_transport(setup, all_ranks_may_cancel_a_job);
        run_on_every_transport(setup, a_job_may_have_nothing_to_move);
        for (setup.carrier = ALL_TO_ALL; world > 1 && setup.carrier <= REDUCE_SCATTER;
             setup.carrier++) {
            setup.in_place = setup.carrier == REDUCE_SCATTER;
            run_ranks(setup, jobs_overlap_and_finish_in_any_order);
            run_ranks(setup, one_rank_may_cancel_what_it_has_launched);
            run_ranks(setup, a_launch_that_fails_ends_the_comm);
            if (setup.in_place)
                run_ranks(setup, only_large_even_parameters_are_gathered_in_place);
        }
    }
}
