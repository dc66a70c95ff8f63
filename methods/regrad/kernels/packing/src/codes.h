// Stochastic rounding in groups. The format and the hash are described in ../__init__.py.
#pragma once

#include <cfloat>
#include <cmath>

#include "finish.h"

constexpr int kGroup = 256;
constexpr uint32_t kGolden = 0x9E3779B1u;

template <class To, class From>
INLINE To as(From from) {
  return load<To>(&from);
}

struct Range {
  uint32_t halves;

  float low() const { return as<float>(halves & 0xFFFF0000u); }
  float step() const { return as<float>(halves << 16); }
};

// Folds the lanes with `pick`, by halves.
template <class Pick>
INLINE float fold(Floats values, Pick pick) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  UNROLL for (int round = 1; round < kLanes; round *= 2)
    values = pick(zip<0>(values, values, lanes), zip<1>(values, values, lanes));
  return values[0];
}

INLINE Range range_of(const float* group, int top) {
  const auto least = [](Floats a, Floats b) { return a < b ? a : b; };
  const auto most = [](Floats a, Floats b) { return a > b ? a : b; };
  Floats low = load(group), high = low;
  Ints largest = {};  // the bits of a magnitude, among which NaN and inf are the highest
  UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    const Floats values = load(group + i);
    const Ints size = (Ints)values & INT32_MAX;
    low = least(low, values), high = most(high, values), largest = largest > size ? largest : size;
  }
  if (lanes_at_least(largest, 0x7F800000)) return {0x7FC07FC0};  // NaN twice
  const float lowest = fold(low, least);
  const Range from = {(as<uint32_t>(lowest) + (lowest < 0 ? 0xFFFF : 0)) & 0xFFFF0000u};
  const float step = std::abs(fold(high, most) - from.low()) / top;
  return {from.halves | (as<uint32_t>(step) + 0xFFFF) >> 16};
}

INLINE Floats noise(Words hashed) {
  hashed = (hashed ^ hashed >> 16) * 0x7FEB352Du;
  hashed = (hashed ^ hashed >> 15) * 0x846CA68Bu;
  return __builtin_convertvector((Ints)(hashed >> 16), Floats) * 0x1p-16f;
}

template <int kBits>
void quantize(const Runtime& runtime, const float* values, int64_t count, Affine affine,
              uint32_t seed, uint32_t* codes, Range* ranges) {
  constexpr int kTop = (1 << kBits) - 1, kWords = kGroup * kBits / 32;
  read_blocks<kGroup>(runtime, values, count, [=](int64_t start, const float* group) {
    UNROLL for (int i = 0; i < kGroup; i += 16) prefetch_ahead(group + i);
    alignas(64) float scaled[kGroup];
    if (affine.scale) {
      Runs runs(affine, start);
      for (int i = 0; i < kGroup; i += kLanes, runs.advance())
        store(scaled + i, (load(group + i) - runs.of(affine.shift)) * runs.of(affine.scale));
      // What fills up the last group must not widen its range.
      if (const int64_t used = count - start; used < kGroup)
        std::fill(scaled + used, scaled + kGroup, scaled[used - 1]);
      group = scaled;
    }
    const Range range = ranges[start / kGroup] = range_of(group, kTop);
    uint32_t* words = codes + start / kGroup * kWords;
    const float low = range.low(), step = range.step();
    if (!std::isfinite(step)) return (void)std::fill_n(words, kWords, 0);
    const float per_step = std::min(1 / step, FLT_MAX);
    const Words first = ((Words)lane_numbers() + uint32_t(start)) * kGolden + seed;
    for (int word = 0; word < kWords; word += kLanes) {
      Words packed = {};
      UNROLL for (int field = 0; field < 32 / kBits; ++field) {
        const uint32_t i = field * kWords + word;
        const Floats value = load(group + i);
        const Floats level = (value - low) * per_step + noise(first + i * kGolden + (Words)value);
        const Ints code = __builtin_convertvector(level, Ints);
        packed |= (Words)(code < kTop ? code : kTop) << field * kBits;
      }
      store(words + word, packed);
    }
  });
}

template <int kBits, class Steps>
void dequantize(const Runtime& runtime, const uint32_t* codes, const Range* ranges, float* out,
                int64_t count, Steps steps) {
  constexpr int kTop = (1 << kBits) - 1, kWords = kGroup * kBits / 32;
  each_task(runtime, count, [=](int64_t start, int64_t end) {
    const Steps finish = steps;  // a local, which no store can alias
    Runs runs(finish.affine, start);
    for (int64_t group = start / kGroup; group * kGroup < end; ++group) {
      const float low = ranges[group].low(), step = ranges[group].step();
      const uint32_t* words = codes + group * kWords;
      const auto write = [&, out](unsigned i, int lanes) ALWAYS_INLINE {
        const Ints code = (Ints)(load<Words>(words + i % kWords) >> i / kWords * kBits & kTop);
        Floats values = low + __builtin_convertvector(code, Floats) * step, gains = Floats{} + 1;
        if (finish.affine.scale) {
          values = values * runs.of(finish.affine.scale) + runs.of(finish.affine.shift);
          if (finish.gain) gains = runs.of(finish.gain);
          runs.advance();
        }
        const int64_t at = group * kGroup + i;
        store_first(out + at, finish.rest(values, gains, at, lanes), lanes);
      };
      if (end - group * kGroup < kGroup) return each_vector(0, end - group * kGroup, write);
      UNROLL for (int i = 0; i < kGroup; i += kLanes) write(i, kLanes);
    }
  });
}
