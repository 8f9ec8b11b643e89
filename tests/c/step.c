// What the step gathers, keeps, frees and reduces: first rule by rule, then under random events.
#include "host.h"

#define STEP(call) check((call) == FSDPC_OK, t->event.error.message, __FILE__, __LINE__)

static fsdpc_event *during(toy *t, bool in_backward, bool records) {
    t->event.in_backward = in_backward;
    t->event.records = records;
    return &t->event;
}

static fsdpc_status end_backward(toy *t, bool spent) {
    FSDPC_TRY(fsdpc_end_backward(&t->step, t->step.units, spent, &t->event));
    t->joined = false;
    return fsdpc_finish_reductions(&t->step, &t->event);
}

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
    STEP(end_backward(t, how & SPENDS));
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
    STEP(end_backward(t, false));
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

// ---- Random events. Forward writes a tape, which backward plays from its end, as autograd would.

typedef struct node {
    enum { INPUT, USE, HIDDEN_USE, OUTPUT, CHECKPOINT, REENTRANT_CHECKPOINT } kind;
    fsdpc_visit visit;
    int64_t time;
    uint64_t dice; // with which a checkpoint's calls come out the same again
} node;

// What the user knows of a unit, without looking at the step.
typedef struct account {
    int parent;
    fsdpc_visit visit;
    int modules_called; // in that visit, as bits
    int hidden_graphs;
    bool ran; // in this forward
} account;

typedef struct run {
    toy toy;
    uint64_t dice, own_dice; // the first are the same on all ranks
    account accounts[MOST_UNITS];
    node tape[1024];
    int length;
    int64_t clock;
    bool plain;       // each unit is called once, and in the ordinary way
    bool interrupted; // a failure skips the hooks, as Ctrl-C does
    bool untidy;      // a forward that failed may have left copies
} run;

static int roll(uint64_t *dice, int sides) {
    *dice = *dice * 6364136223846793005u + 1442695040888963407u;
    return (int)((*dice >> 33) % (uint64_t)sides);
}

static bool one_in(run *r, int odds) { return roll(&r->dice, odds) == 0 && !r->plain; }
static toy_unit *any_unit(run *r) { return &r->toy.units[roll(&r->dice, r->toy.step.units.count)]; }
static account *account_of(run *r, const toy_unit *u) { return &r->accounts[u->step.number]; }

static void record(run *r, node n) {
    CHECK(r->length < LENGTH(r->tape));
    r->tape[r->length] = n;
    r->length += r->toy.event.records;
}

static void compute(toy_unit *u, fsdpc_face face) {
    EACH_MEMBER (m, u) {
        CHECK(m->block.bucket.gathered && (m->step.face == face || face == FSDPC_SHARDS));
        block_check_copy(&m->block);
    }
}

static void check_freed(run *r, toy_unit *u, bool after_forward) {
    EACH_MEMBER (m, u) {
        fsdpc_reshard reshard = m->step.reshard_after_forward;
        bool stays = !after_forward ? !u->step.reshard_after_backward
                                    : reshard == FSDPC_RESHARD_NEVER || (u->step.root && !reshard);
        CHECK(stays || account_of(r, u)->hidden_graphs || r->untidy || !m->block.gathered);
    }
}

static void check_nothing_is_open(toy *t) {
    EACH_UNIT (u, t)
        EACH_MEMBER (m, u) {
            CHECK(!fsdpc_bucket_is_gathering(&m->block.bucket) && !m->arrived && !m->hooks_due);
            CHECK(!fsdpc_bucket_is_reducing(&m->block.bucket) && !fsdpc_is_in_backward(&u->step));
            CHECK(!(u->step.hooked && m->promised_more)); // or its hook would hold results back
            m->hook_runs = 0;
        }
    CHECK(t->rank->in_flight == 0);
}

// ---- Forward

static fsdpc_status call_unit(run *r, toy_unit *u, bool in_checkpoint);

static fsdpc_status call_children(run *r, toy_unit *parent, bool in_checkpoint) {
    fsdpc_event *event = &r->toy.event;
    EACH_UNIT (u, &r->toy)
        for (int n = one_in(r, 6) ? 0 : 1 + one_in(r, 6);
             n > 0 && account_of(r, u)->parent == parent->step.number; n--) {
            bool records = event->records, saves = !in_checkpoint && one_in(r, 4);
            node again = {saves && one_in(r, 2) ? REENTRANT_CHECKPOINT : CHECKPOINT,
                          {.unit = &u->step},
                          0,
                          r->dice};
            event->records &= again.kind == CHECKPOINT;
            fsdpc_status status = call_unit(r, u, in_checkpoint || saves);
            event->records = records;
            FSDPC_TRY(status);
            if (saves)
                record(r, again);
        }
    return FSDPC_OK;
}

