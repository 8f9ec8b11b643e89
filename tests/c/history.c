// Headers across hosts, where a rank asks only when it departs from the agreed history.
#include "block.h"

static const fsdpc_spec specs[] = {
    {"weight", 2, {5, 3}, .master = FSDPC_F32, .trainable = true},
    {"bias", 1, {5}, .master = FSDPC_F32, .trainable = true},
};

static void the_last_two_launches_predict_the_next(void) {
    fsdpc_error error = {0};
    fsdpc_history history = {0};
    static const uint64_t cycle[] = {1, 2, 1, 3, 0};
    for (int i = 0; i < 30; i++) {
        CHECK(fsdpc_history_predicts(&history, cycle[i % 5]) == (i >= 6));
        CHECK(!fsdpc_history_predicts(&history, 4));
        OK(fsdpc_history_add(&history, cycle[i % 5], &error));
    }
    for (uint64_t launch = 10; launch < 100000; launch++) { // several times its capacity
        CHECK(!fsdpc_history_predicts(&history, launch));
        OK(fsdpc_history_add(&history, launch, &error));
    }
    for (int i = 0; i < 10; i++)
        OK(fsdpc_history_add(&history, cycle[i % 5], &error));
    CHECK(fsdpc_history_predicts(&history, cycle[0]));
    fsdpc_history_clear(&history);
}

static void train(block blocks[2], int steps) {
    fsdpc_error error = {0};
    for (int i = 0; i < 2 * steps; i++)
        OK(block_step(&blocks[i % 2], &error));
}

// Runs the test in `argument` on two blocks, once their steps have become predictable.
typedef struct steady_test {
    void (*body)(test_rank *, block *a, block *b);
} steady_test;

static void in_the_steady_state(test_rank *self) {
    fsdpc_error error = {0};
    block blocks[] = {{self, "a", specs, 2, .policy = {0}}, {self, "b", specs, 2, .policy = {0}}};
    OK(block_shard(&blocks[0], &error));
    OK(block_shard(&blocks[1], &error));
    train(blocks, 2);
    CHECK(self->questions > 0);
    self->questions = self->answers = self->launches = 0;
    ((steady_test *)self->setup->argument)->body(self, &blocks[0], &blocks[1]);
    block_drop(&blocks[0]);
    block_drop(&blocks[1]);
}

static void nobody_asks(test_rank *self, block *a, block *b) {
    (void)b;
    train(a, 5);
    CHECK(self->questions == 0 && self->launches == 20);
    CHECK(self->answers == (self->setup->carrier == ALL_TO_ALL ? 10 : 0));
}

static bool all_but_the_bias_on_rank_1(int rank, int pass, int parameter) {
    (void)pass;
    return rank != 1 || parameter != 1;
}

static void only_a_rank_that_lacks_a_gradient_waits(test_rank *self, block *a, block *b) {
    b->uses = all_but_the_bias_on_rank_1;
    train(a, 1);
    CHECK(self->questions == 0);
    CHECK(self->answers == (self->setup->carrier == ALL_TO_ALL ? 2 : self->rank == 1));
}

static void all_may_depart_together(test_rank *self, block *a, block *b) {
    fsdpc_error error = {0};
    OK(block_step(b, &error));
    CHECK(self->questions > 0);
    train(a, 2);
    self->questions = 0;
    train(a, 1);
    CHECK(self->questions == 0);
}

static void all_that_depart_differently_are_told(test_rank *self, block *a, block *b) {
    fsdpc_error error = {0};
    FAILS(self->rank == 1 ? count_ranks(self, &error) : block_gather(b, &error), FSDPC_MISMATCH,
          "rank 10 is at the gather for forward of b (model 1), rank 11 is at the all-reduce");
    CHECK(self->launches == 0);
    train(a, 1);
}

static void depart_alone(test_rank *self, block *a, block *departing, const char *message) {
    fsdpc_error error = {0};
    self->timeout = 0.03;
    if (self->rank == 1) {
        FAILS(block_gather(departing, &error), FSDPC_TIMEOUT, message);
        FAILS(block_gather(a, &error), FSDPC_BAD_USAGE, "an earlier collective");
        CHECK(self->questions == 1 && self->launches == 0);
    } else {
        FAILS(block_gather(a, &error), FSDPC_TIMEOUT, "a: gather for forward: timed out");
        CHECK(self->questions == 0);
    }
    wait_for_all(self);
}

static void a_rank_at_another_unit_asks_and_launches_nothing(test_rank *self, block *a, block *b) {
    depart_alone(self, a, b, "b: gather for forward: no answer from the other ranks");
}

static void so_does_one_whose_settings_changed(test_rank *self, block *a, block *b) {
    (void)b;
    fsdpc_error error = {0};
    OK(fsdpc_bucket_set_divisor(&a->bucket, self->rank == 1 ? 5 : a->divisor, &error));
    depart_alone(self, a, a, "a: gather for forward: no answer from the other ranks");
}

// The others answer with the very same bucket, but have launched another first.
static void a_late_answer_is_no_agreement(test_rank *self, block *a, block *b) {
    fsdpc_error error = {0};
    if (self->rank != 1)
        OK(block_start_gather(a, &error));
    FAILS(block_gather(b, &error), FSDPC_MISMATCH, "diverged");
    FAILS(count_ranks(self, &error), FSDPC_BAD_USAGE, "an earlier collective");
    CHECK(self->launches == (self->rank != 1));
}

void test_history(void) {
    steady_test tests[] = {
        {nobody_asks},
        {only_a_rank_that_lacks_a_gradient_waits},
        {all_may_depart_together},
        {all_that_depart_differently_are_told},
        {a_rank_at_another_unit_asks_and_launches_nothing},
        {so_does_one_whose_settings_changed},
        {a_late_answer_is_no_agreement},
    };
    the_last_two_launches_predict_the_next();
    for (test_carrier carrier = ALL_TO_ALL; carrier <= REDUCE_SCATTER; carrier++)
        for (int i = 0; i < LENGTH(tests); i++)
            run_ranks((test_setup){3, carrier, true, .argument = &tests[i]}, in_the_steady_state);
}
