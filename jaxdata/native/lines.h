// The two passes of a resize: a horizontal filter, and then a vertical one.
#pragma once

#include <stdint.h>

// Weights are fixed-point numbers with SHIFT fractional bits, so WHOLE stands for 1. `across` may
// read WINDOW bytes past a line's last tap, and write SLACK bytes past the end of a line, so
// callers leave that much room.
enum { SHIFT = 14, WHOLE = 1 << SHIFT, WINDOW = 128, SLACK = 32 };

// A filter along one axis, with `size` output pixels. Output pixel `i` is a weighted sum of `taps`
// input pixels from `first[i]` on, and its weights start at `weights[i * taps]`. `taps` is even.
typedef struct {
  int size, taps;
  int32_t *first;
  int16_t *weights;
  void *groups;  // What `grouped` has returned for this filter, or NULL.
} Filter;

// Lays a horizontal filter out for AVX-512, in memory that the caller frees. Returns NULL if the
// processor has no AVX-512, the filter shrinks too much, or memory runs out. `across` then uses its
// other forms.
void *grouped(Filter, int channels);
// The form of `across` for a filter that has `groups`.
void across_in_groups(uint8_t *const to[2], const uint8_t *const from[2], Filter, int channels);

// Filters two lines of interleaved pixels horizontally.
void across(uint8_t *const to[2], const uint8_t *const from[2], Filter, int channels);
// Filters vertically, to make output line number `place`. Each input line is `bytes` long and is
// followed by SLACK bytes of padding.
void down(uint8_t *to, const uint8_t *lines, Filter, int place, int64_t bytes);
