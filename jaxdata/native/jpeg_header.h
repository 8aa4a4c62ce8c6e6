// What a baseline JPEG says ahead of its compressed data.
#pragma once

#include <stdbool.h>

#include "jpeg.h"

// These are the second bytes of the markers RST0 and EOI.
enum { RESTART = 0xD0, END = 0xD9 };
// Codes of up to FAST_BITS bits take one lookup.
enum { FAST_BITS = 10 };

// What a Huffman code stands for. A `length` of 0 means that there is no such code.
typedef struct {
  uint8_t total;    // The bits of the code and of the value that follows it.
  uint8_t length;   // The bits of the code.
  uint8_t size;     // The bits of the value.
  uint8_t advance;  // How far it moves in the zigzag order, which is past the end for EOB.
} Symbol;

// The sums of `total` and of `advance` over the one or two symbols that some bits start with.
typedef struct {
  uint8_t total, advance;
} Leap;

typedef struct {
  Symbol fast[1 << FAST_BITS], all[256];
  Leap leaps[1 << FAST_BITS];  // These are filled only for AC tables, and not for tiles.
  // A 16-bit prefix below `limits[n]` starts with a code of at most `n` bits. Its index in `all` is
  // the code plus `offsets[n]`.
  int32_t limits[17], offsets[17];
} Huffman;

// An MCU has `down * across` blocks of luma and, unless the image is grey, one of each chroma.
typedef struct {
  int height, width, components, down, across;
  int interval;                  // The MCUs between two restart markers, or 0 if there are none.
  const Huffman *dc[3], *ac[3];  // Those of each component, which point into `tables`.
  Huffman tables[2][2];          // For DC and AC, by their numbers.
  BlockPair quantizers[2];       // For two blocks of luma, and for the two of chroma.
  const uint8_t *data;           // Where the compressed data starts.
} Header;

// Where each coefficient of the zigzag order goes in a BlockPair. Those past the 64th go to
// DISCARDED.
extern uint8_t zigzag_places[128];
enum { DISCARDED = 128 };

// Returns whether the header is whole, and is of a kind that `decode_jpeg` takes.
bool read_header(Header *, const uint8_t *jpeg, const uint8_t *end);
