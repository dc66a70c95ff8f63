// The kept entries by pixel and then by output channel, as the pass for dL/dx walks them.
#pragma once

#include "entries.h"

// One example. A run is one pixel's entries in one span of output channels.
struct PixelList {
  const int32_t* index;  // pixel * channels + channel, ascending
  const float* value;
  const int32_t* bounds;  // [pixels * spans + 1]: where each run starts
};

class PixelLists {
 public:
  PixelLists(const Runtime& runtime, const Entries& entries, int64_t span)
      : entries_(entries),
        span_(span),
        spans_(ceil_div(entries.channels, span)),
        lists_(runtime.allocate<PixelList>(entries.examples)) {
    const int64_t runs = entries.pixels * spans_;
    int32_t* bounds = runtime.allocate<int32_t>(entries.examples * (runs + 1));
    const bool sorted = entries.in_memory_order && (entries.channels_last || entries.pixels == 1);
    int32_t* index = sorted ? entries.index : runtime.allocate<int32_t>(entries.room);
    float* value = sorted ? entries.value : runtime.allocate<float>(entries.room);
    for_each_example(runtime, entries, [&](int64_t n, int64_t) {
      const int64_t start = entries.start[n];
      int32_t* own = bounds + n * (runs + 1);
      if (!sorted) sort(n, own, index + start, value + start);
      find_bounds(index + start, entries.count[n], own);
      lists_[n] = {index + start, value + start, own};
    });
  }

  const PixelList& operator[](int64_t example) const { return lists_[example]; }

 private:
  // Every selection leaves a pixel's channels in order, so sorting by pixel is enough.
  void sort(int64_t n, int32_t* cursor, int32_t* index, float* value) const {
    const PlaceOfIndex place_of(entries_);
    const int32_t* from = entries_.index + entries_.start[n];
    const float* values = entries_.value + entries_.start[n];
    const int32_t count = entries_.count[n], channels = entries_.channels;
    std::fill_n(cursor, entries_.pixels, 0);
    for (int32_t i = 0; i < count; ++i) ++cursor[place_of(from[i]).pixel];
    for (int32_t p = 0, next = 0; p < entries_.pixels; ++p) next += std::exchange(cursor[p], next);
    for (int32_t i = 0; i < count; ++i) {
      const Place place = place_of(from[i]);
      const int32_t to = cursor[place.pixel]++;
      index[to] = place.pixel * channels + place.channel;
      value[to] = values[i];
    }
  }

  void find_bounds(const int32_t* index, int32_t count, int32_t* bounds) const {
    const int32_t channels = entries_.channels, spans = spans_, runs = entries_.pixels * spans;
    const Divider pixel_of(channels), span_of(span_);
    std::fill_n(bounds, runs + 1, 0);
    for (int32_t i = 0; i < count; ++i) {
      const int32_t pixel = pixel_of(index[i]);
      bounds[pixel * spans + span_of(index[i] - pixel * channels) + 1] = i + 1;
    }
    for (int32_t run = 1, last = 0; run <= runs; ++run)
      bounds[run] = last = std::max(last, bounds[run]);
  }

  const Entries& entries_;
  const int64_t span_, spans_;
  PixelList* const lists_;
};
