// Reads a PNG's chunks, has ISA-L inflate a band of lines at a time, and converts their pixels.
#include "png.h"

#include <stdlib.h>
#include <string.h>

#include "cpu.h"

static const char BAD_PNG[] = "jaxdata: a PNG is damaged, or is not the one that was listed";
static const char NO_ROOM[] = "jaxdata: out of memory for a PNG";
enum { GREY = 0, RGB = 2, PALETTE = 3, GREY_ALPHA = 4, RGB_ALPHA = 6 };
enum { HEADER_BYTES = 33, MAX_SIDE = 65535, BAND_BYTES = 1 << 18 };

// ISA-L's `struct inflate_state`, which takes about 87 KB. Only its first fields are needed here.
typedef struct {
  uint8_t *next_out;
  uint32_t avail_out, total_out;
  const uint8_t *next_in;
  uint64_t read_in;  // The `read_in_length` bits that it has read ahead.
  uint32_t avail_in;
  int32_t read_in_length;
  uint8_t rest[120 << 10];
} Inflater;

// `codecs/native.py` points these at ISA-L's functions, so that building needs no library.
#pragma GCC visibility push(default)
void (*jaxdata_isal_inflate_init)(Inflater *);
int (*jaxdata_isal_inflate)(Inflater *);
uint32_t (*jaxdata_isal_adler32)(uint32_t sum, const uint8_t *data, uint64_t size);
#pragma GCC visibility pop

// One image while it is decoded.
typedef struct {
  const uint8_t *png;
  size_t size;
  uint8_t *to;
  int item;  // The bytes of a pixel in `to`: 3 for RGB, and 1 or 2 for class ids.
  Box box;
  bool is_strict;
  int64_t width, height;
  int depth, colour, channels;
  int scale;                // Pillow stretches grey values of few bits to 0..255.
  uint8_t colours[256][3];  // Those of the palette, or of the grey values.
  Chunk chunk;              // The one that is being inflated.
  Inflater *inflater;
  bool is_broken;  // Whether the inflater has met invalid data.
  uint32_t adler;  // The checksum of all that it has made, if `is_strict`.
} Decoder;

// The pixels that one pass holds: its first row and column, and the distances to the next.
typedef struct {
  int top, left, down, across;
} Pass;
static const Pass PLAIN[] = {{0, 0, 1, 1}};
static const Pass INTERLACED[] = {{0, 0, 8, 8}, {0, 4, 8, 8}, {4, 0, 8, 4}, {0, 2, 4, 4},
                                  {2, 0, 4, 2}, {0, 1, 2, 2}, {1, 0, 2, 1}};

// How many of `first`, `first + step` and so on are below `end`.
static int64_t count_below(int64_t first, int64_t step, int64_t end) {
  return (end - first + step - 1) / step;
}

bool next_chunk(Chunk *chunk, const uint8_t *png, size_t size) {
  size_t at = chunk->name ? chunk->name - png + 8 + chunk->length : 8;
  if (size < at + 12 || read32(png + at) > size - at - 12) return false;
  *chunk = (Chunk){png + at + 4, read32(png + at)};
  return true;
}

// Reads all that comes before the pixels, and returns whether the image is one that was asked for.
static bool read_header(Decoder *d) {
  static const int CHANNELS[] = {
      [GREY] = 1, [RGB] = 3, [PALETTE] = 1, [GREY_ALPHA] = 2, [RGB_ALPHA] = 4};
  const uint8_t *png = d->png;
  if (d->size < HEADER_BYTES || memcmp(png + 12, "IHDR", 4) || png[25] > RGB_ALPHA) return false;
  d->width = read32(png + 16), d->height = read32(png + 20);
  d->depth = png[24], d->colour = png[25], d->channels = CHANNELS[d->colour];
  Box box = d->box;
  if (d->width > MAX_SIDE || d->height > MAX_SIDE || box.top < 0 || box.left < 0 ||
      box.height < 1 || box.width < 1 || box.height > d->height - box.top ||
      box.width > d->width - box.left)
    return false;
  if (!d->depth || d->depth & (d->depth - 1) || d->depth > (d->item == 2 ? 16 : 8) ||
      (d->channels != 1 && !(d->channels && d->depth == 8 && d->item == 3)))
    return false;
  d->scale = d->colour == GREY && d->depth < 8 ? 255 / ((1 << d->depth) - 1) : 1;
  if (d->item == 3 && (d->colour == GREY || d->colour == GREY_ALPHA))
    for (int value = 0; value < 256; value++) memset(d->colours[value], value * d->scale, 3);
  for (Chunk chunk = {0}; next_chunk(&chunk, png, d->size); d->chunk = chunk) {
    if (!memcmp(chunk.name, "IDAT", 4)) return true;
    if (d->colour != PALETTE || memcmp(chunk.name, "PLTE", 4)) continue;
    memset(d->colours, 0, sizeof d->colours);
    memcpy(d->colours, chunk.name + 4, chunk.length < 768 ? chunk.length / 3 * 3 : 768);
  }
  return false;
}

