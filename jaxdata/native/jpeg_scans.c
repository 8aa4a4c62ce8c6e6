// Decodes a progressive JPEG, whose scans each add some bits of some coefficients to all blocks.
// The scans are read side by side, one row of MCUs at a time. So every scan stops at the crop's
// last row, and only one row's coefficients are ever held. For the blocks outside the crop it is
// enough to know which coefficients are not zero, since that decides how later scans are read.
#include <stdlib.h>

#include "jpeg_bits.h"
#include "jpeg_planes.h"
#include "table.h"
#include "tensorflow.h"

enum { MOST_SCANS = 64 };

// One component's blocks in a row of MCUs. Only the values whose bit is set in `nonzero` count,
// and the first.
typedef struct {
  int down, across;       // Its blocks in an MCU.
  int64_t height, width;  // Its blocks in the image, without those that only fill up an MCU.
  int64_t stride;         // The blocks in a line.
  uint64_t *nonzero;
  int16_t (*values)[64];  // In zigzag order.
} Blocks;

// A scan, and how far it has been read.
typedef struct {
  Scan scan;             // Its `data` moves on to the next segment.
  const uint8_t *end;    // Where the marker after its last segment ends.
  uint8_t *copy;         // The current segment without stuffing. NULL if the scan is not needed.
  int64_t size, left;    // The bytes of that segment, and the MCUs of it that are still to read.
  int64_t ended;         // How many of the next blocks a run of EOBs has ended already.
  int segments;
  int16_t dc[3];
  Reader reader;
  Huffman codes[];  // One table for each of its components.
} Progress;

// The bits from `first` to `last`.
static uint64_t band_of(int first, int last) { return ~0ULL << first & ~0ULL >> (63 - last); }

// `ones_before[byte]` has one byte for each 0 in `byte`: how many of the bits below it are 1.
static uint64_t ones_before[256];

__attribute__((constructor)) static void fill_ones_before(void) {
  for (int byte = 0; byte < 256; byte++)
    for (int bit = 0, zeros = 0; bit < 8; bit++)
      if (!(byte >> bit & 1)) ones_before[byte] |= (uint64_t)(bit - zeros) << 8 * zeros, zeros++;
}

// Appends the next `count` bits to `bits`.
INLINE uint64_t with_next(uint64_t bits, Reader *reader, uint64_t count) {
  for (uint64_t some; count; count -= some) {
    uint64_t next = refilled(reader);
    use(reader, next, some = count < 31 ? count : 31);
    bits = bits << some | leading(next, some);
  }
  return bits;
}

// Reads the length of a run of EOBs, which includes the current block.
INLINE int64_t run_of(Reader *reader, const Symbol *symbol, uint64_t bits) {
  uint64_t size = symbol->advance - END_OF_BLOCK;
  use(reader, bits, symbol->total + size);
  return (1 << size) + leading(bits << symbol->total, size);
}

// Reads the top bits of a block's band. Returns which of its coefficients are not zero.
INLINE uint64_t begin_block(int16_t *values, Reader *reader, const Huffman *table, Scan scan,
                            int64_t *ended, bool *failed) {
  uint64_t found = 0, bits;
  for (int64_t k = scan.first - 1; k < scan.last;) {
    const Symbol *symbol = next_symbol(reader, table, &bits, failed);
    if ((k += symbol->advance) > scan.last) {
      if (symbol->advance < END_OF_BLOCK) return *failed = true, 0;
      *ended = run_of(reader, symbol, bits) - 1;
      break;
    }
    use(reader, bits, symbol->total);
    values[k] = value_of(symbol, bits) * (1 << scan.low);
    found |= (uint64_t)(values[k] != 0) << k;
  }
  return found;
}

// Reads one more bit of a block's band, in which the coefficients `old` are not zero. A symbol
// counts the zeros up to a new coefficient, and is followed by one bit for each old one on the way.
// Those bits are put in `corrections`, and counted in `passed`. Returns the new coefficients.
INLINE uint64_t refine_block(int16_t *values, uint64_t old, Reader *reader, const Huffman *table,
                             Scan scan, int64_t *ended, uint64_t *corrections, uint64_t *passed,
                             bool *failed) {
  uint8_t old_before[64 + 8];  // For each zero of the band, how many old coefficients precede it.
  uint64_t found = 0, bits, band = old >> scan.first;
  for (int at = 0; at < 64; at += 8) {
    uint64_t ones = __builtin_popcountll(band & ((1ULL << at) - 1));
    uint64_t eight = ones_before[band >> at & 255] + ones * 0x0101010101010101;
    memcpy(old_before + at - ones, &eight, 8);
  }
  int64_t last_zero = scan.last - scan.first - __builtin_popcountll(old);
  for (int64_t zero = -1, k = 0; k < scan.last;) {
    const Symbol *symbol = next_symbol(reader, table, &bits, failed);
    if ((zero += symbol->advance) > last_zero) {
      if (symbol->advance < END_OF_BLOCK) return *failed = true, 0;
      *ended = run_of(reader, symbol, bits) - 1;
      break;
    }
    uint64_t count = old_before[zero] - *passed, total = symbol->total;
    if (__builtin_expect(total + count > 31, 0))
      use(reader, bits, total), *corrections = with_next(*corrections, reader, count);
    else
      use(reader, bits, total + count),
          *corrections = *corrections << count | leading(bits << total, count);
    *passed = old_before[zero], k = scan.first + zero + *passed;
    int value = value_of(symbol, bits);
    *failed |= value < -1 || value > 1;
    found |= (uint64_t)(value & 1) << k;
    values[k] = value * (1 << scan.low);
  }
  return found;
}

