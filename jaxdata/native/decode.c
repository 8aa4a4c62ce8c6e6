// Decodes what an image's crops need, once, and resizes each. The few JPEGs that `decode_jpeg` does
// not take go through TensorFlow's decoder, between `open_kernel` and `patch_kernel`.
#include <stdlib.h>
#include <string.h>

#include "jpeg.h"
#include "png.h"
#include "records.h"
#include "resize.h"
#include "tensorflow.h"
#include "webp.h"

// Only a JPEG of more pixels than this is ever decoded at a reduced size. `codecs/records.py` has
// the same number for packs.
enum { LARGE_PIXELS = 3000000 };

// One field that is made of the images: how many crops each gives it, and their size.
typedef struct {
  int32_t crops, height, width;
} Result;

// One image, before it is decoded.
typedef struct {
  int64_t slot;
  Row row;
  Record record;
  const uint8_t *data;    // NULL for padding.
  int64_t height, width;  // Those of the stored pixels.
  Box box;                // The stored pixels to decode.
  int shift;              // They are decoded at `1 / (1 << shift)` of their size.
  const Result *results;
  int64_t result_count;
  const Resample *crops;  // Those of all results, one after another.
  const int32_t *fills;   // That of the first result. The next is `fill_step` numbers further.
  int64_t fill_step;
} Job;

// The EXIF orientation under which a crop was drawn.
static int orientation_of(const Job *job, Resample how) {
  return how.filter & AS_STORED ? 1 : job->record.orientation;
}

// Widens `all` by the stored pixels that one upright axis of a crop reads.
static void include(Range *all, Range read, int64_t whole, bool reversed) {
  if (reversed) read = (Range){whole - read.end, whole - read.first};
  if (read.first < all->first) all->first = read.first;
  if (read.end > all->end) all->end = read.end;
}

// Lowers a `shift` until a crop has twice the pixels of its result along both axes. Only the
// antialiased bilinear and bicubic filters give nearly the same pixels from a reduced image.
static int shift_for(Resample how, int shift) {
  if (how.filter & (NO_ANTIALIAS | AREA | EXACT)) return 0;
  while (shift && (how.y.length >> shift < 2L * how.y.scaled ||
                   how.x.length >> shift < 2L * how.x.scaled))
    shift--;
  return shift;
}

// Narrows the box to the smallest that holds what all its resizes read, and chooses its `shift`.
static void narrow(Job *job, bool for_tensorflow) {
  int64_t whole[] = {job->height, job->width};
  Range all[] = {{whole[0], 0}, {whole[1], 0}};
  const Resample *how = job->crops;
  bool is_large = job->record.kind == JPEG && job->height * job->width > LARGE_PIXELS;
  job->shift = is_large && !for_tensorflow ? 3 : 0;
  for (const Result *result = job->results; result < job->results + job->result_count; result++)
    for (int n = 0; n < result->crops; n++, how++) {
      int code = orientation_of(job, *how), y = UPRIGHT[code].transpose, x = !y;
      include(all + y, needed(how->y, how->filter, result->height), whole[y], UPRIGHT[code].rows);
      include(all + x, needed(how->x, how->filter, result->width), whole[x], UPRIGHT[code].columns);
      job->shift = shift_for(*how, job->shift);
    }
  // The libraries interpolate chroma only within the box, so that needs a margin. TensorFlow starts
  // a line at a block's edge, and would copy every line to start elsewhere.
  bool is_webp = job->record.kind == WEBP;
  int margin = for_tensorflow || is_webp ? 2 : 0, step = 1 << job->shift;
  int alignments[] = {is_webp ? 2 : step, for_tensorflow ? 16 : 2 * step};
  // A reduced box may reach past the image, as the last of its pixels do.
  for (int axis = 0; axis < 2; axis++)
    all[axis] = (Range){clamp(all[axis].first - margin, 0, whole[axis] - 1) & -alignments[axis],
                        (clamp(all[axis].end + margin, 1, whole[axis]) + step - 1) & -step};
  job->box =
      (Box){all[0].first, all[1].first, all[0].end - all[0].first, all[1].end - all[1].first};
}

