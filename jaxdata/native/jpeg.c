// Decodes the Huffman codes of the MCUs that a crop needs. Restart markers cut the compressed data
// into segments that decode independently, so those outside the crop are left out. Within a
// segment, the codes of the other MCUs are stepped over without working out their values.
#include "jpeg.h"

#include <stdlib.h>
#include <string.h>

#include "cpu.h"
#include "jpeg_header.h"
#include "resize.h"
#include "table.h"
#include "tensorflow.h"

// No MCU makes the decoder read past this many bytes.
enum { MCU_BYTES = 6 * 64 * 4 + 32 };

// Reads bits from the top of `bits`, of which `count` are known to be there.
typedef struct {
  const uint8_t *at;
  uint64_t bits, count;
} Reader;

static Symbol long_symbol(const Huffman *table, int32_t prefix) {
  for (int length = FAST_BITS + 1; length <= 16; length++)
    if (prefix < table->limits[length])
      return table->all[(prefix >> (16 - length)) + table->offsets[length]];
  return (Symbol){0};
}

// Returns the next 56 bits or more, of which `use` must then take some. At least 25 bits are left
// from the last refill, so a lookup in `reader->bits` need not wait for this one.
INLINE uint64_t refilled(Reader *reader) {
  uint64_t word;
  memcpy(&word, reader->at, 8);
  reader->at += (63 - reader->count) >> 3;
  return reader->bits | __builtin_bswap64(word) >> reader->count;
}

INLINE void use(Reader *reader, uint64_t bits, uint64_t count) {
  reader->bits = bits << count, reader->count = (reader->count | 56) - count;
}

// Decodes one coefficient, and moves `k` to its place in the zigzag order. A code that does not
// exist sets `failed`, and ends the block.
INLINE int next_value(Reader *reader, const Huffman *table, uint64_t *k, bool *failed) {
  const Symbol *symbol = table->fast + (reader->bits >> (64 - FAST_BITS));
  uint64_t bits = refilled(reader);
  Symbol rare;
  if (__builtin_expect(!symbol->total, 0)) {
    rare = long_symbol(table, bits >> 48), symbol = &rare;
    if (!rare.total) *failed = true, rare.advance = 64;
  }
  use(reader, bits, symbol->total);
  *k += symbol->advance;
  // A value whose first bit is 0 is negative, and its bits are the complement of its magnitude.
  int64_t rest = bits << symbol->length, negative = ~rest >> 63;
  return ((uint64_t)(rest ^ negative) >> 1 >> (63 - symbol->size) ^ negative) - negative;
}

// Decodes a block into one half of a BlockPair. Its first value is relative to `dc`, which is that
// of the last block of the same component.
INLINE void read_block(int16_t *values, Reader *reader, const Header *header, int c, int16_t *dc,
                       bool *failed) {
  const Huffman *table = header->ac[c];
  uint64_t k = 0;
  values[0] = dc[c] += next_value(reader, header->dc[c], &k, failed);
  while (k < 63) {
    int value = next_value(reader, table, &k, failed);
    values[zigzag_places[k]] = value;
  }
  *failed |= values[DISCARDED] != 0;
}

// Steps over a block, mostly two symbols at a time.
INLINE void skip_block(Reader *reader, const Header *header, int c, int16_t *dc, bool *failed) {
  const Huffman *table = header->ac[c];
  uint64_t k = 0;
  dc[c] += next_value(reader, header->dc[c], &k, failed);
  while (k < 63) {
    uint64_t index = reader->bits >> (64 - FAST_BITS);
    const Leap *leap = table->leaps + index;
    // A block that is full has no EOB, so the second symbol may be the next block's.
    if (__builtin_expect(!leap->total || k + table->fast[index].advance >= 63, 0))
      next_value(reader, table, &k, failed);
    else
      use(reader, refilled(reader), leap->total), k += leap->advance;
  }
}

// Returns the next marker in compressed data, or NULL. A 0xFF followed by 0 is data, not a marker,
// and sets `is_stuffed`.
static const uint8_t *next_marker(const uint8_t *at, const uint8_t *end, bool *is_stuffed) {
  while (end - at > 1 && (at = memchr(at, 0xFF, end - at - 1))) {
    if (at[1]) return at;
    at += 2, *is_stuffed = true;
  }
  return NULL;
}

