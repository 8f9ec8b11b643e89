#include "core/description.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

char *fsdpc_describe(const fsdpc_plan *plan, double divisor, const char *transport) {
    char *text = NULL;
    size_t length;
    FILE *out = open_memstream(&text, &length);
    if (!out)
        return NULL;
    fprintf(out, "param_dtype\t%s\n", fsdpc_dtype_name(plan->policy.param));
    fprintf(out, "reduce_dtype\t%s\n", fsdpc_dtype_name(plan->policy.reduce));
    fprintf(out, "the choice of collectives\t%s\n", transport ? transport : "the default");
    fprintf(out, "the number of parameters\t%d\n", plan->count);
    for (int i = 0; i < plan->count; i++) {
        const fsdpc_param *param = &plan->params[i];
        const char *name = param->spec.name;
        char shape[FSDPC_SHAPE_TEXT];
        fprintf(out, "parameter %d\t%s\n", i, name);
        fprintf(out, "the shape of %s\t%s\n", name,
                fsdpc_format_shape(param->spec.shape, param->spec.ndim, shape));
        fprintf(out, "the sharded dimension of %s\t%d\n", name, param->spec.dim);
        fprintf(out, "the dtype of %s\t%s\n", name, fsdpc_dtype_name(param->spec.master));
        fprintf(out, "the compute dtype of %s\t%s\n", name, fsdpc_dtype_name(param->compute));
        fprintf(out, "grad_dtype of %s\t%s\n", name, fsdpc_dtype_name(param->grad));
        fprintf(out, "requires_grad of %s\t%s\n", name, param->spec.trainable ? "True" : "False");
    }
    fprintf(out, "the gradient divide factor\t%.17g\n", divisor); // last; gathers ignore it
    bool failed = ferror(out);
    if (fclose(out) != 0 || failed) {
        free(text);
        return NULL;
    }
    return text;
}

// FNV-1a.
uint64_t fsdpc_hash(const char *text) {
    uint64_t hash = 0xcbf29ce484222325;
    for (; *text; text++)
        hash = (hash ^ (uint8_t)*text) * 0x100000001b3;
    return hash;
}

static uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 32) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 29) * 0x9e3779b97f4a7c15;
    return x ^ x >> 32;
}

uint64_t fsdpc_mix(uint64_t a, uint64_t b) { return scramble(scramble(a + 1) + b); }

static int line_length(const char *line) { return (int)strcspn(line, "\n"); }

static const char *value_of(const char *line) {
    line += strcspn(line, "\t\n");
    return *line == '\t' ? line + 1 : line;
}

fsdpc_status fsdpc_explain_difference(const char *a, int rank_a, const char *b, int rank_b,
                                      fsdpc_error *error) {
    size_t line = 0;
    for (size_t i = 0; a[i] && a[i] == b[i]; i++)
        if (a[i] == '\n')
            line = i + 1;
    a += line;
    b += line;
    return fsdpc_fail(error, FSDPC_MISMATCH,
                      "%.*s is %.*s on rank %d but %.*s on rank %d; build the same model, with the "
                      "same MixedPrecisionPolicy and settings, on every rank",
                      (int)strcspn(a, "\t\n"), a, line_length(value_of(a)), value_of(a), rank_a,
                      line_length(value_of(b)), value_of(b), rank_b);
}