// Gives the inflater the next chunk once it has used up the last, and returns whether it has data.
static bool has_input(Decoder *d) {
  while (!d->inflater->avail_in) {
    if (!next_chunk(&d->chunk, d->png, d->size) || memcmp(d->chunk.name, "IDAT", 4)) return false;
    d->inflater->next_in = d->chunk.name + 4, d->inflater->avail_in = d->chunk.length;
  }
  return true;
}

// Reads a number of `bytes` bytes that stands before or after the deflated data, or returns -1.
static int64_t read_number(Decoder *d, int bytes) {
  Inflater *z = d->inflater;
  int64_t number = 0;
  for (int bit = z->read_in_length & 7; bytes--; bit += 8)
    if (bit < z->read_in_length)
      number = number << 8 | (z->read_in >> bit & 255);
    else if (has_input(d))
      number = number << 8 | *z->next_in++, z->avail_in--;
    else
      return -1;
  return number;
}

// Inflates the next `size` bytes, and returns whether there were so many.
static bool inflate_next(Decoder *d, uint8_t *to, uint32_t size) {
  Inflater *z = d->inflater;
  z->next_out = to, z->avail_out = size;
  // If it stops with both room and input left, the data has ended.
  do d->is_broken = jaxdata_isal_inflate(z) != 0;
  while (!d->is_broken && z->avail_out && !z->avail_in && has_input(d));
  if (d->is_broken || z->avail_out) return false;
  if (d->is_strict) d->adler = jaxdata_isal_adler32(d->adler, to, size);
  return true;
}

// Writes the pixels from `first` up to `end` of an unfiltered line, `gap` pixels apart. The usual
// formats pass constants for the last four arguments, and so get loops of their own.
INLINE void convert(const Decoder *d, uint8_t *restrict to, const uint8_t *line, int64_t first,
                    int64_t end, int gap, int channels, int depth, int item) {
  for (int64_t x = first; x < end; x++, to += gap * item) {
    const uint8_t *at = line + (depth < 8 ? x * depth / 8 : x * channels * (depth / 8));
    uint16_t value = depth == 16 ? at[0] << 8 | at[1] : *at;
    if (depth < 8) value = value >> (8 - depth - x * depth % 8) & ((1 << depth) - 1);
    uint16_t id = depth < 8 ? value * d->scale : value;
    if (item == 3) memcpy(to, channels >= 3 ? at : d->colours[value], 3);
    if (item == 2) memcpy(to, &id, 2);
    if (item == 1) *to = id;
  }
}

// Writes what line number `y` of a pass has of the box.
static void write_line(const Decoder *d, Pass pass, int64_t y, const uint8_t *line) {
  Box box = d->box;
  int64_t row = pass.top + y * pass.down - box.top;
  int64_t first = count_below(pass.left, pass.across, box.left);
  int64_t end = count_below(pass.left, pass.across, box.left + box.width);
  if (row < 0 || first == end) return;
  uint8_t *to = d->to + (row * box.width + pass.left + first * pass.across - box.left) * d->item;
  bool is_bytes = pass.across == 1 && d->depth == 8;
  if (is_bytes && d->channels == d->item)
    memcpy(to, line + first * d->item, (end - first) * d->item);
  else if (is_bytes && d->channels == 4)
    convert(d, to, line, first, end, 1, 4, 8, 3);
  else if (is_bytes && d->channels == 1 && d->item == 3)
    convert(d, to, line, first, end, 1, 1, 8, 3);
  else if (pass.across == 1 && d->depth == 16)
    convert(d, to, line, first, end, 1, 1, 16, 2);
  else
    convert(d, to, line, first, end, pass.across, d->channels, d->depth, d->item);
}

