// Finds an image's bytes and its size, and has rows read from disk ahead of their use.
#include "records.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "resize.h"
#include "tensorflow.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

// Whether a record's bytes lie in its column's blob, and where that has gaps, in one of its
// buffers.
static bool is_in_blob(const ColumnEntry *part, Record record) {
  if (record.offset < 0 || record.length < 1 || record.length > part->blob_size ||
      record.offset > part->blob_size - record.length)
    return false;
  if (!part->buffers) return true;
  const Range *buffer = (const Range *)part->buffers;
  for (int64_t left = part->buffer_count; left > 1; left -= left / 2)
    if (buffer[left / 2].first <= record.offset) buffer += left / 2;
  return buffer->first <= record.offset && record.offset + record.length <= buffer->end;
}

const uint8_t *find_record(Row row, Record *record) {
  const ColumnEntry *part = row.part;
  if (!row.address) return NULL;
  *record = (Record){0, part->row_bytes, part->height, part->width, RAW, 1, 0, 0};
  if (!part->blob) return row.address;
  memcpy(record, row.address, sizeof *record);
  bool sound = is_in_blob(part, *record) && record->kind >= JPEG && record->kind <= LAST_FLOATS &&
               record->orientation >= 1 && record->orientation <= 8 && record->height > 0 &&
               record->height < 65536 && record->width > 0 && record->width < 65536 &&
               record->file_size >= 0;
  return sound ? (const uint8_t *)part->blob + record->offset : NULL;
}

static Row row_at(Tensor table, Tensor sources, Tensor indices, int64_t i) {
  return locate(table.data, ((int32_t *)sources.data)[i], ((int32_t *)indices.data)[i]);
}

// (table, source [N], index [N]) -> [N, 2, 2]: each image's height and width when it is upright,
// and as it is stored.
const char *sizes_kernel(Context *context) {
  Tensor table = input(context, 0), sources = input(context, 1), indices = input(context, 2);
  if (!is_original(table.data)) return FOREIGN_TABLE;
  if (sources.count != indices.count) return BAD_ARGUMENTS;
  uint32_t *sizes = output(context, 0, (int64_t[]){indices.count, 2, 2}, 3).data;
  if (!sizes) return OUT_OF_MEMORY;
  for (int64_t i = 0; i < indices.count; i++) {
    Record record;
    if (!find_record(row_at(table, sources, indices, i), &record))
      record = (Record){.height = 1, .width = 1};
    uint32_t *size = sizes + 4 * i, swap = UPRIGHT[record.orientation].transpose;
    size[0] = size[2 + swap] = record.height, size[1] = size[3 - swap] = record.width;
  }
  return NULL;
}

// (table, source [N], index [N]): asks the system to start reading these rows from disk.
const char *advise_kernel(Context *context) {
  Tensor table = input(context, 0), sources = input(context, 1), indices = input(context, 2);
  if (!is_original(table.data)) return FOREIGN_TABLE;
  if (sources.count != indices.count) return BAD_ARGUMENTS;
  uintptr_t page = sysconf(_SC_PAGESIZE), first = 0, end = 0;
  for (int64_t i = 0; i <= indices.count; i++) {
    Row row = i < indices.count ? row_at(table, sources, indices, i) : (Row){0};
    Record record = {0};
    // A ragged row is too short to be a Record, and its few bytes are not worth reading ahead.
    bool is_ragged = row.address && row.part->blob && row.part->row_bytes != sizeof record;
    uintptr_t at = is_ragged ? 0 : (uintptr_t)find_record(row, &record);
    // Linux reads no more than its read-ahead size, at least 128 KiB, for one request.
    if (at != end || end - first >= 128 << 10) {
      if (first) madvise((void *)(first & -page), end - (first & -page), MADV_WILLNEED);
      first = at;
    }
    end = at ? at + record.length : 0;
  }
  return NULL;
}

// Returns a loose file's bytes, to be freed, or NULL if it is not as it was listed.
static uint8_t *read_file(const uint8_t *stored, Record record) {
  char *path = strndup((const char *)stored, record.length);
  int file = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
  free(path);
  if (file < 0) return NULL;
  struct stat s;
  bool same = !fstat(file, &s) && s.st_size == record.file_size &&
              s.st_mtim.tv_sec * 1000000000L + s.st_mtim.tv_nsec == record.file_mtime_ns;
  uint8_t *data = same ? malloc(s.st_size) : NULL;
  for (int64_t done = 0; data && done < s.st_size;) {
    ssize_t got = read(file, data + done, s.st_size - done);
    if (got > 0)
      done += got;
    else if (got == 0 || errno != EINTR)
      free(data), data = NULL;
  }
  close(file);
  return data;
}

static const char *changed(const uint8_t *path, int length) {
  static __thread char message[4200];
  snprintf(message, sizeof message, "jaxdata: %.*s is not as it was listed", length, path);
  for (char *c = message; *c; c++)
    if (*c & 0x80) *c = '?';  // Python needs UTF-8, and a path can be any bytes.
  return message;
}

const char *open_record(Contents *contents, Row row, Record record) {
  const uint8_t *stored = contents->data;
  *contents = (Contents){stored, record.length, NULL};
  if (!record.file_size) return is_intact(row, stored, record.length) ? NULL : DAMAGED;
  uint8_t *data = read_file(stored, record);
  if (!data || !is_intact(row, data, record.file_size))
    return free(data), changed(stored, record.length);
  *contents = (Contents){data, record.file_size, data};
  return NULL;
}
