// Whatever the peers send as headers, reports, descriptions and gradient dtypes, a rank stays
// within its memory, keeps its shards, and ends with a result or a message.
#include "block.h"

#include <stddef.h>

#include "core/ballot.h"
#include "core/description.h"
#include "network.h"

// One thread at a time uses these.
static unsigned seed = 1;
static int lane_under_test, outcomes[FSDPC_HOST + 1], settings_explained;

static int below(int64_t limit) { return (int)(rand_r(&seed) % limit); }

static uint8_t any_byte(void) {
    static const uint8_t telling[] = {0, 1, '\t', '\n', '%', 0x7f, 0x80, 0xff};
    return below(2) ? telling[below(LENGTH(telling))] : (uint8_t)below(256);
}

static void mangle(uint8_t *message, int64_t bytes) {
    switch (below(7)) {
    case 0: // no terminator anywhere
        memset(message, any_byte(), bytes);
        break;
    case 1:
        for (int64_t i = 0; i < bytes; i++)
            message[i] = any_byte();
        break;
    case 2: // lengths come last
        message[bytes - 1 - below(fsdpc_min(bytes, 8))] = any_byte();
        break;
    case 3:
        if (bytes == sizeof(fsdpc_ballot))
            message[offsetof(fsdpc_ballot, request.signature) + below(8)] = any_byte();
        break;
    case 4:
        message[below(bytes)] = any_byte();
    }
}

static void tamper(int channel, uint8_t *message, int64_t bytes) {
    if (channel != lane_under_test)
        return;
    if (channel == FSDPC_VOTE_LANE || below(4) == 0)
        mangle(message, bytes);
    else // mostly dtypes that exist, so that many rows get as far as the sums
        message[below(bytes)] = (uint8_t)below(below(4) ? FSDPC_C128 : FSDPC_DTYPE_COUNT + 1);
}

static bool all_but_one(int rank, int pass, int parameter) {
    (void)rank, (void)pass;
    return parameter != 2;
}

static void listen_to_garbage(test_rank *self) {
    fsdpc_error error = {0};
    block b = {self, "b", awkward_specs + 3, awkward_count - 3, .uses = all_but_one};
    OK(block_shard(&b, &error));
    heap.largest = 1 << 20; // a peer may claim a description of any length
    for (int i = 0; i < 100; i++) {
        OK(reconnect(self, &error));
        error.message[0] = '\0';
        fsdpc_status status = block_start_backward(&b, true, &error);
        if (status == FSDPC_OK)
            OK(block_finish_backward(&b, &error));
        CHECK(status == FSDPC_OK || strlen(error.message) > 0);
        outcomes[status]++;
        settings_explained += strstr(error.message, "build the same model") != NULL;
        OK(block_zero_grad(&b, &error));
    }
    block_check_shards(&b);
    block_drop(&b);
}

static char *any_text(void) {
    int length = below(12);
    char *text = take(length + 1);
    for (int i = 0; i < length; i++)
        text[i] = "a%s\t\n"[below(5)];
    text[length] = '\0';
    return text;
}

static void any_two_texts_can_be_compared(void) {
    fsdpc_error error = {0};
    for (int i = 0; i < 20000; i++) {
        char *a = any_text(), *b = any_text();
        FAILS(fsdpc_explain_difference(a, 3, b, 4, &error), FSDPC_MISMATCH, " on rank 4; ");
        CHECK(!strchr(error.message, '\n'));
        free(a);
        free(b);
    }
}

void test_fuzz(void) {
    for (int run = 0; run < 24; run++) {
        test_carrier carrier = run % 2 ? ALL_TO_ALL : REDUCE_SCATTER;
        fsdpc_lane dtypes = carrier == ALL_TO_ALL ? FSDPC_DTYPE_LANE : FSDPC_GRADIENT_LANE;
        lane_under_test = run % 3 ? FSDPC_VOTE_LANE : dtypes;
        run_ranks((test_setup){2 + run / 6, carrier, true, .tamper = tamper}, listen_to_garbage);
    }
    // The garbage has reached every stage.
    CHECK(outcomes[FSDPC_OK] > 50 && outcomes[FSDPC_MISMATCH] > 50 && outcomes[FSDPC_PEER] > 50);
    CHECK(outcomes[FSDPC_NO_MEMORY] > 5 && settings_explained > 50);
    any_two_texts_can_be_compared();
}
