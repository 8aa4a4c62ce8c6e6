// The fuzz targets. Each runs the kernels that read encoded images on one row, in TensorFlow's
// place, so the index, the choice of a box and the resize are covered along with the decoder.
// `run.py` builds this file and starts it.
#include <stdlib.h>
#include <string.h>

#include "cpu.h"
#include "png.h"
#include "records.h"
#include "resize.h"
#include "tensorflow.h"

// An input is this, and then the file. `run.py` writes the same layout.
typedef struct {
  uint16_t height, width;  // What the index says, which need not be true.
  uint8_t is_tiled, orientation, filter, vectors;
  uint8_t size[2];  // That of the results.
  struct {
    uint8_t start, length;  // In 255ths of what is possible.
    uint8_t scaled;         // With 0, the crop keeps its resolution.
    int8_t offset;
  } crops[2][2];
} Choices;

enum { MOST_SIDE = 2048, MOST_OUTPUTS = 3 };

// The kind of Record that this run is about.
__attribute__((visibility("default"))) int fuzzed_kind;

const char OUT_OF_MEMORY[] = "out of memory", BAD_ARGUMENTS[] = "bad arguments";

struct Context {
  const Tensor *inputs;
  int input_count, output_count;
  int items[MOST_OUTPUTS];  // The size of an element of each output.
  void *outputs[MOST_OUTPUTS];
};

Tensor input(Context *context, int index) { return context->inputs[index]; }
int input_count(Context *context) { return context->input_count; }
int output_count(Context *context) { return context->output_count; }
bool output_string(Context *context, int index, const void *data, size_t size) { abort(); }

Tensor output(Context *context, int index, const int64_t *dims, int rank) {
  Tensor made = {.count = 1, .rank = rank};
  for (int i = 0; i < rank; i++) made.count *= made.dims[i] = dims[i];
  made.bytes = made.count * context->items[index];
  made.data = context->outputs[index] = malloc(made.bytes);
  return made;
}

#define TENSOR(array) {array, sizeof array / sizeof *array, sizeof array}

// Runs a kernel, and returns whether it succeeded. Only the file may be at fault if it did not.
static bool run(Kernel *kernel, Context context) {
  const char *failure = kernel(&context);
  if (failure == BAD_ARGUMENTS) abort();
  // A JPEG that is left for TensorFlow is no failure of the kernel's.
  bool is_made = !failure && (kernel != decode_kernel || *(int32_t *)context.outputs[1] < 0);
  for (int i = 0; i < MOST_OUTPUTS; i++) free(context.outputs[i]);
  return is_made;
}

static ResizeAxis axis_of(const Choices *c, int crop, int axis, int whole, int size) {
  __auto_type chosen = c->crops[crop][axis];
  int length = 1 + chosen.length * (whole - 1) / 255, scaled = chosen.scaled;
  if (!scaled) length = length < size ? length : size, scaled = length;
  // A narrow filter over a long crop costs time, and tests nothing more.
  if (scaled < length / 64) scaled = length / 64;
  return (ResizeAxis){chosen.start * (whole - length) / 255, length, scaled, chosen.offset / 4};
}

// The calls that check files while they are loaded.
void glance_at_jpegs(int64_t, const uint8_t **, const int64_t *, void *);
void decode_pngs(int64_t, const uint8_t **, const int64_t *, uint8_t *, bool *);
bool png_is_complete(const uint8_t *, size_t);

static void check_png(const uint8_t *png, int64_t size) {
  if (size < 24 || read32(png + 16) > MOST_SIDE || read32(png + 20) > MOST_SIDE) return;
  uint8_t *pixels = malloc(3L * read32(png + 16) * read32(png + 20));
  bool is_sound, is_flawless = decode_flawless_png(pixels, png, size);
  decode_pngs(1, &png, &size, pixels, &is_sound);
  if (is_sound > is_flawless || is_flawless > png_is_complete(png, size)) abort();
  free(pixels);
}

