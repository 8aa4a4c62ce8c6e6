// The transforms of one image's pixels. `ops/instructions.py` says what each does, and the
// JAX code beside it has the same arithmetic. All work in place.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "cpu.h"

typedef struct {
  uint8_t *pixels;
  int64_t height, width, channels;
  int64_t line, bytes;  // The sizes of one line of pixels, and of the whole image.
} Image;

// Clips a value to 0..255, and drops its fraction. It must be within the range of an int.
INLINE uint8_t truncated(float value) {
  int whole = value;
  return whole < 0 ? 0 : whole > 255 ? 255 : whole;
}

void change_levels(Image, int bits, int threshold, int addend);
// Sets each of `count` values to `base + factor * (value - base)`.
void blend(uint8_t *values, const uint8_t *base, int64_t count, float factor);

// These take grey or RGB images.
void auto_contrast(Image);
void equalize(Image);
void shift_hue(Image, int steps);

// These return false if they are out of memory. All but `gaussian_blur` take grey or RGB images.
// `code` is that of a blend, and `constant` is what BRIGHTNESS blends with.
bool enhance(Image, int code, float factor, uint8_t constant);
bool box_blur(Image, float radius);
bool gaussian_blur(Image, float sigma, int radius);
// `code` is that of a warp, and `fill` has a value for each channel.
bool warp(Image, int code, const float matrix[6], const uint8_t *fill);
