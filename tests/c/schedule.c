// Votes across hosts, where ranks agree on a pass at its first launch, and then follow a schedule.
#include "tape.h"

static const fsdpc_spec specs[] = {
    {"weight", 2, {5, 3}, .master = FSDPC_F32, .trainable = true},
    {"bias", 1, {5}, .master = FSDPC_F32, .trainable = true},
};

// ---- One rank's record

enum { FENCE = -1 };

static fsdpc_request request_for(int unit) {
    return (fsdpc_request){.unit = (uint64_t)unit,
                           .operation = unit == FENCE ? FSDPC_FENCE : FSDPC_GATHER_FOR_FORWARD};
}

// Returns whether this rank offers a schedule. The others are taken to do as it does.
static bool vote_on(fsdpc_schedule *schedule, int unit) {
    fsdpc_error error = {0};
    fsdpc_request request = request_for(unit);
    uint64_t offer;
    OK(fsdpc_schedule_offer(schedule, &request, &offer, &error));
    fsdpc_schedule_note(schedule, &request, offer != 0);
    return offer != 0;
}

// A forward through `count` units from `first` on, and its fence. Returns whether it was offered.
static bool run_pass(fsdpc_schedule *schedule, int first, int count) {
    bool offered = vote_on(schedule, first);
    for (int unit = first + 1; unit < first + count; unit++) {
        const fsdpc_request *next = fsdpc_schedule_next(schedule), mine = request_for(unit);
        CHECK(!next || (offered && fsdpc_same_job(next, &mine)));
        if (next)
            fsdpc_schedule_advance(schedule, &mine);
        else
            CHECK(!vote_on(schedule, unit));
    }
    while (fsdpc_schedule_next(schedule))
        fsdpc_schedule_advance(schedule, NULL);
    CHECK(!vote_on(schedule, FENCE));
    return offered;
}

static void a_pass_is_offered_once_it_has_come_again(void) {
    fsdpc_schedule schedule = {0};
    vote_on(&schedule, FENCE);
    vote_on(&schedule, FENCE);
    for (int i = 0; i < 10; i++)
        CHECK(run_pass(&schedule, 0, 3) == (i >= 2) && run_pass(&schedule, 7, 2) == (i >= 2));
    fsdpc_schedule_distrust(&schedule);
    CHECK(!run_pass(&schedule, 0, 3) && !run_pass(&schedule, 7, 2));
    fsdpc_schedule_clear(&schedule);
}

static void a_pass_that_keeps_changing_is_offered_ever_more_rarely(void) {
    fsdpc_schedule schedule = {0};
    for (int i = 0; i < 4; i++)
        run_pass(&schedule, 0, 3);
    for (int changes = 1; changes < 8; changes++) {
        CHECK(run_pass(&schedule, 0, 2));
        int waited = 0;
        while (waited < 100 && !run_pass(&schedule, 0, 3))
            waited++;
        CHECK(waited == fsdpc_min(1 << changes, 32));
    }
    fsdpc_schedule_clear(&schedule);
}

static void the_record_is_bounded_and_learns_on(void) {
    fsdpc_schedule schedule = {0};
    for (int first = 10; first < 3000; first++)
        CHECK(!run_pass(&schedule, first, 2) && schedule.count <= 1024);
    for (int i = 0; i < 4; i++)
        CHECK(!run_pass(&schedule, 0, (1 << 16) + 1));
    for (int i = 0; i < 4; i++)
        CHECK(run_pass(&schedule, 0, 3) == (i >= 2));
    fsdpc_schedule_clear(&schedule);
}

// ---- Buckets without a step, which cannot serve. A step of both blocks is one pass.

static void train(block blocks[2], int steps) {
    fsdpc_error error = {0};
    for (int i = 0; i < 2 * steps; i++)
        OK(block_step(&blocks[i % 2], &error));
}

// Runs the test in `argument` on two blocks, once their steps have a schedule.
typedef struct steady_test {
    void (*body)(test_rank *, block *a, block *b);
} steady_test;