// Reads `count` adjacent blocks of an AC scan. Those in `crop` get their coefficients `wanted`.
VECTORIZED(read_bands,
           (Progress * s, uint64_t *nonzero, int16_t (*values)[64], int64_t count, Range crop,
            uint64_t wanted, bool *sound),
           (s, nonzero, values, count, crop, wanted, sound)) {
  Scan scan = s->scan;
  Reader reader = s->reader;
  const uint8_t *stop = s->copy + s->size + 8;
  uint64_t band = band_of(scan.first, scan.last);
  int64_t ended = s->ended;
  bool failed = false;
  for (int64_t x = 0; x < count && !scan.high && reader.at <= stop; x++) {
    if (ended)
      ended--;
    else
      nonzero[x] |= begin_block(values[x], &reader, s->codes, scan, &ended, &failed);
  }
  for (int64_t x = 0; x < count && scan.high && reader.at <= stop; x++) {
    uint64_t old = nonzero[x] & band, corrections = 0, passed = 0;
    int16_t *v = values[x];
    if (ended)
      ended--;
    else
      nonzero[x] |=
          refine_block(v, old, &reader, s->codes, scan, &ended, &corrections, &passed, &failed);
    corrections = with_next(corrections, &reader, __builtin_popcountll(old) - passed);
    if (x < crop.first || x >= crop.end) continue;
    corrections = corrections << 1 << (63 - __builtin_popcountll(old));
    for (old &= wanted; old; old &= old - 1, corrections <<= 1) {
      int k = __builtin_ctzll(old), step = (int64_t)corrections >> 63 & 1 << scan.low;
      v[k] += (step ^ v[k] >> 15) - (v[k] >> 15);
    }
  }
  s->reader = reader, s->ended = ended, *sound = !failed;
}

// Reads adjacent MCUs of a DC scan. In a scan of one component, an MCU is a block of its line `y`.
VECTORIZED(read_means, (Progress * s, const Blocks *all, int64_t y, Range mcus, bool *sound),
           (s, all, y, mcus, sound)) {
  Scan scan = s->scan;
  Reader reader = s->reader;
  const uint8_t *stop = s->copy + s->size + 8;
  bool failed = false, is_alone = scan.component != ALL;
  for (int64_t x = mcus.first; x < mcus.end && reader.at <= stop; x++)
    for (int n = 0; n < (is_alone ? 1 : 3); n++) {
      const Blocks *b = all + (is_alone ? scan.component : n);
      int down = is_alone ? 1 : b->down, across = is_alone ? 1 : b->across;
      for (int block = 0; block < down * across; block++) {
        int16_t *v = b->values[(y + block / 2) * b->stride + across * x + block % 2];
        uint64_t k = 0;
        if (scan.high)
          *v |= with_next(0, &reader, 1) << scan.low;
        else
          *v = (s->dc[n] += next_value(&reader, s->codes + n, &k, &failed)) * (1 << scan.low);
      }
    }
  s->reader = reader, *sound = !failed;
}

// Moves a scan on to the data after its next restart marker, or to its first data.
static bool begin_segment(Progress *s) {
  bool is_stuffed;
  const uint8_t *marker = next_marker(s->scan.data, s->end, &is_stuffed);
  if (!marker || (marker + 2 < s->end && marker[1] != RESTART + s->segments++ % 8)) return false;
  s->size = unstuff(s->copy, &s->scan.data, marker, INT64_MAX), s->scan.data = marker + 2;
  s->reader = reader_at(s->copy), s->left = s->scan.interval ? s->scan.interval : INT64_MAX;
  s->ended = s->dc[0] = s->dc[1] = s->dc[2] = 0;
  return true;
}

// Reads what one scan has for a row of MCUs.
static bool read_row(Progress *s, const Blocks *all, const Planes *p, int64_t row) {
  int c = s->scan.component;
  Blocks b = c == ALL ? (Blocks){1, 1, p->rows.end, p->per_row} : all[c];
  for (int64_t y = 0; y < b.down && row * b.down + y < b.height; y++)
    for (int64_t x = 0, count; x < b.width; x += count, s->left -= count) {
      if (!s->left && !begin_segment(s)) return false;
      count = clamp(b.width - x, 0, s->left);
      Range crop = {b.across * p->columns.first - x, b.across * p->columns.end - x};
      int64_t at = y * b.stride + x;
      bool sound;
      if (s->scan.first)
        read_bands(s, b.nonzero + at, b.values + at, count, row < p->rows.first ? (Range){0} : crop,
                   band_of(0, p->last[c]), &sound);
      else
        read_means(s, all, y, (Range){x, x + count}, &sound);
      if (!sound || bytes_used(&s->reader, s->copy) > s->size) return false;
    }
  return true;
}

