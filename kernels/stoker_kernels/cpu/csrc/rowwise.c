// The operations that treat each token by itself: norms, SwiGLU, and RoPE with the cache write.
#include "pool.h"
#include "simd.h"

// Less than this is done sooner than another thread could start on it.
#define MIN_CHUNK_ELEMENTS 8192

static void run_rows(struct pool *pool, range_function function, const void *args, int64_t rows, int64_t width) {
    pool_run(pool, function, args, rows, MIN_CHUNK_ELEMENTS / max(1, width), INT64_MAX);
}

struct norm_args {
    struct pool *pool;
    const float *x;
    float *residual;  // or NULL
    const char *weight;
    float *out;
    int64_t tokens, heads, width, token_stride, head_stride, residual_stride, weight_dtype;
    double eps;
};

static void norm_range(const void *job, int64_t begin, int64_t end) {
    const struct norm_args *args = job;
    const int64_t width = args->width, whole = width / LANES * LANES, dtype = args->weight_dtype;
    for (int64_t row = begin; row < end; row++) {
        const float *x = args->x + row / args->heads * args->token_stride + row % args->heads * args->head_stride;
        if (args->residual) {
            float *residual = args->residual + row * args->residual_stride;
            for (int64_t i = 0; i < whole; i += LANES) store(residual + i, load(residual + i) + load(x + i));
            for (int64_t i = whole; i < width; i++) residual[i] += x[i];
            x = residual;
        }
        vec squares = splat(0);
        for (int64_t i = 0; i < whole; i += LANES) squares += load(x + i) * load(x + i);
        float total = sum_lanes(squares);
        for (int64_t i = whole; i < width; i++) total += x[i] * x[i];
        const float inverse_rms = 1 / sqrtf(total / width + (float)args->eps);
        float *out = args->out + row * width;
        for (int64_t i = 0; i < whole; i += LANES)
            store(out + i, load(x + i) * inverse_rms * load_as(dtype, args->weight, i));
        for (int64_t i = whole; i < width; i++) out[i] = x[i] * inverse_rms * read_as(dtype, args->weight, i);
    }
}

int stoker_rms_norm(const struct norm_args *args) {
    run_rows(args->pool, norm_range, args, args->tokens * args->heads, args->width);
    return OK;
}

struct swiglu_args {
    struct pool *pool;
    const float *gate_up;
    float *out;
    int64_t tokens, width, stride;
};

INLINE vec silu(vec x) {
    vec decay = exp_nonpositive(blend(x < 0, x, -x));
    return x * blend(x < 0, decay, splat(1)) / (1 + decay);
}

static void swiglu_range(const void *job, int64_t begin, int64_t end) {
    const struct swiglu_args *args = job;
    const int64_t width = args->width;
    for (int64_t token = begin; token < end; token++) {
        const float *gate = args->gate_up + token * args->stride, *up = gate + width;
        float *out = args->out + token * width;
        int64_t i = 0;
        for (; i + LANES <= width; i += LANES) store(out + i, silu(load(gate + i)) * load(up + i));
        for (; i < width; i++) out[i] = silu(splat(gate[i]))[0] * up[i];
    }
}

int stoker_swiglu(const struct swiglu_args *args) {
    run_rows(args->pool, swiglu_range, args, args->tokens, args->width);
    return OK;
}

struct heads {
    const float *data;
    int64_t token_stride, head_stride;
};

struct rope_args {
    struct pool *pool;
    struct layer_cache cache;
    struct heads query, key, value;
    const float *cos_sin;
    const int64_t *slots;
    float *out;
    int64_t tokens, query_heads, cos_sin_stride;
};

INLINE const float *head_of(struct heads heads, int64_t token, int64_t head) {
    return heads.data + token * heads.token_stride + head * heads.head_stride;
}

static void rotate(const float *x, const float *cos_sin, int64_t half, float *out) {
    const float *cosines = cos_sin, *sines = cos_sin + half;
    int64_t i = 0;
    for (; i + LANES <= half; i += LANES) {
        vec first = load(x + i), second = load(x + half + i);
        store(out + i, first * load(cosines + i) - second * load(sines + i));
        store(out + half + i, second * load(cosines + i) + first * load(sines + i));
    }
    for (; i < half; i++) {
        out[i] = x[i] * cosines[i] - x[half + i] * sines[i];
        out[half + i] = x[half + i] * cosines[i] + x[i] * sines[i];
    }
}

