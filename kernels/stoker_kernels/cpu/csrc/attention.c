// Causal attention over the paged cache, with a running softmax over spans of keys.
//
// A "query" is one head of one token. The queries that share a KV head are numbered token by token and cut into
// tiles, so that a tile reads its keys and values once. A small tile (decode) has lanes along head_dim; a large one
// (prefill) has lanes along queries, which needs no sums across lanes.
#include "pool.h"
#include "simd.h"

#define TILE_QUERIES (2 * LANES)
#define SPAN_KEYS 32
#define LOWEST_PEAK -1e30f  // finite, so that a query which sees no key gets no NaN
#define BROADCAST_ROWS (REGISTERS == 32 ? 8 : 4)

// Keys or values. Strides count elements.
struct rows {
    const char *data;
    int64_t width, block_stride, head_stride, slot_stride;
};

struct attention_cache {
    struct rows keys, values;  // MLA's values are the beginnings of its keys
    int64_t dtype, blocks, kv_heads, block_size;
};

struct attention_args {
    struct pool *pool;
    struct attention_cache cache;
    const float *query;
    const int32_t *query_starts, *context_lengths, *block_tables;
    const int32_t *visible;  // or NULL, if the rows are the last tokens of their contexts
    float *out, *log_totals;  // the second may be NULL
    int64_t tokens, heads, token_stride, head_stride, sequences, table_stride, table_width;
    double scale;
};

struct tile {
    const int32_t *block_table;
    int64_t kv_head, count;
    const float *queries[TILE_QUERIES];
    float *outs[TILE_QUERIES];
    float peaks[TILE_QUERIES], totals[TILE_QUERIES];  // of each one's softmax, once it is done
    int32_t visible[TILE_QUERIES];  // how many keys each query sees; never decreases
};

// Float32 rows: in the cache itself, or in `widened` if it is narrower. Rows past `count` repeat the last one,
// so unwritten slots are never read.
struct span {
    int64_t count;
    const float *keys[SPAN_KEYS], *values[SPAN_KEYS];
    float widened[2 * SPAN_KEYS * MAX_HEAD_DIM] __attribute__((aligned(CACHE_LINE_BYTES)));
    // The following span's rows, as stored. Blocks are scattered, so the hardware cannot guess them.
    const char *next_keys[SPAN_KEYS], *next_values[SPAN_KEYS];
};

INLINE int64_t row_offset(const struct rows *rows, int64_t block, int64_t head, int64_t slot) {
    return block * rows->block_stride + head * rows->head_stride + slot * rows->slot_stride;
}

static void locate_next(const struct attention_cache *cache, const struct tile *tile, int64_t start, struct span *span) {
    const int64_t bytes = element_bytes(cache->dtype), last = tile->visible[tile->count - 1] - 1;
    int64_t entry = min(start, last) / cache->block_size, offset = min(start, last) % cache->block_size;
    for (int64_t j = 0; j < SPAN_KEYS; j++) {
        const int64_t block = tile->block_table[entry];
        span->next_keys[j] = cache->keys.data + row_offset(&cache->keys, block, tile->kv_head, offset) * bytes;
        span->next_values[j] = cache->values.data + row_offset(&cache->values, block, tile->kv_head, offset) * bytes;
        if (start + j < last && ++offset == cache->block_size) offset = 0, entry++;
    }
}

// Moves to the span at `start`, which is 0 or follows the present one. Returns 0 at the end of the context.
static int advance(const struct attention_cache *cache, const struct tile *tile, int64_t start, struct span *span) {
    span->count = min(SPAN_KEYS, tile->visible[tile->count - 1] - start);
    if (span->count <= 0) return 0;
    if (start == 0) locate_next(cache, tile, 0, span);
    for (int64_t j = 0; j < SPAN_KEYS; j++) {
        if (cache->dtype == FLOAT32) {
            span->keys[j] = (const float *)span->next_keys[j];
            span->values[j] = (const float *)span->next_values[j];
        } else {
            float *key = span->widened + j * (cache->keys.width + cache->values.width), *value = key;
            widen(cache->dtype, span->next_keys[j], key, cache->keys.width);
            if (span->next_values[j] != span->next_keys[j])
                widen(cache->dtype, span->next_values[j], value += cache->keys.width, cache->values.width);
            span->keys[j] = key;
            span->values[j] = value;
        }
    }
    locate_next(cache, tile, start + SPAN_KEYS, span);
    return 1;
}

INLINE void prefetch_next(const struct attention_cache *cache, const struct span *span, int64_t begin, int64_t end) {
    const int64_t row_bytes = cache->keys.width * element_bytes(cache->dtype);
    for (int64_t j = begin; j < end; j++) {
        for (int64_t line = 0; line < row_bytes; line += CACHE_LINE_BYTES) {
            __builtin_prefetch(span->next_keys[j] + line, 0, 2);
            __builtin_prefetch(span->next_values[j] + line, 0, 2);
        }
    }
}

