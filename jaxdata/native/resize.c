// Antialiased resizing in fixed point: it gives the same bits as `ops/_math/resample.py`.
#include "resize.h"

#include <stdlib.h>
#include <string.h>

#include "filters.h"
#include "tensorflow.h"

enum { UNIT = 1 << 12 };

// The filter's value at the distance `t` from its centre, where UNIT is one filter radius.
static inline int weight(int t, int filter) {
  if (!(filter & CUBIC)) return t < UNIT ? UNIT - t : 0;
  int square = t * t / UNIT, cube = square * t / UNIT;
  return t < UNIT ? 3 * cube - 5 * square + 2 * UNIT : 5 * square - cube - 8 * t + 4 * UNIT;
}

// Divides a number from 0 to 2^50 by the one whose reciprocal is given, and rounds down. The half
// keeps the product away from whole numbers, so the result is exact.
static inline int64_t quotient(int64_t dividend, double reciprocal) {
  return (dividend + 0.5) * reciprocal;
}

Filter make_filter(ResizeAxis axis, int filter, int size, int64_t origin) {
  int64_t r = radius(axis, filter), step = 2L * axis.scaled;
  int taps = (2 * r * (filter & CUBIC ? 2 : 1) + step - 1) / step;
  taps += taps & 1;
  Filter made = {size, taps, calloc(size, sizeof(int32_t) + taps * sizeof(int16_t)), NULL};
  if (!made.first) return made;
  // Under the area filter, the overlap with a pixel does not change within this distance.
  int64_t flat = filter & AREA ? llabs((int64_t)axis.length - axis.scaled) : 0;
  double per_radius = 1.0 / r;
  made.weights = (int16_t *)(made.first + size);
  for (int i = 0; i < size; i++) {
    int64_t place = clamp((int64_t)axis.offset + i, 0, axis.scaled - 1);
    Range range = support(axis, filter, place);
    int16_t *weights = made.weights + (int64_t)i * taps;
    int count = range.end - range.first, total = 0;
    made.first[i] = axis.start + range.first - origin;
    // The pixel that is as far from the scaled image's other edge has the same weights, reversed.
    int64_t twin = axis.scaled - 1 - place - axis.offset;
    if (0 <= twin && twin < i) {
      for (int k = 0; k < count; k++) weights[k] = made.weights[twin * taps + count - 1 - k];
      continue;
    }
    int64_t distance = (2 * range.first + 1) * axis.scaled - (2 * place + 1) * axis.length;
    for (int k = 0; k < count; k++, distance += step) {
      int64_t t = quotient(clamp(llabs(distance), flat, 2 * r) * UNIT + r / 2, per_radius);
      total += weights[k] = weight(t, filter);
    }
    // The quotients are rounded down, so the negative ones are first moved above 0.
    double per_total = 1.0 / total;
    for (int k = 0; k < count && total > 0; k++)
      weights[k] = quotient((weights[k] + (int64_t)total) * WHOLE + total / 2, per_total) - WHOLE;
  }
  return made;
}

// Turns a filter on stored pixels into one on their means over runs of `1 << shift`, and frees it.
// Within a run, the image is taken to rise as it does from the mean before to the mean after.
static Filter on_means(Filter fine, int shift) {
  int taps = ((fine.taps >> shift) + 3) & -2, run = 1 << shift;
  Filter made = {fine.size, taps};
  if (fine.first) made.first = calloc(fine.size, sizeof(int32_t) + taps * sizeof(int16_t));
  if (made.first) made.weights = (int16_t *)(made.first + fine.size);
  for (int64_t i = 0; made.first && i < fine.size; i++) {
    const int16_t *from = fine.weights + i * fine.taps;
    int16_t *to = made.weights + i * taps;
    int count = fine.taps, at = fine.first[i] % run;
    while (count > 1 && !from[count - 1]) count--;
    made.first[i] = fine.first[i] >> shift;
    for (int j = 0, k = 0, last = (at + count - 1) >> shift; j <= last; j++, at = 0) {
      int moment = 0, before = j ? j - 1 : j, after = j < last ? j + 1 : j;
      for (; at < run && k < count; at++, k++)
        to[j] += from[k], moment += from[k] * (2 * at + 1 - run);
      int slope = last ? moment / (2 * run * (after - before)) : 0;
      to[before] -= slope, to[after] += slope;
    }
  }
  free(fine.first);
  return made;
}

View upright(const uint8_t *pixels, int64_t height, int64_t width, int channels, int code) {
  View v = {pixels, height, width, width * channels, channels};
  if (UPRIGHT[code].transpose) v = (View){pixels, width, height, v.across, v.down};
  if (UPRIGHT[code].rows) v.origin += (v.height - 1) * v.down, v.down = -v.down;
  if (UPRIGHT[code].columns) v.origin += (v.width - 1) * v.across, v.across = -v.across;
  return v;
}

// Returns some columns of an upright pixel row, contiguous and followed by `spare` readable bytes.
// They are put in `copy` only if the stored pixels do not already have that form.
static const uint8_t *line_of(View in, int64_t row, Range columns, int channels, int64_t spare,
                              uint8_t *copy) {
  const uint8_t *from = in.origin + row * in.down + columns.first * in.across;
  int64_t count = columns.end - columns.first;
  if (in.across != channels)
    for (int64_t i = 0; i < count; i++) memcpy(copy + i * channels, from + i * in.across, channels);
  else if (in.down < 0 || (in.height - 1 - row) * in.down < spare)
    memcpy(copy, from, count * channels);
  else
    return from;
  return copy;
}

