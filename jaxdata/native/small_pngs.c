// Reads and decodes many small PNGs in one call, during which Python does not hold its lock.
// Only plain and flawless files are taken. Pillow judges all others, and is what finds damage.
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "png.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif
#define EXPORTED __attribute__((visibility("default")))

// `codecs/native.py` points this at ISA-L's CRC-32.
EXPORTED uint32_t (*jaxdata_crc32_gzip_refl)(uint32_t crc, const uint8_t *data, uint64_t size);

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

// Whether every chunk is harmless and has the right checksum, and those of pixels are in one run.
static bool has_plain_chunks(const uint8_t *png, size_t size) {
  bool has_pixels = false, has_ended = false;
  for (Chunk chunk = {0}; next_chunk(&chunk, png, size);) {
    const uint8_t *name = chunk.name;
    if (jaxdata_crc32_gzip_refl(0, name, chunk.length + 4L) != read32(name + 4 + chunk.length))
      return false;
    if (!memcmp(name, "IEND", 4)) return !chunk.length;
    if (!memcmp(name, "IDAT", 4) && chunk.length && !has_ended)
      has_pixels = true;
    else if (name == png + 12 || is_harmless(name, chunk.length))
      has_ended = has_pixels;
    else
      return false;
  }
  return false;
}

// Decodes PNGs that share one header into `[count, height, width, 3]`. `sound` tells which ones
// were taken.
EXPORTED void decode_pngs(int64_t count, const uint8_t **pngs, const int64_t *sizes, uint8_t *rgb,
                          bool *sound) {
  size_t width = read32(pngs[0] + 16), height = read32(pngs[0] + 20);
  for (int64_t i = 0; i < count; i++, rgb += height * width * 3)
    sound[i] = has_plain_chunks(pngs[i], sizes[i]) && decode_flawless_png(rgb, pngs[i], sizes[i]);
}

// Whether a PNG of at most 8 bits for each value decodes down to its last line.
EXPORTED bool png_is_complete(const uint8_t *png, size_t size) {
  uint8_t pixel[3];
  return size > 24 && !decode_png(pixel, png, size, (Box){read32(png + 20) - 1, 0, 1, 1});
}
