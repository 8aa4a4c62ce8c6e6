// The two blurs: Pillow's repeated box filter, and a true Gaussian.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "pixels.h"
#include "resize.h"

// Applies five symmetric weights, which add up to 2^24, to five lines of `count` values.
VECTORIZED(box_filter,
           (uint8_t *restrict to, const uint8_t *const *from, int64_t count, const uint32_t *w),
           (to, from, count, w)) {
  const uint8_t *a = from[0], *b = from[1], *c = from[2], *d = from[3], *e = from[4];
  uint32_t middle = w[0], near = w[1], far = w[2];
  for (int64_t i = 0; i < count; i++)
    to[i] = (middle * c[i] + near * (b[i] + d[i]) + far * (a[i] + e[i]) + (1 << 23)) >> 24;
}

// Makes the weights at distances 0, 1 and 2, as `box_blur` in `ops/_math/pixels.py` does.
static void box_weights(uint32_t weights[3], float radius) {
  float variance = radius * radius / 3, whole = floorf((sqrtf(12 * variance + 1) - 1) / 2);
  float part = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) /
               (variance - (whole + 1) * (whole + 1)) / 6;
  int taps = 2 * (int)whole + 1, inner = (1 << 24) / (2 * (whole + part) + 1);
  inner = clamp(inner, 0, (1 << 24) / taps);
  for (int d = 0; d < 3; d++)
    weights[d] = d <= whole ? inner : d == whole + 1 ? ((1 << 24) - taps * inner) / 2 : 0;
}

bool box_blur(Image image, float radius) {
  uint32_t weights[3];
  box_weights(weights, radius);
  int64_t step = image.channels;
  uint8_t *copy = malloc(image.bytes + 4 * step);
  if (!copy) return false;
  const uint8_t *from[5];
  for (int k = 0; k < 5; k++) from[k] = copy + k * step;
  for (uint8_t *line = image.pixels; line < image.pixels + image.bytes; line += image.line)
    for (int pass = 0; pass < 3; pass++) {
      memcpy(copy + 2 * step, line, image.line);
      for (int64_t i = 0; i < 2 * step; i++) {
        copy[i] = line[i % step];
        copy[2 * step + image.line + i] = line[image.line - step + i % step];
      }
      box_filter(line, from, image.line, weights);
    }
  for (int pass = 0; pass < 3; pass++) {
    memcpy(copy, image.pixels, image.bytes);
    for (int64_t y = 0; y < image.height; y++) {
      for (int k = 0; k < 5; k++)
        from[k] = copy + clamp(y + k - 2, 0, image.height - 1) * image.line;
      box_filter(image.pixels + y * image.line, from, image.line, weights);
    }
  }
  free(copy);
  return true;
}

// Mirrors an index at both ends of an axis, without repeating the pixel on the edge.
static int64_t mirrored(int64_t index, int64_t size) {
  int64_t period = size > 1 ? 2 * (size - 1) : 1;
  index = llabs(index) % period;
  return index < size ? index : period - index;
}

// Filters one line of the result: vertically into `sums`, and then horizontally. `sums` has room
// for `radius` more pixels on each side, and `weights[d]` is for the distance `d`.
VECTORIZED(gaussian_line,
           (uint8_t *restrict to, Image from, int64_t y, const float *weights, int radius,
            float *restrict sums, float *restrict totals),
           (to, from, y, weights, radius, sums, totals)) {
  int64_t count = from.line, step = from.channels;
  const uint8_t *middle = from.pixels + y * count;
  for (int64_t i = 0; i < count; i++) sums[i] = weights[0] * middle[i];
  for (int d = 1; d <= radius; d++) {
    const uint8_t *above = from.pixels + mirrored(y - d, from.height) * count;
    const uint8_t *below = from.pixels + mirrored(y + d, from.height) * count;
    for (int64_t i = 0; i < count; i++) sums[i] += weights[d] * (above[i] + below[i]);
  }
  for (int d = 1; d <= radius; d++) {
    int64_t left = mirrored(-d, from.width), right = mirrored(from.width - 1 + d, from.width);
    for (int64_t c = 0; c < step; c++) {
      sums[c - d * step] = sums[left * step + c];
      sums[count + (d - 1) * step + c] = sums[right * step + c];
    }
  }
  for (int64_t i = 0; i < count; i++) totals[i] = weights[0] * sums[i];
  for (int d = 1; d <= radius; d++)
    for (int64_t i = 0; i < count; i++)
      totals[i] += weights[d] * (sums[i - d * step] + sums[i + d * step]);
  for (int64_t i = 0; i < count; i++) to[i] = truncated(totals[i] + 0.5f);
}

bool gaussian_blur(Image image, float sigma, int radius) {
  // Further out, a weight is below the precision of a float.
  if (radius > 6 * sigma) radius = 6 * sigma;
  double exact[radius + 1], total = -1;
  for (int d = 0; d <= radius; d++) total += 2 * (exact[d] = exp(-0.5 * d * d / sigma / sigma));
  float weights[radius + 1];
  for (int d = 0; d <= radius; d++) weights[d] = exact[d] / total;

  int64_t margin = radius * image.channels, floats = 2 * (image.line + margin);
  float *totals = malloc(floats * sizeof(float) + image.bytes);
  if (!totals) return false;
  Image copy = image;
  copy.pixels = memcpy(totals + floats, image.pixels, image.bytes);
  for (int64_t y = 0; y < image.height; y++)
    gaussian_line(image.pixels + y * image.line, copy, y, weights, radius,
                  totals + image.line + margin, totals);
  free(totals);
  return true;
}
