// Decodes a grey or palette PNG to its class ids. TensorFlow's decoder would look up their colours.
#pragma once

#include <stddef.h>
#include <stdint.h>

// Class ids of `item` bytes each, in lines that are `line` bytes apart.
typedef struct {
  const uint8_t *ids;
  int64_t height, width, item, line;
} Mask;

// Decodes at least the first `lines` lines. `mask` gives the size and the `item` to expect, and
// gets its `ids` and `line`. They lie in `*owned`, which is to be freed even after a failure.
// Returns NULL or a message.
const char *decode_mask(Mask *mask, void **owned, const uint8_t *png, size_t size, int64_t lines);