static fsdpc_status call_module(run *r, toy_unit *u, int module, bool in_checkpoint) {
    fsdpc_event *event = &r->toy.event;
    account *a = account_of(r, u);
    bool hides = one_in(r, 10) && !in_checkpoint, inputs = !one_in(r, 5);
    fsdpc_entry entry;
    FSDPC_TRY(fsdpc_approach(&u->step, event));
    fsdpc_status status = fsdpc_enter_forward(&u->step, &entry, event);
    if (entry & FSDPC_FIRST)
        a->visit = (fsdpc_visit){&u->step, r->clock++, inputs, NULL};
    if (entry & FSDPC_FIRST && inputs)
        record(r, (node){INPUT, .visit = a->visit});
    for (int half = 0; half < 2 && status == FSDPC_OK; half++) {
        compute(u, FSDPC_SHOWN);
        record(r, (node){hides ? HIDDEN_USE : USE, .visit = a->visit});
        status = half || module ? FSDPC_OK : call_children(r, u, in_checkpoint);
    }
    if (status != FSDPC_OK && r->interrupted)
        return status;
    if (!hides)
        record(r, (node){OUTPUT, a->visit, r->clock++, 0});
    a->ran = true;
    a->hidden_graphs += hides && event->records;
    a->modules_called = (a->modules_called | 1 << module) % ((1 << u->step.modules) - 1);
    fsdpc_outcome outcome = hides ? FSDPC_HIDDEN_GRAPH : FSDPC_MARKED_GRAPH;
    fsdpc_status left = fsdpc_leave_forward(
        &u->step, module, event->records && status == FSDPC_OK ? outcome : FSDPC_NO_GRAPH, event);
    return status == FSDPC_OK ? left : status;
}

static fsdpc_status call_unit(run *r, toy_unit *u, bool in_checkpoint) {
    for (int module = 0; module < u->step.modules; module++)
        if (module == 0 || !one_in(r, 5))
            FSDPC_TRY(call_module(r, u, module, in_checkpoint));
    return FSDPC_OK;
}

static fsdpc_status run_forward(run *r, bool records) {
    toy *t = &r->toy;
    toy_unit *asked = one_in(r, 5) ? any_unit(r) : NULL;
    during(t, false, records);
    if (asked)
        FSDPC_TRY(fsdpc_start_unshard(&asked->step, &t->event));
    EACH_UNIT (u, t) {
        account_of(r, u)->ran = false;
        account_of(r, u)->modules_called = 0;
    }
    FSDPC_TRY(call_unit(r, &t->units[0], false));
    if (asked)
        FSDPC_TRY(fsdpc_finish_unshard(&asked->step, &t->event));
    EACH_UNIT (u, t) {
        account *a = account_of(r, u);
        a->hidden_graphs += records && a->modules_called; // the parent may have read the others
        if (a->ran)
            check_freed(r, u, true);
    }
    check_nothing_is_open(t);
    return FSDPC_OK;
}

// ---- Backward

static fsdpc_status play(run *r, int from, int to);

static fsdpc_status recompute(run *r, node n) {
    int length = r->length;
    uint64_t dice = r->dice;
    r->dice = n.dice;
    during(&r->toy, true, true);
    FSDPC_TRY(call_unit(r, (toy_unit *)n.visit.unit, true));
    during(&r->toy, true, false);
    r->dice = dice;
    FSDPC_TRY(n.kind == REENTRANT_CHECKPOINT ? play(r, r->length, length) : FSDPC_OK);
    r->length = length;
    return FSDPC_OK;
}

static fsdpc_status play(run *r, int from, int to) {
    fsdpc_event *event = &r->toy.event;
    for (int i = from; i-- > to;) {
        node n = r->tape[i];
        toy_unit *u = (toy_unit *)n.visit.unit;
        if (n.kind == OUTPUT) {
            FSDPC_TRY(fsdpc_reach_output(n.visit, n.time, event));
        } else if (n.kind == INPUT) {
            // A rank may ignore an input, and must keep in step with the others.
            bool is_followed = i > to && r->tape[i - 1].kind == OUTPUT;
            if (is_followed && !r->toy.countdown && !heap.failing && roll(&r->own_dice, 3) == 0)
                continue;
            FSDPC_TRY(fsdpc_reach_input(n.visit, event));
            check_freed(r, u, false);
        } else if (n.kind == USE || n.kind == HIDDEN_USE) {
            if (u->step.gathers_in_backward) // a hidden graph has the copy, shown or not
                compute(u, n.kind == USE ? FSDPC_SHOWN : FSDPC_SHARDS);
            FSDPC_TRY(u->step.expecting ? FSDPC_OK : fsdpc_reach_parameter(&u->step, event));
            EACH_MEMBER (m, u)
                m->arrived = true;
        } else {
            FSDPC_TRY(recompute(r, n));
        }
    }
    return FSDPC_OK;
}

