// clang's builtins for AMD's GPUs, for the host. LANES is the size of a wavefront.
#pragma once
#include "threads.h"

#define __global__
#define __device__
#define __shared__ static
#define amdgpu_flat_work_group_size(least, most)
#define __HIP_MEMORY_SCOPE_WORKGROUP 3
#define __HIP_MEMORY_SCOPE_AGENT 4

inline unsigned __builtin_amdgcn_workitem_id_x() { return host_thread; }
inline unsigned __builtin_amdgcn_workgroup_id_x() { return host_workgroup[0]; }
inline unsigned __builtin_amdgcn_workgroup_id_y() { return host_workgroup[1]; }
inline unsigned __builtin_amdgcn_workgroup_id_z() { return host_workgroup[2]; }

inline float __builtin_amdgcn_exp2f(float x) { return __builtin_exp2f(x); }
inline float __builtin_amdgcn_logf(float x) { return __builtin_log2f(x); }
inline float __builtin_amdgcn_rcpf(float x) { return 1 / x; }
inline float __builtin_amdgcn_rsqf(float x) { return 1 / __builtin_sqrtf(x); }
inline float __builtin_amdgcn_sqrtf(float x) { return __builtin_sqrtf(x); }

inline void __builtin_amdgcn_fence(int, const char*) {}
inline void __builtin_amdgcn_s_barrier() { host_barrier(true); }
inline void __builtin_amdgcn_wave_barrier() { host_barrier(false); }

// The writer gives it only values that are uniform, and also in wavefronts that are not full.
inline int __builtin_amdgcn_readfirstlane(int value) { return value; }
inline int __builtin_amdgcn_ds_bpermute(int address, int value) { return Gathered<int>(value)[address / 4 % LANES]; }
inline int __builtin_amdgcn_readlane(int value, int lane) {
  return host_require_uniform<LANES>(lane), Gathered<int>(value)[lane % LANES];
}

// It votes only if its result is used, so that a wavefront that is not full can discard one.
struct Ballot {
  bool condition;
  operator unsigned long long() const { return host_ballot<LANES>(condition); }
};
#if LANES == 32
inline Ballot __builtin_amdgcn_ballot_w32(bool condition) { return {condition}; }
#else
inline Ballot __builtin_amdgcn_ballot_w64(bool condition) { return {condition}; }
#endif

// ---- Matrix instructions. A lane's column is lane % 16; these give the row of each of its results.

inline int cdna_row(int lane, int element) { return 4 * (lane / 16) + element; }
inline int rdna3_row(int lane, int element) { return 2 * element + lane / 16; }
inline int rdna4_row(int lane, int element) { return 8 * (lane / 16) + element; }

struct Bfloat {
  unsigned short bits;
  operator float() const { return __builtin_bit_cast(float, (unsigned)bits << 16); }
};

// Lanes i, i + 16, ... hold row i of A and column i of B, with k in the same order. On RDNA3 they hold copies.
template <typename Element, typename Operand, typename Sum>
Sum product(Operand a, Operand b, Sum c, int (*row_of)(int, int)) {
  constexpr int count = sizeof(Operand) / sizeof(Element);
  struct Pair { Element a[count], b[count]; } own;
  __builtin_memcpy(own.a, &a, sizeof a), __builtin_memcpy(own.b, &b, sizeof b);
  const Gathered<Pair> all(own);
  const int lane = host_thread % LANES, groups = count == 16 ? 1 : LANES / 16;
  if (groups == 1 && __builtin_memcmp(&own, &all[lane ^ 16], sizeof own)) host_fault("half wavefronts disagree");
  for (int element = 0; element < sizeof(Sum) / 4; element++) {
    double total = 0;
    for (int first = 0; first < 16 * groups; first += 16)
      for (int k = 0; k < count; k++)
        total += (double)all[first + row_of(lane, element)].a[k] * (double)all[first + lane % 16].b[k];
    c[element] = sizeof(Element) == 1 ? (int)((long)c[element] + (long)total) : c[element] + total;
  }
  return c;
}

#define MFMA(name, Element)                                                                                         \
  template <typename T, typename Sum> Sum __builtin_amdgcn_mfma_##name(T a, T b, Sum c, int cbsz, int abid, int blgp) { \
    if (cbsz || abid || blgp) host_fault("a broadcast between lanes");                                              \
    return product<Element>(a, b, c, cdna_row);                                                                     \
  }
MFMA(f32_16x16x16f16, _Float16)
MFMA(f32_16x16x16bf16_1k, Bfloat)
MFMA(i32_16x16x16i8, signed char)
MFMA(i32_16x16x32_i8, signed char)

#define WMMA(suffix, row_of)                                                                                     \
  template <typename T, typename Sum> Sum __builtin_amdgcn_wmma_f32_16x16x16_f16_##suffix(T a, T b, Sum c) {     \
    return product<_Float16>(a, b, c, row_of);                                                                   \
  }                                                                                                              \
  template <typename T, typename Sum> Sum __builtin_amdgcn_wmma_f32_16x16x16_bf16_##suffix(T a, T b, Sum c) {    \
    return product<Bfloat>(a, b, c, row_of);                                                                     \
  }                                                                                                              \
  template <typename T, typename Sum>                                                                            \
  Sum __builtin_amdgcn_wmma_i32_16x16x16_iu8_##suffix(bool a_signed, T a, bool b_signed, T b, Sum c, bool clamp) { \
    if (!a_signed || !b_signed || clamp) host_fault("unsigned or saturating bytes");                             \
    return product<signed char>(a, b, c, row_of);                                                                \
  }
WMMA(w32, rdna3_row)
WMMA(w32_gfx12, rdna4_row)
