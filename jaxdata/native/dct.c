// JPEG's inverse DCT, with the rounding of libjpeg's accurate integer method, and a smaller one.
#include <string.h>

#include "cpu.h"
#include "jpeg.h"
#include "resize.h"

// That method factors the transform into few multiplications by rounded 13-bit constants.
// Multiplied out, output `i` and output `7 - i` are the sum and the difference of two dot products:
// of EVEN[i] with the inputs 0, 4, 2 and 6, and of ODD[i] with the inputs 1, 3, 5 and 7.
static const int16_t EVEN[4][4] = {{8192, 8192, 10703, 4433},
                                   {8192, -8192, 4433, -10704},
                                   {8192, -8192, -4433, 10704},
                                   {8192, 8192, -10703, -4433}};
static const int16_t ODD[4][4] = {{11363, 9633, 6437, 2260},
                                  {9633, -2259, -11362, -6436},
                                  {6437, -11362, 2261, 9633},
                                  {2260, -6436, 9633, -11363}};
// The pass over the columns keeps two more bits, and that over the rows also divides by 8.
enum { FIRST_SHIFT = 11, SECOND_SHIFT = 18 };

static void transform(int16_t *v, int step, int shift) {
  int64_t in[8];
  for (int i = 0; i < 8; i++) in[i] = v[i * step];
  for (int i = 0; i < 4; i++) {
    const int16_t *e = EVEN[i], *o = ODD[i];
    int64_t even = e[0] * in[0] + e[1] * in[4] + e[2] * in[2] + e[3] * in[6] + (1 << (shift - 1));
    int64_t odd = o[0] * in[1] + o[1] * in[3] + o[2] * in[5] + o[3] * in[7];
    v[i * step] = clamp((even + odd) >> shift, INT16_MIN, INT16_MAX);
    v[(7 - i) * step] = clamp((even - odd) >> shift, INT16_MIN, INT16_MAX);
  }
}

static void plain_dct(uint8_t *const to[2], int64_t stride, int16_t *v, const int16_t *quantizers) {
  for (int i = 0; i < 128; i++) v[i] *= quantizers[i];
  for (int column = 0; column < 16; column++) transform(v + column, 16, FIRST_SHIFT);
  for (int line = 0; line < 16; line++) {
    transform(v + 8 * line, 1, SECOND_SHIFT);
    for (int x = 0; x < 8; x++)
      to[line % 2][line / 2 * stride + x] = clamp(v[8 * line + x] + 128, 0, 255);
  }
  memset(v, 0, 128 * sizeof *v);
}

#ifdef __x86_64__
// Multiplies each pair of 16-bit values by two constants, and adds the products.
AVX2 INLINE __m256i dot(__m256i pairs, const int16_t *constants) {
  uint32_t both = (uint16_t)constants[0] | (uint32_t)(uint16_t)constants[1] << 16;
  return _mm256_madd_epi16(pairs, _mm256_set1_epi32(both));
}

// Transforms the columns of two blocks, which are the two halves of eight vectors.
AVX2 INLINE void transform_columns(__m256i v[8], int shift, int addend) {
  __m256i made[2][8];
  for (int half = 0; half < 2; half++) {
#define PAIRS(a, b) (half ? _mm256_unpackhi_epi16(v[a], v[b]) : _mm256_unpacklo_epi16(v[a], v[b]))
    __m256i p04 = PAIRS(0, 4), p26 = PAIRS(2, 6), p13 = PAIRS(1, 3), p57 = PAIRS(5, 7);
    __m256i rounding = _mm256_set1_epi32((2 * addend + 1) << (shift - 1)), even[4];
    for (int i = 0; i < 2; i++) {
      __m256i outer = _mm256_add_epi32(dot(p04, EVEN[i]), rounding), inner = dot(p26, EVEN[i] + 2);
      even[i] = _mm256_add_epi32(outer, inner), even[3 - i] = _mm256_sub_epi32(outer, inner);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
      __m256i odd = _mm256_add_epi32(dot(p13, ODD[i]), dot(p57, ODD[i] + 2));
      made[half][i] = _mm256_srai_epi32(_mm256_add_epi32(even[i], odd), shift);
      made[half][7 - i] = _mm256_srai_epi32(_mm256_sub_epi32(even[i], odd), shift);
    }
  }
  for (int i = 0; i < 8; i++) v[i] = _mm256_packs_epi32(made[0][i], made[1][i]);
}

// Interleaving the first half of the vectors with the second, three times over, transposes them.
#define TRANSPOSE(v, count, type)                                        \
  for (int round = 0; round < 3; round++) {                              \
    __m256i old[count];                                                  \
    for (int i = 0; i < count; i++) old[i] = v[i];                       \
    for (int i = 0; i < count / 2; i++) {                                \
      v[2 * i] = _mm256_unpacklo_##type(old[i], old[i + count / 2]);     \
      v[2 * i + 1] = _mm256_unpackhi_##type(old[i], old[i + count / 2]); \
    }                                                                    \
  }

