#include "checksums.h"

#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>

// JAX and TensorFlow need AVX, so the processor has these older instructions.
#define WITH_CRC __attribute__((target("sse4.2,pclmul")))

// The instruction takes three cycles, but another can start in each, so rows go side by side.
WITH_CRC static size_t four_at_a_time(
    const uint8_t *rows, size_t count, size_t size, size_t stride, uint32_t *out) {
  size_t done = 0;
  for (; done + 4 <= count; done += 4, rows += 4 * stride) {
    uint64_t crc[4] = {UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX}, word;
    size_t at = 0;
    for (; at + 8 <= size; at += 8) {
#pragma GCC unroll 4
      for (int k = 0; k < 4; k++) {
        memcpy(&word, rows + k * stride + at, 8);
        crc[k] = _mm_crc32_u64(crc[k], word);
      }
    }
#pragma GCC unroll 4
    for (int k = 0; k < 4; k++) {
      for (size_t i = at; i < size; i++) crc[k] = _mm_crc32_u8(crc[k], rows[k * stride + i]);
      out[done + k] = ~crc[k];
    }
  }
  return done;
}

// Multiplies two polynomials modulo that of CRC-32C. As in a checksum, bit 31 stands for x^0.
WITH_CRC static uint32_t times(uint32_t a, uint32_t b) {
  __m128i wide = _mm_clmulepi64_si128(_mm_cvtsi64_si128(a), _mm_cvtsi64_si128(b), 0);
  uint64_t product = (uint64_t)_mm_cvtsi128_si64(wide) << 1;
  return _mm_crc32_u32(0, product) ^ product >> 32;
}

// The checksum of `4 * size` bytes, from those of their quarters. The checksum of A followed by B
// is that of A times x^(8 * the length of B), plus that of B.
WITH_CRC static uint32_t in_quarters(const uint8_t *data, size_t size) {
  uint32_t quarters[4], shift = 1u << 31, power = shift >> 8, crc = 0;
  four_at_a_time(data, 4, size, size, quarters);
  for (; size; size /= 2, power = times(power, power))
    if (size % 2) shift = times(shift, power);
  for (int k = 0; k < 4; k++) crc = times(crc, shift) ^ quarters[k];
  return crc;
}

WITH_CRC uint32_t crc32c(const uint8_t *data, size_t size) {
  size_t done = size < 1024 ? 0 : size / 32 * 32;  // Joining quarters does not pay in a short row.
  uint64_t crc = done ? ~in_quarters(data, done / 4) : UINT32_MAX, word;
  for (; done + 8 <= size; done += 8) {
    memcpy(&word, data + done, 8);
    crc = _mm_crc32_u64(crc, word);
  }
  for (; done < size; done++) crc = _mm_crc32_u8(crc, data[done]);
  return ~crc;
}
#else
// `slices[k][b]` is the remainder of the byte `b` followed by `k` zero bytes.
static uint32_t slices[8][256];

__attribute__((constructor)) static void fill_slices(void) {
  for (int k = 0; k < 8; k++)
    for (int b = 0; b < 256; b++) {
      uint32_t crc = k ? slices[k - 1][b] : (uint32_t)b;
      for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
      slices[k][b] = crc;
    }
}

uint32_t crc32c(const uint8_t *data, size_t size) {
  uint32_t crc = UINT32_MAX;
  for (; size >= 8; data += 8, size -= 8) {
    uint64_t word;
    memcpy(&word, data, 8);
    word ^= crc, crc = 0;
    for (int k = 0; k < 8; k++) crc ^= slices[7 - k][word >> 8 * k & 255];
  }
  while (size--) crc = crc >> 8 ^ slices[0][(crc ^ *data++) & 255];
  return ~crc;
}
#endif

void jaxdata_row_checksums(
    const uint8_t *rows, size_t count, size_t size, size_t stride, uint32_t *out) {
  size_t done = 0;
#ifdef __x86_64__
  done = four_at_a_time(rows, count, size, stride, out);
#endif
  for (; done < count; done++) out[done] = crc32c(rows + done * stride, size);
}
