// Finds the bytes of an image, whether it is encoded or a row of plain pixels.
#pragma once

#include "table.h"

// Returns the bytes that a row points to, or NULL for padding and for a damaged index entry.
// A row of plain pixels counts as a RAW record. For a loose file, the bytes are its path.
const uint8_t *find_record(Row, Record *);

// A record's own bytes. `owned` is to be freed.
typedef struct {
  const uint8_t *data;
  int64_t size;
  void *owned;
} Contents;

// Starts from the `data` that `find_record` returned, reads the loose file if it names one, and
// compares the bytes with their checksum. Returns NULL, or a message and nothing to free.
const char *open_record(Contents *, Row, Record);
