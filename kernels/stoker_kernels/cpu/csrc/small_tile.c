// Attention for the few queries of a decode step. Lanes run along head_dim, and each row of the cache is widened in
// registers, once for a whole group of queries. Bound by memory.
#include "tile.h"

#define GROUP_QUERIES (REGISTERS == 32 ? 4 : 3)

struct running_softmax {
    float peak;
    vec total;
};

// Turns a span's scores into weights in place, and returns the factor by which earlier weights shrink.
INLINE float weigh_scores(struct running_softmax *softmax, float *scores) {
    vec peaks = splat(softmax->peak);
    UNROLL for (int j = 0; j < SPAN_KEYS; j += LANES) peaks = maximum(peaks, load(scores + j));
    float peak = peaks[0], decay = 1;
    UNROLL for (int lane = 1; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    if (peak != softmax->peak) {
        decay = exp_nonpositive(splat(softmax->peak - peak))[0];
        softmax->peak = peak;
        softmax->total *= decay;
    }
    UNROLL for (int j = 0; j < SPAN_KEYS; j += LANES) {
        vec weights = exp_nonpositive(load(scores + j) - peak);
        softmax->total += weights;
        store(scores + j, weights);
    }
    return decay;
}

// Some of a tile's queries, at one span. The first group also fetches the next span.
struct group {
    const struct span *span;
    const float *const *queries;
    float *const *outs;
    int64_t key_dim, value_dim, key_fetch_bytes, fetches_values;
    float scale, decays[GROUP_QUERIES], scores[GROUP_QUERIES][SPAN_KEYS];
};

// Here and below, `dtype` and `count` are constants at every call, and the widths are whole vectors.
INLINE void score_group(int dtype, int count, struct group *group) {
    const int64_t key_dim = group->key_dim;
    for (int j = 0; j < SPAN_KEYS; j += 4) {
        UNROLL for (int i = 0; i < 4; i++) prefetch_row(group->span->next_keys[j + i], group->key_fetch_bytes);
        vec sums[GROUP_QUERIES][4] = {0};
        for (int64_t d = 0; d < key_dim; d += LANES) {
            vec queries[GROUP_QUERIES];
            UNROLL for (int q = 0; q < count; q++) queries[q] = in_register(load(group->queries[q] + d));
            UNROLL for (int i = 0; i < 4; i++) {
                const vec key = load_as(dtype, group->span->keys[j + i], d);
                UNROLL for (int q = 0; q < count; q++) sums[q][i] += queries[q] * key;
            }
        }
        UNROLL for (int q = 0; q < count; q++) {
            const quad dots = sum_each(sums[q][0], sums[q][1], sums[q][2], sums[q][3]) * group->scale;
            memcpy(group->scores[q] + j, &dots, sizeof dots);
        }
    }
}

// out = out * decay + weights . values, for `vectors` vectors from dimension `d`.
INLINE void mix_vectors(int dtype, int count, int vectors, const struct group *group, int64_t d) {
    const int64_t bytes = element_bytes(dtype), fetches = group->fetches_values;
    vec sums[GROUP_QUERIES][4];
    UNROLL for (int q = 0; q < count; q++)
        UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = load(group->outs[q] + d + v * LANES) * group->decays[q];
    for (int64_t j = 0, keys = group->span->count; j < keys; j++) {
        if (fetches) prefetch_row(group->span->next_values[j] + d * bytes, vectors * LANES * bytes);
        UNROLL for (int v = 0; v < vectors; v++) {
            const vec value = load_as(dtype, group->span->values[j], d + v * LANES);
            UNROLL for (int q = 0; q < count; q++) sums[q][v] += group->scores[q][j] * value;
        }
    }
    UNROLL for (int q = 0; q < count; q++)
        UNROLL for (int v = 0; v < vectors; v++) store(group->outs[q] + d + v * LANES, sums[q][v]);
}

INLINE void mix_group(int dtype, int count, const struct group *group) {
    int64_t d = 0;
    for (; d + 4 * LANES <= group->value_dim; d += 4 * LANES) mix_vectors(dtype, count, 4, group, d);
    for (; d < group->value_dim; d += LANES) mix_vectors(dtype, count, 1, group, d);
}

struct group_functions {
    void (*score)(struct group *), (*mix)(const struct group *);
};

#define DEFINE_GROUP(dtype, count) \
    static void score_##dtype##_##count(struct group *group) { score_group(dtype, count, group); } \
    static void mix_##dtype##_##count(const struct group *group) { mix_group(dtype, count, group); }
#define NAME_GROUP(dtype, count) {score_##dtype##_##count, mix_##dtype##_##count},
#if GROUP_QUERIES == 4
#define EACH_COUNT(DO, dtype) DO(dtype, 1) DO(dtype, 2) DO(dtype, 3) DO(dtype, 4)
#else
#define EACH_COUNT(DO, dtype) DO(dtype, 1) DO(dtype, 2) DO(dtype, 3)
#endif
EACH_COUNT(DEFINE_GROUP, FLOAT32)
EACH_COUNT(DEFINE_GROUP, FLOAT16)
// Other caches are widened first: each further kind would lengthen the first start's build.
static const struct group_functions FOR_FLOAT32[] = {EACH_COUNT(NAME_GROUP, FLOAT32)};
static const struct group_functions FOR_FLOAT16[] = {EACH_COUNT(NAME_GROUP, FLOAT16)};

static int suits_small_tile(const struct attention_cache *cache, int64_t queries) {
    return queries <= LANES && cache->keys.width % LANES == 0 && cache->values.width % LANES == 0;
}

static void attend_small_tile(const struct attention_args *args, struct tile *tile, struct span *span) {
    const struct attention_cache *cache = &args->cache;
    const int64_t group_size = ceil_div(tile->count, ceil_div(tile->count, GROUP_QUERIES));
    const int halves = cache->dtype == FLOAT16, in_place = halves || cache->dtype == FLOAT32;
    const int64_t bytes = element_bytes(cache->dtype);
    struct group group = {span, .key_dim = cache->keys.width, .value_dim = cache->values.width, .scale = args->scale};
    struct running_softmax softmax[LANES];
    for (int64_t q = 0; q < tile->count; q++) {
        softmax[q] = (struct running_softmax){LOWEST_PEAK, splat(0)};
        memset(tile->outs[q], 0, group.value_dim * sizeof(float));
    }
    for (int64_t start = tile->first_key; advance(cache, tile, start, span); start += SPAN_KEYS) {
        if (!in_place) widen_span(cache, span);
        for (int64_t j = 0; !in_place && j < SPAN_KEYS; j++) prefetch_row(span->next_values[j], group.value_dim * bytes);
        for (int64_t first = 0; first < tile->count; first += group_size) {
            const int64_t count = min(group_size, tile->count - first);
            const struct group_functions functions = (halves ? FOR_FLOAT16 : FOR_FLOAT32)[count - 1];
            group.queries = tile->queries + first, group.outs = tile->outs + first;
            group.key_fetch_bytes = first ? 0 : group.key_dim * bytes;
            group.fetches_values = !first && in_place;
            functions.score(&group);
            for (int64_t q = 0; q < count; q++) {
                for (int64_t j = max(0, tile->visible[first + q] - start); j < SPAN_KEYS; j++) group.scores[q][j] = -INFINITY;
                group.decays[q] = weigh_scores(&softmax[first + q], group.scores[q]);
            }
            functions.mix(&group);
        }
    }
    for (int64_t q = 0; q < tile->count; q++) {
        const float inverse_total = finish(tile, q, softmax[q].peak, sum_lanes(softmax[q].total));
        for (int64_t d = 0; d < group.value_dim; d += LANES) store(tile->outs[q] + d, load(tile->outs[q] + d) * inverse_total);
    }
}
