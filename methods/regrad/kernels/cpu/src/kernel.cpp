// The C interface that abi.py calls, with arguments that its callers have checked.

#include "backward.h"
#include "sample.h"
#include "threshold.h"
#include "top_k.h"

namespace {

enum Status : int { kOk, kOutOfMemory, kTooLarge };

template <class Work>
Status guarded(Work work) {
  try {
    work();
    return kOk;
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT const char* regrad_isa() { return REGRAD_ISA; }

EXPORT int regrad_top_k(const Runtime* runtime, const Entries* out, float* grad, int64_t k,
                        Scope scope) {
  const auto select = scope == kExample ? top_k_of_examples
                      : scope == kMap   ? top_k_of_maps
                                        : top_k_of_channels;
  return guarded([&] { select(*runtime, grad, k, *out); });
}

EXPORT int regrad_threshold(const Runtime* runtime, const float* data, int64_t size,
                            Budget* budget) {
  return guarded([&] { find_threshold(*runtime, data, size, *budget); });
}

EXPORT int regrad_sample(const Runtime* runtime, const Entries* out, float* grad, Draw* draw) {
  return guarded([&] { sample(*runtime, grad, *draw, *out); });
}

EXPORT int regrad_norms(const Runtime* runtime, const Entries* shape, float* grad, float* norms) {
  return guarded([&] { position_norms(*runtime, grad, *shape, norms); });
}

EXPORT int regrad_expand(const Runtime* runtime, const Entries* out, float* grad,
                         const float* norms, const Entries* positions) {
  return guarded([&] { expand_positions(*runtime, grad, norms, *positions, *out); });
}

EXPORT int regrad_to_dense(const Runtime* runtime, const Entries* entries, float* dense) {
  return guarded([&] { to_dense(*runtime, *entries, dense); });
}

EXPORT int regrad_backward(const Runtime* runtime, const Entries* entries,
                           const Convolution* conv) {
  const int64_t kept =
      std::accumulate(entries->count, entries->count + entries->examples, int64_t{0});
  const Tiling tiling(*conv, *entries, kept);
  // Places in a tile, and in its list of entries, are 32-bit numbers.
  if (std::max(tiling.tile_pixels * tiling.pixel_bytes(),
               std::min(kept, tiling.images * entries->example_size())) > INT32_MAX)
    return kTooLarge;
  return guarded([&] { Backward(*runtime, *entries, *conv, tiling).run(); });
}
