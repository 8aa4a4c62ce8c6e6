// Parses a JPEG's header, and makes the tables for decoding its Huffman codes.
#include "jpeg_header.h"

#include <string.h>

// These are the second bytes of the markers SOF0, SOF2, DHT, SOS, DQT, DRI, APP0, APP14 and COM.
enum { FRAME = 0xC0, PROGRESSIVE = 0xC2, CODES = 0xC4, SCAN = 0xDA, QUANTIZERS = 0xDB };
enum { INTERVAL = 0xDD, APPLICATION = 0xE0, ADOBE = 0xEE, COMMENT = 0xFE };

uint8_t zigzag_places[160];

__attribute__((constructor)) static void fill_places(void) {
  memset(zigzag_places, DISCARDED, sizeof zigzag_places);
  for (int sum = 0, k = 0; sum < 15; sum++)
    for (int i = 0; i <= sum; i++) {
      int row = sum % 2 ? i : sum - i, column = sum - row;
      if (row < 8 && column < 8) zigzag_places[k++] = 16 * row + column;
    }
}

static int read16(const uint8_t *at) { return at[0] << 8 | at[1]; }

// Reads the counts of the codes of each length, and their symbols. Returns where they end, or NULL.
static const uint8_t *read_codes(Huffman *table, bool is_ac, const uint8_t *at,
                                 const uint8_t *end) {
  if (end - at < 16) return NULL;
  const uint8_t *counts = at - 1;
  at += 16;
  memset(table->fast, 0, sizeof table->fast);
  for (int length = 1, code = 0, index = 0; length <= 16; length++, code *= 2) {
    int count = counts[length];
    if (count > end - at || index + count > 256 || code + count > 1 << length) return NULL;
    table->offsets[length] = index - code;
    for (; count--; code++, at++) {
      int size = *at & 15, run = *at >> 4;
      int advance = !is_ac ? 0 : size || run == 15 ? run + 1 : END_OF_BLOCK + run;
      // A value whose first bit is 0 is negative, and its bits are the complement of its magnitude.
      Symbol *signs = table->all[index++];
      signs[0] = (Symbol){length + size, advance, 1 - (code + 1L) * (1 << size)};
      signs[1] = (Symbol){length + size, advance, -(code << size)};
      if (length + (size > 0) > FAST_BITS) continue;
      int entries = 1 << (FAST_BITS - length), first = code * entries;
      for (int i = 0; i < entries / 2; i++) table->fast[first + i] = signs[0];
      for (int i = entries / 2; i < entries; i++) table->fast[first + i] = signs[1];
      memset(table->lengths + first, length, entries);
    }
    table->limits[length] = code << (16 - length);
  }
  return at;
}

static bool read_frame(Header *header, const uint8_t *at, int size) {
  if (header->found.components || size < 9 || at[0] != 8 || size != 6 + 3 * at[5]) return false;
  header->height = read16(at + 1), header->width = read16(at + 3), header->components = at[5];
  const uint8_t *each = header->found.components = at + 6;
  header->down = header->across = 1;
  if (header->components != 3) return header->components == 1;
  header->down = each[1] & 15, header->across = each[1] >> 4;
  header->found.is_rgb |= each[0] == 'R';
  // libjpeg does not interpolate the chroma of the narrowest images.
  return each[4] == 0x11 && each[7] == 0x11 &&
         (each[1] == 0x11 || ((each[1] == 0x21 || each[1] == 0x22) && header->width > 4));
}

static bool read_quantizers(Header *header) {
  for (int c = 0; c < header->components; c++) {
    int number = header->found.components[3 * c + 2];
    if (number > 3 || !header->found.quantizers[number]) return false;
    int16_t *values = header->quantizers[c > 0].values;
    for (int k = 0; k < 64; k++)
      values[zigzag_places[k] + 8 * (c == 2)] = values[zigzag_places[k] + 8] =
          header->found.quantizers[number][k];
  }
  return true;
}

static bool read_scan(Header *header, const uint8_t *at, int size) {
  const uint8_t *names = header->found.components, *band = at + size - 3;
  if (!names || size < 6 || size != 4 + 2 * at[0]) return false;
  int count = at[0], first = 0;
  while (first < header->components && names[3 * first] != at[1]) first++;
  if (first + count > header->components || count == 2) return false;
  Scan scan = header->scan = (Scan){count == 1 ? first : ALL, band[0], band[1], band[2] >> 4,
                                    band[2] & 15, header->scan.interval, at + size};
  for (int c = first; c < first + count; c++, at += 2) {
    int dc = at[2] >> 4, ac = at[2] & 15;
    if (at[1] != names[3 * c] || dc > 3 || ac > 3) return false;
    if (!scan.first && !scan.high && !header->found.has_codes[0][dc]) return false;
    if (scan.last && !header->found.has_codes[1][ac]) return false;
    header->dc[c] = &header->tables[0][dc], header->ac[c] = &header->tables[1][ac];
  }
  if (header->is_progressive)
    return (scan.first ? scan.first <= scan.last && scan.last < 64 && count == 1 : !scan.last) &&
           scan.low < 14 && (!scan.high || scan.high == scan.low + 1);
  return count == header->components && !memcmp(band, (uint8_t[]){0, 63, 0}, 3);
}

bool read_next_scan(Header *header, const uint8_t *at, const uint8_t *end) {
  for (const uint8_t *next; end - at >= 4 && at[0] == 0xFF; at = next) {
    int marker = at[1], size = read16(at + 2) - 2;
    if (size < 0 || size > end - (at += 4)) return false;
    next = at + size;
    if (marker == SCAN) return read_scan(header, at, size);
    if (marker == FRAME || marker == PROGRESSIVE) {
      if (!read_frame(header, at, size)) return false;
      header->is_progressive = marker == PROGRESSIVE;
    } else if (marker == INTERVAL && size == 2) {
      header->scan.interval = read16(at);
    } else if (marker == QUANTIZERS && !header->scan.data) {
      for (; at < next; at += 65) {
        if (next - at < 65 || at[0] > 3) return false;
        header->found.quantizers[at[0]] = at + 1;
      }
    } else if (marker == CODES) {
      while (at < next) {
        int is_ac = at[0] >> 4, number = at[0] & 15;
        if (is_ac > 1 || number > 3) return false;
        if (!(at = read_codes(&header->tables[is_ac][number], is_ac, at + 1, next))) return false;
        header->found.has_codes[is_ac][number] = true;
      }
    } else if (marker == ADOBE) {
      header->found.is_rgb |= size >= 12 && !memcmp(at, "Adobe", 5) && at[11] != 1;
    } else if ((marker & 0xF0) != APPLICATION && marker != COMMENT) {
      return false;
    }
  }
  return false;
}

bool read_header(Header *header, const uint8_t *jpeg, const uint8_t *end) {
  memset(header, 0, offsetof(Header, tables));
  return end - jpeg >= 2 && read_next_scan(header, jpeg + 2, end) && read_quantizers(header) &&
         !(header->found.is_rgb && header->components == 3);
}
