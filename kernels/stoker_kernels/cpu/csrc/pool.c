// A job ends when its items are done, not when every thread has reported, so a thread that the system has not
// scheduled delays nobody unless it holds a chunk. Every wait spins briefly and then sleeps.
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>

#define HELPER_SPIN_NS 200000  // outlasts the Python between two kernels of a step
#define CALLER_SPIN_NS 100000
#define HELPER_STACK_BYTES (1 << 20)

struct pool {
    _Atomic int64_t unclaimed, unfinished;
    // Helpers read these before they hold a chunk, so possibly for a job that has since ended.
    _Atomic int64_t min_chunk, max_chunk;
    // These they read only while holding one, which keeps the job from ending.
    range_function function;
    const void *job;
    int64_t count;

    pthread_mutex_t mutex;
    pthread_cond_t work_posted, work_finished;
    _Atomic int sleeping_helpers;
    _Atomic bool caller_sleeping, stopping;

    void *scratch;
    int64_t scratch_bytes, threads, started_helpers;
    pthread_t helpers[];
};

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

// Spins for some microseconds, and says whether `counter` was seen to be zero (or non-zero).
static bool poll_counter(_Atomic int64_t *counter, bool until_zero) {
    for (int i = 0; i < 128; i++) {
        if ((*counter == 0) == until_zero) return true;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
    }
    return false;
}

static void wake(struct pool *pool, pthread_cond_t *condition) {
    // Passing through the mutex ensures that a thread that was about to sleep is asleep.
    pthread_mutex_lock(&pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_broadcast(condition);
}

static void run_unclaimed(struct pool *pool) {
    for (int64_t left; (left = pool->unclaimed) > 0;) {
        int64_t chunk = min(left, max(pool->min_chunk, min(pool->max_chunk, left / pool->threads)));
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - chunk)) continue;
        int64_t begin = pool->count - left;
        pool->function(pool->job, begin, begin + chunk);
        if (atomic_fetch_sub(&pool->unfinished, chunk) == chunk && pool->caller_sleeping)
            wake(pool, &pool->work_finished);
    }
}

static void wait_for_work(struct pool *pool) {
    for (int64_t deadline_ns = now_ns() + HELPER_SPIN_NS; now_ns() < deadline_ns; sched_yield())
        if (poll_counter(&pool->unclaimed, false)) return;
    pthread_mutex_lock(&pool->mutex);
    pool->sleeping_helpers++;
    while (pool->unclaimed == 0 && !pool->stopping) pthread_cond_wait(&pool->work_posted, &pool->mutex);
    pool->sleeping_helpers--;
    pthread_mutex_unlock(&pool->mutex);
}

static void wait_for_helpers(struct pool *pool) {
    for (int64_t deadline_ns = now_ns() + CALLER_SPIN_NS; now_ns() < deadline_ns;)
        if (poll_counter(&pool->unfinished, true)) return;
    pthread_mutex_lock(&pool->mutex);
    pool->caller_sleeping = true;
    while (pool->unfinished != 0) pthread_cond_wait(&pool->work_finished, &pool->mutex);
    pool->caller_sleeping = false;
    pthread_mutex_unlock(&pool->mutex);
}

static void *help(void *argument) {
    struct pool *pool = argument;
    while (!pool->stopping) {
        wait_for_work(pool);
        run_unclaimed(pool);
    }
    return NULL;
}

static void pool_run(struct pool *pool, range_function function, const void *job, int64_t count, int64_t min_chunk,
                     int64_t max_chunk) {
    if (count == 0) return;
    if (pool->threads == 1 || count <= min_chunk) {
        function(job, 0, count);
        return;
    }
    pool->function = function;
    pool->job = job;
    pool->count = count;
    pool->min_chunk = max(1, min_chunk);
    pool->max_chunk = max_chunk;
    pool->unfinished = count;
    pool->unclaimed = count;
    if (pool->sleeping_helpers) wake(pool, &pool->work_posted);
    run_unclaimed(pool);
    wait_for_helpers(pool);
}

static void *pool_scratch(struct pool *pool, int64_t bytes) {
    if (pool->scratch && bytes <= pool->scratch_bytes) return pool->scratch;
    free(pool->scratch);
    pool->scratch_bytes = max(bytes, CACHE_LINE_BYTES);
    if (posix_memalign(&pool->scratch, CACHE_LINE_BYTES, pool->scratch_bytes) != 0) pool->scratch = NULL;
    return pool->scratch;
}

static int64_t pool_threads(const struct pool *pool) { return pool->threads; }

void stoker_pool_destroy(struct pool *pool) {
    pool->stopping = true;
    wake(pool, &pool->work_posted);
    for (int64_t i = 0; i < pool->started_helpers; i++) pthread_join(pool->helpers[i], NULL);
    pthread_cond_destroy(&pool->work_posted);
    pthread_cond_destroy(&pool->work_finished);
    pthread_mutex_destroy(&pool->mutex);
    free(pool->scratch);
    free(pool);
}

// `threads` counts the caller. Returns NULL if the system will not start that many.
struct pool *stoker_pool_create(int64_t threads) {
    struct pool *pool = calloc(1, sizeof *pool + threads * sizeof(pthread_t));
    if (!pool) return NULL;
    pool->threads = threads;
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->work_posted, NULL);
    pthread_cond_init(&pool->work_finished, NULL);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, HELPER_STACK_BYTES);
    while (pool->started_helpers < threads - 1 &&
           pthread_create(&pool->helpers[pool->started_helpers], &attributes, help, pool) == 0)
        pool->started_helpers++;
    pthread_attr_destroy(&attributes);
    if (pool->started_helpers == threads - 1) return pool;
    stoker_pool_destroy(pool);
    return NULL;
}
