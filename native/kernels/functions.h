// The elementary functions, written once. NaN in gives NaN out.
#pragma once

#include "lanes.h"

namespace tokenloom {
namespace {

// Within 2 units in the last place. Zero below -87, and no larger than exp(88).
INLINE F exp(F x) {
  const F bounded = clamp(x, -88, 88);
  const F shifted = fma(bounded, splat(0x1.715476p0f), splat(kRounder)), n = shifted - kRounder;
  const F r = fma(n, splat(-0x1.7f7d1cp-20f), fma(n, splat(-0x1.62e4p-1f), bounded));
  F sum = splat(1.0f / 5040);
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  UNROLL for (int i = 0; i < 7; ++i) sum = fma(sum, r, splat(kTaylor[i]));
  return select(x < -87.0f, splat(0.0f), sum * as_float((bits_of(shifted) + 127u) << 23));
}

// x * sigmoid(gate)
INLINE F gated_by(F x, F gate) { return x / (exp(splat(0.0f) - gate) + 1.0f); }

// Good to 2e-7, though not relatively near zero.
INLINE F tanh(F x) { return splat(1.0f) - splat(2.0f) / (exp(x + x) + 1.0f); }

// Abramowitz and Stegun's approximation 7.1.26 of erfc, good to 1.5e-7.
INLINE F gelu(F x) {
  const F z = abs(x) * 0.70710678f, t = splat(1.0f) / fma(z, splat(0.3275911f), splat(1.0f));
  F sum = splat(1.061405429f);
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  UNROLL for (int i = 0; i < 4; ++i) sum = fma(sum, t, splat(kTerms[i]));
  const F tail = sum * t * exp(splat(0.0f) - z * z) * 0.5f;
  return x * select(x < 0.0f, tail, splat(1.0f) - tail);
}

INLINE F activate(F x, Activation activation) {
  switch (activation) {
    case Activation::silu:
      return gated_by(x, x);
    // (1 + tanh(u)) / 2 is sigmoid(2u), and 2u = sqrt(8 / pi) * (x + 0.044715 x^3).
    case Activation::gelu_tanh:
      return gated_by(x, x * fma(x * x, splat(0.0713548163f), splat(1.5957691216f)));
    case Activation::gelu:
      return gelu(x);
    case Activation::relu:
      return max(splat(0.0f), x);
    case Activation::relu2:
      return max(splat(0.0f), x) * max(splat(0.0f), x);
    case Activation::gelu_quick:
      return gated_by(x, x * 1.702f);
    case Activation::sigmoid:
      return gated_by(splat(1.0f), x);
    case Activation::tanh:
      return tanh(x);
    default:
      return x;
  }
}

}  // namespace
}  // namespace tokenloom
