// Thin matrix products, and the pass that forms a gradient from its factors and hands it to a rule.
//
// The order of every sum depends only on the shapes, so no result depends on the number of threads,
// on tiles or on alignment. The code uses the vector extensions of GCC and Clang, and the
// compiler's flags decide the vector width.

#ifndef VECTOR_BYTES  // The tests define it, to try the vector widths of other machines.
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#endif

typedef real vector __attribute__((vector_size(VECTOR_BYTES)));
typedef real unaligned __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));

// A block of MR x NR sums stays in registers.
enum {
  LANES = VECTOR_BYTES / sizeof(real),
#if defined(__aarch64__)
  NV = 4,
#else
  NV = 2,
#endif
  MR = 6,
  NR = NV * LANES,
  LINE = 64 / sizeof(real),
  KIB = 1024 / sizeof(real),
  MAX_ROWS = 128,      // The most rows in a batch. BLAS handles larger ones.
  SCRATCH = 800 * KIB,  // For each thread.
};

#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define AT(address) (*(unaligned *)(address))

// Threads ---------------------------------------------------------------------------------------

// We use the threads of torch's OpenMP runtime, through GNU's entry point or LLVM's. A pool of our
// own would compete with them, because they keep spinning between operations.
static void (*gnu_parallel)(void (*)(void *), void *, unsigned, unsigned);
static void (*llvm_parallel)(const void *, int, void (*)(int *, int *, void *), ...);

void set_runtime(void *gnu, void *llvm) { gnu_parallel = gnu, llvm_parallel = llvm; }

void *malloc(__SIZE_TYPE__);
void free(void *);

typedef void Work(const void *job, count first, count stop, real *scratch);

// The tasks from `long_tasks` on are short, so that the threads end together.
typedef struct {
  Work *work;
  const void *job;
  count total, size, long_tasks, short_size, next;
} Tasks;

static void take_tasks(void *shared) {
  Tasks *t = shared;
  char *memory = malloc(SCRATCH * sizeof(real) + 64);
  while (memory) {
    count task = __atomic_fetch_add(&t->next, 1, __ATOMIC_RELAXED),
          before = least(task, t->long_tasks);
    count first = before * t->size + (task - before) * t->short_size;
    if (first >= t->total) break;
    count stop = least(t->total, first + (task < t->long_tasks ? t->size : t->short_size));
    t->work(t->job, first, stop, (real *)(memory + (-(__SIZE_TYPE__)memory & 63)));
  }
  free(memory);
}

static void take_tasks_for_llvm(int *thread, int *bound, void *shared) { take_tasks(shared); }

// Splits `total` into the same number of tasks for each thread. A task's size is a multiple of
// `unit`, up to `most`. Returns 0, having done nothing, if no thread could get its scratch memory.
static int parallel_for(Work *work, const void *job, count total, count unit, count most,
                        count threads) {
  static const struct {
    int flags[4];
    const char *source;
  } place = {{0, 2}, ";;;0;0;;"};
  count rounds = parts(total, threads * most), units = parts(parts(total, unit), threads * rounds);
  count short_units = rounds > 1 && threads > 1 ? parts(units, 3) : units;
  Tasks tasks = {work, job, total, units * unit, (rounds - 1) * threads, short_units * unit, 0};
  if (threads > 1 && tasks.size < total && gnu_parallel)
    gnu_parallel(take_tasks, &tasks, threads, 0);
  else if (threads > 1 && tasks.size < total && llvm_parallel)
    llvm_parallel(&place, 1, take_tasks_for_llvm, &tasks);
  else
    take_tasks(&tasks);
  return tasks.next > 0;
}

// Returns the size that splits `total` into the fewest equal blocks of at most `most`. Both that
// size and `most` are multiples of `unit`.
INLINE count block_size(count total, count unit, count most) {
  return unit * parts(parts(total, unit), parts(total, most));
}

// Blocks ----------------------------------------------------------------------------------------

// Adds one outer product to the sums: of `rows` scalars that lie `stride` apart, and `width`
// vectors.
INLINE void add_outer(vector sums[MR][NV], int rows, int width, const real *a, count stride,
                      const real *b) {
  vector row[NV];
  UNROLLED for (int v = 0; v < width; v++) row[v] = AT(b + v * LANES);
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < width; v++) sums[r][v] += a[r * stride] * row[v];
}

INLINE void load_sums(vector sums[MR][NV], int rows, int width, const real *c, count stride) {
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < width; v++)
      sums[r][v] = c ? (vector)AT(c + r * stride + v * LANES) : (vector){0};
}

