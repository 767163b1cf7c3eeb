// Prints the bytes a second that some threads can read from memory, and the float32 operations a second they can do.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
typedef float vec __attribute__((vector_size(4 * LANES)));

#define TOTAL_BYTES (1L << 30)  // far more than any cache
#define CHAINS 12               // independent sums, enough to hide the latency of a multiply-add
#define LINKS 20000000L
#define TRIES 5

static long share_bytes, streams;
static char *memory;
static volatile float seed = 1, sink;

static void *read_share(void *index) {
    const long length = share_bytes / sizeof(vec) / streams;
    const vec *share = (const vec *)(memory + (long)index * share_bytes);
    vec sums[4] = {0};
    for (long i = 0; i + 4 <= length; i += 4)
        for (long stream = 0; stream < streams; stream++)
#pragma GCC unroll 4
            for (int j = 0; j < 4; j++) sums[j] += share[stream * length + i + j];
    sink = (sums[0] + sums[1] + sums[2] + sums[3])[0];
    return NULL;
}

static void *multiply_and_add(void *unused) {
    vec sums[CHAINS], factor = seed / 2 - (vec){0};
    for (int j = 0; j < CHAINS; j++) sums[j] = seed * j - (vec){0};
    for (long i = 0; i < LINKS; i++)
#pragma GCC unroll 12
        for (int j = 0; j < CHAINS; j++) sums[j] = sums[j] * factor + factor;
    for (int j = 0; j < CHAINS; j++)
        for (int lane = 0; lane < LANES; lane++) sink = sums[j][lane];
    return NULL;
}

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static double shortest_s(void *(*work)(void *), long threads, double so_far_s) {
    pthread_t ids[threads];
    for (int try = 0; try < TRIES; try++) {
        const double began_s = now_s();
        for (long i = 0; i < threads; i++) pthread_create(&ids[i], NULL, work, (void *)i);
        for (long i = 0; i < threads; i++) pthread_join(ids[i], NULL);
        const double taken_s = now_s() - began_s;
        if (taken_s < so_far_s) so_far_s = taken_s;
    }
    return so_far_s;
}

int main(int count, char **arguments) {
    const long threads = atol(arguments[1]);
    share_bytes = TOTAL_BYTES / threads / 4096 * 4096;
    memory = aligned_alloc(1 << 21, TOTAL_BYTES);
#ifdef MADV_HUGEPAGE
    madvise(memory, TOTAL_BYTES, MADV_HUGEPAGE);
#endif
    memset(memory, 0x3f, TOTAL_BYTES);
    double read_s = 1e9;
    for (streams = 1; streams <= 8; streams *= 2) read_s = shortest_s(read_share, threads, read_s);
    const double operations = 2.0 * threads * LINKS * CHAINS * LANES;
    printf("%g %g\n", threads * share_bytes / read_s, operations / shortest_s(multiply_and_add, threads, 1e9));
}
