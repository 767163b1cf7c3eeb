// A fixed set of threads that share out a range of items. One thread at a time may call into a pool.
#pragma once
#include "common.h"

struct pool;
typedef void (*range_function)(const void *job, int64_t begin, int64_t end);

// Calls `function` on disjoint chunks that cover [0, count), and returns when all have run. The caller works too.
// Chunks shrink from `max_chunk` to `min_chunk` as work runs out, so that threads finish together.
static void pool_run(struct pool *pool, range_function function, const void *job, int64_t count, int64_t min_chunk,
                     int64_t max_chunk);

// Memory that lasts until the next call, aligned to a cache line; NULL if there is none to be had.
static void *pool_scratch(struct pool *pool, int64_t bytes);

static int64_t pool_threads(const struct pool *pool);
