/* The steps of portable.h for AVX2. What compilers vectorise well is only compiled again. */

#define AVX2 static __attribute__((target("avx2,f16c")))

/* A word sits in the low half of a 64-bit lane, where the multiplier wants it, and the high half
 * is ignored. Several vectors go through the rounds together to hide the multiplier's latency. */
AVX2 ALWAYS_INLINE void rounds_avx2(int is_run, const uint64_t *restrict blocks, uint64_t first,
                                    size_t count, const uint32_t *restrict key,
                                    uint32_t *restrict words) {
    enum { WAYS = 4, SWAP_HALVES = 0xB1, SWAP_MIDDLE = 0xD8 };
    const __m256i m0 = _mm256_set1_epi64x(PHILOX_M0), m1 = _mm256_set1_epi64x(PHILOX_M1);
    __v4du next = first + (__v4du){0, 2, 1, 3}; /* Unpacking swaps the middle blocks back. */
    for (size_t i = 0; i < count; i += 4 * WAYS) {
        __m256i x0[WAYS], x1[WAYS], x2[WAYS], x3[WAYS];
        for (int w = 0; w < WAYS; w++, next += 4) {
            x0[w] = is_run ? (__m256i)next : _mm256_loadu_si256((void *)(blocks + i + 4 * w));
            x0[w] = is_run ? x0[w] : _mm256_permute4x64_epi64(x0[w], SWAP_MIDDLE);
            x1[w] = is_run ? _mm256_set1_epi32(first >> 32) : _mm256_srli_epi64(x0[w], 32);
            x2[w] = _mm256_set1_epi32(key[2]);
            x3[w] = _mm256_set1_epi32(key[3]);
        }
#pragma GCC unroll 10
        for (uint32_t round = 0; round < 10; round++) {
            __m256i k0 = _mm256_set1_epi32(key[0] + round * PHILOX_W0);
            __m256i k1 = _mm256_set1_epi32(key[1] + round * PHILOX_W1);
            for (int w = 0; w < WAYS; w++) {
                __m256i p0 = _mm256_mul_epu32(x0[w], m0), p1 = _mm256_mul_epu32(x2[w], m1);
                x0[w] = _mm256_shuffle_epi32(p1, SWAP_HALVES) ^ (x1[w] ^ k0);
                x2[w] = _mm256_shuffle_epi32(p0, SWAP_HALVES) ^ (x3[w] ^ k1);
                x1[w] = p1;
                x3[w] = p0;
            }
        }
        for (int w = 0; w < WAYS; w++) {
            __m256i *to = (void *)(words + 4 * (i + 4 * w));
            _mm256_storeu_si256(to, _mm256_unpacklo_epi64(_mm256_unpacklo_epi32(x0[w], x1[w]),
                                                          _mm256_unpacklo_epi32(x2[w], x3[w])));
            _mm256_storeu_si256(to + 1, _mm256_unpacklo_epi64(_mm256_unpackhi_epi32(x0[w], x1[w]),
                                                              _mm256_unpackhi_epi32(x2[w], x3[w])));
        }
    }
}
DEFINE_PHILOX(AVX2, philox_avx2, rounds_avx2)

/* The first 8 rows fit in a register, and serve 255 of 256 words. */
AVX2 inline __m256 look_up_avx2(const float *rows, __m256i row, int all_near) {
    if (all_near) return _mm256_permutevar8x32_ps(_mm256_loadu_ps(rows), row);
    __m256 quarters[4];
    for (int i = 0; i < 4; i++)
        quarters[i] = _mm256_permutevar8x32_ps(_mm256_loadu_ps(rows + 8 * i), row);
    __m256 bit3 = (__m256)_mm256_slli_epi32(row, 28), bit4 = (__m256)_mm256_slli_epi32(row, 27);
    return _mm256_blendv_ps(_mm256_blendv_ps(quarters[0], quarters[1], bit3),
                            _mm256_blendv_ps(quarters[2], quarters[3], bit3), bit4);
}

/* Each step waits for the one before, so `ways` vectors take them together. */
AVX2 ALWAYS_INLINE void horner_avx2(Table table, int degree, int ways, const __m256i *distance,
                                    __m256 *y, int all_near) {
#pragma GCC unroll 9
    for (int power = degree; power >= 0; power--)
#pragma GCC unroll 4
        for (int w = 0; w < ways; w++) {
            __m256 x = (__m256)(((__v8su)distance[w] & MANTISSA) | BITS_OF_1) - 1;
            __m256 term = look_up_avx2(table[power], _mm256_srli_epi32(distance[w], 23), all_near);
            if (power < degree) term = y[w] * x + term;
            y[w] = term;
        }
}

