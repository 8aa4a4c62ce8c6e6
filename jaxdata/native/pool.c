// Keeps the memory of finished batches for later ones. `free` would return such large blocks to the
// operating system, and the page faults of mapping them again cost as much as resizing the images.
#include "pool.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { MOST_SPARES = 4 };

typedef struct {
  void *data;
  size_t bytes;
} Block;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
// The lock guards the unused blocks, which are listed oldest first, and the count of blocks in use.
static Block spares[MOST_SPARES];
static int spare_count, taken_count;

static void hold(void) { pthread_mutex_lock(&lock); }
static void release(void) { pthread_mutex_unlock(&lock); }

// A forked child takes the lock when it frees a batch that it inherited. Holding the lock during
// the fork ensures that it is not held by a thread that the child lacks.
__attribute__((constructor)) static void guard_forks(void) {
  pthread_atfork(hold, release, release);
}

#ifdef __SANITIZE_ADDRESS__
// AddressSanitizer checks the bounds of heap blocks, but not those of mappings.
enum { MOST_SIZE_RATIO = 1 };

static void *allocate(size_t bytes) {
  void *data;
  return posix_memalign(&data, 64, bytes) ? NULL : data;
}

static void deallocate(Block block) { free(block.data); }
#else
// A block also serves smaller batches, since those of a mix may differ in size from step to step.
enum { MOST_SIZE_RATIO = 2 };

static void *allocate(size_t bytes) {
  void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return data;
}

static void deallocate(Block block) { munmap(block.data, block.bytes); }
#endif

static Block remove_spare(int place) {
  Block block = spares[place];
  memmove(spares + place, spares + place + 1, (--spare_count - place) * sizeof block);
  return block;
}

static void drop_oldest(void) { deallocate(remove_spare(0)); }

// Returns the place of the newest spare whose size is within these bounds, or -1.
static int find_spare(size_t least, size_t most) {
  int place = spare_count - 1;
  while (place >= 0 && (spares[place].bytes < least || spares[place].bytes > most)) place--;
  return place;
}

void *pool_take(size_t bytes, size_t *capacity) {
  hold();
  // A new block has room for a slightly larger batch. Pages that are never written cost nothing.
  size_t roomy = bytes + bytes * (MOST_SIZE_RATIO - 1) / 8;
  int place = find_spare(bytes, roomy);
  if (place < 0) place = find_spare(bytes, bytes * MOST_SIZE_RATIO);
  // A new block replaces a smaller one that it can stand for, so that all soon fit every batch.
  int outgrown = place < 0 ? find_spare(bytes / MOST_SIZE_RATIO, bytes) : -1;
  if (outgrown >= 0) deallocate(remove_spare(outgrown));
  Block block = place < 0 ? (Block){allocate(roomy), roomy} : remove_spare(place);
  taken_count += block.data != NULL;
  release();
  *capacity = block.bytes;
  return block.data;
}

void pool_give(void *data, size_t used, void *capacity) {
  hold();
  if (spare_count == MOST_SPARES) drop_oldest();
  spares[spare_count++] = (Block){data, (size_t)capacity};
  // A running stream always holds a batch. With no block in use, the spares are no longer needed.
  if (!--taken_count)
    while (spare_count) drop_oldest();
  release();
}
