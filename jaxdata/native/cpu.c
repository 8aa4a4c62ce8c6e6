// Finds out, when the library loads, which instructions the processor has.
#include "cpu.h"

bool jaxdata_use_avx2, jaxdata_use_avx512;

#ifdef __x86_64__
#include <cpuid.h>

// Whether the operating system saves the mask registers and the 512-bit ones.
static bool has_wide_registers(void) {
  unsigned low, high, wanted = 0xe6;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return (low & wanted) == wanted;
}

// TensorFlow itself requires AVX, so the operating system is known to support 256-bit registers,
// and AVX2 needs only a check of the processor's feature bits.
__attribute__((constructor)) static void detect(void) {
  unsigned a, b, c, d, wanted = bit_AVX2 | bit_BMI | bit_BMI2;
  jaxdata_use_avx2 = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & wanted) == wanted;
  jaxdata_use_avx512 = jaxdata_use_avx2 && b & bit_AVX512F && b & bit_AVX512BW &&
                       c & bit_AVX512VBMI && c & bit_AVX512VNNI && has_wide_registers();
}
#endif
