// Moves masks with their images, by nearest neighbour. `ops/moving_masks.py` defines the result.
#include <stdlib.h>
#include <string.h>
#ifdef __SSSE3__
#include <tmmintrin.h>
#endif

#include "png.h"
#include "records.h"
#include "resize.h"
#include "tensorflow.h"

enum { BLOCK = 16, WINDOW_WORDS = 8, RESIZE_WORDS = 9, WARP_WORDS = 6, WARP_BITS = 16 };

// Which input pixels one axis of the output takes. Those from `first` up to `end` take
// `at[first]` and so on, and the others are the fill.
typedef struct {
  int64_t first, end, *at;
} Picks;

// Class ids as they are stored, of the size of a Target's `item`.
typedef struct {
  const uint8_t *ids;
  int64_t height, width;
} Mask;

// Where a moved mask goes.
typedef struct {
  uint8_t *ids;
  int64_t height, width, item;
  const uint8_t *fill;
} Target;

static void paint(uint8_t *to, const uint8_t *fill, int64_t item, int64_t count) {
  if (item == 1) return (void)memset(to, *fill, count);
  if (count) memcpy(to, fill, item);
  for (int64_t done = 1; done < count; done *= 2)
    memcpy(to + done * item, to, clamp(count - done, 0, done) * item);
}

// Reads one axis from a row of a table of windows or of resizes. Returns whether all its picks are
// below `whole`, and counts them from the far edge if `reversed`.
static bool pick(Picks *picks, const int32_t *words, bool is_window, int64_t size, int64_t whole,
                 bool reversed) {
  WindowAxis window = *(const WindowAxis *)words;
  ResizeAxis axis = *(const ResizeAxis *)words;
  if (!is_window && (axis.length < 1 || axis.scaled < 1)) return false;
  int64_t first = clamp(is_window ? window.low : -(int64_t)axis.offset, 0, size);
  int64_t end = clamp(is_window ? window.high : (int64_t)axis.scaled - axis.offset, first, size);
  picks->first = first, picks->end = end;
  for (int64_t i = first; i < end; i++) {
    int64_t at = is_window
                     ? window.start + window.step * i
                     : axis.start + (2 * (i + axis.offset) + 1) * axis.length / (2L * axis.scaled);
    if (at < 0 || at >= whole) return false;
    picks->at[i] = reversed ? whole - 1 - at : at;
  }
  return true;
}

// BLOCK bytes of an output line. Unless `from` is negative, they all lie in the BLOCK input bytes
// from there on, and one shuffle by `order` makes them. That holds for all but shrinking.
typedef struct {
  int64_t from;
  uint8_t order[BLOCK];
} Block;

// Plans the whole blocks of a line whose bytes are at `offsets`. None reads past the last of those.
static void plan_blocks(Block *blocks, const int64_t *offsets, int64_t count) {
  int64_t last = 0;
  for (int64_t i = 0; i < count; i++) last = offsets[i] > last ? offsets[i] : last;
  for (; count >= BLOCK; count -= BLOCK, offsets += BLOCK, blocks++) {
    int64_t from = last + 1 - BLOCK;
    for (int i = 0; i < BLOCK; i++) from = offsets[i] < from ? offsets[i] : from;
    blocks->from = from;
    for (int i = 0; i < BLOCK; i++) {
      blocks->order[i] = offsets[i] - from;
      if (offsets[i] - from >= BLOCK) blocks->from = -1;
    }
  }
}

static void copy_line(uint8_t *restrict to, const uint8_t *from, const int64_t *offsets,
                      const Block *blocks, int64_t count) {
  int64_t i = 0;
#ifdef __SSSE3__
  for (; i + BLOCK <= count; i += BLOCK, blocks++)
    if (blocks->from >= 0)
      _mm_storeu_si128((__m128i *)(to + i),
                       _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)(from + blocks->from)),
                                        _mm_loadu_si128((const __m128i *)blocks->order)));
    else
      for (int k = 0; k < BLOCK; k++) to[i + k] = from[offsets[i + k]];
#endif
  for (; i < count; i++) to[i] = from[offsets[i]];
}

