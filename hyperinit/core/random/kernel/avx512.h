/* The steps of portable.h for AVX-512. What compilers vectorise well is only compiled again. */

#define AVX512 static __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,f16c")))

/* A word sits in the low half of a 64-bit lane, where the multiplier wants it, and the high half
 * is ignored. Several vectors go through the rounds together to hide the multiplier's latency. */
AVX512 ALWAYS_INLINE void rounds_avx512(int is_run, const uint64_t *restrict blocks, uint64_t first,
                                        size_t count, const uint32_t *restrict key,
                                        uint32_t *restrict words) {
    enum { WAYS = 4, XOR3 = 0x96, LOW_HALVES = 0x5555 };
    const __m512i m0 = _mm512_set1_epi64(PHILOX_M0), m1 = _mm512_set1_epi64(PHILOX_M1);
    const __m512i front = _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11);
    const __m512i back = _mm512_setr_epi64(4, 12, 5, 13, 6, 14, 7, 15);
    __v8du next = first + (__v8du){0, 1, 2, 3, 4, 5, 6, 7};
    for (size_t i = 0; i < count; i += 8 * WAYS) {
        __m512i x0[WAYS], x1[WAYS], x2[WAYS], x3[WAYS];
        for (int w = 0; w < WAYS; w++, next += 8) {
            x0[w] = is_run ? (__m512i)next : _mm512_loadu_si512(blocks + i + 8 * w);
            x1[w] = is_run ? _mm512_set1_epi32(first >> 32) : _mm512_srli_epi64(x0[w], 32);
            x2[w] = _mm512_set1_epi32(key[2]);
            x3[w] = _mm512_set1_epi32(key[3]);
        }
#pragma GCC unroll 10
        for (uint32_t round = 0; round < 10; round++) {
            __m512i k0 = _mm512_set1_epi32(key[0] + round * PHILOX_W0);
            __m512i k1 = _mm512_set1_epi32(key[1] + round * PHILOX_W1);
            /* The last round leaves each product's low word in place: x1 above x0, x3 above x2. */
            __mmask16 lanes = round < 9 ? 0xFFFF : LOW_HALVES;
            for (int w = 0; w < WAYS; w++) {
                __m512i p0 = _mm512_mul_epu32(x0[w], m0), p1 = _mm512_mul_epu32(x2[w], m1);
                __m512i swapped0 = _mm512_shuffle_epi32(p0, _MM_PERM_CDAB);
                __m512i swapped1 = _mm512_shuffle_epi32(p1, _MM_PERM_CDAB);
                x0[w] = _mm512_mask_ternarylogic_epi32(swapped1, lanes, x1[w], k0, XOR3);
                x2[w] = _mm512_mask_ternarylogic_epi32(swapped0, lanes, x3[w], k1, XOR3);
                x1[w] = p1;
                x3[w] = p0;
            }
        }
        for (int w = 0; w < WAYS; w++) {
            uint32_t *to = words + 4 * (i + 8 * w);
            _mm512_storeu_si512(to, _mm512_permutex2var_epi64(x0[w], front, x2[w]));
            _mm512_storeu_si512(to + 16, _mm512_permutex2var_epi64(x0[w], back, x2[w]));
        }
    }
}
DEFINE_PHILOX(AVX512, philox_avx512, rounds_avx512)

/* A table's 32 rows fit in two registers, so looking one up is a single permutation. */
AVX512 inline __m512 look_up_avx512(const float *rows, __m512i row) {
    return _mm512_permutex2var_ps(_mm512_loadu_ps(rows), row, _mm512_loadu_ps(rows + 16));
}

/* Each step waits for the one before, so `ways` vectors take them together. */
AVX512 ALWAYS_INLINE void evaluate_avx512(Table table, int degree, int ways,
                                          const __m512i *distance, __m512 *y) {
#pragma GCC unroll 9
    for (int power = degree; power >= 0; power--)
#pragma GCC unroll 4
        for (int w = 0; w < ways; w++) {
            __m512 x = (__m512)(((__v16su)distance[w] & MANTISSA) | BITS_OF_1) - 1;
            __m512 term = look_up_avx512(table[power], _mm512_srli_epi32(distance[w], 23));
            if (power < degree) term = y[w] * x + term;
            y[w] = term;
        }
}

AVX512 void normal_avx512(const uint32_t *restrict words, size_t count, Transform t,
                          float *restrict out) {
    enum { WAYS = 4 };
    const __m512 low = _mm512_set1_ps(t.low), high = _mm512_set1_ps(t.high);
    for (size_t i = 0; i < count; i += 16 * WAYS) {
        __m512i word[WAYS], distance[WAYS];
        __m512 y[WAYS], lower[WAYS];
        for (int w = 0; w < WAYS; w++) {
            word[w] = _mm512_loadu_si512(words + i + 16 * w);
            __m512 odd = _mm512_cvtepi32_ps((__m512i)((__v16su)word[w] | 1));
            distance[w] = (__m512i)(BITS_OF_2_TO_31 - (__v16su)odd);
        }
        evaluate_avx512(t.upper, QUANTILE_DEGREE, WAYS, distance, y);
        if (t.lower != t.upper) {
            evaluate_avx512(t.lower, QUANTILE_DEGREE, WAYS, distance, lower);
            for (int w = 0; w < WAYS; w++)
                y[w] = _mm512_mask_mov_ps(y[w], _mm512_movepi32_mask(word[w]), lower[w]);
        }
        for (int w = 0; w < WAYS; w++) {
            __m512 value = (__m512)((__v16su)y[w] ^ ((__v16su)word[w] & SIGN)) * t.scale + t.shift;
            _mm512_storeu_ps(out + i + 16 * w, _mm512_min_ps(_mm512_max_ps(value, low), high));
        }
    }
}

AVX512 void erfinv_avx512(const float *restrict in, size_t count, Table table,
                          float *restrict out) {
    const __m512 zero = _mm512_setzero_ps();
    for (; count >= 16; count -= 16, in += 16, out += 16) {
        __m512 value = _mm512_loadu_ps(in), rest = 1 - _mm512_abs_ps(value);
        __m512i distance = (__m512i)(BITS_OF_1 - (__v16su)rest);
        __m512 ratio;
        evaluate_avx512(table, ERFINV_DEGREE, 1, &distance, &ratio);
        __mmask16 inside = _mm512_cmp_ps_mask(rest, zero, _CMP_GT_OQ);
        __mmask16 defined = _mm512_cmp_ps_mask(rest, zero, _CMP_GE_OQ);
        ratio = _mm512_mask_mov_ps(_mm512_set1_ps(INFINITY), inside, ratio);
        _mm512_storeu_ps(out, _mm512_mask_mov_ps(_mm512_set1_ps(NAN), defined, ratio * value));
    }
    erfinv(in, count, table, out);
}

AVX512 void uniform_avx512(const uint32_t *restrict words, size_t count, Transform t,
                           float *restrict out) {
    uniform(words, count, t, out);
}

AVX512 void to_bfloat16_avx512(const char *restrict in, size_t count, char *restrict out) {
    to_bfloat16(in, count, out);
}

static const Variant WITH_AVX512 = {
    "avx512", philox_avx512, philox_avx512_run, uniform_avx512, normal_avx512, erfinv_avx512,
    to_bfloat16_avx512, to_float16_avx2, from_bfloat16_avx2, from_float16_avx2,
};
