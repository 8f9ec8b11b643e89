// When a bucket gathers, and when it lets the gathered copy go.
#include "harness.h"

static void gather(fsdpc_bucket *bucket) {
    fsdpc_error error = {0};
    OK(fsdpc_bucket_start_gather(bucket, FSDPC_GATHER_FOR_FORWARD, NULL, &error));
    OK(fsdpc_bucket_finish_gather(bucket, NULL, &error));
}

static void restart(fsdpc_bucket *bucket, fsdpc_reshard reshard, bool root) {
    fsdpc_error error = {0};
    OK(fsdpc_bucket_reset(bucket, true, &error));
    OK(fsdpc_bucket_release(bucket, &error));
    bucket->settings = (fsdpc_settings){.reshard_after_forward = reshard,
                                        .reshard_after_backward = true,
                                        .sync = true,
                                        .root = root};
    gather(bucket);
}

static void forward_releases_unless_backward_or_the_user_needs_the_copy(fsdpc_bucket *bucket) {
    static const struct {
        fsdpc_reshard reshard;
        bool root;
        bool releases[5]; // by fsdpc_forward
    } cases[] = {
        {FSDPC_RESHARD_UNLESS_ROOT, false, {true, true, false, false, false}},
        {FSDPC_RESHARD_UNLESS_ROOT, true, {false, false, false, false, false}},
        {FSDPC_RESHARD_ALWAYS, true, {true, true, false, false, false}},
        {FSDPC_RESHARD_NEVER, false, {false, false, false, false, false}},
    };
    for (int i = 0; i < LENGTH(cases); i++)
        for (fsdpc_forward forward = FSDPC_NO_GRAPH; forward <= FSDPC_RECOMPUTED; forward++) {
            restart(bucket, cases[i].reshard, cases[i].root);
            CHECK(fsdpc_bucket_end_forward(bucket, forward) == cases[i].releases[forward]);
            CHECK(fsdpc_bucket_owes_reduction(bucket) ==
                  (forward != FSDPC_NO_GRAPH && !cases[i].releases[forward]));
        }
}

static void only_a_copy_that_the_user_kept_serves_the_next_forward(fsdpc_bucket *bucket) {
    fsdpc_error error = {0};
    restart(bucket, FSDPC_RESHARD_UNLESS_ROOT, true);
    fsdpc_bucket_end_forward(bucket, FSDPC_MARKED_GRAPH);
    CHECK(!fsdpc_bucket_needs_gather(bucket, FSDPC_GATHER_FOR_BACKWARD));
    CHECK(fsdpc_bucket_needs_gather(bucket, FSDPC_GATHER_FOR_FORWARD));
    bucket->settings.reshard_after_backward = false;
    CHECK(!fsdpc_bucket_end_backward(bucket, false, true));
    CHECK(!fsdpc_bucket_needs_gather(bucket, FSDPC_GATHER_FOR_FORWARD));
    OK(fsdpc_bucket_release(bucket, &error));
    CHECK(fsdpc_bucket_needs_gather(bucket, FSDPC_GATHER_FOR_BACKWARD));
}

static void a_backward_that_builds_a_graph_pins_the_copy_until_the_next_ends(fsdpc_bucket *bucket) {
    restart(bucket, FSDPC_RESHARD_ALWAYS, false);
    fsdpc_bucket_begin_backward(bucket);
    CHECK(!fsdpc_bucket_end_backward(bucket, true, true) && fsdpc_bucket_owes_reduction(bucket));
    CHECK(!fsdpc_bucket_end_forward(bucket, FSDPC_MARKED_GRAPH));
    CHECK(!fsdpc_bucket_end_backward(bucket, false, false));
    CHECK(fsdpc_bucket_end_backward(bucket, false, true) && !fsdpc_bucket_owes_reduction(bucket));
}

static void each_hidden_graph_pins_the_copy_until_a_backward_spends_one(fsdpc_bucket *bucket) {
    restart(bucket, FSDPC_RESHARD_ALWAYS, false);
    CHECK(!fsdpc_bucket_end_forward(bucket, FSDPC_HIDDEN_GRAPH));
    CHECK(!fsdpc_bucket_end_forward(bucket, FSDPC_HIDDEN_GRAPH));
    CHECK(!fsdpc_bucket_end_backward(bucket, false, true));
    CHECK(!fsdpc_bucket_end_backward(bucket, false, false));
    CHECK(fsdpc_bucket_end_backward(bucket, false, true));
}

static void a_root_stays_gathered_until_a_backward_reaches_its_outputs(fsdpc_bucket *bucket) {
    restart(bucket, FSDPC_RESHARD_UNLESS_ROOT, true);
    CHECK(!fsdpc_bucket_end_forward(bucket, FSDPC_MARKED_GRAPH));
    fsdpc_bucket_expect_gradients(bucket);
    CHECK(!fsdpc_bucket_end_backward(bucket, false, true));
    fsdpc_bucket_begin_backward(bucket);
    CHECK(fsdpc_bucket_end_backward(bucket, false, true));
}

static void all_states(test_rank *self) {
    fsdpc_error error = {0};
    fsdpc_bucket bucket;
    fsdpc_bucket_init(&bucket, &self->comm, (fsdpc_policy){0});
    OK(fsdpc_bucket_set_name(&bucket, "block", 1, &error));
    OK(fsdpc_bucket_plan(&bucket, NULL, 0, &error));
    forward_releases_unless_backward_or_the_user_needs_the_copy(&bucket);
    only_a_copy_that_the_user_kept_serves_the_next_forward(&bucket);
    a_backward_that_builds_a_graph_pins_the_copy_until_the_next_ends(&bucket);
    each_hidden_graph_pins_the_copy_until_a_backward_spends_one(&bucket);
    a_root_stays_gathered_until_a_backward_reaches_its_outputs(&bucket);
    fsdpc_bucket_clear(&bucket);
}

void test_states(void) { run_ranks((test_setup){1, .carrier = SHM}, all_states); }
