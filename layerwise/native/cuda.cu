// The update for CUDA: forms each element of a gradient from its factors, and applies a formula.
//
// UPDATE and FLUSH assign to the arrays, and ADJUST to `adjusted`. The last scalar says whether to
// flush.
//
// A warp takes ROWS rows and `span` columns,
// with neighbouring threads on neighbouring columns. Threads share nothing, and use no atomics or
// headers: so results repeat, every card serves, and the tests can run this file on the CPU.

enum { WARP = 32, ROWS = 4, COLUMNS = 4 };

// The gradient is deltas.T @ inputs, with `depth` rows in each. At a depth of 0, it is `inputs`.
struct Update {
  count rows, columns, depth, deltas_stride, span;
  const real *deltas, *inputs, *unit_scales;
  real *arrays[MAX_ARRAYS];
  real *squares;  // For each row, a partial sum from each thread that went along it.
  real scalars[SCALAR_COUNT];
};

INLINE void form(const Update &u, count row, count column, real gradients[ROWS][COLUMNS]) {
  count rows[ROWS], columns[COLUMNS];  // Past an edge, the last is read again and not used.
#pragma unroll
  for (int r = 0; r < ROWS; r++) rows[r] = least(row + r, u.rows - 1);
#pragma unroll
  for (int c = 0; c < COLUMNS; c++) columns[c] = least(column + c * WARP, u.columns - 1);
#pragma unroll
  for (int i = 0; i < ROWS * COLUMNS; i++) {
    const int r = i / COLUMNS, c = i % COLUMNS;
    gradients[r][c] = u.depth ? 0 : u.inputs[rows[r] * u.columns + columns[c]];
  }
  const real *__restrict__ deltas = u.deltas, *__restrict__ inputs = u.inputs;
  for (count k = 0; k < u.depth; k++, deltas += u.deltas_stride, inputs += u.columns) {
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; i++) {
      const int r = i / COLUMNS, c = i % COLUMNS;
      gradients[r][c] = fma(deltas[rows[r]], inputs[columns[c]], gradients[r][c]);
    }
  }
}

// As parameters, the arrays are known not to overlap, so that loads can go ahead of stores.
template <bool is_update>
INLINE void pass(const Update &u, real *__restrict__ array0, real *__restrict__ array1,
                 real *__restrict__ array2, real *__restrict__ array3, real *__restrict__ array4) {
  const count thread = (count)blockIdx.x * blockDim.x + threadIdx.x;
  const count spans = parts(u.columns, u.span), span = thread / WARP % spans, lane = thread % WARP;
  const count row = thread / WARP / spans * ROWS, stop = least(u.columns, (span + 1) * u.span);
  if (row >= u.rows) return;
  const real *scalars = u.scalars;
  real sums[ROWS] = {0}, gradients[ROWS][COLUMNS], adjusted;
  for (count column = span * u.span + lane; column < stop; column += COLUMNS * WARP) {
    form(u, row, column, gradients);
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; i++) {
      const int r = i / COLUMNS, c = i % COLUMNS;
      if (row + r >= u.rows || column + c * WARP >= stop) continue;
      const count at = (row + r) * u.columns + column + c * WARP;
      const real gradient = gradients[r][c];
      const real unit_scale = u.unit_scales ? u.unit_scales[row + r] : 1;
      if (is_update) {
        {
          UPDATE
        }
        if (scalars[SCALAR_COUNT - 1]) {
          FLUSH
        }
      } else {
        ADJUST
        sums[r] += adjusted * adjusted;
      }
    }
  }
#pragma unroll
  for (int r = 0; r < ROWS; r++)
    if (!is_update && row + r < u.rows)
      u.squares[((row + r) * spans + span) * WARP + lane] = sums[r];
}

extern "C" __global__ void apply_rule(const Update u) {
  pass<true>(u, u.arrays[0], u.arrays[1], u.arrays[2], u.arrays[3], u.arrays[4]);
}

extern "C" __global__ void sum_squares(const Update u) { pass<false>(u, u.arrays[0], 0, 0, 0, 0); }
