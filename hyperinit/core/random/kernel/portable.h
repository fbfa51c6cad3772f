/* The kernel's steps in plain C, written so that compilers vectorise them.
 * docs/stream.md specifies the arithmetic, and reference.py is its NumPy twin. */

#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* setup.py asks for exact arithmetic. If that did not take, no kernel is better than other bits. */
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2
#error "this kernel needs IEEE 754 single-precision arithmetic"
#endif
#ifdef __clang__
#pragma clang fp contract(off)
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define INLINE static ALWAYS_INLINE

enum { ROWS = 32, QUANTILE_DEGREE = 5, ERFINV_DEGREE = 8 };
static const uint32_t PHILOX_M0 = 0xD2511F53, PHILOX_M1 = 0xCD9E8D57;
static const uint32_t PHILOX_W0 = 0x9E3779B9, PHILOX_W1 = 0xBB67AE85;
static const uint32_t SIGN = 0x80000000, MANTISSA = 0x7FFFFF;
static const uint32_t BITS_OF_1 = 0x3F800000, BITS_OF_2_TO_31 = 0x4F000000;

typedef const float (*Table)[ROWS];

/* See transform.py. */
typedef struct {
    float scale, shift, low, high;
    Table upper, lower;
} Transform;

/* Draws work in scratch arrays, and their steps may run on to the next multiple of PADDING. */
enum { PADDING = 64 };
typedef void Philox(const uint64_t *restrict blocks, size_t count, const uint32_t *restrict key,
                    uint32_t *restrict words);
/* For the blocks from `first` on, which share their upper 32 bits. That spares part of two rounds. */
typedef void PhiloxRun(uint64_t first, size_t count, const uint32_t *restrict key,
                       uint32_t *restrict words);
typedef void Shape(const uint32_t *restrict words, size_t count, Transform t, float *restrict out);
/* These touch exactly `count` elements, which need not be aligned. */
typedef void Cast(const char *restrict in, size_t count, char *restrict out);
typedef void Erfinv(const float *restrict in, size_t count, Table table, float *restrict out);

typedef struct {
    const char *name;
    Philox *philox;
    PhiloxRun *philox_run;
    Shape *uniform, *normal;
    Erfinv *erfinv;
    Cast *to_bfloat16, *to_float16, *from_bfloat16, *from_float16;
} Variant;

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

/* `condition ? a : b`, as a mask: compilers do not vectorise a branch around float arithmetic. */
INLINE uint32_t choose(int condition, uint32_t a, uint32_t b) {
    uint32_t mask = -(uint32_t)condition;
    return (a & mask) | (b & ~mask);
}

/* Each variant writes its rounds once, for both ways of naming blocks. */
#define DEFINE_PHILOX(qualifiers, name, rounds)                                                  \
    qualifiers void name(const uint64_t *restrict blocks, size_t count,                          \
                         const uint32_t *restrict key, uint32_t *restrict words) {               \
        rounds(0, blocks, 0, count, key, words);                                                 \
    }                                                                                            \
    qualifiers void name##_run(uint64_t first, size_t count, const uint32_t *restrict key,       \
                               uint32_t *restrict words) {                                       \
        rounds(1, NULL, first, count, key, words);                                               \
    }

INLINE void rounds(int is_run, const uint64_t *restrict blocks, uint64_t first, size_t count,
                   const uint32_t *restrict key, uint32_t *restrict words) {
    for (size_t i = 0; i < count; i++) {
        uint32_t x0 = is_run ? (uint32_t)first + (uint32_t)i : (uint32_t)blocks[i];
        uint32_t x1 = (is_run ? first : blocks[i]) >> 32, x2 = key[2], x3 = key[3];
#pragma GCC unroll 10
        for (uint32_t round = 0; round < 10; round++) {
            uint64_t p0 = (uint64_t)x0 * PHILOX_M0, p1 = (uint64_t)x2 * PHILOX_M1;
            x0 = (uint32_t)(p1 >> 32) ^ x1 ^ (key[0] + round * PHILOX_W0);
            x2 = (uint32_t)(p0 >> 32) ^ x3 ^ (key[1] + round * PHILOX_W1);
            x1 = (uint32_t)p1;
            x3 = (uint32_t)p0;
        }
        words[4 * i] = x0;
        words[4 * i + 1] = x1;
        words[4 * i + 2] = x2;
        words[4 * i + 3] = x3;
    }
}
DEFINE_PHILOX(static, philox, rounds)

