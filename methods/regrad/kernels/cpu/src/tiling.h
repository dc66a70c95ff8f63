// How a convolution's backward pass is cut into pieces that fit the caches.
//
// A block is a few input channels: one vector, or several if the filter has few taps. A tile is one
// block of a band of rows, or of several small images, with its zero padding written out. Rows and
// images share their padding: reading past the end of one lands in the padding of the next.
// Nothing here depends on the number of threads, so neither does any rounding.
#pragma once

#include "entries.h"
#include "runtime.h"
#include "simd.h"

struct Axis {
  int64_t input, output, kernel, stride, padding, dilation;
  int64_t reach() const { return (kernel - 1) * dilation + 1; }
};

struct Convolution {
  int64_t in_channels;
  Axis rows, columns;
  int64_t input_channels_last, weight_channels_last;  // each gradient is laid out like its tensor
  float *input, *weight;
  float *input_grad, *weight_grad, *bias_grad;  // null where not wanted

  int64_t taps() const { return rows.kernel * columns.kernel; }
  int64_t input_pixels() const { return rows.input * columns.input; }
};

// A slot is one vector of a filter: a tap of a block. This many stay in registers at a time.
constexpr int kMostSlots = 9;
// A tile, and a task's filters with their gradients, share the L2 cache. Tiles small enough for L1
// are slower: a filter meets too few entries in them to pay for being loaded.
constexpr int64_t kTileBytes = 160 << 10, kFilterBytes = 400 << 10;
// Each chunk packs the filters and sums a dL/dW of its own, which pays only with enough entries.
constexpr int64_t kEntriesPerFilter = 200;
constexpr int64_t kFewestTasks = 16, kMostChunks = 64;

struct Tiling {
  int64_t vectors, slots, blocks;  // vectors and slots in a block; blocks in all
  int64_t cell;                    // vectors for each of those in a tile: x, dL/dx, or both
  int64_t pitch, image_pitch;      // pixels from row to row and from image to image in a tile
  int64_t tile_pixels;
  int64_t images, band_rows;            // examples and output rows in a tile
  int64_t groups, bands;                // tiles along the examples and along the rows
  int64_t task_blocks, ranges, chunks;  // a task is a range of blocks over a chunk of the groups

  Tiling(const Convolution& conv, const Entries& entries, int64_t kept) {
    const Axis &rows = conv.rows, &columns = conv.columns;
    const int64_t all_vectors = ceil_div(conv.in_channels, kLanes);
    blocks = ceil_div(all_vectors, std::clamp<int64_t>(kMostSlots / conv.taps(), 1, 8));
    vectors = ceil_div(all_vectors, blocks);
    slots = vectors * conv.taps();
    cell = conv.input_grad && conv.weight_grad ? 2 : 1;
    pitch = columns.input + columns.padding;
    image_pitch = (rows.input + rows.padding) * pitch;

    const int64_t budget = kTileBytes / pixel_bytes();
    // Threads sort the entries group by group, so there are several groups even if one would fit.
    const int64_t most_images =
        std::max(ceil_div(entries.examples, 4), ceil_div(128, entries.pixels));
    images = std::clamp<int64_t>(budget / image_pitch, 1, most_images);
    groups = ceil_div(entries.examples, images);
    images = ceil_div(entries.examples, groups);
    const int64_t fitting_rows = (budget / pitch - rows.reach()) / rows.stride + 1;
    bands = budget >= image_pitch ? 1 : ceil_div(rows.output, std::max<int64_t>(fitting_rows, 2));
    band_rows = ceil_div(rows.output, bands);
    bands = ceil_div(rows.output, band_rows);
    // The last band also takes the rows, fewer than a stride, that no output reads.
    const int64_t tile_rows = band_rows * rows.stride + rows.reach() - 1;
    tile_pixels = (images - 1) * image_pitch + tile_rows * pitch + columns.padding;

    chunks = kept / entries.channels / kEntriesPerFilter;
    chunks = std::clamp<int64_t>(chunks, 1, std::min(groups, kMostChunks));
    const int64_t block_bytes = entries.channels * slots * cell * sizeof(Floats);
    ranges = ceil_div(blocks, std::max<int64_t>(kFilterBytes / block_bytes, 1));
    ranges = std::min(blocks, std::max(ranges, ceil_div(kFewestTasks, chunks)));
    task_blocks = ceil_div(blocks, ranges);
    ranges = ceil_div(blocks, task_blocks);
  }

  int64_t pixel_bytes() const { return vectors * cell * sizeof(Floats); }
  int64_t tiles() const { return groups * bands; }
};

// The input rows of one band.
struct Band {
  int64_t top;         // the row at the top of the tile; negative in the padding
  int64_t first, end;  // the rows that exist
  int64_t fresh;       // the first that the band above has not already written

  Band(const Axis& rows, const Tiling& tiling, int64_t band) {
    auto top_of = [&](int64_t b) { return b * tiling.band_rows * rows.stride - rows.padding; };
    auto inside = [&](int64_t row) { return std::clamp<int64_t>(row, 0, rows.input); };
    const int64_t overlap = std::max<int64_t>(rows.reach() - rows.stride, 0);
    top = top_of(band);
    first = inside(top);
    fresh = band == 0 ? first : inside(top + overlap);
    end = band + 1 == tiling.bands ? rows.input : inside(top_of(band + 1) + overlap);
  }
};
