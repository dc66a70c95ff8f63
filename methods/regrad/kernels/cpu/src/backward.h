// dL/dx, dL/dW and dL/db of a convolution from the kept entries of dL/dy.
#pragma once

#include "inner_loop.h"
#include "planes.h"

class Backward {
 public:
  Backward(const Runtime& runtime, const Entries& entries, const Convolution& conv,
           const Tiling& tiling)
      : runtime_(runtime),
        entries_(entries),
        conv_(conv),
        tiling_(tiling),
        lists_(runtime, entries, conv, tiling_),
        block_size_(entries.channels * tiling_.slots) {}

  void run() {
    if (conv_.bias_grad) sum_bias();
    if (!conv_.input_grad && !conv_.weight_grad) return;
    prefer_huge_pages(conv_.input_grad,
                      entries_.examples * conv_.in_channels * conv_.input_pixels());
    prefer_huge_pages(conv_.weight_grad, entries_.channels * conv_.in_channels * conv_.taps());
    find_offsets();
    const Tiling& t = tiling_;
    const int64_t task_size = t.task_blocks * block_size_;
    const bool partial = conv_.weight_grad && t.chunks > 1;
    const PerThread<Floats> tiles(runtime_, t.tile_pixels * t.vectors * t.cell);
    const PerThread<Floats> weights(runtime_, task_size), sums(runtime_, partial ? 0 : task_size);
    Floats* partials =
        partial ? runtime_.allocate<Floats>(t.chunks * t.blocks * block_size_) : nullptr;

    runtime_.for_each(t.ranges * t.chunks, [&](int64_t task, int64_t thread) {
      const int64_t chunk = task / t.ranges, first = task % t.ranges * t.task_blocks;
      const int64_t end = std::min(t.blocks, first + t.task_blocks);
      Floats* sum = partial ? partials + (chunk * t.blocks + first) * block_size_ : sums[thread];
      run_task(chunk, first, end, tiles[thread], weights[thread], sum);
      if (conv_.weight_grad && !partial) write_weight_grad(first, end, 0, entries_.channels, sum);
    });
    if (!partial) return;
    constexpr int64_t kStep = 16;
    runtime_.for_each(ceil_div(entries_.channels, kStep), [&](int64_t task, int64_t) {
      const int64_t end = std::min(entries_.channels, (task + 1) * kStep);
      write_weight_grad(0, t.blocks, task * kStep, end, partials);
    });
  }

 private:
  void sum_bias() const {
    const int64_t channels = entries_.channels, parts = std::min<int64_t>(tiling_.tiles(), 16);
    double* sums = runtime_.allocate<double>(parts * channels);
    runtime_.for_each(parts, [&](int64_t part, int64_t) {
      double* sum = sums + part * channels;
      std::fill_n(sum, channels, 0.0);
      for (int64_t tile = part; tile < tiling_.tiles(); tile += parts) {
        const TileList& list = lists_.tiles[tile];
        const Item* item = list.items;
        for (const Run* run = list.runs; run != list.runs_end; ++run) {
          double total = 0;
          for (const Item* end = item + run->length; item != end; ++item) total += item->value;
          sum[run->channel] += total;
        }
      }
    });
    for (int64_t c = 0; c < channels; ++c) {
      for (int64_t part = 1; part < parts; ++part) sums[c] += sums[part * channels + c];
      conv_.bias_grad[c] = sums[c];
    }
  }

  void find_offsets() {
    const Tiling& t = tiling_;
    const Axis &rows = conv_.rows, &columns = conv_.columns;
    slot_offsets_ = runtime_.allocate<int64_t>(t.slots);
    for (int64_t s = 0; s < t.slots; ++s) {
      const int64_t tap = s / t.vectors, row = tap / columns.kernel, column = tap % columns.kernel;
      const int64_t pixel = row * rows.dilation * t.pitch + column * columns.dilation;
      slot_offsets_[s] = pixel * t.pixel_bytes() + s % t.vectors * t.cell * sizeof(Floats);
    }
    const int64_t band_rows = std::min(rows.input, t.tile_pixels / t.pitch);
    cell_of_pixel_ = runtime_.allocate<int32_t>(band_rows * columns.input);
    for (int64_t row = 0, pixel = 0; row < band_rows; ++row)
      for (int64_t column = 0; column < columns.input; ++column)
        cell_of_pixel_[pixel++] = (row * t.pitch + column + columns.padding) * t.vectors * t.cell;
  }

