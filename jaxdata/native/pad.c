// Copies rows that vary in length into a batch, padded or cut to one length.
#include <string.h>

#include "table.h"
#include "tensorflow.h"

// Finds a row's items, and returns how many there are, or -1 if its index entry is damaged.
// A dense row counts as a list of the items along its first dimension.
static int64_t find_items(Row row, int64_t item_bytes, const uint8_t **items) {
  *items = row.address;
  if (!row.part->blob) return row.part->row_bytes / item_bytes;
  Extent extent;
  memcpy(&extent, row.address, sizeof extent);
  int64_t all = row.part->blob_size / item_bytes;
  if (extent.length < 0 || extent.length > all || extent.length > INT32_MAX) return -1;
  if (extent.offset < 0 || extent.offset > all - extent.length) return -1;
  *items = (const uint8_t *)row.part->blob + extent.offset * item_bytes;
  return extent.length;
}

// (table, source [N], index [N], fill, shape) -> rows [N, length, ...], and their lengths [N].
const char *pad_kernel(Context *context) {
  Tensor table = input(context, 0), sources = input(context, 1), indices = input(context, 2);
  Tensor fill = input(context, 3), shape = input(context, 4);
  if (!is_original(table.data)) return FOREIGN_TABLE;
  int64_t rows = indices.count;
  if (!rows || sources.count != rows || fill.count != 1 || shape.count < 2) return BAD_ARGUMENTS;
  Tensor result = output(context, 0, shape.data, shape.count);
  int32_t *lengths = output(context, 1, &rows, 1).data;
  if (!result.data || !lengths) return OUT_OF_MEMORY;
  if (result.dims[0] != rows || !result.bytes) return BAD_ARGUMENTS;
  int64_t length = result.dims[1], row_bytes = result.bytes / rows, item_bytes = row_bytes / length;

  for (int64_t i = 0; i < rows; i++) {
    uint8_t *to = (uint8_t *)result.data + i * row_bytes;
    Row row = locate(table.data, ((int32_t *)sources.data)[i], ((int32_t *)indices.data)[i]);
    if (!row.address) {
      memset(to, 0, row_bytes);
      lengths[i] = 0;
      continue;
    }
    const uint8_t *items;
    int64_t count = find_items(row, item_bytes, &items);
    if (count < 0 || !is_intact(row, items, count * item_bytes)) return DAMAGED;
    int64_t copied = (count < length ? count : length) * item_bytes;
    memcpy(to, items, copied);
    for (int64_t at = copied; at < row_bytes; at += fill.bytes)
      memcpy(to + at, fill.data, fill.bytes);
    lengths[i] = count;
  }
  return NULL;
}
