// The staged transport's reduction: copy the gradients in, exchange them, and deliver the results.
//
// Where the device can sum the ranks' terms itself (table.reads_dtypes), gradients travel as they
// arrived, by an all-to-all, with the same bits as over shared memory. Otherwise they are
// normalised to their reduce dtypes, and a reduce-scatter for each of those does the sum. What is
// replicated takes an all-reduce in its place, so that every rank's copy gets the same bits.
//
// With a fabric that queues on streams (table.delivers_early), only the copy-in runs on the current
// one, so that the gradients can be freed at once. Usually the collectives' sums are the results as
// they stand; a cast or a division that is left follows them on the side stream.
#include "transport/flight.h"

#include <stdlib.h>

#include "core/gradients.h"

static bool swaps_terms(const fsdpc_flight *f) {
    return f->transport->table.reads_dtypes && !f->stage->plan->replicated;
}

// What a term is divided by before the sum. It is a power of two, which commutes with rounding. For
// fp16 it keeps every partial sum in range, and otherwise it spares the results a pass.
static double early_divisor(const fsdpc_flight *f, const fsdpc_reduction *job, int index) {
    if (swaps_terms(f))
        return 1;
    if (fsdpc_dtypes[job->plan->params[index].reduce].part == FSDPC_F16)
        return fsdpc_headroom(job->plan->world);
    int exponent;
    bool exact = frexp(job->divisor, &exponent) == 0.5 && exponent >= 1 && exponent <= 32;
    return exact && f->transport->table.delivers_early ? job->divisor : 1;
}

static void arrange(fsdpc_flight *f, const fsdpc_reduction *job) {
    for (int i = 0; i < job->plan->count; i++) {
        const fsdpc_param *param = &job->plan->params[i];
        fsdpc_dtype reduce = param->reduce;
        bool common =
            job->plan->replicated ? param->spec.ndim == 0 : fsdpc_param_is_replicated(param);
        int first = common ? FSDPC_COMMON : 0;
        if (swaps_terms(f))
            f->stage->berths[i].width = fsdpc_wire_width(job, i);
        else if (job->gradients[i].expected)
            f->stage->berths[i] = (fsdpc_berth){.width = fsdpc_dtype_size(reduce),
                                                .section = first + (int)fsdpc_dtypes[reduce].part};
    }
    fsdpc_stage_arrange(f->stage);
}

// ---- Copying in

static fsdpc_status normalise(const fsdpc_flight *f, const fsdpc_reduction *job,
                              fsdpc_error *error) {
    int count;
    fsdpc_block *blocks = fsdpc_stage_blocks(f->stage, &count);
    fsdpc_sum *sums = blocks ? calloc((size_t)count + 1, sizeof *sums) : NULL;
    fsdpc_term *terms = sums ? calloc((size_t)count + 1, sizeof *terms) : NULL;
    for (int b = 0; terms && b < count; b++) {
        const fsdpc_block *block = &blocks[b];
        const fsdpc_gradient *mine = &job->gradients[block->index];
        fsdpc_dtype wire = job->plan->params[block->index].reduce;
        if (mine->dtype && swaps_terms(f))
            wire = fsdpc_wire_dtype(job, job->plan->rank, block->index);
        if (mine->dtype)
            terms[b] =
                (fsdpc_term){fsdpc_element(mine->full, mine->dtype, block->in_full), mine->dtype};
        // A gradient that this rank lacks is zeros in a reduce-scatter, and unread otherwise.
        sums[b] = (fsdpc_sum){.to = fsdpc_buffer_at(f->buffer, block->staged),
                              .terms = &terms[b],
                              .term_count = mine->dtype ? 1 : 0,
                              .to_dtype = wire,
                              .reduce = wire,
                              .divisor = early_divisor(f, job, block->index),
                              .count = mine->dtype || !swaps_terms(f) ? block->count : 0,
                              .repeat = {block->rows, block->staged_pitch,
                                         block->full_pitch * fsdpc_dtype_size(mine->dtype)}};
        if (sums[b].to == terms[b].data && sums[b].divisor == 1)
            sums[b].count = 0;
        if (job->plan->params[block->index].outer > 1) // slices lie close, however wide the berth
            sums[b].repeat.to_pitch = block->count * fsdpc_dtype_size(wire);
    }
    fsdpc_status status = terms ? f->on->sum(f->on, sums, count, error) : fsdpc_no_memory(error);
    free(terms);
    free(sums);
    free(blocks);
    return status;
}

