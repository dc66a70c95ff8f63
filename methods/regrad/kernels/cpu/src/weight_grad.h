// dL/dW. For an entry v of output channel c, and each slot s: dL/dW[c, s] += v * x[pixel + s].
// The sums for a channel's slots stay in registers over all of its entries in a tile of x.
#pragma once

#include <array>

#include "channel_lists.h"

namespace weight_grad {

// Some slots of one block of a tile.
struct Slots {
  const char* tile;
  const int64_t* offsets;  // bytes from an entry's first tap to each slot's x
  Floats* sums;            // the first slot of channel 0
  int64_t filter_stride;   // vectors from channel to channel in the sums
  Upcoming next;
};

template <int kSlots>
void add_tile(const Slots& slots, const TileList list) {
  const int64_t fetch =
      ceil_div(slots.next.pixels, std::max<int64_t>(list.runs_end - list.runs, 1));
  const char* slot[kSlots];
  UNROLL for (int s = 0; s < kSlots; ++s) slot[s] = opaque(slots.tile + slots.offsets[s]);
  const Item* item = list.items;
  for (const Run* run = list.runs; run != list.runs_end; ++run) {
    slots.next.prefetch((run - list.runs) * fetch, fetch);
    Floats* total = opaque(slots.sums + run->channel * slots.filter_stride);
    Floats sum[kSlots] = {};  // short sums, added up afterwards, round less than one long one
    for (const Item* end = item + run->length; item != end; ++item) {
      const uint64_t offset = item->offset;
      UNROLL for (int s = 0; s < kSlots; ++s) sum[s] += item->value * load(slot[s] + offset);
    }
    UNROLL for (int s = 0; s < kSlots; ++s) total[s] += sum[s];
  }
}

template <int... kFewer>
constexpr auto tile_loops(std::integer_sequence<int, kFewer...>) {
  return std::array{add_tile<kFewer + 1>...};
}

class Pass {
 public:
  Pass(const Runtime& runtime, const Entries& entries, const Convolution& conv, const Plan& plan)
      : runtime_(runtime),
        entries_(entries),
        conv_(conv),
        plan_(plan),
        lists_(runtime, entries, conv, plan_),
        block_size_(entries.channels * plan_.slots) {
    find_offsets();
  }

  void run() const {
    const Plan& p = plan_;
    const bool partial = p.chunks > 1;
    const PerThread<Floats> tiles(runtime_, p.tile_pixels * p.vectors);
    const PerThread<Floats> sums(runtime_, partial ? 0 : p.task_blocks * block_size_);
    Floats* partials =
        partial ? runtime_.allocate<Floats>(p.chunks * p.blocks * block_size_) : nullptr;

    runtime_.for_each(p.ranges * p.chunks, [&](int64_t task, int64_t thread) {
      const int64_t chunk = task / p.ranges, first = task % p.ranges * p.task_blocks;
      const int64_t end = std::min(p.blocks, first + p.task_blocks);
      Floats* sum = partial ? partials + (chunk * p.blocks + first) * block_size_ : sums[thread];
      run_task(chunk, first, end, tiles[thread], sum);
      if (!partial) write(first, end, 0, entries_.channels, sum);
    });
    if (!partial) return;
    constexpr int64_t kStep = 16;
    runtime_.for_each(ceil_div(entries_.channels, kStep), [&](int64_t task, int64_t) {
      write(0, p.blocks, task * kStep, std::min(entries_.channels, (task + 1) * kStep), partials);
    });
  }

 private:
  void find_offsets() {
    const Plan& p = plan_;
    const Axis &rows = conv_.rows, &columns = conv_.columns;
    slot_offsets_ = runtime_.allocate<int64_t>(p.slots);
    for (int64_t s = 0; s < p.slots; ++s) {
      const int64_t tap = s / p.vectors, row = tap / columns.kernel, column = tap % columns.kernel;
      const int64_t pixel = row * rows.dilation * p.pitch + column * columns.dilation;
      slot_offsets_[s] = pixel * p.pixel_bytes() + s % p.vectors * sizeof(Floats);
    }
    const int64_t band_rows = std::min(rows.input, p.tile_pixels / p.pitch);
    cell_of_pixel_ = runtime_.allocate<int32_t>(band_rows * columns.input);
    for (int64_t row = 0, pixel = 0; row < band_rows; ++row)
      for (int64_t column = 0; column < columns.input; ++column)
        cell_of_pixel_[pixel++] = (row * p.pitch + column + columns.padding) * p.vectors;
  }

  // Calls visit(vector in the block, first channel, channel count) for each vector that has any.
  template <class Visit>
  INLINE void for_each_vector(int64_t block, Visit visit) const {
    const int64_t first = block * plan_.vectors;
    for (int64_t v = 0; v < plan_.vectors && conv_.lanes(first + v); ++v)
      visit(v, (first + v) * kLanes, conv_.lanes(first + v));
  }