INLINE float place(float y, Transform t) {
    float value = y * t.scale + t.shift;
    value = value > t.low ? value : t.low;
    return value < t.high ? value : t.high;
}

INLINE void uniform(const uint32_t *restrict words, size_t count, Transform t,
                    float *restrict out) {
    for (size_t i = 0; i < count; i++)
        out[i] = place((float)((int32_t)words[i] >> 7 | 1) * 0x1p-24f, t);
}

/* `distance` is a difference of two floats' bits: its exponent field picks the row, and its
 * mantissa is the place within the row. */
INLINE float evaluate(const float *table, int degree, uint32_t distance, int first_row) {
    int row = first_row + (int)(distance >> 23 & (ROWS - 1));
    float x = float_of((distance & MANTISSA) | BITS_OF_1) - 1, y = table[degree * ROWS + row];
#pragma GCC unroll 8
    for (int power = degree - 1; power >= 0; power--) y = y * x + table[power * ROWS + row];
    return y;
}

static void normal(const uint32_t *restrict words, size_t count, Transform t, float *restrict out) {
    enum { SIZE = (QUANTILE_DEGREE + 1) * ROWS };
    float both[2 * SIZE];
    memcpy(both, t.upper, sizeof both / 2);
    memcpy(both + SIZE, t.lower, sizeof both / 2);
    for (size_t i = 0; i < count; i++) {
        uint32_t distance = BITS_OF_2_TO_31 - bits_of((float)(int32_t)(words[i] | 1));
        float y = evaluate(both, QUANTILE_DEGREE, distance, (int32_t)words[i] >> 31 & SIZE);
        out[i] = place(float_of(bits_of(y) ^ (words[i] & SIGN)), t);
    }
}

static void erfinv(const float *restrict in, size_t count, Table table, float *restrict out) {
    for (size_t i = 0; i < count; i++) {
        float rest = 1 - fabsf(in[i]);
        float ratio = evaluate((const float *)table, ERFINV_DEGREE, BITS_OF_1 - bits_of(rest), 0);
        ratio = float_of(choose(rest > 0, bits_of(ratio), bits_of(INFINITY)));
        out[i] = float_of(choose(rest >= 0, bits_of(ratio * in[i]), bits_of(NAN)));
    }
}

INLINE uint16_t round_to_bfloat16(uint32_t bits) {
    uint32_t rounded = bits + 0x7FFF + (bits >> 16 & 1);
    return (isnan(float_of(bits)) ? bits_of(NAN) : rounded) >> 16;
}

INLINE uint32_t widen_bfloat16(uint16_t half) { return (uint32_t)half << 16; }

INLINE uint16_t round_to_float16(uint32_t bits) {
    int32_t size = bits & ~SIGN;
    uint32_t half = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    /* Beside 0.5, float32 has the spacing of float16's subnormals, so the sum does the rounding. */
    half = choose(size < 113 << 23, bits_of(float_of(size) + 0.5f) - bits_of(0.5f), half);
    half = choose(size >= 143 << 23, size > 255 << 23 ? 0x7E00 : 0x7C00, half);
    return half | (bits & SIGN) >> 16;
}

INLINE uint32_t widen_float16(uint16_t half) {
    int32_t size = half & 0x7FFF;
    uint32_t bits = (size << 13) + (size >= 0x7C00 ? 224u << 23 : 112u << 23);
    return choose(size < 0x400, bits_of(size * 0x1p-24f), bits) | (half & 0x8000u) << 16;
}

#define DEFINE_CAST(name, From, To, convert)                                      \
    INLINE void name(const char *restrict in, size_t count, char *restrict out) { \
        for (size_t i = 0; i < count; i++) {                                      \
            From from;                                                            \
            memcpy(&from, in + i * sizeof from, sizeof from);                     \
            To to = convert(from);                                                \
            memcpy(out + i * sizeof to, &to, sizeof to);                          \
        }                                                                         \
    }
DEFINE_CAST(to_bfloat16, uint32_t, uint16_t, round_to_bfloat16)
DEFINE_CAST(to_float16, uint32_t, uint16_t, round_to_float16)
DEFINE_CAST(from_bfloat16, uint16_t, uint32_t, widen_bfloat16)
DEFINE_CAST(from_float16, uint16_t, uint32_t, widen_float16)

static const Variant PORTABLE = {
    "portable", philox, philox_run, uniform, normal, erfinv,
    to_bfloat16, to_float16, from_bfloat16, from_float16,
};
