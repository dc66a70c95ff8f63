// One vector type for AVX-512, AVX2 and NEON. Arithmetic uses the compiler's vector extensions;
// only what they cannot express is written for each instruction set.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX512F__)
#include <immintrin.h>
#define REGRAD_ISA "AVX-512"
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
#include <immintrin.h>
#define REGRAD_ISA "AVX2"
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
#include <arm_neon.h>
#define REGRAD_ISA "NEON"
constexpr int kLanes = 4, kRegisters = 32;
#else
#define REGRAD_ISA "generic"
constexpr int kLanes = 4, kRegisters = 16;
#endif

#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE
#define UNROLL _Pragma("GCC unroll 16")

using Floats = float __attribute__((vector_size(4 * kLanes), may_alias));
using Ints = int32_t __attribute__((vector_size(4 * kLanes), may_alias));
using Doubles = double __attribute__((vector_size(4 * kLanes)));

template <class Vector = Floats>
INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Hides how a pointer was computed, so that the compiler keeps it whole in a register and does
// not redo part of the sum inside a loop.
template <class T>
INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// For a pass over data that is not in the cache. The hardware's own prefetch stops at each page.
INLINE void prefetch_ahead(const float* at) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(at) + 4096));
}

INLINE Ints lane_numbers() {
  Ints numbers;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// The first `count` floats; the other lanes are zero and their memory is not touched.
INLINE Floats load_first(const float* from, int count) {
  if (count == kLanes) return load(from);
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
  return _mm256_maskload_ps(from, (__m256i)(lane_numbers() < count));
#else
  Floats vector = {};
  std::memcpy(&vector, from, 4 * count);
  return vector;
#endif
}

INLINE void store_first(float* to, Floats vector, int count) {
  if (count == kLanes) return store(to, vector);
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, vector);
#else
  std::memcpy(to, &vector, 4 * count);
#endif
}

INLINE Ints round_to_even(Floats values) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtps_epi32(values);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtps_epi32(values);
#elif defined(__aarch64__)
  return (Ints)vcvtnq_s32_f32(values);
#else
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = __builtin_rintf(values[lane]);
  return __builtin_convertvector(values, Ints);
#endif
}

// The low (kHalf = 0) or high half of the lanes. GCC's own conversion goes through the stack.
template <int kHalf>
INLINE Doubles widen(Floats values) {
#if defined(__AVX512F__)
  return _mm512_cvtps_pd((__m256)_mm512_extractf64x4_pd((__m512d)values, kHalf));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm256_extractf128_ps(values, kHalf));
#else
  return Doubles{values[2 * kHalf], values[2 * kHalf + 1]};
#endif
}

// Bit i says whether values[i] >= bound.
INLINE unsigned lanes_at_least(Ints values, int32_t bound) {
#if defined(__AVX512F__)
  return _mm512_cmpge_epi32_mask((__m512i)values, _mm512_set1_epi32(bound));
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)(values >= bound));
#elif defined(__aarch64__)
  return vaddvq_s32((int32x4_t)((values >= bound) & Ints{1, 2, 4, 8}));
#else
  const Ints bits = (values >= bound) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

#if !defined(__AVX512F__)
// For each set of lanes, the shuffle that moves them to the front.
struct CompressTable {
  alignas(32) int32_t lanes[1 << kLanes][kLanes] = {};
  alignas(16) uint8_t bytes[16][16] = {};
  constexpr CompressTable() {
    for (int set = 0; set < 1 << kLanes; ++set)
      for (int lane = 0, next = 0; lane < kLanes; ++lane)
        if (set >> lane & 1) lanes[set][next++] = lane;
    for (int set = 0; set < 16; ++set)
      for (int byte = 0; byte < 16; ++byte) bytes[set][byte] = 4 * lanes[set][byte / 4] + byte % 4;
  }
};
inline constexpr CompressTable kCompress;
#endif

// The chosen lanes moved to the front, in order. The rest is unspecified.
INLINE Ints compress(Ints values, unsigned chosen) {
#if defined(__AVX512F__)
  // Merging into the source avoids a false dependency that Zen 4 has on the zeroing form.
  return (Ints)_mm512_mask_compress_epi32((__m512i)values, chosen, (__m512i)values);
#elif defined(__AVX2__)
  return (Ints)_mm256_permutevar8x32_epi32((__m256i)values, load<__m256i>(kCompress.lanes[chosen]));
#elif defined(__aarch64__)
  return (Ints)vqtbl1q_u8((uint8x16_t)values, vld1q_u8(kCompress.bytes[chosen]));
#else
  const int32_t* lanes = kCompress.lanes[chosen];
  return Ints{values[lanes[0]], values[lanes[1]], values[lanes[2]], values[lanes[3]]};
#endif
}

// The low (kHalf = 0) or high halves of two vectors, interleaved.
template <int kHalf, int... kLane>
INLINE Floats zip(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

INLINE void transpose(Floats (&rows)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Floats next[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], lanes);
      next[2 * i + 1] = zip<1>(rows[i], rows[i + kLanes / 2], lanes);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}
