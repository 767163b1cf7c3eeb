// Weights as they are stored, and the arguments of a product with them.
#pragma once
#include "pool.h"
#include "simd.h"

struct matrix {
    const char *data, *scales;  // only packed weights have scales
    int64_t features, depth, dtype, row_bytes, scale_dtype, scale_stride, scale_rows, scale_columns;
};

struct linear_args {
    struct pool *pool;
    struct matrix weight;
    const float *x;
    const char *bias;
    float *out;
    int64_t tokens, x_stride, bias_dtype;
    int64_t may_round;  // x to bfloats, where that is faster
};

#define MIN_CHUNK_WEIGHTS 8192

INLINE const char *weight_row(const struct linear_args *args, int64_t feature) {
    // A tile that overhangs the last feature repeats it, and drops the results.
    return args->weight.data + min(feature, args->weight.features - 1) * args->weight.row_bytes;
}

// `first` is a multiple of 8.
static void widen_weights(const struct linear_args *args, int64_t feature, int64_t first, int64_t count, float *to) {
    const struct matrix *weight = &args->weight;
    const uint8_t *row = (const uint8_t *)weight_row(args, feature);
    if (!weight->scales) {
        widen(weight->dtype, row + first * element_bytes(weight->dtype), to, count);
        return;
    }
    const int64_t scale_row = min(feature, weight->features - 1) / weight->scale_rows * weight->scale_stride;
    const int shift = __builtin_ctzll(weight->scale_columns), nibbles = weight->dtype == INT4;
    for (int64_t k = first; k < first + count;) {
        const float scale = read_as(weight->scale_dtype, weight->scales, scale_row + (k >> shift));
        const int64_t end = min(first + count, ((k >> shift) + 1) << shift);
        for (; k + LANES <= end; k += LANES)
            store(to + k - first, (nibbles ? load_nibbles(row + k / 2) : load_float8s(row + k)) * scale);
        for (; k < end; k++) to[k - first] = (nibbles ? (row[k / 2] >> k % 2 * 4 & 15) - 8 : read_as(FLOAT8, row, k)) * scale;
    }
}

INLINE float bias_of(const struct linear_args *args, int64_t feature) {
    return args->bias ? read_as(args->bias_dtype, args->bias, feature) : 0;
}
