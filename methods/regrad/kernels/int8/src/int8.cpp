// The C interface that ../cpu.py calls, with arguments that it has checked.

#include <optional>

#include "by_tap.h"

// Every tensor is float32, channels-last and without gaps.
struct Layer {
  int64_t examples, inputs, outputs, block;
  Axis rows, columns;
  Word* saved_codes;  // of x; null where dL/dW is not wanted
  float* saved_scales;

  Batch input(const float* x) const { return {x, examples, rows.input * columns.input, inputs}; }
  Batch output(const float* y) const {
    return {y, examples, rows.output * columns.output, outputs};
  }
  Batch weight(const float* w) const { return {w, outputs, rows.kernel * columns.kernel, inputs}; }
  ChannelCodes<true> saved() const {
    ChannelCodes<true> x(input(nullptr), block);
    x.codes = saved_codes, x.scales = saved_scales;
    return x;
  }
};

static void about_to_fill(float* data, const Batch& shape) {
  prefer_huge_pages(data, shape.examples * shape.pixels * shape.channels);
}

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT const char* regrad_int8_isa() { return INT8_ISA; }

EXPORT int64_t regrad_int8_panel() { return kPanel; }

// Without y, it only saves x.
EXPORT int regrad_int8_forward(const Runtime* runtime, const Layer* layer, const float* x,
                               const float* weight, const float* bias, float* y, int64_t seed) {
  about_to_fill(y, layer->output(y));
  prefer_huge_pages(reinterpret_cast<float*>(layer->saved_codes), layer->saved().size());
  return status_of([&] {
    std::optional<RowCodes> by_row;
    if (y) by_row.emplace(*runtime, layer->input(x));
    BatchRounding<true>(*runtime, layer->input(x), seed, y ? &*by_row : nullptr, layer->saved(),
                        nullptr)
        .run();
    if (!y) return;
    const WeightCodes codes = weight_for_output(*runtime, layer->weight(weight));
    PixelProduct(*by_row, codes, layer->rows, layer->columns, false, bias, y).run(*runtime);
  });
}

// A gradient that is not wanted is null.
EXPORT int regrad_int8_backward(const Runtime* runtime, const Layer* layer, const float* grad,
                                const float* weight, float* input_grad, float* weight_grad,
                                float* bias_grad, int64_t grad_seed, int64_t weight_seed) {
  about_to_fill(input_grad, layer->input(nullptr));
  about_to_fill(weight_grad, layer->weight(nullptr));
  return status_of([&] {
    const Batch batch = layer->output(grad);
    std::optional<RowCodes> by_row;
    if (input_grad) by_row.emplace(*runtime, batch);
    ChannelCodes<false> by_channel(batch, layer->block);
    if (weight_grad) {
      by_channel.codes = new_codes(*runtime, by_channel.size());
      by_channel.scales = runtime->allocate<float>(by_channel.blocks() * by_channel.channels);
    }
    BatchRounding<false>(*runtime, batch, grad_seed, by_row ? &*by_row : nullptr, by_channel,
                         bias_grad)
        .run();
    if (weight_grad)
      TapProduct(*runtime, by_channel, layer->saved(), layer->rows, layer->columns, layer->outputs,
                 layer->inputs, weight_grad)
          .run();
    if (!input_grad) return;
    // Last, so that dL/dx is still in the cache for the next op.
    const WeightCodes codes = weight_for_input_grad(*runtime, layer->weight(weight), weight_seed);
    PixelProduct(*by_row, codes, layer->rows, layer->columns, true, nullptr, input_grad)
        .run(*runtime);
  });
}