INLINE void store_sums(vector sums[MR][NV], int rows, int width, real *c, count stride) {
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < width; v++) AT(c + r * stride + v * LANES) = sums[r][v];
}

// Copies a (depth, width) matrix into strips of NR columns, and fills the last with zeros.
static void pack_strips(real *packed, const real *from, count stride, count depth, count width) {
  for (count k = 0; k < depth; k++, from += stride) {
    count j = 0;
    for (; j + NR <= width; j += NR)
      UNROLLED for (int v = 0; v < NR; v += LANES)
        AT(packed + j * depth + k * NR + v) = AT(from + j + v);
    for (count v = 0; j < width && v < NR; v++)
      packed[j * depth + k * NR + v] = j + v < width ? from[j + v] : 0;
  }
}

// Products --------------------------------------------------------------------------------------

// `x` has up to MAX_ROWS rows, and the weights are (outputs, inputs). All are contiguous.
typedef struct {
  count rows, outputs, inputs;
  const real *x, *weights, *bias;
  real *result;
} Product;

// The vector lanes hold rows of the batch, so the weights are read once and need no repacking.
INLINE void forward_block(int rows, int width, count depth, const real *w, count stride,
                          const real *x, real *y, count y_stride, int is_first, const real *ahead,
                          count ahead_rows) {
  vector sums[MR][NV];
  load_sums(sums, rows, width, is_first ? 0 : y, y_stride);
  count k = 0;
  for (; k + LINE <= depth; k += LINE) {
    for (count r = 0; r < ahead_rows; r++) __builtin_prefetch(ahead + r * stride + k, 0, 2);
    _Pragma("GCC unroll 4") for (count i = k; i < k + LINE; i++)
      add_outer(sums, rows, width, w + i, stride, x + i * NR);
  }
  for (; k < depth; k++) add_outer(sums, rows, width, w + k, stride, x + k * NR);
  store_sums(sums, rows, width, y, y_stride);
}

enum { FORWARD_PACKED = 256 * KIB, FORWARD_SUMS = 256 * KIB };

// `x` and `y` are held transposed. Spare lanes repeat the last row, and are dropped at the end.
static void forward_outputs(const void *job, count first, count stop, real *scratch) {
  const Product *p = job;
  real *x = scratch, *y = x + FORWARD_PACKED;
  count strips = parts(p->rows, NR), lanes = strips * NR, inputs = p->inputs;
  count most_depth = block_size(inputs, LINE, FORWARD_PACKED / lanes / LINE * LINE);
  count ahead_rows = parts(MR, strips);  // Each strip fetches its share of the next MR rows.
  for (count start = 0; start < inputs; start += most_depth) {
    count depth = least(most_depth, inputs - start);
    for (count k = 0; k < depth; k += LINE)
      for (count m = 0; m < lanes; m++) {
        real *to = x + m / NR * NR * depth + m % NR;
        const real *from = p->x + least(m, p->rows - 1) * inputs + start;
        for (count i = k, end = least(k + LINE, depth); i < end; i++) to[i * NR] = from[i];
      }
    for (count o = first, rows; o < stop; o += rows) {
      rows = stop - o >= MR ? MR : 1;
      const real *w = p->weights + o * inputs + start;
      for (count s = 0; s < strips; s++) {
#define BLOCK(rows, width)                                         \
  forward_block(rows, width, depth, w, inputs, x + s * NR * depth, \
                y + (o - first) * lanes + s * NR, lanes, !start,   \
                w + (MR + s * ahead_rows) * inputs, ahead_rows)
        if (rows == 1)
          BLOCK(1, NV);
        else if (p->rows - s * NR <= NR / 2)
          BLOCK(MR, NV / 2);
        else
          BLOCK(MR, NV);
#undef BLOCK
      }
    }
  }
  for (count m = 0; m < p->rows; m++)
    for (count o = first; o < stop; o++)
      p->result[m * p->outputs + o] = y[(o - first) * lanes + m] + (p->bias ? p->bias[o] : 0);
}

// result = x @ weights.T + bias
int forward(const Product *p, count threads) {
  count most = FORWARD_SUMS / (parts(p->rows, NR) * NR) / MR * MR;
  return parallel_for(forward_outputs, p, p->outputs, MR, most, threads);
}

