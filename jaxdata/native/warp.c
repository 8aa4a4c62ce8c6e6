// Pillow's affine transform. `ops/_math/warp.py` is the JAX implementation.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "layouts.h"
#include "pixels.h"
#include "resize.h"

// The input is copied with its edge repeated BORDER times, so that no read needs a check. A read
// may take up to SLACK bytes that it does not use. Lines are made in runs of RUN pixels.
enum { BORDER = 2, SLACK = 16, RUN = 256 };

typedef struct {
  const uint8_t *origin;  // The pixel (0, 0).
  int64_t line, channels;
} Padded;

// Interpolation adds three weighted differences to the pixel before the sample: that to the next
// pixel, and those before and after it. A flat area thus stays exactly as it is.
typedef struct {
  float rise, early, late;
} Weights;

INLINE Weights weights_at(float t, float cubic) {
  float bend = cubic * t * (1 - t);
  return (Weights){t, bend * (1 - t), -bend * t};
}

// This is a macro so that it serves floats and vectors alike.
#define INTERPOLATE(before, start, end, after, w_rise, w_early, w_late) \
  ((start) + ((w_rise) * ((end) - (start)) +                            \
              ((w_early) * ((start) - (before)) + (w_late) * ((after) - (end)))))

INLINE float sample(const uint8_t *at, int64_t step, Weights w) {
  return INTERPOLATE(at[-step], at[0], at[step], at[2 * step], w.rise, w.early, w.late);
}

// Where the pixels of a run are read from. Each list has an entry for each pixel.
typedef struct {
  int32_t left[RUN], top[RUN];
  float across[3][RUN], down[3][RUN];
} Samples;

INLINE float coordinate(const float *m, int x, float down) {
  return m[0] * (x + 0.5f) + m[1] * down + m[2];
}

// `shift` is 0.5 for the pixel before each sample, or 0 for the pixel that holds it.
VECTORIZED(locate_samples,
           (Samples *restrict s, const float *m, int first, int count, float down, float shift,
            float cubic),
           (s, m, first, count, down, shift, cubic)) {
  for (int i = 0; i < count; i++) {
    float x = coordinate(m, first + i, down) - shift,
          y = coordinate(m + 3, first + i, down) - shift;
    int left = (int)x - (x < (int)x), top = (int)y - (y < (int)y);
    Weights h = weights_at(x - left, cubic), v = weights_at(y - top, cubic);
    s->left[i] = left, s->top[i] = top;
    s->across[0][i] = h.rise, s->across[1][i] = h.early, s->across[2][i] = h.late;
    s->down[0][i] = v.rise, s->down[1][i] = v.early, s->down[2][i] = v.late;
  }
}

INLINE const uint8_t *pixel_of(Padded from, const Samples *s, int i) {
  return from.origin + s->top[i] * from.line + s->left[i] * from.channels;
}

static void sample_plain(uint8_t *to, Padded from, const Samples *s, int first, int count) {
  for (int i = first; i < count; i++)
    for (int c = 0; c < from.channels; c++) {
      Weights v = {s->down[0][i], s->down[1][i], s->down[2][i]};
      float p[4];
      for (int k = 0; k < 4; k++)
        p[k] = sample(pixel_of(from, s, i) + (k - 1) * from.channels + c, from.line, v);
      to[i * from.channels + c] = truncated(
          INTERPOLATE(p[0], p[1], p[2], p[3], s->across[0][i], s->across[1][i], s->across[2][i]));
    }
}

#ifdef __x86_64__
// Returns a weight of the pixel `i` in the low half of a vector, and that of the next in the high.
AVX2 INLINE __m256 of_both(const float *weights, int i) {
  return _mm256_blend_ps(_mm256_set1_ps(weights[i]), _mm256_set1_ps(weights[i + 1]), 0xF0);
}

