// Stochastic rounding of a matrix, column by column. A vector's lanes are neighbouring columns.
#pragma once

#include "codes.h"

constexpr int kRows = 120;
constexpr int kTile = 512;  // columns of one task, whose group stays in the cache for two passes

constexpr int fields_of(int bits) { return std::min(32 / bits, 15); }

// Calls work(first row, end row, first column, end column) for each group of each tile.
template <class Work>
void each_tile(const Runtime& runtime, int64_t rows, int64_t width, Work work) {
  const int64_t tiles = ceil_div(width, kTile);
  runtime.for_each(ceil_div(rows, kRows) * tiles, [&](int64_t task, int64_t) {
    const int64_t row = task / tiles * kRows, column = task % tiles * kTile;
    work(row, std::min(rows, row + kRows), column, std::min(width, column + kTile));
  });
}

struct Extremes {
  Floats low, high, poison;  // the last is 0, or NaN after a value that is not finite

  INLINE void add(Floats values) {
    low = low < values ? low : values, high = high > values ? high : values;
    poison += values * 0.f;
  }

  INLINE Words range(int top) const {
    const Words upper = ((Words)low + ((Words)(low < 0) & 0xFFFF)) & 0xFFFF0000u;
    const Words step = (Words)((high - (Floats)upper) / float(top)) & INT32_MAX;
    return poison == 0 ? upper | (step + 0xFFFF) >> 16 : 0x7FC07FC0;  // NaN twice
  }
};

template <int kBits>
void quantize_columns(const Runtime& runtime, const float* values, int64_t rows, int64_t width,
                      Affine affine, uint32_t seed, float* codes, float* ranges) {
  constexpr int kTop = (1 << kBits) - 1, kFields = fields_of(kBits);
  each_tile(runtime, rows, width, [=](int64_t first, int64_t end, int64_t left, int64_t right) {
    Extremes extremes[kTile / kLanes];
    Floats lows[kTile / kLanes], per_steps[kTile / kLanes];
    for (Extremes& each : extremes) each = {Floats{} + INFINITY, Floats{} - INFINITY, Floats{}};
    for (int64_t row = first; row < end; row += 4)
      each_vector(left, right, [&](int64_t column, int lanes) ALWAYS_INLINE {
        Extremes found = extremes[(column - left) / kLanes];
        const Floats scale = affine.scales(column, lanes), shift = affine.shifts(column, lanes);
        UNROLL for (int i = 0; i < 4; ++i) {
          const float* at = values + std::min(row + i, end - 1) * width + column;
          found.add((load_first(at, lanes) - shift) * scale);
        }
        extremes[(column - left) / kLanes] = found;
      });
    each_vector(left, right, [&](int64_t column, int lanes) ALWAYS_INLINE {
      const int vector = (column - left) / kLanes;
      const Words range = extremes[vector].range(kTop);
      store_first(ranges + first / kRows * width + column, (Floats)range, lanes);
      const Floats per_step = 1 / (Floats)(range << 16);
      lows[vector] = (Floats)(range & 0xFFFF0000u);
      per_steps[vector] = per_step < FLT_MAX ? per_step : FLT_MAX;
    });
    for (int64_t row = first; row < end; row += kFields)
      each_vector(left, right, [&](int64_t column, int lanes) ALWAYS_INLINE {
        const int vector = (column - left) / kLanes;
        const Words counters = (Words)lane_numbers() * kGolden + seed;
        const Floats scale = affine.scales(column, lanes), shift = affine.shifts(column, lanes);
        Words packed = {};
        UNROLL for (int field = 0; field < kFields; ++field) {
          if (row + field >= end) break;
          const int64_t i = (row + field) * width + column;
          const Floats value = (load_first(values + i, lanes) - shift) * scale;
          const Floats level = (value - lows[vector]) * per_steps[vector] +
                               noise(counters + uint32_t(i) * kGolden + (Words)value);
          const Floats bounded = level < float(kTop) ? level : float(kTop);  // NaN too
          packed |= (Words) __builtin_convertvector(bounded, Ints) << field * kBits;
        }
        store_first(codes + row / kFields * width + column, (Floats)packed, lanes);
      });
  });
}

template <int kBits, class Steps>
void dequantize_columns(const Runtime& runtime, const float* codes, const float* ranges, float* out,
                        int64_t rows, int64_t width, Steps given) {
  constexpr int kTop = (1 << kBits) - 1, kFields = fields_of(kBits);
  each_tile(runtime, rows, width, [=](int64_t first, int64_t end, int64_t left, int64_t right) {
    const Steps finish = given;  // a local, which no store can alias
    Floats lows[kTile / kLanes], steps[kTile / kLanes];
    each_vector(left, right, [&](int64_t column, int lanes) ALWAYS_INLINE {
      const Words range = (Words)load_first(ranges + first / kRows * width + column, lanes);
      const Floats low = (Floats)(range & 0xFFFF0000u);
      const Floats scale = finish.affine.scales(column, lanes);
      lows[(column - left) / kLanes] = low * scale + finish.affine.shifts(column, lanes);
      steps[(column - left) / kLanes] = (Floats)(range << 16) * scale;
    });
    for (int64_t row = first; row < end; ++row) {
      const float* words = codes + row / kFields * width;
      const int shift = row % kFields * kBits;
      each_vector(left, right, [&](int64_t column, int lanes) ALWAYS_INLINE {
        const int vector = (column - left) / kLanes;
        const Ints code = (Ints)((Words)load_first(words + column, lanes) >> shift & kTop);
        const Floats value = lows[vector] + __builtin_convertvector(code, Floats) * steps[vector];
        const Floats gains = finish.gain ? load_first(finish.gain + column, lanes) : Floats{} + 1;
        const int64_t i = row * width + column;
        store_first(out + i, finish.rest(value, gains, i, lanes), lanes);
      });
    }
  });
}

// Calls work(bits as a constant).
template <class Work>
void with_bits(int64_t bits, Work work) {
  switch (bits) {
    case 2: return work(std::integral_constant<int, 2>());
    case 4: return work(std::integral_constant<int, 4>());
    case 5: return work(std::integral_constant<int, 5>());
    case 6: return work(std::integral_constant<int, 6>());
    default: return work(std::integral_constant<int, 8>());
  }
}
