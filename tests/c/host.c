#include "host.h"

#include "transport/alone.h"

static const fsdpc_spec specs[] = {
    {"weight", 2, {6, 3}, .master = FSDPC_F32, .trainable = true},
};

static fsdpc_status may_fail(toy *t) {
    return t->countdown && --t->countdown == 0 ? FSDPC_HOST : FSDPC_OK;
}

// Opens a call to a member.
#define CALL(member)                                                                               \
    toy_member *m = (toy_member *)(member);                                                        \
    FSDPC_TRY(may_fail(m->toy))
#define ERROR (&m->toy->event.error)

// ---- The copy

void toy_write(toy_member *m, bool quietly) {
    m->block.version++;
    *(quietly ? &m->written_quietly : &m->written) = true;
}

static fsdpc_status refresh(fsdpc_member *member, bool *written) {
    CALL(member);
    CHECK(member->face == FSDPC_SHARDS);
    *written = m->written;
    m->written = false;
    member->connected = true;
    return FSDPC_OK;
}

static fsdpc_status connect(fsdpc_member *member) {
    CALL(member);
    member->connected = true;
    return FSDPC_OK;
}

// A write lands only now, or it would race with a gather on another thread.
static fsdpc_status offer(fsdpc_member *member, bool starting) {
    CALL(member);
    if (starting && m->stored != m->block.version) {
        block_write_shards(&m->block);
        m->stored = m->block.version;
    }
    return FSDPC_OK;
}

static fsdpc_status allocate(fsdpc_member *member) {
    CALL(member);
    if (!m->block.gathered)
        m->block.gathered = take(member->gatherer->plan->gathered_bytes);
    return FSDPC_OK;
}

static fsdpc_status prefetch(fsdpc_member *member, fsdpc_operation purpose, bool ahead) {
    CALL(member);
    bool in_place = fsdpc_bucket_gathers_in_place(member->gatherer, purpose);
    CHECK(m->block.gathered || !in_place);
    m->toy->late_gathers += !ahead && !fsdpc_bucket_is_gathering(member->gatherer);
    return fsdpc_bucket_prefetch(member->gatherer, purpose, in_place ? m->block.gathered : NULL,
                                 ahead, ERROR);
}

static fsdpc_status gather(fsdpc_member *member, fsdpc_operation purpose) {
    CALL(member);
    CHECK(m->block.gathered != NULL);
    m->toy->late_gathers += !fsdpc_bucket_is_gathering(member->gatherer);
    FSDPC_TRY(fsdpc_bucket_start_gather(member->gatherer, purpose, m->block.gathered, ERROR));
    return fsdpc_bucket_finish_gather(member->gatherer, m->block.gathered, ERROR);
}

static fsdpc_status compare(fsdpc_member *member, bool *differ) {
    CALL(member);
    *differ = m->written_quietly && m->stored != m->block.version;
    m->written_quietly = *differ;
    return FSDPC_OK;
}

static fsdpc_status turn(fsdpc_member *member, fsdpc_face face) {
    CALL(member);
    CHECK(face == FSDPC_SHARDS || member->gatherer->gathered);
    member->face = face;
    return FSDPC_OK;
}

static fsdpc_status show(fsdpc_member *member, fsdpc_operation purpose, bool fresh) {
    (void)purpose, (void)fresh;
    return turn(member, FSDPC_SHOWN);
}

static fsdpc_status lend(fsdpc_member *member, bool openly) {
    return turn(member, openly ? FSDPC_LENT_OPENLY : FSDPC_LENT);
}

static fsdpc_status recall(fsdpc_member *member) { return turn(member, FSDPC_SHARDS); }

static fsdpc_status release(fsdpc_member *member, fsdpc_parting parting) {
    CALL(member);
    CHECK(member->face == FSDPC_SHARDS); // or the modules would hold freed memory
    if (parting != FSDPC_TO_NEIGHBOURS || !member->gatherer->gathered)
        return block_release(&m->block, ERROR);
    FSDPC_TRY(fsdpc_bucket_release_to_neighbours(member->gatherer, m->block.gathered, ERROR));
    free(m->block.gathered);
    m->block.gathered = NULL;
    return FSDPC_OK;
}

// ---- Gradients