AVX2 ALWAYS_INLINE void evaluate_avx2(Table table, int degree, int ways, const __m256i *distance,
                                      __m256 *y) {
    __m256i any = distance[0];
    for (int w = 1; w < ways; w++) any |= distance[w];
    if (__builtin_expect(_mm256_testz_si256(any, _mm256_set1_epi32((ROWS - 8) << 23)), 1))
        horner_avx2(table, degree, ways, distance, y, 1);
    else
        horner_avx2(table, degree, ways, distance, y, 0);
}

AVX2 void normal_avx2(const uint32_t *restrict words, size_t count, Transform t,
                      float *restrict out) {
    enum { WAYS = 2 };
    const __m256 low = _mm256_set1_ps(t.low), high = _mm256_set1_ps(t.high);
    for (size_t i = 0; i < count; i += 8 * WAYS) {
        __m256i word[WAYS], distance[WAYS];
        __m256 y[WAYS], lower[WAYS];
        for (int w = 0; w < WAYS; w++) {
            word[w] = _mm256_loadu_si256((void *)(words + i + 8 * w));
            __m256 odd = _mm256_cvtepi32_ps((__m256i)((__v8su)word[w] | 1));
            distance[w] = (__m256i)(BITS_OF_2_TO_31 - (__v8su)odd);
        }
        evaluate_avx2(t.upper, QUANTILE_DEGREE, WAYS, distance, y);
        if (t.lower != t.upper) {
            evaluate_avx2(t.lower, QUANTILE_DEGREE, WAYS, distance, lower);
            for (int w = 0; w < WAYS; w++) y[w] = _mm256_blendv_ps(y[w], lower[w], (__m256)word[w]);
        }
        for (int w = 0; w < WAYS; w++) {
            __m256 value = (__m256)((__v8su)y[w] ^ ((__v8su)word[w] & SIGN)) * t.scale + t.shift;
            _mm256_storeu_ps(out + i + 8 * w, _mm256_min_ps(_mm256_max_ps(value, low), high));
        }
    }
}

AVX2 void erfinv_avx2(const float *restrict in, size_t count, Table table, float *restrict out) {
    const __m256 zero = _mm256_setzero_ps();
    for (; count >= 8; count -= 8, in += 8, out += 8) {
        __m256 value = _mm256_loadu_ps(in), rest = 1 - (__m256)((__v8su)value & ~SIGN);
        __m256i distance = (__m256i)(BITS_OF_1 - (__v8su)rest);
        __m256 ratio;
        evaluate_avx2(table, ERFINV_DEGREE, 1, &distance, &ratio);
        __m256 inside = _mm256_cmp_ps(rest, zero, _CMP_GT_OQ);
        __m256 defined = _mm256_cmp_ps(rest, zero, _CMP_GE_OQ);
        ratio = _mm256_blendv_ps(_mm256_set1_ps(INFINITY), ratio, inside);
        _mm256_storeu_ps(out, _mm256_blendv_ps(_mm256_set1_ps(NAN), ratio * value, defined));
    }
    erfinv(in, count, table, out);
}

AVX2 void to_float16_avx2(const char *restrict in, size_t count, char *restrict out) {
    for (; count >= 8; count -= 8, in += 32, out += 16)
        _mm_storeu_si128((void *)out,
                         _mm256_cvtps_ph(_mm256_loadu_ps((void *)in), _MM_FROUND_TO_NEAREST_INT));
    to_float16(in, count, out);
}

AVX2 void from_float16_avx2(const char *restrict in, size_t count, char *restrict out) {
    for (; count >= 8; count -= 8, in += 16, out += 32)
        _mm256_storeu_ps((void *)out, _mm256_cvtph_ps(_mm_loadu_si128((void *)in)));
    from_float16(in, count, out);
}

AVX2 void uniform_avx2(const uint32_t *restrict words, size_t count, Transform t,
                       float *restrict out) {
    uniform(words, count, t, out);
}

AVX2 void to_bfloat16_avx2(const char *restrict in, size_t count, char *restrict out) {
    to_bfloat16(in, count, out);
}

AVX2 void from_bfloat16_avx2(const char *restrict in, size_t count, char *restrict out) {
    from_bfloat16(in, count, out);
}

static const Variant WITH_AVX2 = {
    "avx2", philox_avx2, philox_avx2_run, uniform_avx2, normal_avx2, erfinv_avx2,
    to_bfloat16_avx2, to_float16_avx2, from_bfloat16_avx2, from_float16_avx2,
};