// Copies compressed data without the zero after each 0xFF, and returns the size of the copy.
static int64_t unstuff(uint8_t *to, const uint8_t *at, const uint8_t *end) {
  int64_t size = 0;
  for (const uint8_t *last; (last = memchr(at, 0xFF, end - at)); at = last + 2)
    memcpy(to + size, at, last + 1 - at), size += last + 1 - at;
  memcpy(to + size, at, end - at);
  return size + (end - at);
}

// The samples of a rectangle of MCUs. Each line has room for what `convert_line` reads beside it.
typedef struct {
  Range rows, columns;  // These count MCUs.
  int32_t per_row;      // The MCUs in a row of the whole image.
  uint8_t *luma, *chroma[2];
  int64_t stride;  // That of luma. The two kinds of chroma share lines of `chroma_stride`.
  int64_t chroma_stride;
  BlockPair pairs[3];  // The coefficients of up to four blocks of luma, and of the two of chroma.
} Planes;

// Turns the coefficients of the MCU at `y` and `x` into samples. An MCU with one block of luma
// shares a pair with its neighbour to the right.
INLINE void transform_mcu(Planes *p, const Header *header, int64_t y, int64_t x) {
  bool waits = header->across == 1 && x % 2 == 0 && p->columns.first + x + 1 < p->columns.end;
  for (int half = 0; half < header->down && !waits; half++) {
    uint8_t *to = p->luma + 8 * ((header->down * y + half) * p->stride + (header->across * x & -2));
    inverse_dct((uint8_t *[]){to, to + 8}, p->stride, p->pairs + half, header->quantizers);
  }
  int64_t offset = 8 * (y * p->chroma_stride + x);
  if (header->components == 3)
    inverse_dct((uint8_t *[]){p->chroma[0] + offset, p->chroma[1] + offset}, p->chroma_stride,
                p->pairs + 2, header->quantizers + 1);
}

// The compressed data between two markers, without stuffing. MCU_BYTES more can be read.
typedef struct {
  const uint8_t *data;
  int64_t size;
  int32_t row, column, count;  // Its first MCU, and how many to read.
  bool is_whole;               // Whether those are all that it has.
} Segment;

VECTORIZED(read_segment, (Planes * p, const Header *header, const Segment *segment, bool *sound),
           (p, header, segment, sound)) {
  uint64_t word;
  memcpy(&word, segment->data, 8);
  Reader reader = {segment->data + 7, __builtin_bswap64(word), 56};
  int lumas = header->down * header->across, blocks = lumas + header->components - 1;
  int64_t row = segment->row, column = segment->column, used = 0;
  int16_t dc[3] = {0};
  bool failed = false;
  for (int left = segment->count; left && !failed; left--) {
    int64_t y = row - p->rows.first, x = column - p->columns.first;
    if (y < 0 || x < 0 || column >= p->columns.end) {
      for (int block = 0; block < blocks; block++)
        skip_block(&reader, header, block < lumas ? 0 : block - lumas + 1, dc, &failed);
    } else {
      for (int block = 0; block < blocks; block++) {
        int c = block < lumas ? 0 : block - lumas + 1, half = c ? 3 + c : lumas > 1 ? block : x % 2;
        read_block(p->pairs[half / 2].values + 8 * (half % 2), &reader, header, c, dc, &failed);
      }
      transform_mcu(p, header, y, x);
    }
    used = (8 * (reader.at - segment->data) - (int64_t)reader.count + 7) / 8;
    failed |= used > segment->size;
    if (++column == p->per_row) column = 0, row++;
  }
  *sound = !failed && (!segment->is_whole || used == segment->size);
}

// `copy` has room for the compressed data and MCU_BYTES more.
static bool read_planes(Planes *p, const Header *header, const uint8_t *end, uint8_t *copy) {
  int32_t first = p->rows.first * p->per_row + p->columns.first;
  int32_t last = (p->rows.end - 1) * p->per_row + p->columns.end;
  int32_t interval = header->interval ? header->interval : INT32_MAX;
  const uint8_t *at = header->data;
  for (int32_t mcu = 0, number = 0, count; mcu < last; mcu += count, number++) {
    bool is_stuffed = false, sound;
    const uint8_t *data = at, *marker = next_marker(at, end, &is_stuffed);
    if (!marker || (marker[1] != RESTART + number % 8 && marker[1] != END)) return false;
    at = marker + 2, count = last - mcu < interval ? last - mcu : interval;
    if (marker[1] == END && mcu + count < last) return false;
    if (mcu + count <= first) continue;
    Segment s = {data, marker - data, mcu / p->per_row, mcu % p->per_row, count, count == interval};
    if (s.column + count <= p->columns.first ||
        (s.column >= p->columns.end && s.column + count <= p->per_row + p->columns.first))
      continue;
    if (is_stuffed || end - marker < MCU_BYTES) s.size = unstuff(copy, data, marker), s.data = copy;
    read_segment(p, header, &s, &sound);
    if (!sound) return false;
  }
  return true;
}

