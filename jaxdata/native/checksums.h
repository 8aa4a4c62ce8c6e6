// CRC-32C. This is also a part of the codecs' library, which writers load without TensorFlow.
#pragma once

#include <stddef.h>
#include <stdint.h>

uint32_t crc32c(const uint8_t *data, size_t size);

// Gives `out` the checksum of each of `count` rows of `size` bytes, which lie `stride` apart.
__attribute__((visibility("default"))) void jaxdata_row_checksums(
    const uint8_t *rows, size_t count, size_t size, size_t stride, uint32_t *out);