// Copies the picked pixels. The picks of `y` are `down` bytes apart, and those of `x` `across`.
static bool copy_picks(Target to, const uint8_t *ids, Picks y, int64_t down, Picks x,
                       int64_t across) {
  int64_t item = to.item, count = (x.end - x.first) * item, line = to.width * item;
  int64_t *offsets = malloc((count + !count) * sizeof *offsets);
  Block *blocks = malloc((count / BLOCK + 1) * sizeof *blocks);
  if (!offsets || !blocks) return free(offsets), free(blocks), false;
  for (int64_t i = x.first, *next = offsets; i < x.end; i++)
    for (int64_t byte = 0; byte < item; byte++) *next++ = x.at[i] * across + byte;
  plan_blocks(blocks, offsets, count);
  paint(to.ids, to.fill, item, y.first * to.width);
  for (int64_t i = y.first; i < y.end; i++) {
    uint8_t *made = to.ids + i * line;
    if (i > y.first && (!ids || y.at[i] == y.at[i - 1])) {
      memcpy(made, made - line, line);
      continue;
    }
    paint(made, to.fill, item, x.first);
    if (ids)
      copy_line(made + x.first * item, ids + y.at[i] * down, offsets, blocks, count);
    else
      memset(made + x.first * item, 0, count);
    paint(made + x.end * item, to.fill, item, to.width - x.end);
  }
  paint(to.ids + y.end * line, to.fill, item, (to.height - y.end) * to.width);
  free(offsets), free(blocks);
  return true;
}

// Returns the range that some picks span, and makes them count from its start.
static Range narrow_picks(Picks picks) {
  int64_t a = picks.at[picks.first], b = picks.at[picks.end - 1];
  Range range = {a < b ? a : b, (a < b ? b : a) + 1};
  for (int64_t i = picks.first; i < picks.end; i++) picks.at[i] -= range.first;
  return range;
}

// Moves a stored mask, which has yet to be turned by its EXIF `orientation`, through one row of a
// table. Its ids are in `png` if that is given. With neither, they are zeros.
static const char *move(Target to, Mask mask, int orientation, const int32_t *words, bool is_window,
                        const uint8_t *png, size_t size) {
  bool transposed = UPRIGHT[orientation].transpose;
  int64_t whole[] = {mask.height, mask.width};
  Picks y = {.at = malloc(to.height * sizeof *y.at)}, x = {.at = malloc(to.width * sizeof *x.at)};
  const char *failure = NULL;
  uint8_t *decoded = NULL;
  if (!y.at || !x.at)
    failure = OUT_OF_MEMORY;
  else if (!pick(&y, words, is_window, to.height, whole[transposed], UPRIGHT[orientation].rows) ||
           !pick(&x, words + 4, is_window, to.width, whole[!transposed],
                 UPRIGHT[orientation].columns))
    failure = "jaxdata: a mask is smaller than its image";
  if (y.first == y.end || x.first == x.end) y.end = y.first, png = NULL;
  if (png && !failure) {
    Range rows = narrow_picks(transposed ? x : y), columns = narrow_picks(transposed ? y : x);
    Box box = {rows.first, columns.first, rows.end - rows.first, columns.end - columns.first};
    mask = (Mask){decoded = malloc(to.item * box.height * box.width), box.height, box.width};
    failure = decoded ? decode_png_ids(decoded, to.item, png, size, box) : OUT_OF_MEMORY;
  }
  int64_t steps[] = {mask.width * to.item, to.item};
  if (!failure && !copy_picks(to, mask.ids, y, steps[transposed], x, steps[!transposed]))
    failure = OUT_OF_MEMORY;
  free(decoded), free(y.at), free(x.at);
  return failure;
}

// Allocates `rows` masks of `size`, and describes the first.
static const char *allocate(Target *to, Context *context, int64_t rows, Tensor size, Tensor fill) {
  if (size.count != 2 || fill.count != 1) return BAD_ARGUMENTS;
  const int32_t *out = size.data;
  Tensor result = output(context, 0, (int64_t[]){rows, out[0], out[1]}, 3);
  *to = (Target){result.data, out[0], out[1], fill.bytes, fill.data};
  return !result.count ? BAD_ARGUMENTS : result.data ? NULL : OUT_OF_MEMORY;
}

// (masks [N, H, W], a table of windows [N, 8] or of resizes [N, 9], size [2], fill) -> the masks.
const char *move_masks_kernel(Context *context) {
  Tensor masks = input(context, 0), table = input(context, 1);
  int64_t rows = masks.dims[0], height = masks.dims[1], width = masks.dims[2];
  bool is_window = table.count == rows * WINDOW_WORDS;
  if (!masks.count || masks.count != rows * height * width ||
      (!is_window && table.count != rows * RESIZE_WORDS))
    return BAD_ARGUMENTS;
  Target to;
  const char *failure = allocate(&to, context, rows, input(context, 2), input(context, 3));
  for (int64_t i = 0; i < rows && !failure; i++, to.ids += to.height * to.width * to.item) {
    Mask mask = {masks.data + i * (masks.bytes / rows), height, width};
    failure = move(to, mask, 1, (int32_t *)table.data + i * (table.count / rows), is_window, 0, 0);
  }
  return failure;
}

