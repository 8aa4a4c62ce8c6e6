// Antialiased resizing in fixed point: the twin of `ops/resample.py`, equal to it in every bit.
#include "resize.h"

#include <stdlib.h>
#include <string.h>
#ifdef __SSE4_1__
#include <smmintrin.h>
#endif

#include "tensorflow.h"

enum { UNIT = 1 << 12, SHIFT = 14, WHOLE = 1 << SHIFT, SLACK = 32 };

// For each output pixel: `taps` weights, for the input pixels from `first` on.
typedef struct {
  int taps;
  int32_t *first;
  int16_t *weights;
} Filter;

static inline int weight(int t, int filter) {
  if (!(filter & BICUBIC)) return t < UNIT ? UNIT - t : 0;
  int square = t * t / UNIT, cube = square * t / UNIT;
  return t < UNIT ? 3 * cube - 5 * square + 2 * UNIT : 5 * square - cube - 8 * t + 4 * UNIT;
}

// `first` counts from `origin`. Output pixels outside the scaled image copy the nearest one inside.
static Filter make_filter(Axis axis, int filter, int size, int64_t origin) {
  int64_t r = radius(axis, filter), step = 2L * axis.scaled;
  int taps = (2 * r * (filter & BICUBIC ? 2 : 1) + step - 1) / step;
  taps += taps & 1;
  Filter made = {taps, calloc(size, sizeof(int32_t) + taps * sizeof(int16_t)), NULL};
  if (!made.first) return made;
  made.weights = (int16_t *)(made.first + size);
  for (int i = 0; i < size; i++) {
    int64_t place = clamp((int64_t)axis.offset + i, 0, axis.scaled - 1);
    Range range = support(axis, filter, place);
    int16_t *weights = made.weights + (int64_t)i * taps;
    int count = range.end - range.first, total = 0;
    int64_t distance = (2 * range.first + 1) * axis.scaled - (2 * place + 1) * axis.length;
    for (int k = 0; k < count; k++, distance += step)
      total += weights[k] = weight((llabs(distance) * UNIT + r / 2) / r, filter);
    for (int k = 0; k < count && total > 0; k++) {
      int scaled = weights[k] * WHOLE + total / 2;
      weights[k] = (scaled < 0 ? scaled - total + 1 : scaled) / total;
    }
    made.first[i] = axis.start + range.first - origin;
  }
  return made;
}

static inline uint8_t level(int sum) { return clamp((sum + WHOLE / 2) >> SHIFT, 0, 255); }

#ifdef __SSE4_1__
static inline __m128i weight_pair(const int16_t *weights) {
  int32_t pair;
  memcpy(&pair, weights, sizeof pair);
  return _mm_set1_epi32(pair);
}

static inline __m128i levels(__m128i a, __m128i b, __m128i c, __m128i d) {
  return _mm_packus_epi16(_mm_packs_epi32(_mm_srai_epi32(a, SHIFT), _mm_srai_epi32(b, SHIFT)),
                          _mm_packs_epi32(_mm_srai_epi32(c, SHIFT), _mm_srai_epi32(d, SHIFT)));
}

static inline __m128i rgb_pixel(const uint8_t *from, const int16_t *weights, int taps) {
  const __m128i by_channel =
      _mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1);
  __m128i sum = _mm_set1_epi32(WHOLE / 2);
  for (int k = 0; k < taps; k += 2) {
    __m128i two = _mm_shuffle_epi8(_mm_loadl_epi64((const __m128i *)(from + 3 * k)), by_channel);
    sum = _mm_add_epi32(sum, _mm_madd_epi16(two, weight_pair(weights + k)));
  }
  return sum;
}