static fsdpc_status start_reduction(fsdpc_member *member, fsdpc_share share) {
    CALL(member);
    const fsdpc_event *event = &m->toy->event;
    bool serves = share == FSDPC_NOTHING, takes = m->arrived && !serves;
    CHECK(serves || (share == FSDPC_WITH_GRAPH) == (event->in_backward && event->records));
    m->toy->served_reductions += serves;
    if (!serves)
        m->promised_more = member->reducer->gradients->more;
    const fsdpc_term none[LENGTH(specs)] = {0};
    FSDPC_TRY(takes ? block_start_backward(&m->block, member->reducer->settings.sync, ERROR)
                    : fsdpc_bucket_start_reduction(member->reducer, none, ERROR));
    m->arrived &= !takes;
    m->squeezed_in = serves && m->toy->passing_on;
    int open = 0;
    EACH_UNIT (u, m->toy) {
        bool in_first_stage = false;
        EACH_MEMBER (each, u)
            in_first_stage |= each->block.bucket.reduction.plan && !each->squeezed_in;
        open += in_first_stage;
    }
    CHECK(open <= m->toy->step.limit);
    return FSDPC_OK;
}

static fsdpc_status start_replicas(fsdpc_member *member, bool serves) {
    CALL(member);
    m->toy->served_reductions += serves;
    return serves ? fsdpc_bucket_serve_replicas(member->reducer, ERROR)
                  : fsdpc_bucket_pass_to_replicas(member->reducer, ERROR);
}

static fsdpc_status deliver(fsdpc_member *member) {
    CALL(member);
    FSDPC_TRY(block_finish_backward(&m->block, ERROR));
    m->hooks_due |= fsdpc_bucket_last_stage(member->reducer)->gradients->entries[0].reduced;
    return FSDPC_OK;
}

static fsdpc_status run_hooks(fsdpc_member *member) {
    CALL(member);
    m->hook_runs += m->hooks_due;
    m->hooks_due = false;
    CHECK(m->hook_runs <= 1);
    return FSDPC_OK;
}

static fsdpc_status discard(fsdpc_member *member, bool also_unsynced) {
    CALL(member);
    m->arrived = m->promised_more = m->hooks_due = false;
    return fsdpc_bucket_reset(member->reducer, also_unsynced, ERROR);
}

// ---- Taking turns

static fsdpc_status vote(fsdpc_member *member, fsdpc_bucket *bucket, fsdpc_turn *turn) {
    CALL(member);
    CHECK(bucket == member->gatherer || bucket == member->reducer->replicas);
    m->toy->passing_on = bucket != member->gatherer && turn->operation == FSDPC_REDUCE;
    return fsdpc_bucket_vote(bucket, turn, ERROR);
}

static fsdpc_status serve_gather(fsdpc_member *member, fsdpc_operation purpose) {
    CALL(member);
    m->toy->served_gathers++;
    return fsdpc_bucket_serve_gather(member->gatherer, purpose, ERROR);
}

static fsdpc_status search(fsdpc_model *model, fsdpc_search *wanted) {
    FSDPC_TRY(may_fail((toy *)model));
    fsdpc_search_in(model->units, wanted);
    return FSDPC_OK;
}

static fsdpc_status volunteer(fsdpc_model *asker, fsdpc_unit *unit, const fsdpc_request *request) {
    CHECK(unit->model == asker && request->operation <= FSDPC_REDUCE);
    return may_fail((toy *)asker);
}

// ---- The model

static fsdpc_status prepare(fsdpc_unit *unit, fsdpc_operation purpose) {
    (void)purpose;
    toy *t = (toy *)unit->model;
    EACH_UNIT (u, t)
        EACH_MEMBER (m, u)
            m->step.connected = true;
    return may_fail(t);
}

static fsdpc_status conclude(fsdpc_model *model) { return may_fail((toy *)model); }

static fsdpc_status join(fsdpc_model *model) {
    toy *t = (toy *)model;
    FSDPC_TRY(t->joined ? FSDPC_OK : may_fail(t));
    t->joined = true;
    return FSDPC_OK;
}

static fsdpc_status peek(fsdpc_member *member, bool *written) {
    CALL(member);
    *written = m->written;
    return FSDPC_OK;
}