// Whether an axis only cuts `size` pixels out, which a bilinear filter leaves as they are.
static bool is_cut(ResizeAxis axis, int size) {
  return axis.length == size && axis.scaled == size && !axis.offset;
}

const char *resize(Canvas canvas, const uint8_t *pixels, int64_t stored_height,
                   int64_t stored_width, int orientation, Resample how) {
  int height = canvas.height, width = canvas.width, channels = canvas.channels;
  View in = upright(pixels, stored_height, stored_width, channels, orientation);
  Range rows = needed(how.y, how.filter, height), columns = needed(how.x, how.filter, width);
  int shift = how.filter / REDUCED;
  rows = (Range){rows.first >> shift, ((rows.end - 1) >> shift) + 1};
  columns = (Range){columns.first >> shift, ((columns.end - 1) >> shift) + 1};
  if (rows.first < 0 || rows.end > in.height || columns.first < 0 || columns.end > in.width)
    return "jaxdata: an image is smaller than its index says";
  if (is_cut(how.y, height) && is_cut(how.x, width) && how.filter == 0) {
    for (int64_t i = 0, line = (int64_t)width * channels; i < height; i++) {
      uint8_t *to = canvas.pixels + i * line;
      const uint8_t *from = line_of(in, rows.first + i, columns, channels, 0, to);
      if (from != to) memcpy(to, from, line);
    }
    return NULL;
  }
  Filter y = make_filter(how.y, how.filter, height, rows.first << shift);
  Filter x = make_filter(how.x, how.filter, width, columns.first << shift);
  if (shift) y = on_means(y, shift), x = on_means(x, shift);
  x.groups = x.first ? grouped(x, channels) : NULL;
  // Both buffers have room for the filter to read past their ends, where its weights are 0.
  int64_t line = (int64_t)width * channels, spare = (int64_t)x.taps * channels + WINDOW;
  int64_t copied = (columns.end - columns.first) * channels + spare;
  uint8_t *copies = malloc(2 * copied);
  uint8_t *lines = malloc((rows.end - rows.first + y.taps) * (line + SLACK));
  bool enough = y.first && x.first && copies && lines;
  for (int64_t row = rows.first; enough && row < rows.end; row += 2) {
    int64_t next = clamp(row + 1, row, rows.end - 1);
    const uint8_t *from[] = {line_of(in, row, columns, channels, spare, copies),
                             line_of(in, next, columns, channels, spare, copies + copied)};
    uint8_t *upper = lines + (row - rows.first) * (line + SLACK);
    across((uint8_t *[]){upper, upper + line + SLACK}, from, x, channels);
  }
  for (int i = 0; enough && i < height; i++) down(canvas.pixels + i * line, lines, y, i, line);
  free(y.first), free(x.first), free(x.groups), free(copies), free(lines);
  return enough ? NULL : OUT_OF_MEMORY;
}

void fill_outside(Canvas canvas, Resample how, const int32_t *fill, int64_t count) {
  int height = canvas.height, width = canvas.width, channels = canvas.channels;
  uint8_t *to = canvas.pixels;
  int64_t line = (int64_t)width * channels;
  bool was_inside = false;
  int64_t left = clamp(-how.x.offset, 0, width),
          right = clamp(how.x.scaled - how.x.offset, 0, width);
  for (int64_t y = 0; y < height; y++, to += line) {
    bool inside = y + how.y.offset >= 0 && y + how.y.offset < how.y.scaled;
    if (y && inside == was_inside) {  // Copying the fill from the line above is much faster.
      int64_t before = (inside ? left : width) * channels, after = inside ? right * channels : line;
      if (before) memcpy(to, to - line, before);
      if (after < line) memcpy(to + after, to + after - line, line - after);
      continue;
    }
    was_inside = inside;
    for (int64_t x = 0; x < width; x++) {
      if (inside && x == left && (x = right) == width) break;
      for (int c = 0; c < channels; c++) to[x * channels + c] = fill[c % count];
    }
  }
}

// (images [N, H, W, C], Resample [N * K], size [2], fill) -> K resized boxes of each image.
const char *resize_kernel(Context *context) {
  Tensor images = input(context, 0), table = input(context, 1);
  Tensor size = input(context, 2), fill = input(context, 3);
  const int64_t *in = images.dims;
  if (images.rank != 4 || !images.count || size.count != 2 || !fill.count || !table.count ||
      table.bytes % (in[0] * sizeof(Resample)))
    return BAD_ARGUMENTS;
  const int32_t *out = size.data;
  int64_t rows = table.bytes / sizeof(Resample);
  Tensor result = output(context, 0, (int64_t[]){rows, out[0], out[1], in[3]}, 4);
  if (!result.data) return OUT_OF_MEMORY;
  const char *failure = NULL;
  for (int64_t i = 0; i < rows && !failure; i++) {
    Resample how = ((Resample *)table.data)[i];
    if (!is_valid(how)) return BAD_ARGUMENTS;
    Canvas to = {(uint8_t *)result.data + i * (result.bytes / rows), out[0], out[1], in[3]};
    const uint8_t *from = (uint8_t *)images.data + i / (rows / in[0]) * (images.bytes / in[0]);
    failure = resize(to, from, in[1], in[2], 1, how);
    fill_outside(to, how, fill.data, fill.count);
  }
  return failure;
}
