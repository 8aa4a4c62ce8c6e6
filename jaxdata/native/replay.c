// Replays a tape of integer arithmetic for many rows. `graph/tape.py` records the tape.
//
// A register holds one 32-bit word for each row of a block. Every instruction is a short loop that
// the compiler vectorizes, and the registers in use stay in the first-level cache.
#include <stdlib.h>

#include "cpu.h"
#include "tensorflow.h"

enum { BLOCK = 256 };

// These are in the order of `Code` in `graph/tape.py`.
enum {
  ADD, SUBTRACT, MULTIPLY, AND, OR, XOR, SHIFT, XOR_SHIFT, LESS, AT_MOST, EQUAL, MAXIMUM, DIVIDE,
  DIVIDE_SIGNED, SELECT, PERMUTE, CONSTANT, ROW, LOAD, STORE
};

// An instruction writes the register `to` and reads up to four others. The shifts, PERMUTE and
// CONSTANT take `number`. LOAD reads entry `a` of the `length` entries of a tensor that start at
// `number`, and STORE writes `a` to entry `number` of each row's `length` entries.
typedef struct {
  uint32_t code, to, a, b, c, d, tensor, number, length;
} Instruction;

typedef uint32_t Register[BLOCK];

INLINE int32_t floor_divide(int32_t a, int32_t b) {
  int64_t divisor = b ? b : 1, quotient = a / divisor;
  return quotient - (quotient * divisor != a && (a < 0) != (divisor < 0));
}

INLINE int32_t clamped(int32_t at, int32_t last) { return at < 0 ? 0 : at > last ? last : at; }

INLINE uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x7FEB352D;
  x = (x ^ x >> 15) * 0x846CA68B;
  return x ^ x >> 16;
}

// This is `permute` of `plan/shuffle.py`, which explains it. It would be nine tenths of a plan's
// instructions, and is several times as fast when a whole round stays in the processor's registers.
INLINE void permute(uint32_t *restrict x, const uint32_t *position, const uint32_t *size,
                    const uint32_t *counter, const uint32_t *salt, uint32_t rounds) {
  const uint32_t golden = 0x9E3779B9;
  Register bit_mask;
  for (int i = 0; i < BLOCK; i++) {
    uint32_t mask = size[i] - 1;
    for (int distance = 1; distance < 32; distance *= 2) mask |= mask >> distance;
    x[i] = position[i], bit_mask[i] = mask;
  }
  for (uint32_t round = 0; round < rounds; round++)
    for (int i = 0; i < BLOCK; i++) {
      uint32_t bits = scramble(counter[i] + round * golden) ^ salt[i], pivot = bits & bit_mask[i];
      pivot -= pivot >= size[i] ? size[i] : 0;
      uint32_t partner = pivot - x[i] + (pivot >= x[i] ? 0 : size[i]);
      uint32_t coin = scramble((x[i] > partner ? x[i] : partner) ^ bits * golden);
      x[i] = coin >> 31 ? partner : x[i];
    }
}

#define EACH(expression)                                                          \
  _Pragma("GCC unroll 8") for (int i = 0; i < BLOCK; i++) to[i] = (expression); \
  break