// A process group may look at all that it sums, as torch's NaN check does.
static fsdpc_status clear_gaps(const fsdpc_flight *f, fsdpc_error *error) {
    int count;
    fsdpc_gap *gaps = fsdpc_stage_gaps(f->stage, &count);
    fsdpc_sum *zeros = gaps ? calloc((size_t)count + 1, sizeof *zeros) : NULL;
    for (int g = 0; zeros && g < count; g++)
        zeros[g] = (fsdpc_sum){.to = fsdpc_buffer_at(f->buffer, gaps[g].staged),
                               .to_dtype = FSDPC_BF16, // the narrowest that is summed
                               .reduce = FSDPC_BF16,
                               .divisor = 1,
                               .count = gaps[g].bytes / fsdpc_dtype_size(FSDPC_BF16),
                               .repeat = {gaps[g].rows, gaps[g].pitch, 0}};
    fsdpc_status status = zeros ? f->on->sum(f->on, zeros, count, error) : fsdpc_no_memory(error);
    free(zeros);
    free(gaps);
    return status;
}

// ---- Delivering

// The terms of this rank's rows of one parameter. Returns how many there are.
static int find_terms(const fsdpc_flight *f, const fsdpc_reduction *job, int index,
                      fsdpc_term *terms) {
    const fsdpc_plan *plan = job->plan;
    if (!swaps_terms(f)) {
        terms[0] = (fsdpc_term){
            fsdpc_buffer_at(f->buffer, fsdpc_stage_offset(f->stage, index, plan->rank)),
            plan->params[index].reduce};
        return 1;
    }
    int count = 0;
    for (int r = 0; r < plan->world; r++) {
        int64_t offset = fsdpc_stage_offset(f->stage, index, r);
        offset += r == plan->rank ? 0 : f->stage->bytes;
        if (fsdpc_wire_dtype(job, r, index))
            terms[count++] =
                (fsdpc_term){fsdpc_buffer_at(f->buffer, offset), fsdpc_wire_dtype(job, r, index)};
    }
    return count;
}

static fsdpc_status deliver(const fsdpc_flight *f, const fsdpc_reduction *job, fsdpc_error *error) {
    const fsdpc_plan *plan = job->plan;
    size_t most = swaps_terms(f) ? (size_t)plan->world : 1;
    fsdpc_sum *sums = calloc((size_t)plan->count, sizeof *sums);
    fsdpc_term *terms = sums ? calloc((size_t)plan->count * most, sizeof *terms) : NULL;
    int count = 0;
    for (int i = 0; terms && i < plan->count; i++)
        if (job->gradients[i].reduced) {
            fsdpc_term *own = terms + (size_t)i * most;
            fsdpc_sum *sum = &sums[count];
            *sum = fsdpc_result_sum(job, i, own, find_terms(f, job, i, own));
            sum->divisor /= early_divisor(f, job, i);
            count += sum->to != own->data || sum->divisor != 1;
        }
    fsdpc_status status = terms ? f->on->sum(f->on, sums, count, error) : fsdpc_no_memory(error);
    free(terms);
    free(sums);
    return status;
}

// ---- Starting

// Whether each result is just its sum, or with `scaled` a multiple of that.
static bool sums_are_results(const fsdpc_flight *f, const fsdpc_reduction *job, bool scaled) {
    for (int i = 0; i < job->plan->count; i++)
        if (job->gradients[i].expected &&
            (fsdpc_result_dtype(job, i) != job->plan->params[i].reduce ||
             (!scaled && early_divisor(f, job, i) != job->divisor)))
            return false;
    return true;
}

// Whether an earlier stage's results lie as the copy-in would lay them. They do unless this rank
// has sums from earlier microbatches, and the other ranks cannot tell the difference.
static bool can_take_over(const fsdpc_flight *f, const fsdpc_reduction *job) {
    bool can = job->carried && f->transport->table.delivers_early;
    for (int i = 0; can && i < job->plan->count; i++)
        can = !job->gradients[i].expected ||
              job->gradients[i].full ==
                  fsdpc_buffer_at(job->carried, fsdpc_stage_offset(f->stage, i, 0));
    return can;
}

