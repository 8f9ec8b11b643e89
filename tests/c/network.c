#include "network.h"

#include <pthread.h>
#include <time.h>

#include "cpu/cpu.h"

enum { MOST_MESSAGES = 2048 };

typedef struct message {
    char *data;
    int64_t bytes;
    int kind;
} message;

struct test_network {
    pthread_mutex_t lock;
    pthread_cond_t news;
    bool gone[MAX_WORLD];
    int sent[CHANNELS][MAX_WORLD];
    message messages[CHANNELS][MAX_WORLD][MOST_MESSAGES];
};

test_network *network_create(void) {
    test_network *net = take(sizeof *net);
    pthread_mutex_init(&net->lock, NULL);
    pthread_cond_init(&net->news, NULL);
    memset(net->gone, 0, sizeof net->gone);
    memset(net->sent, 0, sizeof net->sent);
    return net;
}

void network_destroy(test_network *net) {
    for (int c = 0; c < CHANNELS; c++)
        for (int r = 0; r < MAX_WORLD; r++)
            for (int i = 0; i < net->sent[c][r]; i++)
                free(net->messages[c][r][i].data);
    pthread_cond_destroy(&net->news);
    pthread_mutex_destroy(&net->lock);
    free(net);
}

void network_leave(test_rank *self) {
    pthread_mutex_lock(&self->network->lock);
    self->network->gone[self->rank] = true;
    pthread_cond_broadcast(&self->network->news);
    pthread_mutex_unlock(&self->network->lock);
}

// Returns the message's number in its channel.
static int post(test_rank *self, int channel, int kind, const void *data, int64_t bytes) {
    test_network *net = self->network;
    pthread_mutex_lock(&net->lock);
    int number = net->sent[channel][self->rank];
    CHECK(number < MOST_MESSAGES);
    for (int r = 0; r < self->world; r++) {
        message *m = &net->messages[channel][r][number];
        if (net->sent[channel][r] > number) {
            CHECK(m->bytes == bytes && m->kind == kind);
        } else if (r == self->rank || self->setup->tamper) {
            *m = (message){duplicate(data, bytes), bytes, kind};
            net->sent[channel][r]++;
            if (r != self->rank)
                self->setup->tamper(channel, (uint8_t *)m->data, bytes);
        }
    }
    pthread_cond_broadcast(&net->news);
    pthread_mutex_unlock(&net->lock);
    return number;
}

static fsdpc_status await(test_rank *self, int channel, int number, fsdpc_error *error) {
    test_network *net = self->network;
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    int64_t nanoseconds = limit.tv_nsec + (int64_t)(self->timeout * 1e9);
    limit = (struct timespec){limit.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    fsdpc_status status = FSDPC_OK;
    pthread_mutex_lock(&net->lock);
    for (int r = 0; r < self->world; r++)
        while (status == FSDPC_OK && net->sent[channel][r] <= number)
            if (net->gone[r])
                status = fsdpc_fail(error, FSDPC_PEER, "connection closed");
            else if (pthread_cond_timedwait(&net->news, &net->lock, &limit) != 0)
                status = fsdpc_fail(error, FSDPC_TIMEOUT, "timed out");
    pthread_mutex_unlock(&net->lock);
    return status;
}

fsdpc_status network_exchange(void *context, fsdpc_lane lane, const void *mine, void *all,
                              int64_t bytes, fsdpc_error *error) {
    test_rank *self = context;
    self->questions += lane == FSDPC_VOTE_LANE;
    self->answers += lane >= FSDPC_DTYPE_LANE && all;
    int number = post(self, lane, 0, mine, bytes);
    if (all)
        FSDPC_TRY(await(self, lane, number, error));
    for (int r = 0; all && r < self->world; r++)
        memcpy((char *)all + r * bytes, self->network->messages[lane][r][number].data, bytes);
    return FSDPC_OK;
}

// ---- The fabric

typedef struct fabric {
    fsdpc_fabric table;
    test_rank *rank;
} fabric;

typedef struct work {
    int first, count; // messages
    fsdpc_collective collectives[];
} work;

static fsdpc_status launch(fsdpc_fabric *table, const fsdpc_device *on,
                           const fsdpc_collective *collectives, int count, const char *label,
                           void **launched, fsdpc_error *error) {
    test_rank *self = ((fabric *)table)->rank;
    if (self->refuses)
        return fsdpc_fail(error, FSDPC_SYSTEM, "refused");
    CHECK(!on->stream && count > 0 && strlen(label) > 0);
    work *w = *launched = take(sizeof *w + count * sizeof *collectives);
    w->count = count;
    for (int i = 0; i < count; i++) {
        fsdpc_collective c = w->collectives[i] = collectives[i];
        bool sums =
            c.pattern == FSDPC_PATTERN_REDUCE_SCATTER || c.pattern == FSDPC_PATTERN_ALL_REDUCE;
        CHECK(c.count > 0 && (sums ? fsdpc_dtype_is_real(c.dtype) : c.dtype == FSDPC_U8));
        int64_t bytes = c.count * fsdpc_dtype_size(c.dtype) *
                        (c.pattern == FSDPC_PATTERN_ALL_REDUCE ? 1 : self->world);
        int kind = (int)c.pattern * FSDPC_DTYPE_COUNT + (int)c.dtype;
        w->first = post(self, FABRIC_CHANNEL, kind, c.data, bytes) - i;
        memset(c.pattern == FSDPC_PATTERN_ALL_TO_ALL ? c.received : c.data, 0xff, bytes);
    }
    self->launches++;
    self->collectives += count;
    self->in_flight++;
    return FSDPC_OK;
}

static void deliver(test_rank *self, const fsdpc_collective *c, int number) {
    const fsdpc_device *cpu = fsdpc_cpu_variant(0);
    fsdpc_error error = {0};
    int64_t part = c->count * fsdpc_dtype_size(c->dtype);
    int64_t mine = c->pattern == FSDPC_PATTERN_ALL_REDUCE ? 0 : self->rank * part;
    for (int r = 0; r < self->world; r++) {
        const char *theirs = self->network->messages[FABRIC_CHANNEL][r][number].data;
        fsdpc_term term = {theirs + mine, c->dtype};
        fsdpc_sum sum = {(char *)c->data + mine, &term, 1, c->dtype, c->dtype, r > 0, 1, c->count,
                         .repeat = {0}};
        if (c->pattern == FSDPC_PATTERN_ALL_GATHER)
            memcpy((char *)c->data + r * part, theirs + r * part, part);
        else if (c->pattern != FSDPC_PATTERN_ALL_TO_ALL)
            OK(cpu->sum(cpu, &sum, 1, &error));
        else if (r != self->rank)
            memcpy((char *)c->received + r * part, theirs + mine, part);
    }
}

static fsdpc_status wait_for(fsdpc_fabric *table, void *launched, fsdpc_error *error) {
    test_rank *self = ((fabric *)table)->rank;
    work *w = launched;
    fsdpc_status status = await(self, FABRIC_CHANNEL, w->first + w->count - 1, error);
    for (int i = 0; status == FSDPC_OK && i < w->count; i++)
        deliver(self, &w->collectives[i], w->first + i);
    self->in_flight--;
    free(w);
    return status;
}

static void close_fabric(fsdpc_fabric *table) { free(table); }

fsdpc_fabric *network_fabric(test_rank *self) {
    fabric f = {{"threads", launch, wait_for, close_fabric}, self};
    return duplicate(&f, sizeof f);
}
