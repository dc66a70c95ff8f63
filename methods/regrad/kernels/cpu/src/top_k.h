// Exact top-k by magnitude. A sample gives a bound just below the k-th largest, one pass collects
// what reaches it, and bisection finds the cut among those few candidates.
#pragma once

#include <cmath>
#include <numeric>

#include "candidates.h"
#include "entries.h"
#include "planes.h"
#include "runtime.h"

enum Scope : int64_t { kExample, kMap, kChannel };

// A bound that exactly k values reach or, if ties forbid that, the key of the k-th largest.
// At least k reach `low`. The values are followed by a vector of zeros.
inline int32_t find_cut(const int32_t* bits, int64_t size, int64_t k, int32_t low) {
  Ints tops = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Ints keys = load<Ints>(bits + i) & 0x7fffffff;
    tops = keys > tops ? keys : tops;
  }
  int32_t high = low;  // nothing above it can be the cut
  for (int lane = 0; lane < kLanes; ++lane) high = std::max(high, key_of(tops[lane]));
  while (low < high) {
    const int32_t middle = high - (high - low) / 2;
    int64_t reached = 0;
    for (int64_t i = 0; i < size; i += kLanes)
      reached += __builtin_popcount(reaching(load<Ints>(bits + i), middle));
    if (reached == k) return middle;
    if (reached > k)
      low = middle;
    else
      high = middle - 1;
  }
  return low;
}

// A bound that, almost surely, a little over k values reach.
inline int32_t estimate_bound(const float* data, int64_t size, int64_t k) {
  constexpr int64_t kMostSamples = 1024;
  const int64_t samples = std::min(size / 16, kMostSamples);
  const double expected = double(k) / size * samples;
  const int64_t rank = expected + 3 * std::sqrt(expected) + 2;
  if (samples < 32 || rank >= samples) return 1;
  int32_t sample[kMostSamples + kLanes];
  for (int64_t i = 0; i < samples; ++i) sample[i] = load<int32_t>(data + scattered(i, size));
  store(sample + samples, Ints{});
  return std::max(1, find_cut(sample, samples, rank, 0));
}

// Leaves in `found` the k largest of `data`, without zeros, in memory order.
// logical(index) gives the order that breaks ties; `spare` has room for `size` numbers.
template <class Logical>
void largest(const float* data, int64_t size, int64_t k, Candidates& found, int32_t* spare,
             Logical logical) {
  int32_t bound = estimate_bound(data, size, k);
  found.collect(data, size, bound);
  if (found.count < k && bound > 1) found.collect(data, size, bound = 1);
  if (found.count <= k) return;
  const int32_t cut = find_cut(found.bits, found.count, k, bound);
  found.drop_below(cut);
  if (found.count == k) return;

  int64_t tied = 0;
  for (int64_t i = 0; i < found.count; ++i)
    if (key_of(found.bits[i]) == cut) spare[tied++] = logical(found.index[i]);
  int32_t* first_out = spare + tied - (found.count - k);
  std::nth_element(spare, first_out, spare + tied);
  int64_t kept = 0;
  for (int64_t i = 0; i < found.count; ++i)
    if (key_of(found.bits[i]) > cut || logical(found.index[i]) < *first_out) {
      found.index[kept] = found.index[i];
      found.bits[kept++] = found.bits[i];
    }
  found.count = kept;
}

inline void top_k_of_examples(const Runtime& runtime, float* grad, int64_t k, const Entries& out) {
  const int64_t size = out.example_size(), room = size + kLanes;
  const PerThread<int32_t> index(runtime, room), bits(runtime, room), spare(runtime, size);
  const PlaceOfIndex place_of(out);
  for_each_example(runtime, out, [&](int64_t n, int64_t thread) {
    Candidates found{index[thread], bits[thread]};
    largest(grad + n * size, size, k, found, spare[thread], [&](int32_t i) {
      const Place place = place_of(i);
      return int32_t(place.channel * out.pixels + place.pixel);
    });
    out.set(n, n * k, found.index, found.bits, found.count);
  });
}

