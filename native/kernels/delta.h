// Gated DeltaNet. A lane owns a channel of the convolution, or a column of the state.
#pragma once

#include "functions.h"

namespace tokenloom {
namespace {

void convolve(const float* const* inputs, const float* filters, int taps, int channels, float* out) {
  for (int i = 0; i < channels; i += kLanes) {
    const int count = channels - i;
    F sum{};
    for (int tap = 0; tap < taps; ++tap) {
      sum = fma(load(inputs[tap] + i, count), load(filters + tap * channels + i, count), sum);
    }
    store(out + i, activate(sum, Activation::silu), count);
  }
}

void delta(const DeltaStep& step) {
  constexpr int R = kDeltaColumns / kLanes;
  const DeltaStep s = step;
  for (int column = 0; column < s.value_dim; column += kDeltaColumns) {
    const float* from = s.from + column * s.key_dim;
    float* to = s.to + column * s.key_dim;
    const auto count = [&](int r) INLINED { return s.value_dim - column - r * kLanes; };
    F recalled[R] = {}, change[R], out[R] = {};
    for (int i = 0; i < s.key_dim; ++i) {
      UNROLL for (int r = 0; r < R; ++r) {
        recalled[r] = fma(load(from + i * kDeltaColumns + r * kLanes), splat(s.key[i]), recalled[r]);
      }
    }
    UNROLL for (int r = 0; r < R; ++r) {
      const F value = count(r) > 0 ? load(s.value + column + r * kLanes, count(r)) : F{};
      change[r] = (value - recalled[r] * s.decay) * s.strength;
    }
    for (int i = 0; i < s.key_dim; ++i) {
      UNROLL for (int r = 0; r < R; ++r) {
        const int at = i * kDeltaColumns + r * kLanes;
        const F updated = fma(change[r], splat(s.key[i]), load(from + at) * s.decay);
        store(to + at, updated);
        out[r] = fma(updated, splat(s.query[i]), out[r]);
      }
    }
    UNROLL for (int r = 0; r < R; ++r) {
      if (count(r) > 0) store(s.out + column + r * kLanes, out[r], count(r));
    }
  }
}

}  // namespace
}  // namespace tokenloom
