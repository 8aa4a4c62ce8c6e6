#include "mask_png.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "png_lines.h"
#include "tensorflow.h"

// `host/runtime.py` sets this to zlib's function, so that building needs no zlib.
__attribute__((visibility("default"))) Uncompress *jaxdata_uncompress;

static const char BAD_MASK[] = "jaxdata: a mask is not the grey or palette PNG that was listed";
enum { GREY = 0, PALETTE = 3, HEADER_BYTES = 33, Z_OK = 0, Z_BUF_ERROR = -5 };

// The pixels that one pass holds: its first row and column, and the distances to the next.
typedef struct {
  int top, left, down, across;
} Pass;
static const Pass PLAIN[] = {{0, 0, 1, 1}};
static const Pass INTERLACED[] = {{0, 0, 8, 8}, {0, 4, 8, 8}, {4, 0, 8, 4}, {0, 2, 4, 4},
                                  {2, 0, 4, 2}, {0, 1, 2, 2}, {1, 0, 2, 1}};

static int64_t count_from(int64_t first, int64_t step, int64_t end) {
  return (end - first + step - 1) / step;
}

// The size of a pass's filtered lines, which start with a byte for the filter. 0 if it has none.
static int64_t line_bytes(Pass pass, int64_t width, int depth) {
  int64_t pixels = count_from(pass.left, pass.across, width);
  return pixels ? 1 + (pixels * depth + 7) / 8 : 0;
}

// Joins the compressed data in `to`, and returns its size. The record's checksum covers the file.
static size_t join_data(uint8_t *to, const uint8_t *png, size_t size) {
  size_t joined = 0;
  for (size_t at = 8; size - at >= 12;) {
    size_t length = read32(png + at);
    if (length > size - at - 12) break;
    if (!memcmp(png + at + 4, "IDAT", 4))
      memcpy(to + joined, png + at + 8, length), joined += length;
    at += 12 + length;
  }
  return joined;
}

// Writes one unfiltered line of a pass into a line of the mask.
static void unpack(uint8_t *to, Mask mask, Pass pass, const uint8_t *from, int depth, int scale) {
  uint16_t *wide = (uint16_t *)to;
  if (depth == 16 && pass.across == 1) {  // The compiler vectorizes this form.
    for (int64_t x = 0; x < mask.width; x++) wide[x] = from[2 * x] << 8 | from[2 * x + 1];
    return;
  }
  for (int64_t x = pass.left, bit = 0; x < mask.width; x += pass.across, bit += depth) {
    const uint8_t *at = from + bit / 8;
    int id = depth == 16 ? at[0] << 8 | at[1] : *at >> (8 - depth - bit % 8) & ((1 << depth) - 1);
    if (mask.item == 1)
      to[x] = id * scale;
    else
      wide[x] = id * scale;
  }
}

const char *decode_mask(Mask *mask, void **owned, const uint8_t *png, size_t size, int64_t lines) {
  if (size < HEADER_BYTES || memcmp(png + 12, "IHDR", 4) || read32(png + 16) != mask->width ||
      read32(png + 20) != mask->height)
    return BAD_MASK;
  int depth = png[24], colour = png[25], passes = png[28] ? 7 : 1;
  if ((colour != GREY && colour != PALETTE) || !depth || depth & (depth - 1) || mask->item > 2 ||
      depth > 8 * mask->item)
    return BAD_MASK;
  const Pass *first = passes == 1 ? PLAIN : INTERLACED;
  if (passes > 1) lines = mask->height;
  int64_t filtered = 0, longest = line_bytes(*PLAIN, mask->width, depth);
  for (const Pass *pass = first; pass < first + passes; pass++)
    filtered += count_from(pass->top, pass->down, lines) * line_bytes(*pass, mask->width, depth);

  // Plain lines of bytes are used where they are. Any others are unpacked in front of them.
  bool in_place = passes == 1 && depth == 8 && mask->item == 1;
  mask->line = in_place ? longest : mask->width * mask->item;
  int64_t unpacked = in_place ? 0 : lines * mask->line;
  uint8_t *ids = *owned = malloc(unpacked + longest + filtered + size);
  if (!ids) return OUT_OF_MEMORY;
  uint8_t *zeros = memset(ids + unpacked, 0, longest), *line = zeros + longest;
  uint8_t *packed = line + filtered;
  mask->ids = in_place ? line + 1 : ids;
  // zlib stops when the lines that are needed are full.
  unsigned long made = filtered, length = join_data(packed, png, size);
  int status = jaxdata_uncompress(line, &made, packed, length);
  if ((status != Z_OK && status != Z_BUF_ERROR) || made != filtered) return BAD_MASK;

  // Pillow, which reads a mask in Python, stretches grey values of few bits to 0..255.
  int scale = colour == GREY && depth < 8 ? 255 / ((1 << depth) - 1) : 1;
  for (const Pass *pass = first; pass < first + passes; pass++) {
    int64_t bytes = line_bytes(*pass, mask->width, depth);
    const uint8_t *above = zeros;
    for (int64_t y = pass->top; bytes && y < lines; y += pass->down, above = line, line += bytes) {
      if (!unfilter(*line, line + 1, above + 1, bytes - 1, depth == 16 ? 2 : 1)) return BAD_MASK;
      if (!in_place) unpack(ids + y * mask->line, *mask, *pass, line + 1, depth, scale);
    }
  }
  return NULL;
}
