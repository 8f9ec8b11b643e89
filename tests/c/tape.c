#include "tape.h"

int roll(uint64_t *dice, int sides) {
    *dice = *dice * 6364136223846793005u + 1442695040888963407u;
    return (int)((*dice >> 33) % (uint64_t)sides);
}

bool one_in(run *r, int odds) { return roll(&r->dice, odds) == 0 && !r->plain; }
toy_unit *any_unit(run *r) { return &r->toy.units[roll(&r->dice, r->toy.step.units.count)]; }
account *account_of(run *r, const toy_unit *u) { return &r->accounts[u->step.number]; }

static void record(run *r, node n) {
    CHECK(r->length < LENGTH(r->tape));
    r->tape[r->length] = n;
    r->length += r->toy.event.records;
}

void compute(toy_unit *u, fsdpc_face face) {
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

void check_nothing_is_open(toy *t) {
    EACH_UNIT (u, t)
        EACH_MEMBER (m, u) {
            CHECK(!fsdpc_bucket_is_gathering(&m->block.bucket) && !m->arrived && !m->hooks_due);
            CHECK(!fsdpc_bucket_is_reducing(&m->block.bucket) && !fsdpc_is_in_backward(&u->step));
            CHECK(!(u->step.hooked && m->promised_more)); // or its hook would hold results back
            m->hook_runs = 0;
        }
    const test_rank *self = t->rank;
    CHECK(self->in_flight == 0 &&
          !(self->row && (self->row->in_flight || self->column->in_flight)));
}

// ---- Forward

static fsdpc_status call_unit(run *r, toy_unit *u, bool in_checkpoint);

static fsdpc_status call_children(run *r, toy_unit *parent, bool in_checkpoint) {
    fsdpc_event *event = &r->toy.event;
    int count = r->toy.step.units.count, first = one_in(r, 6) ? roll(&r->dice, count) : 0;
    for (int i = 0; i < count; i++) {
        toy_unit *u = &r->toy.units[(first + i) % count];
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
    outcome = status != FSDPC_OK ? FSDPC_RAISED : event->records ? outcome : FSDPC_NO_GRAPH;
    fsdpc_status left = fsdpc_leave_forward(&u->step, module, outcome, event);
    return status == FSDPC_OK ? left : status;
}

static fsdpc_status call_unit(run *r, toy_unit *u, bool in_checkpoint) {
    for (int module = 0; module < u->step.modules; module++)
        if (module == 0 || !one_in(r, 5))
            FSDPC_TRY(call_module(r, u, module, in_checkpoint));
    return FSDPC_OK;
}

fsdpc_status run_forward(run *r, bool records) {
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

void set_sync(toy *t, bool sync, bool all_reduce) {
    EACH_UNIT (u, t)
        EACH_MEMBER (m, u) {
            m->block.bucket.settings.sync = sync;
            m->block.bucket.settings.all_reduce = all_reduce;
        }
}

fsdpc_status run_backward(run *r, bool spent) {
    toy *t = &r->toy;
    during(t, true, false);
    FSDPC_TRY(play(r, r->length, 0));
    CHECK(t->joined);
    FSDPC_TRY(toy_end_backward(t, spent));
    EACH_UNIT (u, t) {
        account_of(r, u)->hidden_graphs -= spent && account_of(r, u)->hidden_graphs;
        check_freed(r, u, false);
    }
    return FSDPC_OK;
}

fsdpc_status run_sync(toy *t) {
    set_sync(t, true, true);
    if (!t->step.unsynced)
        return FSDPC_OK;
    for (int i = t->step.units.count; i-- > 0;)
        FSDPC_TRY(fsdpc_sync(&t->units[i].step, during(t, false, false)));
    return toy_finish(t);
}

// ---- The model

static void build(run *r, toy_mesh mesh) {
    toy *t = &r->toy;
    int count = r->plain ? MOST_UNITS : 2 + roll(&r->dice, MOST_UNITS - 1);
    t->step.limit = 1 + roll(&r->dice, 3);
    for (int i = 0; i < count; i++) {
        toy_unit *u = toy_add_unit(t, 1 + (i && one_in(r, 4)));
        r->accounts[i].parent = !i ? -1 : one_in(r, 3) ? roll(&r->dice, i) : 0;
        if (i)
            t->units[r->accounts[i].parent].step.encloses = true;
        for (int n = 1 + one_in(r, 3); n > 0; n--) {
            toy_mesh any = one_in(r, 2) ? (toy_mesh)roll(&r->dice, TOY_MESHES) : SHARDED;
            toy_add_member(u, mesh == TOY_MESHES ? any : mesh,
                           one_in(r, 2) ? (fsdpc_reshard)roll(&r->dice, 4) : 0);
        }
        u->step.reshard_after_backward = !one_in(r, 5);
        u->step.gathers_in_backward = !one_in(r, 10);
        u->step.hooked = one_in(r, 5);
    }
    EACH_UNIT (u, t)
        for (fsdpc_units *ahead = u->step.ahead; ahead < u->step.ahead + 2; ahead++)
            while (ahead->count < count && one_in(r, 5))
                ahead->at[ahead->count++] = &any_unit(r)->step;
}

run *run_create(test_rank *self, bool plain, toy_mesh mesh) {
    run *r = memset(take(sizeof *r), 0, sizeof *r);
    r->dice = (uint64_t)self->setup->seed * 0x9e3779b97f4a7c15u;
    r->own_dice = r->dice + 1 + (uint64_t)self->rank;
    r->plain = plain;
    self->timeout = 10;
    if (self->row)
        self->row->timeout = self->column->timeout = self->timeout;
    toy_init(&r->toy, self);
    build(r, mesh);
    return r;
}

void run_destroy(run *r) {
    toy_clear(&r->toy);
    free(r);
}
