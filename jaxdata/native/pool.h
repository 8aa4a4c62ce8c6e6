// A pool of large blocks of memory, which the kernels use for their batches.
#pragma once

#include <stddef.h>

// Returns a block that is aligned as TensorFlow requires and is not cleared, or NULL if the system
// is out of memory. It sets `capacity` to the block's size, which may be more than `bytes`.
void *pool_take(size_t bytes, size_t *capacity);
// Returns a block to the pool, with its capacity cast to a pointer. It has the signature of a
// TF_NewTensor deallocator, and any thread may call it.
void pool_give(void *data, size_t used, void *capacity);