static void in_the_steady_state(test_rank *self) {
    fsdpc_error error = {0};
    block blocks[] = {{self, "a", specs, 2, .policy = {0}}, {self, "b", specs, 2, .policy = {0}}};
    OK(block_shard(&blocks[0], &error));
    OK(block_shard(&blocks[1], &error));
    train(blocks, 3);
    CHECK(self->questions == 12);
    self->questions = self->answers = self->launches = 0;
    ((steady_test *)self->setup->argument)->body(self, &blocks[0], &blocks[1]);
    block_drop(&blocks[0]);
    block_drop(&blocks[1]);
}

static void a_pass_costs_one_vote_on_its_first_launch(test_rank *self, block *a, block *b) {
    fsdpc_error error = {0};
    for (int step = 1; step <= 5; step++) {
        OK(block_gather(a, &error));
        CHECK(self->questions == step);
        OK(block_backward(a, &error));
        OK(block_step(b, &error));
        CHECK(self->questions == step && self->launches == 4 * step);
    }
    CHECK(self->answers == (self->setup->carrier == ALL_TO_ALL ? 10 : 0));
}

static bool all_but_the_bias_on_rank_1(int rank, int pass, int parameter) {
    (void)pass;
    return rank != 1 || parameter != 1;
}

static void only_a_rank_that_lacks_a_gradient_waits(test_rank *self, block *a, block *b) {
    b->uses = all_but_the_bias_on_rank_1;
    train(a, 1);
    CHECK(self->questions == 1);
    CHECK(self->answers == (self->setup->carrier == ALL_TO_ALL ? 2 : self->rank == 1));
}

static void check_that_a_schedule_comes_back(test_rank *self, block *a) {
    train(a, 3);
    self->questions = 0;
    train(a, 1);
    CHECK(self->questions == 1);
}

// A rank that has dropped a bucket offers nothing, since its schedules may name that.
static void unequal_offers_mean_voting(test_rank *self, block *a, block *b) {
    (void)b;
    self->comm.has_lost = self->rank == 1;
    train(a, 1);
    CHECK(self->questions == 4 && self->launches == 4);
    check_that_a_schedule_comes_back(self, a);
}

static void all_may_depart_together(test_rank *self, block *a, block *b) {
    (void)b;
    fsdpc_error error = {0};
    OK(block_step(a, &error));
    OK(count_ranks(self, &error));
    CHECK(self->questions == 2);
    check_that_a_schedule_comes_back(self, a);
}

static void all_are_told_of_a_rank_that_begins_another_pass(test_rank *self, block *a, block *b) {
    fsdpc_error error = {0};
    FAILS(block_gather(self->rank == 1 ? b : a, &error), FSDPC_MISMATCH,
          "rank 10 is at the gather for forward of a (model 1), rank 11 is at the gather for "
          "forward of b");
    CHECK(self->launches == 0);
    check_that_a_schedule_comes_back(self, a);
}

// Leaves the ranks where the gather of b is scheduled.
static void begin_a_pass(test_rank *self, block *a) {
    fsdpc_error error = {0};
    OK(block_step(a, &error));
    self->questions = self->launches = 0;
}

static void all_that_depart_differently_are_told(test_rank *self, block *a, block *b) {
    (void)b;
    fsdpc_error error = {0};
    begin_a_pass(self, a);
    FAILS(self->rank == 1 ? count_ranks(self, &error) : block_gather(a, &error), FSDPC_MISMATCH,
          "rank 10 is at the gather for forward of a (model 1), rank 11 is at the all-reduce");
    CHECK(self->launches == 0);
    train(a, 1);
}

static void depart_alone(test_rank *self, block *b, block *departing, const char *message) {
    fsdpc_error error = {0};
    wait_for_all(self);
    self->timeout = 0.03;
    if (self->rank == 1) {
        FAILS(block_gather(departing, &error), FSDPC_TIMEOUT, message);
        FAILS(block_gather(b, &error), FSDPC_BAD_USAGE, "an earlier collective");
        CHECK(self->questions == 1 && self->launches == 0);
    } else {
        FAILS(block_gather(b, &error), FSDPC_TIMEOUT, "b: gather for forward: timed out");
        CHECK(self->questions == 0);
    }
    wait_for_all(self);
}

