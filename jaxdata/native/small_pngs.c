// Reads and decodes many small PNGs in one call, during which Python does not hold its lock.
// Only plain and flawless files are taken. Pillow judges all others, and is what finds damage.
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "png_lines.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif
#define EXPORTED __attribute__((visibility("default")))

// Python passes zlib's functions, so that building needs neither its header nor its library.
typedef unsigned long Crc32(unsigned long crc, const uint8_t *data, unsigned length);

// Fills in each file's size, mtime, ctime and inode, and reads it into its `room` bytes of `data`.
// The size is -1 for anything but a regular file that fits and could be read.
EXPORTED void read_files(int64_t count, const char **paths, int64_t room, uint8_t *data,
                         int64_t (*stamps)[4]) {
  for (int64_t i = 0; i < count; i++) {
    struct stat s;
    stamps[i][0] = -1;
    if (stat(paths[i], &s) || !S_ISREG(s.st_mode) || s.st_size >= room) continue;
    int file = open(paths[i], O_RDONLY | O_CLOEXEC);
    if (file < 0) continue;
    if (read(file, data + i * room, room) == s.st_size) stamps[i][0] = s.st_size;
    close(file);
    stamps[i][1] = s.st_mtim.tv_sec * 1000000000ULL + s.st_mtim.tv_nsec;
    stamps[i][2] = s.st_ctim.tv_sec * 1000000000ULL + s.st_ctim.tv_nsec;
    stamps[i][3] = s.st_ino & INT64_MAX;
  }
}

// Whether a chunk is one of the common ones that can neither turn an image nor stop a decoder.
static bool is_harmless(const uint8_t *chunk, uint32_t length) {
  static const struct {
    const char *start;
    uint32_t least, most;
  } KNOWN[] = {{"gAMA", 4, 4}, {"cHRM", 32, 32},      {"sRGB", 1, 1},
               {"pHYs", 9, 9}, {"tIME", 7, 7},        {"bKGD", 2, 6},
               {"sBIT", 1, 3}, {"tEXtdate:", 5, 256}, {"tEXtSoftware", 8, 256}};
  for (size_t k = 0; k < sizeof KNOWN / sizeof *KNOWN; k++)
    if (length >= KNOWN[k].least && length <= KNOWN[k].most &&
        !memcmp(chunk, KNOWN[k].start, strlen(KNOWN[k].start)))
      return true;
  return false;
}

// Checks every chunk, and joins the compressed data in `to`. Returns its size, or 0 for a refusal.
static size_t join_data(const uint8_t *png, size_t size, uint8_t *to, Crc32 *crc32) {
  size_t joined = 0;
  bool has_ended = false;
  for (size_t at = 8; size - at >= 12;) {
    uint32_t length = read32(png + at);
    const uint8_t *chunk = png + at + 4;
    if (length > size - at - 12 || crc32(0, chunk, length + 4) != read32(chunk + 4 + length)) break;
    if (!memcmp(chunk, "IEND", 4)) return length ? 0 : joined;
    if (!memcmp(chunk, "IDAT", 4) && length && !has_ended) {
      memcpy(to + joined, chunk + 4, length);
      joined += length;
    } else if (at == 8 || is_harmless(chunk, length)) {
      has_ended = joined;
    } else {
      break;
    }
    at += 12 + length;
  }
  return 0;
}

static bool decode(const uint8_t *png, size_t size, size_t height, size_t width, uint8_t *rgb,
                   Uncompress *uncompress, Crc32 *crc32) {
  size_t step = png[25] ? 3 : 1, bytes = width * step, stride = bytes + 1;
  // The scratch memory has a line of zeros, then the filtered lines, and then the compressed data.
  uint8_t *scratch = malloc((height + 1) * stride + size);
  if (!scratch) return false;
  uint8_t *line = memset(scratch, 0, stride) + stride, *packed = line + height * stride;
  unsigned long unpacked = height * stride, length = join_data(png, size, packed, crc32);
  bool sound =
      length && !uncompress(line, &unpacked, packed, length) && unpacked == height * stride;
  for (size_t y = 0; sound && y < height; y++, line += stride, rgb += 3 * width) {
    sound = unfilter(line[0], line + 1, line + 1 - stride, bytes, step);
    if (step == 3)
      memcpy(rgb, line + 1, bytes);
    else
      for (size_t x = 0; x < width; x++) memset(rgb + 3 * x, line[1 + x], 3);
  }
  free(scratch);
  return sound;
}

// Decodes PNGs that share one header, which the caller has found to be that of 8-bit grey or RGB
// without interlacing, into `[count, height, width, 3]`. `sound` tells which ones were taken.
EXPORTED void decode_pngs(int64_t count, const uint8_t **pngs, const int64_t *sizes, uint8_t *rgb,
                          bool *sound, Uncompress *uncompress, Crc32 *crc32) {
  size_t width = read32(pngs[0] + 16), height = read32(pngs[0] + 20);
  for (int64_t i = 0; i < count; i++, rgb += height * width * 3)
    sound[i] = decode(pngs[i], sizes[i], height, width, rgb, uncompress, crc32);
}
