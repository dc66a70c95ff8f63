// dL/dx. For an entry v of output channel c, and each slot s: dL/dx[pixel + s] += v * W[c, s].
//
// A slot is one vector of input channels under one tap. The sums for a few slots stay in registers
// over all of a pixel's entries in a span of output channels, whose weights stay in the L1 cache.
// They are added to a tile of dL/dx in L2. Taps that fall in the padding are skipped.
#pragma once

#include <array>

#include "input_plan.h"
#include "pixel_lists.h"

namespace input_grad {

// The outputs along an axis of which some tap in [tap, tap + taps) reads an input in [first, end).
struct Reaching {
  int64_t first, end;
  Reaching(const Axis& axis, int64_t tap, int64_t taps, int64_t first_input, int64_t end_input) {
    auto from = [&](int64_t input, int64_t of_tap) {
      const int64_t ahead = std::max<int64_t>(input - axis.source(0, of_tap), 0);
      return std::min(ceil_div(ahead, axis.stride), axis.output);
    };
    first = from(first_input, tap + taps - 1), end = from(end_input, tap);
  }
};

// Consecutive outputs in a row, for one pass and span.
struct Row {
  PixelList list;  // `bounds` starts at the first output's run
  int64_t outputs, spans, channels;
  int64_t first_index;    // of the span's first channel at the first output
  const Floats* weights;  // [span, slots]
  Floats* cell;           // of the first output's first slot
  int64_t cell_step;
  const int64_t* slot_offsets;
};

template <int kSlots>
void add_row(const Row& given, const Upcoming& destination, int64_t visited) {
  Row row = given;
  for (; row.outputs--; row.list.bounds += row.spans) {
    destination.prefetch(visited++, 1);
    Floats sum[kSlots] = {};
    for (int64_t i = row.list.bounds[0], end = row.list.bounds[1]; i < end; ++i) {
      const Floats* weight = opaque(row.weights + (row.list.index[i] - row.first_index) * kSlots);
      const float value = row.list.value[i];
      UNROLL for (int s = 0; s < kSlots; ++s) sum[s] += value * weight[s];
    }
    UNROLL for (int s = 0; s < kSlots; ++s) row.cell[row.slot_offsets[s]] += sum[s];
    row.cell += row.cell_step, row.first_index += row.channels;
  }
}

template <int... kFewer>
constexpr auto row_loops(std::integer_sequence<int, kFewer...>) {
  return std::array{add_row<kFewer + 1>...};
}

class Pass {
 public:
  Pass(const Runtime& runtime, const Entries& entries, const Convolution& conv)
      : runtime_(runtime),
        entries_(entries),
        conv_(conv),
        plan_(conv, entries, runtime.threads),
        lists_(runtime, entries, plan_.span),
        weight_(channels_last_weight()) {
    for (int64_t s = 0; s < plan_.slots; ++s) {
      const int64_t tap = s / plan_.vectors;
      const int64_t pixel = tap / plan_.tap_columns * conv.rows.dilation * plan_.pitch +
                            tap % plan_.tap_columns * conv.columns.dilation;
      slot_offsets_[s] = pixel * plan_.vectors + s % plan_.vectors;
    }
  }

  void run() const {
    const Plan& p = plan_;
    const PerThread<Floats> tiles(runtime_, p.tile_size()), weights(runtime_, p.span * p.slots);
    runtime_.for_each(p.groups * p.bands * p.blocks, [&](int64_t task, int64_t thread) {
      const int64_t example = task / p.blocks / p.bands * p.images;
      const int64_t row = task / p.blocks % p.bands * p.band_rows;
      Tile tile{tiles[thread] + p.margin() * p.vectors,
                task % p.blocks * p.vectors,
                example,
                std::min(entries_.examples, example + p.images),
                row,
                std::min(conv_.rows.input, row + p.band_rows)};
      if (conv_.input_channels_last)
        tile.destination = {
            conv_.image(conv_.input_grad, example)
                .from(tile.first_vector * kLanes, row * conv_.columns.input)
                .data,
            (tile.end_example - example) * (tile.end_row - row) * conv_.columns.input,
            conv_.in_channels, p.vectors};
      std::fill_n(tiles[thread], p.tile_size(), Floats{});
      for (int64_t span = 0; span < p.spans; ++span)
        for (int64_t y = 0; y < conv_.rows.kernel; y += p.tap_rows)
          for (int64_t x = 0; x < conv_.columns.kernel; x += p.tap_columns)
            add_taps(tile, span, y, x, weights[thread]);
      write(tile);
    });
  }