// Makes a crop count from the corner of the decoded box, seen upright.
static Resample within_box(const Job *job, Resample how) {
  Box box = job->box;
  int64_t before[] = {box.top, box.left};
  int64_t after[] = {job->height - box.top - box.height, job->width - box.left - box.width};
  int code = orientation_of(job, how), y = UPRIGHT[code].transpose, x = !y;
  how.y.start -= UPRIGHT[code].rows ? after[y] : before[y];
  how.x.start -= UPRIGHT[code].columns ? after[x] : before[x];
  how.filter += job->shift * REDUCED;
  return how;
}

// Reads the inputs that all three kernels share, for one slot.
static const char *prepare(Job *job, Context *context, int64_t slot, bool for_tensorflow) {
  Tensor table = input(context, 0), sources = input(context, 1), indices = input(context, 2);
  Tensor how = input(context, 3), shapes = input(context, 4), fills = input(context, 5);
  if (!is_original(table.data)) return FOREIGN_TABLE;
  const Result *results = shapes.data;
  int64_t count = shapes.count / 3, crops = 0;
  for (int64_t i = 0; i < count; crops += results[i++].crops)
    if (results[i].crops < 1 || results[i].height < 1 || results[i].width < 1) return BAD_ARGUMENTS;
  if (slot < 0 || slot >= indices.count || sources.count != indices.count || !count ||
      how.bytes != indices.count * crops * (int64_t)sizeof(Resample))
    return BAD_ARGUMENTS;
  int32_t source = ((int32_t *)sources.data)[slot], index = ((int32_t *)indices.data)[slot];
  if (source < 0 || source >= fills.count / count / 3) return BAD_ARGUMENTS;
  *job = (Job){slot,
               locate(table.data, source, index),
               .results = results,
               .result_count = count,
               .crops = (Resample *)how.data + slot * crops,
               .fills = (int32_t *)fills.data + 3 * source,
               .fill_step = fills.count / count};
  for (int64_t i = 0; i < crops; i++)
    if (!is_valid(job->crops[i])) return BAD_ARGUMENTS;
  if (index < 0) return NULL;
  Record *record = &job->record;
  if (!(job->data = find_record(job->row, record)) || record->kind == PNG_16) return DAMAGED;
  bool transposed = UPRIGHT[record->orientation].transpose;
  job->height = transposed ? record->width : record->height;
  job->width = transposed ? record->height : record->width;
  job->box = (Box){0, 0, job->height, job->width};
  if (record->kind != RAW) narrow(job, for_tensorflow);
  return NULL;
}

// Resizes the decoded box into its slot of each result's `images`. Without pixels, they are black.
static const char *finish(const Job *job, const Tensor *images, const uint8_t *pixels,
                          int64_t height, int64_t width) {
  const Resample *how = job->crops;
  const char *failure = NULL;
  for (int64_t i = 0; i < job->result_count; i++) {
    Result result = job->results[i];
    int64_t bytes = 3L * result.height * result.width;
    if (images[i].bytes / bytes / result.crops <= job->slot) return BAD_ARGUMENTS;
    uint8_t *first = (uint8_t *)images[i].data + job->slot * result.crops * bytes;
    for (int n = 0; n < result.crops && !failure; n++, how++) {
      Canvas to = {first + n * bytes, result.height, result.width, 3};
      if (pixels)
        failure =
            resize(to, pixels, height, width, orientation_of(job, *how), within_box(job, *how));
      else
        memset(to.pixels, 0, bytes);
      fill_outside(to, *how, job->fills + i * job->fill_step, 3);
    }
  }
  return failure;
}

// Adds the time since `*since` to `*total`, and starts the next span.
static void lap(double *total, double *since) {
  double now = monotonic_seconds();
  *total += now - *since, *since = now;
}

static const char *decode(uint8_t *to, Contents from, int kind, Box box, int shift) {
  if (kind == PNG) return decode_png(to, from.data, from.size, box);
  if (kind == WEBP) return decode_webp(to, from.data, from.size, box);
  return decode_jpeg(to, from.data, from.size, box, shift);
}

