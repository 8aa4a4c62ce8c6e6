// Resizes and warps the aligned fields that are not plain images, such as maps of depth.
// `ops/moving_aligned.py` defines the results.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "filters.h"
#include "png.h"
#include "records.h"
#include "tensorflow.h"

// The types of stored values, in the order of Python's `DTYPES`.
enum { UINT8, UINT16, INT16, FLOAT16, BFLOAT16, FLOAT32, TYPES };
enum { INSTRUCTION_WORDS = 7 };

static int64_t item_of(int type) { return type == UINT8 ? 1 : type == FLOAT32 ? 4 : 2; }

static inline float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static inline float value_at(const uint8_t *at, int type) {
  uint16_t half;
  float value;
  if (type == FLOAT32) return memcpy(&value, at, sizeof value), value;
  memcpy(&half, at, sizeof half);
  if (type == UINT16) return half;
  if (type == INT16) return (int16_t)half;
  if (type == BFLOAT16) return from_bits((uint32_t)half << 16);
  int exponent = half >> 10 & 31, fraction = half & 1023;
  value = exponent ? from_bits((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13)
                   : fraction * 0x1p-24f;
  return half >> 15 ? -value : value;
}

// Where a resized map goes. Its values are floats, unless the stored ones are UINT8.
typedef struct {
  Canvas canvas;
  int type;
  int64_t bytes;
} Target;

// Makes the output pixel `place` of a filter, in each of `count` adjacent values. The input pixels
// are `step` values apart. Sums of integers are exact in a double, so they round as they do in JAX.
static inline void filter_values(float *to, const float *from, int64_t step, int64_t count,
                                 Filter filter, int place, int type) {
  const int16_t *weights = filter.weights + (int64_t)place * filter.taps;
  int taps = filter.taps, total = 0;
  while (taps > 1 && !weights[taps - 1]) taps--;
  for (int k = 0; k < taps; k++) total += weights[k];
  from += filter.first[place] * step;
  if (taps == 1) return (void)memcpy(to, from, count * sizeof *to);
  for (int64_t i = 0; i < count; i++) {
    double sum = 0;
    for (int k = 0; k < taps; k++) sum += weights[k] * (double)from[k * step + i];
    if (type == UINT16 || type == INT16) {
      int64_t least = type == INT16 ? INT16_MIN : 0;
      to[i] = clamp(floor((sum + total / 2) / total), least, least + UINT16_MAX);
      continue;
    }
    if (!isfinite(sum)) {  // An infinity keeps its sign, and a weight of 0 leaves its value out.
      sum = 0;
      for (int k = 0; k < taps; k++) {
        double value = weights[k] ? from[k * step + i] : 0;
        sum += isfinite(value) ? weights[k] * value : value;
      }
    }
    to[i] = sum / total;
  }
}

// Resizes stored values, whose EXIF `orientation` has yet to be applied, and pads with zeros.
static const char *resize_map(Target to, const uint8_t *values, int64_t height, int64_t width,
                              int orientation, Resample how) {
  Canvas out = to.canvas;
  int64_t item = item_of(to.type), channels = out.channels, line = out.width * channels;
  if (to.type == UINT8) {
    const char *failure = resize(out, values, height, width, orientation, how);
    return fill_outside(out, how, (int32_t[]){0}, 1), failure;
  }
  View in = upright(values, height, width, channels * item, orientation);
  Range rows = needed(how.y, how.filter, out.height);
  Range columns = needed(how.x, how.filter, out.width);
  if (rows.first < 0 || rows.end > in.height || columns.first < 0 || columns.end > in.width)
    return "jaxdata: an aligned field is smaller than its image";
  Filter y = make_filter(how.y, how.filter, out.height, rows.first);
  Filter x = make_filter(how.x, how.filter, out.width, columns.first);
  float *read = malloc((columns.end - columns.first) * channels * sizeof(float));
  float *lines = malloc((rows.end - rows.first) * line * sizeof(float));
  bool enough = y.first && x.first && read && lines;
  for (int64_t row = rows.first; enough && row < rows.end; row++) {
    float *next = read, *made = lines + (row - rows.first) * line;
    for (int64_t column = columns.first; column < columns.end; column++)
      for (int64_t c = 0; c < channels; c++)
        *next++ = value_at(in.origin + row * in.down + column * in.across + c * item, to.type);
    for (int i = 0; i < out.width; i++)
      filter_values(made + i * channels, read, channels, channels, x, i, to.type);
  }
  for (int i = 0; enough && i < out.height; i++)
    filter_values((float *)out.pixels + i * line, lines, line, line, y, i, to.type);
  out.channels *= sizeof(float);
  fill_outside(out, how, (int32_t[]){0}, 1);
  free(y.first), free(x.first), free(read), free(lines);
  return enough ? NULL : OUT_OF_MEMORY;
}

// Allocates a map for each row of `how`, and describes the first. `form` is the height, the width
// and the channels of the results, and then the type of the stored values.
static const char *allocate(Target *to, Context *context, int64_t rows, Tensor how, Tensor form) {
  const int32_t *words = form.data;
  if (form.count != 4 || words[3] < 0 || words[3] >= TYPES ||
      how.bytes != rows * (int64_t)sizeof(Resample))
    return BAD_ARGUMENTS;
  for (int64_t i = 0; i < rows; i++)
    if (!is_valid(((Resample *)how.data)[i])) return BAD_ARGUMENTS;
  Tensor result = output(context, 0, (int64_t[]){rows, words[0], words[1], words[2]}, 4);
  if (!result.count || result.bytes != result.count * (words[3] == UINT8 ? 1 : 4))
    return BAD_ARGUMENTS;
  *to = (Target){{result.data, words[0], words[1], words[2]}, words[3], result.bytes / rows};
  return NULL;
}

// (maps [N, H, W, C], Resample [N], form [4]) -> the resized maps.
const char *resize_maps_kernel(Context *context) {
  Tensor maps = input(context, 0), how = input(context, 1);
  int64_t rows = maps.dims[0];
  Target to;
  const char *failure = allocate(&to, context, rows, how, input(context, 2));
  if (failure) return failure;
  if (maps.rank != 4 || maps.dims[3] != to.canvas.channels ||
      maps.bytes != maps.count * item_of(to.type))
    return BAD_ARGUMENTS;
  for (int64_t i = 0; i < rows && !failure; i++, to.canvas.pixels += to.bytes)
    failure = resize_map(to, (uint8_t *)maps.data + i * (maps.bytes / rows), maps.dims[1],
                         maps.dims[2], 1, ((Resample *)how.data)[i]);
  return failure;
}

// Decodes the part of a grey PNG that a resize reads, and resizes it.
static const char *resize_png(Target to, Contents png, Record record, Resample how) {
  Range y = needed(how.y, how.filter, to.canvas.height);
  Range x = needed(how.x, how.filter, to.canvas.width);
  if (to.type > UINT16 || to.canvas.channels != 1) return DAMAGED;
  how.y.start -= y.first, how.x.start -= x.first;
  int code = record.orientation;
  if (UPRIGHT[code].rows) y = (Range){record.height - y.end, record.height - y.first};
  if (UPRIGHT[code].columns) x = (Range){record.width - x.end, record.width - x.first};
  Range rows = UPRIGHT[code].transpose ? x : y, columns = UPRIGHT[code].transpose ? y : x;
  Box box = {rows.first, columns.first, rows.end - rows.first, columns.end - columns.first};
  uint8_t *values = malloc(item_of(to.type) * box.height * box.width);
  const char *failure =
      values ? decode_png_ids(values, item_of(to.type), png.data, png.size, box) : OUT_OF_MEMORY;
  if (!failure) failure = resize_map(to, values, box.height, box.width, code, how);
  free(values);
  return failure;
}

static const char *read_map(Target to, Row row, int64_t height, int64_t width, Resample how) {
  if (!row.address) return memset(to.canvas.pixels, 0, to.bytes), NULL;
  Record record;
  Contents contents = {find_record(row, &record)};
  if (!contents.data) return DAMAGED;
  const char *failure = open_record(&contents, row, record);
  if (failure) return failure;
  // The plain values are the whole of a dense row, and the end of an .npy file.
  int64_t header = contents.size - height * width * to.canvas.channels * item_of(to.type);
  if (record.kind == RAW ? header : record.height != height || record.width != width)
    failure = DAMAGED;
  else if (record.kind == PNG || record.kind == PNG_16)
    failure = resize_png(to, contents, record, how);
  else
    failure = header < 0 ? DAMAGED : resize_map(to, contents.data + header, height, width, 1, how);
  free(contents.owned);
  return failure;
}

// (table, source [N], index [N], the maps' upright sizes [N, 2], Resample [N], form [4]) -> the
// resized maps. A row is a grey PNG, an .npy file or plain values. Padding is zeros.
const char *read_maps_kernel(Context *context) {
  Tensor table = input(context, 0), sources = input(context, 1), indices = input(context, 2);
  Tensor sizes = input(context, 3), how = input(context, 4);
  if (!is_original(table.data)) return FOREIGN_TABLE;
  int64_t rows = indices.count;
  if (sources.count != rows || sizes.count != 2 * rows) return BAD_ARGUMENTS;
  Target to;
  const char *failure = allocate(&to, context, rows, how, input(context, 5));
  for (int64_t i = 0; i < rows && !failure; i++, to.canvas.pixels += to.bytes) {
    Row row = locate(table.data, ((int32_t *)sources.data)[i], ((int32_t *)indices.data)[i]);
    const uint32_t *size = (uint32_t *)sizes.data + 2 * i;
    failure = read_map(to, row, size[0], size[1], ((Resample *)how.data)[i]);
  }
  return failure;
}

// Interpolates between the middle two of four values, as `ops/_math/warp.py` does.
static inline float interpolate(const float *v, float t, bool is_cubic) {
  float early = v[1] - v[0], late = v[3] - v[2];
  return v[1] + t * (v[2] - v[1] + (is_cubic ? (1 - t) * (early - t * (early + late)) : 0));
}

// Carries out one warp on a map whose height, width and channels are `dims`.
static void warp_map(float *to, const float *from, const int64_t *dims, int code, const float *m) {
  int64_t height = dims[0], width = dims[1], channels = dims[2];
  int skipped = code != BICUBIC;  // A bilinear sample leaves out the outer pixels of the four.
  for (int64_t row = 0; row < height; row++)
    for (int64_t column = 0; column < width; column++, to += channels) {
      float x = m[0] * (column + 0.5f) + m[1] * (row + 0.5f) + m[2];
      float y = m[3] * (column + 0.5f) + m[4] * (row + 0.5f) + m[5];
      if (!(x >= 0 && x < width && y >= 0 && y < height)) {
        memset(to, 0, channels * sizeof *to);
        continue;
      }
      if (code == NEAREST) {
        memcpy(to, from + ((int64_t)y * width + (int64_t)x) * channels, channels * sizeof *to);
        continue;
      }
      float left = floorf(x - 0.5f), top = floorf(y - 0.5f);
      for (int64_t c = 0; c < channels; c++) {
        float lines[4] = {0}, values[4] = {0};
        for (int j = skipped; j < 4 - skipped; j++) {
          const float *line = from + clamp(top + j - 1, 0, height - 1) * width * channels + c;
          for (int k = skipped; k < 4 - skipped; k++)
            values[k] = line[clamp(left + k - 1, 0, width - 1) * channels];
          lines[j] = interpolate(values, x - 0.5f - left, !skipped);
        }
        to[c] = interpolate(lines, y - 0.5f - top, !skipped);
      }
    }
}

// (float maps [N, H, W, C], instructions [N, steps, 7]) -> the maps after the warps among those.
const char *warp_maps_kernel(Context *context) {
  Tensor maps = input(context, 0), table = input(context, 1);
  int64_t rows = maps.dims[0];
  if (maps.rank != 4 || !maps.count || table.count % (rows * INSTRUCTION_WORDS))
    return BAD_ARGUMENTS;
  int64_t count = maps.count / rows, bytes = maps.bytes / rows;
  float *to = output(context, 0, maps.dims, 4).data, *before = to ? malloc(bytes) : NULL;
  if (!before) return OUT_OF_MEMORY;
  memcpy(to, maps.data, maps.bytes);
  const float *step = table.data;
  for (int64_t i = 0; i < rows; i++, to += count)
    for (int64_t left = table.count / rows; left; left -= INSTRUCTION_WORDS) {
      if (*step >= BILINEAR && *step <= NEAREST)
        warp_map(to, memcpy(before, to, bytes), maps.dims + 1, *step, step + 1);
      step += INSTRUCTION_WORDS;
    }
  free(before);
  return NULL;
}
