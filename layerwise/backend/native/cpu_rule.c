// The two callbacks of cpu.c's update. Their macros are generated from the rule's formula.
//
// UPDATE and FLUSH assign to the arrays, and ADJUST to `adjusted`. The last scalar says whether to
// flush. The compiler vectorizes the loops. Our flags keep it from fusing operations, so an element
// is rounded the same way wherever it falls in a loop.

#define LOAD_SCALARS \
  real scalars[SCALAR_COUNT]; \
  _Pragma("GCC unroll 32") for (int s = 0; s < SCALAR_COUNT; s++) scalars[s] = given[s];

INLINE void update_arrays(count n, const real *restrict gradients, real *restrict array0,
                          real *restrict array1, real *restrict array2, real *restrict array3,
                          real *restrict array4, real *restrict array5, const double *given,
                          real unit_scale) {
  LOAD_SCALARS
  for (count at = 0; at < n; at++) {
    const real gradient = gradients[at];
    UPDATE
  }
  if (scalars[SCALAR_COUNT - 1])
    for (count at = 0; at < n; at++) { FLUSH }
}

real apply_rule(count n, const real *gradients, count start, real *const *arrays,
                const double *given, real unit_scale) {
  update_arrays(n, gradients, arrays[0] + start, arrays[1] + start, arrays[2] + start,
                arrays[3] + start, arrays[4] + start, arrays[5] + start, given, unit_scale);
  return 0;
}

real sum_squares(count n, const real *gradients, count start, real *const *arrays,
                 const double *given, real unit_scale) {
  enum { WIDTH = 16 };
  LOAD_SCALARS
  const real *array0 = arrays[0] + start;
  real sums[WIDTH] = {0}, adjusted;
#define ADD_SQUARES(lanes)                                  \
  for (count lane = 0; lane < lanes; lane++) {              \
    const count at = first + lane;                          \
    const real gradient = gradients[at];                    \
    ADJUST sums[lane] += adjusted * adjusted;               \
  }
  count first = 0;
  for (; first + WIDTH <= n; first += WIDTH) ADD_SQUARES(WIDTH)
  ADD_SQUARES(n - first)
  for (int half = WIDTH / 2; half; half /= 2)
    for (int lane = 0; lane < half; lane++) sums[lane] += sums[lane + half];
  return sums[0];
}
