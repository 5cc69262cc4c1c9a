// Convolutions that treat each channel alone. Channels come last, and are a multiple of LANES.
#include "vectors.h"

namespace {

constexpr int RUN = 8;  // Outputs held in registers at a time.
using Line = std::vector<Vec>;

// out[t] = sum over k of taps[k] * signal[t + k], for `count` rounded up to RUN.
void correlate(const Vec* signal, const Vec* taps, Index num_taps, Vec* out, Index count) {
  for (Index t = 0; t < count; t += RUN) {
    Vec sums[RUN] = {};
    for (Index k = 0; k < num_taps; k++)
      for (int i = 0; i < RUN; i++) sums[i] += taps[k] * signal[t + k + i];
    std::copy_n(sums, RUN, out + t);
  }
}

// One vector of channels from a weight of shape (channels, num_taps).
Line read_taps(const float* weight, Index num_taps) {
  Line taps(num_taps);
  for (Index k = 0; k < num_taps; k++)
    for (int lane = 0; lane < LANES; lane++) taps[k][lane] = weight[lane * num_taps + k];
  return taps;
}

// `value(t)` for a row's frames, after `before` zeros, and before the others that a kernel reads.
template <class Value>
void read_row(Line& line, Index length, Index kernel, Index before, Value value) {
  line.assign(length + kernel + RUN, Vec{});
  for (Index t = 0; t < length; t++) line[before + t] = value(t);
}

// A 3 x 3 window with a stride of 2, over (frames, bands, channels), with one band of zeros on each side.
// The first convolution of a subsampler reads one channel, and ends in a ReLU.
template <bool FIRST>
struct Strided {
  const float *x, *weight;
  Index bands, channels, out_bands = (bands + 1) / 2;

  // Calls `use(tap, input)` for each tap of one window that falls inside the bands.
  template <class Use>
  void read_window(Index t, Index band, Index c, Use use) const {
    const Index step = FIRST ? 1 : channels;
    const float* centre = x + (2 * t * bands + 2 * band) * step + (FIRST ? 0 : c);
    const auto column = [&](int k) {
      for (int line = 0; line < 3; line++) {
        const float* from = centre + (line * bands + k - 1) * step;
        use(3 * line + k, FIRST ? all(*from) : load(from));
      }
    };
    column(1);
    if (band > 0) column(0);
    if (2 * band + 1 < bands) column(2);
  }

  Index place(Index t, Index band, Index c) const { return (t * out_bands + band) * channels + c; }

  // `weight` is (10, channels): the taps, then the bias.
  [[gnu::flatten]] void forward(Index t, float* out) const {
    for (Index c = 0; c < channels; c += LANES) {
      Vec taps[10];
      for (int tap = 0; tap < 10; tap++) taps[tap] = load(weight + tap * channels + c);
      for (Index band = 0; band < out_bands; band++) {
        Vec total = taps[9];
        read_window(t, band, c, [&](int tap, Vec input) { total += taps[tap] * input; });
        store(out + place(t, band, c), FIRST ? larger(total, Vec{}) : total);
      }
    }
  }

  [[gnu::flatten]] void add_weight_grad(Index t, const float* out, const float* grad, float* weight_grad) const {
    for (Index c = 0; c < channels; c += LANES) {
      Vec sums[10];
      for (int tap = 0; tap < 10; tap++) sums[tap] = load(weight_grad + tap * channels + c);
      for (Index band = 0; band < out_bands; band++) {
        Vec slope = load(grad + place(t, band, c));
        if (FIRST) slope = load(out + place(t, band, c)) <= 0 ? Vec{} : slope;
        read_window(t, band, c, [&](int tap, Vec input) { sums[tap] += slope * input; });
        sums[9] += slope;
      }
      for (int tap = 0; tap < 10; tap++) store(weight_grad + tap * channels + c, sums[tap]);
    }
  }

  void input_grad(Index frame, Index out_frames, const float* grad, float* line) const {
    std::fill_n(line, bands * channels, 0.f);
    for (int tap = 0; tap < 9; tap++) {
      Index twice = frame - tap / 3;
      if (twice < 0 || twice % 2 || twice / 2 >= out_frames) continue;
      for (Index band = tap % 3 == 0; band < out_bands && 2 * band - 1 + tap % 3 < bands; band++)
        for (Index c = 0; c < channels; c += LANES) {
          float* to = line + (2 * band - 1 + tap % 3) * channels + c;
          store(to, load(to) + load(weight + tap * channels + c) * load(grad + place(twice / 2, band, c)));
        }
    }
  }
};

}  // namespace

