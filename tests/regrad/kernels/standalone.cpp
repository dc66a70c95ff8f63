// The kernel against plain loops, without Python, so that an emulator can run its Arm build.

#include <cstdio>
#include <cstdlib>
#include <random>

#include "kernel.cpp"

using Array = std::vector<float>;
std::mt19937 generator(0);

int64_t draw(int low, int high) { return low + generator() % (high - low + 1); }

// Small whole numbers: every sum is exact, and there are many ties.
Array numbers(int64_t count) {
  Array values(count);
  for (float& value : values) value = draw(-9, 9);
  return values;
}

Axis draw_axis() {
  Axis axis{draw(7, 40), 0, draw(1, 4), draw(1, 2), draw(0, 2), draw(1, 2)};
  axis.output = (axis.input + 2 * axis.padding - axis.reach()) / axis.stride + 1;
  return axis;
}

bool one_case(const Runtime& runtime, bool last) {
  const int64_t examples = draw(1, 3), inputs = draw(1, 19), outputs = draw(1, 9);
  const Axis rows = draw_axis(), columns = draw_axis();
  const int64_t pixels = rows.output * columns.output, size = outputs * pixels, k = draw(1, size);
  const int64_t area = rows.input * columns.input, taps = rows.kernel * columns.kernel;
  auto at = [&](int64_t n, int64_t c, int64_t channels, int64_t p, int64_t positions) {
    return n * channels * positions + (last ? p * channels + c : c * positions + p);
  };
  Array grad = numbers(examples * size), x = numbers(examples * inputs * area);
  Array w = numbers(outputs * inputs * taps), dx(x.size()), dw(w.size()), db(outputs);
  Array want_dx = dx, want_dw = dw, want_db = db;

  std::vector<int32_t> count(examples), index(examples * k);
  std::vector<int64_t> start(examples);
  Array value(examples * k);
  const Entries entries{examples,     outputs,      pixels,       last,         true,
                        examples * k, start.data(), count.data(), index.data(), value.data()};
  const Convolution conv{inputs,   1,        rows,      columns,   last,     last,
                         x.data(), w.data(), dx.data(), dw.data(), db.data()};
  if (regrad_top_k(&runtime, &entries, grad.data(), k, kExample)) return false;
  if (regrad_backward(&runtime, &entries, &conv)) return false;

  for (int64_t n = 0; n < examples; ++n) {
    auto entry = [&](int64_t i) { return grad[at(n, i / pixels, outputs, i % pixels, pixels)]; };
    std::vector<int64_t> order(size);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](int64_t a, int64_t b) { return std::abs(entry(a)) > std::abs(entry(b)); });
    order.resize(k);
    for (const int64_t i : order) {
      const int64_t o = i / pixels, p = i % pixels;
      want_db[o] += entry(i);
      for (int64_t t = 0; t < taps; ++t) {
        auto place = [](const Axis& a, int64_t out, int64_t tap) {
          return out * a.stride + tap * a.dilation - a.padding;
        };
        const int64_t row = place(rows, p / columns.output, t / columns.kernel);
        const int64_t column = place(columns, p % columns.output, t % columns.kernel);
        if (row < 0 || row >= rows.input || column < 0 || column >= columns.input) continue;
        for (int64_t c = 0; c < inputs; ++c) {
          const int64_t xi = at(n, c, inputs, row * columns.input + column, area);
          want_dx[xi] += entry(i) * w[at(o, c, inputs, t, taps)];
          want_dw[at(o, c, inputs, t, taps)] += entry(i) * x[xi];
        }
      }
    }
  }
  return dx == want_dx && dw == want_dw && db == want_db;
}

bool sampling_case(const Runtime& runtime) {
  const int64_t channels = draw(1, 19), pixels = draw(300, 900), size = channels * pixels;
  Array grad = numbers(size), found(size), value(size);
  Budget budget{0.2, 0};
  if (regrad_threshold(&runtime, grad.data(), size, &budget)) return false;
  std::vector<int32_t> starts(channels, 1 << 23), index(size);
  int64_t start;
  int32_t count;
  const Entries entries{1,    channels, pixels, false,        false,
                        size, &start,   &count, index.data(), value.data()};
  Draw sampled{budget.cut, 1, starts.data()};
  if (regrad_sample(&runtime, &entries, grad.data(), &sampled)) return false;
  if (regrad_to_dense(&runtime, &entries, found.data())) return false;

  // From a start of one half, each channel's running error stays within half the cut.
  double expected = 0, error = 0;
  for (int64_t i = 0; i < size; ++i) {
    error = (i % pixels ? error : 0) + found[i] - grad[i];
    if (std::abs(error) > 0.501 * budget.cut) return false;
    expected += std::min(1.0, std::abs(grad[i]) / budget.cut);
  }
  return std::abs(expected / size - 0.2) < 1e-6;
}

int main() {
  auto allocator = [](int64_t bytes, void** memory) {
    *memory = std::aligned_alloc(64, ceil_div(bytes, 64) * 64);
  };
  int right = 0;
  const Runtime runtime{nullptr, allocator, 2};
  for (int i = 0; i < 60; ++i) right += one_case(runtime, i % 2) && sampling_case(runtime);
  std::printf("%s: %d of 60 right\n", regrad_isa(), right);
}
