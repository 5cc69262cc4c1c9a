// Self-attention within packed rows, with positions and dropout. Scores exist for a block of queries at a
// time, and the backward pass works them out again, so memory grows with a row's length and not its square.
#include <cmath>

#include "matrix.h"

namespace {

constexpr Index BLOCK = 32;

struct Inputs {
  const float* qkv;        // (frames, 3, heads, dim)
  const float* turns;      // Rotary: (width, dim), the sines and then the cosines.
  const float* distances;  // Relative: (2 * width, heads, dim), the keys of the distances from width - 1 down.
  const float* biases;     // Relative: (2, heads, dim), added to a query for content and for distance.
  const Index* starts;
  Index heads, dim, width;
  Dropout mask;
  const Index* chunks;  // If given, each row's chunk size. A query sees its chunk, and `left` frames before that.
  Index left;
};

// One head of one row.
class Head {
 public:
  Head(const Inputs& inputs, Index row, Index head)
      : in(inputs), head(head), start(in.starts[row]), length(in.starts[row + 1] - start), dim(in.dim),
        chunk(in.chunks ? in.chunks[row] : length), scale(1 / std::sqrt(float(dim))),
        // The margins let any block read whole vectors.
        num_distances(in.distances ? BLOCK + 2 * length + 2 * LANES : 0),
        queries(read(0, scale, in.biases)), keys(read(1)), values(read(2)),
        distance_queries(in.distances ? read(0, scale, in.biases + in.heads * dim) : Matrix(0, 0)),
        distances(read_distances()), keys_t(transpose(keys, length, dim)),
        distances_t(transpose(distances, num_distances, dim)), weights(BLOCK, length),
        band(BLOCK, length + BLOCK + LANES) {}

  void forward(float* out) {
    Matrix mixed(BLOCK, dim);
    for (Index first = 0; first < length; first += BLOCK) {
      const Index count = attend(first);
      for (Index i = 0; i < count; i++)
        for (Index j = 0; j < length; j += LANES)
          store(weights[i] + j, load(weights[i] + j) * kept(first + i, j));
      multiply(weights, values, mixed, count, length, dim);
      for (Index i = 0; i < count; i++) std::copy_n(mixed[i], dim, out + frame(first + i) * dim);
    }
  }

  // The last two are this row's own parts, shaped as `distances` and `biases`, and start as zeros.
  void backward(const float* grad, float* qkv_grad, float* distances_grad, float* biases_grad) {
    Matrix out_grad(length, dim), values_t = transpose(values, length, dim), slopes(BLOCK, length);
    Matrix content_grad(length, dim), distance_grad(length, dim);
    Matrix keys_grad_t(dim, length), values_grad_t(dim, length), distances_grad_t(dim, num_distances);
    for (Index t = 0; t < length; t++) std::copy_n(grad + frame(t) * dim, dim, out_grad[t]);
    for (Index first = 0; first < length; first += BLOCK) {
      const Index count = attend(first), span = length + count - 1, nearest = band_start(first, count);
      multiply(out_grad.from(first), values_t, slopes, count, dim, length);
      for (Index i = 0; i < count; i++) softmax_backward(first + i, weights[i], slopes[i]);
      multiply(out_grad.from(first).transposed(), weights, values_grad_t, dim, count, length, true);
      multiply(queries.from(first).transposed(), slopes, keys_grad_t, dim, count, length, true);
      multiply(slopes, keys, content_grad.from(first), count, length, dim);
      if (!in.distances) continue;
      std::fill_n(band[0], BLOCK * band.row_step, 0.f);
      for (Index i = 0; i < count; i++) std::copy_n(slopes[i], length, band[i] + count - 1 - i);
      multiply(band, distances.from(nearest), distance_grad.from(first), count, span, dim);
      multiply(distance_queries.from(first).transposed(), band, distances_grad_t.from(0, nearest), dim, count,
               span, true);
    }
    Matrix keys_grad = transpose(keys_grad_t, dim, length), values_grad = transpose(values_grad_t, dim, length);
    Matrix totals(2, dim), by_distance = transpose(distances_grad_t, dim, num_distances);
    for (Index t = 0; t < length; t++) {
      for (Index k = 0; k < dim; k += LANES) {
        const Vec content = scale * load(content_grad[t] + k), distance = scale * load(distance_grad[t] + k);
        store(totals[0] + k, load(totals[0] + k) + content), store(totals[1] + k, load(totals[1] + k) + distance);
        store(content_grad[t] + k, content + distance);
      }
      if (in.turns) turn(content_grad[t], t, -1), turn(keys_grad[t], t, -1);
      const float* parts[] = {content_grad[t], keys_grad[t], values_grad[t]};
      for (int part = 0; part < 3; part++) std::copy_n(parts[part], dim, qkv_grad + place(t, part));
    }
    if (!in.distances) return;
    for (int part = 0; part < 2; part++) std::copy_n(totals[part], dim, biases_grad + (part * in.heads + head) * dim);
    for (Index d = 0; d < 2 * length - 1; d++) std::copy_n(by_distance[BLOCK + d], dim, distances_grad + distance_place(d));
  }