  // Calls visit(vector in the block, first channel, channel count) for each vector that has any.
  template <class Visit>
  INLINE void for_each_vector(int64_t block, Visit visit) const {
    for (int64_t v = 0; v < tiling_.vectors; ++v) {
      const int64_t channel = (block * tiling_.vectors + v) * kLanes;
      if (channel >= conv_.in_channels) return;
      visit(v, channel, int(std::min<int64_t>(kLanes, conv_.in_channels - channel)));
    }
  }

  Planes filter(float* data, int64_t channel) const {
    return Planes::of(data + channel * conv_.in_channels * conv_.taps(), conv_.in_channels,
                      conv_.taps(), conv_.weight_channels_last);
  }

  Planes image(float* data, int64_t example) const {
    return Planes::of(data + example * conv_.in_channels * conv_.input_pixels(), conv_.in_channels,
                      conv_.input_pixels(), conv_.input_channels_last);
  }

  // One block of a tile in x or dL/dx. Channels-first data is left to the hardware's prefetcher.
  Upcoming upcoming(float* data, int64_t tile, int64_t block) const {
    const Tiling& t = tiling_;
    if (!data || !conv_.input_channels_last || tile == t.tiles()) return {};
    const Band band(conv_.rows, t, tile % t.bands);
    const int64_t first = tile / t.bands * t.images, width = conv_.columns.input;
    const int64_t images = std::min(t.images, entries_.examples - first);
    return {image(data, first).from(block * t.vectors * kLanes, band.first * width).data,
            images * (band.end - band.first) * width, conv_.in_channels, t.vectors};
  }

  // Some blocks of the filter a few channels on. Its taps lie too far apart for the hardware.
  INLINE void prefetch_filter(float* data, int64_t channel, int64_t first_block,
                              int64_t end_block) const {
    if (channel + 4 >= entries_.channels) return;
    const int64_t vectors = (end_block - first_block) * tiling_.vectors;
    const Planes next = filter(data, channel + 4).from(first_block * tiling_.vectors * kLanes, 0);
    const int64_t stride = conv_.weight_channels_last ? conv_.in_channels : vectors * kLanes;
    Upcoming{next.data, conv_.taps(), stride, vectors}.prefetch(0, conv_.taps());
  }

  void run_task(int64_t chunk, int64_t first_block, int64_t end_block, Floats* tile,
                Floats* weights, Floats* sums) const {
    const Tiling& t = tiling_;
    pack_filters(first_block, end_block, weights, sums);
    const int64_t passes = ceil_div(t.slots, kMostSlots);
    int64_t cleared_for = -1;
    for (int64_t g = t.groups * chunk / t.chunks; g < t.groups * (chunk + 1) / t.chunks; ++g)
      for (int64_t b = 0; b < t.bands; ++b) {
        const Band band(conv_.rows, t, b);
        // Padding stays zero from tile to tile for as long as it lies in the same place.
        const int64_t shape = (band.first - band.top) * t.tile_pixels + band.end - band.first;
        if (std::exchange(cleared_for, shape) != shape)
          std::memset(tile, 0, t.tile_pixels * t.pixel_bytes());
        for (int64_t block = first_block; block < end_block; ++block) {
          fill_tile(g, band, block, tile);
          const bool last = block + 1 == end_block;
          const Upcoming next_input =
              upcoming(conv_.input, g * t.bands + b + last, last ? first_block : block + 1);
          for (int64_t pass = 0; pass < passes; ++pass) {
            const int64_t slot = t.slots * pass / passes, end = t.slots * (pass + 1) / passes;
            const int64_t at = (block - first_block) * block_size_ + slot;
            tile_loop(end - slot, conv_.input_grad, conv_.weight_grad)(
                {reinterpret_cast<char*>(tile), slot_offsets_ + slot, weights + at, sums + at,
                 t.slots, pass == 0 && conv_.weight_grad ? next_input : Upcoming{},
                 pass == 0 ? upcoming(conv_.input_grad, g * t.bands + b, block) : Upcoming{}},
                lists_.tiles[g * t.bands + b]);
          }
          if (conv_.input_grad) write_input_grad(g, band, block, tile);
        }
      }
  }

