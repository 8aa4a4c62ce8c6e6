// What a JPEG says ahead of each scan's compressed data.
#pragma once

#include <stdbool.h>

#include "jpeg.h"

// These are the second bytes of the markers RST0 and EOI.
enum { RESTART = 0xD0, END = 0xD9 };
// A code takes one lookup if it lies within FAST_BITS bits, with the first bit of its value.
enum { FAST_BITS = 10 };
// The `advance` of EOB. In a progressive scan, the bits that count a run of EOBs are added to it.
enum { END_OF_BLOCK = 64 };

// What a Huffman code and the bit after it stand for. Without such a code, `total` is 0.
typedef struct {
  uint8_t total;    // The bits of the code and of the value that follows it.
  uint8_t advance;  // How far it moves in the zigzag order, which is past the end for EOB.
  int16_t bias;     // Added to the number that those bits spell, this gives the value, in 16 bits.
} Symbol;

// The sums of `total` and of `advance` over the symbols of one block that some bits start with. An
// EOB adds just END_OF_BLOCK. If no code lies within those bits, `advance` is 63.
typedef struct {
  uint8_t total, advance;
} Leap;
enum { LEAP_BITS = 11, LONGEST_LEAP = 22 };

typedef struct {
  Symbol fast[1 << FAST_BITS], all[256][2];
  uint8_t lengths[1 << FAST_BITS];  // The bits of the code alone, for each symbol in `fast`.
  // A 16-bit prefix below `limits[n]` starts with a code of at most `n` bits. Its index in `all` is
  // the code plus `offsets[n]`.
  int32_t limits[17], offsets[17];
} Huffman;

// What one scan holds. A baseline JPEG has a single one, with everything.
typedef struct {
  int component;    // The only one that it has, or ALL.
  int first, last;  // The band of coefficients, in zigzag order.
  int high, low;    // It has their bits from `low` up to `high`, or to the top if `high` is 0.
  int interval;     // The MCUs between two restart markers, or 0 if there are none.
  const uint8_t *data;  // Where the compressed data starts.
} Scan;
enum { ALL = -1 };

// An MCU has `down * across` blocks of luma and, unless the image is grey, one of each chroma.
typedef struct {
  int height, width, components, down, across;
  bool is_progressive;
  Scan scan;
  const Huffman *dc[3], *ac[3];  // Those of each component of the scan. They point into `tables`.
  BlockPair quantizers[2];       // For two blocks of luma, and for the two of chroma.
  struct {                       // The segments that a scan refers to, as far as they are known.
    const uint8_t *components;   // Three bytes for each: its name, its sampling and its quantizers.
    const uint8_t *quantizers[4];
    bool has_codes[2][4], is_rgb;
  } found;
  Huffman tables[2][4];  // For DC and AC, by their numbers.
} Header;

// Where each coefficient of the zigzag order goes in a BlockPair. Those past the 64th go to
// DISCARDED.
extern uint8_t zigzag_places[160];
enum { DISCARDED = 128 };

// Returns whether the header is whole, and is of a kind that `decode_jpeg` takes.
bool read_header(Header *, const uint8_t *jpeg, const uint8_t *end);
// Does the same for a further scan, from the marker at which the last one's data ends.
bool read_next_scan(Header *, const uint8_t *at, const uint8_t *end);