// Decodes one pass. Its lines below the box are inflated only to get at another pass.
static const char *decode_pass(Decoder *d, Pass pass, bool is_last) {
  int bits = d->channels * d->depth, step = (bits + 7) / 8;
  int64_t stride = 1 + (count_below(pass.left, pass.across, d->width) * bits + 7) / 8;
  int64_t bytes = (count_below(pass.left, pass.across, d->box.left + d->box.width) * bits + 7) / 8;
  int64_t needed = count_below(pass.top, pass.down, d->box.top + d->box.height);
  int64_t lines = is_last ? needed : count_below(pass.top, pass.down, d->height);
  if (stride == 1 || !lines) return NULL;
  // A band is some whole strips. It stays in the cache between inflating and unfiltering.
  int64_t wanted = BAND_BYTES / stride < lines ? BAND_BYTES / stride + 1 : lines;
  int64_t band = count_below(0, STRIP, wanted) * STRIP, pitch = unfiltered_pitch(bytes, step);
  uint8_t *filtered = malloc(band * stride + STRIP),
          *plain = calloc(STRIP + (1 + STRIP) * pitch, 1);
  const char *failure = filtered && plain ? NULL : NO_ROOM;
  for (int64_t y = 0; y < lines && !failure; y += STRIP) {
    uint8_t *above = plain + STRIP, *strip = above + pitch;
    int count = needed - y < STRIP ? needed - y : STRIP;
    if ((y % band == 0 &&
         !inflate_next(d, filtered, (lines - y < band ? lines - y : band) * stride)) ||
        !unfilter(strip, filtered + y % band * stride, stride, count, bytes, step))
      failure = BAD_PNG;
    for (int i = 0; i < count && !failure; i++) write_line(d, pass, y + i, strip + i * pitch);
    memcpy(above, strip + (STRIP - 1) * pitch, bytes);
  }
  free(filtered), free(plain);
  return failure;
}

static const char *decode(Decoder *d) {
  if (!read_header(d)) return BAD_PNG;
  if (!(d->inflater = malloc(sizeof *d->inflater))) return NO_ROOM;
  jaxdata_isal_inflate_init(d->inflater);
  // zlib's header must name deflate, a window of at most 32 KiB, and no dictionary.
  int64_t header = read_number(d, 2);
  const char *failure = header % 31 || (header & 0x8f20) != 0x0800 ? BAD_PNG : NULL;
  int passes = d->png[28] ? 7 : 1;
  for (int i = 0; i < passes && !failure; i++)
    failure = decode_pass(d, (passes > 1 ? INTERLACED : PLAIN)[i], i == passes - 1);
  uint8_t extra;
  if (!failure && d->is_strict &&
      (inflate_next(d, &extra, 1) || d->is_broken || read_number(d, 4) != d->adler))
    failure = BAD_PNG;
  free(d->inflater);
  return failure;
}

const char *decode_png(uint8_t *to, const uint8_t *png, size_t size, Box box) {
  return decode(&(Decoder){png, size, to, 3, box});
}

const char *decode_png_ids(uint8_t *to, int item, const uint8_t *png, size_t size, Box box) {
  return item == 1 || item == 2 ? decode(&(Decoder){png, size, to, item, box}) : BAD_PNG;
}

bool decode_flawless_png(uint8_t *to, const uint8_t *png, size_t size) {
  if (size < HEADER_BYTES) return false;
  Box whole = {0, 0, read32(png + 20), read32(png + 16)};
  return !decode(&(Decoder){png, size, to, 3, whole, .is_strict = true, .adler = 1});
}