inline void top_k_of_maps(const Runtime& runtime, float* grad, int64_t k, const Entries& out) {
  const int64_t pixels = out.pixels, room = pixels + kLanes;
  const int64_t pitch = (ceil_div(pixels, kLanes) | 1) * kLanes;  // odd, to spread over cache sets
  const PerThread<int32_t> index(runtime, room), bits(runtime, room), spare(runtime, pixels);
  const PerThread<float> transposed(runtime, kLanes * pitch);
  for_each_example(runtime, out, [&](int64_t n, int64_t thread) {
    const Planes example =
        Planes::of(grad + n * out.example_size(), out.channels, pixels, out.channels_last);
    int64_t next = out.start[n] = n * out.channels * k;
    for (int64_t first = 0; first < out.channels; first += kLanes) {
      const int channels = std::min<int64_t>(kLanes, out.channels - first);
      Planes maps = example.from(first, 0);
      if (maps.position_stride != 1) {
        const Planes source = maps;
        maps = Planes{transposed[thread], pitch, 1};
        maps.write(channels, pixels,
                   [&](int64_t p) { return load_first(source.from(0, p).data, channels); });
      }
      for (int c = 0; c < channels; ++c) {
        Candidates found{index[thread], bits[thread]};
        largest(maps.from(c, 0).data, pixels, k, found, spare[thread], [](int32_t i) { return i; });
        const int32_t start = (first + c) * example.channel_stride, step = example.position_stride;
        for (int64_t i = 0; i < found.count; ++i)
          out.index[next + i] = start + found.index[i] * step;
        std::memcpy(out.value + next, found.bits, 4 * found.count);
        next += found.count;
      }
    }
    out.count[n] = next - out.start[n];
  });
}

// Each channel's sum of magnitudes. Doubles make equal channels tie in either layout.
inline double* channel_sizes(const Runtime& runtime, const float* grad, const Entries& shape) {
  const int64_t channels = shape.channels, pixels = shape.pixels;
  const int64_t parts = std::clamp<int64_t>(shape.examples * shape.example_size() >> 15, 1, 32);
  double* sums = runtime.allocate<double>(parts * channels);
  runtime.for_each(parts, [&](int64_t part, int64_t) {
    double* __restrict sum = sums + part * channels;
    std::fill_n(sum, channels, 0.0);
    for (int64_t n = shape.examples * part / parts; n < shape.examples * (part + 1) / parts; ++n) {
      const float* example = grad + n * shape.example_size();
      if (shape.channels_last) {
        for (int64_t p = 0; p < pixels; ++p)
          for (int64_t c = 0; c < channels; ++c) sum[c] += std::fabs(example[p * channels + c]);
        continue;
      }
      for (int64_t c = 0; c < channels; ++c)
        sum[c] +=
            sum_in_double(example + c * pixels, pixels, [](double v) { return std::fabs(v); });
    }
  });
  for (int64_t c = 0; c < channels; ++c) {
    for (int64_t part = 1; part < parts; ++part) sums[c] += sums[part * channels + c];
    if (std::isnan(sums[c])) sums[c] = INFINITY;
  }
  return sums;
}

inline void top_k_of_channels(const Runtime& runtime, float* grad, int64_t k, const Entries& out) {
  const double* size = channel_sizes(runtime, grad, out);
  int32_t* kept = runtime.allocate<int32_t>(out.channels);
  std::iota(kept, kept + out.channels, 0);
  std::nth_element(kept, kept + k, kept + out.channels, [&](int32_t a, int32_t b) {
    return size[a] != size[b] ? size[a] > size[b] : a < b;
  });
  std::sort(kept, kept + k);
  for_each_example(runtime, out, [&](int64_t n, int64_t) {
    const float* example = grad + n * out.example_size();
    int64_t next = out.start[n] = n * out.pixels * k;
    auto take = [&](int32_t index) {
      out.index[next] = index;
      out.value[next] = example[index];
      next += example[index] != 0;
    };
    if (out.channels_last)
      for (int64_t p = 0; p < out.pixels; ++p)
        for (int64_t i = 0; i < k; ++i) take(p * out.channels + kept[i]);
    else
      for (int64_t i = 0; i < k; ++i)
        for (int64_t p = 0; p < out.pixels; ++p) take(kept[i] * out.pixels + p);
    out.count[n] = next - out.start[n];
  });
}
