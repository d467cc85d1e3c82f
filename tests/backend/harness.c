// Follows cpu.c, and checks its three uses against plain loops. Exits 0 if all agree.
// Every array is a block of its own, so that a sanitizer sees any step past an edge.

int printf(const char *, ...);

static real *filled(count size, int seed) {  // With small whole numbers, whose sums are exact.
  real *values = malloc(size * sizeof(real));
  for (count i = 0; i < size; i++) values[i] = (i * (2 * seed + 1) + i / 7) % 9 - 4;
  return values;
}

static real add_gradient(count n, const real *g, count at, real *const *arrays,
                         const double *unused, real scale) {
  for (count i = 0; i < n; i++) arrays[0][at + i] += scale * g[i];
  return n;
}

static int wrong_values(count rows, count outputs, count inputs) {
  real *x = filled(rows * inputs, 1), *d = filled(rows * outputs, 2),
       *w = filled(outputs * inputs, 3);
  real *bias = filled(outputs, 5), *y = filled(rows * outputs, 0), *back = filled(rows * inputs, 0);
  real *updated = filled(outputs * inputs, 3), *summed = filled(outputs * inputs, 3);
  double *seen = __builtin_memset(malloc(outputs * sizeof(double)), 0, outputs * sizeof(double));
  forward(&(Forward){{x, rows, inputs, inputs, 1}, outputs, w, bias, y}, 3);
  product(&(Product){{d, rows, outputs, outputs, 1}, inputs, 1, w, 0, {back}, 0, 0, assign}, 3);
  Operand deltas = {d, outputs, rows, 1, outputs};
  product(&(Product){deltas, inputs, 1, x, bias, {updated}, 0, seen, add_gradient}, 3);
  product(&(Product){deltas, inputs, 1, x, 0, {summed}, 0, 0, add}, 3);
  int wrong = 0;
  for (count o = 0; o < outputs; o++)
    for (count i = 0; i < inputs; i++)
      for (count m = 0; m < rows; m++) {
        y[m * outputs + o] -= x[m * inputs + i] * w[o * inputs + i];
        back[m * inputs + i] -= d[m * outputs + o] * w[o * inputs + i];
        updated[o * inputs + i] -= bias[o] * d[m * outputs + o] * x[m * inputs + i];
        summed[o * inputs + i] -= d[m * outputs + o] * x[m * inputs + i];
      }
  for (count i = 0; i < rows * outputs; i++) wrong += y[i] != bias[i % outputs];
  for (count i = 0; i < rows * inputs; i++) wrong += back[i] != 0;
  for (count i = 0; i < outputs * inputs; i++) wrong += updated[i] != w[i] || summed[i] != w[i];
  for (count o = 0; o < outputs; o++) wrong += seen[o] != inputs;
  if (wrong) printf("%d wrong at %lld x %lld x %lld\n", wrong, rows, outputs, inputs);
  free(x), free(d), free(w), free(bias), free(y), free(back), free(updated), free(summed);
  free(seen);
  return wrong;
}

int main(void) {
  count rows[] = {1, 2, 5, 8, 16, 17, 33, 64, 129};
  count shapes[][2] = {{1, 1}, {5, 17}, {6, 96}, {37, 193}, {7, 9301}, {3701, 5}};
  int wrong = wrong_values(3, 3, 70001) + wrong_values(3, 70001, 3);
  wrong += wrong_values(258, 9, 1201) + wrong_values(601, 271, 7) + wrong_values(65, 531, 801);
  for (int r = 0; r < 9; r++)
    for (int s = 0; s < 6; s++) wrong += wrong_values(rows[r], shapes[s][0], shapes[s][1]);
  return wrong != 0;
}
