// What is done to values on their way into codes and out of them. See ../__init__.py.
#pragma once

#include "blocks.h"

// -1 in the lanes whose values, from number `i` on, are marked.
INLINE Ints marked_lanes(const uint32_t* bitmap, uint64_t i, int lanes) {
  uint32_t bits = bitmap[i / 32] >> i % 32;
  if (i % 32 + lanes > 32) bits |= bitmap[i / 32 + 1] << (32 - i % 32);
  return ((Words{} + 1) << (Words)lane_numbers() & bits) != 0;
}

// Value i takes entry i / run % count of each vector. Without vectors, the pointers are null.
struct Affine {
  const float *scale, *shift;
  int64_t count, run;

  // Of a matrix's columns.
  INLINE Floats scales(int64_t column, int lanes) const {
    return scale ? load_first(scale + column, lanes) : Floats{} + 1;
  }
  INLINE Floats shifts(int64_t column, int lanes) const {
    return shift ? load_first(shift + column, lanes) : Floats{};
  }
};

// Follows the entries of an Affine from vector to vector. A run is at least a vector long.
class Runs {
 public:
  INLINE Runs(const Affine& affine, int64_t start)
      : count_(affine.count),
        run_(affine.run),
        entry_(start / run_ % count_),
        left_(run_ - start % run_) {}

  INLINE Floats of(const float* entries) const {
    const Floats first = entries[entry_] - Floats{};
    if (left_ >= kLanes) return first;
    return lane_numbers() < int(left_) ? first : entries[next()] - Floats{};
  }
  INLINE void advance() {
    if ((left_ -= kLanes) <= 0) left_ += run_, entry_ = next();
  }

 private:
  INLINE int64_t next() const { return entry_ + 1 == count_ ? 0 : entry_ + 1; }

  int64_t count_, run_, entry_, left_;
};

// Each step is left out where its pointer is null.
struct Finish {
  Affine affine;
  const float *addend, *gain;
  const uint32_t* bitmap;
};

// A Finish of which the compiler knows that it has, or has not, steps after the affine one.
template <bool kHasRest>
struct Steps : Finish {
  // For the values from number `i` on.
  INLINE Floats rest(Floats values, Floats gains, int64_t i, int lanes) const {
    if (kHasRest && addend) {
      prefetch_ahead(addend + i);
      values += load_first(addend + i, lanes) * gains;
    }
    return kHasRest && bitmap ? (Floats)((Ints)values & marked_lanes(bitmap, i, lanes)) : values;
  }
};

template <class Work>
void with_steps(const Finish& finish, Work work) {
  finish.addend || finish.bitmap ? work(Steps<true>{finish}) : work(Steps<false>{finish});
}