INLINE void backward_block(int rows, count depth, const real *d, const real *w, real *c,
                           count c_stride, int is_first, const real *ahead, count ahead_lines) {
  vector sums[MR][NV];
  load_sums(sums, rows, NV, is_first ? 0 : c, c_stride);
  for (count line = 0; line < ahead_lines; line++) __builtin_prefetch(ahead + line * LINE, 0, 2);
  _Pragma("GCC unroll 4") for (count k = 0; k < depth; k++)
    add_outer(sums, rows, NV, d + k * MR, 1, w + k * NR);
  store_sums(sums, rows, NV, c, c_stride);
}

enum { BACKWARD_DEPTH = 32, BACKWARD_WIDTH = 4 * KIB };

// The vector lanes hold inputs. While one slab of the weights is used, the next is prefetched.
static void backward_inputs(const void *job, count first, count stop, real *scratch) {
  const Product *p = job;
  real *w = scratch, *d = w + BACKWARD_DEPTH * BACKWARD_WIDTH,
       *c = d + 2 * MAX_ROWS * BACKWARD_DEPTH;
  count width = stop - first, strips = parts(width, NR), groups = parts(p->rows, MR);
  count lines = parts(width, LINE) + 1, padded_rows = p->rows + p->rows % 2;
  // Each block of this slab prefetches its share of the next slab's cache lines.
  count ahead_lines =
      parts(lines, strips * groups < BACKWARD_DEPTH ? 1 : strips * groups / BACKWARD_DEPTH);
  for (count start = 0; start < p->outputs; start += BACKWARD_DEPTH) {
    count depth = least(BACKWARD_DEPTH, p->outputs - start), ahead_line = 0;
    const real *slab = p->weights + start * p->inputs + first, *ahead = slab + depth * p->inputs;
    count ahead_rows = least(BACKWARD_DEPTH, p->outputs - start - depth);
    pack_strips(w, slab, p->inputs, depth, width);
    for (count m = 0; m < padded_rows; m++) {
      const real *from = p->x + least(m, p->rows - 1) * p->outputs + start;
      real *to = d + m / MR * MR * depth + m % MR;
      for (count k = 0; k < depth; k++) to[k * MR] = from[k];
    }
    for (count s = 0; s < strips; s++)
      for (count m = 0; m < padded_rows; m += MR) {
        count fetched = ahead_rows ? least(ahead_lines, lines - ahead_line) : 0;
#define BLOCK(rows)                                                                              \
  backward_block(rows, depth, d + m * depth, w + s * NR * depth, c + (s * padded_rows + m) * NR, \
                 NR, !start, ahead + ahead_line * LINE, fetched)
        if (padded_rows - m >= MR)
          BLOCK(MR);
        else if (padded_rows - m == 4)
          BLOCK(4);
        else
          BLOCK(2);
#undef BLOCK
        if ((ahead_line += fetched) == lines) ahead_line = 0, ahead += p->inputs, ahead_rows--;
      }
  }
  for (count m = 0; m < p->rows; m++)
    for (count j = 0; j < width; j++)
      p->result[m * p->inputs + first + j] =
          c[(j / NR * padded_rows + m) * NR + j % NR] + (p->bias ? p->bias[first + j] : 0);
}

// result = x @ weights + bias
int backward(const Product *p, count threads) {
  return parallel_for(backward_inputs, p, p->inputs, NR, BACKWARD_WIDTH, threads);
}

// The update ------------------------------------------------------------------------------------

// Takes `n` elements of the gradient, which belong at `at` in the arrays, and their row's scale.
// It either updates the arrays, or returns the sum of the squares.
typedef real Ending(count n, const real *gradient, count at, real *const *arrays,
                    const double *scalars, real unit_scale);

// The gradient is deltas.T @ inputs, with `depth` rows in each. At a depth of 0, it is `inputs`.
typedef struct {
  count rows, columns, depth, deltas_stride, array_count;
  const real *deltas, *inputs, *unit_scales;
  real *arrays[MAX_ARRAYS];
  const double *scalars;
  double *squares;
  Ending *ending;
} Update;

// Memory is fastest on long runs along a row, so panels are as wide as the cache allows.
enum { CHUNK = MR * NR, PANEL_WIDTH = 18 * KIB / CHUNK * CHUNK, FACTOR_PACKED = 576 * KIB };
enum { CHUNKS_AHEAD = 4 };

// Up to MR rows of the gradient, and a place in them.
typedef struct {
  const real *values;
  count first_row, rows, first_column, width, row, column;
} Panel;

INLINE void finish(const Update *u, count row, count column, count n, const real *gradient) {
  real unit_scale = u->unit_scales ? u->unit_scales[row] : 1;
  real sum = u->ending(n, gradient, row * u->columns + column, u->arrays, u->scalars, unit_scale);
  if (u->squares) u->squares[row] += sum;
}

