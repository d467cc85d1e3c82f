// Matrix products that read a large matrix once, where it lies, and hand their result to a rule.
//
// The order of every sum depends only on the shapes, so no result depends on the number of threads,
// on tiles or on alignment. The code uses the vector extensions of GCC and Clang, and the
// compiler's flags decide the vector width. With PAIRS, operands are rounded to bfloat16 as they
// are packed, two to a word, for AVX-512's instruction that adds two products at once.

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

typedef unsigned bits __attribute__((vector_size(VECTOR_BYTES)));

// A block of MR x NR sums stays in registers.
enum {
  LANES = VECTOR_BYTES / sizeof(real),
#if defined(__aarch64__) || VECTOR_BYTES == 64  // They have 32 registers.
  NV = 4,
#else
  NV = 2,
#endif
  MR = 6,
  NR = NV * LANES,
  PER_WORD = 1 + PAIRS,
  LINE = 64 / sizeof(real),
  KIB = 1024 / sizeof(real),
  SCRATCH = 900 * KIB,  // For each thread.
};

#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define AT(address) (*(unaligned *)(address))
#define ALIGNED(memory) (real *)(memory + (-(__SIZE_TYPE__)memory & 63))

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
    t->work(t->job, first, stop, ALIGNED(memory));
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

// Words -----------------------------------------------------------------------------------------

// These load or store a whole vector, or only `n` values at the end of a row.
INLINE vector get(const real *from, count n) {
  if (n >= LANES) return AT(from);
  vector some = {0};
  for (count i = 0; i < n; i++) some[i] = from[i];
  return some;
}

INLINE void put(real *to, count n, vector values) {
  if (n >= LANES)
    AT(to) = values;
  else
    for (count i = 0; i < n; i++) to[i] = values[i];
}

#if PAIRS
#define ROUNDED(x) ((x) + 0x7FFF + ((x) >> 16 & 1))
#define PAIR(low, high) (ROUNDED(low) >> 16 | (ROUNDED(high) & 0xFFFF0000))
typedef union {
  real value;
  unsigned bits;
} Word;

INLINE real word(real low, real high) {
  return (Word){.bits = PAIR((Word){low}.bits, (Word){high}.bits)}.value;
}
INLINE vector words(vector low, vector high) { return (vector)PAIR((bits)low, (bits)high); }
INLINE vector adjacent_words(const real *from, count n) {
  vector found, low = get(from, n), high = get(from + LANES, n - LANES);
  __asm__("vcvtne2ps2bf16 %2, %1, %0" : "=v"(found) : "v"(high), "v"(low));
  return found;
}
INLINE vector add_product(vector sum, real a, vector b) {
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"((bits){0} + (Word){a}.bits), "v"(b));
  return sum;
}
#else
#define word(low, high) (low)
#define words(low, high) (low)
#define adjacent_words get
#define add_product(sum, a, b) ((sum) + (a) * (b))
#endif

// Copies a (depth, width) matrix into strips of NR columns, and fills the last with zeros.
static void pack_strips(real *packed, const real *from, count stride, count depth, count width) {
  count length = parts(depth, PER_WORD);
  for (count k = 0; k < depth; k += PER_WORD, from += PER_WORD * stride, packed += NR)
    for (count j = 0; j < width; j += NR)
      UNROLLED for (int v = 0; v < NR; v += LANES)
        AT(packed + j * length + v) =
            words(get(from + j + v, width - j - v),
                  get(from + stride + j + v, k + 1 < depth ? width - j - v : 0));
}

// The smaller operand, which all threads read. It is packed once, into strips of `strip` rows.
typedef struct {
  const real *values;
  count rows, depth, row_stride, depth_stride, strip;
  real *packed;
} Operand;

// Spare rows of the last strip repeat the last row, and their results are dropped.
static void pack_words(const void *job, count first, count stop, real *unused) {
  const Operand x = *(const Operand *)job;
  count length = parts(x.depth, PER_WORD), step = x.depth_stride;
  for (count start = first; start < stop; start += 8)
    for (count top = 0, end = least(start + 8, stop); top < x.rows; top += x.strip)
      for (count r = 0; r < x.strip; r++) {
        const real *from = x.values + least(top + r, x.rows - 1) * x.row_stride;
        for (count w = start, k = w * PER_WORD; w < end; w++, k += PER_WORD)
          x.packed[top * length + w * x.strip + r] =
              word(from[k * step], k + 1 < x.depth ? from[(k + 1) * step] : 0);
      }
}