// Turns the finished blocks under the crop into the samples of a row of MCUs.
VECTORIZED(transform_row, (Planes * p, const Header *header, const Blocks *all, int64_t row),
           (p, header, all, row)) {
  int lumas = header->down * header->across;
  for (int64_t x = 0; x < p->columns.end - p->columns.first; x++) {
    for (int block = 0; block < lumas + header->components - 1; block++) {
      int c = block < lumas ? 0 : block - lumas + 1, own = c ? 0 : block;
      int64_t at = own / 2 * all[c].stride + all[c].across * (p->columns.first + x) + own % 2;
      int16_t *to = block_in(p, lumas, block, x), *from = all[c].values[at];
      for (uint64_t k = (all[c].nonzero[at] | 1) & band_of(0, p->last[c]); k; k &= k - 1)
        to[zigzag_places[__builtin_ctzll(k)]] = from[__builtin_ctzll(k)];
    }
    transform_mcu(p, header, row, x);
  }
}

// Finds all scans, and checks that each goes on where the earlier ones have stopped.
static const char *find_scans(Progress **scans, Header *header, const uint8_t *end) {
  int8_t lowest[3][64];  // The lowest bit of each coefficient that is known so far.
  memset(lowest, -1, sizeof lowest);
  for (int n = 0;; n++) {
    Scan scan = header->scan;
    int first = scan.component == ALL ? 0 : scan.component, count = scan.component == ALL ? 3 : 1;
    bool is_stuffed;
    const uint8_t *marker = next_marker(scan.data, end, &is_stuffed);
    while (marker && (marker[1] & ~7) == RESTART)
      marker = next_marker(marker + 2, end, &is_stuffed);
    if (!marker || n == MOST_SCANS) return DAMAGED;
    if (!(scans[n] = malloc(sizeof(Progress) + count * sizeof(Huffman)))) return OUT_OF_MEMORY;
    *scans[n] = (Progress){scan, marker + 2};
    for (int c = first; c < first + count; c++) {
      scans[n]->codes[c - first] = *(scan.first ? header->ac : header->dc)[c];
      for (int k = scan.first; k <= scan.last; lowest[c][k++] = scan.low)
        if (lowest[c][k] != (scan.high ? scan.high : -1)) return DAMAGED;
    }
    if (marker[1] == END) break;
    if (!read_next_scan(header, marker, end)) return DAMAGED;
  }
  // libjpeg smooths an image whose first ten coefficients are not complete.
  for (int c = 0; c < header->components; c++)
    if (memcmp(lowest[c], (int8_t[10]){0}, 10)) return DAMAGED;
  return NULL;
}

// Gives a buffer to the scans that the planes need. A reduced image needs only the lowest
// coefficients, and any others that a scan refines together with those.
static bool choose_scans(Progress **scans, const Planes *p) {
  uint64_t needed[3];
  for (int c = 0; c < 3; c++) needed[c] = band_of(0, p->last[c]);
  for (int n = MOST_SCANS; n--;) {
    Progress *s = scans[n];
    uint64_t band = s ? band_of(s->scan.first, s->scan.last) : 0;
    if (!s || (s->scan.first && !(needed[s->scan.component] & band))) continue;
    if (s->scan.first && s->scan.high) needed[s->scan.component] |= band;
    if (!(s->copy = malloc(s->end - s->scan.data + MCU_BYTES))) return false;
  }
  return true;
}

const char *read_progressive(Planes *p, Header *header, const uint8_t *end) {
  Progress *scans[MOST_SCANS] = {0};
  Blocks all[3] = {0};
  const char *failure = find_scans(scans, header, end);
  if (!failure && !choose_scans(scans, p)) failure = OUT_OF_MEMORY;
  for (int c = 0; c < header->components && !failure; c++) {
    int down = c ? 1 : header->down, across = c ? 1 : header->across;
    size_t count = (size_t)down * across * p->per_row;
    all[c] = (Blocks){down,
                      across,
                      (header->height - 1) / (8 * header->down / down) + 1,
                      (header->width - 1) / (8 * header->across / across) + 1,
                      across * p->per_row,
                      malloc(count * sizeof *all->nonzero),
                      calloc(count, sizeof *all->values)};
    if (!all[c].nonzero || !all[c].values) failure = OUT_OF_MEMORY;
  }
  for (int64_t row = 0; row < p->rows.end && !failure; row++) {
    for (int c = 0; c < header->components; c++)
      memset(all[c].nonzero, 0, all[c].down * all[c].stride * sizeof *all->nonzero);
    for (int n = 0; n < MOST_SCANS && scans[n] && !failure; n++)
      if (scans[n]->copy && !read_row(scans[n], all, p, row)) failure = DAMAGED;
    if (row >= p->rows.first && !failure) transform_row(p, header, all, row);
  }
  for (int c = 0; c < 3; c++) free(all[c].nonzero), free(all[c].values);
  for (int n = 0; n < MOST_SCANS && scans[n]; n++) free(scans[n]->copy), free(scans[n]);
  return failure;
}
