#pragma once

#include <stdint.h>

// Weights sum to WHOLE. `across` may read and write SLACK bytes past the end of a line.
enum { SHIFT = 14, WHOLE = 1 << SHIFT, SLACK = 32 };

// For each of `size` output pixels: an even number of weights, for the input from `first` on.
typedef struct {
  int size, taps;
  int32_t *first;
  int16_t *weights;
} Filter;

// Filters two lines along their length.
void across(uint8_t *const to[2], const uint8_t *const from[2], Filter, int channels);
// Makes output line `place` from input lines of `bytes` each, with SLACK bytes between them.
void down(uint8_t *to, const uint8_t *lines, Filter, int place, int64_t bytes);