// Four pixels a turn. Returns how many it did.
static inline __attribute__((always_inline)) int rgb_across(uint8_t *to, const uint8_t *from,
                                                            Filter f, int taps, int size) {
  const __m128i tight = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
  int i = 0;
#define PIXEL(n) rgb_pixel(from + 3 * f.first[i + n], f.weights + (i + n) * taps, taps)
  for (; i + 4 <= size; i += 4)
    _mm_storeu_si128((__m128i *)(to + 3 * i),
                     _mm_shuffle_epi8(levels(PIXEL(0), PIXEL(1), PIXEL(2), PIXEL(3)), tight));
  return i;
}
#endif

// Filters one line. It may read and write up to SLACK bytes further than it needs to.
static void across(uint8_t *to, const uint8_t *from, Filter f, int size, int channels) {
  int i = 0;
#ifdef __SSE4_1__
  if (channels == 3)  // The usual counts get loops of their own, unrolled.
    i = f.taps == 2   ? rgb_across(to, from, f, 2, size)
        : f.taps == 4 ? rgb_across(to, from, f, 4, size)
                      : rgb_across(to, from, f, f.taps, size);
#endif
  for (; i < size; i++)
    for (int c = 0; c < channels; c++) {
      int sum = 0;
      for (int k = 0; k < f.taps; k++)
        sum += f.weights[(int64_t)i * f.taps + k] * from[(int64_t)(f.first[i] + k) * channels + c];
      to[i * channels + c] = level(sum);
    }
}

// One output line from `taps` lines of `size` bytes.
static void down(uint8_t *to, const uint8_t *from, const int16_t *weights, int taps, int64_t size) {
  int64_t i = 0;
#ifdef __SSE4_1__
  for (; i + 16 <= size; i += 16) {
    __m128i zero = _mm_setzero_si128(), a = _mm_set1_epi32(WHOLE / 2), b = a, c = a, d = a;
    for (int k = 0; k < taps; k += 2) {
      __m128i upper = _mm_loadu_si128((const __m128i *)(from + k * size + i));
      __m128i lower = _mm_loadu_si128((const __m128i *)(from + (k + 1) * size + i));
      __m128i left = _mm_unpacklo_epi8(upper, lower), right = _mm_unpackhi_epi8(upper, lower);
      __m128i pair = weight_pair(weights + k);
      a = _mm_add_epi32(a, _mm_madd_epi16(_mm_unpacklo_epi8(left, zero), pair));
      b = _mm_add_epi32(b, _mm_madd_epi16(_mm_unpackhi_epi8(left, zero), pair));
      c = _mm_add_epi32(c, _mm_madd_epi16(_mm_unpacklo_epi8(right, zero), pair));
      d = _mm_add_epi32(d, _mm_madd_epi16(_mm_unpackhi_epi8(right, zero), pair));
    }
    _mm_storeu_si128((__m128i *)(to + i), levels(a, b, c, d));
  }
#endif
  for (; i < size; i++) {
    int sum = 0;
    for (int k = 0; k < taps; k++) sum += weights[k] * from[k * size + i];
    to[i] = level(sum);
  }
}

// Stored pixels, seen upright: pixel (y, x) is at `origin + y * down + x * across`.
typedef struct {
  const uint8_t *origin;
  int64_t height, width, down, across;
} View;

static View upright(const uint8_t *pixels, int64_t height, int64_t width, int channels, int code) {
  View v = {pixels, height, width, width * channels, channels};
  if (UPRIGHT[code].transpose) v = (View){pixels, width, height, v.across, v.down};
  if (UPRIGHT[code].rows) v.origin += (v.height - 1) * v.down, v.down = -v.down;
  if (UPRIGHT[code].columns) v.origin += (v.width - 1) * v.across, v.across = -v.across;
  return v;
}

