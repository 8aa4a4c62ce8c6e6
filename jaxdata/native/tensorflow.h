// What a kernel needs from TensorFlow: its inputs, its outputs and a way to fail. `tensorflow.c`
// provides these through TensorFlow's stable C API, whose functions it looks up when the library
// loads. So one build serves every TensorFlow version, and building does not need TensorFlow.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The state of one call of a kernel.
typedef struct Context Context;

// An input or an output. Its memory is valid until the kernel returns.
typedef struct {
  void *data;
  int64_t count;  // The number of elements.
  int64_t bytes;
  int rank;
  int64_t dims[4];  // The sizes of the first four axes, and 0 for axes that the tensor lacks.
} Tensor;

// A kernel returns NULL on success, or else a message, which Python sees as an
// InvalidArgumentError. If one of the functions below has failed, its message is used instead.
typedef const char *Kernel(Context *);

// Returns an input. They are numbered from 0, in the order of the op's description.
Tensor input(Context *, int index);
// A list counts as one input or output for each of its tensors.
int input_count(Context *), output_count(Context *);
// Allocates an output of this shape, without clearing it. On failure, its `data` is NULL.
Tensor output(Context *, int index, const int64_t *dims, int rank);
// Copies bytes into an output that is one string, and returns whether that worked.
bool output_string(Context *, int index, const void *data, size_t size);

// These are the messages for failures that many kernels share.
extern const char OUT_OF_MEMORY[], BAD_ARGUMENTS[];

double monotonic_seconds(void);

Kernel pad_kernel, layouts_kernel, clock_kernel, sizes_kernel, advise_kernel, replay_kernel;
Kernel gather_kernel, window_kernel, blank_kernel, place_kernel;
Kernel resize_kernel, decode_kernel, open_kernel, patch_kernel, transform_kernel;
Kernel read_masks_kernel, move_masks_kernel, warp_masks_kernel;
Kernel read_maps_kernel, resize_maps_kernel, warp_maps_kernel;