 private:
  const Inputs in;
  const Index head, start, length, dim, chunk;
  const float scale;
  const Index num_distances;
  Matrix queries, keys, values, distance_queries, distances, keys_t, distances_t, weights, band;

  Index frame(Index t) const { return (start + t) * in.heads + head; }
  Index place(Index t, int part) const { return (((start + t) * 3 + part) * in.heads + head) * dim; }
  Index distance_place(Index d) const { return ((in.width - length + d) * in.heads + head) * dim; }
  Index band_start(Index first, Index count) const { return BLOCK + length - first - count; }
  Vec kept(Index query, Index key) const { return in.mask(frame(query) * in.width + key); }

  void turn(float* x, Index t, float direction) const {
    const float *sines = in.turns + t * dim, *cosines = sines + dim / 2;
#pragma omp simd
    for (Index k = 0; k < dim / 2; k++) {
      const float a = x[k], b = x[dim / 2 + k], sine = direction * sines[k];
      x[k] = a * cosines[k] - b * sine, x[dim / 2 + k] = b * cosines[k] + a * sine;
    }
  }

  Matrix read(int part, float factor = 1, const float* bias = nullptr) const {
    Matrix result(length, dim), offset(1, dim);
    if (bias) std::copy_n(bias + head * dim, dim, offset[0]);
    for (Index t = 0; t < length; t++) std::copy_n(in.qkv + place(t, part), dim, result[t]);
    for (Index t = 0; t < length && part < 2; t++) {
      for (Index k = 0; k < dim; k += LANES) store(result[t] + k, factor * (load(result[t] + k) + load(offset[0] + k)));
      if (in.turns) turn(result[t], t, 1);
    }
    return result;
  }

  Matrix read_distances() const {
    Matrix result(num_distances, dim);
    for (Index d = 0; in.distances && d < 2 * length - 1; d++)
      std::copy_n(in.distances + distance_place(d), dim, result[BLOCK + d]);
    return result;
  }

  // Fills `weights` for the block of queries from `first` on, and returns their number.
  Index attend(Index first) {
    const Index count = std::min(BLOCK, length - first);
    multiply(queries.from(first), keys_t, weights, count, dim, length);
    if (in.distances)
      multiply(distance_queries.from(first), distances_t.from(0, band_start(first, count)), band, count, dim,
               length + count - 1);
    // Each query's distances start one column before those of the query above it.
    for (Index i = 0; i < count; i++) softmax(first + i, weights[i], in.distances ? band[i] + count - 1 - i : nullptr);
    return count;
  }

  void softmax(Index query, float* scores, const float* by_distance) const {
    const Index own = query < chunk ? 0 : query - query % chunk;
    const uint32_t from = std::max<Index>(own - in.left, 0), seen = std::min(own + chunk, length) - from;
    Vec top = all(-INFINITY), total = {};
    for (Index j = 0; j < length; j += LANES) {
      Vec score = load(scores + j) + (by_distance ? load(by_distance + j) : Vec{});
      score = lane_numbers() + (uint32_t(j) - from) < seen ? score : all(-INFINITY);  // Earlier keys wrap round.
      store(scores + j, score), top = larger(score, top);
    }
    const float shift = highest(top);
    for (Index j = 0; j < length; j += LANES) {
      Vec excess = load(scores + j) - shift, weight = excess < -30 ? Vec{} : exponential(excess);
      store(scores + j, weight), total += weight;
    }
    const float share = 1 / sum(total);
    for (Index j = 0; j < length; j += LANES) store(scores + j, load(scores + j) * share);
  }

  // Turns the gradient of the dropped-out weights into that of the scores, and drops out the weights.
  void softmax_backward(Index query, float* weight, float* slope) const {
    Vec total = {};
    for (Index j = 0; j < length; j += LANES) total += load(weight + j) * kept(query, j) * load(slope + j);
    const float mean = sum(total);
    for (Index j = 0; j < length; j += LANES) {
      Vec dropped = load(weight + j) * kept(query, j);
      store(slope + j, dropped * load(slope + j) - load(weight + j) * mean), store(weight + j, dropped);
    }
  }
};

}  // namespace

extern "C" {

void attention(int threads, const float* qkv, const float* turns, const float* distances, const float* biases,
               const Index* starts, Index rows, Index heads, Index dim, Index width, double rate, Index seed,
               const Index* chunks, Index left, float* out) {
  const Inputs in{qkv, turns, distances, biases, starts, heads, dim, width, Dropout(rate, seed), chunks, left};
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Index task = 0; task < rows * heads; task++) Head(in, task / heads, task % heads).forward(out);
}

void attention_backward(int threads, const float* qkv, const float* turns, const float* distances,
                        const float* biases, const Index* starts, Index rows, Index heads, Index dim, Index width,
                        double rate, Index seed, const Index* chunks, Index left, const float* grad, float* qkv_grad,
                        float* distances_grads, float* biases_grads) {
  const Inputs in{qkv, turns, distances, biases, starts, heads, dim, width, Dropout(rate, seed), chunks, left};
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Index task = 0; task < rows * heads; task++) {
    const Index row = task / heads, part = distances ? row * 2 * heads * dim : 0;
    Head(in, row, task % heads).backward(grad, qkv_grad, distances_grads + part * width, biases_grads + part);
  }
}
}
