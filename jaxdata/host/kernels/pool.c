// Reuses the memory of finished batches. `malloc` would hand it back to the system, and faulting
// its pages in again costs as much as resizing the images.
#include "pool.h"

#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

enum { MOST_SPARES = 4 };

typedef struct {
  void *data;
  size_t bytes;
} Block;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Block spares[MOST_SPARES];  // the oldest first
static int spare_count, taken_count;

static void hold(void) { pthread_mutex_lock(&lock); }
static void release(void) { pthread_mutex_unlock(&lock); }

// A forked child can drop the batches that it inherits, so it must not inherit a held lock.
__attribute__((constructor)) static void guard_forks(void) {
  pthread_atfork(hold, release, release);
}

static Block remove_spare(int place) {
  Block block = spares[place];
  memmove(spares + place, spares + place + 1, (--spare_count - place) * sizeof block);
  return block;
}

static void drop_oldest(void) {
  Block block = remove_spare(0);
  munmap(block.data, block.bytes);
}

static void *fresh(size_t bytes) {
  void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return data;
}

void *pool_take(size_t bytes) {
  hold();
  int place = spare_count - 1;
  while (place >= 0 && spares[place].bytes != bytes) place--;
  void *data = place < 0 ? fresh(bytes) : remove_spare(place).data;
  taken_count += data != NULL;
  release();
  return data;
}

void pool_give(void *data, size_t bytes, void *unused) {
  hold();
  if (spare_count == MOST_SPARES) drop_oldest();
  spares[spare_count++] = (Block){data, bytes};
  // A running stream always holds a batch, so none is running now.
  if (!--taken_count)
    while (spare_count) drop_oldest();
  release();
}
