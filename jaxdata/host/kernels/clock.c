// TensorFlow's own clock op raises an error in a program that asks for deterministic ops.
#include <time.h>

#include "tensorflow.h"

// () -> seconds since some fixed moment.
const char *clock_kernel(Context *context) {
  double *seconds = output(context, 0, NULL, 0).data;
  if (!seconds) return OUT_OF_MEMORY;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *seconds = now.tv_sec + now.tv_nsec * 1e-9;
  return NULL;
}
