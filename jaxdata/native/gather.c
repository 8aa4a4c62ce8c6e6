// Copies rows into a batch, and pads, crops and flips images on the way, touching each byte once.
#include <string.h>
#ifdef __SSSE3__
#include <tmmintrin.h>
#endif

#include "table.h"
#include "tensorflow.h"

typedef struct {
  int64_t height, width, channels;
} Shape;

static inline void copy_bytes(uint8_t *to, const uint8_t *from, int64_t size) {
  if (size < 16 || size > 256) {
    memcpy(to, from, size);
    return;
  }
  // A call costs more than copying a line of a small image.
  for (int64_t i = 0; i < size - 16; i += 16) memcpy(to + i, from + i, 16);
  memcpy(to + size - 16, from + size - 16, 16);
}

#ifdef __SSSE3__
static inline void shuffle(uint8_t *to, const uint8_t *from, __m128i order) {
  _mm_storeu_si128((__m128i *)to, _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)from), order));
}
#endif

static inline void copy_mirrored(uint8_t *to, const uint8_t *from, int64_t pixels,
                                 int64_t channels) {
  int64_t size = pixels * channels;
#ifdef __SSSE3__
  if (channels == 3 && size > 16) {
    // Each move takes five pixels. Its sixteenth byte is wrong, and is overwritten later.
    shuffle(to + size - 16, from,
            _mm_setr_epi8(0, 12, 13, 14, 9, 10, 11, 6, 7, 8, 3, 4, 5, 0, 1, 2));
    int64_t i = 0;
    for (; i + 16 <= size; i += 15)
      shuffle(to + i, from + size - i - 16,
              _mm_setr_epi8(13, 14, 15, 10, 11, 12, 7, 8, 9, 4, 5, 6, 1, 2, 3, 0));
    to[i] = from[size - i - 3];
    return;
  }
  if (channels == 1 && size >= 16) {
    __m128i reverse = _mm_setr_epi8(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    for (int64_t i = 0; i < size - 16; i += 16) shuffle(to + i, from + size - i - 16, reverse);
    shuffle(to + size - 16, from, reverse);
    return;
  }
#endif
  for (int64_t i = 0; i < size; i += channels)
    for (int64_t c = 0; c < channels; c++) to[i + c] = from[size - channels - i + c];
}

static bool fits(WindowAxis span, int64_t from, int64_t to) {
  int64_t first = span.start + (int64_t)span.step * span.low;
  int64_t last = span.start + (int64_t)span.step * (span.high - 1);
  return (span.step == 1 || span.step == -1) && span.low >= 0 && span.high <= to && first >= 0 &&
         first < from && last >= 0 && last < from;
}

static inline void prefetch(const uint8_t *at, int64_t size) {
  for (int64_t i = 0; i < size; i += 64) __builtin_prefetch(at + i);
}

// Rows lie far apart, so the processor cannot guess the `next` one, and waiting for it would cost
// more than the copy. It is fetched bit by bit, with the memory that it will be copied to.
static void copy_row(uint8_t *to, const uint8_t *from, int64_t size, const uint8_t *next) {
  int64_t i = 0;
  for (; next && size <= 16384 && i + 64 <= size; i += 64) {
    __builtin_prefetch(next + i);
    __builtin_prefetch(to + size + i);
    memcpy(to + i, from + i, 64);
  }
  if (next) __builtin_prefetch(next + i);
  memcpy(to + i, from + i, size - i);
}

static bool copy_window(uint8_t *to, Shape out, const uint8_t *from, Shape in,
                        const WindowAxis *spans, const uint8_t *next) {
  WindowAxis y = spans[0], x = spans[1];
  int64_t channels = out.channels, pixels = x.high - x.low;
  int64_t in_line = in.width * channels, out_line = out.width * channels;
  const uint8_t *next_to = to + out.height * out_line;
  if (y.high - y.low < out.height || pixels < out.width) memset(to, 0, out.height * out_line);
  if (y.high <= y.low || pixels <= 0) return true;
  if (!fits(y, in.height, out.height) || !fits(x, in.width, out.width)) return false;
  int64_t left = x.step > 0 ? x.start + x.low : x.start - (x.high - 1);
  from += ((y.start + y.step * y.low) * in.width + left) * channels;
  to += (y.low * out.width + x.low) * channels;
  for (int line = y.low; line < y.high; line++) {
    if (next && line < in.height) {
      prefetch(next + line * in_line, in_line);
      prefetch(next_to + line * out_line, out_line);
    }
    if (x.step > 0)
      copy_bytes(to, from, pixels * channels);
    else
      copy_mirrored(to, from, pixels, channels);
    from += y.step * in_line;
    to += out_line;
  }
  return true;
}

static Shape image_shape(Tensor shape) {
  const int64_t *end = (const int64_t *)shape.data + shape.count;
  return shape.count < 3 ? (Shape){0} : (Shape){end[-3], end[-2], end[-1]};
}

// (table, source [N], index [N], window [N, 8] or empty, shape) -> the rows, in that shape.
const char *gather_kernel(Context *context) {
  Tensor table = input(context, 0), sources = input(context, 1), indices = input(context, 2);
  Tensor windows = input(context, 3), shape = input(context, 4);
  if (!is_original(table.data)) return FOREIGN_TABLE;
  int64_t rows = indices.count;
  if (!rows || sources.count != rows || (windows.count && windows.count != rows * 8))
    return BAD_ARGUMENTS;
  Tensor result = output(context, 0, shape.data, shape.count);
  if (!result.data) return OUT_OF_MEMORY;
  const int32_t *source = sources.data, *index = indices.data;
  int64_t row_bytes = result.bytes / rows;
  Shape out = image_shape(shape);
  if (windows.count && out.height * out.width * out.channels != row_bytes) return BAD_ARGUMENTS;

  Row following = locate(table.data, source[0], index[0]);
  for (int64_t i = 0; i < rows; i++) {
    Row row = following;
    following = i + 1 < rows ? locate(table.data, source[i + 1], index[i + 1]) : (Row){0};
    const ColumnEntry *part = row.part;
    const uint8_t *from = row.address, *next = following.address;
    uint8_t *to = (uint8_t *)result.data + i * row_bytes;
    if (from && !is_intact(row, from, part->row_bytes)) return DAMAGED;
    if (!from) {
      memset(to, 0, row_bytes);
    } else if (windows.count) {
      Shape in = {part->height, part->width, out.channels};
      if (in.height * in.width * in.channels != part->row_bytes ||
          !copy_window(to, out, from, in, (const WindowAxis *)windows.data + 2 * i, next))
        return BAD_ARGUMENTS;
    } else {
      if (part->row_bytes != row_bytes) return BAD_ARGUMENTS;
      copy_row(to, from, row_bytes, next);
    }
  }
  return NULL;
}

// (images [N, H, W, C], window [N * K, 8], shape) -> K windows of each image, in that shape.
const char *window_kernel(Context *context) {
  Tensor images = input(context, 0), windows = input(context, 1), shape = input(context, 2);
  Shape in = {images.dims[1], images.dims[2], images.dims[3]}, out = image_shape(shape);
  int64_t rows = windows.count / 8, row_bytes = out.height * out.width * out.channels;
  if (images.rank != 4 || !images.dims[0] || windows.count % (images.dims[0] * 8) ||
      in.channels != out.channels)
    return BAD_ARGUMENTS;
  Tensor result = output(context, 0, shape.data, shape.count);
  if (!result.data) return OUT_OF_MEMORY;
  if (result.bytes != rows * row_bytes) return BAD_ARGUMENTS;
  for (int64_t i = 0; i < rows; i++) {
    int64_t image = i / (rows / images.dims[0]);
    const uint8_t *from = (const uint8_t *)images.data + image * (images.bytes / images.dims[0]);
    if (!copy_window((uint8_t *)result.data + i * row_bytes, out, from, in,
                     (const WindowAxis *)windows.data + 2 * i, NULL))
      return BAD_ARGUMENTS;
  }
  return NULL;
}

// (shape) -> a batch with any content, for `place_kernel` to fill.
const char *blank_kernel(Context *context) {
  Tensor shape = input(context, 0);
  Tensor batch = output(context, 0, shape.data, shape.count);
  return batch.data || (batch.rank && !batch.count) ? NULL : OUT_OF_MEMORY;
}

// (blank batch [N, ...], first slot, piece [K, ...]): copies the piece's rows that fit in the
// batch.
const char *place_kernel(Context *context) {
  Tensor batch = input(context, 0), slot = input(context, 1), piece = input(context, 2);
  if (!batch.dims[0] || !slot.count) return BAD_ARGUMENTS;
  int64_t first = *(int32_t *)slot.data, row_bytes = batch.bytes / batch.dims[0];
  if (first < 0 || piece.bytes != piece.dims[0] * row_bytes) return BAD_ARGUMENTS;
  int64_t rows = batch.dims[0] - first < piece.dims[0] ? batch.dims[0] - first : piece.dims[0];
  if (rows > 0 && row_bytes)
    memcpy((uint8_t *)batch.data + first * row_bytes, piece.data, rows * row_bytes);
  return NULL;
}
