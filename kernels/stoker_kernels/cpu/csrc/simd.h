// Vectors of floats as wide as the target allows. Everything that differs by instruction set is in this file.
#pragma once
#include <math.h>
#include <string.h>

#include "common.h"

#if defined(__AVX512F__) && defined(__AVX512DQ__)
#include <immintrin.h>
#define INSTRUCTION_SET "avx512"
#define LANES 16
#define REGISTERS 32
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define INSTRUCTION_SET "avx2"
#define LANES 8
#define REGISTERS 16
#elif defined(__aarch64__)
#include <arm_neon.h>
#define INSTRUCTION_SET "neon"
#define LANES 4
#define REGISTERS 32
#else
#define INSTRUCTION_SET "generic"
#define LANES 4
#define REGISTERS 16
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t int_vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t bits_vec __attribute__((vector_size(4 * LANES)));
typedef float quad __attribute__((vector_size(16)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE vec load(const float *from) { return *(const unaligned_vec *)from; }
INLINE void store(float *to, vec v) { *(unaligned_vec *)to = v; }
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec blend(int_vec mask, vec yes, vec no) { return (vec)((mask & (int_vec)yes) | (~mask & (int_vec)no)); }
#if LANES == 16
INLINE vec maximum(vec a, vec b) { return _mm512_max_ps(a, b); }
#elif LANES == 8
INLINE vec maximum(vec a, vec b) { return _mm256_max_ps(a, b); }
#else
INLINE vec maximum(vec a, vec b) { return blend(a > b, a, b); }  // like the instructions, `b` if either is NaN
#endif

// Keeps the compiler from loading it anew for each of its uses.
INLINE vec in_register(vec v) {
#if LANES > 4
    __asm__("" : "+v"(v));
#endif
    return v;
}

INLINE float float_from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

INLINE uint32_t bits_from_float(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE float float_from_half(uint16_t half) {
    uint32_t magnitude = (uint32_t)(half & 0x7fff) << 13;
    // The product moves the exponent's bias from 15 to 127, and normalises subnormals.
    uint32_t bits = magnitude >= 0x0f800000 ? magnitude | 0x7f800000
                                            : bits_from_float(float_from_bits(magnitude) * 0x1p112f);
    return float_from_bits(bits | (uint32_t)(half & 0x8000) << 16);
}

// Both narrowings round to nearest, ties to even, as PyTorch does.
INLINE uint16_t half_from_float(float x) {
    uint32_t sign = bits_from_float(x) >> 16 & 0x8000, bits = bits_from_float(x) & 0x7fffffff;
    if (bits >= 0x47800000) return sign | (bits > 0x7f800000 ? 0x7e00 : 0x7c00);
    // Floats next to 0.5 are spaced as subnormal halves are, so the sum does the rounding.
    if (bits < 0x38800000) return sign | (bits_from_float(fabsf(x) + 0.5f) - bits_from_float(0.5f));
    return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

INLINE uint16_t bfloat_from_float(float x) {
    uint32_t bits = bits_from_float(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// E4M3, saturating.
INLINE uint8_t float8_from_float(float x) {
    if (x != x) return 0x7f;
    const float size = fabsf(x) < 448 ? fabsf(x) : 448;
    const uint32_t sign = bits_from_float(x) >> 24 & 0x80, bits = bits_from_float(size);
    if (size < 0x1p-6f) return sign | (bits_from_float(size + 0x1p14f) - bits_from_float(0x1p14f));
    return sign | (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
}

// The half that is 256 times smaller than an E4M3 number, whose NaN becomes 480.
#define HALF_FROM_FLOAT8(bits) (((bits) & 0x80) << 8 | ((bits) & 0x7f) << 7)

#if LANES == 16
INLINE vec load_bfloats(const uint16_t *from) {
    return (vec)((bits_vec)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from)) << 16);
}
INLINE vec load_halves(const uint16_t *from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from)); }
INLINE __m256 fold_to_eight(vec v) { return _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1); }
#elif LANES == 8
INLINE vec load_bfloats(const uint16_t *from) {
    return (vec)((bits_vec)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from)) << 16);
}
INLINE vec load_halves(const uint16_t *from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from)); }
INLINE __m256 fold_to_eight(vec v) { return v; }
#elif defined(__aarch64__)
INLINE vec load_bfloats(const uint16_t *from) { return (vec)vshll_n_u16(vld1_u16(from), 16); }
INLINE vec load_halves(const uint16_t *from) { return (vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
#else
INLINE vec load_bfloats(const uint16_t *from) { return (vec)((bits_vec){from[0], from[1], from[2], from[3]} << 16); }
INLINE vec load_halves(const uint16_t *from) {
    bits_vec halves = {from[0], from[1], from[2], from[3]}, magnitude = (halves & 0x7fff) << 13;
    bits_vec not_finite = (bits_vec)((int_vec)magnitude >= 0x0f800000) & 0x7f800000;
    return (vec)((bits_vec)((vec)magnitude * 0x1p112f) | not_finite | (halves & 0x8000) << 16);
}
#endif

// Whatever its bits, as arithmetic might not leave them.
INLINE vec splat_word(const float *from) {
    uint32_t bits;
    memcpy(&bits, from, sizeof bits);
    return (vec)(bits | (bits_vec){0});
}

// Pairs of bfloats in a lane, which some processors multiply at twice the rate of floats.
#if LANES == 16 && defined(__AVX512BF16__) && defined(__AVX512VL__)
#define HAS_PAIRS 1
INLINE quad round_to_pairs(const float *from) { return (quad)_mm256_cvtneps_pbh(_mm256_loadu_ps(from)); }
INLINE vec add_pair_products(vec sums, vec a, vec b) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }
#else
#define HAS_PAIRS 0
INLINE quad round_to_pairs(const float *from) { __builtin_trap(); }
INLINE vec add_pair_products(vec sums, vec a, vec b) { __builtin_trap(); }
#endif

// Within each group of four lanes, the first or the last two of `a` and of `b` in turn; and a quad from each of
// several rows.
#if LANES == 16
INLINE vec zip_low(vec a, vec b) { return _mm512_unpacklo_ps(a, b); }
INLINE vec zip_high(vec a, vec b) { return _mm512_unpackhi_ps(a, b); }
INLINE vec load_quads(const char *from, int64_t step_bytes) {
    vec all = _mm512_castps128_ps512(_mm_loadu_ps((const float *)from));
    all = _mm512_insertf32x4(all, _mm_loadu_ps((const float *)(from + step_bytes)), 1);
    all = _mm512_insertf32x4(all, _mm_loadu_ps((const float *)(from + 2 * step_bytes)), 2);
    return _mm512_insertf32x4(all, _mm_loadu_ps((const float *)(from + 3 * step_bytes)), 3);
}
#elif LANES == 8
INLINE vec zip_low(vec a, vec b) { return _mm256_unpacklo_ps(a, b); }
INLINE vec zip_high(vec a, vec b) { return _mm256_unpackhi_ps(a, b); }
INLINE vec load_quads(const char *from, int64_t step_bytes) {
    const vec low = _mm256_castps128_ps256(_mm_loadu_ps((const float *)from));
    return _mm256_insertf128_ps(low, _mm_loadu_ps((const float *)(from + step_bytes)), 1);
}
#else
INLINE vec zip_low(vec a, vec b) { return (vec){a[0], b[0], a[1], b[1]}; }
INLINE vec zip_high(vec a, vec b) { return (vec){a[2], b[2], a[3], b[3]}; }
INLINE vec load_quads(const char *from, int64_t step_bytes) {
    vec all;
    memcpy(&all, from, sizeof all);
    return all;
}
#endif

// The first four 32-bit columns of LANES rows.
INLINE void load_columns(const char *from, int64_t row_bytes, vec columns[4]) {
    vec rows[4];
    UNROLL for (int i = 0; i < 4; i++) rows[i] = load_quads(from + i * row_bytes, 4 * row_bytes);
    const vec even[2] = {zip_low(rows[0], rows[2]), zip_high(rows[0], rows[2])};
    const vec odd[2] = {zip_low(rows[1], rows[3]), zip_high(rows[1], rows[3])};
    UNROLL for (int i = 0; i < 2; i++) {
        columns[2 * i] = zip_low(even[i], odd[i]);
        columns[2 * i + 1] = zip_high(even[i], odd[i]);
    }
}

// The sum of each of four vectors, for little more than the cost of one.
INLINE quad sum_each(vec a, vec b, vec c, vec d) {
#if LANES > 4
    __m256 sums = _mm256_hadd_ps(_mm256_hadd_ps(fold_to_eight(a), fold_to_eight(b)),
                                 _mm256_hadd_ps(fold_to_eight(c), fold_to_eight(d)));
    return _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
#else
    return ((quad){a[0], b[0], c[0], d[0]} + (quad){a[1], b[1], c[1], d[1]}) +
           ((quad){a[2], b[2], c[2], d[2]} + (quad){a[3], b[3], c[3], d[3]});
#endif
}

INLINE float sum_lanes(vec v) { return sum_each(v, v, v, v)[0]; }

INLINE quad dot_four(const float *x, const float *const *rows, int64_t depth) {
    vec sums[4] = {0};
    int64_t d = 0;
    for (; d + LANES <= depth; d += LANES)
        UNROLL for (int j = 0; j < 4; j++) sums[j] += load(x + d) * load(rows[j] + d);
    quad totals = sum_each(sums[0], sums[1], sums[2], sums[3]);
    for (; d < depth; d++) totals += x[d] * (quad){rows[0][d], rows[1][d], rows[2][d], rows[3][d]};
    return totals;
}

INLINE vec load_float8s(const uint8_t *from) {
    typedef uint8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
    typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
    const halves wide = HALF_FROM_FLOAT8(__builtin_convertvector(*(const bytes *)from, halves));
    uint16_t stored[LANES];
    memcpy(stored, &wide, sizeof stored);
    return load_halves(stored) * 256;
}

INLINE vec load_nibbles(const uint8_t *from) {
    uint32_t words[2] = {0};
    memcpy(words, from, LANES / 2);
    int_vec lanes;
    UNROLL for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    const int_vec first = lanes < 8, spread = (first & (int32_t)words[0]) | (~first & (int32_t)words[1]);
    return __builtin_convertvector((spread >> ((lanes & 7) * 4) & 15) - 8, vec);
}

INLINE vec load_as(int64_t dtype, const void *from, int64_t index) {
    if (dtype == FLOAT32) return load((const float *)from + index);
    if (dtype == FLOAT8) return load_float8s((const uint8_t *)from + index);
    const uint16_t *narrow = (const uint16_t *)from + index;
    return dtype == BFLOAT16 ? load_bfloats(narrow) : load_halves(narrow);
}

INLINE float read_as(int64_t dtype, const void *from, int64_t index) {
    if (dtype == FLOAT32) return ((const float *)from)[index];
    if (dtype == FLOAT8) return float_from_half(HALF_FROM_FLOAT8(((const uint8_t *)from)[index])) * 256;
    uint16_t narrow = ((const uint16_t *)from)[index];
    return dtype == BFLOAT16 ? float_from_bits((uint32_t)narrow << 16) : float_from_half(narrow);
}

INLINE void write_as(int64_t dtype, void *to, int64_t index, float x) {
    if (dtype == FLOAT32) ((float *)to)[index] = x;
    else if (dtype == FLOAT8) ((uint8_t *)to)[index] = float8_from_float(x);
    else ((uint16_t *)to)[index] = dtype == BFLOAT16 ? bfloat_from_float(x) : half_from_float(x);
}

INLINE void widen(int64_t dtype, const void *from, float *to, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) store(to + i, load_as(dtype, from, i));
    for (; i < count; i++) to[i] = read_as(dtype, from, i);
}

