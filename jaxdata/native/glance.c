// Finds the size and the orientation of an ordinary JPEG from its markers, without decoding it.
// Anything unusual or suspect gets no answer here, and is left to the full check in Python.
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

typedef struct {
  int32_t height, width, orientation;
} Glance;

static uint32_t number(const uint8_t *at, int size, bool is_big) {
  uint32_t value = 0;
  for (int i = 0; i < size; i++) value |= (uint32_t)at[i] << 8 * (is_big ? size - 1 - i : i);
  return value;
}

// Returns the orientation in the first directory of EXIF data: 1 if it has none, or 0 if it is odd.
static int orientation_in(const uint8_t *tiff, int64_t size) {
  if (size < 8 || (memcmp(tiff, "II*", 4) && memcmp(tiff, "MM\0*", 4))) return 0;
  bool is_big = tiff[0] == 'M';
  int64_t at = number(tiff + 4, 4, is_big), found = 1;
  if (at + 2 > size) return 0;
  int64_t end = at + 2 + 12 * number(tiff + at, 2, is_big);
  if (end > size) return 0;
  // An entry is a tag, a type, a count and a value. Type 3 has 16 bits.
  for (const uint8_t *entry = tiff + at + 2; entry < tiff + end; entry += 12) {
    int type = number(entry + 2, 2, is_big);
    int64_t bytes = number(entry + 4, 4, is_big);
    bytes *= type < 1 || type > 12 ? 0 : "\1\1\2\4\10\1\1\2\4\10\4\10"[type - 1];
    // Pillow stops at an entry whose values lie outside the data.
    if (bytes > 4 && number(entry + 8, 4, is_big) + bytes > size) return 0;
    if (number(entry, 2, is_big) != 0x0112) continue;
    found = type == 3 && bytes == 2 ? number(entry + 8, 2, is_big) : 0;
  }
  return found <= 8 ? found : 0;
}

// Returns the marker that ends a scan's data, or NULL if there is none, if a restart marker is out
// of turn, or if some of the data is blank, as a lost block of a disk or a download is.
static const uint8_t *end_of_scan(const uint8_t *start, const uint8_t *end) {
  const uint8_t *at = start;
  for (int restarts = 0;; at += 2) {
    if (!(at = memchr(at, 0xFF, end - at)) || end - at < 2) return NULL;
    if (at[1] && (at[1] & 0xF8) != 0xD0) break;
    if (at[1] && at[1] != 0xD0 + restarts++ % 8) return NULL;
  }
  static const uint8_t blank[32];
  for (; at - start >= 32; start += 32)
    if (!memcmp(start, blank, 32)) return NULL;
  return at;
}

// Whether a frame is of 8 bits, and is grey or has 4:4:4, 4:2:2 or 4:2:0 chroma.
static bool is_ordinary(const uint8_t *frame, int size) {
  if (size < 9 || frame[0] != 8 || size != 6 + 3 * frame[5]) return false;
  bool is_usual = frame[7] == 0x11 || frame[7] == 0x21 || frame[7] == 0x22;
  return is_usual && (frame[5] == 1 || (frame[5] == 3 && frame[10] == 0x11 && frame[13] == 0x11));
}

// Whether the file is an ordinary JPEG whose markers are in order up to its end.
static bool glance(const uint8_t *at, int64_t length, Glance *found) {
  const uint8_t *end = at + length;
  bool has_scan = false, has_exif = false, has_quantizers = false;
  *found = (Glance){.orientation = 1};
  if (length < 2 || memcmp(at, "\xFF\xD8", 2)) return false;
  for (at += 2; at && end - at >= 2 && at[0] == 0xFF;) {
    int marker = at[1], size = end - at < 4 ? -1 : (int)number(at + 2, 2, true) - 2;
    if (marker == 0xD9) return has_scan && has_quantizers && found->height && found->width;
    if (size < 0 || size > end - (at += 4)) return false;
    const uint8_t *body = at;
    at += size;
    if (marker == 0xDA) {
      has_scan = true, at = end_of_scan(at, end);
    } else if (marker >= 0xC0 && marker <= 0xC2) {
      if (has_scan || found->height || !is_ordinary(body, size)) return false;
      found->height = number(body + 1, 2, true), found->width = number(body + 3, 2, true);
    } else if (marker == 0xE1 && size >= 6 && !memcmp(body, "Exif\0", 6)) {
      if (has_exif || has_scan) return false;
      has_exif = true;
      if (found->orientation) found->orientation = orientation_in(body + 6, size - 6);
    } else if (marker == 0xDB) {
      has_quantizers = true;
    } else if (marker != 0xC4 && marker != 0xDD) {
      // Only metadata may stand here, and XMP can hold an orientation of its own.
      if (has_scan || (marker != 0xFE && (marker & 0xF0) != 0xE0)) return false;
      if (marker == 0xE1 && memmem(body, size, "tiff:Orientation", 16)) found->orientation = 0;
    }
  }
  return false;
}

// Fills in `found` for each file. It is all zeros for any file but an ordinary JPEG, and the
// orientation alone is 0 where the metadata needs a closer look.
__attribute__((visibility("default"))) void glance_at_jpegs(int64_t count, const uint8_t **files,
                                                            const int64_t *sizes, Glance *found) {
  for (int64_t i = 0; i < count; i++)
    if (!glance(files[i], sizes[i], found + i)) found[i] = (Glance){0};
}
