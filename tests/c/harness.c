#include "harness.h"

#include <pthread.h>

#include "cpu/cpu.h"
#include "network.h"
#include "transport/alone.h"
#include "transport/rounds.h"
#include "transport/shm.h"
#include "transport/staged.h"

typedef struct test_job {
    pthread_barrier_t barrier;
    fsdpc_window window;
    fsdpc_device one_term;
    void (*body)(test_rank *);
    test_network *network;
    test_rank ranks[MAX_WORLD];
} test_job;

static _Thread_local const test_rank *current;

void check(bool ok, const char *text, const char *file, int line) {
    if (ok)
        return;
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, text);
    if (current)
        fprintf(stderr, "on rank %d of %d, carrier %d, %s, failing allocation %d, seed %d\n",
                current->rank, current->world, (int)current->setup->carrier,
                current->setup->across_hosts ? "across hosts" : "on one host", heap.failing,
                current->setup->seed);
    abort();
}

// ---- A device whose sums take one term

static fsdpc_status pack_on_cpu(const fsdpc_device *device, const fsdpc_copy *copies, int count,
                                fsdpc_error *error) {
    device = fsdpc_cpu_variant(0);
    return device->pack(device, copies, count, error);
}

static fsdpc_status sum_one_term(const fsdpc_device *device, const fsdpc_sum *sums, int count,
                                 fsdpc_error *error) {
    for (int i = 0; i < count; i++)
        CHECK(sums[i].term_count <= 1);
    device = fsdpc_cpu_variant(0);
    return device->sum(device, sums, count, error);
}

// ---- Ranks

void wait_for_all(test_rank *self) { pthread_barrier_wait(&self->job->barrier); }

fsdpc_status count_ranks(test_rank *self, fsdpc_error *error) {
    float value = 1;
    FSDPC_TRY(fsdpc_comm_all_reduce(&self->comm, &value, FSDPC_F32, 1, error));
    CHECK(value == (float)self->world);
    return FSDPC_OK;
}

static fsdpc_status poll_host(void *context, double *timeout, fsdpc_error *error) {
    test_rank *self = context;
    *timeout = self->timeout;
    return self->interrupted ? fsdpc_fail(error, FSDPC_HOST, "interrupted") : FSDPC_OK;
}

fsdpc_status reconnect(test_rank *self, fsdpc_error *error) {
    static const int job_ranks[MAX_WORLD] = {10, 11, 12, 13, 14, 15, 16, 17};
    const test_setup *setup = self->setup;
    const fsdpc_device *cpu = fsdpc_cpu_variant(0);
    fsdpc_comm *comm = &self->comm;
    fsdpc_comm_close(comm);
    *comm = (fsdpc_comm){
        .device = setup->carrier == REDUCE_SCATTER ? &self->job->one_term : cpu,
        .host = {self->rank, self->world, job_ranks, self, network_exchange, poll_host},
    };
    if (self->world == 1 && setup->carrier != SHM)
        FSDPC_TRY(fsdpc_alone_open(comm->device, &comm->nearby, error));
    else if (!setup->across_hosts && setup->slot_bytes)
        FSDPC_TRY(fsdpc_shm_attach(cpu, &comm->host, self->job->window, setup->slot_bytes,
                                   &comm->nearby, error));
    else if (!setup->across_hosts)
        FSDPC_TRY(fsdpc_shm_open(cpu, &comm->host, &comm->nearby, error));
    if (self->world > 1 && setup->carrier != SHM)
        return fsdpc_staged_open(comm->device, self->world, network_fabric(self), setup->in_place,
                                 &comm->transport, error);
    if (setup->carrier == SHM && setup->in_place)
        fsdpc_shm_overlap(comm->nearby, cpu, 0);
    comm->transport = comm->nearby;
    return FSDPC_OK;
}

static void *rank_main(void *argument) {
    test_rank *self = argument, *groups[] = {self, self->row, self->column};
    int count = self->row ? LENGTH(groups) : 1;
    fsdpc_error error = {0};
    current = self;
    for (int i = 0; i < count; i++)
        OK(reconnect(groups[i], &error));
    self->job->body(self);
    for (int i = 0; i < count; i++) {
        CHECK(groups[i]->in_flight == 0);
        fsdpc_comm_close(&groups[i]->comm);
        network_leave(groups[i]);
    }
    return NULL;
}

static void open_job(test_job *job, int world, const test_setup *setup, void (*body)(test_rank *)) {
    int64_t bytes = fsdpc_rounds_window_bytes(world, setup->slot_bytes);
    *job = (test_job){.window = {.bytes = bytes, .fd = -1}, .body = body};
    job->one_term = *fsdpc_cpu_variant(0);
    job->one_term.max_terms = 1;
    job->one_term.pack = pack_on_cpu;
    job->one_term.sum = sum_one_term;
    CHECK(posix_memalign((void **)&job->window.base, 4096, bytes) == 0);
    memset(job->window.base, 0, bytes);
    pthread_barrier_init(&job->barrier, NULL, world);
    job->network = network_create();
    for (int r = 0; r < world; r++)
        job->ranks[r] =
            (test_rank){r, world, setup, .timeout = 60, .job = job, .network = job->network};
}

static void close_job(test_job *job) {
    network_destroy(job->network);
    pthread_barrier_destroy(&job->barrier);
    free(job->window.base);
}

void run_ranks(test_setup setup, void (*body)(test_rank *)) {
    int columns = setup.columns, rows = columns ? setup.world / columns : 0;
    test_job *job = take((1 + rows + columns) * sizeof *job), *row = job + 1, *column = row + rows;
    for (int i = 0; i <= rows + columns; i++)
        open_job(&job[i], i == 0 ? setup.world : i <= rows ? columns : rows, &setup, body);
    for (int r = 0; columns && r < setup.world; r++) {
        job->ranks[r].row = &row[r / columns].ranks[r % columns];
        job->ranks[r].column = &column[r % columns].ranks[r / columns];
    }

    pthread_t threads[MAX_WORLD];
    int first = setup.tamper ? 1 : 0, end = setup.tamper ? 2 : setup.world;
    for (int r = first; r < end; r++)
        CHECK(pthread_create(&threads[r], NULL, rank_main, &job->ranks[r]) == 0);
    for (int r = first; r < end; r++)
        pthread_join(threads[r], NULL);

    for (int i = 0; i <= rows + columns; i++)
        close_job(&job[i]);
    free(job);
}

void run_on_every_transport(test_setup setup, void (*body)(test_rank *)) {
    for (setup.carrier = SHM; setup.carrier <= REDUCE_SCATTER; setup.carrier++)
        for (int across = 0; across <= (setup.carrier != SHM); across++) {
            setup.across_hosts = across;
            run_ranks(setup, body);
        }
}

// With arguments, runs only the topics that they name.
int main(int count, char **arguments) {
    static const struct {
        const char *name;
        void (*run)(void);
    } topics[] = {
        {"plan", test_plan},     {"kernels", test_kernels},   {"numbers", test_numbers},
        {"step", test_step},     {"uneven", test_uneven},     {"order", test_order},
        {"faults", test_faults}, {"schedule", test_schedule}, {"staged", test_staged},
        {"memory", test_memory}, {"fuzz", test_fuzz},
    };
    for (int t = 0; t < LENGTH(topics); t++) {
        bool wanted = count == 1;
        for (int i = 1; i < count; i++)
            wanted |= strcmp(arguments[i], topics[t].name) == 0;
        if (wanted) {
            topics[t].run();
            printf("%s passed\n", topics[t].name);
        }
    }
    return 0;
}
