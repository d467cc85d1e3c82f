// The update for CUDA: forms each element of a gradient from its factors, and applies a formula.
//
// UPDATE and FLUSH assign to the ARRAY_COUNT arrays, and ADJUST to `adjusted`. The last scalar says
// whether to flush.
//
// A warp takes ROWS rows and `span` columns, with neighbouring threads on neighbouring columns.
// Threads share no memory, and the file uses no atomics or headers. So results are reproducible, it
// works on every card, and the tests can run it on the CPU.

enum { WARP = 32, ROWS = 4, COLUMNS = 4, ELEMENTS = ROWS * COLUMNS };

// Maxwell and Pascal cache only the loads that are marked as read-only.
#ifdef __CUDA_ARCH__
#define READ(address) __ldg(address)
#else
#define READ(address) (*(address))
#endif

// The gradient is deltas.T @ inputs, with `depth` rows in each. At a depth of 0, it is `inputs`.
struct Update {
  count rows, columns, depth, deltas_stride, span;
  const real *deltas, *inputs, *unit_scales;
  real *arrays[MAX_ARRAYS];
  real *squares;  // For each row, a partial sum from each thread that went along it.
  real scalars[SCALAR_COUNT];
};

// Forms the gradient at these rows and columns.
INLINE void form(const Update &u, const int *rows, const int *columns, real *gradients) {
  const real *deltas = u.deltas, *inputs = u.inputs;
#pragma unroll
  for (int i = 0; i < ELEMENTS; i++)
    gradients[i] = u.depth ? 0 : READ(inputs + rows[i / COLUMNS] * u.columns + columns[i % COLUMNS]);
#pragma unroll 4
  for (int k = 0; k < (int)u.depth; k++, deltas += u.deltas_stride, inputs += u.columns) {
    real left[ROWS], right[COLUMNS];
#pragma unroll
    for (int r = 0; r < ROWS; r++) left[r] = READ(deltas + rows[r]);
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) right[c] = READ(inputs + columns[c]);
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++)
      gradients[i] = fma(left[i / COLUMNS], right[i % COLUMNS], gradients[i]);
  }
}

template <bool is_update> INLINE void pass(const Update &u) {
  const count thread = (count)blockIdx.x * blockDim.x + threadIdx.x;
  const count spans = parts(u.columns, u.span), span = thread / WARP % spans, lane = thread % WARP;
  const count row = thread / WARP / spans * ROWS, stop = least(u.columns, (span + 1) * u.span);
  if (row >= u.rows) return;
  const real *scalars = u.scalars;
  const bool has_weights = u.arrays[0] != u.inputs;  // Without penalties, a norm needs no weights.
  real sums[ROWS] = {0}, gradients[ELEMENTS], held[MAX_ARRAYS][ELEMENTS], adjusted;
  real *array0 = held[0], *array1 = held[1], *array2 = held[2], *array3 = held[3];
  real *array4 = held[4], *array5 = held[5];
  int rows[ROWS], columns[COLUMNS];  // Past an edge, we reread the last and ignore it.
#pragma unroll
  for (int r = 0; r < ROWS; r++) rows[r] = least(row + r, u.rows - 1);
  for (count column = span * u.span + lane; column < stop; column += COLUMNS * WARP) {
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) columns[c] = least(column + c * WARP, u.columns - 1);
    // All loads go first, so that they wait for memory together, and while the gradient is formed.
#pragma unroll
    for (int i = 0; i < (is_update ? ARRAY_COUNT : 1) * ELEMENTS; i++) {
      const int n = i / ELEMENTS, at = i % ELEMENTS;
      const real *address = u.arrays[n] + rows[at / COLUMNS] * u.columns + columns[at % COLUMNS];
      held[n][at] = is_update ? *address : has_weights ? READ(address) : 0;
    }
    form(u, rows, columns, gradients);
#pragma unroll
    for (int at = 0; at < ELEMENTS; at++) {
      const int r = at / COLUMNS, c = at % COLUMNS;
      if (row + r >= u.rows || column + c * WARP >= stop) continue;
      const real gradient = gradients[at];
      const real unit_scale = u.unit_scales ? READ(u.unit_scales + rows[r]) : 1;
      if (is_update) {
        {
          UPDATE
        }
        if (scalars[SCALAR_COUNT - 1]) {
          FLUSH
        }
#pragma unroll
        for (int n = 0; n < ARRAY_COUNT; n++)
          u.arrays[n][rows[r] * u.columns + columns[c]] = held[n][at];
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

extern "C" __global__ void apply_rule(const Update u) { pass<true>(u); }

extern "C" __global__ void sum_squares(const Update u) { pass<false>(u); }
