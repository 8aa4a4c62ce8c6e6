// libwebp stops at the last line of a crop, and converts only the pixels within it.
#include "webp.h"

#include "table.h"
#include "tensorflow.h"

int (*jaxdata_WebPDecode)(const uint8_t *, size_t, void *);
int (*jaxdata_WebPInitDecoderConfigInternal)(void *, int);

// The layout of libwebp's WebPDecoderConfig. The library refuses any other major version.
enum { LAYOUT_VERSION = 0x0209, NO_MEMORY = 1 };
typedef struct {
  int features[10];
  struct {
    int colour_space, width, height, is_external;  // The colour space 0 is RGB.
    uint8_t *pixels;
    int stride;
    size_t size;
    uint64_t unused[10];
  } output;
  int bypasses_filtering, has_plain_upsampling, crops, left, top, width, height, unused[12];
} Config;
_Static_assert(sizeof(Config) == 240, "libwebp clears this many bytes");

const char *decode_webp(uint8_t *to, const uint8_t *webp, size_t size, Box box) {
  Config config;
  if (!jaxdata_WebPDecode || !jaxdata_WebPInitDecoderConfigInternal ||
      !jaxdata_WebPInitDecoderConfigInternal(&config, LAYOUT_VERSION))
    return "jaxdata: WebP is decoded with Pillow's libwebp, which this build of Pillow does not "
           "share. Run: pip install --force-reinstall --only-binary=pillow pillow";
  if (box.top % 2 || box.left % 2) return BAD_ARGUMENTS;
  config.output.is_external = config.crops = 1;
  config.output.pixels = to, config.output.stride = 3 * box.width;
  config.output.size = (size_t)config.output.stride * box.height;
  config.left = box.left, config.top = box.top;
  config.width = box.width, config.height = box.height;
  int status = jaxdata_WebPDecode(webp, size, &config);
  return !status ? NULL : status == NO_MEMORY ? OUT_OF_MEMORY : DAMAGED;
}
