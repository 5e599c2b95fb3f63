"""The f32 functions that clang leaves to ROCm's library, or builds from instructions that are too rough."""

# Counts half turns exactly, however large x is: a product of 24 bits and 28 bits fits in a double.
_WAVE = """
static __device__ inline float coopmat_wave(float x, double half_turns) {
  const double inverse_pi[] = {0x517cc1bp-28, 0x727220ap-56, 0x94fe13ap-84, 0xbe8fa9ap-112,
                               0x6ee06dbp-140, 0x14acc9ep-168, 0x21c820fp-196};
  bool negative = false;
  for (const double piece : inverse_pi) {
    half_turns += x * piece - 2 * __builtin_rint(x * piece / 2);
    const double whole = __builtin_rint(half_turns);
    half_turns -= whole;
    negative ^= __builtin_fabs(whole) == 1;
  }
  const double angle = half_turns * 3.141592653589793;
  double series = 1;
  for (int n = 12; n > 0; n -= 2) series = 1 - series * angle * angle * (1.0 / (n * (n + 1)));
  return (negative ? -angle : angle) * series;
}"""
_SIN = "static __device__ inline float coopmat_sin(float x) { return x == 0 ? x : coopmat_wave(x, 0); }"
_COS = "static __device__ inline float coopmat_cos(float x) { return coopmat_wave(x, 0.5); }"

# Near zero, where the exponential would cancel, it is a Padé approximant.
_TANH = """
static __device__ inline float coopmat_tanh(float x) {
  const float size = __builtin_fabsf(x), square = x * x;
  const float small = size - size * square * (315 + 14 * square) / (945 + square * (420 + 15 * square));
  return __builtin_copysignf(size < 0.625f ? small : 1 - 2 / (__builtin_expf(2 * size) + 1), x);
}"""

# The logarithm is a double, since y magnifies its error.
_POW = """
static __device__ inline float coopmat_pow(float x, float y) {
  const float size = __builtin_fabsf(x);
  float result = size == 1 || y == 0 ? 1 : __builtin_exp2f(y * __builtin_log2f(size));
  if (size != 0 && __builtin_isfinite(size) && __builtin_isfinite(y)) {
    int exponent;
    __builtin_frexp(size * 0.7071067811865476, &exponent);
    const double fraction = __builtin_ldexp(size, -exponent);
    const double ratio = (fraction - 1) / (fraction + 1);
    double series = 0;
    for (int n = 15; n > 0; n -= 2) series = series * ratio * ratio + 1.0 / n;
    const double power = y * (exponent + series * ratio * 2.8853900817779268);
    const double bounded = __builtin_fmin(__builtin_fmax(power, -200), 200), whole = __builtin_rint(bounded);
    result = __builtin_ldexpf(__builtin_exp2f(bounded - whole), (int)whole);
  }
  if (__builtin_truncf(y) != y) return x < 0 && __builtin_isfinite(x) ? __builtin_nanf("") : result;
  return __builtin_truncf(y / 2) != y / 2 ? __builtin_copysignf(result, x) : result;
}"""

# What `coopmat_NAME` needs, in order.
DEFINITIONS = {"sin": (_WAVE, _SIN), "cos": (_WAVE, _COS), "tanh": (_TANH,), "pow": (_POW,)}
