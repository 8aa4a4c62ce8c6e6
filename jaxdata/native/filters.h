// The parts of `resize.c` that the resize of maps is made of too.
#pragma once

#include "lines.h"
#include "resize.h"

// Makes the weights of `size` output pixels along one axis, with input pixels numbered from
// `origin`. An output pixel outside the scaled image gets the weights of the nearest one inside.
// The caller frees `first`, which is NULL if memory has run out.
Filter make_filter(ResizeAxis, int filter, int size, int64_t origin);

// Stored pixels, seen upright: pixel (y, x) is at `origin + y * down + x * across`.
typedef struct {
  const uint8_t *origin;
  int64_t height, width, down, across;
} View;

// Views pixels of `channels` bytes each under the EXIF orientation `code`.
View upright(const uint8_t *pixels, int64_t height, int64_t width, int channels, int code);
