// The cut of sampling by size, where an entry is kept with probability min(1, size / cut).
// Newton's method finds it exactly. A sample gives the start, and a pass over all the data keeps
// the sizes near its cut, so that the steps which follow usually need no further pass.
#pragma once

#include <cfloat>
#include <cmath>

#include "candidates.h"
#include "runtime.h"

struct Budget {
  double keep, variance;  // one of the two is positive
  double cut, expected;   // the answer: 0 keeps everything; and how many entries that keeps
};

// Of the finite sizes, split at a cut.
struct Moments {
  double nonzero = 0, large = 0, small_sum = 0, small_squares = 0, all_squares = 0;

  Moments& add(const Moments& other, double sign = 1) {
    nonzero += sign * other.nonzero;
    large += sign * other.large;
    small_sum += sign * other.small_sum;
    small_squares += sign * other.small_squares;
    all_squares += sign * other.all_squares;
    return *this;
  }
};

// The sizes between two bounds, as far as there is room for them.
struct Near {
  float low = 1, high = 0;
  float* sizes = nullptr;  // has room for a vector more than `room`
  int64_t room = 0, count = 0;
};

template <bool kSquares>
Moments moments_of(const float* data, int64_t size, float cut, Near& near) {
  const int32_t cut_key = load<int32_t>(&cut), low = load<int32_t>(&near.low);
  const int32_t high = load<int32_t>(&near.high);
  float* const kept = near.sizes;
  const int64_t room = near.room;
  int64_t nonzero = 0, large = 0, count = 0;
  Doubles sum = {}, squares = {}, all = {};
  auto squared = [](Floats sizes) ALWAYS_INLINE {
    return widen<0>(sizes) * widen<0>(sizes) + widen<1>(sizes) * widen<1>(sizes);
  };
  for (int64_t i = 0; i < size; i += kLanes) {
    prefetch_ahead(data + i);
    Ints keys = (Ints)load_first(data + i, std::min<int64_t>(kLanes, size - i)) & 0x7fffffff;
    keys = keys < kInfinity ? keys : 0;
    const Floats small = (Floats)(keys <= cut_key ? keys : 0);
    nonzero += __builtin_popcount(lanes_at_least(keys, 1));
    large += __builtin_popcount(lanes_at_least(keys, cut_key + 1));
    sum += widen<0>(small) + widen<1>(small);
    if (kSquares) squares += squared(small), all += squared((Floats)keys);
    if (kept) {
      const unsigned inside = lanes_at_least(keys, low) & ~lanes_at_least(keys, high + 1);
      store(kept + std::min(count, room), compress(keys, inside));
      count += __builtin_popcount(inside);
    }
  }
  near.count = count;
  Moments moments{double(nonzero), double(large)};
  for (int lane = 0; lane < kLanes / 2; ++lane)
    moments.add({0, 0, sum[lane], squares[lane], all[lane]});
  return moments;
}

inline Moments moments_of(const float* data, int64_t size, float cut, const Budget& budget,
                          Near* near = nullptr) {
  Near none;
  return budget.keep > 0 ? moments_of<false>(data, size, cut, near ? *near : none)
                         : moments_of<true>(data, size, cut, near ? *near : none);
}

// measure(cut) gives the moments of `size` entries. The first step lands above the answer from
// anywhere, and the others descend to it.
template <class Measure>
void solve(Budget& budget, int64_t size, float cut, Measure measure) {
  for (bool descending = false;; descending = true) {
    const Moments m = measure(cut);
    const double wanted = budget.keep * size;
    if (m.nonzero <= wanted) {
      budget.cut = 0, budget.expected = m.nonzero;
      return;
    }
    double next = INFINITY;
    if (budget.keep > 0 && m.large < wanted) next = m.small_sum / (wanted - m.large);
    if (budget.keep == 0 && m.small_sum > 0)
      next = (budget.variance * m.all_squares + m.small_squares) / m.small_sum;
    const float next_cut = std::clamp<double>(next, FLT_TRUE_MIN, FLT_MAX);
    if (next_cut == cut || (descending && next_cut > cut)) {
      budget.cut = cut, budget.expected = m.large + m.small_sum / cut;
      return;
    }
    cut = next_cut;
  }
}

inline void find_threshold(const Runtime& runtime, const float* data, int64_t size,
                           Budget& budget) {
  constexpr int64_t kSamples = 4096;
  const int64_t samples = std::min(size, kSamples);
  float sample[kSamples];
  for (int64_t i = 0; i < samples; ++i) sample[i] = data[size > kSamples ? scattered(i, size) : i];
  solve(budget, samples, FLT_MAX,
        [&](float cut) { return moments_of(sample, samples, cut, budget); });
  if (size == samples) return;

  // The parts are the same for any number of threads, and so are the sums.
  const int64_t parts = std::clamp<int64_t>(size >> 15, 1, 64), room = size / parts / 8;
  float* const pool = runtime.allocate<float>(parts * (room + kLanes));
  std::vector<Near> near(parts);
  std::vector<Moments> far(parts), all(parts);
  bool complete = false;
  solve(budget, size, budget.cut > 0 ? budget.cut : FLT_MAX, [&](float cut) {
    const bool reuse = complete && near[0].low <= cut && cut <= near[0].high;
    runtime.for_each(parts, [&](int64_t part, int64_t) {
      Near& n = near[part];
      auto of_near = [&] { return moments_of(n.sizes, std::min(n.count, room), cut, budget); };
      if (reuse) return void(all[part] = of_near().add(far[part]));
      n = {std::max(cut * 0.87f, FLT_TRUE_MIN), cut * 1.15f, pool + part * (room + kLanes), room};
      const int64_t first = size * part / parts, end = size * (part + 1) / parts;
      all[part] = far[part] = moments_of(data + first, end - first, cut, budget, &n);
      far[part].add(of_near(), -1);
    });
    complete =
        std::all_of(near.begin(), near.end(), [&](const Near& n) { return n.count <= room; });
    Moments total;
    for (const Moments& part : all) total.add(part);
    return total;
  });
}