// Packs `x`, and then runs `work` on a job that contains it. Returns 0 if memory runs out.
static int with_packed(Operand *x, Work *work, const void *job, count total, count unit, count most,
                       count threads) {
  count length = parts(x->depth, PER_WORD);
  char *memory = malloc(parts(x->rows, x->strip) * x->strip * length * sizeof(real) + 64);
  x->packed = ALIGNED(memory);
  int is_done = memory && parallel_for(pack_words, x, length, 8, 1024, threads) &&
                parallel_for(work, job, total, unit, most, threads);
  free(memory);
  return is_done;
}

// Blocks ----------------------------------------------------------------------------------------

// Memory that will soon be needed: so many cache lines from the start of each stream.
typedef struct {
  count streams, lines;
  const real *at[MAX_ARRAYS];
} Ahead;

INLINE void fetch(const Ahead *ahead, count line) {
  UNROLLED for (int s = 0; s < MAX_ARRAYS; s++)
    if (s < ahead->streams) __builtin_prefetch(ahead->at[s] + line * LINE, 0, 2);
}

// Adds the outer product of `rows` scalars of `a` and `width` vectors of `b`.
INLINE void add_outer(vector sums[MR][NV], int rows, int width, const real *a, count across,
                      const real *b) {
  vector row[NV];
  UNROLLED for (int v = 0; v < width; v++) row[v] = AT(b + v * LANES);
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < width; v++)
      sums[r][v] = add_product(sums[r][v], a[r * across], row[v]);
}

// Adds `depth` outer products to a block of `c`. The prefetches are spread among them, so that the
// memory works while the core does.
INLINE void block(int rows, int width, count depth, const real *a, count across, count along,
                  const real *b, count pitch, real *c, count stride, int is_first,
                  const Ahead *ahead) {
  enum { GROUP = 4 };
  vector sums[MR][NV];
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < width; v++)
      sums[r][v] = is_first ? (vector){0} : (vector)AT(c + r * stride + v * LANES);
  count k = 0, line = 0;
  for (count credit = 0; k + GROUP <= depth; k += GROUP, a += GROUP * along, b += GROUP * pitch) {
    for (credit += GROUP * ahead->lines; credit > 0; credit -= depth) fetch(ahead, line++);
    UNROLLED for (int i = 0; i < GROUP; i++)
      add_outer(sums, rows, width, a + i * along, across, b + i * pitch);
  }
  for (; k < depth; k++, a += along, b += pitch) add_outer(sums, rows, width, a, across, b);
  while (line < ahead->lines) fetch(ahead, line++);
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < width; v++) AT(c + r * stride + v * LANES) = sums[r][v];
}

// The forward product ---------------------------------------------------------------------------

// result = x @ weights.T + bias. The weights are (outputs, inputs), and like the result contiguous.
typedef struct {
  Operand x;
  count outputs;
  const real *weights, *bias;
  real *result;
} Forward;

enum { FORWARD_ROWS = 256, FORWARD_DEPTH = 4 * KIB, PITCH = FORWARD_DEPTH + LINE };
enum { FORWARD_CACHED = 256 * KIB };  // Both for a part of `x`, and for the sums.

// The vector lanes hold rows of the batch, so the weights need no transposing, but the sums do.
static void forward_outputs(const void *job, count first, count stop, real *copy) {
  const Forward *p = job;
  count rows = p->x.rows, strip = p->x.strip, inputs = p->x.depth, length = parts(inputs, PER_WORD);
  count strips = parts(rows, strip), lanes = strips * strip;
  count most = block_size(length, LINE, least(FORWARD_DEPTH, FORWARD_CACHED / lanes / LINE * LINE));
  real *y = copy + MR * PITCH;
  for (count start = 0; start < length; start += most) {
    count depth = least(most, length - start), k = start * PER_WORD;
    Ahead ahead = {MR, parts(parts(depth * PER_WORD, LINE) + 1, strips)};
    for (count o = first; o < stop; o += MR) {
      count next = o + MR < stop ? (o + MR) * inputs + k : first * inputs + k + depth * PER_WORD;
      int is_copied = PAIRS || o + MR > stop;
      const real *w = is_copied ? copy : p->weights + o * inputs + k;
      for (count r = 0; is_copied && r < MR; r++) {
        const real *from = p->weights + least(o + r, stop - 1) * inputs + k;
        for (count i = 0; i < depth; i += LANES)
          AT(copy + r * PITCH + i) = adjacent_words(from + i * PER_WORD, inputs - k - i * PER_WORD);
      }
      count across = is_copied ? PITCH : inputs;
      for (count s = 0, m = 0; s < strips; s++, m += strip) {
        for (count r = 0; r < MR; r++)
          ahead.at[r] = p->weights + next + r * inputs + s * ahead.lines * LINE;
        const real *x = p->x.packed + m * length + start * strip;
        real *sums = y + (o - first) * lanes + m;
        if (rows - m <= NR / 2)
          block(MR, NV / 2, depth, w, across, 1, x, strip, sums, lanes, !start, &ahead);
        else
          block(MR, NV, depth, w, across, 1, x, NR, sums, lanes, !start, &ahead);
      }
    }
  }
  for (count left = first; left < stop; left += LINE)
    for (count m = 0; m < rows; m++)
      for (count o = left, end = least(left + LINE, stop); o < end; o++)
        p->result[m * p->outputs + o] = y[(o - first) * lanes + m] + (p->bias ? p->bias[o] : 0);
}

