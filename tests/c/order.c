// What is learnt from the past: which bucket to prefetch, and how to write to a peer.
#include "harness.h"

#include "core/order.h"
#include "transport/stores.h"

// One pass. Buckets are letters, and a dash stands for no prediction.
static void expect(fsdpc_order *order, const char *visits, const char *predictions) {
    fsdpc_error error = {0};
    for (int i = 0, next; visits[i]; i++) {
        OK(fsdpc_order_visit(order, visits[i], &next, &error));
        check((next < 0 ? '-' : next) == predictions[i], visits, __FILE__, __LINE__);
    }
    fsdpc_order_end_pass(order);
}

// Of 200 writes at these costs, how many stream.
static int streamed(fsdpc_stores *stores, double ordinary, double streaming, int64_t bytes) {
    int count = 0;
    for (int i = 0; i < 200; i++) {
        bool streams = fsdpc_stores_choose(stores, bytes);
        double hiccup = i % 37 == 5 ? 100 : 1;
        fsdpc_stores_learn(stores, streams, bytes, hiccup * (streams ? streaming : ordinary));
        count += streams;
    }
    return count;
}

static void a_stores_follows_the_ranks_as_they_move(void) {
    fsdpc_stores stores = {0};
    CHECK(streamed(&stores, 10, 16, 1 << 20) < 30);
    CHECK(streamed(&stores, 25, 16, 1 << 20) > 170);
    CHECK(streamed(&stores, 25, 16, 1 << 10) == 0);
    CHECK(streamed(&stores, 10, 16, 1 << 20) < 50);
}

void test_order(void) {
    a_stores_follows_the_ranks_as_they_move();
    static const char *const passes[][3] = {
        {"abcd", "abcd", "bcd-"},       // the same again
        {"abcd", "acd", "bd-"},         // a skipped layer
        {"abcd", "abxcd", "bc-d-"},     // a new one
        {"abacad", "abacad", "bacad-"}, // a shared one
        {"aabbc", "aabcc", "bbc--"},    // repeated visits
        {"abc", "cba", "---"},          // never back to a bucket that the pass has left behind
        {"abcdefghijklmnopqrstuvwxyz", "apqy", "bqrz"},
    };
    for (int i = 0; i < LENGTH(passes); i++) {
        fsdpc_order order = {0};
        expect(&order, passes[i][0], "--------------------------");
        expect(&order, passes[i][1], passes[i][2]);
        fsdpc_order_clear(&order);
    }

    fsdpc_order order = {0};
    expect(&order, "abc", "---");
    expect(&order, "ac", "b-");
    expect(&order, "ac", "c-"); // only the last pass counts
    fsdpc_order_clear(&order);
    expect(&order, "ac", "--");
    fsdpc_order_clear(&order);
}
