// One token from each row of logits. `Kernels.sample` defines the draw.
#include "pool.h"
#include "simd.h"

struct sample_args {
    struct pool *pool;
    const float *logits, *temperatures, *top_ps;
    const int32_t *top_ks;
    const uint32_t *keys;
    int64_t *out;
    int64_t rows, width, stride;
};

struct sample_job {
    const struct sample_args *args;
    float *weights;  // [rows][padded_width]
    int64_t padded_width;
};

// Past the end stands NaN, which passes no comparison.
INLINE vec load_logits(const float *logits, int64_t i, int64_t width) {
    if (i + LANES <= width) return load(logits + i);
    vec last = splat(NAN);
    memcpy(&last, logits + i, (width - i) * sizeof(float));
    return last;
}

INLINE int any(int_vec mask) { return sum_lanes((vec)(mask & (int_vec)splat(1))) != 0; }

static int64_t find_top(const float *logits, int64_t width) {
    vec peaks = splat(-INFINITY);
    for (int64_t i = 0; i < width; i += LANES) peaks = maximum(load_logits(logits, i, width), peaks);
    float peak = -INFINITY;
    for (int lane = 0; lane < LANES; lane++) peak = fmaxf(peak, peaks[lane]);
    for (int64_t i = 0; i < width; i++)
        if (logits[i] == peak) return i;
    return 0;
}

// Of the tokens at or above `floor`. With no weights, each counts as 1.
static float weigh_from(const float *logits, const float *weights, int64_t width, float floor) {
    vec sums[2] = {0};
    for (int64_t i = 0; i < width; i += 2 * LANES)
        UNROLL for (int v = 0; v < 2; v++) {
            const int64_t at = i + v * LANES;
            if (at < width) sums[v] += blend(load_logits(logits, at, width) >= floor, weights ? load(weights + at) : splat(1), splat(0));
        }
    return sum_lanes(sums[0] + sums[1]);
}

// The highest floor that keeps the `needed` weight, found a bit at a time in the order of floats.
static float find_floor(const float *logits, const float *weights, int64_t width, float needed) {
    uint32_t rank = 0;
    float floor = -INFINITY;
    for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
        const float trial = float_from_bits((rank | bit) >> 31 ? (rank | bit) ^ 1u << 31 : ~(rank | bit));
        if (weigh_from(logits, weights, width, trial) >= needed) rank |= bit, floor = trial;
    }
    return floor;
}

INLINE bits_vec scramble(bits_vec bits) {
    bits = (bits ^ bits >> 16) * 0x21F0AAAD;
    bits = (bits ^ bits >> 15) * 0x735A2D97;
    return bits ^ bits >> 15;
}

static int64_t draw(const float *logits, int64_t width, float peak, float floor, float temperature, const uint32_t key[2]) {
    bits_vec ids;
    for (int lane = 0; lane < LANES; lane++) ids[lane] = lane;
    int64_t chosen = 0;
    float best = -INFINITY;
    for (int64_t i = 0; i < width; i += LANES, ids += LANES) {
        const vec own = load_logits(logits, i, width), scores = (own - peak) / temperature;
        const int_vec bits = (int_vec)(scramble(scramble(ids ^ key[0]) + key[1]) & 0x7FFFFF);
        const vec uniform = (__builtin_convertvector(bits, vec) + 0.5f) * 0x1p-23f;
        // The noise is below -log(1 - u), which the exponent of 1 - u bounds. So few tokens need the logarithms.
        const vec most_noise = __builtin_convertvector(127 - ((int_vec)(1 - uniform) >> 23), vec) * 0.6932f;
        const int_vec hopeful = (own >= floor) & (scores + most_noise > best);
        if (!any(hopeful)) continue;
        for (int lane = 0; lane < LANES; lane++) {
            const float merit = hopeful[lane] ? scores[lane] - logf(-logf(uniform[lane])) : -INFINITY;
            if (merit > best) best = merit, chosen = i + lane;
        }
    }
    return chosen;
}

static void sample_range(const void *argument, int64_t begin, int64_t end) {
    const struct sample_job *job = argument;
    const struct sample_args *args = job->args;
    const int64_t width = args->width;
    for (int64_t row = begin; row < end; row++) {
        const float *logits = args->logits + row * args->stride, temperature = args->temperatures[row];
        const float peak = logits[args->out[row] = find_top(logits, width)];
        if (temperature == 0) continue;
        const int32_t top_k = args->top_ks[row];
        float floor = 0 < top_k && top_k < width ? find_floor(logits, NULL, width, top_k) : -INFINITY;
        if (args->top_ps[row] < 1) {
            float *weights = job->weights + row * job->padded_width;
            for (int64_t i = 0; i < width; i += LANES) {
                const vec own = load_logits(logits, i, width);
                store(weights + i, blend(own >= floor, exp_nonpositive((own - peak) / temperature), splat(0)));
            }
            const float needed = args->top_ps[row] * weigh_from(logits, weights, width, floor);
            floor = fmaxf(floor, find_floor(logits, weights, width, fmaxf(needed, 1)));  // the top token weighs 1
        }
        args->out[row] = draw(logits, width, peak, floor, temperature, args->keys + 2 * row);
    }
}

int stoker_sample(const struct sample_args *args) {
    const int64_t padded_width = ceil_div(args->width, LANES) * LANES;
    struct sample_job job = {args, pool_scratch(args->pool, args->rows * padded_width * sizeof(float)), padded_width};
    if (!job.weights) return OUT_OF_MEMORY;
    pool_run(args->pool, sample_range, &job, args->rows, 1, 1);
    return OK;
}
