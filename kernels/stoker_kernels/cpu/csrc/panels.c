// Products with many tokens. A panel of weights is widened and transposed, so that lanes run along features, and each
// input is broadcast. Bound by arithmetic.
//
// Depths here count 32-bit words. A word is a float or, if the job is `paired`, two bfloats.
#include "matrix.h"

#define PANEL_FEATURES (2 * LANES)
#define PANEL_DEPTH (LANES == 16 ? 128 : 192)  // it stays in the first-level cache while strips of x stream past it
#define STRIP_TOKENS (REGISTERS == 32 ? 12 : 6)
#define BAND_STRIPS (264 / STRIP_TOKENS)  // the tokens that share one transposition; a prefill step is one band
// Prefetches for every four words of depth. They touch each line of the next panel, however few the strips.
#define FETCHES(paired) (LANES / 4 << (paired))

struct panel_job {
    const struct linear_args *args;
    quad *packed;  // x in the order of its use: [depth / PANEL_DEPTH][strip][PANEL_DEPTH / 4][STRIP_TOKENS]
    int64_t panels, strips, paired, depth;
};

INLINE quad *strip_at(const struct panel_job *job, int64_t strip, int64_t first) {
    const int64_t quads = ceil_div(min(PANEL_DEPTH, job->depth - first), 4);
    return job->packed + (first / 4 * job->strips + strip * quads) * STRIP_TOKENS;
}

static void pack_range(const void *argument, int64_t begin, int64_t end) {
    const struct panel_job *job = argument;
    const struct linear_args *args = job->args;
    for (int64_t token = begin * STRIP_TOKENS; token < end * STRIP_TOKENS; token++) {
        const float *row = args->x + min(token, args->tokens - 1) * args->x_stride;  // the last strip repeats its last
        for (int64_t first = 0; first < job->depth; first += PANEL_DEPTH) {
            const int64_t last = min(first + PANEL_DEPTH, job->depth);
            quad *to = strip_at(job, token / STRIP_TOKENS, first) + token % STRIP_TOKENS;
            int64_t k = first;
            for (; HAS_PAIRS && job->paired && k < last; k += 4, to += STRIP_TOKENS) *to = round_to_pairs(row + 2 * k);
            for (; k + 4 <= last; k += 4, to += STRIP_TOKENS) memcpy(to, row + k, sizeof(quad));
            for (int i = 0; k < last && i < 4; i++) (*to)[i] = k + i < last ? row[k + i] : 0;
        }
    }
}

// Fills one vector of each of `depth` rows of a panel, and pads them with zeros to a multiple of 4.
static void transpose_weights(const struct panel_job *job, int64_t feature, int64_t first, int64_t depth, vec *to) {
    const struct linear_args *args = job->args;
    const struct matrix *weight = &args->weight;
    vec columns[4];
    if (HAS_PAIRS && job->paired) {
        const char *from = weight_row(args, feature) + 4 * first;
        for (int64_t k = 0, row_bytes = weight->row_bytes; k < depth; k += 4) {
            load_columns(from + 4 * k, row_bytes, columns);
            UNROLL for (int i = 0; i < 4; i++) to[2 * (k + i)] = columns[i];
        }
        return;
    }
    if (weight->dtype == BFLOAT16 && depth % 8 == 0 && feature + LANES <= weight->features) {
        const char *from = weight_row(args, feature) + 2 * first;
        const int64_t row_bytes = weight->row_bytes;
        for (int64_t k = 0; k < depth; k += 8) {  // a pair of weights moves as one float
            load_columns(from + 2 * k, row_bytes, columns);
            UNROLL for (int i = 0; i < 4; i++) {
                to[2 * (k + 2 * i)] = (vec)((bits_vec)columns[i] << 16);
                to[2 * (k + 2 * i + 1)] = (vec)((bits_vec)columns[i] & 0xffff0000);
            }
        }
        return;
    }
    float rows[LANES][PANEL_DEPTH] __attribute__((aligned(CACHE_LINE_BYTES)));
    for (int f = 0; f < LANES; f++) {
        widen_weights(args, feature + f, first, depth, rows[f]);
        for (int64_t k = depth; k % 4; k++) rows[f][k] = 0;
    }
    for (int64_t k = 0; k < depth; k += 4) {
        load_columns((const char *)&rows[0][k], sizeof rows[0], columns);
        UNROLL for (int i = 0; i < 4; i++) to[2 * (k + i)] = columns[i];
    }
}

