// The gradients that take one entry at a time, without vectors: dL/db, and those of a grouped
// convolution, where an entry meets too few input channels to fill one.
#pragma once

#include "convolution.h"
#include "entries.h"

// Calls add(example, sums) for each example, and leaves the total in `out`. The partial sums are
// the same for any number of threads.
template <class Add>
void sum_over_examples(const Runtime& runtime, int64_t examples, int64_t size, float* out,
                       Add add) {
  constexpr int64_t kMostParts = 16, kMostSums = 1 << 22;
  const int64_t pitch = ceil_div(size, 8) * 8;
  const int64_t parts = std::min({examples, kMostParts, ceil_div(kMostSums, pitch + 1)});
  double* sums = runtime.allocate<double>(parts * pitch);
  runtime.for_each(parts, [&](int64_t part, int64_t) {
    std::fill_n(sums + part * pitch, size, 0.0);
    for (int64_t n = examples * part / parts; n < examples * (part + 1) / parts; ++n)
      add(n, sums + part * pitch);
  });
  for (int64_t part = 1; part < parts; ++part)
    for (int64_t i = 0; i < size; ++i) sums[i] += sums[part * pitch + i];
  std::copy_n(sums, size, out);
}

template <class Visit>
INLINE void for_each_entry(const Entries& entries, int64_t n, Visit visit) {
  const PlaceOfIndex place_of(entries);
  const int32_t* index = entries.index + entries.start[n];
  const float* value = entries.value + entries.start[n];
  for (int64_t i = 0, count = entries.count[n]; i < count; ++i) visit(place_of(index[i]), value[i]);
}

inline void bias_grad(const Runtime& runtime, const Entries& entries, float* out) {
  sum_over_examples(runtime, entries.examples, entries.channels, out, [&](int64_t n, double* sum) {
    for_each_entry(entries, n, [=](Place place, float value) { sum[place.channel] += value; });
  });
}

// The products that an entry of a grouped convolution is in: one for each weight of its filter.
class Products {
 public:
  Products(const Runtime& runtime, const Entries& entries, const Convolution& conv)
      : entries_(entries),
        conv_(conv),
        size_(conv.group_width() * conv.taps()),
        offsets_(runtime.allocate<int64_t>(size_)),
        shifts_(runtime.allocate<Shift>(size_)) {
    const Planes image = conv.image(conv.input, 0), filter = conv.filter(conv.weight, 0);
    for (int64_t c = 0; c < conv.group_width(); ++c)
      for (int64_t tap = 0; tap < conv.taps(); ++tap) {
        const int64_t w = filter.offset(c, tap);
        shifts_[w] = {tap / conv.columns.kernel * conv.rows.dilation,
                      tap % conv.columns.kernel * conv.columns.dilation};
        offsets_[w] = image.offset(c, shifts_[w].rows * conv.columns.input + shifts_[w].columns);
      }
  }

  // Calls visit(place in the example's x, place in W, value) for each product of an example.
  template <class Visit>
  void for_each(int64_t example, Visit visit) const {
    size_ == 9 ? walk<9>(example, visit) : walk<0>(example, visit);  // 9: depthwise 3×3
  }

 private:
  struct Shift {
    int64_t rows, columns;
  };

  template <int kSize, class Visit>
  void walk(int64_t example, Visit visit) const {
    const Axis rows = conv_.rows, columns = conv_.columns;
    const Planes image = conv_.image(conv_.input, 0);
    const int64_t width = conv_.group_width(), size = kSize ? kSize : size_;
    const int64_t last_top = rows.input - rows.reach(), last_left = columns.input - columns.reach();
    const int64_t* const offsets = offsets_;
    const Divider row_of(columns.output), group_of(entries_.channels / conv_.groups);
    for_each_entry(entries_, example, [&](Place place, float value) ALWAYS_INLINE {
      const int64_t row = row_of(place.pixel), top = rows.source(row, 0);
      const int64_t left = columns.source(place.pixel - row * columns.output, 0);
      const int64_t x = image.offset(group_of(place.channel) * width, top * columns.input + left);
      const int64_t w = place.channel * size;
      if ((top | left | (last_top - top) | (last_left - left)) >= 0) {
        UNROLL for (int64_t i = 0; i < size; ++i) visit(x + offsets[i], w + i, value);
        return;
      }
      for (int64_t i = 0; i < size; ++i)
        if (uint64_t(top + shifts_[i].rows) < uint64_t(rows.input) &&
            uint64_t(left + shifts_[i].columns) < uint64_t(columns.input))
          visit(x + offsets[i], w + i, value);
    });
  }

  const Entries& entries_;
  const Convolution& conv_;
  const int64_t size_;      // of a filter
  int64_t* const offsets_;  // in x, from the first tap of the group's first channel
  Shift* const shifts_;
};

inline void grouped_input_grad(const Runtime& runtime, const Entries& entries,
                               const Convolution& conv) {
  const Products products(runtime, entries, conv);
  runtime.for_each(entries.examples, [&](int64_t n, int64_t) {
    float* const grad = conv.image(conv.input_grad, n).data;
    const float* const weight = conv.weight;
    std::fill_n(grad, conv.in_channels * conv.input_pixels(), 0.0f);
    products.for_each(n, [=](int64_t x, int64_t w, float value) { grad[x] += value * weight[w]; });
  });
}

inline void grouped_weight_grad(const Runtime& runtime, const Entries& entries,
                                const Convolution& conv) {
  const Products products(runtime, entries, conv);
  const int64_t size = entries.channels * conv.group_width() * conv.taps();
  sum_over_examples(runtime, entries.examples, size, conv.weight_grad, [&](int64_t n, double* sum) {
    const float* const input = conv.image(conv.input, n).data;
    products.for_each(n, [=](int64_t x, int64_t w, float value) { sum[w] += value * input[x]; });
  });
}