static void a_rank_at_another_unit_asks_and_launches_nothing(test_rank *self, block *a, block *b) {
    begin_a_pass(self, a);
    depart_alone(self, b, a, "a: gather for forward: no answer from the other ranks");
}

static void so_does_one_whose_settings_changed(test_rank *self, block *a, block *b) {
    fsdpc_error error = {0};
    begin_a_pass(self, a);
    fsdpc_spec changed[] = {specs[0], specs[1]};
    changed[1].trainable = self->rank != 1;
    OK(fsdpc_bucket_plan(&b->bucket, changed, 2, &error));
    depart_alone(self, b, b, "b: gather for forward: no answer from the other ranks");
}

// The others answer with the very same bucket, but have launched another first.
static void a_late_answer_is_no_agreement(test_rank *self, block *a, block *b) {
    fsdpc_error error = {0};
    begin_a_pass(self, a);
    if (self->rank != 1)
        OK(block_start_gather(b, &error));
    FAILS(block_gather(a, &error), FSDPC_MISMATCH, "diverged");
    FAILS(count_ranks(self, &error), FSDPC_BAD_USAGE, "an earlier collective");
    CHECK(self->launches == (self->rank != 1));
}

// ---- A model's step, whose ranks can serve

// Returns how many messages the step's votes took.
static int run_step(run *r) {
    toy *t = &r->toy;
    r->length = t->rank->questions = t->rank->launches = 0;
    STEP(run_forward(r, true));
    STEP(run_backward(r, true));
    check_nothing_is_open(t);
    return t->rank->questions;
}

static void a_rank_that_skips_a_unit_serves_it_without_a_vote(test_rank *self) {
    enum { STEADY = 4 }; // a first launch and a fence, in each of two passes
    run *r = run_create(self, true, SHARDED);
    for (int step = 0; step < 5; step++)
        run_step(r);
    CHECK(run_step(r) == STEADY && r->toy.served_gathers == 0);
    int launches = self->launches;

    r->accounts[2].parent = self->rank == 1 ? -1 : 0;
    CHECK(run_step(r) == STEADY && self->launches == launches);
    CHECK(r->toy.served_reductions == (self->rank == 1));
    int passes[] = {7, 6, 7};
    block_check_uneven_grads(&r->toy.units[2].members[0].block, passes);

    r->accounts[2].parent = 0;
    CHECK(run_step(r) > STEADY);
    for (int step = 0; step < 5; step++)
        run_step(r);
    CHECK(run_step(r) == STEADY);
    run_destroy(r);
}

void test_schedule(void) {
    steady_test tests[] = {
        {a_pass_costs_one_vote_on_its_first_launch},
        {only_a_rank_that_lacks_a_gradient_waits},
        {unequal_offers_mean_voting},
        {all_may_depart_together},
        {all_are_told_of_a_rank_that_begins_another_pass},
        {all_that_depart_differently_are_told},
        {a_rank_at_another_unit_asks_and_launches_nothing},
        {so_does_one_whose_settings_changed},
        {a_late_answer_is_no_agreement},
    };
    a_pass_is_offered_once_it_has_come_again();
    a_pass_that_keeps_changing_is_offered_ever_more_rarely();
    the_record_is_bounded_and_learns_on();
    for (test_carrier carrier = ALL_TO_ALL; carrier <= REDUCE_SCATTER; carrier++) {
        for (int i = 0; i < LENGTH(tests); i++)
            run_ranks((test_setup){3, carrier, true, .argument = &tests[i]}, in_the_steady_state);
        run_ranks((test_setup){3, carrier, .across_hosts = true},
                  a_rank_that_skips_a_unit_serves_it_without_a_vote);
    }
}
