// Layout and dtype decisions.
#include "harness.h"

static fsdpc_status try_plan(fsdpc_spec spec, fsdpc_policy policy, fsdpc_error *error) {
    fsdpc_plan *plan = NULL;
    fsdpc_status status = fsdpc_plan_create(&spec, 1, policy, 0, 2, false, &plan, error);
    fsdpc_plan_destroy(plan);
    return status;
}

static void shards_follow_torch_chunk_and_stay_aligned(void) {
    fsdpc_spec specs[] = {
        {"five rows", 2, {5, 3}, .master = FSDPC_F32},
        {"one row", 1, {1}, .master = FSDPC_F16},
        {"scalar", 0, {0}, .master = FSDPC_F64},
    };
    int64_t numels[4][3] = {{6, 1, 1}, {6, 0, 1}, {3, 0, 1}, {0, 0, 1}};
    for (int rank = 0; rank < 4; rank++) {
        fsdpc_plan *plan;
        fsdpc_error error = {0};
        OK(fsdpc_plan_create(specs, 3, (fsdpc_policy){0}, rank, 4, false, &plan, &error));
        for (int i = 0; i < 3; i++) {
            CHECK(fsdpc_shard_numel(&plan->params[i], rank) == numels[rank][i]);
            CHECK(plan->params[i].shard_offset % FSDPC_ALIGNMENT == 0);
            CHECK(plan->params[i].gathered_offset == i * FSDPC_ALIGNMENT);
        }
        fsdpc_plan_destroy(plan);
    }
}

static void the_policy_covers_real_parameters_without_a_dtype_of_their_own(void) {
    fsdpc_spec specs[] = {
        {"real", 1, {4}, .master = FSDPC_F32},
        {"norm", 1, {4}, .master = FSDPC_F32, .compute = FSDPC_F32},
        {"integer", 1, {4}, .master = FSDPC_I8},
        {"complex", 1, {4}, .master = FSDPC_C64},
    };
    fsdpc_dtype computes[] = {FSDPC_BF16, FSDPC_F32, FSDPC_I8, FSDPC_C64};
    for (fsdpc_dtype reduce = FSDPC_NO_DTYPE; reduce <= FSDPC_F64; reduce++) {
        fsdpc_plan *plan;
        fsdpc_error error = {0};
        OK(fsdpc_plan_create(specs, 4, (fsdpc_policy){FSDPC_BF16, reduce}, 0, 1, false, &plan,
                             &error));
        for (int i = 0; i < 4; i++) {
            CHECK(plan->params[i].compute == computes[i]);
            CHECK(plan->params[i].reduce == (reduce && i < 2 ? reduce : specs[i].master));
        }
        fsdpc_plan_destroy(plan);
    }
}

static void indices_reach_past_32_bits(void) {
    fsdpc_spec spec = {"huge", 2, {1 << 20, 1 << 20}, .master = FSDPC_F32};
    fsdpc_plan *plan;
    fsdpc_error error = {0};
    OK(fsdpc_plan_create(&spec, 1, (fsdpc_policy){0}, 1, 2, false, &plan, &error));
    CHECK(plan->gathered_bytes == (int64_t)4 << 40 && plan->shard_bytes == (int64_t)2 << 40);
    CHECK(fsdpc_locate(&plan->params[0], 1, 0, 7, 1).in_full == ((int64_t)1 << 39) + 7);
    fsdpc_plan_destroy(plan);
}

static void impossible_parameters_are_refused_by_name(void) {
    fsdpc_error error = {0};
    fsdpc_policy none = {0}, bf16 = {FSDPC_BF16, FSDPC_NO_DTYPE};
    FAILS(try_plan((fsdpc_spec){"w", 2, {INT64_MAX, 4}, .master = FSDPC_F32}, none, &error),
          FSDPC_BAD_ARGUMENT, "parameter w: its size");
    FAILS(try_plan((fsdpc_spec){"w", 1, {-1}, .master = FSDPC_F32}, none, &error),
          FSDPC_BAD_ARGUMENT, "-1 is out of range");
    FAILS(try_plan((fsdpc_spec){"w", 17, {0}, .master = FSDPC_F32}, none, &error),
          FSDPC_UNSUPPORTED, "17 dimensions");
    FAILS(try_plan((fsdpc_spec){"w", 1, {4}, .dim = 1, .master = FSDPC_F32}, none, &error),
          FSDPC_BAD_ARGUMENT, "no dimension 1");
    FAILS(try_plan((fsdpc_spec){"w", 1, {4}, .master = FSDPC_F8_E5M2}, bf16, &error),
          FSDPC_UNSUPPORTED, "float8_e5m2");
}

void test_plan(void) {
    shards_follow_torch_chunk_and_stay_aligned();
    the_policy_covers_real_parameters_without_a_dtype_of_their_own();
    indices_reach_past_32_bits();
    impossible_parameters_are_refused_by_name();
}
