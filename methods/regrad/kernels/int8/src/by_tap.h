// dL/dW. A tile is one tap of kRows output channels. The batch is summed a stretch at a time, short
// enough for the cache, and so for int32.
#pragma once

#include <cmath>
#include <numeric>

#include "by_pixel.h"

class TapProduct {
 public:
  TapProduct(const Runtime& runtime, const ChannelCodes<false>& grad, const ChannelCodes<true>& x,
             const Axis& rows, const Axis& columns, int64_t outputs, int64_t inputs, float* out)
      : runtime_(runtime),
        grad_(grad),
        x_(x),
        outputs_(outputs),
        inputs_(inputs),
        taps_(rows.kernel * columns.kernel),
        panels_(x.channels / kPanel),
        blocks_(x.blocks()),
        pieces_(ceil_div(grad.pixels, kStretchWords / x.words(0))),
        stretch_(std::clamp<int64_t>(kStretchWords / (grad.pixels * x.words(0)), 1, kMostBlocks)),
        starts_(runtime.allocate<Word>(blocks_ * pieces_ * taps_ * x.channels)),
        out_(out) {
    list_segments(rows, columns);
  }

  void run() const {
    runtime_.for_each(blocks_ * pieces_,
                      [&](int64_t task, int64_t) { find_starts(task / pieces_, task % pieces_); });
    const int64_t words = std::min(stretch_, blocks_) * x_.words(0) * ceil_div(x_.pixels, pieces_);
    const int64_t cached = std::max<int64_t>(1, kCachedBytes / (4 * kPanel * words));
    const int64_t tiles = ceil_div(outputs_, kRows), threads = runtime_.threads;
    // Each task reads its part of both operands, so the parts are about square.
    const int64_t wanted = threads == 1 ? 1 : 4 * threads;
    const int64_t square = std::lround(std::sqrt(double(wanted) * inputs_ / outputs_));
    const int64_t sweeps = std::clamp(square, ceil_div(panels_, cached), panels_);
    const int64_t parts =
        std::min(tiles, round_up(ceil_div(wanted, sweeps), threads / std::gcd(sweeps, threads)));
    runtime_.for_each(sweeps * parts, [&](int64_t task, int64_t) {
      const int64_t sweep = task / parts, part = task % parts;
      for (int64_t block = 0; block < blocks_; block += stretch_)
        for (int64_t piece = 0; piece < pieces_; ++piece)
          for (int64_t tile = tiles * part / parts; tile < tiles * (part + 1) / parts; ++tile)
            multiply(block, piece, tile, panels_ * sweep / sweeps, panels_ * (sweep + 1) / sweeps);
    });
  }

 private:
  // A stretch is some whole blocks, or a piece of one: some of its output pixels.
  static constexpr int64_t kStretchWords = 512, kMostBlocks = 64;

  // Pixels that follow each other both in dL/dy and, under one tap, in x.
  struct Segment {
    int64_t output, input, count;
  };

  void list_segments(const Axis& rows, const Axis& columns) {
    for (int64_t piece = 0; piece < pieces_; ++piece)
      for (int64_t tap = 0; tap < taps_; ++tap) {
        first_segment_.push_back(segments_.size());
        const int64_t begin = grad_.pixels * piece / pieces_;
        const int64_t end = grad_.pixels * (piece + 1) / pieces_;
        const int64_t i = tap / columns.kernel, j = tap % columns.kernel;
        int64_t at_row = begin / columns.output, at_column = begin % columns.output;
        for (int64_t pixel = begin; pixel < end; ++pixel) {
          const int64_t row = rows.source(at_row, i), column = columns.source(at_column, j);
          if (row >= 0 && row < rows.input && column >= 0 && column < columns.input)
            append(pixel, row * columns.input + column);
          if (++at_column == columns.output) at_column = 0, ++at_row;
        }
      }
    first_segment_.push_back(segments_.size());
  }

  void append(int64_t output, int64_t input) {
    if (segments_.size() > first_segment_.back()) {
      Segment& last = segments_.back();
      if (last.output + last.count == output && last.input + last.count == input)
        return (void)++last.count;
    }
    segments_.push_back({output, input, 1});
  }

  const Segment* segments(int64_t piece, int64_t tap) const {
    return segments_.data() + first_segment_[piece * taps_ + tap];
  }
  Word* starts(int64_t block, int64_t piece) const {
    return starts_ + (block * pieces_ + piece) * taps_ * x_.channels;
  }

  void find_starts(int64_t block, int64_t piece) const {
    const int64_t words = x_.words(block);
    for (int64_t panel = 0; panel < panels_; ++panel)
      for (int64_t tap = 0; tap < taps_; ++tap) {
        const Word* codes = x_.codes + x_.offset(block, panel);
        StartOfSums start;
        for (const Segment* each = segments(piece, tap); each < segments(piece, tap + 1); ++each)
          start.add(codes + each->input * words * kPanel, each->count * words);
        start.write(starts(block, piece) + tap * x_.channels + panel * kPanel);
      }
  }

  __attribute__((noinline)) void multiply(int64_t first_block, int64_t piece, int64_t tile,
                                          int64_t first_panel, int64_t last_panel) const {
    struct Block {
      const Word *grad, *x, *starts;
      const float *grad_scales, *x_scales;
      int64_t words, x_stride;
    } blocks[kMostBlocks];
    Block* last = blocks;
    for (int64_t b = first_block; b < std::min(first_block + stretch_, blocks_); ++b)
      *last++ = {grad_.codes + grad_.offset(b, tile),
                 x_.codes + x_.offset(b, 0),
                 starts(b, piece),
                 grad_.scales + b * grad_.channels + tile * kRows,
                 x_.scales + b * x_.channels,
                 x_.words(b),
                 x_.panel_stride(b)};
    const int64_t stride = taps_ * inputs_;
    for (int64_t tap = 0; tap < taps_; ++tap) {
      const Segment *begin = segments(piece, tap), *end = segments(piece, tap + 1);
      for (int64_t panel = first_panel; panel < last_panel; ++panel) {
        const int64_t column = panel * kPanel;
        float* out = out_ + tile * kRows * stride + tap * inputs_ + column;
        prefetch_tile(out, stride);
        FloatTile totals;
        for (const Block* block = blocks; block < last; ++block) {
          IntegerTile sums(block->starts + tap * x_.channels + column);
          const Word* x = block->x + panel * block->x_stride;
          for (const Segment* each = begin; each < end; ++each) {
            const Word* a = block->grad + each->output * block->words * kRows;
            const Word* b = x + each->input * block->words * kPanel;
            int64_t left = each->count * block->words;
            for (; left >= 4; left -= 4, a += 4 * kRows, b += 4 * kPanel)
              UNROLL for (int i = 0; i < 4; ++i) sums.add<1>(a, i * kRows, b + i * kPanel);
            for (; left; --left, a += kRows, b += kPanel) sums.add<1>(a, 0, b);
          }
          totals.add(sums, block->grad_scales, block->x_scales + column);
        }
        totals.write(out, stride, outputs_ - tile * kRows, inputs_ - column,
                     first_block || piece ? out : nullptr, stride);
      }
    }
  }

  const Runtime& runtime_;
  const ChannelCodes<false> grad_;
  const ChannelCodes<true> x_;
  const int64_t outputs_, inputs_, taps_, panels_, blocks_, pieces_, stretch_;
  Word* starts_;  // (block, piece, tap, input channel)
  float* out_;
  std::vector<Segment> segments_;
  std::vector<size_t> first_segment_;  // (piece, tap)
};
