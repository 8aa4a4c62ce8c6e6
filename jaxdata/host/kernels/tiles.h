#pragma once

#include <stddef.h>
#include <stdint.h>

// As `decode_and_crop_jpeg` takes it.
typedef struct {
  int32_t top, left, height, width;
} Box;

// Writes to `to`, which has room for `size` bytes, a JPEG of just the tiles beneath `box`, and
// moves `box` to match. Returns its size, or 0 if `jpeg` is not a whole JPEG in tiles.
size_t cut_tiles(uint8_t *to, const uint8_t *jpeg, size_t size, Box *box);