 private:
  struct Tile {
    Floats* cells;
    int64_t first_vector, first_example, end_example, first_row, end_row;
    Upcoming destination = {};  // its place in dL/dx, fetched a pixel for each output visited
    int64_t visited = 0;
  };

  const float* channels_last_weight() const {
    if (conv_.weight_channels_last) return conv_.weight;
    const int64_t width = conv_.in_channels, size = width * conv_.taps();
    float* moved = runtime_.allocate<float>(entries_.channels * size);
    runtime_.for_each(entries_.channels, [&](int64_t c, int64_t) {
      for (int64_t v = 0; v * kLanes < width; ++v)
        conv_.filter(conv_.weight, c)
            .from(v * kLanes, 0)
            .read(conv_.lanes(v), conv_.taps(), [&](int64_t tap, Floats w) {
              store_first(moved + c * size + tap * width + v * kLanes, w, conv_.lanes(v));
            });
    });
    return moved;
  }

  // The copy has no gaps, so it fills the cache evenly, which rows a power of two apart do not.
  void pack(int64_t first_vector, int64_t span, int64_t tap, Floats* to) const {
    const int64_t width = conv_.in_channels, size = width * conv_.taps();
    const int64_t vectors = plan_.vectors, taps = plan_.slots / vectors;
    const int64_t end = std::min(entries_.channels, (span + 1) * plan_.span);
    for (int64_t c = span * plan_.span; c < end; ++c)
      for (int64_t t = tap; t < tap + taps; ++t) {
        const float* from = weight_ + c * size + t * width;
        for (int64_t v = first_vector; v < first_vector + vectors; ++v) {
          __builtin_prefetch(from + 6 * size + v * kLanes);
          *to++ = load_first(from + v * kLanes, conv_.lanes(v));
        }
      }
  }

  void add_taps(Tile& tile, int64_t span, int64_t y, int64_t x, Floats* weights) const {
    const Plan& p = plan_;
    const Axis &rows = conv_.rows, &columns = conv_.columns;
    const Reaching down(rows, y, p.tap_rows, tile.first_row, tile.end_row);
    const Reaching across(columns, x, p.tap_columns, 0, columns.input);
    if (down.first >= down.end || across.first >= across.end) return;
    pack(tile.first_vector, span, y * columns.kernel + x, weights);
    const auto add = row_loops(std::make_integer_sequence<int, kMostSlots>())[p.slots - 1];
    for (int64_t n = tile.first_example; n < tile.end_example; ++n)
      for (int64_t out = down.first; out < down.end; ++out) {
        const int64_t pixel = out * columns.output + across.first;
        const int64_t cell = (n - tile.first_example) * p.image_pitch() +
                             (rows.source(out, y) - tile.first_row) * p.pitch +
                             columns.source(across.first, x);
        add({{lists_[n].index, lists_[n].value, lists_[n].bounds + pixel * p.spans + span},
             across.end - across.first,
             p.spans,
             entries_.channels,
             pixel * entries_.channels + span * p.span,
             weights,
             tile.cells + cell * p.vectors,
             columns.stride * p.vectors,
             slot_offsets_},
            tile.destination, tile.visited);
        tile.visited += across.end - across.first;
      }
  }

  void write(const Tile& tile) const {
    const int64_t width = conv_.columns.input, vectors = plan_.vectors;
    for (int64_t n = tile.first_example; n < tile.end_example; ++n)
      for (int64_t row = tile.first_row; row < tile.end_row; ++row) {
        const Floats* from = tile.cells + ((n - tile.first_example) * plan_.image_pitch() +
                                           (row - tile.first_row) * plan_.pitch) *
                                              vectors;
        const Planes to = conv_.image(conv_.input_grad, n).from(0, row * width);
        for (int64_t v = 0, at = tile.first_vector; v < vectors && conv_.lanes(at); ++v, ++at)
          to.from(at * kLanes, 0).write(conv_.lanes(at), width, [=](int64_t column) {
            return from[column * vectors + v];
          });
      }
  }

  const Runtime& runtime_;
  const Entries& entries_;
  const Convolution& conv_;
  const Plan plan_;
  const PixelLists lists_;
  const float* const weight_;
  int64_t slot_offsets_[kMostSlots];
};

}  // namespace input_grad
