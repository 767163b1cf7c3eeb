// Attention for the queries of a prompt. Lanes run along queries, which needs no sums across lanes.
#include "tile.h"

#define BROADCAST_ROWS (REGISTERS == 32 ? 8 : 4)

// Every vec[2] holds one number for each query.
INLINE void score_keys(const vec queries[][2], const void *const *keys, int64_t head_dim, vec scores[][2]) {
    vec sums[BROADCAST_ROWS][2] = {0};
    for (int64_t d = 0; d < head_dim; d++) {
        const vec query[2] = {in_register(queries[d][0]), in_register(queries[d][1])};
        UNROLL for (int j = 0; j < BROADCAST_ROWS; j++)
            UNROLL for (int v = 0; v < 2; v++) sums[j][v] += query[v] * ((const float *)keys[j])[d];
    }
    UNROLL for (int j = 0; j < BROADCAST_ROWS; j++) UNROLL for (int v = 0; v < 2; v++) scores[j][v] = sums[j][v];
}

INLINE void mix_dimensions(int dims, vec outs[][2], const vec decay[2], const vec weights[][2], const struct span *span,
                           int64_t d) {
    vec sums[BROADCAST_ROWS][2];
    UNROLL for (int i = 0; i < dims; i++) UNROLL for (int v = 0; v < 2; v++) sums[i][v] = outs[d + i][v] * decay[v];
    for (int64_t j = 0; j < span->count; j++) {
        const float *value = (const float *)span->values[j] + d;
        const vec weight[2] = {in_register(weights[j][0]), in_register(weights[j][1])};
        UNROLL for (int i = 0; i < dims; i++) UNROLL for (int v = 0; v < 2; v++) sums[i][v] += weight[v] * value[i];
    }
    UNROLL for (int i = 0; i < dims; i++) UNROLL for (int v = 0; v < 2; v++) outs[d + i][v] = sums[i][v];
}

static void attend_large_tile(const struct attention_args *args, struct tile *tile, struct span *span) {
    const int64_t key_dim = args->cache.keys.width, value_dim = args->cache.values.width;
    const int64_t bytes = element_bytes(args->cache.dtype);
    vec queries[MAX_HEAD_DIM][2], outs[MAX_HEAD_DIM][2], scores[SPAN_KEYS][2];
    vec peak[2] = {splat(LOWEST_PEAK), splat(LOWEST_PEAK)}, total[2] = {0}, decay[2];
    int_vec visible[2];
    memset(outs, 0, value_dim * sizeof outs[0]);
    for (int64_t lane = 0; lane < TILE_QUERIES; lane++) {
        const int64_t q = min(lane, tile->count - 1);
        visible[lane / LANES][lane % LANES] = tile->visible[q];
        for (int64_t d = 0; d < key_dim; d++) ((float *)queries[d])[lane] = tile->queries[q][d] * (float)args->scale;
    }
    for (int64_t start = tile->first_key; advance(&args->cache, tile, start, span); start += SPAN_KEYS) {
        widen_span(&args->cache, span);
        for (int64_t j = 0; j < span->count; j += BROADCAST_ROWS) {
            for (int64_t i = j; i < j + BROADCAST_ROWS; i++)
                prefetch_row(span->next_keys[i], key_dim * bytes), prefetch_row(span->next_values[i], value_dim * bytes);
            score_keys(queries, span->keys + j, key_dim, scores + j);
        }
        for (int v = 0; v < 2; v++) {
            for (int64_t j = max(0, tile->visible[0] - start); j < span->count; j++)
                scores[j][v] = blend(visible[v] > (int32_t)(start + j), scores[j][v], splat(-INFINITY));
            vec new_peak = peak[v];
            for (int64_t j = 0; j < span->count; j++) new_peak = maximum(new_peak, scores[j][v]);
            decay[v] = exp_nonpositive(peak[v] - new_peak);
            peak[v] = new_peak;
            total[v] *= decay[v];
            for (int64_t j = 0; j < span->count; j++) {
                scores[j][v] = exp_nonpositive(scores[j][v] - new_peak);
                total[v] += scores[j][v];
            }
        }
        int64_t d = 0;
        for (; d + BROADCAST_ROWS <= value_dim; d += BROADCAST_ROWS)
            mix_dimensions(BROADCAST_ROWS, outs, decay, scores, span, d);
        for (; d < value_dim; d++) mix_dimensions(1, outs, decay, scores, span, d);
    }
    for (int64_t q = 0; q < tile->count; q++) {
        const float inverse_total = finish(tile, q, peak[q / LANES][q % LANES], total[q / LANES][q % LANES]);
        for (int64_t d = 0; d < value_dim; d++) tile->outs[q][d] = ((const float *)outs[d])[q] * inverse_total;
    }
}
