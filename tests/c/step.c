// What the step gathers, keeps, frees and reduces: first rule by rule, then under random events.
#include "tape.h"

// ---- One unit, rule by rule. These two say whether it still has its copy.

static bool forward(toy *t, fsdpc_outcome outcome) {
    fsdpc_unit *unit = &t->units[0].step;
    fsdpc_entry entry;
    during(t, outcome == FSDPC_RECOMPUTED, outcome != FSDPC_NO_GRAPH);
    STEP(fsdpc_enter_forward(unit, &entry, &t->event));
    STEP(fsdpc_leave_forward(unit, 0, outcome, &t->event));
    return fsdpc_has_copy(unit);
}

enum { ANNOUNCED = 1, RECORDS = 2, SPENDS = 4 };

static bool backward(toy *t, int how) {
    fsdpc_unit *unit = &t->units[0].step;
    during(t, true, how & RECORDS);
    STEP(how & ANNOUNCED ? fsdpc_reach_output((fsdpc_visit){.unit = unit}, 1, &t->event)
                         : fsdpc_reach_parameter(unit, &t->event));
    STEP(toy_end_backward(t, how & SPENDS));
    return fsdpc_has_copy(unit);
}

static toy_member *restart(toy *t, fsdpc_reshard reshard, bool root) {
    toy_clear(t);
    toy_init(t, t->rank);
    toy_add_unit(t, 1)->step.root = root;
    return toy_add_member(&t->units[0], SHARDED, reshard);
}

// Whether a backward that does not reach the unit reduces it all the same.
static bool owes_reduction(toy *t) {
    toy_member *m = &t->units[0].members[0];
    m->arrived = true;
    m->hook_runs = 0;
    during(t, true, false);
    STEP(toy_end_backward(t, false));
    bool reduced = !m->arrived;
    m->arrived = false;
    return reduced;
}

static void forward_releases_unless_backward_or_the_user_needs_the_copy(toy *t) {
    for (fsdpc_reshard reshard = 0; reshard <= FSDPC_RESHARD_TO_NEIGHBOURS; reshard++)
        for (int root = 0; root < 2; root++)
            for (fsdpc_outcome outcome = 0; outcome <= FSDPC_RECOMPUTED; outcome++) {
                bool stays = outcome >= FSDPC_HIDDEN_GRAPH || reshard == FSDPC_RESHARD_NEVER ||
                             (root && reshard == FSDPC_RESHARD_UNLESS_ROOT);
                restart(t, reshard, root);
                CHECK(forward(t, outcome) == stays);
                CHECK(owes_reduction(t) == (stays && outcome != FSDPC_NO_GRAPH));
            }
}

static void only_a_copy_that_the_user_kept_serves_the_next_forward(toy *t) {
    const fsdpc_counters *counters =
        &restart(t, FSDPC_RESHARD_UNLESS_ROOT, true)->block.bucket.counters;
    CHECK(forward(t, FSDPC_MARKED_GRAPH) && forward(t, FSDPC_MARKED_GRAPH) &&
          counters->gathers == 2);
    t->units[0].step.reshard_after_backward = false;
    CHECK(backward(t, ANNOUNCED | SPENDS) && forward(t, FSDPC_MARKED_GRAPH) &&
          counters->gathers == 2);
    STEP(fsdpc_reshard_unit(&t->units[0].step, &t->event));
    CHECK(backward(t, ANNOUNCED | SPENDS) && counters->gathers == 3);
}

static void a_backward_that_builds_a_graph_pins_the_copy_until_the_next_ends(toy *t) {
    restart(t, FSDPC_RESHARD_ALWAYS, false);
    CHECK(backward(t, ANNOUNCED | RECORDS | SPENDS) && owes_reduction(t));
    CHECK(forward(t, FSDPC_MARKED_GRAPH) && backward(t, 0));
    CHECK(!backward(t, SPENDS) && !owes_reduction(t));
}

static void each_hidden_graph_pins_the_copy_until_a_backward_spends_one(toy *t) {
    restart(t, FSDPC_RESHARD_ALWAYS, false);
    CHECK(forward(t, FSDPC_HIDDEN_GRAPH) && forward(t, FSDPC_HIDDEN_GRAPH));
    CHECK(backward(t, SPENDS) && backward(t, 0) && !backward(t, SPENDS));
}

static void a_root_stays_gathered_until_a_backward_reaches_its_outputs(toy *t) {
    restart(t, FSDPC_RESHARD_UNLESS_ROOT, true);
    CHECK(forward(t, FSDPC_MARKED_GRAPH) && backward(t, SPENDS));
    CHECK(!backward(t, ANNOUNCED | SPENDS));
}

static void all_rules(test_rank *self) {
    toy t;
    toy_init(&t, self);
    forward_releases_unless_backward_or_the_user_needs_the_copy(&t);
    only_a_copy_that_the_user_kept_serves_the_next_forward(&t);
    a_backward_that_builds_a_graph_pins_the_copy_until_the_next_ends(&t);
    each_hidden_graph_pins_the_copy_until_a_backward_spends_one(&t);
    a_root_stays_gathered_until_a_backward_reaches_its_outputs(&t);
    toy_clear(&t);
}

// ---- A training run of random events, which are the same on all ranks

static fsdpc_status run_half(toy *t, toy_unit *u) {
    set_sync(t, false, true);
    during(t, true, false);
    FSDPC_TRY(fsdpc_begin_half(&u->step, &t->event));
    compute(u, FSDPC_SHOWN);
    EACH_MEMBER (m, u)
        m->arrived = true;
    return fsdpc_end_half(&u->step, true, &t->event);
}

