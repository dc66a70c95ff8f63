// The two gradients of a 1×1 convolution on contiguous images, as products of matrices.
// The right operand is copied, a panel at a time, and the left is read where it lies.
#pragma once

#include "blocks.h"

constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
constexpr int kPanelWidth = kTileVectors * kLanes, kPanelDepth = 128;
constexpr int kTaskPanels = 4, kTaskRows = 256;

using Panel = float[kPanelDepth][kPanelWidth];

template <class T>
struct Matrix {
  T* first;
  int64_t stride;

  INLINE T* operator[](int64_t row) const { return first + row * stride; }
};

// out = left · panel, or out += that. Only the last vector of a row may be partly used.
template <int kVectors>
void multiply_tiles(Matrix<const float> left, const Panel& panel, Matrix<float> out, int64_t rows,
                    int depth, int width, bool adds) {
  for (int64_t row = 0; row < rows; row += kTileRows) {
    const float* factors[kTileRows];
    Floats sums[kTileRows][kVectors] = {};
    UNROLL for (int i = 0; i < kTileRows; ++i) {
      const int64_t inside = std::min(row + i, rows - 1);
      factors[i] = left[inside];
      for (int j = 0; j < width; j += 16) __builtin_prefetch(out[inside] + j, 1);
    }
    const float* next = left[std::min(row + kTileRows, rows - 1)];
    for (int first = 0; first < depth; first += 16) {
      UNROLL for (int i = 0; i < kTileRows; ++i) __builtin_prefetch(next + i * left.stride + first);
      for (int k = first; k < std::min(depth, first + 16); ++k)
        UNROLL for (int i = 0; i < kTileRows; ++i)
          UNROLL for (int j = 0; j < kVectors; ++j)
            sums[i][j] += factors[i][k] * load(panel[k] + j * kLanes);
    }
    UNROLL for (int i = 0; i < kTileRows; ++i)
      UNROLL for (int j = 0; j < kVectors; ++j) {
        if (row + i >= rows) break;
        float* at = out[row + i] + j * kLanes;
        const int lanes = j + 1 < kVectors ? kLanes : width - j * kLanes;
        store_first(at, adds ? sums[i][j] + load_first(at, lanes) : sums[i][j], lanes);
      }
  }
}

template <int kVectors = kTileVectors>
void multiply(Matrix<const float> left, const Panel& panel, Matrix<float> out, int64_t rows,
              int depth, int width, bool adds) {
  if constexpr (kVectors > 1)
    if (width <= (kVectors - 1) * kLanes)
      return multiply<kVectors - 1>(left, panel, out, rows, depth, width, adds);
  multiply_tiles<kVectors>(left, panel, out, rows, depth, width, adds);
}

inline void copy_panel(Matrix<const float> from, int depth, int width, Panel& panel) {
  for (int k = 0; k < depth; ++k)
    each_vector(0, width, [&](int64_t j, int lanes) ALWAYS_INLINE {
      __builtin_prefetch(from[k] + j + kPanelWidth, 0, 2);
      store(panel[k] + j, load_first(from[k] + j, lanes));
    });
}

inline void transpose_panel(Matrix<const float> from, int depth, int width, Panel& panel) {
  for (int j = 0; j < width; j += kLanes)
    each_vector(0, depth, [&](int64_t k, int lanes) ALWAYS_INLINE {
      Floats square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i)
        square[i] = load_first(from[std::min(j + i, width - 1)] + k, lanes);
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i) store(panel[k + i] + j, square[i]);
    });
}

struct Pointwise {
  const float* grad;  // examples × outputs × pixels
  int64_t examples, outputs, inputs, pixels;

  // `weight` is inputs × outputs.
  void input_grad(const Runtime& runtime, const float* weight, float* out, bool adds) const {
    // A task takes neighbouring panels, which it can prefetch, unless that leaves threads idle.
    const int64_t each = examples * pixels / kPanelWidth / (4 * runtime.threads);
    const int64_t span = std::clamp<int64_t>(each, 1, kTaskPanels) * kPanelWidth;
    const int64_t spans = ceil_div(pixels, span);
    runtime.for_each(examples * spans, [&](int64_t task, int64_t) {
      const int64_t example = task / spans, start = task % spans * span;
      alignas(64) Panel panel;
      for (int64_t pixel = start; pixel < std::min(pixels, start + span); pixel += kPanelWidth)
        for (int64_t k = 0; k < outputs; k += kPanelDepth) {
          const int depth = std::min<int64_t>(kPanelDepth, outputs - k);
          const int width = std::min<int64_t>(kPanelWidth, pixels - pixel);
          copy_panel({grad + (example * outputs + k) * pixels + pixel, pixels}, depth, width,
                     panel);
          multiply({weight + k, outputs}, panel, {out + example * inputs * pixels + pixel, pixels},
                   inputs, depth, width, adds || k);
        }
    });
  }

  // Adds to `sums`, which is shares × outputs × inputs. Each share has its own pixels, so that a
  // small weight still gives every thread work.
  void weight_grad(const Runtime& runtime, const float* x, float* sums, int64_t shares) const {
    const int64_t across = ceil_div(inputs, kPanelWidth), down = ceil_div(outputs, kTaskRows);
    const int64_t per_example = ceil_div(pixels, kPanelDepth), panels = examples * per_example;
    runtime.for_each(shares * down * across, [&](int64_t task, int64_t) {
      const int64_t column = task % across * kPanelWidth, row = task / across % down * kTaskRows;
      const int64_t share = task / across / down;
      const int64_t rows = std::min<int64_t>(kTaskRows, outputs - row);
      const int width = std::min<int64_t>(kPanelWidth, inputs - column);
      alignas(64) Panel panel;
      for (int64_t i = panels * share / shares; i < panels * (share + 1) / shares; ++i) {
        const int64_t example = i / per_example, pixel = i % per_example * kPanelDepth;
        const int depth = std::min<int64_t>(kPanelDepth, pixels - pixel);
        transpose_panel({x + (example * inputs + column) * pixels + pixel, pixels}, depth, width,
                        panel);
        multiply({grad + (example * outputs + row) * pixels + pixel, pixels}, panel,
                 {sums + (share * outputs + row) * inputs + column, inputs}, rows, depth, width,
                 true);
      }
    });
  }
};
