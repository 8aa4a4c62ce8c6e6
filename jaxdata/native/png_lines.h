// What the two PNG decoders share: that of masks, and `native/small_pngs.c`.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

// zlib's function of that name.
typedef int Uncompress(uint8_t *to, unsigned long *size, const uint8_t *from, unsigned long length);

static inline uint32_t read32(const uint8_t *at) {
  return (uint32_t)at[0] << 24 | at[1] << 16 | at[2] << 8 | at[3];
}

static inline int paeth(int left, int above, int corner) {
  int to_left = abs(above - corner), to_above = abs(left - corner);
  int to_corner = abs(left + above - 2 * corner);
  int other = to_above <= to_corner ? above : corner;
  return (to_left <= to_above) & (to_left <= to_corner) ? left : other;
}

// Undoes one line's filter in place. `step` is the number of bytes in a pixel.
static inline bool unfilter(int filter, uint8_t *line, const uint8_t *above, size_t size,
                            size_t step) {
  size_t x = 0;
  switch (filter) {
    case 0:
      return true;
    case 1:
      for (x = step; x < size; x++) line[x] += line[x - step];
      return true;
    case 2:
      for (; x < size; x++) line[x] += above[x];
      return true;
    case 3:
      for (; x < step; x++) line[x] += above[x] / 2;
      for (; x < size; x++) line[x] += (line[x - step] + above[x]) / 2;
      return true;
    case 4:
      for (; x < step; x++) line[x] += above[x];
      for (; x < size; x++) line[x] += paeth(line[x - step], above[x], above[x - step]);
      return true;
  }
  return false;
}
