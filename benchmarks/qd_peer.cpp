// The work of `benchmarks.arithmetic` in QD, with an FMA and its accurate addition.
#include <cmath>

#include <qd/qd_config.h>
// The installed configuration may have chosen otherwise.
#undef QD_FMA
#undef QD_FMS
#define QD_FMA(a, b, c) std::fma(a, b, c)
#define QD_FMS(a, b, c) std::fma(a, b, -(c))
#define QD_IEEE_ADD 1
#include <qd/dd_real.h>
#include <qd/qd_real.h>

#define ELEMENTWISE(name, Number, expression)                                     \
  extern "C" void name(const Number *x, const Number *y, Number *out, long n) {   \
    _Pragma("omp parallel for") for (long i = 0; i < n; i++) out[i] = expression; \
  }

static inline dd_real horner_steps(const dd_real &x) {
  dd_real p = x;
  for (int i = 0; i < 12; i++) p = p * x + (0.3 + i / 10.0);
  return p;
}

ELEMENTWISE(add_2, dd_real, x[i] + y[i])
ELEMENTWISE(multiply_2, dd_real, x[i] * y[i])
ELEMENTWISE(divide_2, dd_real, x[i] / y[i])
ELEMENTWISE(horner_2, dd_real, horner_steps(x[i]))
ELEMENTWISE(add_4, qd_real, x[i] + y[i])
ELEMENTWISE(multiply_4, qd_real, x[i] * y[i])
