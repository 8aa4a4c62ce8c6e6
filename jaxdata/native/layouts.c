// Tells Python which struct layouts this library was built with.
#include "layouts.h"

#include "tensorflow.h"

#define QUOTED(...) #__VA_ARGS__
#define EXPANDED(...) QUOTED(__VA_ARGS__)
#define LINE(Name, type, count, ...) #Name ": " QUOTED(__VA_ARGS__) "\n"

// () -> one line for each struct, with its fields, one with the kinds of Record, and one with the
// codes of instructions.
const char *layouts_kernel(Context *context) {
  static const char text[] = MIRRORED(LINE) "kinds: " EXPANDED(
      RAW, JPEG, TILED_JPEG, PNG, WEBP) "\ncodes: " EXPANDED(INSTRUCTION_CODES);
  return output_string(context, 0, text, sizeof text - 1) ? NULL : OUT_OF_MEMORY;
}
