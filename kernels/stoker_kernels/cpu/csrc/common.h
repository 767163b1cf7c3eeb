// What the C side and kernels.py agree on. Each operation takes one struct of 8-byte fields, which Python packs in
// a third of the time that ctypes takes to convert as many arguments. Strides count elements.
#pragma once
#include <stdint.h>

enum dtype { FLOAT32, BFLOAT16, FLOAT16, FLOAT8, INT4 };
enum status { OK, OUT_OF_MEMORY, BAD_INDEX };

struct layer_cache {
    char *keys, *values;
    int64_t dtype, blocks, kv_heads, block_size, head_dim, key_block_stride, value_block_stride;
};

#define INLINE static inline __attribute__((always_inline))
// Register tiles are arrays, which stay in registers only if every index is a constant.
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")
#endif
#define CACHE_LINE_BYTES 64
#define MAX_HEAD_DIM 576  // sizes buffers on the stack

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t element_bytes(int64_t dtype) { return dtype == FLOAT32 ? 4 : dtype == FLOAT8 ? 1 : 2; }
