// Checks rows against their CRC-32C as they are read.
#include "table.h"

#include "checksums.h"

const char FOREIGN_TABLE[] =
    "jaxdata: this dataset reads the memory of the process that built it, so it cannot be "
    "serialized and run elsewhere, as tf.data service does. Pickle the Pipeline, and call "
    "as_dataset() in the other process";
const char DAMAGED[] = "jaxdata: a row or its index entry is damaged";

bool checksum_matches(Row row, const uint8_t *data, size_t size) {
  uint8_t *verified = row.part->verified ? (uint8_t *)row.part->verified + row.number : NULL;
  if (verified && __atomic_load_n(verified, __ATOMIC_RELAXED)) return true;
  if (crc32c(data, size) != ((const uint32_t *)row.part->checksums)[row.number]) return false;
  if (verified) __atomic_store_n(verified, 1, __ATOMIC_RELAXED);
  return true;
}
