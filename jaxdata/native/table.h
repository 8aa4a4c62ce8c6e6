// Finds rows in an address table, which says where one field of some sources lies in memory.
// `host/graph/memory.py` writes the table, and keeps that memory alive for as long as TensorFlow
// holds the table.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "layouts.h"

// The sources are followed by the parts of all of them.
typedef struct {
  int64_t own_address, count;
  SourceEntry sources[];
} Table;
_Static_assert(offsetof(Table, sources) == 16, "Python writes two words before the sources");

extern const char FOREIGN_TABLE[], DAMAGED[];

// A table's addresses mean nothing once it has been serialized and loaded again.
static inline bool is_original(const Table *table) {
  return table && table->own_address == (int64_t)(uintptr_t)table;
}

// A row, by its column and its number in that column.
typedef struct {
  const ColumnEntry *part;
  int64_t number;
  const uint8_t *address;  // NULL for padding, whose index is -1.
} Row;

static inline Row locate(const Table *table, int source, int64_t row) {
  if (source < 0 || source >= table->count) return (Row){0};
  const SourceEntry *entry = table->sources + source;
  if (row < 0 || row >= entry->rows) return (Row){0};
  if (entry->indices) row = ((const int32_t *)entry->indices)[row];
  const ColumnEntry *part = (const ColumnEntry *)(table->sources + table->count) + entry->first_part;
  for (int64_t left = entry->parts; left > 1;) {
    int64_t half = left / 2;
    if (part[half].first_row <= row) part += half;
    left -= half;
  }
  row -= part->first_row;
  return (Row){part, row, (const uint8_t *)part->address + row * part->stride};
}

// Compares a row's bytes with its checksum. It is called only for columns that have checksums.
bool checksum_matches(Row row, const uint8_t *data, size_t size);

// Whether a row's bytes are as they were written, as far as its column can tell.
static inline bool is_intact(Row row, const uint8_t *data, size_t size) {
  return !row.part->checksums || checksum_matches(row, data, size);
}
