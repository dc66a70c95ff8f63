// A flat array cut into blocks of a fixed size, and those into tasks for the threads.
#pragma once

#include "runtime.h"
#include "simd.h"

using Words = uint32_t __attribute__((vector_size(4 * kLanes), may_alias));

constexpr int64_t kTaskValues = 1 << 15;

// Calls work(start, lanes in use). The whole vectors get a constant, and so need no mask.
template <class Work>
INLINE void each_vector(int64_t start, int64_t end, Work work) {
  for (; start + kLanes <= end; start += kLanes) work(start, kLanes);
  if (start < end) work(start, int(end - start));
}

// Calls work(start, end) for each task.
template <class Work>
void each_task(const Runtime& runtime, int64_t count, Work work) {
  runtime.for_each(ceil_div(count, kTaskValues), [&](int64_t task, int64_t) {
    work(task * kTaskValues, std::min(count, (task + 1) * kTaskValues));
  });
}

// Calls work(start, values) for each whole block. The last is filled up with its last value.
template <int kBlock, class Work>
void read_blocks(const Runtime& runtime, const float* values, int64_t count, Work work) {
  each_task(runtime, count, [&](int64_t start, int64_t end) {
    for (; start + kBlock <= end; start += kBlock) work(start, values + start);
    if (start == end) return;
    float last[kBlock];
    std::fill(std::copy(values + start, values + end, last), last + kBlock, values[end - 1]);
    work(start, last);
  });
}