// The last chroma sample along one axis that is both within the image and in the planes.
static int64_t last_sample(int64_t pixels, int factor, Range mcus) {
  return clamp((pixels - 1) / factor, 0, 8 * mcus.end - 1) - 8 * mcus.first;
}

static void convert_planes(uint8_t *to, const Planes *p, const Header *header, Box box) {
  int down = header->down, across = header->across;
  int64_t top = box.top - 8 * down * p->rows.first, left = box.left - 8 * across * p->columns.first;
  int64_t last_row = last_sample(header->height, down, p->rows);
  int64_t last = last_sample(header->width, across, p->columns);
  for (int c = 0; c < 2 && across == 2; c++)
    for (int64_t y = 0; y <= last_row; y++) {
      uint8_t *line = p->chroma[c] + y * p->chroma_stride;
      line[-1] = line[0], line[last + 1] = line[last];
    }
  for (int64_t y = top; y < top + box.height; y++, to += 3 * box.width) {
    Lines lines = {.luma = p->luma + y * p->stride + left, .shared = down * across};
    int64_t near = y >> (down - 1), far = clamp(near + (down - 1) * (y % 2 ? 1 : -1), 0, last_row);
    for (int c = 0; c < 2; c++) {
      lines.near[c] = p->chroma[c] + near * p->chroma_stride + (left >> (across - 1));
      lines.far[c] = p->chroma[c] + far * p->chroma_stride + (left >> (across - 1));
    }
    convert_line(to, lines, box.width);
  }
}

// The MCUs that some pixels need along one axis. Subsampled chroma also needs the next pixel's.
static Range mcus_under(int64_t first, int64_t count, int64_t size, int factor) {
  return (Range){clamp(first - factor + 1, 0, size) / (8 * factor),
                 clamp(first + count + factor - 2, 0, size - 1) / (8 * factor) + 1};
}

const char *decode_jpeg(uint8_t *to, const uint8_t *jpeg, size_t size, Box box) {
  enum { MARGIN = 32 };
  Header header;
  if (!read_header(&header, jpeg, jpeg + size)) return DAMAGED;
  if (box.top + box.height > header.height || box.left + box.width > header.width) return DAMAGED;
  if (box.top < 0 || box.left < 0 || box.left % 2 || box.height < 1 || box.width < 1)
    return BAD_ARGUMENTS;
  Planes p = {mcus_under(box.top, box.height, header.height, header.down),
              mcus_under(box.left, box.width, header.width, header.across),
              (header.width - 1) / (8 * header.across) + 1};
  int64_t lines = 8 * (p.rows.end - p.rows.first), width = 8 * (p.columns.end - p.columns.first);
  int64_t chroma_line = 2 * (width + MARGIN);
  bool is_grey = header.components == 1;  // Then one line of neutral chroma serves for all.
  p.stride = header.across * width + 2 * MARGIN, p.chroma_stride = is_grey ? 0 : chroma_line;
  int64_t luma_bytes = header.down * lines * p.stride;
  int64_t bytes = luma_bytes + (is_grey ? 1 : lines) * chroma_line + MARGIN;
  if (!(p.luma = malloc(bytes + size + MCU_BYTES))) return OUT_OF_MEMORY;
  p.chroma[0] = p.luma + luma_bytes + 8, p.chroma[1] = p.chroma[0] + chroma_line / 2;
  if (is_grey) memset(p.chroma[0], 128, chroma_line);
  bool sound = read_planes(&p, &header, jpeg + size, p.luma + bytes);
  if (sound) convert_planes(to, &p, &header, box);
  free(p.luma);
  return sound ? NULL : DAMAGED;
}
