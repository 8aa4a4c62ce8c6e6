// The transforms that map each pixel value to another. They equal Pillow's.
#include <string.h>

#include "pixels.h"

typedef uint8_t Tables[3][256];

VECTORIZED(map_levels,
           (uint8_t * values, int64_t count, uint8_t mask, uint8_t last_kept, uint8_t flip,
            uint8_t addend),
           (values, count, mask, last_kept, flip, addend)) {
  for (int64_t i = 0; i < count; i++) {
    uint8_t value = values[i], kept = value & mask;
    values[i] = (kept ^ (kept > last_kept ? 255 : flip)) + (value < 128 ? addend : 0);
  }
}

void change_levels(Image image, int bits, int threshold, int addend) {
  uint8_t last_kept = threshold > 255 ? 255 : threshold > 0 ? threshold - 1 : 0;
  map_levels(image.pixels, image.bytes, -(256 >> bits), last_kept, threshold > 0 ? 0 : 255, addend);
}

static void look_up(Image image, Tables tables) {
  uint8_t *at = image.pixels, *end = at + image.bytes;
  if (image.channels == 1)
    for (; at < end; at++) *at = tables[0][*at];
  for (; at < end; at += 3) {
    uint8_t red = tables[0][at[0]], green = tables[1][at[1]], blue = tables[2][at[2]];
    at[0] = red, at[1] = green, at[2] = blue;
  }
}

// A whole number of pixels and of vectors, so that each lane always sees the same channel.
enum { LANES = 96 };

VECTORIZED(find_extremes,
           (const uint8_t *values, int64_t count, uint8_t *restrict low, uint8_t *restrict high),
           (values, count, low, high)) {
  for (int64_t start = 0; start < count; start += LANES)
    for (int64_t i = 0; i < (count - start < LANES ? count - start : LANES); i++) {
      uint8_t value = values[start + i];
      low[i] = value < low[i] ? value : low[i];
      high[i] = value > high[i] ? value : high[i];
    }
}

void auto_contrast(Image image) {
  uint8_t lows[LANES], highs[LANES] = {0};
  memset(lows, 255, LANES);
  find_extremes(image.pixels, image.bytes, lows, highs);
  Tables tables;
  bool changes = false;
  for (int c = 0; c < image.channels; c++) {
    int low = 255, high = 0;
    for (int i = c; i < LANES; i += image.channels) {
      low = lows[i] < low ? lows[i] : low;
      high = highs[i] > high ? highs[i] : high;
    }
    if (high == low) low = 0, high = 255;
    changes |= high - low < 255;
    double scale = 255.0 / (high - low), offset = -low * scale;
    for (int value = low; value <= high; value++) tables[c][value] = (int)(value * scale + offset);
  }
  if (changes) look_up(image, tables);
}

void equalize(Image image) {
  // Adjacent values go to different counters, so that a flat area does not wait on one of them.
  enum { COPIES = 6 };
  uint32_t counts[COPIES][256] = {{0}};
  int64_t i = 0;
  for (; i + COPIES <= image.bytes; i += COPIES)
    for (int k = 0; k < COPIES; k++) counts[k][image.pixels[i + k]]++;
  for (; i < image.bytes; i++) counts[i % COPIES][image.pixels[i]]++;

  Tables tables;
  for (int c = 0; c < image.channels; c++) {
    uint32_t below[256], total = 0, step = 0;
    for (int value = 0; value < 256; value++) {
      below[value] = total;
      for (int k = c; k < COPIES; k += image.channels) total += counts[k][value];
      if (total > below[value]) step = below[value] / 255;
    }
    for (int value = 0; value < 256; value++) {
      uint32_t made = step ? (step / 2 + below[value]) / step : (uint32_t)value;
      tables[c][value] = made > 255 ? 255 : made;
    }
  }
  look_up(image, tables);
}
