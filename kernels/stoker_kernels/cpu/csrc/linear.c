// out[token, feature] = x[token, :] . weight[feature, :] + bias[feature], with the weight read as it is stored.
//
// Few tokens: dot products, with lanes along the depth and weights widened in registers. Bound by memory.
// Many tokens: x is transposed so that lanes run along tokens, and each weight is broadcast. Bound by arithmetic.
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

#define DOT_FEATURES 4
#define DOT_TOKENS (REGISTERS == 32 ? 6 : 3)

// The uncommon ends of a tile: a bias, depth that fills no vector, or fewer features than a tile holds.
static __attribute__((noinline)) void finish_dot_tile(const struct linear_args *args, const quad *totals, int tokens,
                                                      int64_t token, int64_t feature) {
    for (int64_t f = feature; f < min(feature + DOT_FEATURES, args->weight.features); f++) {
        for (int t = 0; t < tokens; t++) {
            float total = totals[t][f - feature] + bias_of(args, f);
            for (int64_t k = args->weight.depth / LANES * LANES; k < args->weight.depth; k++)
                total += args->x[(token + t) * args->x_stride + k] * read_as(args->weight.dtype, weight_row(args, f), k);
            args->out[(token + t) * args->weight.features + f] = total;
        }
    }
}

// `dtype` and `tokens` are constants at every call.
INLINE void dot_tile(const struct linear_args *args, int dtype, int tokens, int64_t token, int64_t feature) {
    const int64_t depth = args->weight.depth, x_stride = args->x_stride, step_bytes = DOT_FEATURES * element_bytes(dtype);
    const float *x = args->x + token * x_stride;
    const char *rows[DOT_FEATURES];
    UNROLL for (int f = 0; f < DOT_FEATURES; f++) rows[f] = weight_row(args, feature + f);
    // Rows are too short for the hardware's prefetcher to catch on, so a later tile is fetched front to back.
    const char *ahead = weight_row(args, feature + 2 * DOT_FEATURES);

    vec sums[DOT_TOKENS][DOT_FEATURES];
    UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int f = 0; f < DOT_FEATURES; f++) sums[t][f] = splat(0);
    int64_t k = 0;
    for (; k + LANES <= depth; k += LANES) {
        UNROLL for (int line = 0; line < LANES * step_bytes; line += CACHE_LINE_BYTES)
            __builtin_prefetch(ahead + k * step_bytes + line);
        vec inputs[DOT_TOKENS];
        UNROLL for (int t = 0; t < tokens; t++) inputs[t] = load(x + t * x_stride + k);
        UNROLL for (int f = 0; f < DOT_FEATURES; f++) {
            vec weights = load_as(dtype, rows[f], k);
            UNROLL for (int t = 0; t < tokens; t++) sums[t][f] += inputs[t] * weights;
        }
    }

    quad totals[DOT_TOKENS];
    UNROLL for (int t = 0; t < tokens; t++) totals[t] = sum_each(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
    float *out = args->out + token * args->weight.features + feature;
    if (k == depth && !args->bias && feature + DOT_FEATURES <= args->weight.features) {
        UNROLL for (int t = 0; t < tokens; t++) memcpy(out + t * args->weight.features, &totals[t], sizeof(quad));
    } else {
        finish_dot_tile(args, totals, tokens, token, feature);
    }
}

