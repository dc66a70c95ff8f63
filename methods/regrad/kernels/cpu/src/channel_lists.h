// The kept entries sorted by tile and then by output channel, as the pass for dL/dW walks them.
#pragma once

#include "weight_plan.h"

namespace weight_grad {

struct Item {
  uint32_t offset;  // bytes from the start of the tile to the entry's first tap
  float value;
};

// The items of one output channel in one tile.
struct Run {
  int32_t channel, length;
};

struct TileList {
  const Item* items;
  const Run *runs, *runs_end;
};

struct ChannelLists {
  TileList* tiles;
  bool* used;  // whether an output channel has any entry

  ChannelLists(const Runtime& runtime, const Entries& entries, const Convolution& conv,
               const Plan& plan) {
    const int64_t channels = entries.channels, buckets = plan.bands * channels;

    struct Start {
      int64_t item, run;
    };
    Start* starts = runtime.allocate<Start>(plan.groups + 1);
    auto group_end = [&](int64_t g) { return std::min(entries.examples, (g + 1) * plan.images); };
    starts[0] = {0, 0};
    for (int64_t g = 0; g < plan.groups; ++g) {
      int64_t count = 0;
      for (int64_t n = g * plan.images; n < group_end(g); ++n) count += entries.count[n];
      starts[g + 1] = {starts[g].item + count, starts[g].run + std::min(count, buckets) + 1};
    }
    Item* all_items = runtime.allocate<Item>(starts[plan.groups].item);
    Run* all_runs = runtime.allocate<Run>(starts[plan.groups].run);
    tiles = runtime.allocate<TileList>(plan.tiles());

    struct Target {
      int32_t first_bucket, offset;
    };
    Target* targets = runtime.allocate<Target>(entries.pixels);
    for (int64_t row = 0, pixel = 0; row < conv.rows.output; ++row) {
      const int64_t band = row / plan.band_rows;
      const int64_t row_start = row % plan.band_rows * conv.rows.stride * plan.pitch;
      for (int64_t column = 0; column < conv.columns.output; ++column)
        targets[pixel++] = {
            int32_t(band * channels),
            int32_t((row_start + column * conv.columns.stride) * plan.pixel_bytes())};
    }

    const PerThread<int32_t> cursors(runtime, buckets);
    const PerThread<bool> seen(runtime, channels);
    for (int64_t thread = 0; thread < runtime.threads; ++thread)
      std::fill_n(seen[thread], channels, false);
    runtime.for_each(plan.groups, [&](int64_t g, int64_t thread) {
      auto for_each_entry = [&, place_of = PlaceOfIndex(entries)](auto visit) {
        const PlaceOfIndex local_place_of = place_of;
        for (int64_t n = g * plan.images; n < group_end(g); ++n) {
          const uint32_t image = (n - g * plan.images) * plan.image_pitch * plan.pixel_bytes();
          const int32_t* index = entries.index + entries.start[n];
          const float* value = entries.value + entries.start[n];
          for (int64_t i = 0, count = entries.count[n]; i < count; ++i) {
            const Place place = local_place_of(index[i]);
            const Target target = targets[place.pixel];
            visit(target.first_bucket + place.channel, Item{image + target.offset, value[i]});
          }
        }
      };
      int32_t* cursor = cursors[thread];
      bool* seen_here = seen[thread];
      Item* items = all_items + starts[g].item;
      Run* run = all_runs + starts[g].run;
      std::fill_n(cursor, buckets, 0);
      for_each_entry([=](int32_t bucket, Item) { ++cursor[bucket]; });
      for (int64_t band = 0, next = 0; band < plan.bands; ++band) {
        TileList& tile = tiles[g * plan.bands + band];
        tile = {items + next, run, nullptr};
        for (int32_t channel = 0; channel < channels; ++channel) {
          const int32_t length = std::exchange(cursor[band * channels + channel], next);
          next += length;
          *run = {channel, length};
          run += length > 0;
          seen_here[channel] |= length > 0;
        }
        tile.runs_end = run;
      }
      for_each_entry([=](int32_t bucket, Item item) { items[cursor[bucket]++] = item; });
    });
    used = seen[0];
    for (int64_t thread = 1; thread < runtime.threads; ++thread)
      for (int64_t channel = 0; channel < channels; ++channel)
        used[channel] |= seen[thread][channel];
  }
};

}  // namespace weight_grad
