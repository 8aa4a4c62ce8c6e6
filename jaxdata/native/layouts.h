// The structs that Python writes and the kernels read. Each has a named tuple of the same name in
// Python. `host/graph/memory.py` compares their fields with these lists before it writes any, and
// the assertions below make sure that a struct is just its fields, with no padding.
#pragma once

#include <stdint.h>

// One source. `indices` is the address of a view's int32 row numbers, or 0 for all rows in order.
// Its columns are the `parts` entries of the table's parts from `first_part` on.
#define SOURCE_ENTRY_FIELDS rows, indices, first_part, parts

// One column, whose rows lie `stride` bytes apart from `address` on. `height` and `width` are those
// of dense images. With a `blob`, each row is a Record or an Extent that points into it.
// `checksums`, `verified` and `buffers` are the addresses of the arrays in Python's `KernelLayout`,
// or 0.
#define COLUMN_FIELDS                                                                         \
  first_row, address, stride, row_bytes, height, width, blob, blob_size, checksums, verified, \
      buffers, buffer_count

// One encoded image. `codecs/records.py` describes the fields.
#define RECORD_FIELDS offset, length, height, width, kind, orientation, file_size, file_mtime_ns

// One row of a ragged column, counted in items.
#define EXTENT_FIELDS offset, length

// One axis of a window. `ops/_math/window.py` describes the fields.
#define WINDOW_AXIS_FIELDS start, step, low, high

// One axis of a resize. `ops/_math/resample.py` describes the fields.
#define RESIZE_AXIS_FIELDS start, length, scaled, offset

#define MIRRORED(X)                               \
  X(SourceEntry, int64_t, 4, SOURCE_ENTRY_FIELDS) \
  X(ColumnEntry, int64_t, 12, COLUMN_FIELDS)      \
  X(Record, int64_t, 8, RECORD_FIELDS)            \
  X(Extent, int64_t, 2, EXTENT_FIELDS)            \
  X(WindowAxis, int32_t, 4, WINDOW_AXIS_FIELDS)   \
  X(ResizeAxis, int32_t, 4, RESIZE_AXIS_FIELDS)

#define DEFINE_STRUCT(Name, type, count, ...) \
  typedef struct {                            \
    type __VA_ARGS__;                         \
  } Name;                                     \
  _Static_assert(sizeof(Name) == count * sizeof(type), #Name " is not " #count " plain words");
MIRRORED(DEFINE_STRUCT)

// The codes of the pixel ops' instructions, from 0 on. `ops/instructions.py` describes them.
#define INSTRUCTION_CODES                                                                         \
  SKIP, BILINEAR, BICUBIC, NEAREST, LEVELS, AUTO_CONTRAST, EQUALIZE, BRIGHTNESS, COLOR, CONTRAST, \
      SHARPNESS, BOX_BLUR, BOX, HUE, GAUSSIAN, ADD_CHAIN, BLEND_CHAIN
enum { INSTRUCTION_CODES };

// The kinds of Record. RAW stands for a row of plain pixels.
#define RAW 0
#define JPEG 1
#define TILED_JPEG 2
#define PNG 3
#define PNG_16 4  // Only masks and maps have this kind.
#define WEBP 5
#define LAST_FLOATS 9  // The kinds after WEBP are maps of floats, of 1 to 4 channels.
