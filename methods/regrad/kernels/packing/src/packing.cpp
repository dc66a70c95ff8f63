// The C interface that ../cpu.py calls, with arguments that it has checked.

#include "bitmaps.h"
#include "codes.h"
#include "columns.h"
#include "pointwise.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT int regrad_quantize(const Runtime* runtime, const float* values, int64_t count,
                           const Affine* affine, int64_t bits, int64_t seed, uint32_t* codes,
                           Range* ranges) {
  const auto run = bits == 2 ? quantize<2> : bits == 4 ? quantize<4> : quantize<8>;
  return status_of([&] { run(*runtime, values, count, *affine, seed, codes, ranges); });
}

EXPORT int regrad_dequantize(const Runtime* runtime, const uint32_t* codes, const Range* ranges,
                             int64_t bits, float* out, int64_t count, const Finish* finish) {
  return status_of([&] {
    with_steps(*finish, [&](auto steps) {
      using Known = decltype(steps);
      const auto run = bits == 2   ? dequantize<2, Known>
                       : bits == 4 ? dequantize<4, Known>
                                   : dequantize<8, Known>;
      run(*runtime, codes, ranges, out, count, steps);
    });
  });
}

// The words are typed as floats, for the sake of `load_first` and `store_first`.
EXPORT int regrad_quantize_columns(const Runtime* runtime, const float* values, int64_t rows,
                                   int64_t width, const Affine* affine, int64_t bits, int64_t seed,
                                   float* codes, float* ranges) {
  return status_of([&] {
    with_bits(bits, [&](auto known) {
      quantize_columns<known()>(*runtime, values, rows, width, *affine, seed, codes, ranges);
    });
  });
}

EXPORT int regrad_dequantize_columns(const Runtime* runtime, const float* codes,
                                     const float* ranges, int64_t bits, float* out, int64_t rows,
                                     int64_t width, const Finish* finish) {
  return status_of([&] {
    with_bits(bits, [&](auto known) {
      with_steps(*finish, [&](auto steps) {
        constexpr int kBits = decltype(known)::value;
        dequantize_columns<kBits>(*runtime, codes, ranges, out, rows, width, steps);
      });
    });
  });
}

EXPORT int regrad_mark(const Runtime* runtime, const float* values, int64_t count, double low,
                       double high, uint32_t* bitmap) {
  const auto inside = [low = float(low), high = float(high)](Floats x) {
    return ~((x <= low) | (x >= high));
  };
  return status_of([&] { mark(*runtime, values, count, bitmap, inside); });
}

EXPORT int regrad_select(const Runtime* runtime, const uint32_t* bitmap, const float* values,
                         float* out, int64_t count) {
  return status_of([&] { select(*runtime, bitmap, values, out, count); });
}

EXPORT int regrad_mark_largest(const Runtime* runtime, const float* values, int64_t count,
                               int64_t k, uint32_t* bitmap, int64_t* marked) {
  return status_of([&] {
    float* scratch = runtime->allocate<float>(count + kLanes);
    const int32_t cut = std::max(kth_largest(values, count, k, scratch), 1);
    mark(*runtime, values, count, bitmap, [cut](Floats x) { return magnitude(x) >= cut; });
    *marked = marked_in(bitmap, 0, count);
  });
}

EXPORT int regrad_gather(const Runtime* runtime, const uint32_t* bitmap, const float* values,
                         int64_t count, float* kept) {
  return status_of([&] { gather(*runtime, bitmap, values, count, kept); });
}

EXPORT int regrad_scatter(const Runtime* runtime, const uint32_t* bitmap, const float* kept,
                          int64_t kept_count, float* out, int64_t count) {
  return status_of([&] { scatter(*runtime, bitmap, kept, kept_count, out, count); });
}

EXPORT int regrad_pointwise_input_grad(const Runtime* runtime, const Pointwise* op,
                                       const float* weight, float* out, int64_t adds) {
  return status_of([&] { op->input_grad(*runtime, weight, out, adds); });
}

EXPORT int regrad_pointwise_weight_grad(const Runtime* runtime, const Pointwise* op, const float* x,
                                        float* sums, int64_t shares) {
  return status_of([&] { op->weight_grad(*runtime, x, sums, shares); });
}

EXPORT int regrad_prefer_huge_pages(const Runtime*, float* fresh, int64_t bytes) {
  return status_of([&] { prefer_huge_pages(fresh, bytes / sizeof(float)); });
}
