// The kept entries of dL/dy: what selection writes and the backward pass reads.
#pragma once

#include <cstdint>
#include <cstring>
#include <numeric>
#include <utility>

#include "runtime.h"

// Division of numbers below 2^31 by a fixed divisor, as a multiplication.
class Divider {
 public:
  explicit Divider(int64_t divisor) : shift_(31) {
    while (int64_t{1} << (shift_ - 31) < divisor) ++shift_;
    factor_ = (uint64_t{1} << shift_) / divisor + 1;
  }
  int32_t operator()(int32_t number) const { return uint32_t(number) * factor_ >> shift_; }

 private:
  int shift_;
  uint64_t factor_;
};

struct Entries {
  int64_t examples, channels, pixels;
  int64_t channels_last;    // an example lies in memory as (pixels, channels), else the reverse
  int64_t in_memory_order;  // else only each channel's pixels, and each pixel's channels, ascend
  int64_t room;             // in `index` and `value`
  int64_t* start;           // [examples]: where each one's entries lie in them
  int32_t* count;           // [examples]
  int32_t* index;           // offsets in the example's memory
  float* value;             // never zero

  int64_t example_size() const { return channels * pixels; }
  int64_t kept() const { return std::accumulate(count, count + examples, int64_t{0}); }

  void set(int64_t n, int64_t at, const int32_t* indices, const int32_t* bits, int64_t size) const {
    start[n] = at;
    count[n] = size;
    std::memcpy(index + at, indices, 4 * size);
    std::memcpy(value + at, bits, 4 * size);
  }
};

struct Place {
  int32_t channel, pixel;
};

class PlaceOfIndex {
 public:
  explicit PlaceOfIndex(const Entries& entries)
      : channels_last_(entries.channels_last),
        inner_(channels_last_ ? entries.channels : entries.pixels),
        divide_(inner_) {}
  Place operator()(int32_t index) const {
    const int32_t outer = divide_(index), inner = index - outer * inner_;
    return channels_last_ ? Place{inner, outer} : Place{outer, inner};
  }

 private:
  bool channels_last_;
  int32_t inner_;
  Divider divide_;
};

// Calls work(example, thread) for each example, several to a task where they are small.
template <class Work>
void for_each_example(const Runtime& runtime, const Entries& entries, Work work) {
  const int64_t step = ceil_div(1 << 14, entries.example_size());
  runtime.for_each(ceil_div(entries.examples, step), [&](int64_t task, int64_t thread) {
    for (int64_t n = task * step; n < std::min(entries.examples, (task + 1) * step); ++n)
      work(n, thread);
  });
}

inline void to_dense(const Runtime& runtime, const Entries& entries, float* dense) {
  prefer_huge_pages(dense, entries.examples * entries.example_size());
  for_each_example(runtime, entries, [&](int64_t n, int64_t) {
    float* example = dense + n * entries.example_size();
    std::memset(example, 0, 4 * entries.example_size());
    const int64_t first = entries.start[n], end = first + entries.count[n];
    for (int64_t i = first; i < end; ++i) example[entries.index[i]] = entries.value[i];
  });
}
