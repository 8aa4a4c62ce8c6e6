// Pillow's enhancements, which blend an image with a degraded copy of it, and its hue shift.
#include <stdlib.h>
#include <string.h>

#include "layouts.h"
#include "pixels.h"

VECTORIZED(blend_values,
           (uint8_t *restrict values, const uint8_t *base, int64_t count, float factor),
           (values, base, count, factor)) {
  for (int64_t i = 0; i < count; i++)
    values[i] = truncated(base[i] + factor * (values[i] - base[i]));
}

void blend(uint8_t *values, const uint8_t *base, int64_t count, float factor) {
  blend_values(values, base, count, factor);
}

INLINE uint8_t luma(const uint8_t *rgb) {
  return (19595 * rgb[0] + 38470 * rgb[1] + 7471 * rgb[2] + 32768) >> 16;
}

VECTORIZED(grey_line, (uint8_t *restrict to, const uint8_t *rgb, int64_t width), (to, rgb, width)) {
  for (int64_t x = 0; x < width; x++) to[3 * x] = to[3 * x + 1] = to[3 * x + 2] = luma(rgb + 3 * x);
}

VECTORIZED(add_up_luma, (Image image, int64_t *total), (image, total)) {
  for (int64_t y = 0; y < image.height; y++) {
    const uint8_t *line = image.pixels + y * image.line;
    uint32_t sum = 0;
    if (image.channels == 1)
      for (int64_t x = 0; x < image.width; x++) sum += line[x];
    else
      for (int64_t x = 0; x < image.width; x++) sum += luma(line + 3 * x);
    *total += sum;
  }
}

// Applies the 3x3 SMOOTH filter to `count` values, whose neighbours are `step` and `line` away.
VECTORIZED(smooth_values,
           (uint8_t *restrict to, const uint8_t *from, int64_t count, int64_t step, int64_t line),
           (to, from, count, step, line)) {
  for (int64_t i = 0; i < count; i++) {
    uint16_t total = 4 * from[i] + 6;
    for (int y = -1; y <= 1; y++)
      for (int x = -1; x <= 1; x++) total += from[i + y * line + x * step];
    to[i] = total / 13;
  }
}

static bool sharpen(Image image, float factor) {
  int64_t count = image.line - 2 * image.channels;
  if (count <= 0 || image.height < 3) return true;  // The border does not change.
  uint8_t *smooth = malloc(2 * count), *inner = image.pixels + image.channels;
  if (!smooth) return false;
  // A line is changed only once the next has been smoothed, which still needs its old values.
  for (int64_t y = 1; y < image.height; y++) {
    if (y < image.height - 1)
      smooth_values(smooth + y % 2 * count, inner + y * image.line, count, image.channels,
                    image.line);
    if (y > 1) blend(inner + (y - 1) * image.line, smooth + (y - 1) % 2 * count, count, factor);
  }
  free(smooth);
  return true;
}

bool enhance(Image image, int code, float factor, uint8_t constant) {
  if (code == SHARPNESS) return sharpen(image, factor);
  if (code == COLOR && image.channels == 1) return true;
  if (code == CONTRAST) {
    int64_t total = 0, count = image.height * image.width;
    add_up_luma(image, &total);
    constant = (total + count / 2) / count;
  }
  uint8_t *base = malloc(image.line);
  if (!base) return false;
  memset(base, constant, image.line);
  for (uint8_t *line = image.pixels; line < image.pixels + image.bytes; line += image.line) {
    if (code == COLOR) grey_line(base, line, image.width);
    blend(line, base, image.line, factor);
  }
  free(base);
  return true;
}

INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE int most(int a, int b) { return a > b ? a : b; }

// `ops/_math/pixels.py` explains this arithmetic, and its mix of floats and doubles.
VECTORIZED(shift_hues, (uint8_t * rgb, int64_t count, int steps), (rgb, count, steps)) {
  for (int64_t i = 0; i < count; i++, rgb += 3) {
    int red = rgb[0], green = rgb[1], blue = rgb[2], value = most(most(red, green), blue);
    int chroma = value - least(least(red, green), blue), divisor = most(chroma, 1);
    int largest = red == value ? 0 : green == value ? 1 : 2;
    int difference = largest == 0 ? green - blue : largest == 1 ? blue - red : red - green;
    float gap = (float)(divisor - abs(difference)) / divisor;
    float sixths = 2 * largest + (difference < 0 ? -1 : 1) * (1.0 - gap);
    double turns = sixths / 6.0 + 1;
    int hue = ((int)((float)(turns - (int)turns) * 255.0) + steps) & 255;
    int saturation = (float)chroma / most(value, 1) * 255.0;
    for (int c = 0; c < 3; c++) {
      int phase = 6 * hue + 255 * (5 - 2 * c);
      phase -= phase >= 6 * 255 ? 6 * 255 : 0;
      int dip = saturation * least(most(least(phase, 4 * 255 - phase), 0), 255);
      rgb[c] = (unsigned)(value * (255 * 255 - dip) + 255 * 255 / 2) / (255 * 255);
    }
  }
}

void shift_hue(Image image, int steps) {
  if (image.channels == 3) shift_hues(image.pixels, image.height * image.width, steps);
}
