// All that depends on the instruction set: a dot product of four codes, and the size of a tile.
#pragma once

#include <algorithm>

#include "simd.h"

using Word = uint32_t;  // four codes that are neighbours in a sum
using Words = uint32_t __attribute__((vector_size(4 * kLanes), may_alias));

// Without it, the compiler reorders a tile's additions or copies its sums, and spills them.
INLINE Ints in_register(Ints sums) {
#if defined(__AVX2__) && !defined(EMULATED_INTRINSICS)
  asm("" : "+v"(sums));
#endif
  return sums;
}

// dot(sums, a, b) adds each lane's four products. x86 wants `a` unsigned, so its codes are stored
// with kOffset added, and each sum starts from minus kOffset times the sum of b's codes.
// A tile has kRows values of `a` by kVectors vectors of b.
#if defined(__AVX512VNNI__) && defined(__AVX512BW__)
#define INT8_ISA "AVX-512 VNNI"
constexpr int kRows = 8, kVectors = 2, kOffset = 128;
INLINE Ints dot(Ints sums, Words a, Words b) {
  return in_register((Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b));
}
#elif defined(__AVX512BW__)
#define INT8_ISA "AVX-512"
constexpr int kRows = 8, kVectors = 2, kOffset = 128;
INLINE Ints dot(Ints sums, Words a, Words b) {
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)a, (__m512i)b);
  return in_register(sums + (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
}
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
#define INT8_ISA "AVX-VNNI"
constexpr int kRows = 4, kVectors = 2, kOffset = 128;
INLINE Ints dot(Ints sums, Words a, Words b) {
  return in_register((Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b));
}
#elif defined(__AVX2__) && !defined(__AVX512F__)
#define INT8_ISA "AVX2"
constexpr int kRows = 4, kVectors = 2, kOffset = 128;
INLINE Ints dot(Ints sums, Words a, Words b) {
  // b is paired, so |a0 * b0 + a1 * b1| <= 255 * 128, and this never saturates.
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)a, (__m256i)b);
  return in_register(sums + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
#define INT8_ISA "NEON dot product"
constexpr int kRows = 4, kVectors = 4, kOffset = 0;
INLINE Ints dot(Ints sums, Words a, Words b) {
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)a, (int8x16_t)b);
}
#else
#define INT8_ISA "generic"
constexpr int kRows = 4, kVectors = 16 / kLanes, kOffset = 0;
INLINE Ints dot(Ints sums, Words a, Words b) {
  UNROLL for (int shift = 0; shift < 32; shift += 8) sums +=
      ((Ints)(a << shift) >> 24) * ((Ints)(b << shift) >> 24);
  return sums;
}
#endif

// As dot, with the word a[index] in every lane. The four words around it must be readable.
INLINE Ints dot_with_word(Ints sums, const Word* a, int index, Words b) {
#if defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
  const int8x16_t four = load<int8x16_t>(a + index / 4 * 4), other = (int8x16_t)b;
  const int32x4_t before = (int32x4_t)sums;
  return (Ints)(index % 4 == 0   ? vdotq_laneq_s32(before, other, four, 0)
                : index % 4 == 1 ? vdotq_laneq_s32(before, other, four, 1)
                : index % 4 == 2 ? vdotq_laneq_s32(before, other, four, 2)
                                 : vdotq_laneq_s32(before, other, four, 3));
#else
  return dot(sums, Words{} + a[index], b);
#endif
}

constexpr int kPanel = kVectors * kLanes;  // the columns of a tile
constexpr Word kOffsets = kOffset * 0x01010101u;
constexpr int kChunk = 16, kChunkWords = 4, kChunkVectors = kChunk / kLanes;

// Sixteen codes, from one in each lane.
INLINE void store_chunk(Word* to, const Ints (&codes)[kChunkVectors], Word offsets) {
  using Chunk = uint32_t __attribute__((vector_size(16)));
#if defined(__AVX512F__)
  const Chunk bytes = (Chunk)_mm512_cvtepi32_epi8((__m512i)codes[0]);
#elif defined(__AVX2__)
  const __m256i halves = _mm256_packs_epi32((__m256i)codes[0], (__m256i)codes[1]);
  const Chunk bytes = (Chunk)_mm_shuffle_epi32(
      _mm_packs_epi16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)), 0xD8);
#elif defined(__aarch64__)
  const int16x8_t low = vuzp1q_s16((int16x8_t)codes[0], (int16x8_t)codes[1]);
  const int16x8_t high = vuzp1q_s16((int16x8_t)codes[2], (int16x8_t)codes[3]);
  const Chunk bytes = (Chunk)vuzp1q_s8((int8x16_t)low, (int8x16_t)high);
#else
  int8_t each[kChunk];
  for (int i = 0; i < kChunk; ++i) each[i] = codes[i / kLanes][i % kLanes];
  const Chunk bytes = load<Chunk>(each);
#endif
  store(to, bytes ^ offsets);
}

INLINE int32_t largest_lane(Ints values) {
#if defined(__AVX512F__)
  return _mm512_reduce_max_epi32((__m512i)values);
#elif defined(__AVX2__)
  __m128i half = _mm_max_epi32(_mm256_castsi256_si128((__m256i)values),
                               _mm256_extracti128_si256((__m256i)values, 1));
  half = _mm_max_epi32(half, _mm_shuffle_epi32(half, 0x4E));
  return _mm_cvtsi128_si32(_mm_max_epi32(half, _mm_shuffle_epi32(half, 0xB1)));
#elif defined(__aarch64__)
  return vmaxvq_s32((int32x4_t)values);
#else
  return std::max({values[0], values[1], values[2], values[3]});
#endif
}

// A word from the third byte of each of four lanes.
INLINE Words join_codes(const Words (&lanes)[4]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const Words even = (Words)_mm256_blend_epi16((__m256i)(lanes[0] >> 16), (__m256i)lanes[2], 0xAA);
  const Words odd = (Words)_mm256_blend_epi16((__m256i)(lanes[1] >> 16), (__m256i)lanes[3], 0xAA);
  return (even & 0x00FF00FF) | (Words)_mm256_slli_epi16((__m256i)odd, 8);
#else
  return (lanes[0] >> 16 & 0xFF) | (lanes[1] >> 8 & 0xFF00) | (lanes[2] & 0xFF0000) |
         (lanes[3] << 8 & 0xFF000000);
#endif
}
