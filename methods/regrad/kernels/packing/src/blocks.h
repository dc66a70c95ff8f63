// A flat array cut into blocks of a fixed size, and those into tasks for the threads.
#pragma once

#include "runtime.h"
#include "simd.h"

using Words = uint32_t __attribute__((vector_size(4 * kLanes), may_alias));

constexpr int64_t kTaskValues = 1 << 15;

// Calls work(start, values) for each whole block. The last is filled up with its last value.
template <int kBlock, class Work>
void read_blocks(const Runtime& runtime, const float* values, int64_t count, Work work) {
  runtime.for_each(ceil_div(count, kTaskValues), [&](int64_t task, int64_t) {
    const int64_t end = std::min(count, (task + 1) * kTaskValues);
    int64_t start = task * kTaskValues;
    for (; start + kBlock <= end; start += kBlock) work(start, values + start);
    if (start == end) return;
    float last[kBlock];
    std::fill(std::copy(values + start, values + end, last), last + kBlock, values[end - 1]);
    work(start, last);
  });
}

// Calls work(start, out) to fill each whole block. Of the last, only what fits is written.
template <int kBlock, class Work>
void write_blocks(const Runtime& runtime, float* out, int64_t count, Work work) {
  runtime.for_each(ceil_div(count, kTaskValues), [&](int64_t task, int64_t) {
    const int64_t end = std::min(count, (task + 1) * kTaskValues);
    int64_t start = task * kTaskValues;
    for (; start + kBlock <= end; start += kBlock) work(start, out + start);
    if (start == end) return;
    float last[kBlock];
    work(start, last);
    std::copy(last, last + (end - start), out + start);
  });
}