int forward(const Forward *whole, count threads) {
  count size = block_size(whole->x.rows, NR, FORWARD_ROWS), top = 0;
  for (; top < whole->x.rows; top += size) {
    Forward p = *whole;
    p.x.values += top * p.x.row_stride, p.result += top * p.outputs;
    p.x.rows = least(size, p.x.rows - top), p.x.strip = p.x.rows <= NR / 2 ? NR / 2 : NR;
    count most = FORWARD_CACHED / (parts(p.x.rows, p.x.strip) * p.x.strip) / MR * MR;
    if (!with_packed(&p.x, forward_outputs, &p, p.outputs, MR, most, threads)) break;
  }
  return top >= whole->x.rows;
}

// Products that end in a callback ---------------------------------------------------------------

// Takes `n` elements of a product, which belong at `at` in the arrays, and their row's scale.
// It either changes the arrays, or returns the sum of the squares.
typedef real Ending(count n, const real *values, count at, real *const *arrays,
                    const double *scalars, real unit_scale);

real assign(count n, const real *values, count at, real *const *arrays, const double *s, real u) {
  for (count i = 0; i < n; i += LANES) put(arrays[0] + at + i, n - i, get(values + i, n - i));
  return 0;
}

real add(count n, const real *values, count at, real *const *arrays, const double *s, real u) {
  for (real *to = arrays[0] + at; n > 0; n -= LANES, to += LANES, values += LANES)
    put(to, n, get(to, n) + get(values, n));
  return 0;
}

// The product is left @ right, where `right` is contiguous. At a depth of 0, it is `right` itself.
// A gradient is deltas.T @ inputs, and the backward pass takes deltas @ weights.
typedef struct {
  Operand left;
  count columns, array_count;
  const real *right, *unit_scales;
  real *arrays[MAX_ARRAYS];
  const double *scalars;
  double *squares;
  Ending *ending;
} Product;

// Memory is fastest on long runs along a row, so panels are as wide as the cache allows.
enum { CHUNK = MR * NR, PANEL_WIDTH = 18 * KIB, PACKED = 390 * KIB, CHUNKS_AHEAD = 1 };
// A deeper product is summed by slabs of `right`, in a tile of so many rows.
enum { MOST_DEPTH = 256, TILE_ROWS = 43 * MR, TILE = 400 * KIB };

// Up to MR rows of the product, and a place in them.
typedef struct {
  const real *values;
  count first_row, rows, first_column, width, row, column;
} Panel;

INLINE void finish(const Product *p, count row, count column, count n, const real *values) {
  real unit_scale = p->unit_scales ? p->unit_scales[row] : 1;
  real sum = p->ending(n, values, row * p->columns + column, p->arrays, p->scalars, unit_scale);
  if (p->squares) p->squares[row] += sum;
}

INLINE void advance(Panel *panel) {
  if ((panel->column += CHUNK) >= panel->width) panel->column = 0, panel->row++;
}

static void finish_chunk(const Product *p, Panel *panel, count stride) {
  finish(p, panel->first_row + panel->row, panel->first_column + panel->column,
         least(CHUNK, panel->width - panel->column),
         panel->values + panel->row * stride + panel->column);
  advance(panel);
}