static fsdpc_status has_gradients(fsdpc_member *member, bool *found) {
    CALL(member);
    *found = m->arrived;
    return FSDPC_OK;
}

static bool forgive(void) { return false; }

static const fsdpc_step_host host = {
    .peek = peek,
    .has_gradients = has_gradients,
    .forgive = forgive,
    .refresh = refresh,
    .connect = connect,
    .offer = offer,
    .allocate = allocate,
    .prefetch = prefetch,
    .gather = gather,
    .compare = compare,
    .show = show,
    .lend = lend,
    .recall = recall,
    .release = release,
    .start_reduction = start_reduction,
    .start_replicas = start_replicas,
    .deliver = deliver,
    .run_hooks = run_hooks,
    .discard = discard,
    .vote = vote,
    .serve_gather = serve_gather,
    .search = search,
    .volunteer = volunteer,
    .prepare = prepare,
    .conclude = conclude,
    .join = join,
};

void toy_init(toy *t, test_rank *rank) {
    fsdpc_error error = {0};
    *t = (toy){{{t->unit_list, 0}, .limit = 1}, rank, .event = {.host = &host}};
    rank->comm.serves = rank->world > 1;
    if (rank->row)
        rank->row->comm.serves = rank->column->comm.serves = true;
    t->alone = (fsdpc_comm){.device = rank->comm.device, .host = rank->comm.host};
    t->alone.host.rank = 0;
    t->alone.host.world = 1;
    OK(fsdpc_alone_open(t->alone.device, &t->alone.nearby, &error));
    t->alone.transport = t->alone.nearby;
}

toy_unit *toy_add_unit(toy *t, int modules) {
    int number = t->step.units.count++;
    toy_unit *u = &t->units[number];
    u->step = (fsdpc_unit){.members = u->member_list,
                           .ahead = {{u->ahead[0], 0}, {u->ahead[1], 0}},
                           .modules = modules,
                           .called = u->called,
                           .root = number == 0,
                           .reshard_after_backward = true,
                           .gathers_in_backward = true,
                           .guessed = true};
    fsdpc_unit_join(t->unit_list[number] = &u->step, &t->step, number);
    return u;
}

toy_member *toy_add_member(toy_unit *u, toy_mesh mesh, fsdpc_reshard reshard) {
    fsdpc_error error = {0};
    toy *t = (toy *)u->step.model;
    toy_member *m = &u->members[u->step.count];
    block *b = &m->block;
    *m = (toy_member){{&b->bucket, &b->bucket, reshard, .guessed = true},
                      t,
                      .name = {(char)('a' + MOST_MEMBERS * u->step.number + u->step.count)}};
    *b = (block){t->rank, m->name, specs, LENGTH(specs),
                 .comm = mesh == REPLICATED ? &t->alone : &t->rank->comm};
    b->replicas = mesh == SHARDED ? NULL : mesh == REPLICATED ? &t->rank->comm : &t->alone;
    if (mesh == HYBRID) {
        b->comm = &t->rank->row->comm;
        b->replicas = &t->rank->column->comm;
    }
    if (reshard == FSDPC_RESHARD_TO_NEIGHBOURS)
        b->neighbours = mesh == SHARDED && t->rank->row ? &t->rank->row->comm : b->comm;
    OK(block_shard(b, &error));
    u->member_list[u->step.count++] = &m->step;
    return m;
}

fsdpc_event *during(toy *t, bool in_backward, bool records) {
    t->event.in_backward = in_backward;
    t->event.records = records;
    return &t->event;
}

fsdpc_status toy_finish(toy *t) {
    FSDPC_TRY(fsdpc_await_shards(t->step.units, &t->event));
    FSDPC_TRY(fsdpc_await_replicas(t->step.units, &t->event));
    return fsdpc_finish_reductions(&t->step, &t->event);
}

fsdpc_status toy_end_backward(toy *t, bool spent) {
    FSDPC_TRY(fsdpc_end_backward(&t->step, t->step.units, spent, &t->event));
    t->joined = false;
    return toy_finish(t);
}

void toy_clear(toy *t) {
    EACH_UNIT (u, t) {
        EACH_MEMBER (m, u)
            block_drop(&m->block);
        fsdpc_unit_clear(&u->step);
    }
    fsdpc_model_clear(&t->step);
    fsdpc_comm_close(&t->alone);
}
