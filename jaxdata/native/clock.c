// A clock for timing the stages of the graph. `tf.timestamp` cannot serve, because it raises an
// error in a program that has enabled deterministic ops.
#include <time.h>

#include "tensorflow.h"

double monotonic_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

// Takes no input, and outputs the seconds on the monotonic clock as a float64 scalar.
const char *clock_kernel(Context *context) {
  double *seconds = output(context, 0, NULL, 0).data;
  if (!seconds) return OUT_OF_MEMORY;
  *seconds = monotonic_seconds();
  return NULL;
}
