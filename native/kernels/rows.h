// Kernels that make one pass over a row. In a sum, lane i takes elements i, i + 16 and so on.
#pragma once

#include "functions.h"

namespace tokenloom {
namespace {

void finish(const Epilogue& epilogue) {
  constexpr int kTokensAhead = 4;  // rows of the output are too far apart for the hardware to follow
  const Epilogue e = epilogue;
  for (int t = 0; t < e.tokens; ++t) {
    for (int i = 0; i < e.rows; i += kLanes) {
      const int count = e.rows - i;
      if (t + kTokensAhead < e.tokens) {
        const size_t ahead = sizeof(float) * ((t + kTokensAhead) * e.out_stride + i);
        prefetch(e.out, ahead);
        if (e.residual) prefetch(e.residual, ahead);
      }
      const auto biased = [&](const float* sums, const float* bias) INLINED {
        const F sum = load(sums + t * kStripRows + i);
        return bias ? sum + load(bias + i, count) : sum;
      };
      F x = biased(e.sums, e.bias);
      x = activate(e.limit > 0 ? min(splat(e.limit), x) : x, e.activation);
      if (e.gate_sums) {
        const F other = biased(e.gate_sums, e.gate_bias);
        x = x * (e.limit > 0 ? clamp(other, -e.limit, e.limit) + 1.0f : other);
      }
      if (e.residual) x = x + load(e.residual + t * e.out_stride + i, count);
      store(e.out + t * e.out_stride + i, x, count);
    }
  }
}

void combine(const Combination& combination) {
  const Combination c = combination;
  const F only = activate(splat(c.x[0]), c.activation);
  for (int i = 0; i < c.count; i += kLanes) {
    const int count = c.count - i;
    F x = c.one_x ? only : activate(load(c.x + i, count), c.activation);
    if (c.times) x = x * load(c.times + i, count);
    if (c.plus) x = x + load(c.plus + i, count);
    store(c.out + i, x * c.scale, count);
  }
}

void normalise(const float* in, float* out, int width, const float* weight, const float* bias, float epsilon,
               bool centred) {
  F sums{}, squares{};
  for (int i = 0; centred && i < width; i += kLanes) sums = sums + load(in + i, width - i);
  const float mean = sum_of(sums) / static_cast<float>(width);
  for (int i = 0; i < width; i += kLanes) {
    const F x = load(in + i, width - i, mean) - mean;
    squares = fma(x, x, squares);
  }
  const float inverse = 1 / __builtin_sqrtf(sum_of(squares) / static_cast<float>(width) + epsilon);
  for (int i = 0; i < width; i += kLanes) {
    const int count = width - i;
    const F x = (load(in + i, count) - mean) * inverse * load(weight + i, count);
    store(out + i, bias ? x + load(bias + i, count) : x, count);
  }
}

float peak(const float* x, int count) {
  F peaks = splat(-kInfinity);
  U magnitudes{};
  for (int i = 0; i < count; i += kLanes) {
    const F values = load(x + i, count - i, -kInfinity);
    peaks = max(values, peaks);
    magnitudes = max(magnitudes, bits_of(abs(values)));
  }
  return max_of(magnitudes) > 0x7f800000 ? __builtin_nanf("") : max_of(peaks);
}

// Float32 sums cover 256 elements, and those are added in float64, so a large vocabulary loses no small terms.
double weigh(const float* x, int count, float peak, float temperature, float* weights) {
  const float inverse = 1 / temperature;
  double total = 0;
  for (int first = 0; first < count; first += 256) {
    F sums{};
    for (int i = first; i < least(first + 256, count); i += kLanes) {
      const F weight = exp((load(x + i, count - i, -kInfinity) - peak) * inverse);
      store(weights + i, weight, count - i);
      sums = sums + weight;
    }
    total += sum_of(sums);
  }
  return total;
}

int collect(const float* x, int begin, int end, float floor, int32_t* indices) {
  int found = 0;
  for (int first = begin; first < end; first += kLanes) {
    if (!(max_of(load(x + first, end - first, -kInfinity)) > floor)) continue;
    for (int i = first; i < least(first + kLanes, end); ++i) {
      indices[found] = i;
      found += x[i] > floor;
    }
  }
  return found;
}

uint32_t read_memory(const uint8_t* data, size_t bytes, int streams) {
  const size_t length = bytes / streams;
  U sums{};
  for (size_t i = 0; i < length; i += 64) {
    for (size_t at = i; at < bytes; at += length) {
      prefetch(data, at + 1024);
      sums = sums + load_words(data + at);
    }
  }
  return sum_of(sums);
}

}  // namespace
}  // namespace tokenloom