static const char *resize(uint8_t *to, int height, int width, int channels, View in, Resample how) {
  Range rows = needed(how.y, how.filter, height), columns = needed(how.x, how.filter, width);
  if (rows.first < 0 || rows.end > in.height || columns.first < 0 || columns.end > in.width)
    return "jaxdata: an image is smaller than its index says";
  Filter y = make_filter(how.y, how.filter, height, rows.first);
  Filter x = make_filter(how.x, how.filter, width, columns.first);
  int64_t line = (int64_t)width * channels, count = columns.end - columns.first;
  // Both buffers have room for taps past their ends. Those have no weight.
  uint8_t *copy = malloc((count + x.taps) * channels + SLACK);
  uint8_t *lines = malloc((rows.end - rows.first + y.taps) * line + SLACK);
  bool enough = y.first && x.first && copy && lines;
  for (int64_t row = rows.first; enough && row < rows.end; row++) {
    const uint8_t *from = in.origin + row * in.down + columns.first * in.across;
    // An upright line that has enough of the image after it is filtered where it lies.
    bool in_place = in.across == channels && in.down > 0 &&
                    (in.height - 1 - row) * in.down >= (int64_t)x.taps * channels + SLACK;
    if (!in_place && in.across == channels)
      memcpy(copy, from, count * channels);
    else if (!in_place)
      for (int64_t i = 0; i < count; i++)
        memcpy(copy + i * channels, from + i * in.across, channels);
    across(lines + (row - rows.first) * line, in_place ? from : copy, x, width, channels);
  }
  for (int64_t i = 0; enough && i < height; i++)
    down(to + i * line, lines + y.first[i] * line, y.weights + i * y.taps, y.taps, line);
  free(y.first), free(x.first), free(copy), free(lines);
  return enough ? NULL : OUT_OF_MEMORY;
}

static void fill_outside(uint8_t *to, int height, int width, int channels, Resample how,
                         Tensor fill) {
  int64_t left = clamp(-how.x.offset, 0, width),
          right = clamp(how.x.scaled - how.x.offset, 0, width);
  for (int64_t y = 0; y < height; y++, to += (int64_t)width * channels) {
    bool inside = y + how.y.offset >= 0 && y + how.y.offset < how.y.scaled;
    for (int64_t x = 0; x < width; x++) {
      if (inside && x == left && (x = right) == width) break;
      for (int c = 0; c < channels; c++)
        to[x * channels + c] = ((int32_t *)fill.data)[c % fill.count];
    }
  }
}

// (images [N, H, W, C] or [H, W, C], Resamples or PatchResamples, size [2], fill) -> resized
// images.
const char *resize_kernel(Context *context) {
  Tensor images = input(context, 0), table = input(context, 1);
  Tensor size = input(context, 2), fill = input(context, 3);
  if (images.rank < 3 || images.rank > 4 || !images.count || size.count != 2 || !fill.count)
    return BAD_ARGUMENTS;
  const int64_t *in = images.dims + images.rank - 3;
  int64_t count = images.rank == 4 ? images.dims[0] : 1, stride = table.bytes / count;
  int height = ((int32_t *)size.data)[0], width = ((int32_t *)size.data)[1], channels = in[2];
  if (stride != sizeof(Resample) && stride != sizeof(PatchResample)) return BAD_ARGUMENTS;
  int64_t dims[] = {count, height, width, channels};
  Tensor result = output(context, 0, dims + 4 - images.rank, images.rank);
  if (!result.data) return OUT_OF_MEMORY;

  for (int64_t i = 0; i < count; i++) {
    PatchResample patch = {.orientation = 1};
    memcpy(&patch, (char *)table.data + i * stride, stride);
    Resample how = patch.how;
    if (how.y.length < 1 || how.y.scaled < 1 || how.x.length < 1 || how.x.scaled < 1 ||
        patch.orientation < 0 || patch.orientation > 8)
      return BAD_ARGUMENTS;
    uint8_t *to = (uint8_t *)result.data + i * (result.bytes / count);
    const uint8_t *from = (uint8_t *)images.data + i * (images.bytes / count);
    View view = upright(from, in[0], in[1], channels, patch.orientation);
    const char *failure = NULL;
    if (!patch.orientation)
      memset(to, 0, result.bytes / count);
    else if ((failure = resize(to, height, width, channels, view, how)))
      return failure;
    fill_outside(to, height, width, channels, how, fill);
  }
  return NULL;
}