// While one panel of the product is formed, the previous one goes to the ending, and the memory
// that this needs next is prefetched. Until the last slab, the next slab is prefetched instead.
static void tile(const Product *p, count top, count bottom, count left, count width, count slab,
                 real *sums) {
  count length = parts(p->left.depth, PER_WORD), strips = parts(width, NR), stride = strips * NR;
  int is_deep = length > slab;
  real *right = sums + (is_deep ? parts(bottom - top, MR) : 2) * MR * stride;
  Panel last = {0}, coming = {0};
  for (count start = 0; start < length; start += slab) {
    count depth = least(slab, length - start), k = start * PER_WORD;
    count next = least(k + slab * PER_WORD, p->left.depth), is_last = start + slab >= length;
    pack_strips(right, p->right + k * p->columns + left, p->columns, next - k, width);
    // Each block fetches some rows of the next slab, or a piece of one.
    count blocks = parts(bottom - top, MR) * strips, lines = parts(width, LINE) + 1, turn = 0;
    count pieces = blocks / (next - k) + (blocks < next - k);
    Ahead ahead = {least(MAX_ARRAYS, parts(next - k, blocks)), parts(lines, pieces)};
    if (is_last) ahead = (Ahead){p->array_count, CHUNK / LINE};
    for (count o = top; o < bottom; o += MR) {
      real *values = sums + (is_deep ? o - top : (o - top) % (2 * MR)) * stride;
      Panel own = {values, o, least(MR, bottom - o), left, width};
      for (count j = 0; j < width; j += NR, turn++) {
        if (is_last && !j) {
          coming = last.rows ? last : own;
          for (int n = 0; last.rows && n < CHUNKS_AHEAD; n++) advance(&coming);
        }
        count at = (coming.first_row + coming.row) * p->columns + left + coming.column;
        count row = turn / pieces * ahead.streams, skip = left + turn % pieces * ahead.lines * LINE;
        for (count s = 0; s < ahead.streams; s++)
          ahead.at[s] = is_last
                            ? p->arrays[s] + at
                            : p->right + (next + least(row + s, next - k - 1)) * p->columns + skip;
        block(MR, NV, depth, p->left.packed + o * length + start * MR, 1, MR, right + j * depth, NR,
              values + j, stride, !start, &ahead);
        if (last.row < last.rows) finish_chunk(p, &last, stride);
        advance(&coming);
      }
      while (last.row < last.rows) finish_chunk(p, &last, stride);
      if (is_last) last = own;
    }
  }
  while (last.row < last.rows) finish_chunk(p, &last, stride);
}

static void tiles(const Product *p, count top, count bottom, count left, count right,
                  real *scratch) {
  count slab = parts(p->left.depth, PER_WORD), most = least(PANEL_WIDTH, PACKED / slab);
  if (slab > MOST_DEPTH) {
    slab = bottom - top <= 64 ? 32 : 128;
    most = least(4 * KIB + CHUNK, least(TILE / (bottom - top + MR - 1), (SCRATCH - TILE) / slab));
  }
  count width = block_size(right - left, CHUNK, most / CHUNK * CHUNK);
  for (; left < right; left += width)
    tile(p, top, bottom, left, least(width, right - left), slab, scratch);
}

static void by_rows(const void *job, count first, count stop, real *scratch) {
  tiles(job, first, stop, 0, ((const Product *)job)->columns, scratch);
}

static void by_columns(const void *job, count first, count stop, real *scratch) {
  tiles(job, 0, ((const Product *)job)->left.rows, first, stop, scratch);
}

static void dense_rows(const void *job, count first, count stop, real *scratch) {
  const Product *p = job;
  for (count row = first; row < stop; row++)
    for (count j = 0; j < p->columns; j += 4096)
      finish(p, row, j, least(4096, p->columns - j), p->right + row * p->columns + j);
}

int product(const Product *given, count threads) {
  Product p = *given;
  count rows = p.left.rows, is_deep = parts(p.left.depth, PER_WORD) > MOST_DEPTH;
  if (!p.left.depth) return parallel_for(dense_rows, &p, rows, 1, rows, threads);
  p.left.strip = MR;
  if (rows <= TILE_ROWS && rows < p.columns && !p.squares)  // One thread sums a row's squares.
    return with_packed(&p.left, by_columns, &p, p.columns, NR, 3 * CHUNK, threads);
  return with_packed(&p.left, by_rows, &p, rows, MR, is_deep ? TILE_ROWS : 100 * MR, threads);
}

_Static_assert(MR * PITCH + FORWARD_CACHED <= SCRATCH, "too little scratch");
_Static_assert(2 * MR * PANEL_WIDTH + PACKED <= SCRATCH, "too little scratch");
_Static_assert(MOST_DEPTH * CHUNK <= PACKED && (TILE_ROWS + MR) * CHUNK <= TILE, "too wide chunks");
