// One bit for each value: masks, and the places of the largest values.
#pragma once

#include "finish.h"

constexpr unsigned kAllLanes = (1u << kLanes) - 1;
constexpr int32_t kInfinity = 0x7F800000;

// `test` gives -1 in the lanes to mark, and 0 in the others.
template <class Test>
void mark(const Runtime& runtime, const float* values, int64_t count, uint32_t* bitmap, Test test) {
  read_blocks<32>(runtime, values, count, [=](int64_t start, const float* block) {
    uint32_t unmarked = 0;
    UNROLL for (int i = 0; i < 32; i += kLanes)
      unmarked |= lanes_at_least(test(load(block + i)), 0) << i;
    bitmap[start / 32] = ~unmarked;
  });
  if (count % 32) bitmap[count / 32] &= (1u << count % 32) - 1;
}

inline void select(const Runtime& runtime, const uint32_t* bitmap, const float* values, float* out,
                   int64_t count) {
  each_task(runtime, count, [=](int64_t start, int64_t end) {
    each_vector(start, end, [=](int64_t i, int lanes) ALWAYS_INLINE {
      prefetch_ahead(values + i);
      const Ints kept = (Ints)load_first(values + i, lanes) & marked_lanes(bitmap, i, lanes);
      store_first(out + i, (Floats)kept, lanes);
    });
  });
}

// Magnitudes are ordered as their bits are. NaN counts as inf.
INLINE Ints magnitude(Floats values) {
  const Ints bits = (Ints)values & INT32_MAX;
  return bits < kInfinity ? bits : kInfinity;
}

// Calls work(magnitudes, lanes in use) for each vector.
template <class Work>
INLINE void each_magnitude(const float* values, int64_t count, Work work) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) work(magnitude(load(values + i)), kAllLanes);
  if (i < count) work(magnitude(load_first(values + i, count - i)), (1u << (count - i)) - 1);
}

// The bits of the k-th largest magnitude, by quickselect. `scratch` has room for a vector more.
inline int32_t kth_largest(const float* values, int64_t count, int64_t k, float* scratch) {
  for (uint64_t draw = 1;; values = scratch) {
    draw = draw * 6364136223846793005u + 1442695040888963407u;
    const int32_t pivot = magnitude(Floats{} + values[(draw >> 16) % count])[0];
    int64_t above = 0, at_least = 0, left = 0;
    each_magnitude(values, count, [&](Ints sizes, unsigned used) {
      above += __builtin_popcount(lanes_at_least(sizes, pivot + 1) & used);
      at_least += __builtin_popcount(lanes_at_least(sizes, pivot) & used);
    });
    if (above < k && k <= at_least) return pivot;
    const bool up = k <= above;
    each_magnitude(values, count, [&](Ints sizes, unsigned used) {
      const unsigned side = up ? lanes_at_least(sizes, pivot + 1) : ~lanes_at_least(sizes, pivot);
      store(scratch + left, compress(sizes, side & used));
      left += __builtin_popcount(side & used);
    });
    count = left, k -= up ? 0 : at_least;
  }
}

inline int64_t marked_in(const uint32_t* bitmap, int64_t start, int64_t end) {
  int64_t count = 0;
  for (int64_t i = start; i < end; i += 32) count += __builtin_popcount(bitmap[i / 32]);
  return count;
}

// Calls work(start, end, how many are marked before start) for each task.
template <class Work>
void each_run(const Runtime& runtime, const uint32_t* bitmap, int64_t count, Work work) {
  const int64_t tasks = ceil_div(count, kTaskValues);
  int64_t* before = runtime.allocate<int64_t>(tasks);
  before[0] = 0;
  for (int64_t task = 1; task < tasks; ++task)
    before[task] =
        before[task - 1] + marked_in(bitmap, (task - 1) * kTaskValues, task * kTaskValues);
  runtime.for_each(tasks, [&](int64_t task, int64_t) {
    work(task * kTaskValues, std::min(count, (task + 1) * kTaskValues), before[task]);
  });
}

inline void gather(const Runtime& runtime, const uint32_t* bitmap, const float* values,
                   int64_t count, float* kept) {
  each_run(runtime, bitmap, count, [=](int64_t start, int64_t end, int64_t next) {
    for (int64_t i = start; i < end; i += kLanes) {
      const unsigned marked = bitmap[i / 32] >> i % 32 & kAllLanes;
      if (!marked) continue;
      const Ints all = (Ints)load_first(values + i, std::min<int64_t>(kLanes, end - i));
      store_first(kept + next, (Floats)compress(all, marked), __builtin_popcount(marked));
      next += __builtin_popcount(marked);
    }
  });
}

inline void scatter(const Runtime& runtime, const uint32_t* bitmap, const float* kept,
                    int64_t kept_count, float* out, int64_t count) {
  each_run(runtime, bitmap, count, [=](int64_t start, int64_t end, int64_t next) {
    std::fill(out + start, out + end, 0.f);
    for (int64_t i = start; i < end; i += 32)
      for (uint32_t marked = bitmap[i / 32]; marked && next < kept_count; marked &= marked - 1)
        out[std::min(i + __builtin_ctz(marked), end - 1)] = kept[next++];
  });
}
