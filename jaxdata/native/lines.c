// The inner loops of resizing, which apply a filter to lines (rows) of pixels. Where the processor
// has AVX2, vector code computes most of a line and plain C computes the remainder. Both use the
// same integer arithmetic, so the result is the same on every processor. `lines_avx512.c` has a
// faster form of the horizontal pass.
#include "lines.h"

#include <string.h>

#include "cpu.h"

#ifdef __x86_64__
// Multiplies each pair of 16-bit pixel values by the two weights, and adds it to its 32-bit sum.
AVX2 INLINE __m256i weigh(__m256i sum, __m256i pairs, const int16_t *two_weights) {
  int32_t both;
  memcpy(&both, two_weights, sizeof both);
  return _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi32(both)));
}

// Turns four vectors of fixed-point sums into one vector of pixel values, clamped to 0..255.
AVX2 INLINE __m256i pixel_values(__m256i a, __m256i b, __m256i c, __m256i d) {
  return _mm256_packus_epi16(
      _mm256_packs_epi32(_mm256_srai_epi32(a, SHIFT), _mm256_srai_epi32(b, SHIFT)),
      _mm256_packs_epi32(_mm256_srai_epi32(c, SHIFT), _mm256_srai_epi32(d, SHIFT)));
}

// Adds `count` taps, from tap `k` on, to the red, green and blue sums of four output pixels from
// `i` on. `count` is 2 or 4, since one load holds four input pixels. The low half of each vector
// holds the sums of the line `upper`, and the high half those of `lower`.
AVX2 INLINE void add_taps(__m256i sums[4], const uint8_t *upper, const uint8_t *lower, Filter f,
                          int64_t i, int64_t k, int count) {
  const __m256i first_pair = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
  const __m256i second_pair = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1));
  for (int n = 0; n < 4; n++) {
    int64_t at = 3 * (f.first[i + n] + k);
    const int16_t *weights = f.weights + (i + n) * f.taps + k;
    __m256i both = _mm256_inserti128_si256(
        _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)(upper + at))),
        _mm_loadu_si128((const __m128i *)(lower + at)), 1);
    sums[n] = weigh(sums[n], _mm256_shuffle_epi8(both, first_pair), weights);
    if (count == 4) sums[n] = weigh(sums[n], _mm256_shuffle_epi8(both, second_pair), weights + 2);
  }
}

// Filters two RGB lines, four output pixels at a time, and returns how many pixels it wrote to
// each.
AVX2 INLINE int rgb_pixels(uint8_t *const to[2], const uint8_t *const from[2], Filter f, int taps) {
  const __m256i tight = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1));
  const uint8_t *upper = from[0], *lower = from[1];
  uint8_t *to_upper = to[0], *to_lower = to[1];
  int64_t i = 0;
  f.taps = taps;  // The compiler then knows the value wherever `wide_across` passes a constant.
  for (; i + 4 <= f.size; i += 4) {
    __m256i half = _mm256_set1_epi32(WHOLE / 2), sums[] = {half, half, half, half};
    for (int64_t k = 0; k + 4 <= taps; k += 4) add_taps(sums, upper, lower, f, i, k, 4);
    if (taps % 4) add_taps(sums, upper, lower, f, i, taps - 2, 2);
    __m256i four = _mm256_shuffle_epi8(pixel_values(sums[0], sums[1], sums[2], sums[3]), tight);
    _mm_storeu_si128((__m128i *)(to_upper + 3 * i), _mm256_castsi256_si128(four));
    _mm_storeu_si128((__m128i *)(to_lower + 3 * i), _mm256_extracti128_si256(four, 1));
  }
  return i;
}

// The vector part of `across`. Passing the common numbers of taps as constants lets the compiler
// unroll their loops.
AVX2 static int wide_across(uint8_t *const to[2], const uint8_t *const from[2], Filter f) {
  switch (f.taps) {
    case 2:
      return rgb_pixels(to, from, f, 2);
    case 4:
      return rgb_pixels(to, from, f, 4);
    case 6:
      return rgb_pixels(to, from, f, 6);
    case 8:
      return rgb_pixels(to, from, f, 8);
    case 10:
      return rgb_pixels(to, from, f, 10);
    case 12:
      return rgb_pixels(to, from, f, 12);
    default:
      return rgb_pixels(to, from, f, f.taps);
  }
}

// The vector part of `down`. It works on 32 bytes at a time, and returns how many it wrote.
AVX2 static int64_t wide_down(uint8_t *to, const uint8_t *from, const int16_t *weights, int taps,
                              int64_t bytes) {
  int64_t i = 0, stride = bytes + SLACK;
  for (; i + 32 <= bytes; i += 32) {
    __m256i zero = _mm256_setzero_si256(), a = _mm256_set1_epi32(WHOLE / 2), b = a, c = a, d = a;
    for (int k = 0; k < taps; k += 2) {
      __m256i upper = _mm256_loadu_si256((const __m256i *)(from + k * stride + i));
      __m256i lower = _mm256_loadu_si256((const __m256i *)(from + (k + 1) * stride + i));
      __m256i left = _mm256_unpacklo_epi8(upper, lower), right = _mm256_unpackhi_epi8(upper, lower);
      a = weigh(a, _mm256_unpacklo_epi8(left, zero), weights + k);
      b = weigh(b, _mm256_unpackhi_epi8(left, zero), weights + k);
      c = weigh(c, _mm256_unpacklo_epi8(right, zero), weights + k);
      d = weigh(d, _mm256_unpackhi_epi8(right, zero), weights + k);
    }
    _mm256_storeu_si256((__m256i *)(to + i), pixel_values(a, b, c, d));
  }
  return i;
}
#endif

// Returns the weighted sum of `taps` pixel values that lie `step` bytes apart, rounded and clamped.
static inline uint8_t weighted(const uint8_t *from, int64_t step, const int16_t *weights,
                               int taps) {
  int sum = WHOLE / 2;
  for (int k = 0; k < taps; k++) sum += weights[k] * from[k * step];
  return sum < 0 ? 0 : sum >> SHIFT > 255 ? 255 : sum >> SHIFT;
}

void across(uint8_t *const to[2], const uint8_t *const from[2], Filter f, int channels) {
  int64_t i = 0;
#ifdef __x86_64__
  if (f.groups) return across_in_groups(to, from, f, channels);
  if (jaxdata_use_avx2 && channels == 3) i = wide_across(to, from, f);
#endif
  for (; i < f.size; i++)
    for (int line = 0; line < 2; line++)
      for (int c = 0; c < channels; c++)
        to[line][i * channels + c] = weighted(from[line] + (int64_t)f.first[i] * channels + c,
                                              channels, f.weights + i * f.taps, f.taps);
}

void down(uint8_t *to, const uint8_t *lines, Filter f, int place, int64_t bytes) {
  const uint8_t *from = lines + f.first[place] * (bytes + SLACK);
  const int16_t *weights = f.weights + (int64_t)place * f.taps;
  int64_t i = 0;
#ifdef __x86_64__
  if (jaxdata_use_avx2) i = wide_down(to, from, weights, f.taps, bytes);
#endif
  for (; i < bytes; i++) to[i] = weighted(from + i, bytes + SLACK, weights, f.taps);
}