// Makes one image, and adds to the seconds that are spent on reading, decoding and resizing. An
// image that `decode_jpeg` does not take sets `is_left`, for TensorFlow to decode or to refuse.
static const char *make(const Job *job, const Tensor *images, double *seconds, bool *is_left) {
  if (!job->data) return finish(job, images, NULL, 0, 0);
  double since = monotonic_seconds();
  if (job->record.file_size && job->record.kind == TILED_JPEG) return DAMAGED;
  Contents contents = {job->data};
  const char *failure = open_record(&contents, job->row, job->record);
  if (failure) return failure;
  lap(seconds, &since);
  uint8_t *pixels = NULL;
  int s = job->shift;
  Box box = {job->box.top >> s, job->box.left >> s, job->box.height >> s, job->box.width >> s};
  if (job->record.kind != RAW) {
    pixels = malloc(3L * box.height * box.width + SPARE_BYTES);
    failure = pixels ? decode(pixels, contents, job->record.kind, box, s) : OUT_OF_MEMORY;
    *is_left = failure && job->record.kind == JPEG;
  }
  lap(seconds + 1, &since);
  if (!failure)
    failure = finish(job, images, pixels ? pixels : contents.data, box.height, box.width);
  free(pixels), free(contents.owned);
  lap(seconds + 2, &since);
  return *is_left ? NULL : failure;
}

// (table, source [N], index [N], Resample [N, all crops], Result [R], fills [R, sources, 3]) -> the
// seconds spent on reading, decoding and resizing; the index [N] of the images that are left for
// TensorFlow's decoders, with -1 for the others; and images [N * crops, H, W, 3] for each result.
const char *decode_kernel(Context *context) {
  Tensor indices = input(context, 2), shapes = input(context, 4);
  int64_t count = shapes.count / 3;
  if (count != output_count(context) - 2) return BAD_ARGUMENTS;
  double *seconds = output(context, 0, (int64_t[]){3}, 1).data;
  int32_t *left = output(context, 1, &indices.count, 1).data;
  if (!seconds || (indices.count && !left)) return OUT_OF_MEMORY;
  Tensor images[count];
  for (int64_t i = 0; i < count; i++) {
    Result r = ((Result *)shapes.data)[i];
    images[i] =
        output(context, 2 + i, (int64_t[]){indices.count * r.crops, r.height, r.width, 3}, 4);
    if (!images[i].data) return OUT_OF_MEMORY;
  }
  seconds[0] = seconds[1] = seconds[2] = 0;
  const char *failure = NULL;
  for (int64_t slot = 0; slot < indices.count && !failure; slot++) {
    Job job;
    bool is_left = false;
    if (!(failure = prepare(&job, context, slot, false)))
      failure = make(&job, images, seconds, &is_left);
    left[slot] = is_left ? ((int32_t *)indices.data)[slot] : -1;
  }
  return failure;
}

// (the inputs of `decode_kernel` with the index that it has left, slot) -> that image's bytes; 1
// for a JPEG, or 0 if `decode_kernel` has made it; and the Box to decode.
const char *open_kernel(Context *context) {
  Tensor slot = input(context, 6);
  Job job;
  const char *failure =
      slot.count ? prepare(&job, context, *(int32_t *)slot.data, true) : BAD_ARGUMENTS;
  if (failure) return failure;
  int32_t *decoder = output(context, 1, NULL, 0).data;
  Box *box = output(context, 2, (int64_t[]){4}, 1).data;
  if (!decoder || !box) return OUT_OF_MEMORY;
  *decoder = job.data != NULL;
  *box = job.box;
  if (!*decoder) return output_string(context, 0, "", 0) ? NULL : OUT_OF_MEMORY;

  Contents contents = {job.data};
  if ((failure = open_record(&contents, job.row, job.record))) return failure;
  bool stored = output_string(context, 0, contents.data, contents.size);
  free(contents.owned);
  return stored ? NULL : OUT_OF_MEMORY;
}

// (the inputs of `open_kernel`, the decoded pixels [H, W, 3], the images from `decode_kernel`):
// writes that image's crops into their places.
const char *patch_kernel(Context *context) {
  Tensor slot = input(context, 6), pixels = input(context, 7);
  Job job;
  const char *failure =
      slot.count ? prepare(&job, context, *(int32_t *)slot.data, true) : BAD_ARGUMENTS;
  if (failure || !job.data) return failure;
  if (pixels.rank != 3 || pixels.dims[2] != 3 || job.result_count != input_count(context) - 8)
    return BAD_ARGUMENTS;
  Tensor images[job.result_count];
  for (int64_t i = 0; i < job.result_count; i++) images[i] = input(context, 8 + i);
  return finish(&job, images, pixels.data, pixels.dims[0], pixels.dims[1]);
}
