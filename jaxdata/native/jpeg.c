// Decodes the Huffman codes of the MCUs that a crop needs. Restart markers cut the compressed data
// into segments that decode independently, so those outside the crop are left out. Within a
// segment, the codes of the other MCUs are stepped over without working out their values.
#include "jpeg.h"

#include <stdlib.h>

#include "jpeg_bits.h"
#include "jpeg_planes.h"
#include "table.h"
#include "tensorflow.h"

// Fills the `1 << bits` leaps of an AC table, with up to three symbols each.
INLINE void fill_leaps(Leap *leaps, const Huffman *table, int bits) {
  for (int prefix = 0; prefix < 1 << bits; prefix++) {
    int total = 0, advance = 0;
    for (int n = 0; n < (bits > FAST_BITS ? 3 : 2); n++) {
      int index = ((uint64_t)prefix << total >> (bits - FAST_BITS)) % (1 << FAST_BITS);
      Symbol next = table->fast[index];
      if (!next.total || advance >= END_OF_BLOCK || total + table->lengths[index] > bits) break;
      if (total + next.total > LONGEST_LEAP) break;
      total += next.total, advance += next.advance < END_OF_BLOCK ? next.advance : END_OF_BLOCK;
    }
    leaps[prefix] = (Leap){total, total ? advance : 63};
  }
}

// Steps over the rest of a block, from its coefficient `k` on, with two leaps for each refill.
INLINE void skip_rest(Reader *reader, const Huffman *table, const Leap *leaps, int leap_bits,
                      uint64_t k, bool *failed) {
  while (k < 63) {
    Leap leap = leaps[reader->bits >> (64 - leap_bits)];
    // A block that is full has no EOB, so a leap to its end might take in the next block.
    if (__builtin_expect(k + leap.advance % END_OF_BLOCK >= 63, 0)) {
      next_value(reader, table, &k, failed);
      continue;
    }
    use(reader, refilled(reader), leap.total);
    if ((k += leap.advance) >= 63) break;
    leap = leaps[reader->bits >> (64 - leap_bits)];
    if (__builtin_expect(k + leap.advance % END_OF_BLOCK >= 63, 0)) continue;
    reader->bits <<= leap.total, reader->count -= leap.total, k += leap.advance;
  }
}

// Decodes a block into one half of a BlockPair, as far as its coefficient `last`. Its first value
// is relative to `dc`, which is that of the last block of the same component.
INLINE void read_block(int16_t *values, uint64_t last, Reader *reader, const Planes *p,
                       const Header *header, int c, int16_t *dc, bool *failed) {
  const Huffman *table = header->ac[c];
  uint64_t k = 0;
  dc[c] += next_value(reader, header->dc[c], &k, failed);
  if (values) values[0] = dc[c];
  while (k < last) {
    int value = next_value(reader, table, &k, failed);
    values[zigzag_places[k]] = value;
  }
  if (last < 63)
    skip_rest(reader, table, p->leaps[c], p->leap_bits, k, failed);
  else
    *failed |= values[DISCARDED] != 0;
}

// Which coefficients of an MCU are decoded: none, the lowest for a reduced image, or all.
enum { SKIPPED, LOWEST, FULL };

// Reads the MCU in the planes' column `x`. The loop is unrolled, since among the unpredictable
// branches of the codes the processor would also mispredict the loop's own.
INLINE void read_mcu(Planes *p, const Header *header, int64_t x, int mode, Reader *reader,
                     int16_t *dc, bool *failed) {
  int lumas = header->down * header->across;  // Blocks 0 to 3 are luma, and 4 and 5 chroma.
#pragma GCC unroll 6
  for (int block = 0; block < 6; block++) {
    int c = block < 4 ? 0 : block - 3;
    if (c ? header->components == 1 : block >= lumas) continue;
    int16_t *values = mode == SKIPPED ? NULL : block_in(p, lumas, c ? lumas + c - 1 : block, x);
    int last = mode == SKIPPED ? 0 : mode == FULL ? 63 : p->last[c];
    read_block(values, last, reader, p, header, c, dc, failed);
  }
}

// The compressed data between two markers. It is unstuffed into a window, PIECE_BYTES at a time, so
// it stays in the cache and nothing below the crop is touched.
typedef struct {
  const uint8_t *data;  // The part that is ready, after which MCU_BYTES more can be read.
  int64_t size;
  const uint8_t *rest, *marker;  // The part that is not.
  uint8_t *window;
  int32_t row, column, count;  // Its first MCU, and how many to read.
  bool is_whole;               // Whether those are all that it has.
} Segment;
enum { PIECE_BYTES = 1 << 13 };