AVX2 static void avx2_dct(uint8_t *const to[2], int64_t stride, __m256i *rows,
                          const __m256i *quantizers) {
  __m256i v[8];
  for (int i = 0; i < 8; i++) {
    v[i] = _mm256_mullo_epi16(rows[i], quantizers[i]);
    rows[i] = _mm256_setzero_si256();
  }
  transform_columns(v, FIRST_SHIFT, 0);
  TRANSPOSE(v, 8, epi16)
  transform_columns(v, SECOND_SHIFT, 128);
  for (int i = 0; i < 4; i++) v[i] = _mm256_packus_epi16(v[2 * i], v[2 * i + 1]);
  TRANSPOSE(v, 4, epi8)
  uint8_t *first = to[0], *second = to[1];
  for (int i = 0; i < 4; i++, first += 2 * stride, second += 2 * stride) {
    __m128i low = _mm256_castsi256_si128(v[i]), high = _mm256_extracti128_si256(v[i], 1);
    memcpy(first, &low, 8), memcpy(first + stride, (char *)&low + 8, 8);
    memcpy(second, &high, 8), memcpy(second + stride, (char *)&high + 8, 8);
  }
}
#endif

// Four values of each block of a pair.
typedef float Floats __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32), may_alias));
typedef int16_t Shorts __attribute__((vector_size(16), may_alias));
typedef int64_t Halves __attribute__((vector_size(16)));

// `MEANS[n - 1 + x][u]` is the mean of the cosine of frequency `u` over the part `x` of a block's
// side that is cut into `n` parts.
static const float MEANS[15][4] = {
    {.353553f},
    {.353553f, .320364f},
    {.353553f, -.320364f},
    {.353553f, .453064f, .326641f, .159095f},
    {.353553f, .187665f, -.326641f, -.384089f},
    {.353553f, -.187665f, -.326641f, .384089f},
    {.353553f, -.453064f, .326641f, -.159095f},
    {.353553f, .490393f, .461940f, .415735f},
    {.353553f, .415735f, .191342f, -.097545f},
    {.353553f, .277785f, -.191342f, -.490393f},
    {.353553f, .097545f, -.461940f, -.277785f},
    {.353553f, -.097545f, -.461940f, .277785f},
    {.353553f, -.277785f, -.191342f, .490393f},
    {.353553f, -.415735f, .191342f, .097545f},
    {.353553f, -.490393f, .461940f, -.415735f}};

// Rounds down, clamps to 0..255, and writes the first `count` values of each block.
INLINE void store_samples(uint8_t *first, uint8_t *second, const Floats *values, int count) {
  union {
    Ints all;
    Halves of[2];
  } whole = {__builtin_convertvector(*values, Ints)};
#ifdef __x86_64__
  __m128i shorts = _mm_packs_epi32((__m128i)whole.of[0], (__m128i)whole.of[1]);
  uint64_t bytes = _mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts)), upper = bytes >> 32;
  memcpy(first, &bytes, count), memcpy(second, &upper, count);
#else
  for (int x = 0; x < count; x++)
    first[x] = clamp(whole.all[x], 0, 255), second[x] = clamp(whole.all[4 + x], 0, 255);
#endif
}

// Gives the means over the parts of two blocks, from their lowest frequencies.
INLINE void reduced_dct(uint8_t *first, uint8_t *second, int64_t stride, const Shorts *v,
                        const Shorts *quantizers, int high, int wide) {
  int rows = high < 4 ? high : 4, columns = wide < 4 ? wide : 4;
  Floats in[4];
  for (int i = 0; i < rows; i++) {
    Halves a = (Halves)(v[2 * i] * quantizers[2 * i]);
    Halves b = (Halves)(v[2 * i + 1] * quantizers[2 * i + 1]);
    Shorts s = (Shorts)(Halves){a[0], b[0]};
    in[i] = __builtin_convertvector((Ints){s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7]}, Floats);
  }
  for (int y = 0; y < high; y++) {
    Floats line = MEANS[high - 1 + y][0] * in[0];
    for (int i = 1; i < rows; i++) line += MEANS[high - 1 + y][i] * in[i];
    for (int x = 0; x < wide; x += 4) {
      const float(*m)[4] = MEANS + wide - 1 + x;
      Floats sum = (Floats){0} + 128.5f;
#pragma GCC unroll 4
      for (int u = 0; u < columns; u++)
        sum += (Floats){line[u], line[u], line[u], line[u],
                        line[4 + u], line[4 + u], line[4 + u], line[4 + u]} *
               (Floats){m[0][u], m[1][u], m[2][u], m[3][u], m[0][u], m[1][u], m[2][u], m[3][u]};
      store_samples(first + y * stride + x, second + y * stride + x, &sum, columns);
    }
  }
}

VECTORIZED(reduced_pair,
           (uint8_t *const to[2], int64_t stride, int16_t *v, const int16_t *q, int high, int wide),
           (to, stride, v, q, high, wide)) {
  // With constant sizes, the compiler unrolls the loops.
#define SIZE(h, w)                                                           \
  case 8 * h + w:                                                            \
    reduced_dct(to[0], to[1], stride, (Shorts *)v, (const Shorts *)q, h, w); \
    break;
  switch (8 * high + wide) { SIZE(1, 1) SIZE(1, 2) SIZE(2, 2) SIZE(2, 4) SIZE(4, 4) SIZE(4, 8) }
  // As a call of memset, this would take as long as the transform.
  for (int i = 0; i < 16; i++) ((volatile Shorts *)v)[i] = (Shorts){0};
}

void inverse_dct(uint8_t *const to[2], int64_t stride, BlockPair *pair, const BlockPair *quantizers,
                 int high, int wide) {
  if (high < 8) return reduced_pair(to, stride, pair->values, quantizers->values, high, wide);
#ifdef __x86_64__
  if (jaxdata_use_avx2)
    return avx2_dct(to, stride, (__m256i *)pair->values, (const __m256i *)quantizers->values);
#endif
  plain_dct(to, stride, pair->values, quantizers->values);
}