// `paired` and `tokens` are constants at every call.
INLINE void multiply_strip(int paired, int tokens, const float *strip, const vec *panel, int64_t depth, vec totals[][2],
                           const char *ahead, int64_t ahead_step_bytes) {
    vec sums[STRIP_TOKENS][2];
    UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < 2; v++) sums[t][v] = totals[t][v];
    for (const vec *end = panel + 2 * depth; panel < end; panel += 8, strip += 4 * STRIP_TOKENS) {
        UNROLL for (int i = 0; i < FETCHES(paired); i++) __builtin_prefetch(ahead += ahead_step_bytes, 0, 2);
        ROLLED for (int k = 0; k < 4; k++) {  // unrolled, GCC reorders the loads and runs out of registers
            const vec weights[2] = {in_register(panel[2 * k]), in_register(panel[2 * k + 1])};
            UNROLL for (int t = 0; t < tokens; t++) {
                const vec input = splat_word(strip + 4 * t + k);
                UNROLL for (int v = 0; v < 2; v++)
                    sums[t][v] = paired ? add_pair_products(sums[t][v], weights[v], input) : sums[t][v] + weights[v] * input;
            }
        }
    }
    UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < 2; v++) totals[t][v] = sums[t][v];
}

INLINE void multiply_panel(int paired, const struct panel_job *job, int64_t first_strip, int64_t feature) {
    const struct linear_args *args = job->args;
    const struct matrix *weight = &args->weight;
    const int64_t strips = min(BAND_STRIPS, job->strips - first_strip), first_token = first_strip * STRIP_TOKENS;
    const int64_t tokens = min(strips * STRIP_TOKENS, args->tokens - first_token);
    const int64_t features = min(PANEL_FEATURES, weight->features - feature);
    vec panel[2 * PANEL_DEPTH], totals[BAND_STRIPS * STRIP_TOKENS][2], bias[2] = {0};
    for (int f = 0; args->bias && f < features; f++) bias[f / LANES][f % LANES] = bias_of(args, feature + f);
    for (int64_t t = 0; t < strips * STRIP_TOKENS; t++) totals[t][0] = bias[0], totals[t][1] = bias[1];

    // The next panel arrives from memory at an even pace, while this one is multiplied.
    const char *ahead = weight_row(args, feature + PANEL_FEATURES);
    const int64_t step_bytes = ceil_div(PANEL_FEATURES * weight->row_bytes, FETCHES(paired) * strips * max(1, job->depth / 4));
    for (int64_t first = 0; first < job->depth; first += PANEL_DEPTH) {
        const int64_t depth = min(PANEL_DEPTH, job->depth - first);
        for (int v = 0; v < 2; v++) transpose_weights(job, feature + v * LANES, first, depth, panel + v);
        for (int64_t s = 0; s < strips; s++, ahead += depth / 4 * FETCHES(paired) * step_bytes) {
            const float *strip = (const float *)strip_at(job, first_strip + s, first);
            const int64_t thirds = ceil_div(3 * (tokens - s * STRIP_TOKENS), STRIP_TOKENS);
            vec(*own)[2] = totals + s * STRIP_TOKENS;
            if (thirds > 2) multiply_strip(paired, STRIP_TOKENS, strip, panel, depth, own, ahead, step_bytes);
            else if (thirds > 1) multiply_strip(paired, STRIP_TOKENS * 2 / 3, strip, panel, depth, own, ahead, step_bytes);
            else multiply_strip(paired, STRIP_TOKENS / 3, strip, panel, depth, own, ahead, step_bytes);
        }
    }

    for (int64_t t = 0; t < tokens; t++) {
        float *out = args->out + (first_token + t) * weight->features + feature;
        if (features == PANEL_FEATURES) store(out, totals[t][0]), store(out + LANES, totals[t][1]);
        else memcpy(out, totals[t], features * sizeof(float));
    }
}

static void panel_range(const void *argument, int64_t begin, int64_t end) {
    const struct panel_job *job = argument;
    for (int64_t i = begin; i < end; i++) {
        const int64_t strip = i / job->panels * BAND_STRIPS, feature = i % job->panels * PANEL_FEATURES;
        if (HAS_PAIRS && job->paired) multiply_panel(1, job, strip, feature);
        else multiply_panel(0, job, strip, feature);
    }
}

static int can_pair(const struct linear_args *args) {
    const struct matrix *weight = &args->weight;
    return HAS_PAIRS && args->may_round && weight->dtype == BFLOAT16 && weight->depth % 8 == 0 &&
           weight->features % PANEL_FEATURES == 0;
}

static int multiply_by_panels(const struct linear_args *args) {
    const int64_t paired = can_pair(args), words = args->weight.depth >> paired;
    const int64_t depth = max(1, words), strips = ceil_div(args->tokens, STRIP_TOKENS);
    struct panel_job job = {args, pool_scratch(args->pool, strips * STRIP_TOKENS * ceil_div(depth, 4) * sizeof(quad)),
                            ceil_div(args->weight.features, PANEL_FEATURES), strips, paired, words};
    if (!job.packed) return OUT_OF_MEMORY;
    pool_run(args->pool, pack_range, &job, strips, 2 * MIN_CHUNK_WEIGHTS / STRIP_TOKENS / depth, INT64_MAX);
    pool_run(args->pool, panel_range, &job, job.panels * ceil_div(strips, BAND_STRIPS),
             MIN_CHUNK_WEIGHTS / PANEL_FEATURES / depth, INT64_MAX);
    return OK;
}