extern "C" {

// GLU over x, which is (frames, 2 * dim), then a depthwise convolution within each row that reads `ahead` frames on.
void gated_convolution(int threads, const float* x, const float* weight, const float* bias, float* out,
                       const Index* starts, Index rows, Index dim, Index kernel, Index ahead) {
#pragma omp parallel for num_threads(threads)
  for (Index c = 0; c < dim; c += LANES) {
    Line taps = read_taps(weight + c * kernel, kernel), gated, mixed;
    for (Index row = 0; row < rows; row++) {
      const Index start = starts[row], length = starts[row + 1] - start;
      const float* from = x + start * 2 * dim + c;
      read_row(gated, length, kernel, kernel - 1 - ahead,
               [&](Index t) { return load(from + t * 2 * dim) * sigmoid(load(from + t * 2 * dim + dim)); });
      mixed.resize(length + RUN);
      correlate(gated.data(), taps.data(), kernel, mixed.data(), length);
      for (Index t = 0; t < length; t++) store(out + (start + t) * dim + c, mixed[t] + load(bias + c));
    }
  }
}

void gated_convolution_backward(int threads, const float* x, const float* weight, const float* grad,
                                float* x_grad, float* weight_grad, float* bias_grad, const Index* starts,
                                Index rows, Index dim, Index kernel, Index ahead) {
  const Index before = kernel - 1 - ahead;
#pragma omp parallel for num_threads(threads)
  for (Index c = 0; c < dim; c += LANES) {
    Line flipped = read_taps(weight + c * kernel, kernel), tap_sums(kernel), gates, gated, slopes, mixed;
    std::reverse(flipped.begin(), flipped.end());
    Vec bias_sum = {};
    for (Index row = 0; row < rows; row++) {
      const Index start = starts[row], length = starts[row + 1] - start, first = start * 2 * dim + c;
      read_row(gates, length, 0, 0, [&](Index t) { return sigmoid(load(x + first + t * 2 * dim + dim)); });
      read_row(gated, length, kernel, before, [&](Index t) { return load(x + first + t * 2 * dim) * gates[t]; });
      read_row(slopes, length, kernel, ahead, [&](Index t) { return load(grad + (start + t) * dim + c); });
      mixed.resize(length + kernel + RUN);
      correlate(gated.data(), &slopes[ahead], length, mixed.data(), kernel);
      for (Index k = 0; k < kernel; k++) tap_sums[k] += mixed[k];
      correlate(slopes.data(), flipped.data(), kernel, mixed.data(), length);
      for (Index t = 0; t < length; t++) {
        store(x_grad + first + t * 2 * dim, mixed[t] * gates[t]);
        store(x_grad + first + t * 2 * dim + dim, mixed[t] * gated[before + t] * (1 - gates[t]));
        bias_sum += slopes[ahead + t];
      }
    }
    store(bias_grad + c, bias_sum);
    for (Index k = 0; k < kernel; k++)
      for (int lane = 0; lane < LANES; lane++) weight_grad[(c + lane) * kernel + k] = tap_sums[k][lane];
  }
}

void strided_convolution(int threads, const float* x, const float* weight, float* out, Index out_frames,
                         Index bands, Index channels, Index first) {
#pragma omp parallel for num_threads(threads)
  for (Index t = 0; t < out_frames; t++) {
    if (first) Strided<true>{x, weight, bands, channels}.forward(t, out);
    else Strided<false>{x, weight, bands, channels}.forward(t, out);
  }
}

// `weight_grads` is (parts, 10, channels) and starts as zeros. The first convolution has no `x_grad`.
void strided_convolution_backward(int threads, const float* x, const float* weight, const float* out,
                                  const float* grad, float* x_grad, float* weight_grads, Index parts,
                                  Index frames, Index bands, Index channels) {
  const Index out_frames = (frames - 1) / 2;
  const Strided<true> first{x, weight, bands, channels};
  const Strided<false> later{x, weight, bands, channels};
#pragma omp parallel for num_threads(threads)
  for (Index part = 0; part < parts; part++) {
    for (Index t = out_frames * part / parts; t < out_frames * (part + 1) / parts; t++) {
      if (x_grad) later.add_weight_grad(t, out, grad, weight_grads + part * 10 * channels);
      else first.add_weight_grad(t, out, grad, weight_grads + part * 10 * channels);
    }
    for (Index t = frames * part / parts; x_grad && t < frames * (part + 1) / parts; t++)
      later.input_grad(t, out_frames, grad, x_grad + t * bands * channels);
  }
}
}