static void rope_range(const void *job, int64_t begin, int64_t end) {
    const struct rope_args *args = job;
    const struct layer_cache *cache = &args->cache;
    const int64_t head_dim = cache->head_dim, bytes = element_bytes(cache->dtype);
    for (int64_t token = begin; token < end; token++) {
        const float *cos_sin = args->cos_sin + token * args->cos_sin_stride;
        for (int64_t head = 0; head < args->query_heads; head++)
            rotate(head_of(args->query, token, head), cos_sin, head_dim / 2,
                   args->out + (token * args->query_heads + head) * head_dim);
        if (args->slots[token] < 0) continue;
        const int64_t block = args->slots[token] / cache->block_size, offset = args->slots[token] % cache->block_size;
        for (int64_t head = 0; head < cache->kv_heads; head++) {
            const int64_t within_block = (head * cache->block_size + offset) * head_dim;
            float key[MAX_HEAD_DIM];
            rotate(head_of(args->key, token, head), cos_sin, head_dim / 2, key);
            narrow(cache->dtype, key, cache->keys + (block * cache->key_block_stride + within_block) * bytes, head_dim);
            narrow(cache->dtype, head_of(args->value, token, head),
                   cache->values + (block * cache->value_block_stride + within_block) * bytes, head_dim);
        }
    }
}

int stoker_rope_and_cache(const struct rope_args *args) {
    const struct layer_cache *cache = &args->cache;
    for (int64_t token = 0; token < args->tokens; token++)
        if (args->slots[token] >= cache->blocks * cache->block_size) return BAD_INDEX;
    run_rows(args->pool, rope_range, args, args->tokens, (args->query_heads + 2 * cache->kv_heads) * cache->head_dim);
    return OK;
}

struct latent_rope_args {
    struct pool *pool;
    struct heads query, latent, key;
    const float *cos_sin;
    const int64_t *slots;
    char *cache;
    float *out;
    int64_t tokens, query_heads, latent_size, rope_size, adjacent, cos_sin_stride;
    int64_t dtype, blocks, block_size, block_stride, slot_stride;
};

static void rotate_pairs(const struct latent_rope_args *args, const float *x, const float *cos_sin, float *out) {
    const int64_t half = args->rope_size / 2;
    float halves[MAX_HEAD_DIM];
    for (int64_t i = 0; args->adjacent && i < half; i++) halves[i] = x[2 * i], halves[half + i] = x[2 * i + 1];
    rotate(args->adjacent ? halves : x, cos_sin, half, out);
}

static void latent_rope_range(const void *job, int64_t begin, int64_t end) {
    const struct latent_rope_args *args = job;
    const int64_t bytes = element_bytes(args->dtype);
    for (int64_t token = begin; token < end; token++) {
        const float *cos_sin = args->cos_sin + token * args->cos_sin_stride;
        for (int64_t head = 0; head < args->query_heads; head++)
            rotate_pairs(args, head_of(args->query, token, head), cos_sin,
                         args->out + (token * args->query_heads + head) * args->rope_size);
        if (args->slots[token] < 0) continue;
        const int64_t block = args->slots[token] / args->block_size, offset = args->slots[token] % args->block_size;
        char *row = args->cache + (block * args->block_stride + offset * args->slot_stride) * bytes;
        float key[MAX_HEAD_DIM];
        rotate_pairs(args, head_of(args->key, token, 0), cos_sin, key);
        narrow(args->dtype, head_of(args->latent, token, 0), row, args->latent_size);
        narrow(args->dtype, key, row + args->latent_size * bytes, args->rope_size);
    }
}

int stoker_rope_and_cache_latent(const struct latent_rope_args *args) {
    for (int64_t token = 0; token < args->tokens; token++)
        if (args->slots[token] >= args->blocks * args->block_size) return BAD_INDEX;
    run_rows(args->pool, latent_rope_range, args, args->tokens, args->query_heads * args->rope_size + args->latent_size);
    return OK;
}