// A bool tensor has one byte for each entry, and any other has four.
INLINE void carry_out(Instruction step, uint32_t *restrict to, const uint32_t *restrict a,
                      const uint32_t *restrict b, const uint32_t *restrict c,
                      const uint32_t *restrict d, const Tensor *tensor, int64_t first, int rows) {
  uint32_t number = step.number;
  switch (step.code) {
    case ADD: EACH(a[i] + b[i]);
    case SUBTRACT: EACH(a[i] - b[i]);
    case MULTIPLY: EACH(a[i] * b[i]);
    case AND: EACH(a[i] & b[i]);
    case OR: EACH(a[i] | b[i]);
    case XOR: EACH(a[i] ^ b[i]);
    case SHIFT: EACH(a[i] >> (number & 31));
    case XOR_SHIFT: EACH(a[i] ^ a[i] >> (number & 31));
    case LESS: EACH(a[i] < b[i]);
    case AT_MOST: EACH(a[i] <= b[i]);
    case EQUAL: EACH(a[i] == b[i]);
    case MAXIMUM: EACH(a[i] > b[i] ? a[i] : b[i]);
    case DIVIDE: EACH(a[i] / (b[i] ? b[i] : 1));
    case DIVIDE_SIGNED: EACH(floor_divide(a[i], b[i]));
    case SELECT: EACH(c[i] ^ ((b[i] ^ c[i]) & -a[i]));
    case PERMUTE: permute(to, a, b, c, d, number); break;
    case CONSTANT: EACH(number);
    case ROW: EACH((uint32_t)first + i);
    case LOAD:
      if (tensor->bytes == tensor->count) {
        EACH(((const uint8_t *)tensor->data + number)[clamped(a[i], step.length - 1)]);
      }
      if (step.length == 1) {
        EACH(((const uint32_t *)tensor->data)[number]);
      }
      EACH(((const uint32_t *)tensor->data + number)[clamped(a[i], step.length - 1)]);
    case STORE:
      for (int64_t i = 0, at = first * step.length + number; i < rows; i++, at += step.length)
        if (tensor->bytes == tensor->count)
          ((uint8_t *)tensor->data)[at] = a[i];
        else
          ((uint32_t *)tensor->data)[at] = a[i];
  }
}

VECTORIZED(replay,
           (const Instruction *tape, int64_t steps, Register *r, const Tensor *tensors, int64_t rows),
           (tape, steps, r, tensors, rows)) {
  for (int64_t first = 0; first < rows; first += BLOCK)
    for (const Instruction *step = tape; step < tape + steps; step++)
      if (!first || step->code != CONSTANT)  // A constant keeps its register for all blocks.
        carry_out(*step, r[step->to], r[step->a], r[step->b], r[step->c], r[step->d],
                  tensors + step->tensor, first, rows - first < BLOCK ? rows - first : BLOCK);
}

// Whether an instruction stays within the registers and the tensors. Outputs follow the inputs.
static bool is_sound(Instruction step, uint32_t registers, const Tensor *tensors, uint32_t inputs,
                     uint32_t outputs, int64_t rows) {
  if (step.code > STORE || step.tensor >= inputs + outputs || step.to >= registers ||
      step.a >= registers || step.b >= registers || step.c >= registers || step.d >= registers)
    return false;
  if (step.code < LOAD) return true;
  Tensor tensor = tensors[step.tensor];
  if (tensor.bytes != tensor.count && tensor.bytes != 4 * tensor.count) return false;
  if (step.code == LOAD)
    return step.length && step.length <= INT32_MAX &&
           (int64_t)step.number + step.length <= tensor.count;
  return step.tensor >= inputs && step.number < step.length && rows * step.length == tensor.count;
}

// Takes the tape; the numbers of rows and of registers, followed by each result's entries for a
// row; and the tensors that the tape loads from. Outputs each result as `[rows, entries]`.
const char *replay_kernel(Context *context) {
  Tensor tape = input(context, 0), sizes = input(context, 1);
  int inputs = input_count(context) - 2, outputs = output_count(context);
  const int32_t *size = sizes.data;
  if (sizes.count != 2 + outputs || size[0] < 1 || size[1] < 1) return BAD_ARGUMENTS;
  Tensor tensors[inputs + outputs];
  for (int i = 0; i < inputs; i++) tensors[i] = input(context, 2 + i);
  for (int i = 0; i < outputs; i++) {
    tensors[inputs + i] = output(context, i, (int64_t[]){size[0], size[2 + i]}, 2);
    if (!tensors[inputs + i].data) return OUT_OF_MEMORY;
  }
  const Instruction *steps = tape.data;
  int64_t count = tape.bytes / sizeof *steps;
  for (int64_t i = 0; i < count; i++)
    if (!is_sound(steps[i], size[1], tensors, inputs, outputs, size[0])) return BAD_ARGUMENTS;

  Register *registers = aligned_alloc(64, size[1] * sizeof *registers);
  if (!registers) return OUT_OF_MEMORY;
  replay(steps, count, registers, tensors, size[0]);
  free(registers);
  return NULL;
}
