// Ranks that each take their own route through a step, and so must serve each other.
#include "tape.h"

// What the ranks tell each other behind the engine's back.
typedef struct ledger {
    int passes[MOST_UNITS][MOST_MEMBERS][MAX_WORLD]; // how many gradients each has handed in
    _Atomic int served_gathers, served_reductions, failures;
} ledger;

// ---- Steps

// The barriers stand for a script's own collectives, in which a rank serves nobody.
static void check_gradients(toy *t) {
    ledger *book = t->rank->setup->argument;
    EACH_UNIT (u, t)
        EACH_MEMBER (m, u)
            book->passes[u->step.number][m - u->members][t->rank->rank] = m->block.passes;
    wait_for_all(t->rank);
    EACH_UNIT (u, t)
        EACH_MEMBER (m, u) {
            block_check_uneven_grads(&m->block, book->passes[u->step.number][m - u->members]);
            CHECK(m->hook_runs == (m->block.homes[0] != NULL));
        }
    CHECK(!t->step.unsynced);
    wait_for_all(t->rank);
}

static fsdpc_status step_optimizer(toy *t, bool drops_copies) {
    check_nothing_is_open(t);
    EACH_UNIT (u, t) {
        u->step.steps++;
        EACH_MEMBER (m, u) {
            toy_write(m, false);
            FSDPC_TRY(block_zero_grad(&m->block, &t->event.error));
        }
        if (drops_copies && fsdpc_has_copy(&u->step))
            FSDPC_TRY(fsdpc_reshard_unit(&u->step, during(t, false, false)));
    }
    return FSDPC_OK;
}

static fsdpc_status microbatch(run *r, bool sync, bool all_reduce) {
    r->length = 0;
    set_sync(&r->toy, sync, all_reduce);
    FSDPC_TRY(one_in(r, 6) ? run_forward(r, false) : FSDPC_OK);
    FSDPC_TRY(run_forward(r, true));
    return run_backward(r, true);
}

static bool all_have_replicas(toy *t) {
    bool all = true;
    EACH_UNIT (u, t)
        EACH_MEMBER (m, u)
            all &= m->block.replicas != NULL;
    return all;
}

// The last microbatch syncs. The others may reduce among the shards, if a second stage follows.
static fsdpc_status accumulate(run *r) {
    while (one_in(r, 3)) {
        FSDPC_TRY(microbatch(r, one_in(r, 3) && all_have_replicas(&r->toy), false));
        check_nothing_is_open(&r->toy);
    }
    return microbatch(r, true, true);
}

// Each rank has any number of batches, or none. They are synced after the join.
static fsdpc_status accumulate_and_join(run *r) {
    toy *t = &r->toy;
    FSDPC_TRY(fsdpc_approach(&t->units[0].step, during(t, false, false)));
    for (int n = roll(&r->dice, 3); n > 0; n--)
        FSDPC_TRY(one_in(r, 3) ? run_forward(r, false) : microbatch(r, false, true));
    FSDPC_TRY(fsdpc_await_join(t->step.units, during(t, false, false)));
    check_nothing_is_open(t);
    fsdpc_fall_behind(&t->step);
    return run_sync(t);
}

// Neighbours cannot serve, so a step whose backwards differ must show that before they begin.
static fsdpc_status warn_neighbours(toy *t) {
    EACH_UNIT (u, t)
        EACH_MEMBER (m, u)
            if (m->block.neighbours && m->block.comm->serves && m->block.comm->host.rank == 0)
                return fsdpc_await_forward(&u->step, &m->step, during(t, false, false));
    return FSDPC_OK;
}

// `script` is the same on all ranks. They keep to the plain route, to one other, or each to its
// own.
static fsdpc_status train(run *r, uint64_t *script, bool plain) {
    bool alike = roll(script, 6) == 0, joins = roll(script, 4) == 0;
    bool is_odd_one = roll(script, r->toy.rank->world) == r->toy.rank->rank;
    bool one_departs = roll(script, 3) == 0;
    roll(&r->own_dice, 2);
    r->dice = alike ? ~*script : ~r->own_dice * 0x9e3779b97f4a7c15u;
    r->plain = plain || (one_departs && !is_odd_one);
    if (!plain)
        FSDPC_TRY(warn_neighbours(&r->toy));
    return joins && !plain ? accumulate_and_join(r) : accumulate(r);
}

static run *begin(test_rank *self) {
    int seed = self->setup->seed;
    toy_mesh mesh = !self->row ? (toy_mesh)(seed % 4) : seed % 4 ? HYBRID : SHARDED;
    return run_create(self, seed % 5 == 0, mesh);
}

static void end(run *r) {
    ledger *book = r->toy.rank->setup->argument;
    book->served_gathers += r->toy.served_gathers;
    book->served_reductions += r->toy.served_reductions;
    run_destroy(r);
}

