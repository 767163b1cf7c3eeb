// Causal attention over the paged cache: cuts a batch into tiles, and shares them out among the threads.
#include "large_tile.c"
#include "small_tile.c"

#define TILES_PER_THREAD 4  // with fewer, contexts are split, so that one long stream still uses every thread
#define MIN_PIECE_KEYS 256

struct tile_origin {
    int64_t sequence, kv_head, first_query;
};

struct attention_job {
    const struct attention_args *args;
    struct tile_origin *origins;
    int64_t pieces;            // of each tile's keys
    float *outs, *log_totals;  // [pieces][tokens * heads][...]; the second may be NULL
};

INLINE int64_t table_row(const struct attention_args *args, int64_t sequence) {
    return args->table_rows ? args->table_rows[sequence] : sequence;
}

static void attention_range(const void *argument, int64_t begin, int64_t end) {
    const struct attention_job *job = argument;
    const struct attention_args *args = job->args;
    const int64_t group = args->heads / args->cache.kv_heads, width = args->cache.values.width;
    struct span span;
    for (int64_t i = begin; i < end; i++) {
        const struct tile_origin origin = job->origins[i / job->pieces];
        const int64_t first_row = args->query_starts[origin.sequence], end_row = args->query_starts[origin.sequence + 1];
        const int64_t piece = i % job->pieces;
        struct tile tile = {.block_table = args->block_tables + table_row(args, origin.sequence) * args->table_stride,
                            .kv_head = origin.kv_head,
                            .count = min(TILE_QUERIES, (end_row - first_row) * group - origin.first_query)};
        for (int64_t q = 0; q < tile.count; q++) {
            const int64_t row = first_row + (origin.first_query + q) / group;
            const int64_t head = origin.kv_head * group + (origin.first_query + q) % group;
            tile.queries[q] = args->query + row * args->token_stride + head * args->head_stride;
            tile.outs[q] = job->outs + ((piece * args->tokens + row) * args->heads + head) * width;
            tile.visible[q] = args->visible ? args->visible[row] : args->context_lengths[origin.sequence] - (end_row - 1 - row);
        }
        const int64_t keys = tile.visible[tile.count - 1], piece_keys = ceil_div(keys, job->pieces * SPAN_KEYS) * SPAN_KEYS;
        tile.first_key = piece * piece_keys;
        tile.end_key = min(keys, tile.first_key + piece_keys);
        if (suits_small_tile(&args->cache, tile.count)) attend_small_tile(args, &tile, &span);
        else attend_large_tile(args, &tile, &span);
        for (int64_t q = 0; job->log_totals && q < tile.count; q++)
            job->log_totals[(tile.outs[q] - job->outs) / width] = tile.log_totals[q];
    }
}

static void merge_pieces(const struct attention_job *job) {
    const struct attention_args *args = job->args;
    const int64_t queries = args->tokens * args->heads, width = args->cache.values.width;
    for (int64_t q = args->query_starts[0] * args->heads; q < args->query_starts[args->sequences] * args->heads; q++) {
        float peak = LOWEST_PEAK, total = 0, *out = memset(args->out + q * width, 0, width * sizeof(float));
        for (int64_t at = q; at < job->pieces * queries; at += queries) peak = fmaxf(peak, job->log_totals[at]);
        for (int64_t at = q; at < job->pieces * queries; at += queries) total += expf(job->log_totals[at] - peak);
        for (int64_t at = q; total != 0 && at < job->pieces * queries; at += queries)
            add_scaled(out, job->outs + at * width, expf(job->log_totals[at] - peak) / total, width);
        if (args->log_totals) args->log_totals[q] = peak + logf(total);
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
    if (table_row(args, sequence) < 0 || table_row(args, sequence) >= args->tables) return 0;
    const int32_t *table = args->block_tables + table_row(args, sequence) * args->table_stride;
    for (int64_t entry = 0; entry < entries; entry++)
        if (table[entry] < 0 || table[entry] >= args->cache.blocks) return 0;
    return 1;
}

int stoker_paged_attention(const struct attention_args *args) {
    const int64_t kv_heads = args->cache.kv_heads, group = args->heads / kv_heads, threads = pool_threads(args->pool);
    int64_t tiles = 0, longest = 0;
    for (int64_t sequence = 0; sequence < args->sequences; sequence++) {
        if (!sequence_is_in_bounds(args, sequence)) return BAD_INDEX;
        const int64_t rows = args->query_starts[sequence + 1] - args->query_starts[sequence];
        tiles += kv_heads * ceil_div(rows * group, TILE_QUERIES);
        if (rows) longest = max(longest, args->context_lengths[sequence]);
    }
    if (!tiles) return OK;
    const int64_t pieces = threads > 1 ? max(1, min(TILES_PER_THREAD * threads / tiles, longest / MIN_PIECE_KEYS)) : 1;
    const int64_t partials = pieces > 1 ? pieces * args->tokens * args->heads : 0;
    const int64_t bytes = tiles * sizeof(struct tile_origin) + partials * (args->cache.values.width + 1) * sizeof(float);
    struct attention_job job = {args, pool_scratch(args->pool, bytes), pieces, args->out, args->log_totals};
    if (!job.origins) return OUT_OF_MEMORY;
    if (partials) job.log_totals = (float *)(job.origins + tiles), job.outs = job.log_totals + partials;

    struct tile_origin *next = job.origins;
    for (int64_t sequence = 0; sequence < args->sequences; sequence++) {
        const int64_t queries = (args->query_starts[sequence + 1] - args->query_starts[sequence]) * group;
        // Later tiles see more keys. They go first, so that the threads end on short ones.
        for (int64_t kv_head = 0; kv_head < kv_heads; kv_head++)
            for (int64_t tile = ceil_div(queries, TILE_QUERIES) - 1; tile >= 0; tile--)
                *next++ = (struct tile_origin){sequence, kv_head, tile * TILE_QUERIES};
    }
    pool_run(args->pool, attention_range, &job, tiles * pieces, 1, 1);
    if (partials) merge_pieces(&job);
    return OK;
}