static fsdpc_status allocate(fsdpc_flight *f, const fsdpc_reduction *job, fsdpc_error *error) {
    int64_t bytes = (swaps_terms(f) ? 2 : 1) * f->stage->bytes;
    if (!can_take_over(f, job))
        return job->plan->replicated
                   ? fsdpc_buffer_create_for_results(f->on, bytes, &f->buffer, error)
                   : fsdpc_buffer_create(f->on, bytes, &f->buffer, error);
    f->buffer = fsdpc_buffer_retain(job->carried);
    return FSDPC_OK;
}

// Makes the results this rank's part of each section, and says where those are. An all-reduce
// leaves them in its buffer: the replicas' reductions all stay open until backward ends, so a
// second one would cost as much as all gradients do.
static fsdpc_status place_as_parts(fsdpc_flight *f, const fsdpc_reduction *job,
                                   void *parts[FSDPC_SECTIONS], fsdpc_error *error) {
    const fsdpc_stage *stage = f->stage;
    int64_t bytes = 0;
    for (int s = 0; s < FSDPC_SECTIONS; s++)
        bytes += stage->sections[s].part_bytes;
    if (job->plan->replicated)
        f->results = fsdpc_buffer_retain(f->buffer);
    else
        FSDPC_TRY(fsdpc_buffer_create_for_results(f->on, bytes, &f->results, error));
    char *next = f->results->memory.data;
    for (int s = 0; s < FSDPC_SECTIONS; next += stage->sections[s++].part_bytes)
        parts[s] = next;
    for (int i = 0; i < job->plan->count; i++)
        if (job->gradients[i].expected)
            job->gradients[i].shard =
                (char *)parts[stage->berths[i].section] + stage->berths[i].offset;
    return FSDPC_OK;
}

static fsdpc_status launch(fsdpc_flight *f, const fsdpc_reduction *job, void *parts[FSDPC_SECTIONS],
                           fsdpc_error *error) {
    fsdpc_collective collectives[FSDPC_SECTIONS];
    fsdpc_pattern pattern =
        swaps_terms(f) ? FSDPC_PATTERN_ALL_TO_ALL : FSDPC_PATTERN_REDUCE_SCATTER;
    int count = 0;
    for (int s = 0; s < FSDPC_SECTIONS; s++)
        if (fsdpc_flight_section(f, s, pattern, &collectives[count]))
            collectives[count++].received =
                swaps_terms(f) ? fsdpc_buffer_at(f->buffer, f->stage->bytes) : parts[s];
    return fsdpc_flight_launch(f, collectives, count, job->label, error);
}

static fsdpc_status start(fsdpc_flight *f, const fsdpc_reduction *job, fsdpc_error *error) {
    bool early = f->transport->table.delivers_early, replicated = job->plan->replicated;
    bool as_summed = early && sums_are_results(f, job, replicated);
    void *parts[FSDPC_SECTIONS] = {0};
    arrange(f, job);
    FSDPC_TRY(allocate(f, job, error));
    if (early)
        FSDPC_TRY(as_summed ? place_as_parts(f, job, parts, error)
                            : fsdpc_place_results(job, f->on, NULL, &f->results, error));
    else if (!swaps_terms(f))
        FSDPC_TRY(clear_gaps(f, error));

    bool in_place = f->buffer == job->carried;
    if (!in_place)
        FSDPC_TRY(normalise(f, job, error));
    FSDPC_TRY(fsdpc_flight_branch(f, replicated ? FSDPC_REPLICAS_SIDE : FSDPC_SHARDS_SIDE, error));
    if (in_place)
        FSDPC_TRY(normalise(f, job, error));
    FSDPC_TRY(launch(f, job, parts, error));
    return early && (replicated || !as_summed) ? deliver(f, job, error) : FSDPC_OK;
}

fsdpc_status fsdpc_staged_start_reduction(fsdpc_transport *table, fsdpc_reduction *job,
                                          fsdpc_error *error) {
    fsdpc_flight *f;
    fsdpc_status status = fsdpc_flight_create((fsdpc_staged *)table, job->plan, &f, error);
    if (status == FSDPC_OK && (status = start(f, job, error)) == FSDPC_OK)
        job->results = f->results;
    return fsdpc_flight_hand_over(f, &job->flight, status, error);
}

fsdpc_status fsdpc_staged_finish_reduction(fsdpc_transport *table, const fsdpc_reduction *job,
                                           fsdpc_error *error) {
    fsdpc_flight *f = job->flight;
    fsdpc_status status = fsdpc_flight_arrive(f, error);
    if (status == FSDPC_OK && !table->delivers_early)
        status = deliver(f, job, error);
    return fsdpc_flight_retire(f, status, error);
}
