// A "query" is one head of one token. The queries that share a KV head are numbered token by token and cut into
// tiles, so that a tile reads its keys and values once. It walks over them a span at a time, with a running softmax.
#pragma once
#include "pool.h"
#include "simd.h"

#define TILE_QUERIES (2 * LANES)
#define SPAN_KEYS 32
#define LOWEST_PEAK -1e30f  // finite, so that a query which sees no key gets no NaN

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
    const int32_t *table_rows;  // or NULL, if sequence s has row s
    const int32_t *visible;  // or NULL, if the rows are the last tokens of their contexts
    float *out, *log_totals;  // the second may be NULL
    int64_t tokens, heads, token_stride, head_stride, sequences, table_stride, tables, table_width;
    double scale;
};

struct tile {
    const int32_t *block_table;
    int64_t kv_head, count, first_key, end_key;
    const float *queries[TILE_QUERIES];
    float *outs[TILE_QUERIES];
    float log_totals[TILE_QUERIES];  // of each one's softmax, once it is done
    int32_t visible[TILE_QUERIES];   // how many keys each query sees; never decreases
};

// Rows past `count` repeat the last one, so unwritten slots are never read.
struct span {
    int64_t count;
    const void *keys[SPAN_KEYS], *values[SPAN_KEYS];  // in the cache itself, or in `widened`
    // The following span's rows. Blocks are scattered, so the hardware cannot guess them.
    const char *next_keys[SPAN_KEYS], *next_values[SPAN_KEYS];
    float widened[2 * SPAN_KEYS * MAX_HEAD_DIM] __attribute__((aligned(CACHE_LINE_BYTES)));
};

static void locate_next(const struct attention_cache *cache, const struct tile *tile, int64_t start, struct span *span) {
    const struct rows keys = cache->keys, values = cache->values;
    const int64_t bytes = element_bytes(cache->dtype), first = min(start, tile->end_key - 1);
    const int64_t count = min(SPAN_KEYS, tile->end_key - first);
    int64_t entry = first / cache->block_size, slot = first % cache->block_size, j = 0;
    for (; j < count; entry++, slot = 0) {
        const int64_t block = tile->block_table[entry], head = tile->kv_head;
        const char *key = keys.data + (block * keys.block_stride + head * keys.head_stride + slot * keys.slot_stride) * bytes;
        const char *value =
            values.data + (block * values.block_stride + head * values.head_stride + slot * values.slot_stride) * bytes;
        for (const int64_t end = min(count, j + cache->block_size - slot); j < end; j++) {
            span->next_keys[j] = key, key += keys.slot_stride * bytes;
            span->next_values[j] = value, value += values.slot_stride * bytes;
        }
    }
    for (; j < SPAN_KEYS; j++) span->next_keys[j] = span->next_keys[j - 1], span->next_values[j] = span->next_values[j - 1];
}

// Moves to the span at `start`, which is the tile's first or follows the present one. Returns 0 at the end.
static int advance(const struct attention_cache *cache, const struct tile *tile, int64_t start, struct span *span) {
    span->count = min(SPAN_KEYS, tile->end_key - start);
    if (span->count <= 0) return 0;
    if (start == tile->first_key) locate_next(cache, tile, start, span);
    memcpy(span->keys, span->next_keys, sizeof span->keys);
    memcpy(span->values, span->next_values, sizeof span->values);
    locate_next(cache, tile, start + SPAN_KEYS, span);
    return 1;
}

INLINE void widen_rows(int dtype, const struct attention_cache *cache, struct span *span) {
    const int64_t key_dim = cache->keys.width, value_dim = cache->values.width;
    for (int64_t j = 0; j < SPAN_KEYS; j++) {
        float *key = span->widened + j * (key_dim + value_dim), *value = key;
        widen(dtype, span->keys[j], key, key_dim);
        if (span->values[j] != span->keys[j]) widen(dtype, span->values[j], value += key_dim, value_dim);
        span->keys[j] = key;
        span->values[j] = value;
    }
}

static void widen_span(const struct attention_cache *cache, struct span *span) {
    if (cache->dtype == FLOAT16) widen_rows(FLOAT16, cache, span);
    else if (cache->dtype == BFLOAT16) widen_rows(BFLOAT16, cache, span);
    else if (cache->dtype == FLOAT8) widen_rows(FLOAT8, cache, span);
}

INLINE void prefetch_row(const char *row, int64_t bytes) {
    for (int64_t line = 0; line < bytes; line += CACHE_LINE_BYTES) __builtin_prefetch(row + line, 0, 2);
}

// Gives the factor that normalises the query's output.
INLINE float finish(struct tile *tile, int64_t q, float peak, float total) {
    tile->log_totals[q] = peak + logf(total);
    return tile->visible[q] > tile->first_key ? 1 / total : 0;
}
