// Products with few tokens: lanes run along the depth, and weights are widened in registers. Bound by memory.
#include "matrix.h"

#define DOT_FEATURES 4
#define DOT_TOKENS (REGISTERS == 32 ? 6 : 3)

#define FETCH_AHEAD_BYTES 256

// What no vector covers.
static __attribute__((noinline)) float dot_rest(const struct linear_args *args, int64_t token, int64_t feature) {
    float total = bias_of(args, feature);
    for (int64_t k = args->weight.depth / LANES * LANES; k < args->weight.depth; k++)
        total += args->x[token * args->x_stride + k] * read_as(args->weight.dtype, weight_row(args, feature), k);
    return total;
}

// The tile's features are `spacing` apart. `dtype` and `tokens` are constants at every call.
INLINE void dot_tile(const struct linear_args *args, int dtype, int tokens, int64_t token, int64_t feature, int64_t spacing) {
    const int64_t depth = args->weight.depth, features = args->weight.features, x_stride = args->x_stride;
    const float *x = args->x + token * x_stride;
    const char *rows[DOT_FEATURES];
    UNROLL for (int f = 0; f < DOT_FEATURES; f++) rows[f] = weight_row(args, feature + f * spacing);

    vec sums[DOT_TOKENS][DOT_FEATURES];
    UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int f = 0; f < DOT_FEATURES; f++) sums[t][f] = splat(0);
    int64_t k = 0;
    for (; k + LANES <= depth; k += LANES) {
        if (k * element_bytes(dtype) % CACHE_LINE_BYTES == 0)
            UNROLL for (int f = 0; f < DOT_FEATURES; f++) __builtin_prefetch(rows[f] + k * element_bytes(dtype) + FETCH_AHEAD_BYTES);
        vec inputs[DOT_TOKENS];
        UNROLL for (int t = 0; t < tokens; t++) inputs[t] = in_register(load(x + t * x_stride + k));
        UNROLL for (int f = 0; f < DOT_FEATURES; f++) {
            vec weights = load_as(dtype, rows[f], k);
            UNROLL for (int t = 0; t < tokens; t++) sums[t][f] += inputs[t] * weights;
        }
    }

    quad totals[DOT_TOKENS];
    UNROLL for (int t = 0; t < tokens; t++) totals[t] = sum_each(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
    const int has_rest = k < depth || args->bias;
    for (int f = 0; f < DOT_FEATURES && feature < features; f++, feature += spacing)
        for (int t = 0; t < tokens; t++)
            args->out[(token + t) * features + feature] = totals[t][f] + (has_rest ? dot_rest(args, token + t, feature) : 0);
}

// A tile takes one row from each quarter of the range, so memory is read in four long runs.
INLINE void dot_tiles(const struct linear_args *args, int dtype, int64_t begin, int64_t end) {
    const int64_t spacing = end - begin;
    for (int64_t feature = begin * DOT_FEATURES; feature < begin * DOT_FEATURES + spacing; feature++) {
        for (int64_t token = 0; token < args->tokens; token += DOT_TOKENS) {
            switch (min(DOT_TOKENS, args->tokens - token)) {
                case 1: dot_tile(args, dtype, 1, token, feature, spacing); break;
                case 2: dot_tile(args, dtype, 2, token, feature, spacing); break;
                case 3: dot_tile(args, dtype, 3, token, feature, spacing); break;
#if DOT_TOKENS == 6
                case 4: dot_tile(args, dtype, 4, token, feature, spacing); break;
                case 5: dot_tile(args, dtype, 5, token, feature, spacing); break;
                case 6: dot_tile(args, dtype, 6, token, feature, spacing); break;
#endif
            }
        }
    }
}

#define PACKED_DEPTH 1024

// Packed weights are unpacked into the first-level cache, and multiplied from there.
static void packed_dot_tiles(const struct linear_args *args, int64_t begin, int64_t end) {
    const int64_t features = args->weight.features;
    float rows[DOT_FEATURES][PACKED_DEPTH] __attribute__((aligned(CACHE_LINE_BYTES)));
    const float *const starts[DOT_FEATURES] = {rows[0], rows[1], rows[2], rows[3]};
    for (int64_t feature = begin * DOT_FEATURES; feature < end * DOT_FEATURES; feature += DOT_FEATURES) {
        for (int64_t k = 0; k < args->weight.depth; k += PACKED_DEPTH) {
            const int64_t depth = min(PACKED_DEPTH, args->weight.depth - k);
            for (int f = 0; f < DOT_FEATURES; f++) widen_weights(args, feature + f, k, depth, rows[f]);
            for (int64_t token = 0; token < args->tokens; token++) {
                const quad totals = dot_four(args->x + token * args->x_stride + k, starts, depth);
                float *out = args->out + token * features;
                for (int64_t f = feature; f < min(feature + DOT_FEATURES, features); f++)
                    out[f] = (k ? out[f] : bias_of(args, f)) + totals[f - feature];
            }
        }
    }
}

static void dot_range(const void *job, int64_t begin, int64_t end) {
    const struct linear_args *args = job;
    if (args->weight.scales) packed_dot_tiles(args, begin, end);
    else if (args->weight.dtype == BFLOAT16) dot_tiles(args, BFLOAT16, begin, end);
    else if (args->weight.dtype == FLOAT16) dot_tiles(args, FLOAT16, begin, end);
    else dot_tiles(args, FLOAT32, begin, end);
}

static void multiply_by_dots(const struct linear_args *args) {
    const int64_t min_tiles = MIN_CHUNK_WEIGHTS / DOT_FEATURES / max(1, args->weight.depth);
    pool_run(args->pool, dot_range, args, ceil_div(args->weight.features, DOT_FEATURES), min_tiles, INT64_MAX);
}