static const char *read_mask(Target to, Row row, const uint32_t *upright, const int32_t *words) {
  Mask mask = {NULL, upright[0], upright[1]};
  if (!row.address) return move(to, mask, 1, words, false, NULL, 0);
  Record record;
  Contents contents = {find_record(row, &record)};
  if (!contents.data) return DAMAGED;
  const char *failure = open_record(&contents, row, record);
  if (failure) return failure;
  if (record.kind == RAW) {
    mask.ids = contents.data;
    int64_t line = mask.width * to.item;
    bool fits = !(contents.size % line) && contents.size / line == mask.height;
    return fits ? move(to, mask, 1, words, false, NULL, 0) : DAMAGED;
  }
  bool transposed = UPRIGHT[record.orientation].transpose;
  mask.height = transposed ? record.width : record.height;
  mask.width = transposed ? record.height : record.width;
  failure = move(to, mask, record.orientation, words, false, contents.data, contents.size);
  free(contents.owned);
  return failure;
}

// (table, source [N], index [N], the images' sizes [N, 2], Resample [N], size [2], fill) -> the
// resized masks. A row is a PNG, or plain class ids of its image's size. Padding is zeros.
const char *read_masks_kernel(Context *context) {
  Tensor table = input(context, 0), sources = input(context, 1), indices = input(context, 2);
  Tensor sizes = input(context, 3), how = input(context, 4);
  if (!is_original(table.data)) return FOREIGN_TABLE;
  int64_t rows = indices.count;
  if (sources.count != rows || sizes.count != 2 * rows || how.count != rows * RESIZE_WORDS)
    return BAD_ARGUMENTS;
  Target to;
  const char *failure = allocate(&to, context, rows, input(context, 5), input(context, 6));
  for (int64_t i = 0; i < rows && !failure; i++, to.ids += to.height * to.width * to.item) {
    Row row = locate(table.data, ((int32_t *)sources.data)[i], ((int32_t *)indices.data)[i]);
    const uint32_t *size = (uint32_t *)sizes.data + 2 * i;
    failure = size[1] ? read_mask(to, row, size, (int32_t *)how.data + i * RESIZE_WORDS) : DAMAGED;
  }
  return failure;
}

// Warps one mask. `item` is a constant in each call, so that a pixel is copied in one move.
static inline void warp_mask(Target to, const uint8_t *from, const uint32_t *m, int item) {
  for (uint32_t y = 0; y < to.height; y++) {
    uint32_t across = m[1] * y + m[2], down = m[4] * y + m[5];
    for (int64_t x = 0; x < to.width; x++, to.ids += item, across += m[0], down += m[3]) {
      uint64_t column = (int32_t)across >> WARP_BITS, row = (int32_t)down >> WARP_BITS;
      bool inside = column < to.width && row < to.height;
      memcpy(to.ids, inside ? from + (row * to.width + column) * item : to.fill, item);
    }
  }
}

// (masks [N, H, W], matrices [N, steps, 6], size [2], fill) -> the warped masks, of that same size.
const char *warp_masks_kernel(Context *context) {
  static const uint32_t COPIES[] = {1 << 16, 0, 1 << 15, 0, 1 << 16, 1 << 15};
  Tensor masks = input(context, 0), matrices = input(context, 1);
  int64_t rows = masks.dims[0];
  if (!masks.count || matrices.count % (rows * WARP_WORDS)) return BAD_ARGUMENTS;
  Target to;
  const char *failure = allocate(&to, context, rows, input(context, 2), input(context, 3));
  if (failure) return failure;
  int64_t bytes = to.height * to.width * to.item;
  if (rows * bytes != masks.bytes || to.item > 4) return BAD_ARGUMENTS;
  uint8_t *before = malloc(bytes);
  if (!before) return OUT_OF_MEMORY;
  const uint32_t *m = matrices.data;
  for (int64_t i = 0; i < rows; i++, to.ids += bytes) {
    memcpy(to.ids, masks.data + i * bytes, bytes);
    for (int64_t left = matrices.count / rows; left; left -= WARP_WORDS, m += WARP_WORDS) {
      if (!memcmp(m, COPIES, sizeof COPIES)) continue;
      memcpy(before, to.ids, bytes);
      if (to.item == 1) warp_mask(to, before, m, 1);
      if (to.item == 2) warp_mask(to, before, m, 2);
      if (to.item == 4) warp_mask(to, before, m, 4);
    }
  }
  free(before);
  return NULL;
}
