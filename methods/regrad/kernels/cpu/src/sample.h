// Sampling by size: each channel keeps a running sum of value / cut in fixed point, and an entry
// is kept, as ±cut, where that sum passes a whole number. Larger entries are kept as they are.
#pragma once

#include <cmath>

#include "candidates.h"
#include "entries.h"
#include "planes.h"
#include "runtime.h"

struct Draw {
  double cut;
  int64_t run_examples;
  const int32_t* starts;  // [runs, channels]
  int64_t total;          // the answer: the entries kept. Nothing is valid if they exceed the room
};

// One example. `sums` holds each channel's running sum, and has room for a vector past the end.
inline Candidates sample_example(const Planes example, const int32_t channels, const int32_t pixels,
                                 const float cut, int32_t* const sums, Candidates found) {
  constexpr int32_t kUnit = 1 << 24;
  const int32_t cut_key = load<int32_t>(&cut);
  auto step = [&](Ints& sum, Ints indices, Floats value) ALWAYS_INLINE {
    const Ints key = (Ints)value & 0x7fffffff;
    const Floats small = key < cut_key ? value / cut : 0;
    sum += round_to_even(small * float(kUnit));
    const unsigned crossed = lanes_at_least(sum & kUnit, 1);  // set below 0, too
    sum &= kUnit - 1;
    const Ints scaled = ((Ints)value & INT32_MIN) | (key < cut_key ? cut_key : key);
    found.append(indices, scaled, crossed | lanes_at_least(key, std::max(cut_key, 1)));
  };
  if (example.channel_stride == 1) {  // in memory order, which the pass for dL/dx need not sort
    for (int32_t row = 0; row < pixels * channels; row += channels)
      for (int32_t first = 0; first < channels; first += kLanes) {
        prefetch_ahead(example.data + row + first);
        Ints sum = load<Ints>(sums + first);
        step(sum, row + first + lane_numbers(),
             load_first(example.data + row + first, std::min(kLanes, channels - first)));
        store(sums + first, sum);
      }
    return found;
  }
  for (int32_t first = 0; first < channels; first += kLanes) {
    Ints sum = load<Ints>(sums + first);
    const Ints indices = (first + lane_numbers()) * pixels;
    example.from(first, 0).read(std::min(kLanes, channels - first), pixels,
                                [&](int32_t pixel, Floats value)
                                    ALWAYS_INLINE { step(sum, indices + pixel, value); });
    store(sums + first, sum);
  }
  return found;
}

inline void sample(const Runtime& runtime, float* grad, Draw& draw, const Entries& out) {
  const int64_t size = out.example_size();
  const PerThread<int32_t> index(runtime, size + kLanes), bits(runtime, size + kLanes);
  const PerThread<int32_t> sums(runtime, out.channels + kLanes);
  std::atomic<int64_t> total{0};
  runtime.for_each(ceil_div(out.examples, draw.run_examples), [&](int64_t run, int64_t thread) {
    int32_t* const sum_of = sums[thread];
    std::fill_n(std::copy_n(draw.starts + run * out.channels, out.channels, sum_of), kLanes, 0);
    const int64_t end = std::min(out.examples, (run + 1) * draw.run_examples);
    for (int64_t n = run * draw.run_examples; n < end; ++n) {
      const Planes example =
          Planes::of(grad + n * size, out.channels, out.pixels, out.channels_last);
      const Candidates found = sample_example(example, out.channels, out.pixels, draw.cut, sum_of,
                                              {index[thread], bits[thread]});
      const int64_t start = total.fetch_add(found.count);
      if (start + found.count <= out.room) out.set(n, start, found.index, found.bits, found.count);
    }
  });
  draw.total = total;
}

// Each position's L2 norm over the channels. Squares in float would underflow.
inline void position_norms(const Runtime& runtime, float* grad, const Entries& shape,
                           float* norms) {
  const int64_t channels = shape.channels, pixels = shape.pixels;
  const PerThread<double> squares(runtime, pixels);
  for_each_example(runtime, shape, [&](int64_t n, int64_t thread) {
    const float* example = grad + n * shape.example_size();
    double* __restrict sum = squares[thread];
    std::fill_n(sum, pixels, 0.0);
    if (shape.channels_last)
      for (int64_t p = 0; p < pixels; ++p)
        sum[p] = sum_in_double(example + p * channels, channels, [](double v) { return v * v; });
    else
      for (int64_t c = 0; c < channels; ++c)
        for (int64_t p = 0; p < pixels; ++p)
          sum[p] += double(example[c * pixels + p]) * example[c * pixels + p];
    for (int64_t p = 0; p < pixels; ++p) norms[n * pixels + p] = std::sqrt(sum[p]);
  });
}

// From a sample of the norms to all channels of those positions, scaled as their norms were.
inline void expand_positions(const Runtime& runtime, float* grad, const float* norms,
                             const Entries& positions, const Entries& out) {
  for_each_example(runtime, out, [&](int64_t n, int64_t) {
    const Planes example =
        Planes::of(grad + n * out.example_size(), out.channels, out.pixels, out.channels_last);
    int64_t next = out.start[n] = positions.start[n] * out.channels;
    for (int64_t i = positions.start[n]; i < positions.start[n] + positions.count[n]; ++i) {
      const int64_t pixel = positions.index[i];
      const float norm = norms[n * out.pixels + pixel];
      const float scale = std::isfinite(norm) ? positions.value[i] / norm : 1;
      for (int64_t c = 0; c < out.channels; ++c) {
        const int64_t index = example.offset(c, pixel);
        out.index[next] = index;
        out.value[next] = example.data[index] * scale;
        next += example.data[index] != 0;
      }
    }
    out.count[n] = next - out.start[n];
  });
}
