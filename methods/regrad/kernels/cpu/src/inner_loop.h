// The arithmetic. For an entry v of output channel c, and each slot s of that channel's filter:
//   dL/dW[c, s] += v * x[pixel + s]        dL/dx[pixel + s] += v * W[c, s]
// W[c] and the sums for dL/dW[c] stay in registers over all of the channel's entries in a tile.
#pragma once

#include <array>

#include "lists.h"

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

struct Pass {
  char* tile;
  const int64_t* slot_offsets;  // bytes from an entry's first tap to each slot's x
  const Floats* weights;        // the first slot of channel 0
  Floats* weight_grads;
  int64_t filter_stride;  // vectors from channel to channel in those two
  Upcoming input, input_grad;
};

// Hides how a pointer was computed, so that the compiler keeps it whole in a register and does
// not redo part of the sum inside the loop.
template <class T>
INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// kGap is the distance in vectors from x to dL/dx in the tile.
template <int kSlots, bool kInput, bool kWeight, int kGap>
INLINE void run_channel(char* const (&slot)[kSlots], const Item* item, const Item* end,
                        const Floats* weights, Floats* weight_grads) {
  Floats weight[kSlots], sum[kSlots];
  UNROLL for (int s = 0; s < kSlots; ++s) {
    weight[s] = kInput ? weights[s] : Floats{};
    sum[s] = Floats{};  // short sums, added up afterwards, round less than one long one
  }
  do {
    const uint64_t offset = item->offset;
    const float value = item->value;
    UNROLL for (int s = 0; s < kSlots; ++s) {
      Floats* cell = reinterpret_cast<Floats*>(slot[s] + offset);
      if (kWeight) sum[s] += value * cell[0];
      if (kInput) cell[kGap] += value * weight[s];
    }
  } while (++item != end);
  if (kWeight) UNROLL for (int s = 0; s < kSlots; ++s) weight_grads[s] += sum[s];
}

template <int kSlots, bool kInput, bool kWeight>
void run_tile(const Pass& given, const TileList list) {
  const Pass pass = given;
  const int64_t runs = std::max<int64_t>(list.runs_end - list.runs, 1);
  const int64_t fetch = ceil_div(std::max(pass.input.pixels, pass.input_grad.pixels), runs);
  char* slot[kSlots];
  UNROLL for (int s = 0; s < kSlots; ++s) slot[s] = opaque(pass.tile + pass.slot_offsets[s]);
  const Item* item = list.items;
  for (const Run* run = list.runs; run != list.runs_end; ++run) {
    given.input.prefetch((run - list.runs) * fetch, fetch);
    given.input_grad.prefetch((run - list.runs) * fetch, fetch);
    const Item* end = item + run->length;
    const Floats* weights = opaque(pass.weights + run->channel * pass.filter_stride);
    Floats* weight_grads = opaque(pass.weight_grads + run->channel * pass.filter_stride);
    if constexpr (kInput && kWeight && 2 * kSlots + 2 > kRegisters) {
      run_channel<kSlots, false, true, 1>(slot, item, end, weights, weight_grads);
      run_channel<kSlots, true, false, 1>(slot, item, end, weights, weight_grads);
    } else {
      run_channel<kSlots, kInput, kWeight, kInput && kWeight>(slot, item, end, weights,
                                                              weight_grads);
    }
    item = end;
  }
}

using TileLoop = void (*)(const Pass&, TileList);

template <bool kInput, bool kWeight, int... kFewer>
constexpr std::array<TileLoop, kMostSlots> tile_loops(std::integer_sequence<int, kFewer...>) {
  return {run_tile<kFewer + 1, kInput, kWeight>...};
}

inline TileLoop tile_loop(int64_t slots, bool input, bool weight) {
  constexpr auto counts = std::make_integer_sequence<int, kMostSlots>();
  if (input && weight) return tile_loops<true, true>(counts)[slots - 1];
  return (input ? tile_loops<true, false>(counts) : tile_loops<false, true>(counts))[slots - 1];
}
