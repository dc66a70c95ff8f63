// How the pass for dL/dW is cut into pieces that fit the caches.
//
// A block is a few input channels: one vector, or several if the filter has few taps. A tile is one
// block of a band of rows, or of several small images, with its zero padding written out. Rows and
// images share their padding: reading past the end of one lands in the padding of the next.
// Nothing here depends on the number of threads, so neither does any rounding.
#pragma once

#include "convolution.h"
#include "entries.h"

namespace weight_grad {

// A slot is one vector of a filter: a tap of a block. This many stay in registers at a time.
constexpr int kMostSlots = 9;
// A tile and a task's sums share the L2 cache. Tiles small enough for L1 are no faster: a filter
// meets too few entries in them to pay for its sums being added up.
constexpr int64_t kTileBytes = 56 << 10, kFilterBytes = 400 << 10;
// Each chunk sums a dL/dW of its own, which pays only with enough entries.
constexpr int64_t kEntriesPerFilter = 200;
constexpr int64_t kFewestTasks = 16, kMostChunks = 64;

struct Plan {
  int64_t vectors, slots, blocks;  // vectors and slots in a block; blocks in all
  int64_t pitch, image_pitch;      // pixels from row to row and from image to image in a tile
  int64_t tile_pixels;
  int64_t images, band_rows;            // examples and output rows in a tile
  int64_t groups, bands;                // tiles along the examples and along the rows
  int64_t task_blocks, ranges, chunks;  // a task is a range of blocks over a chunk of the groups

  Plan(const Convolution& conv, const Entries& entries) {
    const Axis &rows = conv.rows, &columns = conv.columns;
    const int64_t all_vectors = ceil_div(conv.in_channels, kLanes);
    blocks = ceil_div(all_vectors, std::clamp<int64_t>(kMostSlots / conv.taps(), 1, 8));
    vectors = ceil_div(all_vectors, blocks);
    slots = vectors * conv.taps();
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

    chunks = entries.kept() / entries.channels / kEntriesPerFilter;
    chunks = std::clamp<int64_t>(chunks, 1, std::min(groups, kMostChunks));
    const int64_t block_bytes = entries.channels * slots * sizeof(Floats);
    ranges = ceil_div(blocks, std::max<int64_t>(kFilterBytes / block_bytes, 1));
    ranges = std::min(blocks, std::max(ranges, ceil_div(kFewestTasks, chunks)));
    task_blocks = ceil_div(blocks, ranges);
    ranges = ceil_div(blocks, task_blocks);
  }

  int64_t pixel_bytes() const { return vectors * sizeof(Floats); }
  int64_t tiles() const { return groups * bands; }
};

// The input rows of one band.
struct Band {
  int64_t top;         // the row at the top of the tile; negative in the padding
  int64_t first, end;  // the rows that exist

  Band(const Axis& rows, const Plan& plan, int64_t band) {
    auto top_of = [&](int64_t b) { return b * plan.band_rows * rows.stride - rows.padding; };
    auto inside = [&](int64_t row) { return std::clamp<int64_t>(row, 0, rows.input); };
    const int64_t overlap = std::max<int64_t>(rows.reach() - rows.stride, 0);
    top = top_of(band);
    first = inside(top);
    end = band + 1 == plan.bands ? rows.input : inside(top_of(band + 1) + overlap);
  }
};

}  // namespace weight_grad
