// The layer whose backward pass is wanted. A Linear layer is a convolution over one pixel.
#pragma once

#include "planes.h"

struct Axis {
  int64_t input, output, kernel, stride, padding, dilation;
  int64_t reach() const { return (kernel - 1) * dilation + 1; }
  // Where a tap of an output reads; outside [0, input) in the padding.
  int64_t source(int64_t out, int64_t tap) const { return out * stride + tap * dilation - padding; }
};

struct Convolution {
  int64_t in_channels, groups;
  Axis rows, columns;
  int64_t input_channels_last, weight_channels_last;  // each gradient is laid out like its tensor
  float *input, *weight;
  float *input_grad, *weight_grad, *bias_grad;  // null where not wanted

  int64_t taps() const { return rows.kernel * columns.kernel; }
  int64_t input_pixels() const { return rows.input * columns.input; }
  int64_t group_width() const { return in_channels / groups; }

  // One output channel of W or dL/dW.
  Planes filter(float* data, int64_t channel) const {
    return Planes::of(data + channel * group_width() * taps(), group_width(), taps(),
                      weight_channels_last);
  }
  // One example of x or dL/dx.
  Planes image(float* data, int64_t example) const {
    return Planes::of(data + example * in_channels * input_pixels(), in_channels, input_pixels(),
                      input_channels_last);
  }
  // How many lanes of that vector of input channels exist.
  int lanes(int64_t vector) const {
    return std::clamp<int64_t>(in_channels - vector * kLanes, 0, kLanes);
  }
};
