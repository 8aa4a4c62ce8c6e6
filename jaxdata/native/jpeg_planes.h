// The samples under a crop, which the readers of baseline and of progressive JPEGs fill MCU by MCU.
#pragma once

#include "cpu.h"
#include "jpeg_header.h"
#include "resize.h"

// The samples of a rectangle of MCUs. Each line has room for what `convert_line` reads beside it.
// A reduced image has no chroma to interpolate between rows, so it holds only one row at a time.
typedef struct {
  uint8_t *rgb;  // Where the pixels of `box` go.
  Box box;
  Range rows, columns;  // These count MCUs.
  int32_t per_row;      // The MCUs in a row of the whole image.
  int side;             // The samples along a block of luma: 8, or fewer in a reduced image.
  int high, wide;       // The same for chroma, which a reduced image has for every pixel.
  int last[3];          // The last coefficient, in zigzag order, that each component needs.
  uint8_t *luma, *chroma[2];
  int64_t stride, chroma_stride;
  const Leap *leaps[3];  // For each component, by the next `leap_bits` bits.
  int leap_bits;
  BlockPair pairs[3];  // The coefficients of up to four blocks of luma, and of the two of chroma.
} Planes;

// Where the coefficients of a block of the MCU in column `x` go. An MCU with one block of luma
// shares a pair with its neighbour to the right.
INLINE int16_t *block_in(Planes *p, int lumas, int block, int64_t x) {
  int half = block >= lumas ? 4 + block - lumas : lumas > 1 ? block : x % 2;
  return p->pairs[half / 2].values + 8 * (half % 2);
}

// Writes the pixels of the box that lie in some rows of MCUs, which are those that the planes hold.
void convert_planes(const Planes *, const Header *, Range rows);

// Turns the coefficients of the MCU in the image's `row` and the planes' column `x` into samples.
INLINE void transform_mcu(Planes *p, const Header *header, int64_t row, int64_t x) {
  int64_t y = p->side < 8 ? 0 : row - p->rows.first;
  bool is_last = p->columns.first + x + 1 == p->columns.end;
  bool waits = header->across == 1 && x % 2 == 0 && !is_last;
  for (int half = 0, side = p->side; half < header->down && !waits; half++) {
    int64_t line = header->down * y + half, column = header->across * x & -2;
    uint8_t *to = p->luma + side * (line * p->stride + column);
    inverse_dct((uint8_t *[]){to, to + side}, p->stride, p->pairs + half, header->quantizers, side,
                side);
  }
  int64_t offset = p->high * y * p->chroma_stride + p->wide * x;
  if (header->components == 3)
    inverse_dct((uint8_t *[]){p->chroma[0] + offset, p->chroma[1] + offset}, p->chroma_stride,
                p->pairs + 2, header->quantizers + 1, p->high, p->wide);
  if (p->side < 8 && is_last) convert_planes(p, header, (Range){row, row + 1});
}

// Fills the planes from a progressive JPEG whose header has been read. Returns NULL or a message.
const char *read_progressive(Planes *, Header *, const uint8_t *end);
