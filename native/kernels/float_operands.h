// Laying activations out for the float kernels. Within a band, a cell is 16 values of one token.
#pragma once

#include "lanes.h"

namespace tokenloom {
namespace {

#if defined(TOKENLOOM_DOT_PAIRS)
constexpr bool kPairedOperands = true;
#else
constexpr bool kPairedOperands = false;  // bfloat16 activations are rounded, and then kept as float32
#endif

INLINE F round_to_bfloat16(F x) {
  const U bits = bits_of(x);
  const F rounded = as_float((bits + 0x7fffu + (bits >> 16 & 1u)) & 0xffff0000u);
  return select(abs(x) < kInfinity, rounded, x);
}

size_t float_token_bytes(const Operands& o) { return sizeof(float) * kLanes * ((o.columns + kLanes - 1) / kLanes); }

void prepare_float(const float* row, const Operands& o, int token) {
  const int place = token % kFloatBand, width = least(kFloatBand, o.tokens - (token - place));
  uint8_t* cells = o.data + (token - place) * o.token_bytes;
  for (int i = 0; i < o.columns; i += kLanes) {
    const int cell = i / kLanes * width + place;
    const F x =
        o.kind == Operand::bf16 ? round_to_bfloat16(load(row + i, o.columns - i)) : load(row + i, o.columns - i);
    if (kPairedOperands && o.kind == Operand::bf16) {
      uint32_t words[kLanes];
      store(words, x);
      for (int j = 0; j < kLanes; ++j) write(cells + 32 * cell + 2 * j, static_cast<uint16_t>(words[j] >> 16));
    } else {
      store(cells + 64 * cell, x);
    }
  }
}

}  // namespace
}  // namespace tokenloom
