// The geometry of a resize, for `resize.c` and `decode.c`. `ops/_math/resample.py` has the method.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "layouts.h"

// The bits of a Resample's `filter`.
enum { CUBIC = 1, NO_ANTIALIAS = 2, AREA = 4, AS_STORED = 8, EXACT = 16 };
// The decoder adds `shift * REDUCED` when each pixel that it gives stands for `1 << shift` stored
// ones along each axis. The axes still count stored pixels, so the geometry stays exact.
enum { REDUCED = 32 };

// One row of the table that a resize op draws.
typedef struct {
  ResizeAxis y, x;
  int32_t filter;
} Resample;
_Static_assert(sizeof(Resample) == 9 * sizeof(int32_t), "Python draws nine words for each row");

static inline bool is_valid(Resample how) {
  return how.y.length > 0 && how.y.scaled > 0 && how.x.length > 0 && how.x.scaled > 0 &&
         how.filter >= 0 && how.filter < REDUCED;
}

// Where a resized image goes.
typedef struct {
  uint8_t *pixels;
  int height, width, channels;
} Canvas;

// Resizes stored pixels, whose EXIF `orientation` has yet to be applied. Returns NULL or a message.
const char *resize(Canvas, const uint8_t *pixels, int64_t height, int64_t width, int orientation,
                   Resample);
// Paints the pixels that lie beyond the scaled image. `fill` has `count` values, which repeat.
void fill_outside(Canvas, Resample, const int32_t *fill, int64_t count);

typedef struct {
  int64_t first, end;
} Range;

static inline int64_t clamp(int64_t x, int64_t low, int64_t high) {
  return x < low ? low : x > high ? high : x;
}

// The filter's radius, in units of 1 / (2 * scaled) input pixels.
static inline int64_t radius(ResizeAxis axis, int filter) {
  if (filter & AREA) return (int64_t)axis.scaled + axis.length;
  return 2L * (filter & NO_ANTIALIAS || axis.scaled > axis.length ? axis.scaled : axis.length);
}

// The input pixels, counted from `axis.start`, that the scaled pixel `place` depends on.
static inline Range support(ResizeAxis axis, int filter, int64_t place) {
  int64_t centre = (2 * place + 1) * axis.length, step = 2L * axis.scaled;
  int64_t reach = radius(axis, filter) * (filter & CUBIC ? 2 : 1);
  int64_t low = centre - reach + axis.scaled, high = centre + reach + axis.scaled - 1;
  return (Range){low < 0 ? 0 : low / step, clamp(high / step, 0, axis.length)};
}

// The input pixels, counted from the image's edge, that an output of `size` depends on.
static inline Range needed(ResizeAxis axis, int filter, int64_t size) {
  int64_t first = clamp(axis.offset, 0, axis.scaled - 1);
  int64_t last = clamp(axis.offset + size - 1, 0, axis.scaled - 1);
  return (Range){axis.start + support(axis, filter, first).first,
                 axis.start + support(axis, filter, last).end};
}

// For each EXIF orientation, whether to transpose the stored pixels, and then whether to reverse
// the rows and the columns.
static const struct {
  char transpose, rows, columns;
} UPRIGHT[9] = {{0, 0, 0}, {0, 0, 0}, {0, 0, 1}, {0, 1, 1}, {0, 1, 0},
                {1, 0, 0}, {1, 0, 1}, {1, 1, 1}, {1, 1, 0}};