// Moves the last ready bytes, which start at `kept`, to the window's start, and adds a piece.
static const uint8_t *slide(Segment *s, const uint8_t *kept) {
  s->size -= kept - s->data;
  s->data = memmove(s->window, kept, s->size);
  s->size += unstuff(s->window + s->size, &s->rest, s->marker, PIECE_BYTES);
  return s->data;
}

VECTORIZED(read_segment, (Planes * p, const Header *header, Segment *segment, bool *sound),
           (p, header, segment, sound)) {
  Reader reader = reader_at(segment->data);
  int64_t row = segment->row, column = segment->column, used = 0;
  int16_t dc[3] = {0};
  bool failed = false;
  for (int left = segment->count; left && !failed; left--) {
    if (segment->rest < segment->marker && segment->data + segment->size - reader.at < MCU_BYTES)
      reader.at = slide(segment, reader.at);
    int64_t x = column - p->columns.first;
    bool is_outside = row < p->rows.first || x < 0 || column >= p->columns.end;
    if (is_outside)
      read_mcu(p, header, x, SKIPPED, &reader, dc, &failed);
    else if (p->side == 8)
      read_mcu(p, header, x, FULL, &reader, dc, &failed);
    else
      read_mcu(p, header, x, LOWEST, &reader, dc, &failed);
    if (!is_outside) transform_mcu(p, header, row, x);
    used = bytes_used(&reader, segment->data);
    failed |= used > segment->size;
    if (++column == p->per_row) column = 0, row++;
  }
  *sound = !failed && (!segment->is_whole || used == segment->size);
}

static bool read_segments(Planes *p, const Header *header, const uint8_t *end) {
  uint8_t window[MCU_BYTES + PIECE_BYTES + MCU_BYTES];
  int32_t first = p->rows.first * p->per_row + p->columns.first;
  int32_t last = (p->rows.end - 1) * p->per_row + p->columns.end;
  int32_t interval = header->scan.interval ? header->scan.interval : INT32_MAX;
  const uint8_t *at = header->scan.data;
  // Without restart markers, the only marker is known without a search if it ends the file.
  bool is_known = !header->scan.interval && end - at > 1 && end[-2] == 0xFF && end[-1] == END;
  for (int32_t mcu = 0, number = 0, count; mcu < last; mcu += count, number++) {
    bool is_stuffed = is_known, sound;
    const uint8_t *data = at, *marker = is_known ? end - 2 : next_marker(at, end, &is_stuffed);
    if (!marker || (marker[1] != RESTART + number % 8 && marker[1] != END)) return false;
    at = marker + 2, count = last - mcu < interval ? last - mcu : interval;
    if (marker[1] == END && mcu + count < last) return false;
    if (mcu + count <= first) continue;
    Segment s = {data, marker - data, marker, marker, window,
                 mcu / p->per_row, mcu % p->per_row, count, count == interval};
    if (s.column + count <= p->columns.first ||
        (s.column >= p->columns.end && s.column + count <= p->per_row + p->columns.first))
      continue;
    if (is_stuffed || end - marker < MCU_BYTES) s.size = 0, s.rest = data, slide(&s, data);
    read_segment(p, header, &s, &sound);
    if (!sound) return false;
  }
  return true;
}

static const char *read_baseline(Planes *p, const Header *header, const uint8_t *end) {
  // Tiles are left out whole. Longer leaps are worth their larger tables only in a large file.
  bool skips = header->scan.interval != 1 || p->side < 8;
  Leap leaps[3][1 << LEAP_BITS];
  p->leap_bits = end - header->scan.data > 400000 ? LEAP_BITS : FAST_BITS;
  for (int c = 0; c < header->components && skips; c++) {
    bool is_shared = c && header->ac[c] == header->ac[c - 1];
    if (!is_shared && p->leap_bits == FAST_BITS) fill_leaps(leaps[c], header->ac[c], FAST_BITS);
    if (!is_shared && p->leap_bits == LEAP_BITS) fill_leaps(leaps[c], header->ac[c], LEAP_BITS);
    p->leaps[c] = is_shared ? p->leaps[c - 1] : leaps[c];
  }
  return read_segments(p, header, end) ? NULL : DAMAGED;
}

// The last chroma sample along one axis that is both within the image and in the planes.
static int64_t last_sample(int64_t pixels, int factor, Range mcus) {
  return clamp((pixels - 1) / factor, 0, 8 * mcus.end - 1) - 8 * mcus.first;
}

