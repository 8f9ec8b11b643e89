// Every kernel variant gives the reference's bits, on random bits, within exact-size buffers.
#include "harness.h"

#include <pthread.h>

#include "cpu/cpu.h"

static unsigned seed = 1;

static void *random_values(fsdpc_dtype dtype, int64_t count) {
    int64_t bytes = count * fsdpc_dtype_size(dtype);
    uint8_t *data = take(bytes);
    for (int64_t i = 0; i < bytes; i++)
        data[i] = (uint8_t)rand_r(&seed);
    return data;
}

static fsdpc_dtype random_dtype(void) { return FSDPC_F64 + rand_r(&seed) % 4; }

static void compare_once(const fsdpc_device *variant, const fsdpc_device *reference, int longest) {
    static const double divisors[] = {1, 2, 3, 0.1, 0x1p-126, 0x1p127, 1e-300, 1e300};
    fsdpc_error error = {0};
    int64_t length = 1 + rand_r(&seed) % longest, rows = 1 + rand_r(&seed) % 3;
    int64_t count = length * rows;
    fsdpc_term terms[3];
    for (int t = 0; t < 3; t++) {
        terms[t].dtype = random_dtype();
        terms[t].data = random_values(terms[t].dtype, count);
    }
    fsdpc_sum sum = {.terms = terms, .count = count, .term_count = rand_r(&seed) % 4};
    sum.to_dtype = random_dtype();
    sum.reduce = random_dtype();
    sum.accumulate = rand_r(&seed) % 2;
    sum.streaming = rand_r(&seed) % 2;
    sum.divisor = divisors[rand_r(&seed) % LENGTH(divisors)];
    int64_t bytes = count * fsdpc_dtype_size(sum.to_dtype);
    void *got = random_values(sum.to_dtype, count), *want = memcpy(take(bytes), got, bytes);

    sum.to = got;
    OK(variant->sum(variant, &sum, 1, &error));
    sum.to = want;
    OK(reference->sum(reference, &sum, 1, &error));
    CHECK(memcmp(got, want, bytes) == 0);

    fsdpc_copy copy = {
        got, terms[0].data, sum.to_dtype, terms[0].dtype, length, .streaming = sum.streaming};
    copy.repeat = (fsdpc_repeat){rows, length * fsdpc_dtype_size(copy.to_dtype),
                                 length * fsdpc_dtype_size(copy.from_dtype)};
    OK(variant->pack(variant, &copy, 1, &error));
    copy.to = want;
    OK(reference->pack(reference, &copy, 1, &error));
    CHECK(memcmp(got, want, bytes) == 0);

    // The two places are aligned differently, as a rank's own rows and its slot may be.
    int64_t skip = rand_r(&seed) % 33;
    void *twin = random_values(copy.to_dtype, skip + count);
    copy.to = memset(got, 0x55, bytes);
    copy.count = count;
    copy.repeat = (fsdpc_repeat){0};
    copy.twin = fsdpc_element(twin, copy.to_dtype, skip);
    copy.twin_streaming = rand_r(&seed) % 2;
    OK(variant->pack(variant, &copy, 1, &error));
    CHECK(memcmp(got, want, bytes) == 0 && memcmp(copy.twin, want, bytes) == 0);
    free(twin);

    for (int t = 0; t < 3; t++)
        free((void *)terms[t].data);
    free(got);
    free(want);
}

typedef struct task {
    void (*call)(void *);
    void *argument;
} task;

static void *run_task(void *job) {
    ((task *)job)->call(((task *)job)->argument);
    return NULL;
}

static int three(void) { return 3; }

static int teams_started;

static void run_team(void (*call)(void *), void *argument, unsigned size, unsigned flags) {
    pthread_t threads[3];
    task job = {call, argument};
    CHECK(size > 1 && size <= 3 && flags == 0);
    for (unsigned t = 0; t < size; t++)
        CHECK(pthread_create(&threads[t], NULL, run_task, &job) == 0);
    for (unsigned t = 0; t < size; t++)
        pthread_join(threads[t], NULL);
    teams_started++;
}

void test_kernels(void) {
    const fsdpc_device *reference;
    fsdpc_error error = {0};
    FAILS(fsdpc_cpu_device("mmx", &reference, &error), FSDPC_BAD_ARGUMENT, "reference");
    OK(fsdpc_cpu_device("reference", &reference, &error));
    for (int i = 0; fsdpc_cpu_variant(i); i++)
        for (int trial = 0; trial < 5000; trial++)
            compare_once(fsdpc_cpu_variant(i), reference, 70);

    const fsdpc_device *threaded;
    OK(fsdpc_cpu_open(NULL, (fsdpc_workers){three, run_team}, &threaded, &error));
    for (int trial = 0; trial < 8; trial++)
        compare_once(threaded, reference, 100000);
    threaded->close(threaded);
    CHECK(teams_started > 0);
}