  // One block of a tile of x. Channels-first data is left to the hardware's prefetcher.
  Upcoming upcoming(int64_t tile, int64_t block) const {
    const Plan& p = plan_;
    if (!conv_.input_channels_last || tile == p.tiles()) return {};
    const Band band(conv_.rows, p, tile % p.bands);
    const int64_t first = tile / p.bands * p.images, width = conv_.columns.input;
    const int64_t images = std::min(p.images, entries_.examples - first);
    const Planes image = conv_.image(conv_.input, first);
    return {image.from(block * p.vectors * kLanes, band.first * width).data,
            images * (band.end - band.first) * width, conv_.in_channels, p.vectors};
  }

  void run_task(int64_t chunk, int64_t first_block, int64_t end_block, Floats* tile,
                Floats* sums) const {
    const Plan& p = plan_;
    for (int64_t block = 0; block < end_block - first_block; ++block)
      for (int64_t c = 0; c < entries_.channels; ++c)
        if (lists_.used[c])
          std::fill_n(sums + block * block_size_ + c * p.slots, p.slots, Floats{});
    constexpr auto loops = tile_loops(std::make_integer_sequence<int, kMostSlots>());
    const int64_t passes = ceil_div(p.slots, kMostSlots);
    int64_t cleared_for = -1;
    for (int64_t g = p.groups * chunk / p.chunks; g < p.groups * (chunk + 1) / p.chunks; ++g)
      for (int64_t b = 0; b < p.bands; ++b) {
        const Band band(conv_.rows, p, b);
        // Padding stays zero from tile to tile for as long as it lies in the same place.
        const int64_t shape = (band.first - band.top) * p.tile_pixels + band.end - band.first;
        if (std::exchange(cleared_for, shape) != shape)
          std::memset(tile, 0, p.tile_pixels * p.pixel_bytes());
        for (int64_t block = first_block; block < end_block; ++block) {
          fill_tile(g, band, block, tile);
          const bool last = block + 1 == end_block;
          const Upcoming next = upcoming(g * p.bands + b + last, last ? first_block : block + 1);
          for (int64_t pass = 0; pass < passes; ++pass) {
            const int64_t slot = p.slots * pass / passes, end = p.slots * (pass + 1) / passes;
            loops[end - slot - 1]({reinterpret_cast<char*>(tile), slot_offsets_ + slot,
                                   sums + (block - first_block) * block_size_ + slot, p.slots,
                                   pass == 0 ? next : Upcoming{}},
                                  lists_.tiles[g * p.bands + b]);
          }
        }
      }
  }

  void fill_tile(int64_t group, const Band& band, int64_t block, Floats* tile) const {
    const Plan& p = plan_;
    if (band.first == band.end) return;  // the band lies wholly in the padding
    const int64_t width = conv_.columns.input, pixels = (band.end - band.first) * width;
    const int64_t first = group * p.images, end = std::min(entries_.examples, first + p.images);
    const int32_t* cell = cell_of_pixel_;
    for (int64_t n = first; n < end; ++n) {
      const int64_t pixel = (n - first) * p.image_pitch + (band.first - band.top) * p.pitch;
      for_each_vector(block, [&](int64_t v, int64_t channel, int count) {
        Floats* to = tile + pixel * p.vectors + v;
        conv_.image(conv_.input, n)
            .from(channel, band.first * width)
            .read(count, pixels, [=](int64_t i, Floats x) { to[cell[i]] = x; });
      });
    }
  }

  // `sums` starts at `first_block` of the first chunk.
  void write(int64_t first_block, int64_t end_block, int64_t first_channel, int64_t end_channel,
             Floats* sums) const {
    const int64_t slots = plan_.slots, vectors = plan_.vectors;
    for (int64_t c = first_channel; c < end_channel; ++c)
      for (int64_t block = first_block; block < end_block; ++block) {
        const bool used = lists_.used[c];
        prefetch_filter(c + 4, block);
        Floats* sum = sums + (block - first_block) * block_size_ + c * slots;
        for (int64_t chunk = 1; used && chunk < plan_.chunks; ++chunk)
          for (int64_t s = 0; s < slots; ++s) sum[s] += sum[chunk * plan_.blocks * block_size_ + s];
        for_each_vector(block, [&](int64_t v, int64_t channel, int count) {
          conv_.filter(conv_.weight_grad, c)
              .from(channel, 0)
              .write(count, conv_.taps(),
                     [=](int64_t tap) { return used ? sum[tap * vectors + v] : Floats{}; });
        });
      }
  }

  // A filter's taps lie too far apart for the hardware's prefetcher.
  INLINE void prefetch_filter(int64_t channel, int64_t block) const {
    if (channel >= entries_.channels) return;
    const int64_t width = plan_.vectors * kLanes;
    const Planes next = conv_.filter(conv_.weight_grad, channel).from(block * width, 0);
    const int64_t stride = conv_.weight_channels_last ? conv_.in_channels : width;
    Upcoming{next.data, conv_.taps(), stride, plan_.vectors}.prefetch(0, conv_.taps());
  }

  const Runtime& runtime_;
  const Entries& entries_;
  const Convolution& conv_;
  const Plan plan_;
  const ChannelLists lists_;
  const int64_t block_size_;  // vectors in one block of all the filters
  int64_t* slot_offsets_ = nullptr;
  int32_t* cell_of_pixel_ = nullptr;  // a band's pixel, as vectors from the start of its first row
};

}  // namespace weight_grad