  void pack_filters(int64_t first_block, int64_t end_block, Floats* weights, Floats* sums) const {
    const int64_t slots = tiling_.slots, vectors = tiling_.vectors;
    for (int64_t c = 0; c < entries_.channels; ++c) {
      if (!lists_.used[c]) continue;
      if (conv_.input_grad) prefetch_filter(conv_.weight, c, first_block, end_block);
      for (int64_t block = first_block; block < end_block; ++block) {
        const int64_t at = (block - first_block) * block_size_ + c * slots;
        if (conv_.weight_grad) std::fill_n(sums + at, slots, Floats{});
        if (!conv_.input_grad) continue;
        if (block + 1 == tiling_.blocks) std::fill_n(weights + at, slots, Floats{});
        for_each_vector(block, [&](int64_t v, int64_t channel, int count) {
          filter(conv_.weight, c)
              .from(channel, 0)
              .read(count, conv_.taps(),
                    [=](int64_t tap, Floats w) { weights[at + tap * vectors + v] = w; });
        });
      }
    }
  }

  // `sums` starts at `first_block` of the first chunk.
  void write_weight_grad(int64_t first_block, int64_t end_block, int64_t first_channel,
                         int64_t end_channel, Floats* sums) const {
    const int64_t slots = tiling_.slots, vectors = tiling_.vectors;
    for (int64_t c = first_channel; c < end_channel; ++c)
      for (int64_t block = first_block; block < end_block; ++block) {
        const bool used = lists_.used[c];
        prefetch_filter(conv_.weight_grad, c, block, block + 1);
        Floats* sum = sums + (block - first_block) * block_size_ + c * slots;
        for (int64_t chunk = 1; used && chunk < tiling_.chunks; ++chunk)
          for (int64_t s = 0; s < slots; ++s)
            sum[s] += sum[chunk * tiling_.blocks * block_size_ + s];
        for_each_vector(block, [&](int64_t v, int64_t channel, int count) {
          filter(conv_.weight_grad, c)
              .from(channel, 0)
              .write<false>(count, conv_.taps(),
                            [=](int64_t tap) { return used ? sum[tap * vectors + v] : Floats{}; });
        });
      }
  }

  // Calls visit(example, first channel, channel count, that vector's place in the band's first
  // row).
  template <class Visit>
  INLINE void for_each_plane(int64_t group, const Band& band, int64_t block, Floats* tile,
                             Visit visit) const {
    const Tiling& t = tiling_;
    if (band.first == band.end) return;  // the band lies wholly in the padding
    const int64_t first = group * t.images, end = std::min(entries_.examples, first + t.images);
    for (int64_t n = first; n < end; ++n) {
      const int64_t pixel = (n - first) * t.image_pitch + (band.first - band.top) * t.pitch;
      for_each_vector(block, [&](int64_t v, int64_t channel, int count) {
        visit(n, channel, count, tile + (pixel * t.vectors + v) * t.cell);
      });
    }
  }

  void fill_tile(int64_t group, const Band& band, int64_t block, Floats* tile) const {
    const int64_t width = conv_.columns.input, pixels = (band.end - band.first) * width;
    const int64_t gap = tiling_.cell - 1;
    const int32_t* cell = cell_of_pixel_;
    for_each_plane(group, band, block, tile,
                   [&](int64_t n, int64_t channel, int count, Floats* to) {
                     if (!conv_.weight_grad) {
                       for (int64_t p = 0; p < pixels; ++p) to[cell[p]] = Floats{};
                       return;
                     }
                     image(conv_.input, n)
                         .from(channel, band.first * width)
                         .read(count, pixels, [=](int64_t p, Floats x) {
                           Floats* at = to + cell[p];
                           at[gap] = Floats{};  // dL/dx, or with no gap a place that x now takes
                           at[0] = x;
                         });
                   });
  }

  void write_input_grad(int64_t group, const Band& band, int64_t block, Floats* tile) const {
    const int64_t width = conv_.columns.input;
    const int64_t shared = (band.fresh - band.first) * width,
                  fresh = (band.end - band.fresh) * width;
    const int32_t* cell = cell_of_pixel_;
    for_each_plane(group, band, block, tile + tiling_.cell - 1,
                   [&](int64_t n, int64_t channel, int count, Floats* from) {
                     const Planes to = image(conv_.input_grad, n).from(channel, band.first * width);
                     to.write<true>(count, shared, [=](int64_t p) { return from[cell[p]]; });
                     to.from(0, shared).write<false>(
                         count, fresh, [=](int64_t p) { return from[cell[shared + p]]; });
                   });
  }

  const Runtime& runtime_;
  const Entries& entries_;
  const Convolution& conv_;
  const Tiling tiling_;
  const Lists lists_;
  const int64_t block_size_;  // vectors in one block of all the filters
  int64_t* slot_offsets_ = nullptr;
  int32_t* cell_of_pixel_ = nullptr;  // a band's pixel, as vectors from the start of its first row
};
