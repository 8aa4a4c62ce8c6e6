// The horizontal pass of a resize, for processors that can permute bytes across two 64-byte
// vectors. A group of 16 output values is made at a time, from one window of 128 input bytes, so
// any number of channels fills the vectors. The sums are the same as those of `lines.c`.
#include <stdlib.h>
#include <string.h>

#include "cpu.h"
#include "lines.h"

#ifdef __x86_64__
enum { GROUP = 16 };

// One group's share of a filter. The groups lie one after another, each with all its weights.
typedef struct {
  _Alignas(64) int64_t window;  // Where the window starts in the line.
  // For each value, the places in the window of its first two taps, as two 16-bit numbers.
  _Alignas(64) int32_t places[GROUP];
  int32_t weights[][GROUP];  // For each pair of taps and each value, the two weights.
} Group;

static int64_t group_bytes(Filter f) { return sizeof(Group) + f.taps / 2 * sizeof(int32_t[GROUP]); }

void *grouped(Filter f, int channels) {
  if (!jaxdata_use_avx512 || (int64_t)f.taps * channels > WINDOW) return NULL;
  int64_t count = ((int64_t)f.size * channels + GROUP - 1) / GROUP, pixel = 0, channel = 0;
  uint8_t *groups = aligned_alloc(64, count * group_bytes(f));
  for (int64_t i = 0; groups && i < count; i++) {
    Group *group = (Group *)(groups + i * group_bytes(f));
    group->window = (int64_t)f.first[pixel] * channels;
    for (int n = 0; n < GROUP; n++) {
      int64_t place = (int64_t)f.first[pixel] * channels + channel - group->window;
      if (place + (f.taps - 1) * channels >= WINDOW) return free(groups), NULL;
      group->places[n] = place | (place + channels) << 16;
      for (int k = 0; k < f.taps / 2; k++)
        memcpy(&group->weights[k][n], f.weights + pixel * f.taps + 2 * k, sizeof(int32_t));
      // The last group is filled up by repeating the last pixel, which lands in the line's SLACK.
      if (++channel == channels) channel = 0, pixel += pixel + 1 < f.size;
    }
  }
  return groups;
}

AVX512 void across_in_groups(uint8_t *const to[2], const uint8_t *const from[2], Filter f,
                             int channels) {
  const __mmask64 low_bytes = 0x5555555555555555;
  const __m512i next_pair = _mm512_set1_epi16(2 * channels);
  const __m512i by_line = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 0, 0, 0, 0, 0, 0, 0, 0);
  const uint8_t *upper = from[0], *lower = from[1], *at = f.groups;
  uint8_t *to_upper = to[0], *to_lower = to[1];
  for (int64_t i = 0; i < (int64_t)f.size * channels; i += GROUP, at += group_bytes(f)) {
    const Group *group = (const Group *)at;
    const uint8_t *one = upper + group->window, *other = lower + group->window;
    __m512i a = _mm512_loadu_si512(one), a_end = _mm512_loadu_si512(one + 64);
    __m512i b = _mm512_loadu_si512(other), b_end = _mm512_loadu_si512(other + 64);
    __m512i places = _mm512_load_si512(group->places);
    __m512i a_sums = _mm512_set1_epi32(WHOLE / 2), b_sums = a_sums;
    for (int k = 0; k < f.taps / 2; k++, places = _mm512_add_epi16(places, next_pair)) {
      __m512i weights = _mm512_load_si512(group->weights[k]);
      __m512i a_pairs = _mm512_maskz_permutex2var_epi8(low_bytes, a, places, a_end);
      __m512i b_pairs = _mm512_maskz_permutex2var_epi8(low_bytes, b, places, b_end);
      a_sums = _mm512_dpwssd_epi32(a_sums, a_pairs, weights);
      b_sums = _mm512_dpwssd_epi32(b_sums, b_pairs, weights);
    }
    __m512i words =
        _mm512_packs_epi32(_mm512_srai_epi32(a_sums, SHIFT), _mm512_srai_epi32(b_sums, SHIFT));
    __m512i both = _mm512_permutexvar_epi32(by_line, _mm512_packus_epi16(words, words));
    _mm_storeu_si128((__m128i *)(to_upper + i), _mm512_castsi512_si128(both));
    _mm_storeu_si128((__m128i *)(to_lower + i), _mm512_extracti32x4_epi32(both, 1));
  }
}
#else
void *grouped(Filter f, int channels) { return NULL; }
#endif
