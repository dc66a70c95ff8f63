// What the selections share: sizes as integers, and a list that grows a vector at a time.
#pragma once

#include <algorithm>

#include "simd.h"

// Magnitudes order like their bit patterns. NaN is ranked as inf.
constexpr int32_t kInfinity = 0x7f800000;
INLINE int32_t key_of(int32_t bits) { return std::min(bits & 0x7fffffff, kInfinity); }
// Without that clamp, which changes no comparison with a bound of at most kInfinity.
INLINE unsigned reaching(Ints bits, int32_t bound) {
  return lanes_at_least(bits & 0x7fffffff, bound);
}

// Indices and the bits of their values. Both arrays have room for a vector past the end.
struct Candidates {
  int32_t* index;
  int32_t* bits;
  int64_t count = 0;

  INLINE void append(Ints indices, Ints values, unsigned chosen) {
    store(index + count, compress(indices, chosen));
    store(bits + count, compress(values, chosen));
    count += __builtin_popcount(chosen);
  }

  // Becomes the entries of `data` that reach `bound`, which is at least 1.
  void collect(const float* data, int64_t size, int32_t bound) {
    Candidates local{index, bits};  // a copy that the stores cannot alias stays in registers
    Ints indices = lane_numbers();
    int64_t i = 0;
    for (; i + kLanes <= size; i += kLanes, indices += kLanes) {
      prefetch_ahead(data + i);
      const Ints values = load<Ints>(data + i);
      local.append(indices, values, reaching(values, bound));
    }
    const Ints rest = (Ints)load_first(data + i, size - i);
    local.append(indices, rest, reaching(rest, bound));
    count = local.count;
    store(bits + count, Ints{});
  }

  void drop_below(int32_t bound) {
    Candidates local{index, bits};
    for (int64_t i = 0, end = count; i < end; i += kLanes) {
      const Ints values = load<Ints>(bits + i);
      local.append(load<Ints>(index + i), values, reaching(values, bound));
    }
    count = local.count;
  }
};

// The i-th place to sample. Steps of the golden ratio fall in line with no channel count or width.
inline int64_t scattered(uint32_t i, int64_t size) {
  return static_cast<unsigned __int128>(i * 2654435769u) * size >> 32;
}

// The sum of term(value), in several chains that the compiler can vectorise.
template <class Term>
INLINE double sum_in_double(const float* values, int64_t count, Term term) {
  constexpr int kChains = 16;
  double chain[kChains] = {}, sum = 0;
  int64_t i = 0;
  for (; i + kChains <= count; i += kChains)
    for (int c = 0; c < kChains; ++c) chain[c] += term(values[i + c]);
  for (; i < count; ++i) sum += term(values[i]);
  for (const double part : chain) sum += part;
  return sum;
}
