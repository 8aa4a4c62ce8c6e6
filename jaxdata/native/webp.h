// Decodes a rectangle of a still WebP with libwebp, which Pillow brings along.
#pragma once

#include "jpeg.h"

// Python points these at libwebp's functions. They stay NULL if Pillow does not have them.
extern __attribute__((visibility("default"))) int (*jaxdata_WebPDecode)(const uint8_t *, size_t,
                                                                        void *config);
extern __attribute__((visibility("default"))) int (*jaxdata_WebPInitDecoderConfigInternal)(
    void *config, int version);

// Writes the pixels of `box`, whose top and left must be even, as RGB without alpha. Returns NULL
// or a message. Chroma is interpolated only within the box, so its outermost pixels may differ from
// those of the whole image.
const char *decode_webp(uint8_t *to, const uint8_t *webp, size_t size, Box box);