static void narrow(int64_t dtype, const float *from, void *to, int64_t count) {
    int64_t i = 0;
#if LANES > 4
    for (; dtype == FLOAT16 && i + 8 <= count; i += 8)
        _mm_storeu_si128((__m128i *)((uint16_t *)to + i), _mm256_cvtps_ph(_mm256_loadu_ps(from + i), 0));
#endif
    if (dtype == FLOAT32) memcpy(to, from, count * sizeof(float));
    else for (; i < count; i++) write_as(dtype, to, i, from[i]);
}

INLINE void add_scaled(float *to, const float *from, float factor, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) store(to + i, load(to + i) + load(from + i) * factor);
    for (; i < count; i++) to[i] += from[i] * factor;
}

// e^x for x <= 0, as 2^n * e^r with |r| <= ln(2) / 2. Tiny results are zero, since subnormals are slow to multiply.
INLINE vec exp_nonpositive(vec x) {
    const float round_to_integer = 0x1.8p23f, ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
    vec shifted = x * 0x1.715476p0f + round_to_integer, n = shifted - round_to_integer;
    vec r = x - n * ln2_high - n * ln2_low;
    vec series = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720));
    series = 1.0f + r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * series)));
    vec power_of_two = (vec)(((bits_vec)shifted + 127) << 23);
    return blend(x < -60.0f, splat(0), series * power_of_two);
}