// out = out * decay + weights . values, for `vectors` vectors from dimension `d`.
INLINE void mix_values(int vectors, float *out, float decay, const float *weights, const struct span *span, int64_t d) {
    vec sums[4];
    UNROLL for (int v = 0; v < vectors; v++) sums[v] = load(out + d + v * LANES) * decay;
    for (int64_t j = 0; j < span->count; j++)
        UNROLL for (int v = 0; v < vectors; v++) sums[v] += weights[j] * load(span->values[j] + d + v * LANES);
    UNROLL for (int v = 0; v < vectors; v++) store(out + d + v * LANES, sums[v]);
}

struct running_softmax {
    float peak;
    vec total;
};

// Turns a span's scores into weights in place, and returns the factor by which earlier weights shrink.
INLINE float weigh_scores(struct running_softmax *softmax, float *scores) {
    vec peaks = splat(softmax->peak);
    UNROLL for (int j = 0; j < SPAN_KEYS; j += LANES) peaks = maximum(peaks, load(scores + j));
    float peak = peaks[0];
    UNROLL for (int lane = 1; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    const float decay = exp_nonpositive(splat(softmax->peak - peak))[0];
    softmax->peak = peak;
    softmax->total *= decay;
    UNROLL for (int j = 0; j < SPAN_KEYS; j += LANES) {
        vec weights = exp_nonpositive(load(scores + j) - peak);
        softmax->total += weights;
        store(scores + j, weights);
    }
    return decay;
}

// Gives the factor that normalises the query's output.
INLINE float finish(struct tile *tile, int64_t q, float peak, float total) {
    tile->peaks[q] = peak;
    tile->totals[q] = total;
    return tile->visible[q] ? 1 / total : 0;
}

static void attend_small_tile(const struct attention_args *args, struct tile *tile, struct span *span) {
    const int64_t key_dim = args->cache.keys.width, value_dim = args->cache.values.width;
    const int64_t prefetch_rows = ceil_div(4, tile->count);
    struct running_softmax softmax[LANES];
    for (int64_t q = 0; q < tile->count; q++) {
        softmax[q] = (struct running_softmax){LOWEST_PEAK, splat(0)};
        memset(tile->outs[q], 0, value_dim * sizeof(float));
    }
    for (int64_t start = 0; advance(&args->cache, tile, start, span); start += SPAN_KEYS) {
        for (int64_t q = 0, fetched = 0; q < tile->count; q++) {
            float scores[SPAN_KEYS], *out = tile->outs[q];
            for (int j = 0; j < SPAN_KEYS; j += 4, fetched += prefetch_rows) {
                prefetch_next(&args->cache, span, fetched, min(SPAN_KEYS, fetched + prefetch_rows));
                quad dots = dot_four(tile->queries[q], span->keys + j, key_dim) * (float)args->scale;
                memcpy(scores + j, &dots, sizeof dots);
            }
            for (int64_t j = max(0, tile->visible[q] - start); j < SPAN_KEYS; j++) scores[j] = -INFINITY;
            const float decay = weigh_scores(&softmax[q], scores);
            int64_t d = 0;
            for (; d + 4 * LANES <= value_dim; d += 4 * LANES) mix_values(4, out, decay, scores, span, d);
            for (; d + LANES <= value_dim; d += LANES) mix_values(1, out, decay, scores, span, d);
            for (; d < value_dim; d++) {
                out[d] *= decay;
                for (int64_t j = 0; j < span->count; j++) out[d] += scores[j] * span->values[j][d];
            }
        }
    }
    for (int64_t q = 0; q < tile->count; q++) {
        const float inverse_total = finish(tile, q, softmax[q].peak, sum_lanes(softmax[q].total));
        for (int64_t d = 0; d < value_dim; d++) tile->outs[q][d] *= inverse_total;
    }
}

// In a large tile, every vec[2] holds one number for each query.
INLINE void score_keys(const vec queries[][2], const float *const *keys, int64_t head_dim, vec scores[][2]) {
    vec sums[BROADCAST_ROWS][2] = {0};
    for (int64_t d = 0; d < head_dim; d++)
        UNROLL for (int j = 0; j < BROADCAST_ROWS; j++)
            UNROLL for (int v = 0; v < 2; v++) sums[j][v] += queries[d][v] * keys[j][d];
    UNROLL for (int j = 0; j < BROADCAST_ROWS; j++) UNROLL for (int v = 0; v < 2; v++) scores[j][v] = sums[j][v];
}

INLINE void mix_dimensions(int dims, vec outs[][2], const vec decay[2], const vec weights[][2], const struct span *span,
                           int64_t d) {
    vec sums[BROADCAST_ROWS][2];
    UNROLL for (int i = 0; i < dims; i++) UNROLL for (int v = 0; v < 2; v++) sums[i][v] = outs[d + i][v] * decay[v];
    for (int64_t j = 0; j < span->count; j++) {
        const float *value = span->values[j] + d;
        UNROLL for (int i = 0; i < dims; i++) UNROLL for (int v = 0; v < 2; v++) sums[i][v] += weights[j][v] * value[i];
    }
    UNROLL for (int i = 0; i < dims; i++) UNROLL for (int v = 0; v < 2; v++) outs[d + i][v] = sums[i][v];
}

static void attend_large_tile(const struct attention_args *args, struct tile *tile, struct span *span) {
    const int64_t key_dim = args->cache.keys.width, value_dim = args->cache.values.width;
    vec queries[MAX_HEAD_DIM][2], outs[MAX_HEAD_DIM][2], scores[SPAN_KEYS][2];
    vec peak[2] = {splat(LOWEST_PEAK), splat(LOWEST_PEAK)}, total[2] = {0}, decay[2];
    int_vec visible[2];
    memset(outs, 0, value_dim * sizeof outs[0]);
    for (int64_t lane = 0; lane < TILE_QUERIES; lane++) {
        const int64_t q = min(lane, tile->count - 1);
        visible[lane / LANES][lane % LANES] = tile->visible[q];
        for (int64_t d = 0; d < key_dim; d++) ((float *)queries[d])[lane] = tile->queries[q][d] * (float)args->scale;
    }
    for (int64_t start = 0; advance(&args->cache, tile, start, span); start += SPAN_KEYS) {
        for (int64_t j = 0; j < span->count; j += BROADCAST_ROWS) {
            prefetch_next(&args->cache, span, j, j + BROADCAST_ROWS);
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

struct tile_origin {
    int64_t sequence, kv_head, first_query;
};

struct attention_job {
    const struct attention_args *args;
    struct tile_origin *origins;
};

static void attention_range(const void *argument, int64_t begin, int64_t end) {
    const struct attention_job *job = argument;
    const struct attention_args *args = job->args;
    const int64_t group = args->heads / args->cache.kv_heads;
    struct span span;
    for (int64_t i = begin; i < end; i++) {
        const struct tile_origin origin = job->origins[i];
        const int64_t first_row = args->query_starts[origin.sequence], end_row = args->query_starts[origin.sequence + 1];
        struct tile tile = {.block_table = args->block_tables + origin.sequence * args->table_stride,
                            .kv_head = origin.kv_head,
                            .count = min(TILE_QUERIES, (end_row - first_row) * group - origin.first_query)};
        for (int64_t q = 0; q < tile.count; q++) {
            const int64_t row = first_row + (origin.first_query + q) / group;
            const int64_t head = origin.kv_head * group + (origin.first_query + q) % group;
            tile.queries[q] = args->query + row * args->token_stride + head * args->head_stride;
            tile.outs[q] = args->out + (row * args->heads + head) * args->cache.values.width;
            tile.visible[q] = args->visible ? args->visible[row] : args->context_lengths[origin.sequence] - (end_row - 1 - row);
        }
        if (tile.count <= LANES) attend_small_tile(args, &tile, &span);
        else attend_large_tile(args, &tile, &span);
        for (int64_t q = 0; args->log_totals && q < tile.count; q++)
            args->log_totals[(tile.outs[q] - args->out) / args->cache.values.width] = tile.peaks[q] + logf(tile.totals[q]);
    }
}

static int sequence_is_in_bounds(const struct attention_args *args, int64_t sequence) {
    const int64_t first_row = args->query_starts[sequence], end_row = args->query_starts[sequence + 1];
    if (first_row < 0 || end_row < first_row || end_row > args->tokens) return 0;
    if (first_row == end_row) return 1;
    const int64_t context = args->context_lengths[sequence], entries = ceil_div(context, args->cache.block_size);
    if ((!args->visible && context < end_row - first_row) || entries > args->table_width) return 0;
    for (int64_t row = first_row; args->visible && row < end_row; row++)
        if (args->visible[row] < (row > first_row ? args->visible[row - 1] : 0) || args->visible[row] > context) return 0;
    const int32_t *table = args->block_tables + sequence * args->table_stride;
    for (int64_t entry = 0; entry < entries; entry++)
        if (table[entry] < 0 || table[entry] >= args->cache.blocks) return 0;
    return 1;
}

int stoker_paged_attention(const struct attention_args *args) {
    const int64_t kv_heads = args->cache.kv_heads, group = args->heads / kv_heads;
    const int64_t max_tiles = kv_heads * (args->tokens * group / TILE_QUERIES + args->sequences);
    struct attention_job job = {args, pool_scratch(args->pool, max_tiles * sizeof(struct tile_origin))};
    if (!job.origins) return OUT_OF_MEMORY;
    int64_t tiles = 0;
    for (int64_t sequence = 0; sequence < args->sequences; sequence++) {
        if (!sequence_is_in_bounds(args, sequence)) return BAD_INDEX;
        const int64_t queries = (args->query_starts[sequence + 1] - args->query_starts[sequence]) * group;
        // Later tiles see more keys. They go first, so that the threads end on short ones.
        for (int64_t kv_head = 0; kv_head < kv_heads; kv_head++)
            for (int64_t tile = ceil_div(queries, TILE_QUERIES) - 1; tile >= 0; tile--)
                job.origins[tiles++] = (struct tile_origin){sequence, kv_head, tile * TILE_QUERIES};
    }
    pool_run(args->pool, attention_range, &job, tiles, 1, 1);
    return OK;
}
