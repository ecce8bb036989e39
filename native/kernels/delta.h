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

// Tokens that pass through the state together, which is then stored once for them all.
constexpr int kScanTokens = kParts == 1 ? 4 : 1;

// T tokens through R * kLanes columns of a block of the state.
template <int R, int T>
INLINE void scan_tokens(const Scan& s, int token, int column, const float* steps, const float* decays) {
  const float *b = s.b + token * s.stride, *c = s.c + token * s.stride, *x = s.x + token * s.stride + column;
  const float* from = (token ? s.to : s.from) + column * s.state_size;
  float* to = s.to + column * s.state_size;
  F written[T][R], out[T][R], decay[T];
  UNROLL for (int t = 0; t < T; ++t) {
    decay[t] = splat(decays[t]);
    UNROLL for (int r = 0; r < R; ++r) {
      const F input = load(x + t * s.stride + r * kLanes, s.dim - column - r * kLanes);
      written[t][r] = input * steps[t];
      out[t][r] = input * s.skip;
    }
  }
  for (int i = 0; i < s.state_size; ++i) {
    F state[R];
    UNROLL for (int r = 0; r < R; ++r) state[r] = load(from + i * kDeltaColumns + r * kLanes);
    UNROLL for (int t = 0; t < T; ++t) {
      const F in = splat(b[t * s.stride + i]), read_out = splat(c[t * s.stride + i]);
      UNROLL for (int r = 0; r < R; ++r) {
        state[r] = fma(written[t][r], in, state[r] * decay[t]);
        out[t][r] = fma(state[r], read_out, out[t][r]);
      }
    }
    UNROLL for (int r = 0; r < R; ++r) store(to + i * kDeltaColumns + r * kLanes, state[r]);
  }
  UNROLL for (int i = 0; i < T * R; ++i) {
    const int at = column + i % R * kLanes;
    store(s.out + (token + i / R) * s.out_stride + at, out[i / R][i % R], s.dim - at);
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
        for (int t = 0; t < tokens; t += kScanTokens) {
          const int token = first + t;
          // Rows are too far apart for the hardware to follow.
          for (int later = token + kScanTokens; later < least(s.tokens, token + 2 * kScanTokens); ++later) {
            const size_t next = sizeof(float) * later * s.stride;
            for (int i = 0; !column && i < s.state_size; i += kLanes) {
              prefetch(s.b + i, next);
              prefetch(s.c + i, next);
            }
            UNROLL for (int r = 0; r < R; ++r) prefetch(s.x + column + r * kLanes, next);
          }
          with_count<kScanTokens>(tokens - t,
                                  [&]<int T>() INLINED { scan_tokens<R, T>(s, token, column, steps + t, decays + t); });
        }
      });
    }
  }
}

}  // namespace
}  // namespace tokenloom