// Across hosts, plain steps come in between, until there is a schedule to depart from.
static bool is_plain(const test_rank *self, int step) {
    return self->setup->across_hosts && step % 7 < 5;
}

static int count_steps(const test_rank *self) { return self->setup->across_hosts ? 14 : 4; }

// ---- The tests

static void own_routes_give_the_sum_of_all_gradients(test_rank *self) {
    run *r = begin(self);
    toy *t = &r->toy;
    uint64_t script = r->dice;
    for (int step = 0; step < count_steps(self); step++) {
        STEP(train(r, &script, is_plain(self, step)));
        check_gradients(t);
        STEP(step_optimizer(t, roll(&script, 4)));
    }
    end(r);
}

// The others learn of it when that rank is gone.
static void a_rank_that_runs_out_of_memory_leaks_nothing(test_rank *self) {
    run *r = begin(self);
    toy *t = &r->toy;
    uint64_t script = r->dice;
    int last = self->setup->across_hosts ? 5 : 1;
    bool fails = roll(&script, self->world) == self->rank;
    int failing = 1 + roll(&script, 60);
    fsdpc_status status = FSDPC_OK;
    for (int step = 0; step <= last; step++) {
        heap = (test_heap){.failing = fails && step == last ? failing : 0};
        status = train(r, &script, is_plain(self, step));
        if (step == last)
            break;
        STEP(status);
        check_gradients(t);
        STEP(step_optimizer(t, true));
    }
    bool ran_out = heap.failing && heap.count >= heap.failing;
    check(status == (ran_out ? FSDPC_NO_MEMORY : FSDPC_OK) ||
              (!fails && (status == FSDPC_PEER || status == FSDPC_MISMATCH)),
          t->event.error.message, __FILE__, __LINE__);
    ((ledger *)self->setup->argument)->failures += ran_out;
    heap.failing = 0;
    end(r);
}

// Across hosts, scheduled launches go unchecked until the next vote.
static void a_rank_that_misses_an_optimizer_step_fails_all(test_rank *self) {
    run *r = begin(self);
    toy *t = &r->toy;
    uint64_t script = r->dice;
    for (int step = 0; step < (self->setup->across_hosts ? 5 : 1); step++) {
        STEP(train(r, &script, is_plain(self, step)));
        STEP(step_optimizer(t, true));
    }
    int missed = self->world % 2; // the root, or a unit that only the plain route is sure to call
    t->units[missed].step.steps -= self->rank == 1;
    r->dice = r->own_dice;
    r->plain = missed;
    fsdpc_status status = accumulate(r);
    check(status == FSDPC_MISMATCH && strstr(t->event.error.message, "optimizer steps"),
          t->event.error.message, __FILE__, __LINE__);
    wait_for_all(self);
    end(r);
}

void test_uneven(void) {
    static const struct {
        test_setup setup; // with the first of its seeds
        int runs;
    } cases[] = {
        {{2, SHM, .slot_bytes = 4096, .seed = 0}, 8},
        {{3, SHM, .slot_bytes = 4096, .seed = 12}, 4},
        {{2, SHM, .in_place = true, .slot_bytes = 4096, .seed = 16}, 6},
        {{3, SHM, .in_place = true, .slot_bytes = 4096, .seed = 24}, 4},
        {{2, ALL_TO_ALL, .slot_bytes = 4096, .seed = 72}, 8},
        {{3, REDUCE_SCATTER, .in_place = true, .slot_bytes = 4096, .seed = 31}, 4},
        {{2, ALL_TO_ALL, .across_hosts = true, .seed = 8}, 8},
        {{3, REDUCE_SCATTER, .across_hosts = true, .seed = 3}, 3},
        {{3, REDUCE_SCATTER, .across_hosts = true, .seed = 1139}, 1},
        {{4, SHM, .slot_bytes = 4096, .columns = 2, .seed = 40}, 3},
        {{4, ALL_TO_ALL, .slot_bytes = 4096, .columns = 2, .seed = 1}, 4},
        {{4, REDUCE_SCATTER, .across_hosts = true, .columns = 2, .seed = 16}, 3},
    };
    int failures = 0;
    for (int i = 0; i < LENGTH(cases); i++) {
        ledger book = {0};
        test_setup setup = cases[i].setup;
        setup.argument = &book;
        run_ranks(setup, a_rank_that_runs_out_of_memory_leaks_nothing);
        failures += book.failures;
        if (!setup.columns) // only that rank's row and column would learn of it
            run_ranks(setup, a_rank_that_misses_an_optimizer_step_fails_all);
        book.served_gathers = book.served_reductions = 0;
        for (int n = 0; n < cases[i].runs; n++, setup.seed++)
            run_ranks(setup, own_routes_give_the_sum_of_all_gradients);
        CHECK(book.served_gathers > 0 && book.served_reductions > 0);
    }
    CHECK(failures > LENGTH(cases) / 2);
}
