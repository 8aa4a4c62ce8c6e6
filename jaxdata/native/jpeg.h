// Decodes a rectangle of a baseline or progressive JPEG that is grey, or has 4:4:4, 4:2:2 or 4:2:0
// chroma. That takes in most photographs, and the tiled JPEGs that `codecs/tiles.py` writes. At
// full size the pixels equal those of libjpeg-turbo with its accurate DCT and its default
// upsampling, unless damage has made a block's coefficients far larger than an image can give.
#pragma once

#include <stddef.h>
#include <stdint.h>

// A rectangle of pixels, laid out as the crop window of `tf.io.decode_and_crop_jpeg`.
typedef struct {
  int32_t top, left, height, width;
} Box;

// Writes the pixels of `box` as RGB. `to` must have room for SPARE_BYTES more. Returns NULL, or a
// message if `jpeg` is damaged, is of another kind or does not contain `box`. With a `shift` from 1
// to 3, each pixel stands for a square of `1 << shift` stored ones, and `box` counts such pixels.
const char *decode_jpeg(uint8_t *to, const uint8_t *jpeg, size_t size, Box box, int shift);

enum { SPARE_BYTES = 96 };

// The coefficients of two blocks, by row, block and column, with room for one that is discarded.
typedef struct {
  _Alignas(32) int16_t values[128 + 16];
} BlockPair;

// Dequantizes two blocks, writes `high` x `wide` samples of each to lines that are `stride` apart,
// and clears the coefficients. A side of 1, 2 or 4 is made from that many coefficients.
void inverse_dct(uint8_t *const to[2], int64_t stride, BlockPair *, const BlockPair *quantizers,
                 int high, int wide);

// One line of luma, and for each kind of chroma the nearest line and the second nearest.
typedef struct {
  const uint8_t *luma, *near[2], *far[2];
  int shared;  // How many pixels share a chroma sample: 1, 2 side by side, or 4.
} Lines;

// Converts `count` pixels to RGB, in whole groups of 32. The first is at an even column. It also
// reads the chroma samples on both sides of theirs.
void convert_line(uint8_t *to, Lines, int64_t count);