// Samples two pixels at a time, one in each half of a vector. Returns how many it has written.
AVX2 static int sample_avx2(uint8_t *to, Padded from, const Samples *s, int count) {
  int i = 0, channels = from.channels;
  __m256i spread[4];  // Each picks the channels of one pixel from a line of four.
  for (int k = 0; k < 4; k++)
    spread[k] = _mm256_add_epi32(_mm256_set1_epi32((int)0x80808000 + k * channels),
                                 _mm256_setr_epi32(0, 1, 2, 3, 0, 1, 2, 3));
  // Each store has four bytes, so the last pixels are left to the plain code.
  for (; (count - i - 1) * channels >= 4; i += 2) {
    const uint8_t *a = pixel_of(from, s, i) - channels, *b = pixel_of(from, s, i + 1) - channels;
    __m256i lines[4];
    for (int k = 0; k < 4; k++)
      lines[k] = _mm256_loadu2_m128i((const __m128i *)(b + (k - 1) * from.line),
                                     (const __m128i *)(a + (k - 1) * from.line));
    __m256 rise = of_both(s->down[0], i), early = of_both(s->down[1], i);
    __m256 late = of_both(s->down[2], i), p[4];
    for (int k = 0; k < 4; k++) {
      __m256 v[4];
      for (int y = 0; y < 4; y++)
        v[y] = _mm256_cvtepi32_ps(_mm256_shuffle_epi8(lines[y], spread[k]));
      p[k] = INTERPOLATE(v[0], v[1], v[2], v[3], rise, early, late);
    }
    __m256i made =
        _mm256_cvttps_epi32(INTERPOLATE(p[0], p[1], p[2], p[3], of_both(s->across[0], i),
                                        of_both(s->across[1], i), of_both(s->across[2], i)));
    made = _mm256_packs_epi32(made, made);
    made = _mm256_packus_epi16(made, made);
    int32_t first = _mm256_extract_epi32(made, 0), second = _mm256_extract_epi32(made, 4);
    memcpy(to + i * channels, &first, 4);
    memcpy(to + (i + 1) * channels, &second, 4);
  }
  return i;
}
#endif

// Interpolates `count` adjacent values along one axis, all with the same weights.
VECTORIZED(sample_line,
           (uint8_t *restrict to, const uint8_t *from, int64_t count, int64_t step, Weights w),
           (to, from, count, step, w)) {
  for (int64_t i = 0; i < count; i++) to[i] = truncated(sample(from + i, step, w));
}

// Makes the `count` pixels from `first` on of one line. All of their samples are in the image.
static void warp_line(uint8_t *to, Padded from, int code, const float *m, int first, int count,
                      float down) {
  float cubic = code == BICUBIC;
  if (code != NEAREST && m[0] == 1 && m[3] == 0) {
    // Translations and horizontal shears move the line as a whole, and along one axis only.
    double x = first + (double)m[1] * down + m[2], y = (double)m[4] * down + m[5] - 0.5;
    float dx = x - floor(x), dy = y - floor(y);
    const uint8_t *at =
        from.origin + (int64_t)floor(y) * from.line + (int64_t)floor(x) * from.channels;
    if (!dx || !dy)
      return sample_line(to, at, count * from.channels, dy ? from.line : from.channels,
                         weights_at(dx + dy, cubic));
  }
  for (Samples s; count > 0; first += RUN, count -= RUN, to += RUN * from.channels) {
    int run = count < RUN ? count : RUN, done = 0;
    locate_samples(&s, m, first, run, down, code == NEAREST ? 0 : 0.5f, cubic);
    if (code == NEAREST)
      for (; done < run; done++) {
        const uint8_t *pixel = pixel_of(from, &s, done);
        if (from.channels == 3)
          memcpy(to + 3 * done, pixel, 3);
        else
          to[done] = *pixel;
      }
#ifdef __x86_64__
    if (jaxdata_use_avx2 && code != NEAREST) done = sample_avx2(to, from, &s, run);
#endif
    sample_plain(to, from, &s, done, run);
    if (count <= RUN) break;
  }
}

static bool is_inside(Image image, const float *m, int column, float down) {
  float x = coordinate(m, column, down), y = coordinate(m + 3, column, down);
  return x >= 0 && x < image.width && y >= 0 && y < image.height;
}

bool warp(Image image, int code, const float matrix[6], const uint8_t *fill) {
  int64_t step = image.channels, line = image.line + 2 * BORDER * step;
  int64_t size = (image.height + 2 * BORDER) * line + SLACK;
  uint8_t *copy = malloc(size + image.line), *filled = copy + size;
  if (!copy) return false;
  for (int64_t x = 0; x < image.width; x++) memcpy(filled + x * step, fill, step);
  for (int64_t y = -BORDER; y < image.height + BORDER; y++) {
    uint8_t *to = copy + (y + BORDER) * line + BORDER * step;
    memcpy(to, image.pixels + clamp(y, 0, image.height - 1) * image.line, image.line);
    for (int64_t i = 0; i < BORDER * step; i++)
      to[-1 - i] = to[step - 1 - i], to[image.line + i] = to[image.line - step + i];
  }
  Padded from = {copy + BORDER * (line + step), line, step};
  for (int64_t y = 0; y < image.height; y++) {
    // The samples of a line lie on a straight line, so those in the image are adjacent.
    int first = 0, end = image.width;
    while (first < end && !is_inside(image, matrix, first, y + 0.5f)) first++;
    while (first < end && !is_inside(image, matrix, end - 1, y + 0.5f)) end--;
    uint8_t *to = memcpy(image.pixels + y * image.line, filled, image.line);
    if (first < end) warp_line(to + first * step, from, code, matrix, first, end - first, y + 0.5f);
  }
  free(copy);
  return true;
}
