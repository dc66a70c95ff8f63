// How the pass for dL/dx is cut into pieces that fit the registers and the caches.
#pragma once

#include "convolution.h"
#include "entries.h"

namespace input_grad {

constexpr int kMostSlots = 12, kMostVectors = 8;
constexpr int64_t kTileBytes = 256 << 10, kSpanBytes = 20 << 10, kLargestSpanBytes = 256 << 10;
// Fewer entries in a run, or for a filter in a tile, do not pay for adding or loading its slots.
constexpr int64_t kEntriesPerRun = 12, kEntriesPerFilter = 128;

// The order of every sum follows from the passes and spans, which ignore the number of threads.
struct Plan {
  int64_t vectors, blocks;        // a block is some vectors of input channels
  int64_t tap_rows, tap_columns;  // of one pass: the filter's whole side, or 1
  int64_t slots, span, spans;
  int64_t halo_rows, halo_columns;  // around each image in a tile, for the taps that miss it
  int64_t pitch;                    // pixels from row to row in a tile
  int64_t images, band_rows;        // examples and input rows in a tile
  int64_t groups, bands;            // tiles along the examples and along the rows

  Plan(const Convolution& conv, const Entries& entries, int64_t threads) {
    const Axis &rows = conv.rows, &columns = conv.columns;
    const int64_t all_vectors = ceil_div(conv.in_channels, kLanes);
    blocks = ceil_div(all_vectors, kMostVectors);
    vectors = ceil_div(all_vectors, blocks);
    tap_columns = vectors * columns.kernel <= kMostSlots ? columns.kernel : 1;
    tap_rows = vectors * conv.taps() <= kMostSlots ? rows.kernel : 1;
    slots = vectors * tap_rows * tap_columns;
    halo_rows = (tap_rows - 1) * rows.dilation;
    halo_columns = (tap_columns - 1) * columns.dilation;

    const int64_t sparsity =
        entries.examples * entries.example_size() / std::max<int64_t>(entries.kept(), 1);
    const int64_t filter_bytes = slots * sizeof(Floats);
    span = std::clamp(kEntriesPerRun * sparsity, kSpanBytes / filter_bytes,
                      kLargestSpanBytes / filter_bytes);
    spans = ceil_div(entries.channels, span);
    span = ceil_div(entries.channels, spans);

    const int64_t pixels =
        std::min({kTileBytes / int64_t(vectors * sizeof(Floats)),
                  kEntriesPerFilter * sparsity * ceil_div(conv.input_pixels(), entries.pixels),
                  ceil_div(entries.examples * conv.input_pixels(), ceil_div(4 * threads, blocks))});
    groups = ceil_div(entries.examples, std::max<int64_t>(pixels / conv.input_pixels(), 1));
    images = ceil_div(entries.examples, groups);
    bands = ceil_div(rows.input, std::max<int64_t>(pixels / columns.input, 1));
    band_rows = ceil_div(rows.input, bands);
    pitch = columns.input + halo_columns;
  }

  int64_t image_pitch() const { return (band_rows + halo_rows) * pitch; }
  int64_t margin() const { return halo_rows * pitch + halo_columns; }
  int64_t tile_size() const { return (margin() + images * image_pitch()) * vectors; }
};

}  // namespace input_grad
