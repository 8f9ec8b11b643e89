// What ranks must agree on about a bucket, as text. Its hash travels in every ballot; the text
// itself travels only after a mismatch, to say what differs.
#pragma once

#include "core/plan.h"

// One "setting<TAB>value<NEWLINE>" line per setting. The caller frees it. NULL if out of memory.
char *fsdpc_describe(const fsdpc_plan *, double divisor, const char *transport);

uint64_t fsdpc_hash(const char *text);

// A hash of two values, in order.
uint64_t fsdpc_mix(uint64_t a, uint64_t b);

// Fails with the first setting in which two ranks' descriptions differ. They may be any text.
fsdpc_status fsdpc_explain_difference(const char *a, int rank_a, const char *b, int rank_b,
                                      fsdpc_error *);
