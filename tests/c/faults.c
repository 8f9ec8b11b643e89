// Ranks that disagree, stall or leave. The harness's ranks go by the names 10, 11 and so on.
#include "block.h"

#include <time.h>

static fsdpc_status gather(test_rank *self, const char *name, int64_t rows, fsdpc_error *error) {
    fsdpc_spec spec = {"weight", 2, {rows, 12 / rows}, .master = FSDPC_F32};
    block b = {self, name, &spec, 1, .policy = {0}};
    CHECK(block_shard(&b, error) == FSDPC_OK);
    fsdpc_status status = block_gather(&b, error);
    block_drop(&b);
    return status;
}

static void all_learn_what_differs_and_can_go_on(test_rank *self) {
    fsdpc_error error = {0};
    FAILS(gather(self, "a", self->rank == 2 ? 4 : 3, &error), FSDPC_MISMATCH,
          "a: the shape of weight is (3, 4) on rank 10 but (4, 3) on rank 12");
    FAILS(gather(self, self->rank == 1 ? "b" : "a", 3, &error), FSDPC_MISMATCH,
          "rank 10 is at the gather for forward of a (model 1), "
          "rank 11 is at the gather for forward of b (model 1);");
    OK(gather(self, "a", 3, &error));
    OK(count_ranks(self, &error));
}

static void a_slow_rank_wakes_the_sleepers(test_rank *self) {
    fsdpc_error error = {0};
    if (self->rank == 1)
        nanosleep(&(struct timespec){0, 120000000}, NULL);
    OK(count_ranks(self, &error));
}

static void a_stalled_rank_is_named_and_later_finds_the_others_gone(test_rank *self) {
    fsdpc_error error = {0};
    self->timeout = 0.1;
    if (self->rank != 1) {
        FAILS(count_ranks(self, &error), FSDPC_TIMEOUT,
              "timed out after 0.1 s waiting for rank 11");
        FAILS(count_ranks(self, &error), FSDPC_BAD_USAGE, "an earlier collective");
    }
    wait_for_all(self);
    if (self->rank == 1)
        FAILS(count_ranks(self, &error), FSDPC_PEER, "rank 10 gave up");
}

static void a_rank_that_has_left_is_named(test_rank *self) {
    fsdpc_error error = {0};
    OK(count_ranks(self, &error));
    if (self->rank != 2)
        FAILS(count_ranks(self, &error), FSDPC_PEER, "rank 12 has exited");
}

static void the_host_can_interrupt_a_wait(test_rank *self) {
    fsdpc_error error = {0};
    self->interrupted = true;
    if (self->rank == 0)
        FAILS(count_ranks(self, &error), FSDPC_HOST, "interrupted");
    wait_for_all(self);
}

// Shared memory moves nothing until the finish, so the others would read the next header as data.
static void a_rank_that_drops_a_job_is_named(test_rank *self) {
    fsdpc_error error = {0};
    block b = {self, "b", awkward_specs, awkward_count, .policy = {0}};
    OK(block_shard(&b, &error));
    OK(block_start_backward(&b, true, &error));
    if (self->rank == 1) {
        OK(block_zero_grad(&b, &error));
        FAILS(count_ranks(self, &error), FSDPC_PEER, "out of step with rank 10");
    } else {
        FAILS(block_finish_backward(&b, &error), FSDPC_PEER, "out of step with rank 11");
    }
    FAILS(count_ranks(self, &error), FSDPC_BAD_USAGE, "an earlier collective");
    block_drop(&b);
}

// Rank 2 agrees to a gather, and then stays away from it.
static void a_wait_in_the_background_ends_as_any_other(test_rank *self) {
    fsdpc_error error = {0};
    block b = {self, "b", awkward_specs, awkward_count, .policy = {0}};
    OK(block_shard(&b, &error));
    OK(block_gather(&b, &error));
    self->timeout = self->rank == 0 ? 0.1 : 60;
    self->interrupted = false;
    if (self->rank == 2) {
        OK(fsdpc_agree(&self->comm, &b.bucket.subject, FSDPC_GATHER_FOR_FORWARD, &error));
    } else {
        OK(block_start_gather(&b, &error));
        self->interrupted = self->rank == 1;
        fsdpc_status status = block_finish_gather(&b, &error);
        // Whichever of the two gives up first also ends the other's wait.
        CHECK(status == (self->rank == 0 ? FSDPC_TIMEOUT : FSDPC_HOST) || status == FSDPC_PEER);
        FAILS(block_gather(&b, &error), FSDPC_BAD_USAGE, FSDPC_OUT_OF_STEP);
    }
    wait_for_all(self);
    block_drop(&b);
}

void test_faults(void) {
    test_setup three = {3, SHM, .slot_bytes = 192};
    run_ranks(three, a_rank_that_drops_a_job_is_named);
    run_on_every_transport(three, all_learn_what_differs_and_can_go_on);
    run_ranks(three, a_slow_rank_wakes_the_sleepers);
    run_ranks(three, a_stalled_rank_is_named_and_later_finds_the_others_gone);
    run_ranks(three, a_rank_that_has_left_is_named);
    run_ranks(three, the_host_can_interrupt_a_wait);

    three.in_place = true;
    run_ranks(three, a_wait_in_the_background_ends_as_any_other);
}
