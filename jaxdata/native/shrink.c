// Prepares an image for the JPEG encoder: shrinks it, and pads its lines to whole tiles.
// The pixels are those of Pillow's bicubic resize in every bit, in a fraction of its time.
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifndef __clang__
#pragma GCC optimize("O3")  // At -O2, GCC does not vectorize loops of unknown length.
#endif

// The channels of a pixel, and one more number that means nothing.
typedef int32_t Pixel __attribute__((vector_size(16), aligned(4), may_alias));

enum { BITS = 22, HALF = 1 << (BITS - 1), LINES = 8 };

// One axis: output `i` is a weighted sum of the `count[i]` inputs from `first[i]` on.
typedef struct {
  int most, *first, *count, *weights;
} Filter;

static double cubic(double x) {
  x = x < 0 ? -x : x;
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

// The weight at `x`, among inputs that are `step` apart. An input that is the mean of several
// stored pixels is blurred already, so it gets `sharpening`.
static double weight_at(double x, double step, double sharpening) {
  return cubic(x) - sharpening * (cubic(x - step) - 2 * cubic(x) + cubic(x + step));
}

// Each input is the mean of `factor` of the `stored` pixels. `first` is NULL if there is no memory.
// Freeing it frees the whole filter.
static Filter make_filter(int stored, int factor, int outputs) {
  int inputs = (stored - 1) / factor + 1;
  double scale = (double)stored / factor / outputs, reach = 2 * scale, inverse = 1 / scale;
  double sharpening = (1 - 1.0 / (factor * factor)) / 24;
  Filter f = {.most = 2 * (int)reach + 3};
  if (!(f.first = malloc(sizeof(int) * outputs * (size_t)(f.most + 2)))) return f;
  f.count = f.first + outputs, f.weights = f.count + outputs;
  for (int i = 0; i < outputs; i++) {
    double centre = (i + 0.5) * scale, total = 0;
    int first = centre - reach + 0.5, end = centre + reach + 0.5;
    f.first[i] = first = first < 0 ? 0 : first;
    f.count[i] = (end > inputs ? inputs : end) - first;
    for (int k = 0; k < f.count[i]; k++)
      total += weight_at((k + first - centre + 0.5) * inverse, inverse, sharpening);
    for (int k = 0; k < f.count[i]; k++) {
      double weight = weight_at((k + first - centre + 0.5) * inverse, inverse, sharpening) / total;
      f.weights[i * f.most + k] = weight * (1 << BITS) + (weight < 0 ? -0.5 : 0.5);
    }
  }
  return f;
}

static void to_bytes(uint8_t *restrict to, const int32_t *restrict sums, size_t count) {
  for (size_t i = 0; i < count; i++) {
    int32_t value = sums[i] >> BITS;
    to[i] = value < 0 ? 0 : value > 255 ? 255 : value;
  }
}

// Shrinks LINES lines together, so that they share the loops and the loading of weights.
static void shrink_lines(int32_t *restrict sums, const int32_t *restrict lines, size_t stride,
                         Filter f, int width) {
  for (int x = 0; x < width; x++) {
    const int32_t *from = lines + 3 * f.first[x], *weights = f.weights + x * f.most;
    Pixel sum[LINES];
    for (int n = 0; n < LINES; n++) sum[n] = (Pixel){HALF, HALF, HALF, HALF};
    for (int k = 0; k < f.count[x]; k++, from += 3)
      for (int n = 0; n < LINES; n++) sum[n] += *(const Pixel *)(from + n * stride) * weights[k];
    for (int n = 0; n < LINES; n++) *(Pixel *)(sums + 4 * (n * width + x)) = sum[n];
  }
}

// Shrinks the lines and then the columns, with rounding in between.
static bool shrink(const uint8_t *rgb, int old_height, size_t old_width, uint8_t *rgbx, int height,
                   int width, size_t stride, int factor) {
  size_t bytes = 4 * (size_t)width, old_bytes = 3 * ((old_width - 1) / factor + 1);
  Filter across = make_filter(old_width, factor, width);
  Filter down = make_filter(old_height, factor, height);
  old_height = (old_height - 1) / factor + 1;
  // Only the latest narrow lines are still needed, so they are kept in a ring.
  int kept = (down.most / LINES + 2) * LINES;
  uint8_t *ring = malloc(kept * bytes);
  int32_t *lines = calloc(LINES * old_bytes + 1, 4), *sums = malloc(LINES * 4 * bytes);
  bool has_memory = across.first && down.first && ring && lines && sums;
  for (int y = 0, done = 0; has_memory && y < height; y++) {
    for (; done < down.first[y] + down.count[y]; done += LINES) {
      size_t count = (old_height - done < LINES ? old_height - done : LINES) * old_bytes;
      for (size_t i = 0; i < count; i++) lines[i] = rgb[done * old_bytes + i];
      shrink_lines(sums, lines, old_bytes, across, width);
      to_bytes(ring + done % kept * bytes, sums, LINES * bytes);
    }
    for (size_t i = 0; i < bytes; i++) sums[i] = HALF;
    for (int k = 0; k < down.count[y]; k++) {
      const uint8_t *from = ring + (down.first[y] + k) % kept * bytes;
      int32_t weight = down.weights[y * down.most + k];
      for (size_t i = 0; i < bytes; i++) sums[i] += from[i] * weight;
    }
    to_bytes(rgbx + y * stride, sums, bytes);
  }
  free(across.first), free(down.first), free(ring), free(lines), free(sums);
  return has_memory;
}

// Turns `[old_height, old_width, 3]` into `[height, padded, 4]`, which is Pillow's own layout. The
// last of the `width` columns is repeated. Neither side may grow. Returns false if memory ran out.
// `rgb` may have been reduced by a `factor` already. Its sides are then divided, and rounded up.
__attribute__((visibility("default"))) bool shrink_and_pad(const uint8_t *rgb, int old_height,
                                                           int old_width, uint8_t *rgbx, int height,
                                                           int width, int padded, int factor) {
  size_t stride = 4 * (size_t)padded;
  bool is_copy = height == old_height && width == old_width;
  if (!is_copy && !shrink(rgb, old_height, old_width, rgbx, height, width, stride, factor))
    return false;
  for (int y = 0; y < height; y++, rgbx += stride) {
    if (is_copy) {
      for (int x = 0; x < width - 1; x++, rgb += 3) memcpy(rgbx + 4 * x, rgb, 4);
      memcpy(rgbx + 4 * (width - 1), rgb, 3), rgb += 3;
    }
    for (int x = width; x < padded; x++) memcpy(rgbx + 4 * x, rgbx + 4 * (width - 1), 4);
  }
  return true;
}
