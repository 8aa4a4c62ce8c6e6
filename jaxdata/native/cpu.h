// Chooses between vector code and plain C when the kernels run. All forms of a function do the
// same arithmetic in the same order, so the result is the same on every processor.
#pragma once

#include <stdbool.h>

#define INLINE static inline __attribute__((always_inline))

// Whether to use AVX2 with BMI2, and AVX-512 with VBMI and VNNI. Tests clear the second and then
// the first, to compare the forms.
extern __attribute__((visibility("default"))) bool jaxdata_use_avx2, jaxdata_use_avx512;

#ifdef __x86_64__
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,bmi,bmi2")))
#define AVX512 __attribute__((target("avx512f,avx512bw,avx512vbmi,avx512vnni")))
#else
#define AVX2
#endif

// Starts the definition of a static void function that the compiler vectorizes. It is compiled
// once for AVX2 and once for any processor. `arguments` lists the names of the `parameters`.
#define VECTORIZED(name, parameters, arguments)                      \
  INLINE void name##_body parameters;                                \
  AVX2 static void name##_avx2 parameters { name##_body arguments; } \
  static void name parameters {                                      \
    if (jaxdata_use_avx2)                                            \
      name##_avx2 arguments;                                         \
    else                                                             \
      name##_body arguments;                                         \
  }                                                                  \
  INLINE void name##_body parameters
