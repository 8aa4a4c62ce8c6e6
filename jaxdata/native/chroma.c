// Upsamples a JPEG's chroma and converts its pixels to RGB, with the rounding of libjpeg.
#include "cpu.h"
#include "jpeg.h"
#include "resize.h"

// What is added before an interpolated sample is rounded, for an even or an odd column.
INLINE int rounding(Lines lines, int side) { return lines.shared == 4 ? 8 - side : 4 + 4 * side; }

// Along a subsampled axis, a pixel's chroma is 3/4 of the nearest sample and 1/4 of the next.
INLINE int upsampled(Lines lines, int c, int64_t x) {
  int64_t own = x / 2, other = own + (x % 2 ? 1 : -1);
  const uint8_t *near = lines.near[c], *far = lines.far[c];
  if (lines.shared == 1) return near[x] - 128;
  int sum = 9 * near[own] + 3 * (far[own] + near[other]) + far[other];
  return ((sum + rounding(lines, x % 2)) >> 4) - 128;
}

static void plain_line(uint8_t *to, Lines lines, int64_t count) {
  for (int64_t x = 0; x < count; x++, to += 3) {
    int luma = lines.luma[x], blue = upsampled(lines, 0, x), red = upsampled(lines, 1, x);
    to[0] = clamp(luma + ((91881 * red + 32768) >> 16), 0, 255);
    to[1] = clamp(luma + ((-22554 * blue - 46802 * red + 32768) >> 16), 0, 255);
    to[2] = clamp(luma + ((116130 * blue + 32768) >> 16), 0, 255);
  }
}

#ifdef __x86_64__
AVX2 INLINE __m256i widened(const uint8_t *at) {
  return _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)at));
}

// The vertical part of the upsampling, for 16 samples.
AVX2 INLINE __m256i column_sums(Lines lines, int c, int64_t at) {
  __m256i near = _mm256_mullo_epi16(widened(lines.near[c] + at), _mm256_set1_epi16(3));
  return _mm256_add_epi16(near, widened(lines.far[c] + at));
}

// Converts 16 pixels. The whole multiples of the chroma are added apart, so that the remaining
// factors fit in 16 bits. These give the plain code's result for every value.
AVX2 INLINE void convert(__m256i rgb[3], __m256i luma, __m256i blue, __m256i red) {
  __m256i factors = _mm256_set1_epi32(18734 << 16 | (uint16_t)-22554);
  __m256i half = _mm256_set1_epi32(32768);
  __m256i low =
      _mm256_add_epi32(_mm256_madd_epi16(_mm256_unpacklo_epi16(blue, red), factors), half);
  __m256i high =
      _mm256_add_epi32(_mm256_madd_epi16(_mm256_unpackhi_epi16(blue, red), factors), half);
  rgb[0] = _mm256_add_epi16(_mm256_add_epi16(luma, red),
                            _mm256_mulhrs_epi16(red, _mm256_set1_epi16(13173)));
  rgb[1] =
      _mm256_add_epi16(_mm256_sub_epi16(luma, red),
                       _mm256_packs_epi32(_mm256_srai_epi32(low, 16), _mm256_srai_epi32(high, 16)));
  rgb[2] = _mm256_add_epi16(_mm256_add_epi16(luma, _mm256_add_epi16(blue, blue)),
                            _mm256_mulhrs_epi16(blue, _mm256_set1_epi16(-7471)));
}

// `picks[part][c]` takes what channel `c` adds to each third of 16 interleaved pixels, from a
// vector that has the eight even pixels and then the eight odd ones.
static _Alignas(32) int8_t picks[3][3][32];

__attribute__((constructor)) static void fill_picks(void) {
  for (int at = 0; at < 48; at++)
    for (int c = 0, pixel = at / 3; c < 3; c++)
      picks[at / 16][c][at % 16] = picks[at / 16][c][16 + at % 16] =
          at % 3 == c ? pixel / 2 + pixel % 2 * 8 : -1;
}

AVX2 static void avx2_line(uint8_t *to, Lines lines, int64_t count) {
  for (int64_t x = 0; x < count; x += 32, to += 96) {
    __m256i chroma[2][2], even[3], odd[3], rgb[3];
    for (int c = 0; c < 2 && lines.shared == 1; c++) {
      __m256i own = _mm256_loadu_si256((const __m256i *)(lines.near[c] + x));
      own = _mm256_xor_si256(own, _mm256_set1_epi8(-128));
      chroma[0][c] = _mm256_srai_epi16(_mm256_slli_epi16(own, 8), 8);
      chroma[1][c] = _mm256_srai_epi16(own, 8);
    }
    for (int c = 0; c < 2 && lines.shared != 1; c++) {
      __m256i own = _mm256_mullo_epi16(column_sums(lines, c, x / 2), _mm256_set1_epi16(3));
      for (int side = 0; side < 2; side++) {
        __m256i sum = _mm256_add_epi16(own, column_sums(lines, c, x / 2 + 2 * side - 1));
        sum = _mm256_add_epi16(sum, _mm256_set1_epi16(rounding(lines, side) - 128 * 16));
        chroma[side][c] = _mm256_srai_epi16(sum, 4);
      }
    }
    __m256i luma = _mm256_loadu_si256((const __m256i *)(lines.luma + x));
    convert(even, _mm256_and_si256(luma, _mm256_set1_epi16(255)), chroma[0][0], chroma[0][1]);
    convert(odd, _mm256_srli_epi16(luma, 8), chroma[1][0], chroma[1][1]);
    for (int c = 0; c < 3; c++) rgb[c] = _mm256_packus_epi16(even[c], odd[c]);
    for (int part = 0; part < 3; part++) {
      __m256i made = _mm256_setzero_si256();
      for (int c = 0; c < 3; c++)
        made = _mm256_or_si256(made, _mm256_shuffle_epi8(rgb[c], *(const __m256i *)picks[part][c]));
      _mm256_storeu2_m128i((__m128i *)(to + 48 + 16 * part), (__m128i *)(to + 16 * part), made);
    }
  }
}
#endif

void convert_line(uint8_t *to, Lines lines, int64_t count) {
#ifdef __x86_64__
  if (jaxdata_use_avx2) return avx2_line(to, lines, count);
#endif
  plain_line(to, lines, count);
}
