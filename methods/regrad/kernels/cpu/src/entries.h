// The kept entries of dL/dy: what selection writes and the backward pass reads.
#pragma once

#include <cstdint>

// Division of numbers below 2^31 by a fixed divisor, as a multiplication.
class Divider {
 public:
  explicit Divider(int64_t divisor) : shift_(31) {
    while (int64_t{1} << (shift_ - 31) < divisor) ++shift_;
    factor_ = (uint64_t{1} << shift_) / divisor + 1;
  }
  int32_t operator()(int32_t number) const { return uint32_t(number) * factor_ >> shift_; }

 private:
  int shift_;
  uint64_t factor_;
};

struct Entries {
  int64_t examples, channels, pixels;
  int64_t channels_last;  // an example lies in memory as (pixels, channels), else the reverse
  int64_t capacity;       // of each example's row in `index` and `value`
  int32_t* count;         // [examples]
  int32_t* index;         // offsets in the example's memory; a channel's pixels are in order
  float* value;           // never zero

  int64_t example_size() const { return channels * pixels; }
};

struct Place {
  int32_t channel, pixel;
};

class PlaceOfIndex {
 public:
  explicit PlaceOfIndex(const Entries& entries)
      : channels_last_(entries.channels_last),
        inner_(channels_last_ ? entries.channels : entries.pixels),
        divide_(inner_) {}
  Place operator()(int32_t index) const {
    const int32_t outer = divide_(index), inner = index - outer * inner_;
    return channels_last_ ? Place{inner, outer} : Place{outer, inner};
  }

 private:
  bool channels_last_;
  int32_t inner_;
  Divider divide_;
};
