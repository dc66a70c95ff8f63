// The C interface that abi.py calls, with arguments that its callers have checked.

#include "entrywise.h"
#include "input_grad.h"
#include "sample.h"
#include "threshold.h"
#include "top_k.h"
#include "weight_grad.h"

constexpr int kTooLarge = 2;  // beside the answers of status_of

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT const char* regrad_isa() { return REGRAD_ISA; }

EXPORT int regrad_top_k(const Runtime* runtime, const Entries* out, float* grad, int64_t k,
                        Scope scope) {
  const auto select = scope == kExample ? top_k_of_examples
                      : scope == kMap   ? top_k_of_maps
                                        : top_k_of_channels;
  return status_of([&] { select(*runtime, grad, k, *out); });
}

EXPORT int regrad_threshold(const Runtime* runtime, const float* data, int64_t size,
                            Budget* budget) {
  return status_of([&] { find_threshold(*runtime, data, size, *budget); });
}

EXPORT int regrad_sample(const Runtime* runtime, const Entries* out, float* grad, Draw* draw) {
  return status_of([&] { sample(*runtime, grad, *draw, *out); });
}

EXPORT int regrad_norms(const Runtime* runtime, const Entries* shape, float* grad, float* norms) {
  return status_of([&] { position_norms(*runtime, grad, *shape, norms); });
}

EXPORT int regrad_expand(const Runtime* runtime, const Entries* out, float* grad,
                         const float* norms, const Entries* positions) {
  return status_of([&] { expand_positions(*runtime, grad, norms, *positions, *out); });
}

EXPORT int regrad_to_dense(const Runtime* runtime, const Entries* entries, float* dense) {
  return status_of([&] { to_dense(*runtime, *entries, dense); });
}

EXPORT int regrad_backward(const Runtime* runtime, const Entries* entries,
                           const Convolution* conv) {
  const bool grouped = conv->groups > 1;
  const weight_grad::Plan plan(*conv, *entries);
  // Places in a tile, and in its list of entries, are 32-bit numbers.
  if (!grouped &&
      std::max(plan.tile_pixels * plan.pixel_bytes(),
               std::min(entries->kept(), plan.images * entries->example_size())) > INT32_MAX)
    return kTooLarge;
  prefer_huge_pages(conv->input_grad, entries->examples * conv->in_channels * conv->input_pixels());
  prefer_huge_pages(conv->weight_grad, entries->channels * conv->group_width() * conv->taps());
  return status_of([&] {
    if (conv->bias_grad) bias_grad(*runtime, *entries, conv->bias_grad);
    if (conv->weight_grad && grouped) grouped_weight_grad(*runtime, *entries, *conv);
    if (conv->weight_grad && !grouped) weight_grad::Pass(*runtime, *entries, *conv, plan).run();
    if (conv->input_grad && grouped) grouped_input_grad(*runtime, *entries, *conv);
    if (conv->input_grad && !grouped) input_grad::Pass(*runtime, *entries, *conv).run();
  });
}
