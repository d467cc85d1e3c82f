// The forward and backward passes of an LSTM, in float32. This file is appended to cpu.c.
//
// Rows are independent, so each thread takes a few rows through all steps without waiting for the
// others, while the recurrent matrix stays in its cache. If the matrix is too large for that, the
// caller passes none, adds its products itself, and calls us for one step at a time.

enum { MAX_UNITS = 208 };
_Static_assert((MAX_UNITS + MR) * (4 * MAX_UNITS + NR) <= SCRATCH, "too little scratch");
_Static_assert((4 * MAX_UNITS + MR) * (MAX_UNITS + NR) <= SCRATCH, "too little scratch");

// All arrays are contiguous, with time first. `outputs` and `cells` begin with the initial state.
// In the backward pass, `outputs` holds the gradients of the outputs, without an initial state.
// `by_cell` holds the gradient of the last cell on entry, and that of the initial cell on return.
typedef struct {
  count steps, rows, units;
  const real *weights;
  real *gates, *cells, *outputs, *by_cell;
} Lstm;

INLINE vector either(bits mask, real a, vector b) {
  return (vector)((mask & (bits)((vector){0} + a)) | (~mask & (bits)b));
}

// exp(x) - 1 = 2^k (exp(r) - 1) + 2^k - 1, which keeps its precision near 0. NaN stays NaN.
INLINE vector exp_less_1(vector x) {
  x = either((bits)(x > 80), 80, either((bits)(x < -80), -80, x));
  const real shift = 0x1.8p23f + 127;  // Adding it leaves the exponent of 2^k in the last bits.
  vector shifted = x * 1.44269504f + shift, k = shifted - shift;
  vector r = x - k * 0.693359375f + k * 2.12194440e-4f, power = (vector)((bits)shifted << 23);
  vector tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  return power * (r + r * r * (0.5f + r * (1.f / 6 + r * tail))) + (power - 1);
}

INLINE vector logistic(vector x) { return 1 / (2 + exp_less_1(-x)); }

INLINE vector squashed(vector x) {
  vector e = exp_less_1(x + x);
  return e / (e + 2);
}

INLINE void times_strips(int rows, const real *x, count depth, const real *w, real *y,
                         count width) {
  for (count j = 0; j < width; j += NR)
    block(rows, NV, depth, x, depth, 1, w + j * depth, NR, y + j, width, 1, &(Ahead){0});
}

// y = x @ w, for 1, 2, 4 or MR rows and a packed `w`.
static void times_packed(count rows, const real *x, count depth, const real *w, real *y,
                         count width) {
  if (rows == MR)
    times_strips(MR, x, depth, w, y, width);
  else if (rows == 4)
    times_strips(4, x, depth, w, y, width);
  else if (rows == 2)
    times_strips(2, x, depth, w, y, width);
  else
    times_strips(1, x, depth, w, y, width);
}

INLINE count rows_in_block(count left) { return left >= MR ? MR : left >= 4 ? 4 : least(left, 2); }

static void lstm_forward_rows(const void *job, count first, count stop, real *w) {
  const Lstm *p = job;
  count n = p->units, width = parts(4 * n, NR) * NR;
  real *fed_back = p->weights ? w + n * width : w;
  for (count j = 0; p->weights && j < width; j++)
    for (count k = 0; k < n; k++)
      w[j / NR * NR * n + k * NR + j % NR] = j < 4 * n ? p->weights[j * n + k] : 0;
  for (count rows; first < stop; first += rows) {
    rows = rows_in_block(stop - first);
    for (count t = 0, at = first; t < p->steps; t++, at += p->rows) {
      if (p->weights) times_packed(rows, p->outputs + at * n, n, w, fed_back, width);
      for (count m = 0; m < rows; m++) {
        real *g = p->gates + (at + m) * 4 * n;
        count old = (at + m) * n, now = old + p->rows * n;
        for (count gate = 0; gate < 4 * n; gate += n)
          for (count j = gate, left = n; left > 0; j += LANES, left -= LANES) {
            vector pre = get(g + j, left);
            if (p->weights) pre += get(fed_back + m * width + j, left);
            put(g + j, left, gate == 2 * n ? squashed(pre) : logistic(pre));
          }
        for (count j = 0, left = n; left > 0; j += LANES, left -= LANES) {
          vector cell = get(g + n + j, left) * get(p->cells + old + j, left) +
                        get(g + j, left) * get(g + 2 * n + j, left);
          put(p->cells + now + j, left, cell);
          put(p->outputs + now + j, left, get(g + 3 * n + j, left) * squashed(cell));
        }
      }
    }
  }
}

// Turns the input's products in `gates` into the gates' values, and fills `cells` and `outputs`.
int lstm_forward(const Lstm *p, count threads) {
  return parallel_for(lstm_forward_rows, p, p->rows, 2, p->rows + 1, threads);
}

static void lstm_backward_rows(const void *job, count first, count stop, real *w) {
  const Lstm *p = job;
  count n = p->units, width = parts(n, NR) * NR;
  real *by_output = p->weights ? w + 4 * n * width : w;
  if (p->weights) pack_strips(w, p->weights, n, 4 * n, n);
  for (count rows; first < stop; first += rows) {
    rows = rows_in_block(stop - first);
    for (count t = p->steps - 1; t >= 0; t--) {
      count at = t * p->rows + first;
      for (count m = 0; m < rows; m++)
        for (count j = 0, left = n; left > 0; j += LANES, left -= LANES) {
          real *g = p->gates + (at + m) * 4 * n + j, *by_cell = p->by_cell + (first + m) * n + j;
          count old = (at + m) * n + j;
          vector admit = get(g, left), keep = get(g + n, left), fresh = get(g + 2 * n, left);
          vector emit = get(g + 3 * n, left), s = squashed(get(p->cells + old + p->rows * n, left));
          vector output = get(p->outputs + old, left);
          if (t < p->steps - 1) output += AT(by_output + m * width + j);
          vector cell = get(by_cell, left) + output * emit * (1 - s * s);
          put(g, left, cell * fresh * admit * (1 - admit));
          put(g + n, left, cell * get(p->cells + old, left) * keep * (1 - keep));
          put(g + 2 * n, left, cell * admit * (1 - fresh * fresh));
          put(g + 3 * n, left, output * s * emit * (1 - emit));
          put(by_cell, left, cell * keep);
        }
      if (t) times_packed(rows, p->gates + at * 4 * n, 4 * n, w, by_output, width);
    }
  }
}

// Turns the gates' values into their deltas.
int lstm_backward(const Lstm *p, count threads) {
  return parallel_for(lstm_backward_rows, p, p->rows, 2, p->rows + 1, threads);
}
