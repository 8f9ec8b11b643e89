// When a unit gathers, and when it lets the gathered copy go.
#include "harness.h"

static void gather(fsdpc_unit *unit) {
    fsdpc_error error = {0};
    OK(fsdpc_unit_start_gather(unit, FSDPC_GATHER_FOR_FORWARD, NULL, &error));
    OK(fsdpc_unit_finish_gather(unit, NULL, &error));
}

static void restart(fsdpc_unit *unit, fsdpc_reshard reshard, bool root) {
    fsdpc_error error = {0};
    OK(fsdpc_unit_reset(unit, true, &error));
    OK(fsdpc_unit_release(unit, &error));
    unit->settings = (fsdpc_settings){.reshard_after_forward = reshard,
                                      .reshard_after_backward = true,
                                      .sync = true,
                                      .root = root};
    gather(unit);
}

static void forward_releases_unless_backward_or_the_user_needs_the_copy(fsdpc_unit *unit) {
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
            restart(unit, cases[i].reshard, cases[i].root);
            CHECK(fsdpc_unit_end_forward(unit, forward) == cases[i].releases[forward]);
            CHECK(fsdpc_unit_owes_reduction(unit) ==
                  (forward != FSDPC_NO_GRAPH && !cases[i].releases[forward]));
        }
}

static void only_a_copy_that_the_user_kept_serves_the_next_forward(fsdpc_unit *unit) {
    fsdpc_error error = {0};
    restart(unit, FSDPC_RESHARD_UNLESS_ROOT, true);
    fsdpc_unit_end_forward(unit, FSDPC_MARKED_GRAPH);
    CHECK(!fsdpc_unit_needs_gather(unit, FSDPC_GATHER_FOR_BACKWARD));
    CHECK(fsdpc_unit_needs_gather(unit, FSDPC_GATHER_FOR_FORWARD));
    unit->settings.reshard_after_backward = false;
    CHECK(!fsdpc_unit_end_backward(unit, false, true));
    CHECK(!fsdpc_unit_needs_gather(unit, FSDPC_GATHER_FOR_FORWARD));
    OK(fsdpc_unit_release(unit, &error));
    CHECK(fsdpc_unit_needs_gather(unit, FSDPC_GATHER_FOR_BACKWARD));
}

static void a_backward_that_builds_a_graph_pins_the_copy_until_the_next_ends(fsdpc_unit *unit) {
    restart(unit, FSDPC_RESHARD_ALWAYS, false);
    fsdpc_unit_begin_backward(unit);
    CHECK(!fsdpc_unit_end_backward(unit, true, true) && fsdpc_unit_owes_reduction(unit));
    CHECK(!fsdpc_unit_end_forward(unit, FSDPC_MARKED_GRAPH));
    CHECK(!fsdpc_unit_end_backward(unit, false, false));
    CHECK(fsdpc_unit_end_backward(unit, false, true) && !fsdpc_unit_owes_reduction(unit));
}

static void each_hidden_graph_pins_the_copy_until_a_backward_spends_one(fsdpc_unit *unit) {
    restart(unit, FSDPC_RESHARD_ALWAYS, false);
    CHECK(!fsdpc_unit_end_forward(unit, FSDPC_HIDDEN_GRAPH));
    CHECK(!fsdpc_unit_end_forward(unit, FSDPC_HIDDEN_GRAPH));
    CHECK(!fsdpc_unit_end_backward(unit, false, true));
    CHECK(!fsdpc_unit_end_backward(unit, false, false));
    CHECK(fsdpc_unit_end_backward(unit, false, true));
}

static void a_root_stays_gathered_until_a_backward_reaches_its_outputs(fsdpc_unit *unit) {
    restart(unit, FSDPC_RESHARD_UNLESS_ROOT, true);
    CHECK(!fsdpc_unit_end_forward(unit, FSDPC_MARKED_GRAPH));
    fsdpc_unit_expect_gradients(unit);
    CHECK(!fsdpc_unit_end_backward(unit, false, true));
    fsdpc_unit_begin_backward(unit);
    CHECK(fsdpc_unit_end_backward(unit, false, true));
}

static void all_states(test_rank *self) {
    fsdpc_error error = {0};
    fsdpc_unit unit;
    fsdpc_unit_init(&unit, &self->group, (fsdpc_policy){0});
    OK(fsdpc_unit_set_name(&unit, "block", 1, &error));
    OK(fsdpc_unit_plan(&unit, NULL, 0, &error));
    forward_releases_unless_backward_or_the_user_needs_the_copy(&unit);
    only_a_copy_that_the_user_kept_serves_the_next_forward(&unit);
    a_backward_that_builds_a_graph_pins_the_copy_until_the_next_ends(&unit);
    each_hidden_graph_pins_the_copy_until_a_backward_spends_one(&unit);
    a_root_stays_gathered_until_a_backward_reaches_its_outputs(&unit);
    fsdpc_unit_clear(&unit);
}

void test_states(void) { run_ranks((test_setup){1, .carrier = SHM}, all_states); }