// The kernels reduce only large JPEGs, which are slow to fuzz, so this reduces a box of any JPEG.
static void reduce_jpeg(const Choices *c, const uint8_t *jpeg, int64_t size,
                        const uint32_t *sides) {
  int shift = 1 + c->filter / 4 % 3;
  ResizeAxis y = axis_of(c, 0, 0, 1 + ((sides[0] - 1) >> shift), MOST_SIDE);
  ResizeAxis x = axis_of(c, 0, 1, 1 + ((sides[1] - 1) >> shift), MOST_SIDE);
  uint8_t *pixels = malloc(3L * y.length * x.length + SPARE_BYTES);
  decode_jpeg(pixels, jpeg, size, (Box){y.start, x.start & ~1, y.length, x.length}, shift);
  free(pixels);
}

// Returns whether the file was decoded. The seeds must be, or the target would test little.
__attribute__((visibility("default"))) bool try_input(const uint8_t *data, size_t size) {
  Choices c;
  if (size <= sizeof c) return false;
  memcpy(&c, data, sizeof c);
  static int has_avx2 = -1, has_avx512;
  if (has_avx2 < 0) has_avx2 = jaxdata_use_avx2, has_avx512 = jaxdata_use_avx512;
  jaxdata_use_avx2 = has_avx2 && c.vectors % 3 < 2,
  jaxdata_use_avx512 = has_avx512 && !(c.vectors % 3);

  // The file gets an allocation of its own, so that reading before its start is seen too.
  int64_t length = size - sizeof c;
  uint8_t *file = memcpy(malloc(length), data + sizeof c, length);
  int kind = fuzzed_kind == JPEG && c.is_tiled & 1 ? TILED_JPEG : fuzzed_kind;
  int orientation = 1 + c.orientation % 8, turned = UPRIGHT[orientation].transpose;
  uint32_t stored[] = {1 + c.height % MOST_SIDE, 1 + c.width % MOST_SIDE};
  uint32_t upright[] = {stored[turned], stored[!turned]};
  Record record = {0, length, upright[0], upright[1], kind, orientation};
  struct {
    int64_t own_address, count;
    SourceEntry source;
    ColumnEntry part;
  } table = {(int64_t)&table,
             1,
             {.rows = 1, .parts = 1},
             {.address = (int64_t)&record, .blob = (int64_t)file, .blob_size = length}};

  int32_t zero[] = {0}, fills[] = {1, 2, 3}, out[] = {1 + c.size[0] % 48, 1 + c.size[1] % 48};
  int32_t shapes[] = {2, out[0], out[1]};
  Resample how[2];
  for (int i = 0; i < 2; i++)
    how[i] =
        (Resample){axis_of(&c, i, 0, upright[0], out[0]), axis_of(&c, i, 1, upright[1], out[1]),
                   (int[]){0, CUBIC, NO_ANTIALIAS, AREA}[c.filter % 4]};
  Tensor images[] = {{&table},    TENSOR(zero),   TENSOR(zero),
                     TENSOR(how), TENSOR(shapes), TENSOR(fills)};
  bool is_made = run(decode_kernel, (Context){images, 6, 3, {8, 4, 1}});
  for (int item = 1; kind == PNG && item <= 2; item++) {
    Tensor masks[] = {{&table},     TENSOR(zero), TENSOR(zero),    TENSOR(upright),
                      {how, 9, 36}, TENSOR(out),  {fills, 1, item}};
    is_made |= run(read_masks_kernel, (Context){masks, 7, 1, {item}});
  }
  if (kind == PNG) check_png(file, length);
  if (kind == JPEG) glance_at_jpegs(1, (const uint8_t *[]){file}, &length, (int32_t[3]){0});
  if (kind == JPEG) reduce_jpeg(&c, file, length, stored);
  free(file);
  return is_made;
}

static int test_one(const uint8_t *data, size_t size) { return try_input(data, size), 0; }

int LLVMFuzzerRunDriver(int *, char ***, int (*)(const uint8_t *, size_t));

__attribute__((visibility("default"))) int fuzz(int count, char **arguments) {
  return LLVMFuzzerRunDriver(&count, &arguments, test_one);
}
