#pragma once

#include <stddef.h>

// Memory for a batch, aligned as TensorFlow needs and with any content. NULL if there is none.
void *pool_take(size_t bytes);
// A deallocator for TensorFlow. Any thread may call it.
void pool_give(void *data, size_t bytes, void *unused);
