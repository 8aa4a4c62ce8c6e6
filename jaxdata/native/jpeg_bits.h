// Reads the Huffman codes of a JPEG's compressed data, for baseline and progressive files alike.
#pragma once

#include <string.h>

#include "cpu.h"
#include "jpeg_header.h"

// No MCU makes the decoder read past this many bytes.
enum { MCU_BYTES = 6 * 64 * 4 + 32 };

// Reads bits from the top of `bits`, of which `count` are known to be there.
typedef struct {
  const uint8_t *at;
  uint64_t bits, count;
} Reader;

// Starts on data without stuffing, after which MCU_BYTES more can be read.
INLINE Reader reader_at(const uint8_t *data) {
  uint64_t word;
  memcpy(&word, data, 8);
  return (Reader){data + 7, __builtin_bswap64(word), 56};
}

// How many bytes the reader has used, wholly or in part.
INLINE int64_t bytes_used(const Reader *reader, const uint8_t *data) {
  return (8 * (reader->at - data) - (int64_t)reader->count + 7) / 8;
}

// Returns the next 56 bits or more, of which `use` must then take some. At least 12 bits are left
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

// Returns the first `count` of some bits, which may be none.
INLINE uint64_t leading(uint64_t bits, uint64_t count) { return bits >> 1 >> (63 - count); }

// Looks up the code that comes next, and gives the `bits` that start with it. A code that does not
// exist sets `failed`, and counts as the end of a block.
INLINE const Symbol *next_symbol(Reader *reader, const Huffman *table, uint64_t *bits,
                                 bool *failed) {
  static const Symbol none = {.advance = END_OF_BLOCK};
  const Symbol *symbol = table->fast + (reader->bits >> (64 - FAST_BITS));
  *bits = refilled(reader);
  if (__builtin_expect(symbol->total, 1)) return symbol;
  for (int length = FAST_BITS, prefix = *bits >> 48; length <= 16; length++)
    if (prefix < table->limits[length])
      return table->all[(prefix >> (16 - length)) + table->offsets[length]] +
             (*bits << length >> 63);
  return *failed = true, &none;
}

// The value after a code, which is 0 if it has no bits.
INLINE int16_t value_of(const Symbol *symbol, uint64_t bits) {
  return (bits >> (-symbol->total & 63)) + symbol->bias;
}

// Decodes one coefficient, and moves `k` to its place in the zigzag order.
INLINE int next_value(Reader *reader, const Huffman *table, uint64_t *k, bool *failed) {
  uint64_t bits;
  const Symbol *symbol = next_symbol(reader, table, &bits, failed);
  use(reader, bits, symbol->total);
  *k += symbol->advance;
  return value_of(symbol, bits);
}

// Returns the next marker in compressed data, or NULL. A 0xFF followed by 0 is data, not a marker,
// and sets `is_stuffed`.
static inline const uint8_t *next_marker(const uint8_t *at, const uint8_t *end, bool *is_stuffed) {
  while (end - at > 1 && (at = memchr(at, 0xFF, end - at - 1))) {
    if (at[1]) return at;
    at += 2, *is_stuffed = true;
  }
  return NULL;
}

// Copies about `most` bytes of compressed data without the zero after each 0xFF, and returns the
// size of the copy. `from` moves on, and goes to the marker at `end` once any marker is met.
static inline int64_t unstuff(uint8_t *to, const uint8_t **from, const uint8_t *end, int64_t most) {
  const uint8_t *at = *from, *stop = end - at > most ? at + most : end;
  int64_t size = 0;
  while (at < stop) {
    const uint8_t *found = memchr(at, 0xFF, stop - at), *until = found ? found : stop;
    memcpy(to + size, at, until - at), size += until - at;
    if (found && !found[1])
      to[size++] = 0xFF, at = found + 2;
    else
      at = found ? end : stop;
  }
  return *from = at, size;
}