static void set_sync(toy *t, bool sync, bool all_reduce) {
    EACH_UNIT (u, t)
        EACH_MEMBER (m, u) {
            m->block.bucket.settings.sync = sync;
            m->block.bucket.settings.all_reduce = all_reduce;
        }
}

static void check_gradients(toy *t) {
    check_nothing_is_open(t);
    CHECK(!t->step.unsynced);
    EACH_UNIT (u, t)
        EACH_MEMBER (m, u)
            block_check_grads(&m->block);
}

static fsdpc_status run_backward(run *r, bool spent) {
    toy *t = &r->toy;
    bool sync = !one_in(r, 4), all_reduce = !one_in(r, 6);
    set_sync(t, sync, all_reduce);
    during(t, true, false);
    FSDPC_TRY(play(r, r->length, 0));
    CHECK(t->joined);
    FSDPC_TRY(end_backward(t, spent));
    EACH_UNIT (u, t) {
        account_of(r, u)->hidden_graphs -= spent && account_of(r, u)->hidden_graphs;
        check_freed(r, u, false);
    }
    (sync && all_reduce ? check_gradients : check_nothing_is_open)(t);
    return FSDPC_OK;
}

// ---- A training run

static fsdpc_status run_half(toy *t, toy_unit *u) {
    set_sync(t, false, true);
    during(t, true, false);
    FSDPC_TRY(fsdpc_begin_half(&u->step, &t->event));
    compute(u, FSDPC_SHOWN);
    EACH_MEMBER (m, u)
        m->arrived = true;
    return fsdpc_end_half(&u->step, true, &t->event);
}

static fsdpc_status run_sync(toy *t) {
    set_sync(t, true, true);
    for (int i = t->step.unsynced ? t->step.units.count : 0; i-- > 0;)
        FSDPC_TRY(fsdpc_sync(&t->units[i].step, during(t, false, false)));
    FSDPC_TRY(fsdpc_finish_reductions(&t->step, &t->event));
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
    FSDPC_TRY(run_backward(r, !twice));
    FSDPC_TRY(twice ? run_backward(r, true) : FSDPC_OK);
    return one_in(r, 2) ? run_sync(t) : FSDPC_OK;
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

static void build(run *r) {
    toy *t = &r->toy;
    int count = r->plain ? MOST_UNITS : 2 + roll(&r->dice, MOST_UNITS - 1);
    t->step.limit = 1 + roll(&r->dice, 3);
    for (int i = 0; i < count; i++) {
        toy_unit *u = toy_add_unit(t, 1 + (i && one_in(r, 4)));
        r->accounts[i].parent = !i ? -1 : one_in(r, 3) ? roll(&r->dice, i) : 0;
        for (int n = 1 + one_in(r, 3); n > 0; n--)
            toy_add_member(u, one_in(r, 2) ? (toy_mesh)roll(&r->dice, TOY_MESHES) : SHARDED,
                           one_in(r, 2) ? (fsdpc_reshard)roll(&r->dice, 4) : 0);
        u->step.reshard_after_backward = !one_in(r, 5);
        u->step.gathers_in_backward = !one_in(r, 10);
        u->step.hooked = one_in(r, 5);
    }
    EACH_UNIT (u, t)
        for (fsdpc_units *ahead = u->step.ahead; ahead < u->step.ahead + 2; ahead++)
            while (ahead->count < count && one_in(r, 5))
                ahead->at[ahead->count++] = &any_unit(r)->step;
}

static void random_run(test_rank *self) {
    run *r = memset(take(sizeof *r), 0, sizeof *r);
    toy *t = &r->toy;
    r->dice = (uint64_t)self->setup->seed * 0x9e3779b97f4a7c15u;
    r->own_dice = r->dice + 1 + (uint64_t)self->rank;
    r->plain = self->setup->seed == 0;
    self->timeout = 10;
    toy_init(t, self);
    build(r);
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
    STEP(run_sync(t));
    toy_clear(t);
    free(r);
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
