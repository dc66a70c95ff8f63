// Moves between a (channels, positions) matrix in either memory order and vectors of channels.
#pragma once

#include <algorithm>

#include "simd.h"

struct Planes {
  float* data;
  int64_t channel_stride, position_stride;  // one of the two is 1

  static Planes of(float* data, int64_t channels, int64_t positions, bool channels_last) {
    return channels_last || positions == 1 ? Planes{data, 1, channels} : Planes{data, positions, 1};
  }
  int64_t offset(int64_t channel, int64_t position) const {
    return channel * channel_stride + position * position_stride;
  }
  Planes from(int64_t channel, int64_t position) const {
    return {data + offset(channel, position), channel_stride, position_stride};
  }

  // Calls take(position, vector) with the first `channels` channels; the other lanes are zero.
  template <class Take>
  INLINE void read(int channels, int64_t positions, Take take) const {
    if (channel_stride == 1) {
      for (int64_t p = 0; p < positions; ++p)
        take(p, load_first(data + p * position_stride, channels));
      return;
    }
    for (int64_t p = 0; p < positions; p += kLanes) {
      const int count = std::min<int64_t>(kLanes, positions - p);
      Floats rows[kLanes];
      UNROLL for (int c = 0; c < kLanes; ++c) rows[c] =
          c < channels ? load_first(data + c * channel_stride + p, count) : Floats{};
      transpose(rows);
      UNROLL for (int i = 0; i < kLanes; ++i) if (i < count) take(p + i, rows[i]);
    }
  }

  // Stores the first `channels` lanes of give(position).
  template <class Give>
  INLINE void write(int channels, int64_t positions, Give give) const {
    if (channel_stride == 1) {
      for (int64_t p = 0; p < positions; ++p)
        store_first(data + p * position_stride, give(p), channels);
      return;
    }
    for (int64_t p = 0; p < positions; p += kLanes) {
      const int count = std::min<int64_t>(kLanes, positions - p);
      Floats rows[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = i < count ? give(p + i) : Floats{};
      transpose(rows);
      UNROLL for (int c = 0; c < kLanes; ++c) if (c < channels)
          store_first(data + c * channel_stride + p, rows[c], count);
    }
  }
};

// Memory that is needed next, fetched a little at a time while the arithmetic runs: `vectors`
// vectors at each of `pixels` places.
struct Upcoming {
  const float* data = nullptr;
  int64_t pixels = 0, stride = 0, vectors = 0;

  INLINE void prefetch(int64_t first_pixel, int64_t count) const {
    for (int64_t p = first_pixel; p < std::min(pixels, first_pixel + count); ++p)
      for (int64_t at = 0; at < vectors * kLanes; at += 16)
        __builtin_prefetch(data + p * stride + at, 0, 2);
  }
};
