// Parses a JPEG's header, and makes the tables for decoding its Huffman codes.
#include "jpeg_header.h"

#include <string.h>

// These are the second bytes of the markers SOF0, DHT, SOS, DQT, DRI, APP0, APP14 and COM.
enum { FRAME = 0xC0, CODES = 0xC4, SCAN = 0xDA, QUANTIZERS = 0xDB, INTERVAL = 0xDD };
enum { APPLICATION = 0xE0, ADOBE = 0xEE, COMMENT = 0xFE };

uint8_t zigzag_places[128];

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
      int size = *at & 15, advance = !is_ac ? 0 : size || *at == 0xF0 ? (*at >> 4) + 1 : 64;
      Symbol symbol = table->all[index++] = (Symbol){length + size, length, size, advance};
      for (int i = 0; length <= FAST_BITS && i < 1 << (FAST_BITS - length); i++)
        table->fast[(code << (FAST_BITS - length)) + i] = symbol;
    }
    table->limits[length] = code << (16 - length);
  }
  return at;
}

static void fill_leaps(Huffman *table) {
  for (int64_t bits = 0; bits < 1 << FAST_BITS; bits++) {
    Symbol first = table->fast[bits],
           second = table->fast[bits << first.total & ((1 << FAST_BITS) - 1)];
    if (first.advance == 64 || first.total + second.length > FAST_BITS) second = (Symbol){0};
    table->leaps[bits] = (Leap){first.total + second.total, first.advance + second.advance};
  }
}

// The segments that a scan refers to, as far as they have been found.
typedef struct {
  const uint8_t *components;  // Three bytes for each: its name, its sampling and its quantizers.
  const uint8_t *quantizers[4];
  bool has_codes[2][2], is_rgb;
} Found;

static bool read_frame(Header *header, Found *found, const uint8_t *at, int size) {
  if (found->components || size < 9 || at[0] != 8 || size != 6 + 3 * at[5]) return false;
  header->height = read16(at + 1), header->width = read16(at + 3), header->components = at[5];
  const uint8_t *each = found->components = at + 6;
  header->down = header->across = 1;
  if (header->components != 3) return header->components == 1;
  header->down = each[1] & 15, header->across = each[1] >> 4;
  found->is_rgb |= each[0] == 'R';
  // libjpeg does not interpolate the chroma of the narrowest images.
  return each[4] == 0x11 && each[7] == 0x11 &&
         (each[1] == 0x11 || ((each[1] == 0x21 || each[1] == 0x22) && header->width > 4));
}

static bool read_scan(Header *header, const Found *found, const uint8_t *at, int size) {
  if (!found->components || (found->is_rgb && header->components == 3)) return false;
  if (size != 4 + 2 * header->components || at[0] != header->components) return false;
  for (int c = 0; c < header->components; c++) {
    const uint8_t *own = found->components + 3 * c;
    int dc = at[2 + 2 * c] >> 4, ac = at[2 + 2 * c] & 15;
    if (at[1 + 2 * c] != own[0] || own[2] > 3 || !found->quantizers[own[2]]) return false;
    if (dc > 1 || ac > 1 || !found->has_codes[0][dc] || !found->has_codes[1][ac]) return false;
    header->dc[c] = &header->tables[0][dc], header->ac[c] = &header->tables[1][ac];
    int16_t *values = header->quantizers[c > 0].values;
    for (int k = 0; k < 64; k++)
      values[zigzag_places[k] + 8 * (c == 2)] = values[zigzag_places[k] + 8] =
          found->quantizers[own[2]][k];
  }
  for (int number = 0; number < 2 && header->interval != 1; number++)
    if (found->has_codes[1][number]) fill_leaps(&header->tables[1][number]);
  header->data = at + size;
  return !memcmp(at + size - 3, (uint8_t[]){0, 63, 0}, 3);
}

bool read_header(Header *header, const uint8_t *jpeg, const uint8_t *end) {
  Found found = {0};
  header->interval = 0;
  if (end - jpeg < 2) return false;
  for (const uint8_t *at = jpeg + 2, *next; end - at >= 4 && at[0] == 0xFF; at = next) {
    int marker = at[1], size = read16(at + 2) - 2;
    if (size < 0 || size > end - (at += 4)) return false;
    next = at + size;
    if (marker == SCAN) return read_scan(header, &found, at, size);
    if (marker == FRAME) {
      if (!read_frame(header, &found, at, size)) return false;
    } else if (marker == INTERVAL && size == 2) {
      header->interval = read16(at);
    } else if (marker == QUANTIZERS) {
      for (; at < next; at += 65) {
        if (next - at < 65 || at[0] > 3) return false;
        found.quantizers[at[0]] = at + 1;
      }
    } else if (marker == CODES) {
      while (at < next) {
        int is_ac = at[0] >> 4, number = at[0] & 15;
        if (is_ac > 1 || number > 1) return false;
        if (!(at = read_codes(&header->tables[is_ac][number], is_ac, at + 1, next))) return false;
        found.has_codes[is_ac][number] = true;
      }
    } else if (marker == ADOBE) {
      found.is_rgb |= size >= 12 && !memcmp(at, "Adobe", 5) && at[11] != 1;
    } else if ((marker & 0xF0) != APPLICATION && marker != COMMENT) {
      return false;
    }
  }
  return false;
}