static void check_gradients(toy *t) {
    check_nothing_is_open(t);
    CHECK(!t->step.unsynced);
    EACH_UNIT (u, t)
        EACH_MEMBER (m, u)
            block_check_grads(&m->block);
}

static fsdpc_status any_backward(run *r, bool spent) {
    bool sync = !one_in(r, 4), all_reduce = !one_in(r, 6);
    set_sync(&r->toy, sync, all_reduce);
    FSDPC_TRY(run_backward(r, spent));
    (sync && all_reduce ? check_gradients : check_nothing_is_open)(&r->toy);
    return FSDPC_OK;
}

static fsdpc_status sync_and_check(toy *t) {
    FSDPC_TRY(run_sync(t));
    check_gradients(t);
    return FSDPC_OK;
}

static fsdpc_status run_step(run *r) {
    toy *t = &r->toy;
    toy_unit *u = any_unit(r);
    r->length = 0;
    during(t, false, false);
    if (one_in(r, 3)) {
        FSDPC_TRY(fsdpc_start_unshard(&u->step, &t->event));
        if (one_in(r, 3))
            toy_write(&u->members[0], false);
        bool waits = u->step.asked;
        FSDPC_TRY(fsdpc_finish_unshard(&u->step, &t->event));
        if (waits)
            compute(u, r->untidy ? FSDPC_SHARDS : FSDPC_LENT_OPENLY);
    }
    EACH_UNIT (each, t)
        EACH_MEMBER (m, each)
            if (one_in(r, 3))
                toy_write(m, one_in(r, 4));
    FSDPC_TRY(one_in(r, 4) ? run_forward(r, false) : FSDPC_OK);
    FSDPC_TRY(run_forward(r, true));
    FSDPC_TRY(one_in(r, 6) ? run_forward(r, one_in(r, 2)) : FSDPC_OK);
    if (one_in(r, 4) && !account_of(r, u)->hidden_graphs)
        FSDPC_TRY(fsdpc_reshard_unit(&u->step, &t->event));
    if (one_in(r, 5) && account_of(r, u)->ran)
        FSDPC_TRY(run_half(t, u));
    bool twice = one_in(r, 8);
    FSDPC_TRY(any_backward(r, !twice));
    FSDPC_TRY(twice ? any_backward(r, true) : FSDPC_OK);
    return one_in(r, 2) ? sync_and_check(t) : FSDPC_OK;
}

// After a forward that failed, the user may just go on. A backward is always abandoned.
static void recover(run *r) {
    toy *t = &r->toy;
    fsdpc_error error = {0};
    bool resets = one_in(r, 2), abandons = resets || t->event.in_backward || !t->event.records;
    during(t, false, false);
    t->joined = false;
    if (resets || r->interrupted)
        STEP(fsdpc_forget_calls(&t->step, &t->event));
    if ((r->untidy = !abandons)) {
        EACH_UNIT (u, t)
            STEP(fsdpc_finish_unshard(&u->step, &t->event));
        check_nothing_is_open(t);
        return;
    }
    STEP(fsdpc_abandon(&t->step, t->step.units, resets, false, &t->event));
    check_nothing_is_open(t);
    EACH_UNIT (u, t) {
        account_of(r, u)->hidden_graphs = u->step.halved = 0;
        EACH_MEMBER (m, u) {
            CHECK(!m->block.gathered && !(resets && fsdpc_bucket_holds_unsynced(&m->block.bucket)));
            OK(block_zero_grad(&m->block, &error));
        }
    }
}

static void random_run(test_rank *self) {
    run *r = run_create(self, self->setup->seed == 0, TOY_MESHES);
    toy *t = &r->toy;
    for (int step = 0; step < 6; step++) {
        t->countdown = one_in(r, 4) ? 1 + roll(&r->dice, 30 * t->step.units.count) : 0;
        heap = (test_heap){.failing = !t->countdown && one_in(r, 5) ? 1 + roll(&r->dice, 50) : 0};
        r->interrupted = t->countdown && one_in(r, 3);
        t->late_gathers = 0;
        fsdpc_status status = run_step(r);
        bool ran_out = heap.failing && heap.count >= heap.failing;
        check(status == (ran_out ? FSDPC_NO_MEMORY : FSDPC_OK) || status == FSDPC_HOST,
              t->event.error.message, __FILE__, __LINE__);
        t->countdown = heap.failing = 0;
        if (status != FSDPC_OK)
            recover(r);
        // Once the order is known, only the root's gather is not started ahead of time.
        if (r->plain && step && fsdpc_bucket_overlaps(t->units[0].members[0].step.gatherer))
            CHECK(t->late_gathers == 1);
    }
    STEP(sync_and_check(t));
    run_destroy(r);
}

void test_step(void) {
    run_ranks((test_setup){1, .carrier = SHM}, all_rules);
    static const struct {
        test_setup setup;
        int runs; // threads that wait for each other make them slow
    } cases[] = {
        {{1, .carrier = ALL_TO_ALL}, 60},
        {{2, SHM, .slot_bytes = 4096}, 8},
        {{2, SHM, .in_place = true, .slot_bytes = 4096}, 6},
        {{2, ALL_TO_ALL, .across_hosts = true}, 24},
        {{3, REDUCE_SCATTER, .in_place = true, .slot_bytes = 4096}, 8},
    };
    for (int i = 0; i < LENGTH(cases); i++)
        for (int n = 0; n < cases[i].runs; n++) {
            test_setup setup = cases[i].setup;
            setup.seed = n ? n * LENGTH(cases) + i : 0;
            run_ranks(setup, random_run);
        }
}
