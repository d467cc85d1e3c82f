// What the templates for the CPU and for CUDA share. `real` is float or double.

typedef long long count;

#ifdef __CUDACC__
#define INLINE static __device__ __forceinline__
#define ROOT sqrt
#define ABS fabs
#define MULADD fma
#else
#if defined(_WIN64) && !defined(__clang__)
#error "Use Clang: under Windows, GCC does not align vectors on the stack."
#endif
#define INLINE static inline __attribute__((always_inline))
#define ROOT(x) (sizeof(real) == 4 ? __builtin_sqrtf(x) : (real)__builtin_sqrt(x))
#define ABS(x) (sizeof(real) == 4 ? __builtin_fabsf(x) : (real)__builtin_fabs(x))
#if defined(__FMA__) || defined(__aarch64__)
#define MULADD(a, b, c) (sizeof(real) == 4 ? __builtin_fmaf(a, b, c) : (real)__builtin_fma(a, b, c))
#else
#define MULADD(a, b, c) ((a) * (b) + (c))
#endif
#endif

enum { MAX_ARRAYS = 6 };  // The weights and the slots of their state.

INLINE real larger(real a, real b) { return a > b ? a : b; }
INLINE real smaller(real a, real b) { return a < b ? a : b; }
INLINE count least(count a, count b) { return a < b ? a : b; }
INLINE count parts(count total, count size) { return (total + size - 1) / size; }