void convert_planes(const Planes *p, const Header *header, Range rows) {
  Box box = p->box;
  int high = p->side * header->down, wide = p->side * header->across;  // The pixels of an MCU.
  int down = high / p->high, across = wide / p->wide;
  int64_t top = box.top - high * rows.first, left = box.left - wide * p->columns.first;
  int64_t last_row = last_sample(header->height, down, rows);
  int64_t last = last_sample(header->width, across, p->columns);
  for (int c = 0; c < 2 && across == 2; c++)
    for (int64_t y = 0; y <= last_row; y++) {
      uint8_t *line = p->chroma[c] + y * p->chroma_stride;
      line[-1] = line[0], line[last + 1] = line[last];
    }
  int64_t end = clamp(top + box.height, 0, high * (rows.end - rows.first));
  for (int64_t y = top < 0 ? 0 : top; y < end; y++) {
    Lines lines = {.luma = p->luma + y * p->stride + left, .shared = down * across};
    int64_t near = y >> (down - 1), far = clamp(near + (down - 1) * (y % 2 ? 1 : -1), 0, last_row);
    for (int c = 0; c < 2; c++) {
      lines.near[c] = p->chroma[c] + near * p->chroma_stride + (left >> (across - 1));
      lines.far[c] = p->chroma[c] + far * p->chroma_stride + (left >> (across - 1));
    }
    convert_line(p->rgb + 3 * (y - top) * box.width, lines, box.width);
  }
}

// The MCUs that some pixels need along one axis. Subsampled chroma also needs the next pixel's.
static Range mcus_under(int64_t first, int64_t count, int64_t size, int factor, int shift) {
  int reach = shift ? 0 : factor - 1, pixels = 8 * factor >> shift;
  return (Range){clamp(first - reach, 0, size) / pixels,
                 clamp(first + count - 1 + reach, 0, size - 1) / pixels + 1};
}

const char *decode_jpeg(uint8_t *to, const uint8_t *jpeg, size_t size, Box box, int shift) {
  enum { BEFORE = 8, AFTER = 32 };  // The room beside a line.
  // The last coefficient, in zigzag order, that a block of each side is made from. The finest
  // ones that would still fit hardly pass the filter of a resize by two or more.
  static const int LAST[] = {[1] = 0, [2] = 4, [4] = 12, [8] = 63};
  Header header;
  if (!read_header(&header, jpeg, jpeg + size)) return DAMAGED;
  if (box.top < 0 || box.left < 0 || box.left % 2 || box.height < 1 || box.width < 1 || shift & ~3)
    return BAD_ARGUMENTS;
  int height = ((header.height - 1) >> shift) + 1, width = ((header.width - 1) >> shift) + 1;
  if (box.height > height - box.top || box.width > width - box.left) return DAMAGED;
  int side = 8 >> shift, high = shift ? side * header.down : 8;
  int wide = shift ? side * header.across : 8;
  Planes p = {to,
              box,
              mcus_under(box.top, box.height, height, header.down, shift),
              mcus_under(box.left, box.width, width, header.across, shift),
              (header.width - 1) / (8 * header.across) + 1,
              side, high, wide, {LAST[side], LAST[wide], LAST[wide]}};
  int64_t rows = shift ? 1 : p.rows.end - p.rows.first, columns = p.columns.end - p.columns.first;
  int64_t chroma_line = BEFORE + wide * columns + AFTER;
  bool is_grey = header.components == 1;  // Then one line of neutral chroma serves for all.
  p.stride = side * header.across * columns + AFTER, p.chroma_stride = is_grey ? 0 : chroma_line;
  p.luma = malloc(side * header.down * rows * p.stride);
  uint8_t *blue = malloc((is_grey ? 1 : high * rows) * chroma_line);
  uint8_t *red = is_grey ? NULL : malloc(high * rows * chroma_line);
  const char *failure = OUT_OF_MEMORY;
  if (p.luma && blue && (red || is_grey)) {
    p.chroma[0] = blue + BEFORE, p.chroma[1] = (is_grey ? blue : red) + BEFORE;
    if (is_grey) memset(blue, 128, chroma_line);
    failure = header.is_progressive ? read_progressive(&p, &header, jpeg + size)
                                    : read_baseline(&p, &header, jpeg + size);
  }
  if (!failure && !shift) convert_planes(&p, &header, p.rows);
  free(p.luma), free(blue), free(red);
  return failure;
}
