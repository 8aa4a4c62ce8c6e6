// Carries out the instructions of the pixel ops, one image at a time, while it is in the cache.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "layouts.h"
#include "pixels.h"
#include "resize.h"
#include "tensorflow.h"

enum { WIDTH = 7, MOST_RADIUS = 127 };
static const float LARGEST_VALUE = 1 << 22;  // Products with pixel values then fit in an int.

// What AugMix keeps between its chains.
typedef struct {
  const uint8_t *original;
  void *so_far;  // The sum of the changes as floats, or the blended pixels. NULL before a chain.
} Chains;

VECTORIZED(add_changes,
           (float *restrict sum, const uint8_t *made, const uint8_t *original, int64_t count,
            float weight),
           (sum, made, original, count, weight)) {
  for (int64_t i = 0; i < count; i++) sum[i] += weight * (made[i] - original[i]);
}

VECTORIZED(apply_changes,
           (uint8_t *restrict to, const float *sum, const uint8_t *original, int64_t count),
           (to, sum, original, count)) {
  for (int64_t i = 0; i < count; i++) to[i] = truncated(original[i] + sum[i]);
}

// Mixes in the chain that `image` holds. The image then becomes the result if that chain was the
// last, and otherwise the original, for the next chain to start from.
static bool end_chain(Image image, Chains *chains, int code, const float *values) {
  bool is_first = !chains->so_far, is_last = values[1];
  if (is_first && !(chains->so_far = calloc(image.bytes, sizeof(float)))) return false;
  if (code == ADD_CHAIN) {
    add_changes(chains->so_far, image.pixels, chains->original, image.bytes, values[0]);
    if (is_last) {
      apply_changes(image.pixels, chains->so_far, chains->original, image.bytes);
      blend(image.pixels, chains->original, image.bytes, values[2]);
    }
  } else {
    blend(image.pixels, is_first ? chains->original : chains->so_far, image.bytes, values[0]);
    memcpy(chains->so_far, image.pixels, image.bytes);
  }
  if (!is_last) memcpy(image.pixels, chains->original, image.bytes);
  return true;
}

static void paint_box(Image image, const float *edges, const uint8_t *fill) {
  int64_t top = clamp(edges[0], 0, image.height), bottom = clamp(edges[2], 0, image.height);
  int64_t left = clamp(edges[1], 0, image.width), right = clamp(edges[3], left, image.width);
  if (top >= bottom) return;
  uint8_t *first = image.pixels + top * image.line + left * image.channels;
  for (int64_t x = 0; x < right - left; x++)
    memcpy(first + x * image.channels, fill, image.channels);
  for (int64_t y = 1; y < bottom - top; y++)
    memcpy(first + y * image.line, first, (right - left) * image.channels);
}

static bool can_carry_out(Image image, const float *instruction) {
  for (int i = 0; i < WIDTH; i++)
    if (!(fabsf(instruction[i]) <= LARGEST_VALUE)) return false;
  int code = instruction[0];
  if (code == GAUSSIAN)
    return instruction[1] > 0 && instruction[2] >= 0 && instruction[2] <= MOST_RADIUS;
  if (code == BOX_BLUR && (instruction[1] < 0 || instruction[1] > 2.01f)) return false;
  bool takes_any = code == SKIP || code == LEVELS || code == BOX;
  return code >= SKIP && code <= BLEND_CHAIN &&
         (takes_any || image.channels == 1 || image.channels == 3);
}

// Returns false if it is out of memory.
static bool carry_out(Image image, const float *instruction, const uint8_t *fill, Chains *chains) {
  const float *values = instruction + 1;
  int code = instruction[0];
  if (code >= BILINEAR && code <= NEAREST) return warp(image, code, values, fill);
  if (code >= BRIGHTNESS && code <= SHARPNESS)
    return enhance(image, code, values[0], truncated(values[1]));
  if (code == ADD_CHAIN || code == BLEND_CHAIN) return end_chain(image, chains, code, values);
  if (code == BOX_BLUR) return box_blur(image, values[0]);
  if (code == GAUSSIAN) return gaussian_blur(image, values[0], values[1]);
  if (code == LEVELS) change_levels(image, clamp(values[0], 0, 8), values[1], values[2]);
  if (code == AUTO_CONTRAST) auto_contrast(image);
  if (code == EQUALIZE) equalize(image);
  if (code == BOX) paint_box(image, values, fill);
  if (code == HUE) shift_hue(image, values[0]);
  return true;
}

// (images [N, H, W, C], instructions [N, steps * WIDTH], fill [C]) -> the changed images.
const char *transform_kernel(Context *context) {
  Tensor images = input(context, 0), table = input(context, 1), fill = input(context, 2);
  const int64_t *dims = images.dims;
  if (images.rank != 4 || !images.count || table.count % (dims[0] * WIDTH) || fill.count != dims[3])
    return BAD_ARGUMENTS;
  Tensor result = output(context, 0, dims, 4);
  if (!result.data) return OUT_OF_MEMORY;
  Image image = {result.data, dims[1], dims[2], dims[3], dims[2] * dims[3], images.bytes / dims[0]};
  const float *instruction = table.data;
  const char *failure = NULL;
  for (int64_t row = 0; row < dims[0] && !failure; row++, image.pixels += image.bytes) {
    Chains chains = {(const uint8_t *)images.data + row * image.bytes, NULL};
    memcpy(image.pixels, chains.original, image.bytes);
    for (int64_t left = table.count / dims[0]; left && !failure; left -= WIDTH) {
      if (!can_carry_out(image, instruction))
        failure = BAD_ARGUMENTS;
      else if (!carry_out(image, instruction, fill.data, &chains))
        failure = OUT_OF_MEMORY;
      instruction += WIDTH;
    }
    free(chains.so_far);
  }
  return failure;
}
