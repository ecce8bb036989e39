// Recurrent layers. A lane owns a channel of the convolution, or a column of the state.
#pragma once

#include "functions.h"

namespace tokenloom {
namespace {

void convolve(const float* const* inputs, const float* filters, const float* bias, int taps, int channels,
              Activation activation, float* out) {
  for (int i = 0; i < channels; i += kLanes) {
    const int count = channels - i;
    F sum = bias ? load(bias + i, count) : F{};
    for (int tap = 0; tap < taps; ++tap) {
      sum = fma(load(inputs[tap] + i, count), load(filters + tap * channels + i, count), sum);
    }
    store(out + i, activate(sum, activation), count);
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

// log(1 + exp(x)), as max(x, 0) + 2 atanh(z), where z is at most 1 / 3. It keeps its relative precision when tiny.
INLINE F softplus(F x) {
  const F small = exp(splat(0.0f) - abs(x)), z = small / (small + 2.0f), square = z * z;
  F sum = splat(2.0f / 15);
  UNROLL for (int k = 13; k > 0; k -= 2) sum = fma(sum, square, splat(2.0f / static_cast<float>(k)));
  return fma(sum, z, max(splat(0.0f), x));
}

// One token through R * kLanes columns of a block of the state.
template <int R>
INLINE void scan_token(const Scan& s, int token, int column, const float* from, float step, float decay) {
  const float *b = s.b + token * s.stride, *c = s.c + token * s.stride, *x = s.x + token * s.stride + column;
  float* to = s.to + column * s.state_size;
  F written[R], out[R];
  UNROLL for (int r = 0; r < R; ++r) {
    const F input = load(x + r * kLanes, s.dim - column - r * kLanes);
    written[r] = input * step;
    out[r] = input * s.skip;
  }
  for (int i = 0; i < s.state_size; ++i) {
    UNROLL for (int r = 0; r < R; ++r) {
      const int at = i * kDeltaColumns + r * kLanes;
      const F updated = fma(written[r], splat(b[i]), load(from + at) * decay);
      store(to + at, updated);
      out[r] = fma(updated, splat(c[i]), out[r]);
    }
  }
  UNROLL for (int r = 0; r < R; ++r) {
    store(s.out + token * s.out_stride + column + r * kLanes, out[r], s.dim - column - r * kLanes);
  }
}

// Tokens go kLanes at a time through each block of the state, which stays in L1 meanwhile.
void scan(const Scan& scan) {
  const Scan s = scan;
  for (int first = 0; first < s.tokens; first += kLanes) {
    const int tokens = least(kLanes, s.tokens - first);
    float steps[kLanes] = {}, decays[kLanes];
    for (int t = 0; t < tokens; ++t) steps[t] = s.step[(first + t) * s.step_stride];
    const F step = clamp(softplus(load(steps) + s.step_bias), s.least_step, s.most_step);
    store(steps, step);
    store(decays, exp(step * s.rate));
    for (int column = 0; column < s.dim; column += kDeltaColumns) {
      with_count<kDeltaColumns / kLanes>((s.dim - column + kLanes - 1) / kLanes, [&]<int R>() INLINED {
        for (int t = 0, token = first; t < tokens; ++t, ++token) {
          if (token + 1 < s.tokens) {  // rows are too far apart for the hardware to follow
            const size_t next = sizeof(float) * (token + 1) * s.stride;
            for (int i = 0; !column && i < s.state_size; i += kLanes) {
              prefetch(s.b + i, next);
              prefetch(s.c + i, next);
            }
            UNROLL for (int r = 0; r < R; ++r) prefetch(s.x + column + r * kLanes, next);
          }
          scan_token<R>(s, token, column, (token ? s.to : s.from) + column * s.state_size, steps[t], decays[t]);
        }
      });
    }
  }
}

}  // namespace
}  // namespace tokenloom
