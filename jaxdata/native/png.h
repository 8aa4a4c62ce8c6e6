// Decodes a rectangle of a PNG, to the pixels that Pillow gives. Nothing below the rectangle is
// inflated, and nothing to its right is unfiltered.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "jpeg.h"

// These return NULL, or a message if `png` is damaged, is of another kind or does not contain
// `box`. They leave the file's checksums alone, since its record has one of its own.

// Writes the pixels of `box` as RGB, without any alpha. The PNG has at most 8 bits for each value.
const char *decode_png(uint8_t *to, const uint8_t *png, size_t size, Box box);
// Writes the palette indices or grey values of `box` as class ids, of `item` bytes each: 1 or 2.
const char *decode_png_ids(uint8_t *to, int item, const uint8_t *png, size_t size, Box box);

// Decodes a whole image as `decode_png` does, and returns whether its compressed data is flawless:
// it ends with the last line, and has the right checksum.
bool decode_flawless_png(uint8_t *to, const uint8_t *png, size_t size);

// One chunk. Its `length` bytes follow the four of its `name`, and are followed by a CRC-32.
typedef struct {
  const uint8_t *name;
  uint32_t length;
} Chunk;

// Moves on to the next chunk, or from a `name` of NULL to the first. Returns whether it is whole.
bool next_chunk(Chunk *, const uint8_t *png, size_t size);

static inline uint32_t read32(const uint8_t *at) {
  return (uint32_t)at[0] << 24 | at[1] << 16 | at[2] << 8 | at[3];
}

// `unfilter` works on STRIP lines at once, and reads up to STRIP bytes past the last of them.
enum { STRIP = 16 };

// How far apart `unfilter` puts lines of `bytes` bytes, whose pixels have `step` bytes.
static inline int64_t unfiltered_pitch(int64_t bytes, int step) {
  return bytes + STRIP * step + STRIP;
}

// Undoes the filters of the first `bytes` bytes in `count` lines, which are `stride` apart and each
// start with their filter's number. Both `from` and `to` must have room for a whole strip. The
// unfiltered line above the strip lies one pitch before `to`, with STRIP readable bytes before it.
// Returns whether all the filters exist.
bool unfilter(uint8_t *to, const uint8_t *from, int64_t stride, int count, int64_t bytes, int step);