INLINE void advance(Panel *panel) {
  if ((panel->column += CHUNK) >= panel->width) panel->column = 0, panel->row++;
}

static void finish_chunk(const Update *u, Panel *panel, count stride) {
  finish(u, panel->first_row + panel->row, panel->first_column + panel->column,
         least(CHUNK, panel->width - panel->column),
         panel->values + panel->row * stride + panel->column);
  advance(panel);
}

// While one panel of the gradient is formed, the rule is applied to the previous one, and the data
// that it needs next is prefetched a cache line at a time. So the arithmetic overlaps with the
// memory traffic, and each array is read as one sequential stream.
static void factored_rows(const void *job, count first, count stop, real *scratch) {
  const Update *u = job;
  count depth = u->depth, turn = 0, lines = u->array_count * (CHUNK / LINE);
  count stride =
      block_size(u->columns, CHUNK, least(PANEL_WIDTH, FACTOR_PACKED / depth / CHUNK * CHUNK));
  real *d = scratch, *panels = d + MAX_ROWS * MR, *x = panels + 2 * MR * stride;
  const real *streams[MAX_ARRAYS * CHUNK / LINE];
  for (count n = 0; n < lines; n++)
    streams[n] = u->arrays[n % u->array_count] + n / u->array_count * LINE;
  Panel last = {0};
  for (count start = 0; start < u->columns; start += stride) {
    count width = least(stride, u->columns - start);
    pack_strips(x, u->inputs + start, u->columns, depth, width);
    for (count o = first; o < stop; o += MR, turn = !turn) {
      real *values = panels + turn * MR * stride;
      Panel ahead = last;
      for (int n = 0; n < CHUNKS_AHEAD; n++) advance(&ahead);
      for (count k = 0; k < depth; k++)
        UNROLLED for (int r = 0; r < MR; r++)
          d[k * MR + r] = u->deltas[k * u->deltas_stride + least(o + r, stop - 1)];
      for (count j = 0; j < width; j += NR, advance(&ahead)) {
        vector sums[MR][NV];
        load_sums(sums, MR, NV, 0, 0);
        count at = (ahead.first_row + ahead.row) * u->columns + ahead.first_column + ahead.column;
        const real *strip = x + j * depth;
        count k = 0, fetching = least(lines, depth);
        _Pragma("GCC unroll 2") for (; k < fetching; k++) {
          __builtin_prefetch(streams[k] + at, 0, 2);
          add_outer(sums, MR, NV, d + k * MR, 1, strip + k * NR);
        }
        for (count n = k; n < lines; n++) __builtin_prefetch(streams[n] + at, 0, 2);
        _Pragma("GCC unroll 4") for (; k < depth; k++)
          add_outer(sums, MR, NV, d + k * MR, 1, strip + k * NR);
        store_sums(sums, MR, NV, values + j, stride);
        if (last.row < last.rows) finish_chunk(u, &last, stride);
      }
      while (last.row < last.rows) finish_chunk(u, &last, stride);
      last = (Panel){values, o, least(MR, stop - o), start, width};
    }
  }
  while (last.row < last.rows) finish_chunk(u, &last, stride);
}

static void dense_rows(const void *job, count first, count stop, real *scratch) {
  const Update *u = job;
  for (count row = first; row < stop; row++)
    for (count j = 0; j < u->columns; j += 4096)
      finish(u, row, j, least(4096, u->columns - j), u->inputs + row * u->columns + j);
}

int update(const Update *u, count threads) {
  if (!u->depth) return parallel_for(dense_rows, u, u->rows, 1, u->rows, threads);
  return parallel_for(factored_rows, u, u->rows, MR, 100 * MR, threads);
}

enum {
  FORWARD_SCRATCH = FORWARD_PACKED + FORWARD_SUMS,
  BACKWARD_SCRATCH = (BACKWARD_DEPTH + MAX_ROWS) * BACKWARD_WIDTH + 2 * MAX_ROWS * BACKWARD_DEPTH,
  UPDATE_SCRATCH = MAX_ROWS * MR + 2 * MR * PANEL_WIDTH + FACTOR_PACKED,
};
_Static_assert(FORWARD_SCRATCH <= SCRATCH && BACKWARD_SCRATCH <= SCRATCH, "too little scratch");
_Static_assert(UPDATE_SCRATCH <= SCRATCH, "too little scratch");