INLINE void dot_tiles(const struct linear_args *args, int dtype, int64_t begin, int64_t end) {
    for (int64_t feature = begin * DOT_FEATURES; feature < end * DOT_FEATURES; feature += DOT_FEATURES) {
        for (int64_t token = 0; token < args->tokens; token += DOT_TOKENS) {
            switch (min(DOT_TOKENS, args->tokens - token)) {
                case 1: dot_tile(args, dtype, 1, token, feature); break;
                case 2: dot_tile(args, dtype, 2, token, feature); break;
                case 3: dot_tile(args, dtype, 3, token, feature); break;
#if DOT_TOKENS == 6
                case 4: dot_tile(args, dtype, 4, token, feature); break;
                case 5: dot_tile(args, dtype, 5, token, feature); break;
                case 6: dot_tile(args, dtype, 6, token, feature); break;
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

#define PANEL_FEATURES (REGISTERS == 32 ? 12 : 6)
#define PANEL_DEPTH 192  // the widened panel stays in the first-level cache while strips of x stream past it
#define STRIP_TOKENS (2 * LANES)
#define BAND_TOKENS 128  // a band of transposed x stays in the second-level cache while panels pass
#define BAND_STRIPS (BAND_TOKENS / STRIP_TOKENS)

struct panel_job {
    const struct linear_args *args;
    float *strips;  // [strip][depth][STRIP_TOKENS]; a last strip of at most LANES tokens is [depth][LANES]
    int64_t panels;
};

INLINE int strip_vectors(const struct linear_args *args, int64_t strip) {
    return args->tokens - strip * STRIP_TOKENS > LANES ? 2 : 1;
}

static void transpose_range(const void *argument, int64_t begin, int64_t end) {
    const struct panel_job *job = argument;
    const struct linear_args *args = job->args;
    const int64_t depth = args->weight.depth;
    for (int64_t strip = begin; strip < end; strip++) {
        const int64_t width = strip_vectors(args, strip) * LANES;
        float *to = job->strips + strip * depth * STRIP_TOKENS;
        for (int64_t t = 0; t < width; t += 4) {
            const float *rows[4];  // lanes past the last token repeat it
            UNROLL for (int i = 0; i < 4; i++)
                rows[i] = args->x + min(strip * STRIP_TOKENS + t + i, args->tokens - 1) * args->x_stride;
            for (int64_t k = 0; k < depth; k++)
                *(quad *)(to + k * width + t) = (quad){rows[0][k], rows[1][k], rows[2][k], rows[3][k]};
        }
    }
}

// `vectors` is a constant at every call.
INLINE void multiply_strip(int vectors, const float *strip, const float panel[][PANEL_DEPTH], int64_t depth,
                           vec totals[][2], const char *ahead, int64_t ahead_step_bytes) {
    vec sums[PANEL_FEATURES][2];
    UNROLL for (int f = 0; f < PANEL_FEATURES; f++) UNROLL for (int v = 0; v < vectors; v++) sums[f][v] = totals[f][v];
    for (int64_t k = 0; k < depth; k++) {
        __builtin_prefetch(ahead + k * ahead_step_bytes, 0, 2);
        vec inputs[2];
        UNROLL for (int v = 0; v < vectors; v++) inputs[v] = load(strip + (k * vectors + v) * LANES);
        UNROLL for (int f = 0; f < PANEL_FEATURES; f++)
            UNROLL for (int v = 0; v < vectors; v++) sums[f][v] += inputs[v] * panel[f][k];
    }
    UNROLL for (int f = 0; f < PANEL_FEATURES; f++) UNROLL for (int v = 0; v < vectors; v++) totals[f][v] = sums[f][v];
}

static void multiply_panel(const struct panel_job *job, int64_t band, int64_t feature) {
    const struct linear_args *args = job->args;
    const int64_t tokens = min(BAND_TOKENS, args->tokens - band * BAND_TOKENS), strips = ceil_div(tokens, STRIP_TOKENS);
    const int64_t ahead_step_bytes = PANEL_FEATURES * args->weight.row_bytes / max(1, args->weight.depth);
    float panel[PANEL_FEATURES][PANEL_DEPTH] __attribute__((aligned(CACHE_LINE_BYTES)));
    vec totals[BAND_STRIPS][PANEL_FEATURES][2];
    for (int f = 0; f < PANEL_FEATURES; f++) {
        vec bias = splat(bias_of(args, min(feature + f, args->weight.features - 1)));
        for (int64_t s = 0; s < strips; s++) totals[s][f][0] = totals[s][f][1] = bias;
    }

    for (int64_t k = 0; k < args->weight.depth; k += PANEL_DEPTH) {
        const int64_t depth = min(PANEL_DEPTH, args->weight.depth - k);
        for (int f = 0; f < PANEL_FEATURES; f++) widen_weights(args, feature + f, k, depth, panel[f]);
        // The next panel arrives from memory while this one is multiplied.
        const char *ahead = weight_row(args, feature + PANEL_FEATURES) + k * ahead_step_bytes;
        for (int64_t s = 0; s < strips; s++) {
            const float *strip = job->strips + (band * BAND_STRIPS + s) * args->weight.depth * STRIP_TOKENS;
            if (strip_vectors(args, band * BAND_STRIPS + s) == 2)
                multiply_strip(2, strip + k * 2 * LANES, panel, depth, totals[s], ahead, ahead_step_bytes);
            else multiply_strip(1, strip + k * LANES, panel, depth, totals[s], ahead, ahead_step_bytes);
        }
    }

    const int64_t features = min(PANEL_FEATURES, args->weight.features - feature);
    for (int64_t t = 0; t < tokens; t++) {
        float *out = args->out + (band * BAND_TOKENS + t) * args->weight.features + feature;
        const float *column = (const float *)totals[t / STRIP_TOKENS] + t % STRIP_TOKENS;
        if (features == PANEL_FEATURES) UNROLL for (int f = 0; f < PANEL_FEATURES; f++) out[f] = column[f * STRIP_TOKENS];
        else for (int64_t f = 0; f < features; f++) out[f] = column[f * STRIP_TOKENS];
    }
}

static void panel_range(const void *argument, int64_t begin, int64_t end) {
    const struct panel_job *job = argument;
    for (int64_t i = begin; i < end; i++) multiply_panel(job, i / job->panels, i % job->panels * PANEL_FEATURES);
}

int stoker_linear(const struct linear_args *args) {
    const int64_t tokens = args->tokens, min_features = MIN_CHUNK_WEIGHTS / max(1, args->weight.depth);
    // Panels pay for a whole vector of tokens, used or not.
    if (tokens < 16 || (tokens < 48 && 8 * tokens < 7 * LANES * ceil_div(tokens, LANES))) {
        pool_run(args->pool, dot_range, args, ceil_div(args->weight.features, DOT_FEATURES), min_features / DOT_FEATURES,
                 INT64_MAX);
        return OK;
    }
    const int64_t strips = ceil_div(tokens, STRIP_TOKENS);
    struct panel_job job = {args, pool_scratch(args->pool, strips * STRIP_TOKENS * args->weight.depth * sizeof(float)),
                            ceil_div(args->weight.features, PANEL_FEATURES)};
    if (!job.strips) return OUT_OF_MEMORY;
    pool_run(args->pool, transpose_range, &job, strips, 1, INT64_MAX);
    pool_run(args->pool, panel_range, &job, job.panels * ceil_div(tokens, BAND_TOKENS), min_features / PANEL_FEATURES,
             INT64_MAX);
    return OK;
}
