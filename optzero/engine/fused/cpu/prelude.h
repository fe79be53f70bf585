// What the C++ kernels' lines call. Without library headers, a kernel compiles in a moment.
// All of it is free of branches, so that the compiler can run a loop over entries in vectors.

using int8 = signed char;
using uint8 = unsigned char;
using int16 = short;
using int32 = int;
using int64 = long long;
using float32 = float;
using float64 = double;
enum class bfloat16 : unsigned short {};
enum class float16 : unsigned short {};

#define INLINE static inline __attribute__((always_inline))

// Two of a kernel's tensors may be the same, but they overlap in no other way.
#ifdef __clang__
#define VECTORS _Pragma("clang loop vectorize(assume_safety)")
#else
#define VECTORS _Pragma("GCC ivdep")
#endif

// A processor's own prefetching stops at the end of each page. On AMD's, a pass is up to a fifth
// quicker if it also says that the memory need not stay in the outer caches.
INLINE void fetch_ahead(const void* row, int bytes) {
#ifdef __SSE4A__
  __builtin_prefetch((const char*)row + bytes + 512, 0, 0);
#else
  __builtin_prefetch((const char*)row + bytes + 512);
#endif
}

template <class To, class From> INLINE To bits(From value) { return __builtin_bit_cast(To, value); }

template <class T> INLINE T where(bool condition, T a, T b) { return condition ? a : b; }
// With masks, GCC cannot turn a chain of these into branches, which it might not undo.
INLINE float where(bool condition, float a, float b) {
  int32 mask = -int32(condition);
  return bits<float>((bits<int32>(a) & mask) | (bits<int32>(b) & ~mask));
}

template <class T> INLINE T add(T a, T b) { return a + b; }
template <class T> INLINE T divide(T a, T b) { return a / b; }
template <class T> INLINE T absolute(T a) { return a < 0 ? -a : a; }
INLINE float absolute(float a) { return __builtin_fabsf(a); }
INLINE double absolute(double a) { return __builtin_fabs(a); }
INLINE float root(float a) { return __builtin_sqrtf(a); }
INLINE double root(double a) { return __builtin_sqrt(a); }

// As in torch, a NaN on either side gives NaN. Setting all bits is quicker than a second `where`.
template <class T> INLINE T or_nan(T value, T) { return value; }
INLINE float or_nan(float value, float a) { return bits<float>(bits<int32>(value) | -(a != a)); }
INLINE double or_nan(double value, double a) { return where(a != a, a, value); }
template <class T> INLINE T maximum(T a, T b) { return or_nan(where(a > b, a, b), a); }
template <class T> INLINE T minimum(T a, T b) { return or_nan(where(a < b, a, b), a); }

template <class To, class From> INLINE To to(From value) { return static_cast<To>(value); }

// GCC 12 has no vector form of the plain cast.
template <> inline float to(bool value) { return bits<float>(-int32(value) & bits<int32>(1.0f)); }
template <> inline double to(bool value) { return bits<double>(-int64(value) & bits<int64>(1.0)); }

template <class T> INLINE T sign(T a) { return to<T>(a > 0) - to<T>(a < 0); }

template <> inline float to(bfloat16 value) { return bits<float>(unsigned(value) << 16); }

template <> inline bfloat16 to(float value) {
  unsigned own = bits<unsigned>(value);
  unsigned nearest = own + 0x7FFF + (own >> 16 & 1);  // A tie goes to the even neighbour.
  return bfloat16(where(value == value, nearest, 0x7FC00000u) >> 16);
}

template <> inline float to(float16 value) {
  unsigned own = unsigned(value), size = (own & 0x7FFF) << 13;
  float finite = bits<float>(size + (112u << 23));  // The exponents' biases differ by 112.
  float subnormal = float(int(own & 0x3FF)) * 0x1p-24f;
  float wide = where(size < 1u << 23, subnormal, finite);
  wide = where(size >= 31u << 23, bits<float>(size | 0x7F800000), wide);
  return bits<float>(bits<unsigned>(wide) | (own & 0x8000) << 16);
}

template <> inline float16 to(float value) {
  float size = absolute(value);
  unsigned own = bits<unsigned>(size);
  unsigned normal = (own - (112u << 23) + 0xFFF + (own >> 13 & 1)) >> 13;
  unsigned subnormal = bits<unsigned>(size + 0.5f) & 0x7FF;  // The last bit of 0.5 is worth 2^-24.
  unsigned narrow = where(size < 0x1p-14f, subnormal, where(size < 65520, normal, 0x7C00u));
  return float16(where(size == size, narrow, 0x7E00u) | (bits<unsigned>(value) >> 16 & 0x8000));
}

// From version 2.35 on, glibc has these functions for vectors too.
#if defined(__x86_64__) && !defined(__clang__) && __has_include(<features.h>)
#include <features.h>
#endif
#if __GLIBC__ == 2 && __GLIBC_MINOR__ >= 35
#define FOR_VECTORS __attribute__((simd("notinbranch"), const))
#else
#define FOR_VECTORS
#endif

#define UNARY(name, attribute)                                                                     \
  extern "C" attribute float name##f(float) noexcept;                                              \
  extern "C" attribute double name(double) noexcept;                                               \
  INLINE float math_##name(float a) { return name##f(a); }                                         \
  INLINE double math_##name(double a) { return name(a); }

#define BINARY(name, attribute)                                                                    \
  extern "C" attribute float name##f(float, float) noexcept;                                       \
  extern "C" attribute double name(double, double) noexcept;                                       \
  INLINE float math_##name(float a, float b) { return name##f(a, b); }                             \
  INLINE double math_##name(double a, double b) { return name(a, b); }
