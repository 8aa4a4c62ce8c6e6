// Where one field of some sources lies in memory. `host/memory.py` writes this table, and keeps
// the memory alive for as long as TensorFlow holds the table.
#pragma once

#include <stdint.h>

typedef struct {
  int64_t rows;
  int64_t indices;  // the address of a view's int32 rows, or 0
  int64_t first_part, parts;
} Source;

// The rows of one file.
typedef struct {
  int64_t first_row, address, stride, row_bytes;
  int64_t height, width;    // of fixed-size images
  int64_t blob, blob_size;  // of encoded images, whose rows are Records
} Part;

// The table is a count of sources, that many Sources, and then the Parts.
// Returns the row's address, or NULL for padding, whose index is -1.
static inline const uint8_t *locate(const int64_t *table, int source, int64_t row,
                                    const Part **found) {
  const Source *sources = (const Source *)(table + 1);
  if (source < 0 || source >= table[0] || row < 0 || row >= sources[source].rows) return 0;
  if (sources[source].indices) row = ((const int32_t *)sources[source].indices)[row];
  const Part *part = (const Part *)(sources + table[0]) + sources[source].first_part;
  for (int64_t left = sources[source].parts; left > 1;) {
    int64_t half = left / 2;
    if (part[half].first_row <= row) part += half;
    left -= half;
  }
  *found = part;
  return (const uint8_t *)part->address + (row - part->first_row) * part->stride;
}
